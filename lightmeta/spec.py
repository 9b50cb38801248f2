"""What a method knows of an environment, and the steps that it learns from."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightmeta.errors import ConfigError
from lightmeta.spaces import Codec, Field

# Before the name of each number that an env reports, in a batch of evaluation trials.
INFO = "info."
# Flags of a training batch that holds a stretch of long trials: the steps that the last batch held too, and
# whether the next will go on.
REPEATED, UNFINISHED = "repeated", "unfinished"
# The flag of a trial that a simulator's batch has from logs, and the column of the actions that those advise.
LOGGED, ADVICE = "logged", "advice"
# The column of what each step adds to each limit, and the flag of training trials that acted without noise.
COST, GREEDY = "cost", "greedy"
# The flag of the steps that a row took after its first trial, where it would otherwise have idled.
EXTRA = "extra"
GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")
# How far back a memory that keeps every step looks in each episode, if the env declares no limit.
OPEN_ENDED_WINDOW = 256

TaskFields = tuple[tuple[str, tuple[int, ...]], ...]
Limits = tuple[tuple[str, float], ...]


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The sizes and bounds of a task family. ``TaskDataModule.spec`` builds it.

    Methods see every observation as one flat float vector. An action is flat too: its numbers, in [-1, 1],
    and then a one-hot row for each of its choices. Both are converted only at the environment.

    Attributes:
        observation_fields: The parts of an observation, in their flattened order. Images come last.
        action_shape: The shape of a Box of floats, or else ``(action_size,)``.
        action_bounds: That Box's flattened lower and upper bounds, or else ``None``.
        action_start: The smallest action of a Discrete space.
        action_fields: The parts of any other action space, in their flattened order. Choices come last.
        has_action_mask: Whether steps say which choices are allowed.
        episode_steps: The time limit of an episode.
        open_ended: Whether that limit is only a cap, and says nothing of how long episodes are.
        independent_episodes: Whether an agent's memory is cleared at the start of each episode.
        flat_pixels: Whether a method that is given no ``image_encoder`` reads every pixel as a feature.
        episodes_per_trial: How many episodes of one task the agent's memory spans.
        has_tasks: Whether the env is a family of several tasks.
        task_size: The length of a task's numeric description, or 0 if it has none.
        task_fields: The name and shape of each parameter in that description, if they are known.
        hide_reward: Whether rewards serve only learning, and an agent never reads one.
        rewards_vary: Whether tasks may differ in their rewards.
        dynamics_vary: Whether tasks may differ in where actions lead.
        has_dense_reward: Whether steps carry a shaped reward that the agent does not see.
        reward_levels: The lower and the higher reward, if there are only two.
        grid_shape: Width and height, if the observation is a cell's (x, y).
        limits: The name of each of ``data.constraints``, and the most that it may sum to in an episode.
    """

    observation_fields: tuple[Field, ...]
    action_shape: tuple[int, ...]
    action_bounds: tuple[tuple[float, ...], tuple[float, ...]] | None
    action_start: int = 0
    action_fields: tuple[Field, ...] = ()
    has_action_mask: bool = False
    episode_steps: int
    open_ended: bool = False
    independent_episodes: bool = False
    flat_pixels: bool = False
    episodes_per_trial: int = 1
    has_tasks: bool = False
    task_size: int = 0
    task_fields: TaskFields = ()
    hide_reward: bool = False
    rewards_vary: bool = True
    dynamics_vary: bool = True
    has_dense_reward: bool = False
    reward_levels: tuple[float, float] | None = None
    grid_shape: tuple[int, int] | None = None
    limits: Limits = ()

    @cached_property
    def observations(self) -> Codec:
        """Between the env's observations and flat ones."""
        return Codec(self.observation_fields, "observation")

    @cached_property
    def actions(self) -> Codec:
        """Between the env's actions and flat ones."""
        if self.action_bounds is None:
            whole = Field(kind="discrete", shape=self.action_shape, start=self.action_start, dtype="int64")
        else:
            low, high = self.action_bounds
            whole = Field(shape=self.action_shape, low=low, high=high, dtype="float32")
        return Codec(self.action_fields or [whole], "action")

    @property
    def observation_size(self) -> int:
        return self.observations.size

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
        return self.actions.size

    @property
    def discrete(self) -> bool:
        """Whether an action is one choice, so that a critic can list the value of each."""
        return not self.actions.numbers and len(self.actions.groups) == 1

    @property
    def continuous(self) -> bool:
        """Whether an action holds no choice."""
        return not self.actions.groups

    @property
    def trial_steps(self) -> int:
        return self.episode_steps * self.episodes_per_trial

    @property
    def memory_steps(self) -> int:
        """How many steps a memory that keeps each of them must hold."""
        return OPEN_ENDED_WINDOW * self.episodes_per_trial if self.open_ended else self.trial_steps

    def split_task(self, vectors: Tensor) -> dict[str, Tensor]:
        """``vectors [..., task_size]`` as parameters ``[..., *shape]``, by name."""
        parts = vectors.split([math.prod(shape) for _, shape in self.task_fields], -1)
        pairs = zip(self.task_fields, parts, strict=True)
        return {name: part.reshape((*part.shape[:-1], *shape)) for (name, shape), part in pairs}

    @property
    def task_names(self) -> list[str]:
        """A name for each of a task's numbers, such as ``goal[0]``."""
        return [
            name + "".join(f"[{place}]" for place in index)
            for name, shape in self.task_fields
            for index in np.ndindex(shape)
        ]

    @property
    def action_limits(self) -> tuple[np.ndarray, np.ndarray]:
        """``action_bounds`` in float32, rounded inwards so that they also lie in a float64 space."""
        return self.actions.fields[0].limits

    def flatten_observations(self, observations: Any) -> np.ndarray:
        """Turn a batch of raw observations (an array, or dicts and tuples of them) into ``[batch, size]``."""
        return self.observations.encode(observations)

    def to_env_actions(self, actions: np.ndarray) -> Any:
        """Turn an agent's actions ``[batch, action_size]`` into a batch in the environment's own space."""
        return self.actions.decode(actions)

    def from_env_actions(self, actions: Any) -> np.ndarray:
        """The inverse of ``to_env_actions``."""
        if not self.action_fields:
            actions = np.reshape(actions, (len(actions), *self.actions.fields[0].raw_shape))
        return self.actions.encode(actions)

    def read_as(self, model: Spec) -> Spec:
        """This spec, flattening observations as ``model`` does, if those are the same arrays."""
        ours, theirs = ({f.keys: f for f in spec.observation_fields} for spec in (self, model))
        if ours.keys() == theirs.keys() and all(_same_array(ours[keys], theirs[keys]) for keys in ours):
            return replace(self, observation_fields=model.observation_fields, flat_pixels=model.flat_pixels)
        return self

    def difference(self, model: Spec) -> tuple[str, Any, Any] | None:
        """What keeps an agent of ``model`` from acting here: its name, and its value here and there."""
        # An agent from logs knows only how long a flat observation is.
        flat = model.observation_fields == (Field(shape=(self.vector_size,)),) and not self.image_fields
        if not flat and self.read_as(model).observation_fields != model.observation_fields:
            return "observation_fields", self.observations, model.observations
        ours, theirs = ([replace(f, dtype=None) for f in spec.actions.fields] for spec in (self, model))
        if ours == theirs:
            return None
        if self.action_fields or model.action_fields:
            return "action_fields", self.actions, model.actions
        names = ("action_shape", "action_bounds", "action_start")
        name = next(name for name in names if getattr(self, name) != getattr(model, name))
        return name, getattr(self, name), getattr(model, name)

    def require_compatible(self, model: Spec, *, training: bool) -> None:
        """Refuse a model that was built for other spaces or, for ``training``, for other trials."""
        names = ("episode_steps", "episodes_per_trial", "task_size", "hide_reward", "limits") * training
        names += ("has_action_mask",) * (training and model.has_action_mask)
        found = [self.difference(model), *((n, getattr(self, n), getattr(model, n)) for n in names)]
        for name, ours, theirs in filter(None, found):
            if ours != theirs:
                raise ConfigError(
                    f"The model was built for {name} {theirs}, but the data has {ours}. Use the same env "
                    "settings for both."
                    + " A run on logs takes them from data.action_bounds."
                    * (name == "action_bounds")
                )

    def to_dict(self) -> dict[str, Any]:
        """Plain data, which a checkpoint can hold without pickling a class."""
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Spec:
        data = _with_tuples(data)
        names = data.keys() & {"observation_fields", "action_fields"}
        return cls(**data | {name: tuple(Field(**field) for field in data[name]) for name in names})


