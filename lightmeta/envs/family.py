"""What a task family is."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

from lightmeta.envs.adapters.fields import spec_of_spaces
from lightmeta.envs.tasks import Task, task_numbers
from lightmeta.errors import ConfigError
from lightmeta.spec import Scene, Spec

Maker = Callable[..., Any]
"""Creates an env or a family from keyword arguments."""

Controller = Callable[[Tensor, Tensor, int], Tensor]
"""A scripted policy: observations, task vectors and the step's place in the trial give actions."""


# Where an episode is cut if the env declares no limit. It is far off, because a good policy can last far
# longer than a random one, and it costs nothing until it is reached.
EPISODE_CAP = 10_000
# Many simulators take their seed as a C int.
SEED_LIMIT = 2**31


class Outcome(NamedTuple):
    """One step of a batch of envs. All but the first two may be left out.

    Attributes:
        observation: ``[envs, observation_size]``, where the step led, also if it ended the episode.
        reward: ``[envs]``.
        dense_reward: ``[envs]``, a shaped reward that the agent does not see.
        success: ``[envs]``, 0 or 1.
        terminated: ``[envs]``, in NumPy or torch; nothing more can be earned.
        truncated: ``[envs]``, likewise; the episode was cut short. The family's time limit applies anyway.
        action_mask: That of ``observation``, if the simulator has already moved on from it.
        info: Other numbers ``[envs]`` for a test to report, by name, in NumPy or torch; NaN where absent.
    """

    observation: Tensor
    reward: Tensor
    dense_reward: Tensor | None = None
    success: Tensor | None = None
    terminated: np.ndarray | Tensor | None = None
    truncated: np.ndarray | Tensor | None = None
    action_mask: Tensor | None = None
    info: Mapping[str, np.ndarray | Tensor] | None = None


class Simulator(ABC):
    """A batch of envs of one family, none of which resets by itself.

    Observations and actions are flat float tensors: an action's numbers lie in [-1, 1], and its choices are
    one-hot. ``spec.observations.encode`` and ``spec.actions.decode`` convert any other.

    Attributes:
        resets_together: Whether ``reset`` restarts every row. It is then called only once all episodes are
            over, and until then the finished rows idle.
        restarted: If it ``resets_together``: the rows that began an episode by themselves in the latest step.
            ``reset`` may then be called for those while others run, and only gives the observations.
        skips_rows: Whether a row that is not stepped costs nothing. Otherwise on-policy methods use it.
        seed_limit: The seeds that ``start`` gets are below this, 2³¹.
        reports_info: Whether an outcome's ``info`` is read. It is set during a test.
    """

    resets_together = reports_info = skips_rows = False
    restarted: np.ndarray | None = None
    seed_limit = SEED_LIMIT

    @abstractmethod
    def start(self, tasks: Sequence[Task], seed: int) -> Tensor:
        """Give each env its task, seed it and reset it. Returns ``[envs, observation_size]``."""

    @abstractmethod
    def reset(self, rows: np.ndarray) -> Tensor:
        """Start a new episode where ``rows [envs]`` is true. Returns every env's observation."""

    @abstractmethod
    def step(self, action: Tensor, rows: np.ndarray) -> Outcome:
        """Step where ``rows [envs]`` is true. The other rows may hold anything finite."""

    def change_tasks(self, tasks: Sequence[Task], rows: np.ndarray) -> None:
        """Let the running episodes go on in ``tasks``, which are new where ``rows [envs]`` is true."""
        raise ConfigError(f"{type(self).__name__} has no change_tasks(tasks, rows).")

    def action_mask(self) -> Tensor | None:
        """``[envs, action_size]``, 0 on the choices that are not allowed now, if the family has masks."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the envs hold."""


