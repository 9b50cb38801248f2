"""The training, validation and test tasks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lightmeta.data.listed import Between
from lightmeta.data.sweeps import Sweep, sweeps_of
from lightmeta.envs.adapters.parameters import Parameter
from lightmeta.envs.adapters.variation import read_variation
from lightmeta.envs.family import TaskFamily
from lightmeta.envs.tasks import Task, with_arrays
from lightmeta.errors import ConfigError
from lightmeta.settings import checks

SPLITS = ("train", "val", "test")
MOST_TASKS = 1_000_000
# The least number of tasks that cover a range. Training draws a fresh one for each trial.
RANGE_TASKS = {"val": 20, "test": 100}


class SplitSettings:
    """``vary``, ``test_vary`` and each split's count or list, checked against each other.

    Attributes:
        parameters: Every name that these settings give a value.
    """

    def __init__(self, vary: Any, test_vary: Any, tasks: Mapping[str, Any]) -> None:
        training, testing = read_variation(vary, "vary"), read_variation(test_vary, "test_vary")
        self.variations = {"train": training, "val": training, "test": training | testing}
        self.tasks = tasks
        counts = {f"{split}_tasks": n for split, n in tasks.items() if isinstance(n, int)}
        checks.at_most(MOST_TASKS, **counts)
        if testing and self.listed("test"):
            raise ConfigError("test_vary draws the test tasks, but test_tasks lists them. Remove one.")
        for name in training.keys() & testing.keys():
            if training[name].scales != testing[name].scales:
                raise ConfigError(f"test_vary and vary must agree on scale for {name}.")
        written = [task for split in SPLITS for task in self.listed(split) if isinstance(task, Mapping)]
        self.parameters = {str(name): Parameter(value) for task in written for name, value in task.items()}
        for name, distribution in (testing | training).items():
            example = distribution.sample(np.random.default_rng(0))
            self.parameters[name] = Parameter(example, distribution.scales)

    def listed(self, split: str) -> list[Task]:
        """The tasks that are written out for ``split``, if any."""
        return list(self.tasks[split]) if isinstance(self.tasks[split], list | tuple) else []


class Rules(NamedTuple):
    """How the default tasks are chosen. A stored run keeps the rules that it began with.

    Attributes:
        covers_ranges: Whether a range in ``vary`` raises the family's counts.
        holds_out: Whether the held-out tasks lie between listed training tasks, rather than on them.
    """

    covers_ranges: bool = True
    holds_out: bool = True


class Splits:
    """Draws tasks from a family, with the varied parameters laid over them.

    Attributes:
        tasks: The task list of each split; ``None`` for training on fresh tasks.
    """

    def __init__(self, family: TaskFamily, settings: SplitSettings, seed: int, rules: Rules) -> None:
        self.family, self.settings, self.seed, self.rules = family, settings, seed, rules
        self._example = example = family.example_task()
        own = set(example) if isinstance(example, Mapping) else set()
        for name, distribution in settings.variations["test"].items():
            key = "vary" if name in settings.variations["train"] else "test_vary"
            if name not in own and name not in family.parameters:
                raise ConfigError(f"{key} names {name}, but this env's tasks look like {example}.")
            if name in own and distribution.scales:
                raise ConfigError(f"{key} cannot scale {name}, which is a key of the env's own tasks.")
        for split in SPLITS:
            for task in settings.listed(split):
                family.check_task(task)
        # A parameter that only the training list sets has no distribution but that list.
        undrawn = set(family.parameters) - own - set(settings.variations["train"])
        training = self._listed("train")
        self._pool = training if any(undrawn & set(task) for task in training if undrawn) else None
        self._between = Between(training, family.parameters)
        self._holds_out = bool(self._pool and rules.holds_out and self._between)
        self.tasks: dict[str, Any] = {split: self._make(split) for split in SPLITS}

    @property
    def training_varies(self) -> bool:
        """Whether these settings make tasks, whatever the env does itself."""
        return bool(self.settings.variations["train"] or self._pool)

    def is_sampled(self, split: str) -> bool:
        """Whether its tasks stand for others too, and so are no list and no whole finite family."""
        known = self._known(split)
        return not (self.settings.listed(split) or (known and len(known) == len(self.tasks[split] or ())))

    def sample(self, split: str, rng: np.random.Generator) -> Task:
        """A fresh task from the distribution of ``split``."""
        pool = self._pool or (self.family.split_tasks or {}).get(split)
        draw = self.family.sample_task if split == "train" else self.family.sample_held_out_task
        if self._holds_out and split != "train":
            task = self._between.sample(rng)
        else:
            task = pool[int(rng.integers(len(pool)))] if pool else draw(rng)
        if not (variation := self.settings.variations[split]):
            return task
        drawn = {name: each.sample(rng, task.get(name)) for name, each in variation.items()}
        return with_arrays({**task, **drawn}, self._example)

    def sample_in_training_range(self, rng: np.random.Generator) -> Task:
        """A task like those of training and, as far as the settings allow, none of them."""
        if not (listed := self._listed("train")):
            return self.sample("val" if self.family.split_tasks else "train", rng)
        # Who lists the validation tasks too may have an env that takes no others.
        is_finite = self.settings.listed("val") or (self.family.all_tasks and not self._pool)
        if self._between and not is_finite:
            with suppress(ConfigError):
                self.family.check_task(task := self._between.sample(rng))
                return task
        listed += self._listed("val")
        return listed[int(rng.integers(len(listed)))]

    @property
    def tests_on_training_list(self) -> bool:
        """Whether the test tasks are listed training tasks, though nobody has asked for that."""
        unasked = not (self.settings.listed("test") or self.settings.variations["test"])
        return bool(unasked and len(self._pool or ()) > 1 and not self._holds_out)

    def examples(self, count: int) -> list[Task]:
        """The training tasks, or ``count`` that stand for them. They are always the same."""
        rng = np.random.default_rng(0)
        return self.tasks["train"] or [self.sample("train", rng) for _ in range(count)]

    def sweeps(self, examples: int) -> list[Sweep]:
        """Along each number that differs between the training tasks, or else between the test tasks."""

        def is_choice(entry: str) -> bool:
            given = self.settings.variations["test"].items()
            kinds = [each.kind for name, each in given if entry == name or entry.startswith(f"{name}[")]
            return "choice" in kinds if kinds else bool(self.family.all_tasks and not self._pool)

        return [*sweeps_of([self.examples(examples), self.tasks["test"]], is_choice=is_choice)]

    def any_of(self, split: str, rng: np.random.Generator) -> Task:
        """One of the split's tasks."""
        tasks = self.tasks[split]
        return tasks[int(rng.integers(len(tasks)))] if tasks else self.sample(split, rng)

    def _listed(self, split: str) -> list[Task]:
        return [with_arrays(task, self._example) for task in self.settings.listed(split)]

    def _known(self, split: str) -> Sequence[Task] | None:
        """All the tasks that ``split`` can have, if they are few."""
        known = self._pool or (self.family.split_tasks or {}).get(split) or self.family.all_tasks
        return None if self.settings.variations[split] or (self._holds_out and split != "train") else known

    def _make(self, split: str) -> list[Task] | None:
        setting, known = self.settings.tasks[split], self._known(split)
        if listed := self._listed(split):
            return listed
        if setting == "default":
            if known:
                return list(known)
            setting = self.family.split_sizes[split]
            has_range = any(each.kind != "choice" for each in self.settings.variations[split].values())
            if (self.rules.covers_ranges and has_range) or self._holds_out:
                setting = None if split == "train" else max(setting or 0, RANGE_TASKS[split])
        if setting is None and split == "train":
            return None
        if not isinstance(setting, int) or setting < 1:
            raise ConfigError(
                f"{split}_tasks must be a count above 0 or a list of tasks, but is {setting!r}."
            )
        # One stream for each split, so that resizing one leaves the others as they were.
        rng = np.random.default_rng([self.seed, SPLITS.index(split)])
        if known:
            return [known[index] for index in sorted(rng.permutation(len(known))[:setting])]
        tasks = [self.sample(split, rng) for _ in range(setting)]
        if self.settings.variations[split] or self._holds_out:
            for task in tasks:
                self.family.check_task(task)
        return tasks
