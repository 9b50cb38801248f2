"""What VariBAD's latent must explain: rewards, transitions, or the task itself."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from lightmeta.errors import ConfigError
from lightmeta.functional.sequences import gather_steps, stratified_times
from lightmeta.nn.inputs.images import Perception, SeeingPart
from lightmeta.nn.inputs.normalizer import Normalizer, StepFeatures
from lightmeta.nn.layers import MLP
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps

RewardInputs = Literal["next_state", "transition"]


class Decoder(SeeingPart):
    """One reconstruction term of the ELBO.

    Args:
        hidden_sizes: The layer widths.
        weight: Multiplies this term.

    Attributes:
        target: What it decodes. Its term is logged as ``<target>_loss``.
    """

    target: str

    def __init__(self, *, hidden_sizes: Sequence[int] = (64, 64), weight: float = 1.0) -> None:
        super().__init__()
        checks.positive(hidden_sizes=hidden_sizes, weight=weight)
        self.hidden_sizes, self.weight = hidden_sizes, weight

    def build(self, spec: Spec, latent_size: int) -> None:
        """Create the layers."""
        raise NotImplementedError

    def loss(self, z: Tensor, trials: Steps, normalizer: Normalizer, decoded: Tensor) -> Tensor:
        """The error ``[trials, beliefs]`` of each ``z [trials, beliefs, latent_size]``, summed over steps.

        ``decoded [trials, beliefs]`` says how many of its trial's steps each z explains, from the first.
        """
        raise NotImplementedError


class StepDecoder(Decoder):
    """A decoder that makes one prediction for each pair of a belief and a step.

    Args:
        step_samples: Estimate each belief's sum from this many steps, without bias; null decodes them all.
    """

    network: MLP

    def __init__(
        self, *, hidden_sizes: Sequence[int] = (64, 64), weight: float = 1.0, step_samples: int | None = 16
    ) -> None:
        super().__init__(hidden_sizes=hidden_sizes, weight=weight)
        checks.positive(step_samples=step_samples)
        self.step_samples = step_samples

    def _seen(self, steps: Steps, normalizer: Normalizer) -> StepFeatures:
        """With features in place of images, if ``build`` has made a ``perception``."""
        perception = getattr(self, "perception", None)
        seen = perception.step_features(steps, normalizer) if perception else normalizer.step_features(steps)
        return normalizer.with_reward(seen, steps)

    def inputs(self, seen: StepFeatures) -> Tensor:
        """What the network reads beside z, ``[..., n]``."""
        raise NotImplementedError

    def labels(self, steps: Steps, seen: StepFeatures) -> Tensor:
        """What it should predict, ``[..., outputs]``."""
        raise NotImplementedError

    def error(self, prediction: Tensor, label: Tensor) -> Tensor:
        """``[...]``; the squared error, averaged over the outputs, by default."""
        return (prediction - label).square().mean(-1)

    def forward(self, z: Tensor, inputs: Tensor) -> Tensor:
        """The prediction for ``z [..., latent_size]`` and ``inputs [..., n]``; axes broadcast."""
        shape = torch.broadcast_shapes(z.shape[:-1], inputs.shape[:-1])
        return self.network(torch.cat([z.expand(*shape, -1), inputs.expand(*shape, -1)], -1))

    def loss(self, z: Tensor, trials: Steps, normalizer: Normalizer, decoded: Tensor) -> Tensor:
        seen = self._seen(trials, normalizer)
        time, weight = stratified_times(decoded, trials.valid.shape[1], self.step_samples)
        inputs = gather_steps(self.inputs(seen), time.flatten(1)).unflatten(1, time.shape[1:])
        labels = gather_steps(self.labels(trials, seen), time.flatten(1)).unflatten(1, time.shape[1:])
        return (weight * self.error(self(z.unsqueeze(2), inputs), labels)).sum(-1)


class RewardDecoder(Decoder):
    """A decoder of rewards. It can also say what a belief expects to earn."""

    target = "reward"

    def expected_reward(self, z: Tensor, steps: Steps, normalizer: Normalizer) -> Tensor:
        """The mean raw reward ``[...]`` of ``steps [...]`` under ``z [..., latent_size]``; axes broadcast."""
        raise NotImplementedError


class _StepRewardDecoder(StepDecoder, RewardDecoder):
    def __init__(self, *, reads: RewardInputs = "transition", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reads = reads

    def build(self, spec: Spec, latent_size: int) -> None:
        checks.one_of(["next_state", "transition"], reads=self.reads)
        self.perception = Perception(spec, self.image_encoder)
        more = self.perception.size + spec.action_size if self.reads == "transition" else 0
        self.network = MLP(latent_size + self.perception.size + more, self.hidden_sizes, 1)

    def inputs(self, seen: StepFeatures) -> Tensor:
        if self.reads == "next_state":
            return seen.next_observation
        return torch.cat([seen.next_observation, seen.change, seen.action], -1)


class GaussianRewardDecoder(_StepRewardDecoder):
    """Predicts the reward, with a squared error.

    Args:
        reads: ``next_state`` is s′ alone, and ``transition`` adds s′ - s and the action.
    """

    def labels(self, steps: Steps, seen: StepFeatures) -> Tensor:
        return seen.reward

    def expected_reward(self, z: Tensor, steps: Steps, normalizer: Normalizer) -> Tensor:
        return normalizer.raw_reward(self(z, self.inputs(self._seen(steps, normalizer))))


class BernoulliRewardDecoder(_StepRewardDecoder):
    """Predicts which of a family's two rewards a step earns, with a cross-entropy.

    Args:
        reads: ``next_state`` is s′ alone, and ``transition`` adds s′ - s and the action.
    """

    def __init__(self, *, reads: RewardInputs = "next_state", **kwargs: Any) -> None:
        super().__init__(reads=reads, **kwargs)

    def build(self, spec: Spec, latent_size: int) -> None:
        self.low, self.high = _two_rewards(self, spec)
        super().build(spec, latent_size)

    def labels(self, steps: Steps, seen: StepFeatures) -> Tensor:
        return (steps.reward > (self.low + self.high) / 2).float().unsqueeze(-1)

    def error(self, prediction: Tensor, label: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(prediction, label, reduction="none").squeeze(-1)

    def expected_reward(self, z: Tensor, steps: Steps, normalizer: Normalizer) -> Tensor:
        chance = self(z, self.inputs(self._seen(steps, normalizer))).sigmoid().squeeze(-1)
        return self.low + (self.high - self.low) * chance


class CellRewardDecoder(RewardDecoder):
    """For grids: from z alone, the chance that each cell pays the higher of two rewards."""

    def build(self, spec: Spec, latent_size: int) -> None:
        if spec.grid_shape is None:
            raise ConfigError("decoders has a CellRewardDecoder, but this env is no grid. Set it to null.")
        self.low, self.high = _two_rewards(self, spec)
        width, self.height = spec.grid_shape
        self.cells = width * self.height
        self.network = MLP(latent_size, self.hidden_sizes, self.cells)

    def arrivals(self, steps: Steps) -> Tensor:
        """The cell of each s′, one-hot: ``[..., cells]``."""
        x, y = steps.next_observation.round().split(1, -1)
        return (x * self.height + y == torch.arange(self.cells, device=x.device)).float()

    def loss(self, z: Tensor, trials: Steps, normalizer: Normalizer, decoded: Tensor) -> Tensor:
        # A cell's steps share one logit, so the sum over steps needs only two counts for each cell.
        arrivals = self.arrivals(trials)
        paid = arrivals * (trials.reward > (self.low + self.high) / 2).unsqueeze(-1)
        counts = torch.nn.functional.pad(torch.cat([arrivals, paid], -1).cumsum(1), (0, 0, 1, 0))
        visits, payments = gather_steps(counts, decoded).chunk(2, -1)
        logits = self.network(z)
        return (visits * softplus(logits) - payments * logits).sum(-1)

    def expected_reward(self, z: Tensor, steps: Steps, normalizer: Normalizer) -> Tensor:
        chance = (self.network(z).sigmoid() * self.arrivals(steps)).sum(-1)
        return self.low + (self.high - self.low) * chance


class StateDecoder(StepDecoder):
    """Predicts s′ - s from s and the action, with a squared error averaged over the dimensions."""

    target = "state"

    def build(self, spec: Spec, latent_size: int) -> None:
        self.perception = Perception(spec, self.image_encoder)
        inputs = latent_size + self.perception.size + spec.action_size
        self.network = MLP(inputs, self.hidden_sizes, spec.observation_size)

    def inputs(self, seen: StepFeatures) -> Tensor:
        return torch.cat([seen.observation, seen.action], -1)

    def labels(self, steps: Steps, seen: StepFeatures) -> Tensor:
        if not self.perception.fields:
            return seen.change
        # Pixels, because an encoder that had to predict its own features would make them constant.
        numbers = self.perception.vector_size
        pixels = (steps.next_observation - steps.observation)[..., numbers:] / 127.5
        return torch.cat([seen.change[..., :numbers], pixels], -1)

    def expected_change(self, z: Tensor, steps: Steps, normalizer: Normalizer) -> Tensor:
        """The raw s′ - s of ``steps [...]`` under ``z [..., latent_size]``; axes broadcast."""
        return normalizer.raw_change(self(z, self.inputs(self._seen(steps, normalizer))))


class TaskDecoder(Decoder):
    """Predicts the true task's numbers, with a squared error. It supervises z, and is never needed to act."""

    target = "task"

    def build(self, spec: Spec, latent_size: int) -> None:
        if not spec.task_size:
            raise ConfigError("decoders has a TaskDecoder, but this env's tasks hold no numbers. Remove it.")
        self.network = MLP(latent_size, self.hidden_sizes, spec.task_size)

    def loss(self, z: Tensor, trials: Steps, normalizer: Normalizer, decoded: Tensor) -> Tensor:
        return (self.network(z) - trials.task[:, :1]).square().mean(-1)


def default_decoders(spec: Spec) -> list[Decoder]:
    """A decoder for whatever differs between the family's tasks."""
    decoders: list[Decoder] = [StateDecoder()] if spec.dynamics_vary else []
    if spec.rewards_vary or not decoders:
        two_levels = CellRewardDecoder if spec.grid_shape else BernoulliRewardDecoder
        decoders.insert(0, two_levels() if spec.reward_levels else GaussianRewardDecoder())
    return decoders


def _two_rewards(decoder: Decoder, spec: Spec) -> tuple[float, float]:
    if spec.reward_levels is None:
        raise ConfigError(
            f"decoders has a {type(decoder).__name__}, which needs an env with only two rewards. "
            "Use a GaussianRewardDecoder."
        )
    return spec.reward_levels
