"""Planners that search over action sequences, with any model that can score those."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightmeta.errors import ConfigError
from lightmeta.functional.choices import choose, per_choice
from lightmeta.functional.descent import adam_descent
from lightmeta.functional.sequences import gather_steps
from lightmeta.planners.base import Planner
from lightmeta.settings import checks
from lightmeta.spec import Spec

Model = Callable[[Tensor], Tensor]
"""Scores candidates ``[envs, candidates, horizon, action_size]``, giving ``[envs, candidates]``."""

Discrete = bool | Sequence[int]
"""Whether an action is one choice; or, if it holds several parts, the length of each choice at its end."""

# What a plan loses for beginning with a choice that is not allowed.
FORBIDDEN_COST = 1e6


class ActionPlanner(Planner):
    """Improves a plan, ``[envs, horizon, action_size]``, against a model that scores action sequences.

    Args:
        horizon: The steps in a plan.
        min_std: The spread of an exploring agent's actions, and the least spread of a round's samples.

    Attributes:
        needs_gradients: Whether it differentiates the model, and so needs continuous actions.
    """

    needs_gradients = False

    def __init__(self, *, horizon: int = 12, min_std: float = 0.05) -> None:
        super().__init__()
        checks.positive(horizon=horizon, min_std=min_std)
        self.horizon, self.min_std = horizon, min_std

    @abstractmethod
    def forward(self, model: Model, plan: Tensor, *, discrete: Discrete = False) -> Tensor:
        """Improve ``plan``: an action's numbers, and the probabilities of its choices. Zeros are no plan."""

    def replan(self, model: Model, plan: Tensor, spec: Spec, mask: Tensor | None) -> Tensor:
        """The plan that follows the last step's. It begins within ``mask [envs, action_size]``."""
        start = self.shifted(plan)
        if mask is None:
            return self(model, start, discrete=choices_of(spec))

        def obeying(actions: Tensor) -> Tensor:
            return model(actions) - FORBIDDEN_COST * (actions[:, :, 0] * (1 - mask.unsqueeze(1))).sum(-1)

        choices = slice(spec.actions.numbers, None)
        start[:, 0, choices] = (start[:, 0, choices] + 1) * mask[:, choices]
        return self(obeying, start, discrete=choices_of(spec))

    def shifted(self, plan: Tensor) -> Tensor:
        """The warm start for the next step: the rest of ``plan``, and a blank last action."""
        return torch.nn.functional.pad(plan[:, 1:], (0, 0, 0, 1))

    def first_action(self, plan: Tensor, *, discrete: Discrete, deterministic: bool) -> Tensor:
        """What to do now, ``[envs, action_size]``."""
        return self._draw(plan[:, 0], None if deterministic else self.min_std, discrete)

    def _draw(self, plan: Tensor, std: Tensor | float | None, discrete: Discrete) -> Tensor:
        """Actions around ``plan [..., action_size]``, or without ``std`` its likeliest."""
        groups = [plan.shape[-1]] if discrete is True else list(discrete or ())
        size = plan.shape[-1] - sum(groups)
        numbers, choices = plan[..., :size], plan[..., size:]
        if size and std is not None:
            spread = std[..., :size] if isinstance(std, Tensor) else std
            numbers = numbers + spread * torch.randn(numbers.shape, device=plan.device)
        if groups:
            # The floor keeps every value in play, whatever an earlier plan preferred.
            logits = (choices + self.min_std).log()
            choices = per_choice(partial(choose, deterministic=std is None), logits, groups)
        return torch.cat([numbers, choices], -1)

    def require_fit(self, spec: Spec) -> None:
        """Refuse actions that it cannot search over."""
        if self.needs_gradients and not spec.continuous:
            raise ConfigError(f"planner is a {type(self).__name__}, which needs continuous actions. Use CEM.")


def choices_of(spec: Spec) -> Discrete:
    """A planner's ``discrete`` for these actions."""
    return spec.discrete or spec.actions.groups or False


