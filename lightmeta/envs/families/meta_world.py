"""Meta-World's meta-learning benchmarks (Yu et al., 2019), through the package's classes.

Its Gymnasium ids and its evaluator are not used: ``ML1-train`` serves the test goals, and the evaluator
keeps the episodes that end first, which are the successes.
"""

import math
import pickle
import threading
import warnings
from collections import deque
from collections.abc import Mapping
from functools import cache
from itertools import product
from typing import Any, Literal

import gymnasium
import metaworld
import numpy as np
from metaworld import env_dict
from metaworld.policies import ENV_POLICY_MAP

from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError
from lightmeta.settings import checks

GOALS = 50
VALIDATION_GOALS = 10
LEAST_REWARD = 0.01
# The kinds whose task is a puck's place and then a goal's. Their reset hangs if those are nearer than this.
PUCK_KINDS, LEAST_GAP = ("reach-v3", "push-v3", "pick-place-v3"), 0.15

# Building a simulator takes as long as 400 steps, so an env that changes its kind hands its own on.
# Each holds 20 MB, so only the latest are kept, with their class and settings, until an env is closed.
_spare: deque[tuple[tuple, Any]] = deque(maxlen=24)
_spare_lock = threading.Lock()


@cache
def _benchmark(name: str, arguments: tuple[str, ...], seed: int) -> Any:
    return getattr(metaworld, name)(*arguments, seed=seed)


def _places(payload: Any) -> np.ndarray:
    return pickle.loads(payload.data)["rand_vec"]


class MetaWorld(gymnasium.Env):
    """A task is ``{"env": "reach-v3", "split": "train", "goal": 7}``, since the package's own is a pickle.

    Args:
        seed: Decides the benchmark's goals.
        training_steps: Episodes on training goals are cut after so many. Evaluation keeps ``episode_steps``.
        adaptation_episodes: A test trial adapts for this many episodes.
        scored_episodes: It then scores this many.
        reward_function_version: Meta-World's ``v1`` or ``v2``.
        log_rewards: Pay log(r + 0.01) in place of r. Progress on a kind that still pays little then counts as
            much as progress on one that is solved.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 80}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (39,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (4,))
    episodes_per_trial = 2
    evaluation_trials: Mapping[str, int] = {"val": 1, "test": 1}
    benchmark: str
    arguments: tuple[str, ...] = ()
    classes: Mapping[str, Mapping[str, type]]

    def __init__(
        self,
        *,
        seed: int = 0,
        episode_steps: int = 500,
        training_steps: int | None = None,
        adaptation_episodes: int = 10,
        scored_episodes: int = 3,
        reward_function_version: Literal["v1", "v2"] = "v2",
        log_rewards: bool = False,
        render_mode: str | None = None,
    ) -> None:
        checks.non_negative(seed=seed, adaptation_episodes=adaptation_episodes)
        checks.positive(
            episode_steps=episode_steps, training_steps=training_steps, scored_episodes=scored_episodes
        )
        checks.one_of(["v1", "v2"], reward_function_version=reward_function_version)
        if log_rewards and reward_function_version == "v1":
            raise ConfigError("log_rewards needs reward_function_version v2, whose rewards are not negative.")
        if episode_steps > 500:
            raise ConfigError(f"episode_steps must be at most Meta-World's 500, but is {episode_steps}.")
        self.goal_seed, self.episode_steps, self.render_mode = seed, episode_steps, render_mode
        self.training_steps = min(training_steps or episode_steps, episode_steps)
        self.test_protocol, self.log_rewards = (adaptation_episodes, scored_episodes), log_rewards
        self._settings = {"render_mode": render_mode, "reward_function_version": reward_function_version}
        self.split_tasks: dict[str, list[Task]] = {}
        for split, goals in {"train": GOALS, "val": VALIDATION_GOALS, "test": GOALS}.items():
            pairs = product(self.classes["test" if split == "test" else "train"], range(goals))
            self.split_tasks[split] = [{"env": name, "split": split, "goal": goal} for name, goal in pairs]
        self.task = self.split_tasks["train"][0]
        self._env: Any = None

    def sample_task(self, rng: np.random.Generator) -> Task:
        return dict(self.split_tasks["train"][int(rng.integers(len(self.split_tasks["train"])))])

    def _listed(self, task: Task) -> Task:
        """``task`` as ``split_tasks`` has it."""
        plain = isinstance(task, Mapping) and {key: np.asarray(each).tolist() for key, each in task.items()}
        if not any(plain in tasks for tasks in self.split_tasks.values()):
            first = self.split_tasks["train"][0]
            raise ConfigError(f"The task {task} is not one of {self.benchmark}'s, whose first is {first}.")
        return plain

    def check_task(self, task: Task) -> None:
        self._listed(task)

    def set_task(self, task: Task) -> None:
        self.task = self._listed(task)

    def _payloads(self, name: str, split: str) -> list[Any]:
        # Validation takes other goals of the training classes. ML1 draws its test goals from seed + 1.
        benchmark = _benchmark(self.benchmark, self.arguments, self.goal_seed + 2 * (split == "val"))
        tasks = benchmark.test_tasks if split == "test" else benchmark.train_tasks
        return [each for each in tasks if each.env_name == name]

    def _payload(self) -> Any:
        return self._payloads(self.task["env"], self.task["split"])[self.task["goal"]]

    def _change_kind(self, cls: Any) -> None:
        with _spare_lock:
            found = next((each for each in reversed(_spare) if each[0] == (cls, self._settings)), None)
            if found:
                _spare.remove(found)
            if self._env:
                # That frees only its renderer.
                self._env.close()
                if not self.render_mode:
                    _spare.append(((type(self._env), self._settings), self._env))
        self._env = found[1] if found else cls(**self._settings)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        cls: Any = {**self.classes["train"], **self.classes["test"]}[self.task["env"]]
        if type(self._env) is not cls:
            self._change_kind(cls)
        self._env.set_task(self._payload())
        # Its reset ignores a seed.
        self._env.seed(int(self.np_random.integers(2**31)))
        return self._env.reset()[0], {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, _, info = self._env.step(action)
        limit = self.training_steps if self.task["split"] == "train" else self.episode_steps
        truncated = self._env.curr_path_length >= limit
        if self.log_rewards:
            reward = math.log(max(reward, 0) + LEAST_REWARD)
        return observation, float(reward), terminated, truncated, {"success": bool(info["success"])}

    def scripted_action(self, observation: np.ndarray) -> np.ndarray:
        """What the package's scripted policy does after ``observation [39]``. It is told the hidden goal."""
        if not self._env:
            raise gymnasium.error.ResetNeeded("Call reset before scripted_action.")
        told = np.concatenate([observation[:-3], self._env._target_pos])  # noqa: SLF001
        # It warns of every action that has to be clipped.
        with warnings.catch_warnings(action="ignore"):
            return ENV_POLICY_MAP[self.task["env"]]().get_action(told).clip(-1, 1)

    def render(self) -> Any:
        return self._env and self._env.render()

    def close(self) -> None:
        if self._env:
            self._env.close()
        self._env = None
        with _spare_lock:
            _spare.clear()


