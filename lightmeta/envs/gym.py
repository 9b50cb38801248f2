"""Any Gymnasium env as a task family."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from lightmeta.envs.family import Outcome, Simulator, Task, TaskFamily
from lightmeta.errors import ConfigError

ENV_DEFAULTS = (
    "episodes_per_trial",
    "all_tasks",
    "split_sizes",
    "evaluation_trials",
    "rewards_vary",
    "dynamics_vary",
)


class GymFamily(TaskFamily):
    """The tasks of an env that defines ``sample_task(rng)`` and ``set_task(task)``; otherwise its one task.

    Such an env may also set the attributes in ``ENV_DEFAULTS``, which mean what they do on a ``TaskFamily``.

    Args:
        make: Creates one env.
        episode_steps: The time limit, if it should not be the env's own.
    """

    def __init__(self, make: Callable[[], gymnasium.Env], episode_steps: int | None = None) -> None:
        self.make = make
        self._env = env = make()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        limit = episode_steps or (env.spec and env.spec.max_episode_steps) or _attribute(env, "episode_steps")
        if not limit:
            raise ConfigError("The env has no time limit. Set episode_steps in the data settings.")
        self.episode_steps = int(limit)

        self.has_tasks = env.has_wrapper_attr("set_task")
        if self.has_tasks != env.has_wrapper_attr("sample_task"):
            raise ConfigError("The env must define both sample_task(rng) and set_task(task), or neither.")
        if self.has_tasks:
            self.episodes_per_trial = 2
            for name in filter(env.has_wrapper_attr, ENV_DEFAULTS):
                setattr(self, name, env.get_wrapper_attr(name))
        else:
            self.all_tasks = [{}]

    def sample_task(self, rng: np.random.Generator) -> Task:
        return self._env.get_wrapper_attr("sample_task")(rng) if self.has_tasks else {}

    def simulator(self, num_envs: int, device: torch.device) -> Simulator:
        return GymSimulator(self, num_envs, device)


def _attribute(env: gymnasium.Env, name: str) -> Any:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


class GymSimulator(Simulator):
    """Steps each env in turn, and skips those whose trial is over."""

    def __init__(self, family: GymFamily, num_envs: int, device: torch.device) -> None:
        self.spec, self.has_tasks, self.device = family.spec(), family.has_tasks, device
        self.envs = [family.make() for _ in range(num_envs)]
        self._observations: list[Any] = [None] * num_envs

    def start(self, tasks: Sequence[Task], seed: int) -> Tensor:
        seeds = np.random.SeedSequence(seed).generate_state(len(tasks)).tolist()
        for row, (env, task) in enumerate(zip(self.envs, tasks, strict=True)):
            if self.has_tasks:
                env.get_wrapper_attr("set_task")(task)
            self._observations[row], _ = env.reset(seed=seeds[row])
        return self._observe()

    def reset(self, rows: np.ndarray) -> Tensor:
        for row in rows.nonzero()[0]:
            self._observations[row], _ = self.envs[row].reset()
        return self._observe()

    def step(self, action: Tensor, rows: np.ndarray) -> Outcome:
        actions = self.spec.to_env_actions(action.cpu().numpy())
        reward, success = np.zeros((2, len(rows)), dtype=np.float32)
        terminated, truncated = np.zeros((2, len(rows)), dtype=bool)
        success.fill(np.nan)
        for row in rows.nonzero()[0]:
            result = self.envs[row].step(actions[row])
            self._observations[row], reward[row], terminated[row], truncated[row], info = result
            success[row] = info.get("success", info.get("is_success", np.nan))
        rewards = self._tensor(reward)
        return Outcome(self._observe(), rewards, rewards, self._tensor(success), terminated, truncated)

    def _observe(self) -> Tensor:
        batch: Any = self._observations
        if isinstance(batch[0], Mapping):
            batch = {name: [observation[name] for observation in batch] for name in batch[0]}
        return self._tensor(self.spec.flatten_observations(batch))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def close(self) -> None:
        for env in self.envs:
            env.close()
