"""States and goals of an env that follows Gymnasium's convention."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightmeta.functional.sequences import clock_features
from lightmeta.nn.inputs.moments import RunningMoments
from lightmeta.spaces import Field
from lightmeta.spec import Spec, Steps


def waves(point: Tensor, octaves: int) -> Tensor:
    """The sines and cosines of ``point [..., n]`` at frequencies 2, 4 and so on, ``[..., 2·n·octaves]``."""
    angles = (point.unsqueeze(-1) * 2.0 ** torch.arange(1, octaves + 1, device=point.device)).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def state_fields(spec: Spec) -> list[Field]:
    """The vectors that are no goal: ``observation``, and any further keys of the env's."""
    others = (each for each in spec.observation_fields if each.name not in ("achieved_goal", "desired_goal"))
    return [field for field in others if field.kind != "image"]


class GoalSpace(nn.Module):
    """Splits observations into states and goals, and scales both for networks.

    A *point* is a place in goal space. A *state* is the achieved point followed by the ``state_fields``.

    Args:
        max_steps_left: The largest τ.
        octaves: Networks also read sines and cosines of the achieved point, at this many frequencies.
    """

    mismatches: Tensor

    def __init__(self, spec: Spec, max_steps_left: int, octaves: int) -> None:
        super().__init__()
        self.spec, self.max_steps_left, self.octaves = spec, max_steps_left, octaves
        self.size = spec.field("achieved_goal").size
        self.state_columns = [
            spec.columns(each.name) for each in (spec.field("achieved_goal"), *state_fields(spec))
        ]
        self.state_size = self.size + sum(field.size for field in state_fields(spec))
        self.feature_size = self.state_size + 2 * self.size * (1 + octaves) + 2
        self.moments = RunningMoments(self.state_size)
        # How often each number of the point has differed from each number of the state.
        self.register_buffer("mismatches", torch.zeros(self.size, self.state_size))

    def state(self, observation: Tensor) -> Tensor:
        return torch.cat([observation[..., columns] for columns in self.state_columns], -1)

    def goal(self, observation: Tensor) -> Tensor:
        return observation[..., self.spec.columns("desired_goal")]

    def achieved(self, state: Tensor) -> Tensor:
        """φ(s)."""
        return state[..., : self.size]

    def moved_to(self, state: Tensor, point: Tensor) -> Tensor:
        """``state`` at another ``point``. Numbers that have always repeated the point's move with it."""
        repeats = (self.mismatches == 0).float()
        return state + (point - self.achieved(state)) @ (repeats / repeats.sum(0).clamp(min=1))

    def update(self, trials: Steps, sum_over_devices: Callable[[Tensor], Tensor], *, scales: bool) -> None:
        states = self.state(trials.next_observation)[trials.valid.bool()]
        differs = self.achieved(states).unsqueeze(2) != states.unsqueeze(1)
        self.mismatches += sum_over_devices(differs.sum(0).float())
        if scales:
            self.moments.update(states, sum_over_devices)

    @property
    def unit(self) -> Tensor:
        """A typical distance between points. One number serves all axes, which keeps distances true."""
        unit = self.moments.spread[: self.size].square().mean().sqrt()
        return unit.masked_fill(unit == 0, 1)

    def offset(self, state: Tensor, goal: Tensor) -> Tensor:
        """g - φ(s), in that unit."""
        return (goal - self.achieved(state)) / self.unit

    def features(self, state: Tensor, goal: Tensor, steps_left: Tensor) -> Tensor:
        """What networks read of (s, g, τ), which share their leading axes."""
        unit, centre = self.unit, self.moments.shift[: self.size]
        point, goal = (self.achieved(state) - centre) / unit, (goal - centre) / unit
        clock = clock_features(steps_left, max(1, self.max_steps_left))
        return torch.cat([self.moments(state), goal, goal - point, waves(point, self.octaves), clock], -1)
