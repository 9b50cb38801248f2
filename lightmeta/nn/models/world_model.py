"""DreamerV3's world model (Hafner et al., 2023)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from lightmeta.errors import ConfigError
from lightmeta.functional import masked_mean
from lightmeta.functional.choices import opened
from lightmeta.functional.sequences import clock_features, episode_clock, with_final
from lightmeta.functional.two_hot import symexp, symlog, symlog_bins, two_hot_loss, two_hot_mean
from lightmeta.nn.inputs.images import ConvDecoder, ImageEncoder, Perception
from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.nn.layers import normalized_mlp
from lightmeta.nn.models.latents import CategoricalLatent, Latent
from lightmeta.nn.models.rssm import LatentDynamics
from lightmeta.nn.part import Part
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps


class Arrivals(NamedTuple):
    """Each moment at which an agent looks, raw, with what led there. The first has a zero action and reward.

    Attributes:
        observation: ``[..., observation_size]``. After a reset inside a trial it is the new start.
        clock: ``[...]``, the steps since the episode began.
        action: ``[..., action_size]``.
        reward: ``[...]``.
        terminated: ``[...]``; 1 where the trial terminated, and less where an episode did (``Steps.ending``).
        valid: ``[...]``.
        mask: ``[..., action_size]``, the choices that are allowed here; ``None`` without masks.
    """

    observation: Tensor
    clock: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    valid: Tensor
    mask: Tensor | None = None

    @classmethod
    def along(cls, steps: Steps, discount: float = 1.0, longest: int | None = None) -> "Arrivals":
        """The ``[batch, time + 1]`` arrivals of consecutive ``steps [batch, time]``."""
        clock = episode_clock(steps.episode_start).float().unsqueeze(-1)
        mask, next_mask = steps.action_mask, steps.next_action_mask
        return cls(
            observation=with_final(steps.observation, steps.next_observation, steps.valid),
            clock=with_final(clock, clock + 1, steps.valid).squeeze(-1),
            action=pad(steps.action.clamp(-1, 1), (0, 0, 1, 0)),
            reward=pad(steps.reward, (1, 0)),
            terminated=pad(steps.ending(clock.squeeze(-1), discount, longest), (1, 0)),
            valid=pad(steps.valid, (1, 0), value=1.0),
            mask=None if mask is None or next_mask is None else with_final(mask, next_mask, steps.valid),
        )


class TwoHotHead(nn.Module):
    """Predicts a number of any scale, as a softmax over bins. It starts at exactly 0."""

    bins: Tensor

    def __init__(self, input_size: int, hidden_sizes: Sequence[int], bins: int, limit: float) -> None:
        super().__init__()
        self.network = normalized_mlp(input_size, hidden_sizes, bins, output_scale=0)
        self.register_buffer("bins", symlog_bins(bins, limit))

    def forward(self, features: Tensor) -> Tensor:
        return two_hot_mean(self.network(features), self.bins)

    def loss(self, features: Tensor, *targets: Tensor) -> Tensor:
        """The cross-entropy ``[...]``, summed over ``targets``."""
        logits = self.network(features)
        return torch.stack([two_hot_loss(logits, each, self.bins) for each in targets]).sum(0)


class WorldModel(Part):
    """Filters what an agent sees into a state [h, z], and predicts observations, rewards and endings from it.

    Args:
        latent: By default a ``CategoricalLatent``.
        image_encoder: For each image in the observation; by default a ``ConvEncoder``.
        memory_size: The length of h.
        width: The width of every hidden layer.
        layers: The hidden layers of the encoder and the decoder.
        reads_reward: Whether the encoder sees the last reward, without which tasks that differ only in
            reward look alike. By default it does, if the env is a task family.
        task_weight: If the encoder reads rewards, each state must also predict those of every step of its
            trial, from what was done and seen there. This weighs that loss, which teaches h the task.
        observation_weight: Multiplies the observation's squared error. Above 1, the state keeps finer detail.
        dynamics_weight: The weight of the KL that trains the prior.
        representation_weight: The weight of the KL that trains the posterior.
        free_nats: Neither KL is pushed below this, at each step. One bit of surprise needs it under 0.69.
        bins: The odd number of bins of a reward or a value.
        symlog_limit: The bins span the numbers whose symlog is within this of 0.
    """

    def __init__(
        self,
        *,
        latent: Latent | None = None,
        image_encoder: ImageEncoder | None = None,
        memory_size: int = 64,
        width: int = 64,
        layers: int = 2,
        reads_reward: bool | None = None,
        task_weight: float = 10.0,
        observation_weight: float = 1.0,
        dynamics_weight: float = 1.0,
        representation_weight: float = 0.1,
        free_nats: float = 1.0,
        bins: int = 255,
        symlog_limit: float = 20.0,
    ) -> None:
        super().__init__()
        checks.instance_of(Latent, latent=latent)
        checks.positive(memory_size=memory_size, width=width, layers=layers, symlog_limit=symlog_limit)
        checks.positive(observation_weight=observation_weight, dynamics_weight=dynamics_weight)
        checks.non_negative(representation_weight=representation_weight, free_nats=free_nats)
        checks.non_negative(task_weight=task_weight)
        if bins < 3 or bins % 2 == 0:
            raise ConfigError(f"bins must be odd and at least 3, so that one is at 0, but is {bins}.")
        self._unbuilt = (latent or self._chosen("latent", CategoricalLatent()), image_encoder, reads_reward)
        self.memory_size, self.width, self.layers = memory_size, width, layers
        self.observation_weight, self.free_nats = observation_weight, free_nats
        self.dynamics_weight, self.representation_weight = dynamics_weight, representation_weight
        self.task_weight = task_weight
        self.bins, self.symlog_limit = bins, symlog_limit

    def build(self, spec: Spec, discount: float) -> None:
        latent, image_encoder, reads_reward = self._unbuilt
        self.spec, self.discount, hidden = spec, discount, [self.width] * self.layers
        if reads_reward and spec.hide_reward:
            raise ConfigError("reads_reward is on, but data.hide_reward hides it. Unset one.")
        self.reads_reward = spec.has_tasks and not spec.hide_reward if reads_reward is None else reads_reward
        # The model must see a reset coming, if the state outlasts it.
        self.clock_size = 2 * (spec.episodes_per_trial > 1)
        self.perception = Perception(spec, image_encoder)
        inputs = self.perception.size + self.clock_size + self.reads_reward
        self.encoder = normalized_mlp(inputs, hidden[1:], self.width)
        self.dynamics = LatentDynamics(latent, self.memory_size, self.width, spec.action_size)
        self.size = self.dynamics.size
        numbers = spec.vector_size + self.clock_size
        decoders: list[nn.Module] = [normalized_mlp(self.size, hidden, numbers)] if numbers else []
        decoders += [ConvDecoder(self.size, field, (32, 32, 16)) for field in spec.image_fields]
        self.decoders = nn.ModuleList(decoders)
        self.reward = self.new_head([self.width])
        self.ending = normalized_mlp(self.size, [self.width], 1)
        if spec.has_action_mask:
            self.allowing = normalized_mlp(self.size, [self.width], spec.action_size)
        self.learns_task = self.reads_reward and self.task_weight > 0
        if self.learns_task:
            self.task_query = normalized_mlp(inputs - 1 + spec.action_size, [self.width], self.width)
            self.task_answer = normalized_mlp(self.memory_size, [self.width], self.width)

    def new_head(self, hidden_sizes: Sequence[int]) -> TwoHotHead:
        """A predictor of one number from the state, on this model's bins."""
        return TwoHotHead(self.size, hidden_sizes, self.bins, self.symlog_limit)

    def _numbers(self, observation: Tensor, clock: Tensor, normalizer: Normalizer) -> Tensor:
        vector = symlog(normalizer.observation(observation[..., : self.spec.vector_size]))
        times = clock_features(clock, self.spec.episode_steps, self.spec.open_ended)
        return torch.cat([times[..., : self.clock_size], vector], -1)

    def _inputs(self, observation: Tensor, clock: Tensor, reward: Tensor, normalizer: Normalizer) -> Tensor:
        rewards = [symlog(normalizer.reward_input(reward))] if self.reads_reward else []
        numbers = self._numbers(observation, clock, normalizer)
        return torch.cat([numbers, *self.perception.images(observation, normalizer), *rewards], -1)

    def embed(self, observation: Tensor, clock: Tensor, reward: Tensor, normalizer: Normalizer) -> Tensor:
        """e_t, ``[..., width]``."""
        return self.encoder(self._inputs(observation, clock, reward, normalizer))

    def forward(
        self, arrivals: Arrivals, normalizer: Normalizer, *, deterministic: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The state after each of ``arrivals [batch, time]``, and the posterior that its z came from."""
        embeddings = self.embed(arrivals.observation, arrivals.clock, arrivals.reward, normalizer)
        return self.dynamics(arrivals.action, embeddings, deterministic=deterministic)

    def continuation(self, state: Tensor) -> Tensor:
        """γ times the chance that the trial goes on from ``state``, ``[...]``."""
        return self.ending(state).squeeze(-1).sigmoid()

    def mask(self, state: Tensor) -> Tensor | None:
        """The choices that ``state`` is thought to allow, ``[..., action_size]``, if the env has masks."""
        if not self.spec.has_action_mask:
            return None
        return opened((self.allowing(state) > 0).float(), self.spec.actions.groups)

    def _decode(self, state: Tensor) -> Tensor:
        return torch.cat([decoder(state) for decoder in self.decoders], -1)

    def observation(self, state: Tensor, normalizer: Normalizer) -> Tensor:
        """The raw, flat observation that ``state`` stands for."""
        vector, pixels = self._decode(state)[..., self.clock_size :].tensor_split([self.spec.vector_size], -1)
        pixels = (normalizer.pixel_unit * (pixels + 1)).clamp(0, 255) if self.spec.image_fields else pixels
        return torch.cat([normalizer.raw_observation(symexp(vector)), pixels], -1)

    def open_loop(self, arrivals: Arrivals, normalizer: Normalizer, seen: int) -> Tensor:
        """The likeliest states ``[batch, time - seen]`` after ``seen`` arrivals, given only the actions."""
        known = Arrivals._make(None if column is None else column[:, :seen] for column in arrivals)
        state = self(known, normalizer, deterministic=True)[0][:, -1]
        states = []
        for action in arrivals.action[:, seen:].unbind(1):
            states.append(state := self.dynamics.imagine(state, action, deterministic=True))
        return torch.stack(states, 1)

    def losses(self, arrivals: Arrivals, normalizer: Normalizer) -> tuple[dict[str, Tensor], Tensor]:
        """The weighted terms of the loss, as means over valid arrivals, and the states ``[batch, time]``."""
        inputs = self._inputs(arrivals.observation, arrivals.clock, arrivals.reward, normalizer)
        states, posteriors = self.dynamics(arrivals.action, self.encoder(inputs))
        numbers = self._numbers(arrivals.observation, arrivals.clock, normalizer)
        pixels = normalizer.pixels(arrivals.observation[..., self.spec.vector_size :])
        errors = (self._decode(states) - torch.cat([numbers, pixels], -1)).square()
        # A quarter, because the recipe measures pixels on [0, 1].
        error = errors[..., : numbers.shape[-1]].sum(-1) + errors[..., numbers.shape[-1] :].sum(-1) / 4
        # Nothing led to the first arrival, so it has no reward, no ending and no prior to learn.
        later, led = states[:, 1:].contiguous(), arrivals.valid[:, 1:]
        goes_on = self.discount * (1 - arrivals.terminated[:, 1:])
        terms = {"reward_loss": self.reward.loss(later, normalizer.reward(arrivals.reward[:, 1:]))}
        ending = self.ending(later)[..., 0]
        terms["ending_loss"] = binary_cross_entropy_with_logits(ending, goes_on, reduction="none")
        terms |= self.kl_losses(posteriors[:, 1:], self.dynamics.prior(later[..., : self.memory_size]))
        if self.learns_task:
            terms["task_loss"] = self.task_loss(later, inputs, arrivals)
        losses = {name: masked_mean(term, led) for name, term in terms.items()}
        if self.spec.has_action_mask and arrivals.mask is not None:
            wrong = binary_cross_entropy_with_logits(self.allowing(states), arrivals.mask, reduction="none")
            losses["mask_loss"] = masked_mean(wrong.sum(-1), arrivals.valid)
        observation_loss = self.observation_weight * masked_mean(error, arrivals.valid)
        return {"observation_loss": observation_loss} | losses, states

    def task_loss(self, states: Tensor, inputs: Tensor, arrivals: Arrivals) -> Tensor:
        """For each of ``states [batch, n]``, its mean squared error on all the rewards of its trial.

        A reward is the dot product of one code for the state and one for the step, so all pairs cost little.
        """
        steps = self.task_query(torch.cat([inputs[..., :-1], arrivals.action], -1))
        predicted = self.task_answer(states[..., : self.memory_size]) @ steps.mT / self.width**0.5
        # A reset hides where the step before it arrived.
        known = (arrivals.valid * (arrivals.clock > 0)).unsqueeze(1)
        errors = (predicted.float() - inputs[..., -1].unsqueeze(1)).square()
        return self.task_weight * (errors * known).sum(-1) / known.sum(-1).clamp(min=1)

    def kl_losses(self, posterior: Tensor, prior: Tensor) -> dict[str, Tensor]:
        """One KL that moves only the prior and one that moves only the posterior, each ``[...]``."""
        kl, floor = self.dynamics.latent.kl, self.free_nats
        dynamics = self.dynamics_weight * kl(posterior.detach(), prior).clamp(min=floor)
        representation = self.representation_weight * kl(posterior, prior.detach()).clamp(min=floor)
        return {"dynamics_loss": dynamics, "representation_loss": representation}