class TaskFamily(ABC):
    """A distribution over tasks that share their spaces, with the defaults that suit it.

    Attributes:
        observation_space: That of one env, as is ``action_space``.
        episode_steps: The time limit, or ``None`` if the simulator ends every episode itself.
        episodes_per_trial: How many episodes of one task the agent's memory spans.
        has_action_mask: Whether its simulators have an ``action_mask``.
        all_tasks: Every task of a small finite family, which then serves each split. Otherwise ``None``.
        split_tasks: A benchmark's own tasks for ``train``, ``val`` and ``test``. Otherwise ``None``.
        split_sizes: The default number of tasks of each split; ``None`` is a fresh task in every trial.
        evaluation_trials: The default least number of trials in a validation and in a test.
        test_protocol: How many episodes a test trial adapts for, and how many it then scores, each from the
            adapted memory. By default a test trial is like any other, and its last episode is scored.
        parameters: What a task may set beside its own keys, each with the env's own value if that is known.
        parallel_envs: The most envs that an evaluation steps at once.
        rewards_vary: Whether tasks may differ in their rewards.
        dynamics_vary: Whether tasks may differ in where actions lead.
        can_relabel: Whether tasks differ only in a reward that ``relabel`` gives.
        has_dense_reward: Whether steps carry a shaped reward that the agent does not see.
        reward_levels: The lower and the higher reward, if there are only two.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    episode_steps: int | None = None
    episodes_per_trial: int = 1
    has_action_mask: bool = False
    all_tasks: Sequence[Task] | None = None
    split_tasks: Mapping[str, Sequence[Task]] | None = None
    split_sizes: Mapping[str, int | None] = {"train": 40, "val": 10, "test": 10}
    evaluation_trials: Mapping[str, int] = {"val": 10, "test": 100}
    test_protocol: tuple[int, int] | None = None
    parameters: Mapping[str, Any] = MappingProxyType({})
    parallel_envs: int = 16
    rewards_vary: bool = True
    dynamics_vary: bool = True
    has_dense_reward: bool = False
    can_relabel: bool = False
    reward_levels: tuple[float, float] | None = None

    @abstractmethod
    def sample_task(self, rng: np.random.Generator) -> Task:
        """Draw one task."""

    def sample_held_out_task(self, rng: np.random.Generator) -> Task:
        """Draw a task for validation or testing; by default like any other."""
        return self.sample_task(rng)

    @abstractmethod
    def simulator(self, num_envs: int, device: torch.device) -> Simulator:
        """A batch of envs whose tensors are on ``device``."""

    def simulator_size(self, trials: int) -> int:
        """The envs of the simulator that evaluates so many ``trials``. With fewer, it plays them in turns."""
        return trials

    def share_among(self, devices: int) -> None:  # noqa: B027
        """Hear how many processes will each make simulators of their own."""

    def close(self) -> None:  # noqa: B027
        """Release what all of its simulators share. They are not used again, but new ones may be made."""

    def relabel(
        self, observation: np.ndarray, action: np.ndarray, next_observation: np.ndarray, task: Task
    ) -> np.ndarray:
        """The rewards ``[steps]`` that flat steps ``[steps, size]`` would earn in ``task``."""
        raise NotImplementedError

    def rendering_env(self) -> gymnasium.Env:
        """One env whose ``render`` returns images."""
        raise ConfigError(f"{type(self).__name__} does not render.")

    def example_task(self) -> Task:
        """One task, always the same."""
        return self.sample_task(np.random.default_rng(0))

    def check_task(self, task: Task) -> None:
        """Refuse a task that someone wrote by hand, unless it has the form of this family's own."""
        example, numbers = self.example_task(), task_numbers(task)
        same_keys = not isinstance(example, Mapping) or (isinstance(task, Mapping) and {*task} == {*example})
        same_size = len(numbers) == len(task_numbers(example))
        if not (same_keys and same_size and all(map(math.isfinite, numbers))):
            raise ConfigError(f"The task {task} does not fit this env, whose tasks look like {example}.")

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        """Scripted policies whose returns put a result in perspective, such as ``oracle``."""
        return {}

    def scene(self, task: Task) -> Scene | None:
        """How to draw ``task``, if the family lives on a plane."""
        return None

    def position(self, observation: Tensor) -> Tensor:
        """Where on that plane a flat ``observation [..., size]`` puts the agent, ``[..., 2]``."""
        return observation

    def spaces(self) -> Spec:
        """A spec that knows only how observations and actions are flattened."""
        return spec_of_spaces(self.observation_space, self.action_space)

    def read_as(self, model: Spec) -> None:  # noqa: B027
        """From now on, flatten observations as a stored ``model`` does, if there is more than one way."""

    def spec(self) -> Spec:
        """What a method needs to know of this family."""
        return dataclasses.replace(
            self.spaces(),
            has_action_mask=self.has_action_mask,
            episode_steps=self.episode_steps or EPISODE_CAP,
            open_ended=not self.episode_steps,
            episodes_per_trial=self.episodes_per_trial,
            has_tasks=self.all_tasks is None or len(self.all_tasks) > 1,
            task_size=len(task_numbers(self.example_task())),
            rewards_vary=self.rewards_vary,
            dynamics_vary=self.dynamics_vary,
            has_dense_reward=self.has_dense_reward,
            reward_levels=self.reward_levels,
        )


def host_flags(flags: Any) -> Any:
    """``[envs]`` in NumPy, for an array or a tensor; false for ``None``."""
    if flags is None:
        return False
    return np.array(flags.cpu() if isinstance(flags, Tensor) else flags, dtype=bool).reshape(-1)


def host_numbers(values: Any) -> np.ndarray:
    """A copy ``[envs]`` in NumPy's float64, for an array or a tensor."""
    return np.array(values.numpy(force=True) if isinstance(values, Tensor) else values, dtype=float).reshape(
        -1
    )