class SamplingPlanner(ActionPlanner):
    """Samples action sequences, keeps the best, refits the sampling distribution to those, and repeats.

    A subclass says how much each of the best counts.

    Args:
        candidates: The sequences in each round.
        elites: How many of them are kept.
        iterations: The rounds for each action.
        std: The spread of the first round's continuous actions.
    """

    def __init__(
        self, *, candidates: int = 128, elites: int = 16, iterations: int = 4, std: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        checks.positive(candidates=candidates, elites=elites, iterations=iterations, std=std)
        if elites > candidates:
            raise ConfigError(f"elites must be at most the {candidates} candidates, but is {elites}.")
        self.candidates, self.elites, self.iterations, self.std = candidates, elites, iterations, std

    def weights(self, scores: Tensor) -> Tensor:
        """How much each elite counts, given their ``scores [envs, elites]``. They sum to 1."""
        raise NotImplementedError

    def forward(self, model: Model, plan: Tensor, *, discrete: Discrete = False) -> Tensor:
        shape, std = (len(plan), self.candidates, *plan.shape[1:]), torch.full_like(plan, self.std)
        for _ in range(self.iterations):
            actions = self._draw(plan.unsqueeze(1).expand(shape), std.unsqueeze(1), discrete).clamp(-1, 1)
            scores, best = model(actions).topk(self.elites)
            elites = actions.take_along_dim(best[..., None, None], 1)
            weight = self.weights(scores)[..., None, None]
            plan = (weight * elites).sum(1)
            std = (weight * (elites - plan.unsqueeze(1)).square()).sum(1).sqrt().clamp(min=self.min_std)
        return plan


class CEM(SamplingPlanner):
    """The cross-entropy method: all elites count alike."""

    def weights(self, scores: Tensor) -> Tensor:
        return torch.full_like(scores, 1 / scores.shape[-1])


class RandomShooting(CEM):
    """The best of one round of samples."""

    def __init__(self, *, candidates: int = 512, **kwargs: Any) -> None:
        super().__init__(candidates=candidates, elites=1, iterations=1, **kwargs)


class MPPI(SamplingPlanner):
    """Model-predictive path integral control: elites count by the softmax of their scores.

    Args:
        sharpness: κ, which multiplies the scores.
    """

    def __init__(self, *, sharpness: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        checks.positive(sharpness=sharpness)
        self.sharpness = sharpness

    def weights(self, scores: Tensor) -> Tensor:
        return (self.sharpness * scores).softmax(-1)


class GradientSearch(ActionPlanner):
    """Ascends the score by projected Adam, from the last plan and from random ones, and keeps the best.

    Args:
        candidates: The starts.
        iterations: Adam's steps.
        rate: Adam's first step size.
    """

    needs_gradients = True

    def __init__(
        self, *, candidates: int = 16, iterations: int = 30, rate: float = 0.15, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        checks.positive(candidates=candidates, iterations=iterations, rate=rate)
        self.candidates, self.iterations, self.rate = candidates, iterations, rate

    def forward(self, model: Model, plan: Tensor, *, discrete: Discrete = False) -> Tensor:
        def objective(flat: Tensor) -> Tensor:
            return -model(flat.unflatten(-1, plan.shape[1:]))

        starts = 2 * torch.rand(len(plan), self.candidates, plan[0].numel(), device=plan.device) - 1
        starts[:, 0], bound = plan.flatten(1), plan.new_ones(())
        found = adam_descent(objective, starts, -bound, bound, self.iterations, self.rate)
        return cheapest(found, objective(found)).view_as(plan)


def cheapest(candidates: Tensor, cost: Tensor) -> Tensor:
    """Each env's row of ``candidates [envs, candidates, ...]`` with the least ``cost [envs, candidates]``."""
    assert cost.shape == candidates.shape[:2], f"The model gave {cost.shape} for {candidates.shape}."
    return gather_steps(candidates, cost.argmin(1, keepdim=True)).squeeze(1)
