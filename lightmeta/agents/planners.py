"""Planners: they search over action sequences, with any model that can score those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightmeta import checks
from lightmeta.errors import ConfigError
from lightmeta.nn import Part
from lightmeta.nn.policies import choose

Model = Callable[[Tensor], Tensor]
"""Scores candidates ``[envs, candidates, horizon, action_size]``, giving ``[envs, candidates]``."""


class Planner(Part):
    """Samples action sequences, keeps the best, refits the sampling distribution to those, and repeats.

    A plan is ``[envs, horizon, action_size]``: the means of continuous actions, or the probabilities of
    discrete ones. A subclass says how much each of the best counts.

    Args:
        horizon: The steps in a plan.
        candidates: The sequences in each round.
        elites: How many of them are kept.
        iterations: The rounds for each action.
        std: The spread of the first round's continuous actions.
        min_std: The least spread of a later round's, and of an exploring agent's actions.
    """

    def __init__(
        self,
        *,
        horizon: int = 12,
        candidates: int = 128,
        elites: int = 16,
        iterations: int = 4,
        std: float = 1.0,
        min_std: float = 0.05,
    ) -> None:
        super().__init__()
        checks.positive(horizon=horizon, candidates=candidates, elites=elites, iterations=iterations)
        checks.positive(std=std, min_std=min_std)
        if elites > candidates:
            raise ConfigError(f"elites must be at most the {candidates} candidates, but is {elites}.")
        self.horizon, self.candidates, self.elites, self.iterations = horizon, candidates, elites, iterations
        self.std, self.min_std = std, min_std

    def weights(self, scores: Tensor) -> Tensor:
        """How much each elite counts, given their ``scores [envs, elites]``. They sum to 1."""
        raise NotImplementedError

    def forward(self, model: Model, plan: Tensor, *, discrete: bool = False) -> Tensor:
        """Improve ``plan``. Zeros are a plan without any preference, for both kinds of action."""
        shape, std = (len(plan), self.candidates, *plan.shape[1:]), torch.full_like(plan, self.std)
        for _ in range(self.iterations):
            if discrete:
                # The floor keeps every action in play, whatever an earlier plan preferred.
                actions = choose((plan + self.min_std).log().unsqueeze(1).expand(shape), deterministic=False)
            else:
                noise = torch.randn(shape, device=plan.device)
                actions = (plan.unsqueeze(1) + std.unsqueeze(1) * noise).clamp(-1, 1)
            scores, best = model(actions).topk(self.elites)
            elites, weight = (
                actions.take_along_dim(best[..., None, None], 1),
                self.weights(scores)[..., None, None],
            )
            plan = (weight * elites).sum(1)
            std = (weight * (elites - plan.unsqueeze(1)).square()).sum(1).sqrt().clamp(min=self.min_std)
        return plan

    def shifted(self, plan: Tensor) -> Tensor:
        """The warm start for the next step: the rest of ``plan``, and a blank last action."""
        return torch.nn.functional.pad(plan[:, 1:], (0, 0, 0, 1))


class CEM(Planner):
    """The cross-entropy method: all elites count alike."""

    def weights(self, scores: Tensor) -> Tensor:
        return torch.full_like(scores, 1 / scores.shape[-1])


class MPPI(Planner):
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
