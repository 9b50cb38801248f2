"""Any Gymnasium env as a task family."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from lightmeta.envs.adapters.fields import Hide, action_codec, centred, spec_of_spaces
from lightmeta.envs.adapters.group import EnvGroup, Reading, Results, attribute, keeping_streams, mask_of
from lightmeta.envs.adapters.parameters import Parameterized
from lightmeta.envs.adapters.remapping import require_remapped_masks
from lightmeta.envs.adapters.workers import WorkerGroups
from lightmeta.envs.adapters.wrappers import refusing
from lightmeta.envs.family import SEED_LIMIT, Maker, Outcome, Simulator, TaskFamily
from lightmeta.envs.tasks import Task, task_numbers
from lightmeta.errors import ConfigError
from lightmeta.masks import encode_mask
from lightmeta.spaces import Field
from lightmeta.spec import Spec

ENV_DEFAULTS = (
    *("episodes_per_trial", "evaluation_trials", "test_protocol", "all_tasks", "split_tasks", "split_sizes"),
    *("rewards_vary", "dynamics_vary", "has_dense_reward"),
)
# What other meta-RL code calls those two.
OTHER_NAMES = ("sample_tasks", "reset_task", "get_all_task_idx")


class EnvFamily(TaskFamily):
    """The tasks of an env that can draw and set them; otherwise its one task.

    Such an env may also set the attributes in ``ENV_DEFAULTS``, which mean what they do on a ``TaskFamily``.
    """

    @property
    @abstractmethod
    def env(self) -> Any:
        """One instance, which is made again if it was closed."""

    def _read_tasks(self, setter: str, own: Any) -> None:
        self.has_tasks = attribute(own, setter) is not None
        if self.has_tasks != (attribute(own, "sample_task") is not None):
            raise ConfigError(f"The env must define both sample_task(rng) and {setter}, or neither.")
        if self.has_tasks:
            self.episodes_per_trial = 2
        elif not self.parameters and (
            found := [name for name in OTHER_NAMES if callable(attribute(own, name))]
        ):
            raise ConfigError(
                f"The env offers tasks by {' and '.join(found)}, and would run only one. Give it "
                f"sample_task(rng), which returns one task, and {setter}."
            )
        else:
            self.all_tasks = [{}]
        for name in ENV_DEFAULTS:
            if (value := attribute(self.env, name)) is not None:
                setattr(self, name, value)
        if self.has_tasks and set(self.parameters) - set(self.example_task() if self.parameters else ()):
            # The env speaks of its own tasks, and a parameter can change anything.
            self.rewards_vary = self.dynamics_vary = True
        self.can_relabel = attribute(self.env, "relabel") is not None and not self.dynamics_vary

    def _read_spaces(self, hide: Hide) -> None:
        """Spaces say neither whether there are masks nor where values lie, so this takes one step."""
        self._spaces = spec_of_spaces(self.observation_space, self.action_space, hide)
        self.actions, codec = action_codec(self.action_space), self._spaces.observations
        task, seen = self.example_task(), []
        # A fault is left for the first trial, which can name its task. Some envs only lend their spaces.
        with keeping_streams(), torch.enable_grad(), suppress(Exception):
            for observation, mask in self._first_step(task):
                self.has_action_mask |= bool(self.actions.groups) and mask is not None
                seen.append([_copied(codec.pick(observation, field), field) for field in codec.fields])
        # An env's relabel takes flat observations in its own units.
        if seen and not self.can_relabel:
            fields = centred(codec.fields, [np.concatenate(values) for values in zip(*seen, strict=True)])
            self._spaces = dataclasses.replace(self._spaces, observation_fields=fields)

    @abstractmethod
    def _first_step(self, task: Task) -> Iterator[tuple[Any, Any]]:
        """The raw observation and mask after a reset, and after one step."""

    def _gentle_actions(self, mask: Any, rows: int) -> np.ndarray:
        """Flat actions in the middle of their range, with the first choices that the raw ``mask`` allows."""
        allowed = encode_mask(self.actions, mask if self.actions.groups else None, rows)
        return (allowed & (np.arange(self.actions.size) >= self.actions.numbers)).astype(np.float32)

    def spaces(self) -> Spec:
        return self._spaces

    def read_as(self, model: Spec) -> None:
        self._spaces = self._spaces.read_as(model)

    @property
    def reading(self) -> Reading:
        return Reading(self._spaces.observations, self.actions, self.has_action_mask)

    def sample_task(self, rng: np.random.Generator) -> Task:
        with refusing("The env crashed in sample_task."):
            return attribute(self.env, "sample_task")(rng) if self.has_tasks else {}

    def check_task(self, task: Task) -> None:
        example = self.example_task()
        own = task
        if isinstance(task, Mapping) and isinstance(example, Mapping):
            if not np.isfinite(task_numbers(task)).all():
                raise ConfigError(f"The task {task} holds a NaN or an infinity.")
            own = {name: task[name] for name in task if name in example or name not in self.parameters}
        super().check_task(own)
        if check := attribute(self.env, "check_task"):
            check(task)

    def relabel(
        self, observation: np.ndarray, action: np.ndarray, next_observation: np.ndarray, task: Task
    ) -> np.ndarray:
        arguments = observation, self.actions.decode(action), next_observation, task
        with refusing("The env's relabel must return a reward for each of a batch of steps."):
            return np.reshape(attribute(self.env, "relabel")(*arguments), len(action))


def _copied(values: Any, field: Field) -> np.ndarray:
    array = np.array(values.numpy(force=True) if isinstance(values, Tensor) else values)
    return array.reshape(-1, *field.raw_shape)


class GymFamily(EnvFamily):
    """Copies of a ``gymnasium.Env``. Its tasks come from ``sample_task(rng)`` and ``set_task(task)``.

    Args:
        make: Creates one env, from keyword arguments such as ``render_mode``.
        limit: The time limit, if it should not be the env's own.
        workers: The processes that the envs are spread over; 0 steps them in this one.
        num_envs: The most copies that evaluation may use.
        hide: What the agent must not see.
    """

    def __init__(self, make: Maker, limit: int | None, workers: int, num_envs: int, hide: Hide) -> None:
        self.make, self.num_envs, self.parallel_envs = make, num_envs, max(self.parallel_envs, num_envs)
        self._local = EnvGroup(make)
        self._group = WorkerGroups(make, min(workers, num_envs)) if workers else self._local
        own = env = self.env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        # The second is where a TimeLimit keeps it, also one that a user's wrapper holds.
        limit = limit or attribute(env, "_max_episode_steps") or attribute(env, "episode_steps")
        self.episode_steps = int(limit) if limit else None
        if isinstance(env, Parameterized):
            env.require_settable()
            self.parameters, own = env.own_values, env.env
        self._read_tasks("set_task", own)
        self._read_spaces(hide)
        if self.has_action_mask:
            require_remapped_masks(self.env)

    @property
    def env(self) -> gymnasium.Env:
        return self._local.first()

    def _first_step(self, task: Task) -> Iterator[tuple[Any, Any]]:
        if self.has_tasks:
            attribute(self.env, "set_task")(task)
        observation, info = self.env.reset(seed=0)
        yield observation, (mask := mask_of(self.env, info))
        observation, *_, info = self.env.step(self.actions.decode_each(self._gentle_actions(mask, 1))[0])
        yield observation, info.get("action_mask")

    def simulator_size(self, trials: int) -> int:
        return min(trials, self.num_envs)

    def simulator(self, num_envs: int, device: torch.device) -> Simulator:
        examples = [self.sample_task(np.random.default_rng(seed)) for seed in range(2)]
        if self._group is not self._local and not self.has_tasks:
            self._local.close()
        self._group.grow(num_envs, self.reading, examples)
        return GymSimulator(self._group, device, self.has_action_mask)

    def rendering_env(self) -> gymnasium.Env:
        if "rgb_array" not in self.env.metadata.get("render_modes", ()):
            raise ConfigError("The env does not render: its metadata lists no rgb_array in render_modes.")
        self.close()
        return self.make(render_mode="rgb_array")

    def close(self) -> None:
        self._group.close()
        self._local.close()


class GymSimulator(Simulator):
    """Steps the envs whose trial is not over, here or in worker processes. Env i gets the seed plus i."""

    skips_rows = True

    def __init__(self, group: EnvGroup | WorkerGroups, device: torch.device, masked: bool) -> None:
        self.group, self.device, self.masked = group, device, masked

    def start(self, tasks: Sequence[Task], seed: int) -> Tensor:
        seeds = [(seed + row) % SEED_LIMIT for row in range(len(tasks))]
        return self._observation(self.group.start(tasks, seeds))

    def change_tasks(self, tasks: Sequence[Task], rows: np.ndarray) -> None:
        self.group.change(tasks, rows)

    def reset(self, rows: np.ndarray) -> Tensor:
        return self._observation(self.group.restart(rows))

    def step(self, action: Tensor, rows: np.ndarray) -> Outcome:
        results = self.group.advance(action.cpu().numpy(), rows, *[rows] * self.reports_info)
        reward, dense_reward, success = self._tensor(results.numbers[:, :3]).unbind(1)
        terminated, truncated = results.numbers[:, 3:].T != 0
        outcome = Outcome(self._observation(results), reward, dense_reward, success, terminated, truncated)
        if not self.reports_info:
            return outcome
        infos = [info or {} for info in results.infos[:, 0]]
        names = dict.fromkeys(name for info in infos for name in info)
        return outcome._replace(
            info={name: np.array([info.get(name, np.nan) for info in infos]) for name in names}
        )

    def action_mask(self) -> Tensor | None:
        return self._tensor(self._masks) if self.masked else None

    def _observation(self, results: Results) -> Tensor:
        self._masks = results.masks
        return self._tensor(results.observations)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
