"""The task family that a trajectory clustering defines."""

import copy
from collections.abc import Sequence
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import Tensor

from lightmeta.envs.derived import DerivedFamily, DerivedSimulator
from lightmeta.envs.family import Outcome, Simulator, TaskFamily
from lightmeta.envs.tasks import Task
from lightmeta.errors import CheckpointError, ConfigError
from lightmeta.methods import Method, TrajectoryClustering
from lightmeta.spec import Scene

# These describe the tasks and the rewards that clusters replace.
OWN_SETTINGS = (
    *("split_tasks", "split_sizes", "test_protocol", "parameters"),
    *("rewards_vary", "has_dense_reward", "can_relabel", "reward_levels"),
)


class ClusterFamily(DerivedFamily):
    """The dynamics of ``base``, where task ``{"cluster": k}`` pays log q(k|s′) in place of its rewards.

    Args:
        path: The checkpoint of a ``TrajectoryClustering``.
    """

    def __init__(self, base: TaskFamily, path: str | Path) -> None:
        try:
            model = Method.load_from_checkpoint(Path(path).expanduser()).eval()
        except CheckpointError as error:
            raise ConfigError(f"clusters must name a checkpoint: {error}") from None
        if not isinstance(model, TrajectoryClustering):
            raise ConfigError(f"clusters needs a TrajectoryClustering, but {path} holds another method.")
        self.model = model
        base.read_as(self.model.spec)
        if self.model.spec.observation_fields != base.spec().observation_fields:
            raise ConfigError(f"clusters in {path} were found on other observations than this env's.")
        super().__init__(base)
        for name in OWN_SETTINGS:
            setattr(self, name, getattr(TaskFamily, name))
        self.all_tasks = [{"cluster": k} for k in model.shares.nonzero()[:, 0].tolist()]
        if len(self.all_tasks) < 2:
            raise ConfigError(f"clusters in {path} are fewer than two. Train it for longer.")
        self.episodes_per_trial = max(2, base.episodes_per_trial)
        self.dynamics_vary = base.dynamics_vary and base.spec().has_tasks

    def sample_task(self, rng: np.random.Generator) -> Task:
        assert self.all_tasks
        return self.all_tasks[int(rng.integers(len(self.all_tasks)))]

    sample_held_out_task = sample_task

    def check_task(self, task: Task) -> None:
        assert self.all_tasks
        if task not in self.all_tasks:
            known = [each["cluster"] for each in self.all_tasks]
            raise ConfigError(f"The task {task} must be {{cluster: k}}, with k among {known}.")

    def simulator(self, num_envs: int, device: torch.device) -> Simulator:
        model = copy.deepcopy(self.model).to(device)
        return _Relabelled(self.base, self.base.simulator(num_envs, device), model)

    def rendering_env(self) -> gymnasium.Env:
        raise ConfigError(
            "Tasks from data.clusters cannot be filmed. --data.clusters=null gives the env's own."
        )

    def scene(self, task: Task) -> Scene | None:
        if (scene := self.base.scene(self.base.example_task())) is None:
            return None
        centre = self.position(self.model.exemplars[task["cluster"]]).mean(0)
        return scene._replace(goal=tuple(centre.tolist()))

    def position(self, observation: Tensor) -> Tensor:
        return self.base.position(observation)


class _Relabelled(DerivedSimulator):
    def __init__(self, family: TaskFamily, simulator: Simulator, model: TrajectoryClustering) -> None:
        super().__init__(simulator)
        self.family, self.model = family, model

    def start(self, tasks: Sequence[Task], seed: int) -> Tensor:
        self.change_tasks(tasks, np.ones(len(tasks), dtype=bool))
        rng = np.random.default_rng(seed)
        return self.base.start([self.family.sample_task(rng) for _ in tasks], seed)

    def change_tasks(self, tasks: Sequence[Task], rows: np.ndarray) -> None:
        self.clusters = torch.tensor([[int(task["cluster"])] for task in tasks], device=self.model.device)

    def step(self, action: Tensor, rows: np.ndarray) -> Outcome:
        outcome = self.base.step(action, rows)
        with torch.no_grad():
            reward = self.model(outcome.observation).gather(1, self.clusters)[:, 0]
        return outcome._replace(reward=reward, dense_reward=None, success=None)