def _same_array(ours: Field, theirs: Field) -> bool:
    """Whether ``theirs`` can flatten every value of ``ours``, and shows as much of it."""
    alike = ours.raw_shape == theirs.raw_shape and ours.hidden == theirs.hidden
    if theirs.groups:
        return alike and (ours.groups, ours.start, ours.low) == (theirs.groups, theirs.start, theirs.low)
    return alike and ours.kind != "discrete"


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
        action_mask: ``[..., action_size]``, 0 on the choices that were not allowed; ``None`` without masks.
        next_action_mask: The same at ``next_observation``.
        advice: ``[..., action_size]``, what logs or a teacher would do, or NaN; ``None`` without either.
        cost: ``[..., limits]``, what the step adds to each, or NaN in logs; ``None`` without limits.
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
    action_mask: Tensor | None = None
    next_action_mask: Tensor | None = None
    advice: Tensor | None = None
    cost: Tensor | None = None

    @classmethod
    def from_trials(cls, trials: Mapping[str, Tensor]) -> Steps:
        """Read a batch of whole trials, a TensorDict ``[trials, time]``."""
        names = [name for name in cls.__dataclass_fields__ if name in trials]
        return cls(**{name: trials[name].to(torch.float32) for name in names})

    def columns(self) -> dict[str, Tensor]:
        """Every tensor, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def trial_terminated(self) -> Tensor:
        """``terminated [trials, time]``, but only where the whole trial ends."""
        return self.terminated * (1 - pad(self.valid[:, 1:], (0, 1)))

    def ending(self, clock: Tensor, discount: float | Tensor, longest: int | Tensor | None = None) -> Tensor:
        """d ``[trials, time]``, the share of the trial's further value that each step gives up.

        An episode that terminates n steps short of the ``longest``, by default of these trials, sits those
        steps out, so d is 1 - γⁿ. Otherwise a fall would cost nothing before the trial's last episode.
        ``clock`` is each step's time within its episode.
        """
        lengths = (clock + 1) * self.valid
        idle = ((lengths.max() if longest is None else longest) - lengths).clamp(min=0)
        return torch.maximum(self.terminated * (1 - discount**idle), self.trial_terminated)

    @property
    def task_start(self) -> Tensor:
        """``[trials, time]``; 1 on a trial's first step, and on the first of each later ``task``."""
        changed = (self.task[:, 1:] != self.task[:, :-1]).any(-1) * self.valid[:, 1:]
        return pad(changed, (1, 0), value=1.0)

    def map(self, function: Callable[[Tensor], Tensor]) -> Steps:
        """Apply ``function`` to every tensor."""
        return Steps(**{name: function(value) for name, value in self.columns().items()})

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
        mask: ``[..., action_size]``, 0 on the choices that were not allowed; ``None`` without masks.
        next_mask: The same at ``next_features``.
        discount: ``[...]``, if it is not γ, as when ``next_features`` lie several steps ahead.
        actor_features: What the policy reads, if it has a memory of its own. Its loss then trains that.
        next_actor_features: The same at ``next_features``.
        target: ``[..., n]``, the critic's, if it is known already; and ``target_mass`` its weights.
        advice: As in ``Steps``.
        cost: As in ``Steps``; and ``cost_target [..., limits]`` is its critic's, if that is known already.
    """

    features: Tensor
    action: Tensor
    reward: Tensor
    next_features: Tensor
    terminated: Tensor
    mask: Tensor | None = None
    next_mask: Tensor | None = None
    discount: Tensor | None = None
    actor_features: Tensor | None = None
    next_actor_features: Tensor | None = None
    target: Tensor | None = None
    target_mass: Tensor | None = None
    advice: Tensor | None = None
    cost: Tensor | None = None
    cost_target: Tensor | None = None

    def for_actor(self) -> tuple[Tensor, Tensor]:
        """What the policy reads at s and at s′: by default the critic's features, without their gradient."""
        if self.actor_features is None or self.next_actor_features is None:
            return self.features.detach(), self.next_features
        return self.actor_features, self.next_actor_features

    @classmethod
    def of(cls, steps: Steps, features: Tensor, next_features: Tensor) -> Transitions:
        """``steps``, with features in place of their observations."""
        masks, more = (
            (steps.action_mask, steps.next_action_mask),
            {"advice": steps.advice, "cost": steps.cost},
        )
        return cls(features, steps.action, steps.reward, next_features, steps.terminated, *masks, **more)

    def map(self, function: Callable[[Tensor], Tensor]) -> Transitions:
        """Apply ``function`` to every tensor."""
        return Transitions._make(None if column is None else function(column) for column in self)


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
