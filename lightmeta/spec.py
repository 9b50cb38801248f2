"""What a method knows of an environment, and the steps that it learns from."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightmeta.errors import ConfigError

# The attributes on which two specs must agree, for an agent of one to act in the other.
SPACES = ("observation_fields", "action_shape", "action_bounds")
GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")


@dataclass(frozen=True, kw_only=True)
class Field:
    """One part of an observation.

    Attributes:
        name: Its key in a Dict observation, or ``None`` if it is the whole observation.
        kind: A ``vector`` is flattened, a ``discrete`` value becomes one-hot, and an ``image`` of bytes is
            flattened with its channels last.
        shape: The array's shape, or ``(classes,)`` for a discrete value.
        start: The smallest discrete value.
    """

    name: str | None = None
    kind: Literal["vector", "discrete", "image"] = "vector"
    shape: tuple[int, ...]
    start: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def image_axes(self) -> tuple[int, ...]:
        """An image's axes, with height and width first. Stacked frames count as channels."""
        if len(self.shape) == 4:
            return (1, 2, 0, 3)
        return (
            (1, 2, 0)
            if self.shape[0] < self.shape[-1] and len(self.shape) == 3
            else (0, 1, 2)[: len(self.shape)]
        )

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """An image's height, width and channels."""
        height, width, *channels = (self.shape[axis] for axis in self.image_axes)
        return height, width, math.prod(channels)

    def flatten(self, values: Any) -> np.ndarray:
        """Turn a batch of raw values into float32 rows ``[batch, size]``."""
        values = np.asarray(values)
        expected = () if self.kind == "discrete" else self.shape
        if values.ndim == 0 or values.shape[1:] != expected:
            name = "observation" if self.name is None else f"observation[{self.name!r}]"
            raise ConfigError(f"Each {name} must have shape {expected}, but has {values.shape[1:]}.")
        if self.kind == "discrete":
            values = values[:, None] == np.arange(self.start, self.start + self.size)
        if self.kind == "image":
            if values.dtype.kind == "f" and 0 < values.max(initial=0) <= 1:
                raise ConfigError("Images must be the env's own bytes, 0 to 255, but are scaled to [0, 1].")
            values = values.transpose(0, *(1 + axis for axis in self.image_axes))
        return values.reshape(len(values), self.size).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The sizes and bounds of a task family. ``TaskDataModule.spec`` builds it.

    Methods see every observation as one flat float vector. A continuous action lies in [-1, 1] and a
    discrete one is one-hot; both are converted only at the environment.

    Attributes:
        observation_fields: The parts of an observation, in their flattened order. Images come last.
        action_shape: The shape of a continuous action, or ``(choices,)`` for a discrete one.
        action_bounds: The flattened lower and upper bounds, or ``None`` for discrete actions.
        action_start: The smallest discrete action.
        episode_steps: The time limit of an episode.
        episodes_per_trial: How many episodes of one task the agent's memory spans.
        has_tasks: Whether the env is a family of several tasks.
        task_size: The length of a task's numeric description, or 0 if it has none.
        rewards_vary: Whether tasks may differ in their rewards.
        dynamics_vary: Whether tasks may differ in where actions lead.
        has_dense_reward: Whether steps carry a shaped reward that the agent does not see.
        reward_levels: The lower and the higher reward, if there are only two.
        grid_shape: Width and height, if the observation is a cell's (x, y).
    """

    observation_fields: tuple[Field, ...]
    action_shape: tuple[int, ...]
    action_bounds: tuple[tuple[float, ...], tuple[float, ...]] | None
    action_start: int = 0
    episode_steps: int
    episodes_per_trial: int = 1
    has_tasks: bool = False
    task_size: int = 0
    rewards_vary: bool = True
    dynamics_vary: bool = True
    has_dense_reward: bool = False
    reward_levels: tuple[float, float] | None = None
    grid_shape: tuple[int, int] | None = None

    @property
    def observation_size(self) -> int:
        return sum(field.size for field in self.observation_fields)

    @property
    def image_fields(self) -> tuple[Field, ...]:
        return tuple(field for field in self.observation_fields if field.kind == "image")

    @property
    def vector_size(self) -> int:
        """How much of a flat observation comes before its pixels."""
        return self.observation_size - sum(field.size for field in self.image_fields)

    @property
    def has_goals(self) -> bool:
        """Whether observations follow Gymnasium's convention for goals."""
        return {field.name for field in self.observation_fields} >= set(GOAL_KEYS)

    def field(self, name: str | None) -> Field:
        """The part of an observation that has this key."""
        return next(field for field in self.observation_fields if field.name == name)

    def columns(self, name: str | None) -> slice:
        """Where that part lies in a flat observation."""
        index = [field.name for field in self.observation_fields].index(name)
        start = sum(field.size for field in self.observation_fields[:index])
        return slice(start, start + self.observation_fields[index].size)

    def require_goals(self, method: str) -> None:
        """Refuse an env whose observations do not show a goal."""
        if not self.has_goals:
            raise ConfigError(
                f"env must show its goal for {method}, in a Dict of {', '.join(GOAL_KEYS)}. "
                "GoalPoint and UWall do."
            )
        if (achieved := self.field("achieved_goal").shape) != (desired := self.field("desired_goal").shape):
            raise ConfigError(
                f"env has an achieved_goal of shape {achieved}, but a desired_goal of {desired}."
            )

    @property
    def action_size(self) -> int:
        return math.prod(self.action_shape)

    @property
    def discrete(self) -> bool:
        return self.action_bounds is None

    @property
    def trial_steps(self) -> int:
        return self.episode_steps * self.episodes_per_trial

    @cached_property
    def action_limits(self) -> tuple[np.ndarray, np.ndarray]:
        """``action_bounds`` in float32, rounded inwards so that they also lie in a float64 space."""
        exact = np.array(self.action_bounds)
        low, high = exact.astype(np.float32)
        return (
            np.where(low < exact[0], np.nextafter(low, high), low),
            np.where(high > exact[1], np.nextafter(high, low), high),
        )

    def flatten_observations(self, observations: Any) -> np.ndarray:
        """Turn a batch of raw observations (an array, or a dict of arrays) into ``[batch, size]``."""
        parts = [
            field.flatten(observations if field.name is None else observations[field.name])
            for field in self.observation_fields
        ]
        return np.concatenate(parts, axis=1)

    def to_env_actions(self, actions: np.ndarray) -> np.ndarray:
        """Turn an agent's actions ``[batch, action_size]`` into a batch in the environment's own space."""
        if self.action_bounds is None:
            return actions.argmax(-1) + self.action_start
        low, high = self.action_limits
        scaled = (high + low) / 2 + (high - low) / 2 * actions
        return scaled.clip(low, high).reshape(len(actions), *self.action_shape)

    def from_env_actions(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of ``to_env_actions``."""
        actions = np.reshape(actions, (len(actions), -1))
        if self.action_bounds is None:
            return (actions == self.action_start + np.arange(self.action_size)).astype(np.float32)
        low, high = self.action_limits
        return ((2 * actions - high - low) / (high - low)).clip(-1, 1).astype(np.float32)

    def require_compatible(self, model: Spec, *, training: bool) -> None:
        """Refuse a model that was built for other spaces or, for ``training``, for other trials."""
        for name in SPACES + ("episode_steps", "episodes_per_trial", "task_size") * training:
            if getattr(self, name) != getattr(model, name):
                raise ConfigError(
                    f"The model was built for {name} {getattr(model, name)}, but the data has "
                    f"{getattr(self, name)}. Use the same env settings for both."
                    + " A run on logs takes them from data.action_bounds."
                    * (name == "action_bounds")
                )

    def to_dict(self) -> dict[str, Any]:
        """Plain data, which a checkpoint can hold without pickling a class."""
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Spec:
        data = _with_tuples(data)
        fields = tuple(Field(**field) for field in data["observation_fields"])
        return cls(**{**data, "observation_fields": fields})


def _with_tuples(data: Any) -> Any:
    """JSON turns tuples into lists."""
    if isinstance(data, Mapping):
        return {key: _with_tuples(value) for key, value in data.items()}
    return tuple(map(_with_tuples, data)) if isinstance(data, list | tuple) else data


@dataclass(frozen=True, kw_only=True)
class Steps:
    """Raw environment steps with any leading axes, as float tensors. Flags are 0 or 1.

    Attributes:
        observation: ``[..., observation_size]``, what the agent acted on.
        action: ``[..., action_size]``.
        reward: ``[...]``.
        next_observation: Where the action led. At an episode's end it is the true last observation.
        terminated: ``[...]``; the episode ended, and nothing more could be earned.
        truncated: ``[...]``; the episode was cut short.
        episode_start: ``[...]``; ``observation`` comes from a reset.
        valid: ``[...]``; 0 on the padding after a trial's end.
        dense_reward: ``[...]``; the family's shaped reward, or ``reward`` if it has none.
        task: ``[..., task_size]``, the true task. It is for supervision and pictures, never for acting.
    """

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    terminated: Tensor
    truncated: Tensor
    episode_start: Tensor
    valid: Tensor
    dense_reward: Tensor
    task: Tensor

    @classmethod
    def from_trials(cls, trials: Mapping[str, Tensor]) -> Steps:
        """Read a batch of whole trials, a TensorDict ``[trials, time]``."""
        return cls(**{name: trials[name].to(torch.float32) for name in cls.__dataclass_fields__})

    @property
    def trial_terminated(self) -> Tensor:
        """``terminated [trials, time]``, but only where the whole trial ends."""
        return self.terminated * (1 - pad(self.valid[:, 1:], (0, 1)))

    def map(self, function: Callable[[Tensor], Tensor]) -> Steps:
        """Apply ``function`` to every tensor."""
        return Steps(**{name: function(value) for name, value in vars(self).items()})

    def __getitem__(self, index: Any) -> Steps:
        return self.map(lambda value: value[index])


class Experience(NamedTuple):
    """One raw step of each agent in a batch. ``reward`` is ``[batch]``, and the rest ``[batch, size]``."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor


class Transitions(NamedTuple):
    """What RL losses read, with any leading axes.

    Attributes:
        features: ``[..., feature_size]``: the observation, and what the method knows of the task.
        action: ``[..., action_size]``.
        reward: ``[...]``, raw.
        next_features: ``[..., feature_size]``.
        terminated: ``[...]``.
    """

    features: Tensor
    action: Tensor
    reward: Tensor
    next_features: Tensor
    terminated: Tensor


class Scene(NamedTuple):
    """How to draw one task of a family that lives on a plane.

    Attributes:
        bounds: Left, right, bottom and top.
        goal: Where the task pays, if that is one place.
        goal_radius: The size of that place.
        walls: Lines, each a sequence of points.
    """

    bounds: tuple[float, float, float, float]
    goal: tuple[float, ...] | None = None
    goal_radius: float = 0.0
    walls: tuple[Sequence[tuple[float, float]], ...] = ()