class MetaWorldML1(MetaWorld):
    """One kind of manipulation, with 50 goals to train on and 50 others to test on.

    Args:
        name: The kind, such as ``reach-v3``.
        random_pucks: Each training episode takes its puck from any training task, so that the puck's place
            does not give the goal away. A task's ``goal`` is then that goal's position.
    """

    benchmark = "ML1"

    def __init__(self, *, name: str = "reach-v3", random_pucks: bool = False, **kwargs: Any) -> None:
        if name not in metaworld.ML1.ENV_NAMES:
            raise ConfigError(f"name must be one of Meta-World's, such as reach-v3, but is {name!r}.")
        if random_pucks and name not in PUCK_KINDS:
            raise ConfigError(f"random_pucks needs one of {', '.join(PUCK_KINDS)}, but name is {name!r}.")
        self.arguments, self.random_pucks = (name,), random_pucks
        self.classes = {split: {name: env_dict.ALL_V3_ENVIRONMENTS[name]} for split in ("train", "test")}
        super().__init__(**kwargs)
        if random_pucks:
            for split, tasks in self.split_tasks.items():
                for task, payload in zip(tasks, self._payloads(name, split), strict=False):
                    task["goal"] = _places(payload)[3:].tolist()

    def _payload(self) -> Any:
        split = self.task["split"]
        payloads = self._payloads(self.task["env"], split)
        payload = payloads[self.split_tasks[split].index(self.task)]
        if not (self.random_pucks and split == "train"):
            return payload
        pucks, goal = np.array([_places(each)[:3] for each in payloads]), self.task["goal"]
        puck = self.np_random.choice(pucks[np.linalg.norm((pucks - goal)[:, :2], axis=1) >= LEAST_GAP])
        settings = pickle.loads(payload.data) | {"rand_vec": np.concatenate([puck, goal])}
        return payload._replace(data=pickle.dumps(settings))


class MetaWorldML10(MetaWorld):
    """10 kinds to train on, and 5 others to test on."""

    benchmark, classes = "ML10", env_dict.ML10_V3


class MetaWorldML45(MetaWorld):
    """45 kinds to train on, and 5 others to test on."""

    benchmark, classes = "ML45", env_dict.ML45_V3
