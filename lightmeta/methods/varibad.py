"""VariBAD: variational Bayes-adaptive deep RL (Zintgraf et al., 2020)."""

from typing import Any

from torch import Tensor

from lightmeta import checks
from lightmeta.agents.recurrent import BeliefAgent
from lightmeta.methods.base import Metrics
from lightmeta.methods.on_policy import OnPolicyMethod
from lightmeta.nn import BeliefVAE
from lightmeta.replay import Replay
from lightmeta.spec import Spec, Steps


class VariBAD(OnPolicyMethod):
    """PPO on the observation and the belief q_t of a VAE. No RL gradient reaches the VAE.

    Args:
        vae: By default a ``BeliefVAE``.
        vae_learning_rate: The VAE's own rate.
        vae_batch_size: The trials in one VAE update, summed over the devices.
        vae_updates: The VAE updates after each batch of trials.
        replay_capacity: How many of the latest steps the VAE learns from, summed over the devices.
        warmup_steps: For these first steps only the VAE learns.
    """

    replay: Replay

    def __init__(
        self,
        spec: Spec,
        *,
        vae: BeliefVAE | None = None,
        vae_learning_rate: float | None = None,
        vae_batch_size: int = 32,
        vae_updates: int = 4,
        replay_capacity: int = 500_000,
        warmup_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        checks.instance_of(BeliefVAE, vae=vae)
        checks.positive(
            vae_learning_rate=vae_learning_rate,
            vae_batch_size=vae_batch_size,
            replay_capacity=replay_capacity,
        )
        checks.non_negative(vae_updates=vae_updates, warmup_steps=warmup_steps)
        vae = vae or BeliefVAE()
        super().__init__(spec, extra_features=BeliefAgent.extra_features(2 * vae.latent_size), **kwargs)
        self.vae = vae.seeing(kwargs.get("image_encoder")).built(spec)
        self.vae_learning_rate, self.vae_batch_size = vae_learning_rate, vae_batch_size
        self.vae_updates, self.replay_capacity, self.warmup_steps = vae_updates, replay_capacity, warmup_steps

    def agent(self) -> BeliefAgent:
        return BeliefAgent(self.spec, self.vae, self.actor, self.normalizer, self.perception)

    def learning_rates(self) -> dict[str, float | None]:
        return {"vae": self.vae_learning_rate}

    def create_stores(self) -> None:
        super().create_stores()
        self.replay = self.new_replay(self.replay_capacity)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        self.replay.add(trials, task_ids)
        agent = self.agent()
        summaries = agent.stored_summaries(trials)
        agent.track(summaries[:, :-1][trials.valid.bool()], self.sum_over_devices)
        self.keep(self.assess(agent.transitions(trials, summaries), trials.valid))

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        policy = super().plan_updates(new_steps, new_trials) if self.env_steps > self.warmup_steps else {}
        return policy | {"update_vae": self.vae_updates}

    def update_vae(self) -> Metrics:
        trials = self.replay.sample_trials(self.per_device(self.vae_batch_size))
        losses = self.vae.losses(trials, self.normalizer)
        self.minimize(losses)
        return losses
