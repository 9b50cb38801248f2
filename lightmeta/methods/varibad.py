"""VariBAD: variational Bayes-adaptive deep RL (Zintgraf et al., 2020)."""

from typing import Any, ClassVar

from torch import Tensor
from torch.nn.functional import pad

from lightmeta.agents import RecurrentAgent
from lightmeta.functional import Gaussian
from lightmeta.functional.sequences import gather_steps, stratified_times
from lightmeta.methods.base import Method, Metrics
from lightmeta.methods.off_policy import WatchingMethod
from lightmeta.methods.ppo import OnPolicyMethod
from lightmeta.nn import BeliefVAE, ImageEncoder
from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.nn.trunk import BeliefTrunk
from lightmeta.replay import Replay
from lightmeta.settings import budget, checks
from lightmeta.spec import Spec, Steps


def negative_elbo(
    vae: BeliefVAE, beliefs: Gaussian, trials: Steps, normalizer: Normalizer
) -> dict[str, Tensor]:
    """The terms of mean_t [Σ_j ℓ(step j | z_t) + β·KL(q_t ‖ q_{t-1})], for z_t ~ q_t.

    ``beliefs [trials, time + 1]`` are q_0 to q_T. Each decodes its whole trial, the future included. A
    decoder's ℓ is -log p up to its scale, and ``BeliefVAE.kl_loss`` takes q_{-1} = N(0, I).
    """
    length = trials.valid.sum(1).long()
    time, weight = stratified_times(length + 1, beliefs.mean.shape[1], vae.belief_samples)  # Some of the t.
    weight = weight / weight.sum(1, keepdim=True)
    z = Gaussian(*(gather_steps(part, time) for part in beliefs)).sample()
    decoded_steps = time if vae.decode == "past" else length.unsqueeze(1).expand_as(time)
    losses = {}
    for decoder in vae.decoders:  # Of rewards, of next states, or of the task.
        reconstruction = decoder.loss(z, trials, normalizer, decoded_steps)
        losses[f"{decoder.target}_loss"] = decoder.weight * (weight * reconstruction).sum(1).mean()
    return losses | {"kl_loss": vae.kl_loss(beliefs, pad(trials.valid, (1, 0), value=1.0))}


def vae_update(method: Method, vae: BeliefVAE, trials: Steps) -> Metrics:
    """One step up the ELBO of ``trials [trials, time]``."""
    summaries = vae.summaries(trials, method.normalizer)
    losses = negative_elbo(vae, vae.belief(summaries), trials, method.normalizer)
    losses |= method.auxiliary_losses(trials, summaries)
    method.minimize(losses)
    return losses


class VariBAD(OnPolicyMethod):
    """PPO on the observation and the belief q_t of a VAE. No RL gradient reaches the VAE.

    Args:
        vae: By default a ``BeliefVAE``.
        vae_learning_rate: The VAE's own rate.
        vae_batch_size: The trials in one VAE update, summed over the devices.
        vae_updates: The VAE updates after each batch of trials.
        vae_steps: The VAE learns only for so many steps. Then the policy can settle on beliefs that stay put.
        replay_capacity: How many of the latest steps the VAE learns from, summed over the devices.
        warmup_steps: For these first steps only the VAE learns.
    """

    replay: Replay
    without_memory: ClassVar = {"vae.encoder": "lightmeta.nn.NoMemory"}
    follows_budget: ClassVar = {"vae_steps": budget.schedule, "warmup_steps": budget.warmup}

    def __init__(
        self,
        spec: Spec,
        *,
        vae: BeliefVAE | None = None,
        vae_learning_rate: float | None = None,
        vae_batch_size: int = 32,
        vae_updates: int = 4,
        vae_steps: int | None = None,
        replay_capacity: int = 500_000,
        warmup_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        checks.instance_of(BeliefVAE, vae=vae)
        checks.positive(
            vae_learning_rate=vae_learning_rate,
            vae_batch_size=vae_batch_size,
            vae_steps=vae_steps,
            replay_capacity=replay_capacity,
        )
        checks.non_negative(vae_updates=vae_updates, warmup_steps=warmup_steps)
        vae = vae or self._chosen("vae", BeliefVAE())
        super().__init__(spec, extra_features=BeliefTrunk.extra_features(2 * vae.latent_size), **kwargs)
        self.vae = vae.seeing(kwargs.get("image_encoder")).built(spec)
        self.summary_size = self.vae.encoder.size
        self.vae_learning_rate, self.vae_batch_size = vae_learning_rate, vae_batch_size
        self.vae_steps = vae_steps
        self.vae_updates, self.replay_capacity, self.warmup_steps = vae_updates, replay_capacity, warmup_steps

    @property
    def trunk(self) -> BeliefTrunk:
        return BeliefTrunk(self.spec, self.normalizer, self.perception, self.vae, self.discount)

    def agent(self) -> RecurrentAgent:
        return RecurrentAgent(self.actor, self.trunk)

    def learning_rates(self) -> dict[str, float | None]:
        return {"vae": self.vae_learning_rate}

    def create_stores(self) -> None:
        super().create_stores()
        self.replay = self.new_replay(self.replay_capacity)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        self.replay.add(trials, task_ids)
        # The policy acts on the hyper-state (s_t, q_t), which carries no gradient to the VAE.
        summaries = self.trunk.tracked_summaries(trials, self.sum_over_devices)
        transitions = self.trunk.transitions(trials, summaries)
        self.store_rollout(self.compute_advantages(transitions, trials.valid))

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        """PPO's own ``update`` on the hyper-states, and then the VAE's."""
        policy = super().plan_updates(new_steps, new_trials) if self.env_steps > self.warmup_steps else {}
        frozen = self.vae_steps and self.env_steps > self.vae_steps
        return policy | {"update_vae": 0 if frozen else self.vae_updates}

    def update_vae(self) -> Metrics:
        return vae_update(self, self.vae, self.replay.sample_trials(self.per_device(self.vae_batch_size)))


class VariBADVAE(WatchingMethod):
    """Learns beliefs over the task from trials of random actions, by maximising the ELBO.

    Args:
        vae: By default a ``BeliefVAE``.
        image_encoder: For each image in the observation; by default a ``ConvEncoder``.
        batch_size: The trials in one update, summed over the devices.
        updates_per_step: Updates for each environment step, however many envs run in parallel.
    """

    accepts_jumps = True

    def __init__(
        self,
        spec: Spec,
        *,
        vae: BeliefVAE | None = None,
        image_encoder: ImageEncoder | None = None,
        batch_size: int = 32,
        updates_per_step: float = 0.005,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, updates_per_step=updates_per_step, **kwargs)
        checks.instance_of(BeliefVAE, vae=vae)
        checks.positive(batch_size=batch_size)
        self.vae, self.batch_size = (
            (vae or self._chosen("vae", BeliefVAE())).seeing(image_encoder).built(spec),
            batch_size,
        )
        self.summary_size = self.vae.encoder.size

    def forward(self, trials: Steps) -> Gaussian:
        """The beliefs q_0 to q_T along raw ``trials [trials, time]``, ``[trials, time + 1, latent_size]``."""
        return self.vae(trials, self.normalizer)

    def update(self) -> Metrics:
        return vae_update(self, self.vae, self.replay.sample_trials(self.per_device(self.batch_size)))

    def held_out_losses(self, trials: Steps) -> Metrics:
        return negative_elbo(self.vae, self(trials), trials, self.normalizer)
