"""The DataModule for learning from a simulator."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from tensordict import TensorDict

from lightmeta.constraints import limits_of, require_reported
from lightmeta.data.batches import method_of, require_same_logs, training_batches
from lightmeta.data.clusters import ClusterFamily
from lightmeta.data.collection import TrialCollector
from lightmeta.data.cuts import Cuts
from lightmeta.data.demonstrations import Demonstrations
from lightmeta.data.formats.reading import LogSource
from lightmeta.data.hosting import acts_on_host, may_overlap
from lightmeta.data.overlap import CPU, BatchAhead, Order, on_host
from lightmeta.data.references import ReferenceTrials
from lightmeta.data.splits import Rules, Splits, SplitSettings
from lightmeta.data.stretches import Draw, Stretches
from lightmeta.data.sweeps import Sweep
from lightmeta.envs.adapters.telling import TellingFamily
from lightmeta.envs.changes import require_changeable
from lightmeta.envs.registry import make_family, name_of
from lightmeta.envs.tasks import Task, task_fields, task_numbers
from lightmeta.errors import ConfigError
from lightmeta.methods import Method
from lightmeta.methods.controllers import UserController
from lightmeta.settings import checks
from lightmeta.settings.comparing import LOG_KEYS, without_logs
from lightmeta.spec import COST, INFO, UNFINISHED
from lightmeta.storage.recipe import Recipe, refuse_unused
from lightmeta.storage.trust import CODE_KEYS
from lightmeta.training.randomness import draw_seed

# Far above what a study needs. A larger number is a slip, which would fill the memory before any message.
MOST_TRIALS, MOST_STEPS, MOST_EPISODES, MOST_WORKERS = 1_000_000, 10_000_000, 100_000, 1024
# How many drawn tasks show their form, and how many their range.
EXAMPLES, MANY_EXAMPLES = 16, 1000
# Shorter batches are never paused. Without steps_per_batch, trials pause after about so many steps each.
LEAST_STRETCH, STRETCH_PER_ENV = 256, 1024


def check_sizes(num_envs: int, episode_steps: int | None, episodes_per_trial: int | None) -> None:
    checks.at_most(MOST_TRIALS, num_envs=num_envs)
    checks.at_most(MOST_STEPS, episode_steps=episode_steps)
    checks.at_most(MOST_EPISODES, episodes_per_trial=episodes_per_trial)


class TaskDataModule(ReferenceTrials):
    """Collects trials with the module's own agent: exploring on training tasks, greedily on held-out ones.

    Args:
        env: A built-in family, a Gymnasium id (``module:Env-v0`` too), or ``module:name`` of what makes
            one: a class or a function that gives an env, a vector env or a ``TaskFamily``. In Python it may
            be that callable itself.
        env_kwargs: Arguments of the env's constructor.
        wrappers: Innermost first, each ``module:Class`` or ``{"module:Class": {argument: value}}``.
        hide: Entries of a Dict or a Tuple, or indices of an array, that the agent must not see.
        hide_reward: Train an agent that never reads rewards, and so needs none when it is deployed.
        show_task: Put the true task into the observation, as ``true_task``, for an upper reference.
        baseline: A controller to score beside the agent, as ``module:Name``: a class whose instances have
            ``act(observation)`` and perhaps ``reset()``, or a plain function.
        constraints: The most that each of these numbers in the env's ``info`` may sum to in an episode, on
            average, as in ``{overspeed: 0.02}``. ``action_change`` is always on offer.
        demonstrations: Logs to learn from beside the env's steps, as ``OfflineDataModule`` reads them.
        demonstration_share: Their share of the trials that the method gets; by default half.
        columns: This and ``reward_function`` say how to read them, as for an ``OfflineDataModule``.
        clusters: A ``TrajectoryClustering``'s checkpoint, whose clusters replace the env's tasks and rewards.
        vary: A distribution for each constructor argument, attribute or task key that tasks should differ
            in, such as ``{g: {uniform: [2, 20]}}``; also ``log_uniform``, ``integer`` and ``choice``.
        test_vary: Distributions that replace those of ``vary``, or add to them, for the test tasks.
        task_change_steps: Draw another task in the middle of trials, on average once in so many steps.
        train_tasks: A count, a list of tasks, null for a fresh task in every trial, or the family's default.
        val_tasks: The tasks behind curves and the best checkpoint: a count, a list, or the family's default.
        test_tasks: The tasks behind the final result: a count, a list, or the family's default.
        task_seed: Decides the splits and the evaluations' starts. The training seed does not.
        episodes_per_trial: How many episodes of one task the memory spans; by default the family's.
        episode_steps: The time limit of an episode; by default the env's own, or else 10,000.
        num_envs: The trials collected at once, summed over the devices. No more copies of an env are made.
        steps_per_batch: Fewer trials are collected at once if they would hold more steps than this. A method
            that ``takes_stretches`` gets them after twice as many, ended or not.
        workers: The processes on each device that step a Gymnasium env; 0 steps it in the training process.
        overlap: Collect the next training batch while the method learns from the last: in another process,
            on a CPU, with copies of the env of its own. The agent that acts is then one batch older. By
            default it is on where that is safe and pays: on a GPU, for Gymnasium's envs and built-in ones.
        batches_per_epoch: The training steps in an epoch, and so between validations.
        val_trials: The least number of trials in a validation. Tasks repeat evenly to reach it.
        test_trials: The same for a test.

    Attributes:
        spec: What a method's constructor needs to know.
        family: The ``TaskFamily``.
        tasks: The task list of each split; ``None`` for training on fresh tasks.
        cuts: How many episodes reached ``episode_steps``.
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        *,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: list[Any] | None = None,
        hide: list[Any] | None = None,
        hide_reward: bool = False,
        show_task: bool = False,
        baseline: str | Callable[..., Any] | None = None,
        constraints: dict[str, Any] | None = None,
        demonstrations: str | Path | None = None,
        demonstration_share: float | None = None,
        columns: dict[str, Any] | None = None,
        reward_function: str | Callable[..., Any] | None = None,
        clusters: str | None = None,
        vary: dict[str, Any] | None = None,
        test_vary: dict[str, Any] | None = None,
        task_change_steps: int | None = None,
        train_tasks: int | list[Any] | Literal["default"] | None = "default",
        val_tasks: int | list[Any] | Literal["default"] = "default",
        test_tasks: int | list[Any] | Literal["default"] = "default",
        task_seed: int = 0,
        episodes_per_trial: int | None = None,
        episode_steps: int | None = None,
        num_envs: int = 8,
        steps_per_batch: int | None = None,
        workers: int = 0,
        overlap: bool | None = None,
        batches_per_epoch: int = 50,
        val_trials: int | None = None,
        test_trials: int | None = None,
    ) -> None:
        super().__init__()
        checks.positive(
            episodes_per_trial=episodes_per_trial,
            episode_steps=episode_steps,
            num_envs=num_envs,
            steps_per_batch=steps_per_batch,
            batches_per_epoch=batches_per_epoch,
            task_change_steps=task_change_steps,
            val_trials=val_trials,
            test_trials=test_trials,
        )
        checks.non_negative(task_seed=task_seed, workers=workers)
        check_sizes(num_envs, episode_steps, episodes_per_trial)
        checks.at_most(MOST_TRIALS, val_trials=val_trials, test_trials=test_trials)
        checks.at_most(MOST_WORKERS, workers=workers)
        if not isinstance(hide or [], list | tuple):
            raise ConfigError(f"hide must be a list, as in [{hide}].")
        self.env, self.task_seed, limits = env, task_seed, limits_of(constraints)
        self.baseline = None if baseline is None else UserController(baseline, "baseline")
        self.num_envs, self.batches_per_epoch = num_envs, batches_per_epoch
        settings = SplitSettings(
            vary, test_vary, {"train": train_tasks, "val": val_tasks, "test": test_tasks}
        )
        parameters = None if clusters else settings.parameters
        family = make_family(
            env,
            env_kwargs,
            episode_steps,
            wrappers=wrappers or (),
            hide=hide or (),
            parameters=parameters,
            num_envs=num_envs,
            workers=workers,
        )
        declares_trials = "episodes_per_trial" in vars(family)
        self.family = family = ClusterFamily(family, clusters) if clusters else family
        self._splits = Splits(family, settings, task_seed, Rules())
        self.tasks = self._splits.tasks
        if show_task:
            self.family = family = TellingFamily(family, self._splits.examples(MANY_EXAMPLES))
        self.spec = family.spec()
        if self._splits.training_varies:
            example = self.sample_task(np.random.default_rng(0))
            episodes = max(family.episodes_per_trial, 1 if self.spec.has_tasks or declares_trials else 2)
            self.spec = dataclasses.replace(
                self.spec, has_tasks=True, task_size=len(task_numbers(example)), episodes_per_trial=episodes
            )
        if episodes_per_trial:
            self.spec = dataclasses.replace(self.spec, episodes_per_trial=episodes_per_trial)
        alone = not self.spec.has_tasks and self.spec.episodes_per_trial == 1
        examples = self._splits.examples(EXAMPLES)
        fits = len(task_numbers(examples[0])) == self.spec.task_size
        fields = task_fields(examples) if self.spec.has_tasks and fits else ()
        self.spec = dataclasses.replace(
            self.spec, independent_episodes=alone, task_fields=fields, hide_reward=hide_reward, limits=limits
        )
        self.task_change_steps = task_change_steps
        if task_change_steps:
            require_changeable(family, self.spec, [*examples, *self.tasks["test"]], settings.parameters)
        self.steps_per_batch, self._trial_length = steps_per_batch, float(self.spec.trial_steps)
        self.cuts = Cuts(self.spec, chosen=bool(episode_steps))
        self._least_trials = {
            "val": val_trials or self.family.evaluation_trials["val"],
            "test": test_trials or self.family.evaluation_trials["test"],
        }
        self._collectors, self.stretches = {}, Stretches()
        self.overlap, self._has_seen_costs, self._greedy_due = overlap, False, 0.0
        self.ahead: BatchAhead | None = None
        self._acts_on_host = False
        self.demonstrations, self.logged_share = None, 0.0
        if demonstrations:
            if show_task:
                raise ConfigError(
                    "show_task needs the true task, which demonstrations do not hold. Unset one."
                )
            source = LogSource(demonstrations, columns, reward_function, "demonstrations")
            self.logged_share = 0.5 if demonstration_share is None else demonstration_share
            self.demonstrations = Demonstrations(source, self.logged_share, self.spec, hide or ())
        else:
            refuse_unused(self, "without demonstrations or path", *LOG_KEYS[1:])

    def recipe(self) -> Recipe:
        return with_named_code(super().recipe(), self._arguments)

    def sample_task(self, rng: np.random.Generator) -> Task:
        """A fresh task from the training distribution."""
        return self._splits.sample("train", rng)

    def training_examples(self) -> list[Task]:
        """The training tasks, or a thousand that stand for them."""
        return self._splits.examples(MANY_EXAMPLES)

    def sweeps(self) -> list[Sweep]:
        return self._splits.sweeps(MANY_EXAMPLES)

    def train_dataloader(self) -> Any:
        return training_batches(self, self.batches_per_epoch, self._fresh_trials)

    def _fresh_trials(self, method: Method) -> TensorDict:
        draw, device = partial(self._draw, method), method.device

        def prepare(drawn: Draw) -> tuple[Order, TrialCollector]:
            order = self._order(method, drawn)
            if self._acts_on_host:
                return on_host(order), self._collector_for(order, CPU)
            return order, self._collector_for(order, device)

        if self.ahead:
            trials = self.ahead.swap(lambda: self._order(method, draw()), device)
        elif method.takes_stretches:
            steps = 2 * self.steps_per_batch if self.steps_per_batch else STRETCH_PER_ENV * self.num_envs
            steps = max(LEAST_STRETCH, method.per_device(steps))
            trials = self.stretches.collect(steps, draw, prepare, self._changes("train"))
        else:
            order, collector = prepare(draw())
            refills = method.takes_cut_trials and not self.steps_per_batch
            trials = order.run(collector, self._changes("train"), refills=refills)
        trials = trials.to(device)
        self.cuts.add("train", trials[:0] if UNFINISHED in trials else trials, self.trainer)
        trials = self._with_known_costs(trials) if COST in trials else trials
        if self.steps_per_batch:
            counts = torch.stack([trials["valid"].sum(), trials["valid"][:, 0].sum()])
            steps, count = method.sum_over_devices(counts).tolist()
            # A few short trials say little of the next ones.
            self._trial_length = max(steps / count, self._trial_length / 2)
        if self.demonstrations:
            return self.demonstrations.beside(trials, method.spec, is_first=not method.env_steps)
        return trials

    def _with_known_costs(self, trials: TensorDict) -> TensorDict:
        """A step that does not report a number adds nothing. One episode must have shown that it exists."""
        if not (self._has_seen_costs or UNFINISHED in trials):
            require_reported(dict(self.spec.limits), trials)
            self._has_seen_costs = True
        trials[COST] = trials[COST].nan_to_num()
        return trials.exclude(*[name for name, _ in trials.items() if name.startswith(INFO)])

    def _draw(self, method: Method) -> Draw:
        size = rows = method.per_device(self.num_envs)
        if self.steps_per_batch:
            rows = min(size, method.per_device(max(1, round(self.steps_per_batch / self._trial_length))))
            # Powers of two, so that few simulators are made.
            size = self.family.simulator_size(min(size, 1 << (rows - 1).bit_length()))
        is_greedy, self._greedy_due = divmod(self._greedy_due + method.greedy_share, 1)
        return Draw(rows, size, draw_seed(), draw_seed(), bool(is_greedy))

    def _order(self, method: Method, drawn: Draw) -> Order:
        self.read_as(method.spec)
        rows, rng = drawn.trials, np.random.default_rng(drawn.task_seed)
        if (known := self.tasks["train"]) is None:
            ids, tasks = [-1] * rows, [self.sample_task(rng) for _ in range(rows)]
        else:
            ids = np.resize(rng.permutation(len(known)), rows).tolist()
            tasks = [known[index] for index in ids]
        # A trial whose task changes shares it with no other.
        ids = [-1] * rows if self.task_change_steps else ids
        # With overlap each batch has a new copy of the weights, which would be recorded anew.
        replays = method.captures_updates and not self.ahead
        agent = method.agent() if drawn.greedy else method.collecting_agent()
        return Order(
            agent, method.spec, drawn.simulator_size, tasks, ids, drawn.env_seed, replays, drawn.greedy
        )

    def collect(self, order: Order, device: torch.device) -> TensorDict:
        """One batch of training trials."""
        return order.run(self._collector_for(order, device), self._changes("train"))

    def _collector_for(self, order: Order, device: torch.device) -> TrialCollector:
        self.read_as(order.spec)
        # A model that was built without masks could not learn what they do.
        return self._collector(order.rows, device, masks=order.spec.has_action_mask)

    def _collector(self, *args: Any, **kwargs: Any) -> TrialCollector:
        # All of them share the env's copies.
        self.stretches.is_live = False
        return super()._collector(*args, **kwargs)

    def _close_collectors(self) -> None:
        self.stretches.is_live = False
        super()._close_collectors()

    @property
    def under_way(self) -> BatchAhead | Stretches:
        """What holds this rank's trials that the method has yet to get."""
        return self.ahead or self.stretches

    def setup(self, stage: str) -> None:
        method = method_of(self)
        self.spec.require_compatible(method.spec, training=stage == "fit")
        if self.spec.hide_reward and not method.spec.hide_reward:
            raise ConfigError("hide_reward is set, but this agent was trained to read rewards.")
        self.family.share_among(method.trainer.world_size)
        self._baseline_trials = None
        if self.baseline and stage == "fit":
            # So that a fault in it shows before training, and not after.
            self._play_baseline("val", method.trainer.strategy.root_device, batches=1)
        if method.clones_controller and self._arguments.get("hide"):
            raise ConfigError(
                "init_from names a controller, which would need what hide leaves out. Unset one."
            )
        if self.demonstrations and stage == "fit" and not method.takes_demonstrations:
            raise ConfigError(
                f"demonstrations do not work with {type(method).__name__}. Use default.yaml, SAC or DQN."
            )
        if stage == "fit":
            self._place_collection(method)

    def _place_collection(self, method: Method) -> None:
        if self.overlap and method.needs_own_trials:
            raise ConfigError(
                f"overlap collects with an older agent, but {type(method).__name__} learns only from its "
                "current one. Use workers, or a method with replay."
            )
        ranks, self.ahead = method.trainer.world_size, None
        self._acts_on_host = acts_on_host(self.family, method, self.num_envs // ranks)
        is_free = self.overlap is None and not any(map(self._arguments.get, ("wrappers", "clusters")))
        if self.overlap or (is_free and self._acts_on_host and may_overlap(self.env, method)):
            self.ahead = BatchAhead(partial(_copy_of, type(self), self._arguments, ranks))

    def state_dict(self) -> dict[str, Any]:
        logs = self.demonstrations and self.demonstrations.fingerprint
        state = {"cuts": self.cuts.state_dict(), "trial_length": self._trial_length, "fingerprint": logs}
        return state | {"has_seen_costs": self._has_seen_costs, "greedy_due": self._greedy_due}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # An earlier release's checkpoint lacks some.
        state = self.state_dict() | state_dict
        self.cuts.load_state_dict(state["cuts"])
        self._trial_length, self._greedy_due = state["trial_length"], state["greedy_due"]
        self._has_seen_costs = state["has_seen_costs"]
        if self.demonstrations:
            require_same_logs(
                self, state["fingerprint"], self.demonstrations.fingerprint, self.demonstrations.root
            )

    def teardown(self, stage: str) -> None:
        if self.ahead:
            self.ahead.finish()
        super().teardown(stage)

    def on_exception(self, exception: BaseException) -> None:
        if self.ahead:
            self.ahead.close()
        self.teardown("fit")


def _copy_of(kind: type[TaskDataModule], arguments: dict[str, Any], ranks: int) -> TaskDataModule:
    data = kind(**without_logs(arguments))
    data.family.share_among(ranks)
    return data


def evaluation_of(data: LightningDataModule | None) -> TaskDataModule | None:
    """The simulator on which a DataModule scores agents, if it has one."""
    simulator = getattr(data, "evaluation", data)
    return simulator if isinstance(simulator, TaskDataModule) else None


def with_named_code(recipe: Recipe, arguments: Mapping[str, Any]) -> Recipe:
    """``recipe``, with the name of each class or function among its ``arguments`` that can be imported."""
    for key in CODE_KEYS:
        if key in recipe["omitted"] and (name := name_of(arguments.get(key))):
            recipe["omitted"].remove(key)
            recipe["init_args"][key] = name
    return recipe
