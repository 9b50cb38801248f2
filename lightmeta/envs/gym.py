"""Any Gymnasium env as a task family."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from lightmeta.envs.family import Outcome, Simulator, Task, TaskFamily, task_numbers
from lightmeta.envs.group import EnvGroup, crash_message
from lightmeta.envs.parameters import Parameterized
from lightmeta.envs.workers import WorkerGroups
from lightmeta.errors import ConfigError

ENV_DEFAULTS = (
    "episodes_per_trial",
    "all_tasks",
    "split_tasks",
    "split_sizes",
    "evaluation_trials",
    "test_protocol",
    "rewards_vary",
    "dynamics_vary",
    "has_dense_reward",
)


class GymFamily(TaskFamily):
    """The tasks of an env that defines ``sample_task(rng)`` and ``set_task(task)``; otherwise its one task.

    Such an env may also set the attributes in ``ENV_DEFAULTS``, which mean what they do on a ``TaskFamily``.

    Args:
        make: Creates one env, from keyword arguments such as ``render_mode``.
        episode_steps: The time limit, if it should not be the env's own.
        workers: The processes that a simulator spreads its envs over; 0 steps them in this one.
    """

    def __init__(
        self, make: Callable[..., gymnasium.Env], episode_steps: int | None = None, workers: int = 0
    ) -> None:
        self.make, self.workers = make, workers
        self._env = env = make()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        limit = episode_steps or _time_limit(env)
        if not limit:
            raise ConfigError("The env has no time limit. Set episode_steps in the data settings.")
        self.episode_steps = int(limit)

        own = env
        if isinstance(env, Parameterized):
            env.require_settable()
            self.parameters, own = tuple(env.parameters), env.env
        self.has_tasks = own.has_wrapper_attr("set_task")
        if self.has_tasks != own.has_wrapper_attr("sample_task"):
            raise ConfigError("The env must define both sample_task(rng) and set_task(task), or neither.")
        if self.has_tasks:
            self.episodes_per_trial = 2
        else:
            self.all_tasks = [{}]
        for name in filter(env.has_wrapper_attr, ENV_DEFAULTS):
            setattr(self, name, env.get_wrapper_attr(name))
        if self.has_tasks and set(self.parameters) - set(self.example_task() if self.parameters else ()):
            # The env speaks of its own tasks, and a parameter can change anything.
            self.rewards_vary = self.dynamics_vary = True
        self.can_relabel = env.has_wrapper_attr("relabel") and not self.dynamics_vary

    def sample_task(self, rng: np.random.Generator) -> Task:
        try:
            return self._env.get_wrapper_attr("sample_task")(rng) if self.has_tasks else {}
        except Exception as error:
            raise ConfigError(f"The env crashed in sample_task. {crash_message(error)}") from error

    def check_task(self, task: Task) -> None:
        example = self.example_task()
        if isinstance(task, Mapping) and isinstance(example, Mapping):
            if not np.isfinite(task_numbers(task)).all():
                raise ConfigError(f"The task {task} holds a NaN or an infinity.")
            own = {name: task[name] for name in task if name in example or name not in self.parameters}
            super().check_task(own)
        else:
            super().check_task(task)
        if self._env.has_wrapper_attr("check_task"):
            self._env.get_wrapper_attr("check_task")(task)

    def simulator(self, num_envs: int, device: torch.device) -> Simulator:
        return GymSimulator(self, num_envs, device)

    def relabel(
        self, observation: np.ndarray, action: np.ndarray, next_observation: np.ndarray, task: Task
    ) -> np.ndarray:
        arguments = observation, self.spec().to_env_actions(action), next_observation, task
        try:
            return np.reshape(self._env.get_wrapper_attr("relabel")(*arguments), len(action))
        except Exception as error:
            raise ConfigError(
                f"The env's relabel must return a reward for each of a batch of steps. {crash_message(error)}"
            ) from error

    def rendering_env(self) -> gymnasium.Env:
        if "rgb_array" not in self._env.metadata.get("render_modes", ()):
            raise ConfigError("The env does not render: its metadata lists no rgb_array in render_modes.")
        return self.make(render_mode="rgb_array")


def _time_limit(env: gymnasium.Env) -> Any:
    # The first is where a TimeLimit keeps it, also one that a user's wrapper holds.
    names = [name for name in ("_max_episode_steps", "episode_steps") if env.has_wrapper_attr(name)]
    return env.get_wrapper_attr(names[0]) if names else None


class GymSimulator(Simulator):
    """Steps the envs whose trial is not over, here or in worker processes."""

    def __init__(self, family: GymFamily, num_envs: int, device: torch.device) -> None:
        self.spec, self.device, self.action_type = family.spec(), device, family.action_space.dtype
        arguments = family.make, num_envs, self.spec
        self.group = WorkerGroups(*arguments, family.workers) if family.workers else EnvGroup(*arguments)

    def start(self, tasks: Sequence[Task], seed: int) -> Tensor:
        seeds = np.random.SeedSequence(seed).generate_state(len(tasks)).tolist()
        return self._tensor(self.group.start(tasks, seeds))

    def reset(self, rows: np.ndarray) -> Tensor:
        return self._tensor(self.group.restart(rows))

    def step(self, action: Tensor, rows: np.ndarray) -> Outcome:
        actions = self.spec.to_env_actions(action.cpu().numpy()).astype(self.action_type, copy=False)
        observations, numbers = self.group.advance(actions, rows)
        reward, dense_reward, success = self._tensor(numbers[:, :3]).unbind(1)
        terminated, truncated = numbers[:, 3:].T != 0
        return Outcome(self._tensor(observations), reward, dense_reward, success, terminated, truncated)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def close(self) -> None:
        self.group.close()
