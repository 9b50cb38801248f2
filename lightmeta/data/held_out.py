"""The half of a ``TaskDataModule`` that scores agents on its held-out tasks."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from tensordict import TensorDict

from lightmeta.agents import Agent
from lightmeta.constraints import require_reported
from lightmeta.data.batches import Batches, method_of
from lightmeta.data.collection import TrialCollector
from lightmeta.data.cuts import Cuts
from lightmeta.data.splits import SPLITS, Rules, Splits
from lightmeta.envs.changes import Changes
from lightmeta.envs.family import TaskFamily
from lightmeta.spec import Spec
from lightmeta.training.randomness import separate_streams

# Fewer trials say too little of an estimate's rare, large errors. More would add little.
LEAST_CALIBRATION_TRIALS, MOST_CALIBRATION_TRIALS = 32, 256


class HeldOutTrials(LightningDataModule):
    """Runs agents greedily on validation and test tasks, with collectors that training shares."""

    spec: Spec
    family: TaskFamily
    tasks: Any
    cuts: Cuts
    task_seed: int
    task_change_steps: int | None
    is_training_env, _keeps_env = True, False
    _splits: Splits
    _least_trials: Mapping[str, int]
    _collectors: dict[tuple[Any, ...], TrialCollector]

    def read_as(self, model: Spec) -> None:
        """Flatten observations as a stored ``model`` does. Fitting and testing see to that themselves."""
        if (
            model.observation_fields != self.spec.observation_fields
            and (spec := self.spec.read_as(model)).observation_fields != self.spec.observation_fields
        ):
            self._close_collectors()
            self.family.read_as(model)
            self.spec = spec

    @property
    def samples_test_tasks(self) -> bool:
        return self._splits.is_sampled("test")

    @property
    def tests_on_training_list(self) -> bool:
        return self._splits.tests_on_training_list

    @property
    def task_rules(self) -> dict[str, bool]:
        """How the default tasks are chosen. Setting them chooses those again."""
        return self._splits.rules._asdict()

    @task_rules.setter
    def task_rules(self, given: Mapping[str, bool]) -> None:
        if (rules := Rules(**given)) != (splits := self._splits).rules:
            self._splits = Splits(splits.family, splits.settings, splits.seed, rules)
            self.tasks = self._splits.tasks

    @contextmanager
    def keeping_env(self) -> Iterator[None]:
        """Inside, the env outlives a fit or a test. Some simulators cannot be made twice in one process."""
        self._keeps_env = True
        try:
            yield
        finally:
            self._keeps_env = False
            self.teardown("test")

    def teardown(self, stage: str) -> None:
        self._close_collectors()
        if not self._keeps_env:
            self.family.close()

    def val_dataloader(self) -> Any:
        return self._evaluation_batches("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_batches("test")

    def _evaluation_batches(self, split: str) -> Any:
        assert self.trainer is not None
        trainer, count = self.trainer, len(self._evaluation_ids(split))

        def batch(turn: int) -> TensorDict:
            # Whole batches are dealt to the ranks, so a score does not depend on how many there are.
            index, trials = turn * trainer.world_size + trainer.global_rank, TensorDict(batch_size=(0,))
            method = method_of(self)
            self.read_as(method.spec)
            if index < count:
                with method.timing("evaluating"):
                    trials = self.evaluation_trials(method.agent(), split, index, device=method.device)
            if not index:
                # In the env that reported it in training, a cost that has become rare may well be absent.
                known = dict(method.spec.limits) if self.is_training_env else {}
                require_reported(dict(self.spec.limits).keys() - known, trials)
            self.cuts.add(split, trials, trainer, anew=not turn)
            return trials

        return Batches(math.ceil(count / trainer.world_size), batch)

    def _evaluation_ids(self, split: str) -> list[list[int]]:
        """The task ids of each evaluation batch."""
        count, width = len(self.tasks[split]), self.family.parallel_envs
        ids = list(range(count)) * math.ceil(self._least_trials[split] / count)
        return [ids[start : start + width] for start in range(0, len(ids), width)]

    def evaluation_trials(
        self, agent: Agent, split: str = "test", batch: int = 0, *, device: torch.device | str = "cpu"
    ) -> TensorDict:
        """Run ``agent`` greedily on one batch of a split. Every call meets the same tasks and starts."""
        device, batches = torch.device(device), self._evaluation_ids(split)
        tasks = [self.tasks[split][index] for index in batches[batch]]
        env_seed, agent_seed = (
            np.random.SeedSequence([self.task_seed, SPLITS.index(split)]).generate_state(2).tolist()
        )
        # Env i of a batch is seeded with its seed plus i, so a trial's start does not depend on the batches.
        first = sum(map(len, batches[:batch]))
        protocol = self.family.test_protocol if split == "test" else None
        collector = self._collector(self.family.simulator_size(len(batches[0])), device, protocol)
        with separate_streams(agent_seed + first, device):
            return collector.collect(
                agent,
                tasks,
                batches[batch],
                env_seed + first,
                deterministic=True,
                changes=self._changes(split),
                with_info=split != "train",
            )

    def calibration_trials(
        self, agent: Agent, model: Spec, device: torch.device, steps: float = math.inf
    ) -> Iterator[TensorDict]:
        """Greedy trials on fresh training tasks: twice as many as a test has, or enough for ``steps``."""
        batches = self._evaluation_ids("test")
        count = min(2 * sum(map(len, batches)), MOST_CALIBRATION_TRIALS)
        if count < LEAST_CALIBRATION_TRIALS or model.task_fields != self.spec.task_fields:
            return
        self.read_as(model)
        rng, width = np.random.default_rng([self.task_seed, len(SPLITS)]), len(batches[0])
        for first in range(0, count, width):
            if steps <= 0 and first >= LEAST_CALIBRATION_TRIALS:
                return
            tasks = [self.sample_in_training_range(rng) for _ in range(min(width, count - first))]
            trials = self._greedy(
                agent, tasks, int(rng.integers(2**30)), width, device, self._changes("train")
            )
            steps -= int(trials["valid"].sum())
            yield trials

    def _greedy(
        self,
        agent: Agent,
        tasks: Sequence[Any],
        seed: int,
        rows: int,
        device: torch.device,
        changes: Changes | None = None,
    ) -> TensorDict:
        collector = self._collector(self.family.simulator_size(rows), device)
        return collector.collect(agent, tasks, [-1] * len(tasks), seed, deterministic=True, changes=changes)

    def sample_in_training_range(self, rng: np.random.Generator) -> Any:
        return self._splits.sample_in_training_range(rng)

    def trials_of(self, agent: Agent, tasks: Sequence[Any], seed: int) -> TensorDict:
        """One greedy trial of each of ``tasks``, on the CPU. The i-th starts from ``seed`` plus i."""
        return self._greedy(
            agent, tasks, seed, min(len(tasks), self.family.parallel_envs), torch.device("cpu")
        )

    def _collector(
        self, rows: int, device: torch.device, protocol: tuple[int, int] | None = None, *, masks: bool = True
    ) -> TrialCollector:
        spec = dataclasses.replace(self.spec, has_action_mask=masks and self.spec.has_action_mask)
        if (key := (rows, device, protocol, spec.has_action_mask)) not in self._collectors:
            example = (self.tasks["train"] or self.tasks["val"])[0]
            self._collectors[key] = TrialCollector(self.family, spec, rows, device, example, protocol)
        return self._collectors[key]

    def _changes(self, split: str) -> Changes | None:
        steps = self.task_change_steps
        return Changes(steps, partial(self._splits.any_of, split)) if steps else None

    def _close_collectors(self) -> None:
        for collector in self._collectors.values():
            collector.close()
        self._collectors.clear()
