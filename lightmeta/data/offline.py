"""The DataModule for learning from logs."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningDataModule
from tensordict import TensorDict

from lightmeta.agents.base import RandomAgent
from lightmeta.data.batches import method_of, require_same_logs, training_batches
from lightmeta.data.formats import logs
from lightmeta.data.formats.logs import DESCRIPTION, MASKS, REPLAYED, Dataset, Known
from lightmeta.data.formats.reading import LogSource
from lightmeta.data.mixing import TrialSampler, in_view_of
from lightmeta.data.online import TaskDataModule, check_sizes, with_named_code
from lightmeta.data.relabelling import origin_family, relabeller, why_not_relabel
from lightmeta.data.stitching import first_observations, stitched_trials, why_not_stitch
from lightmeta.envs.tasks import task_fields, task_numbers
from lightmeta.errors import ConfigError
from lightmeta.methods import Method
from lightmeta.nn import CQL
from lightmeta.settings import checks
from lightmeta.settings.comparing import ENV_KEYS
from lightmeta.spec import ADVICE, Spec
from lightmeta.storage.recipe import Rebuildable, Recipe
from lightmeta.training.randomness import draw_seed


class OfflineDataModule(Rebuildable, LightningDataModule):
    """Serves logged trials, drawn at random, in place of collected ones. It never changes the files.

    A method's ``env_steps``, and so its budget and its schedules, count the steps that it has read.

    Args:
        path: A folder of CSV or Parquet files, of task folders or of Minari datasets, or
            ``minari:<dataset id or namespace>``.
        columns: For CSV and Parquet, the names of the ``observation``'s and the ``action``'s, and perhaps of
            those for ``episode``, ``time``, ``reward`` and ``terminated``.
        reward_function: ``module:name`` of what gives rewards for the observations, the actions and the next
            observations of such a file, if no column holds them.
        mixing: How other tasks' agents get into a trial. ``relabelling`` borrows their episodes and
            recomputes the rewards, ``replaying`` takes episodes that they played in this task, and ``auto``
            is the first of those that the dataset allows, if any.
        mixed_share: The share of a trial's episodes that is replaced, from the first.
        stitching: With relabelling, and if no logged episode terminates, the agent leads the way after its
            warm-up, and each of its moves is answered by the nearest logged step. It is only for a method
            that ``accepts_jumps``.
        action_bounds: ``[low, high]``, the env's limits in the units of the logged actions. Commands beyond
            them are clipped. By default they are [-1, 1] or the env's, if only one of those fits.
        episodes_per_trial: How many consecutive episodes form a trial; by default the dataset's or the env's.
        episode_steps: The time limit; by default the dataset's or the env's.
        num_envs: The trials in a batch, summed over the devices.
        steps_per_batch: A batch has fewer trials if they would hold more steps than this.
        batches_per_epoch: The training steps in an epoch, and so between validations.
        env: A task family to evaluate on. Without one there is no validation and no test.
        env_kwargs: This and the rest mean what they do for a ``TaskDataModule``.

    Attributes:
        spec: What a method's constructor needs to know.
        mixing: What ``auto`` came to.
        evaluation: The ``TaskDataModule`` of ``env``, or ``None``.
    """

    logged_share = 1.0

    def __init__(
        self,
        path: str | Path,
        *,
        columns: dict[str, Any] | None = None,
        reward_function: str | Callable[..., Any] | None = None,
        mixing: Literal["none", "auto", "relabelling", "replaying"] = "none",
        mixed_share: float = 0.5,
        stitching: bool = False,
        action_bounds: list[Any] | None = None,
        episodes_per_trial: int | None = None,
        episode_steps: int | None = None,
        num_envs: int = 64,
        steps_per_batch: int | None = None,
        batches_per_epoch: int = 50,
        env: str | Callable[..., Any] | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: list[Any] | None = None,
        hide: list[Any] | None = None,
        hide_reward: bool = False,
        baseline: str | Callable[..., Any] | None = None,
        vary: dict[str, Any] | None = None,
        test_vary: dict[str, Any] | None = None,
        val_tasks: int | list[Any] | Literal["default"] = "default",
        test_tasks: int | list[Any] | Literal["default"] = "default",
        task_seed: int = 0,
        workers: int = 0,
        val_trials: int | None = None,
        test_trials: int | None = None,
    ) -> None:
        super().__init__()
        checks.one_of(["none", "auto", "relabelling", "replaying"], mixing=mixing)
        checks.fraction(mixed_share=mixed_share)
        checks.positive(episodes_per_trial=episodes_per_trial, episode_steps=episode_steps)
        checks.positive(num_envs=num_envs, batches_per_epoch=batches_per_epoch)
        checks.positive(steps_per_batch=steps_per_batch)
        check_sizes(num_envs, episode_steps, episodes_per_trial)
        self.num_envs, self.batches_per_epoch = num_envs, batches_per_epoch
        source = LogSource(path, columns, reward_function)
        root, description = source.root, source.description
        spec = Spec.from_dict(description["spec"]) if description else None
        if spec:
            episode_steps = episode_steps or spec.episode_steps
            episodes_per_trial = episodes_per_trial or spec.episodes_per_trial
            if action_bounds is not None and list(action_bounds) != [-1, 1]:
                raise ConfigError(f"action_bounds cannot be set for {root}, whose {DESCRIPTION} holds them.")
            action_bounds = [-1, 1] if spec.action_bounds else None
        for name in (*ENV_KEYS, "baseline"):
            if self._arguments.get(name) and not env:
                raise ConfigError(f"{name} needs an env to apply to. Set env too.")

        def simulator(**overrides: Any) -> TaskDataModule | None:
            settings = {name: value for name, value in self._arguments.items() if name in EVALUATION_KEYS}
            return TaskDataModule(**settings | overrides) if env else None

        self.evaluation = simulator(episode_steps=episode_steps, episodes_per_trial=episodes_per_trial)
        if spec and self.evaluation and (other := self.evaluation.spec.difference(spec)):
            raise ConfigError("env {} has {} {}, but the dataset has {}.".format(self.evaluation.env, *other))
        spec = spec or (self.evaluation.spec if self.evaluation else None)
        limit = spec.episode_steps if spec else episode_steps
        known = Known(spec, limit, action_bounds, hide or (), bool(description))
        self._dataset = dataset = source.read(known)
        self.logs, self._root = dataset.logs, root
        usual = spec.episodes_per_trial if spec else min(2, len(self.logs))
        self.spec = _spec_of(dataset, episodes_per_trial or dataset.episodes_per_trial or usual, hide_reward)
        if self.evaluation and self.spec.episodes_per_trial != usual:
            self.evaluation = simulator(episodes_per_trial=self.spec.episodes_per_trial)

        has_tasks = len({repr(log.task) for log in self.logs}) > 1
        if has_tasks and self.evaluation and self.evaluation.tasks["test"] == [{}]:
            raise ConfigError(
                f"env {env} has one task, but the logs have several. Set vary or test_tasks, as for them."
            )

        family = self.evaluation.family if self.evaluation else origin_family(description)
        mixed = math.floor(mixed_share * self.spec.episodes_per_trial + 1e-9)
        too_few = None
        if mixed_share and not mixed:
            too_few = f"mixed_share {mixed_share} of a trial is less than an episode"
        self.mixing = self._choose(mixing, why_not_relabel(family, self.logs), too_few)
        relabel = relabeller(family, self.logs) if family and self.mixing == "relabelling" else None
        mixed = 0 if self.mixing == "none" else mixed
        self._sampler = TrialSampler(self.logs, self.spec, mixed, relabel)
        self._unstitched = stitching and why_not_stitch(self._sampler)
        self._stitched_family = family if stitching and not self._unstitched else None
        self.stitches = self._stitched_family is not None
        trial_length = self.spec.episodes_per_trial * self._sampler.episodes[:, 1].mean()
        self._batch_trials = max(1, round(min(num_envs, (steps_per_batch or math.inf) / trial_length)))

    def _choose(self, mixing: str, cannot_relabel: str | None, too_few: str | None) -> str:
        lacking = next((log.name for log in self.logs if not log.replayed), None)
        obstacles = {
            "relabelling": cannot_relabel or too_few,
            "replaying": f"{lacking} has no {REPLAYED} folder" if lacking else too_few,
        }
        if mixing == "auto":
            return next((name for name, obstacle in obstacles.items() if not obstacle), "none")
        if obstacles.get(mixing):
            raise ConfigError(f"mixing cannot be {mixing}: {obstacles[mixing]}.")
        return mixing

    def __str__(self) -> str:
        trials = f"{self.spec.episodes_per_trial} episode(s) of at most {self.spec.episode_steps} steps"
        kind = "continuous" if self.spec.continuous else "flat composite"
        actions = f"{self.spec.action_size} {'discrete' if self.spec.discrete else kind} action(s)"
        return self._dataset.summary(
            f"{self.spec.observation_size} observed number(s), {actions}, trials of {trials}. "
            f"Mixing: {self.mixing}{', with stitching' * self.stitches}"
            + f". No stitching: {self._unstitched}"
            * bool(self._unstitched)
        )

    def recipe(self) -> Recipe:
        return with_named_code(super().recipe(), self._arguments)

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": logs.fingerprint(self.logs)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_same_logs(self, state_dict["fingerprint"], logs.fingerprint(self.logs), self._root)

    def sample_trials(self, count: int, rng: np.random.Generator) -> TensorDict:
        """``[count, trial_steps]`` trials, mixed as for training. Each task is equally likely."""
        return self._sampler.sample(count, rng, 0 if self.spec.open_ended else self.spec.trial_steps)

    def train_dataloader(self) -> Any:
        # Only now is it known whether a run resumes, and that goes on as it began.
        if not (method := method_of(self)).trainer.ckpt_path:
            self._require_masks(method)
        return training_batches(self, self.batches_per_epoch, self._fresh_trials)

    def _fresh_trials(self, method: Method) -> TensorDict:
        rows, rng = method.per_device(self._batch_trials), np.random.default_rng(draw_seed())
        wanted = self.spec.read_as(method.spec)
        reads_alike = wanted.observation_fields == self.spec.observation_fields
        agent = method.collecting_agent() if self._stitched_family and reads_alike else None
        if agent and not isinstance(agent, RandomAgent):
            trials = stitched_trials(self._sampler, agent, self._firsts, rows, rng, method.device)
        else:
            trials = self._sampler.sample(rows, rng)
        trials[ADVICE] = trials["action"]
        return in_view_of(method.spec, trials, self.spec).to(method.device)

    def val_dataloader(self) -> Any:
        return self._simulator().val_dataloader()

    def test_dataloader(self) -> Any:
        return self._simulator().test_dataloader()

    def _simulator(self) -> TaskDataModule:
        if self.evaluation is None:
            raise ConfigError("An agent can be scored only in a simulator. Set env in the data settings.")
        self.evaluation.trainer = self.trainer
        return self.evaluation

    def setup(self, stage: str) -> None:
        method = method_of(self)
        self.spec.require_compatible(method.spec, training=stage == "fit")
        if stage == "fit" and method.needs_own_trials:
            raise ConfigError(
                f"{type(method).__name__} learns only from its own trials, not from logs. "
                "Use default.yaml, BOReL, PEARL, SAC or DQN."
            )
        if stage == "fit" and self._stitched_family:
            if not method.accepts_jumps:
                raise ConfigError(
                    f"stitching makes episodes jump between places, which {type(method).__name__} would "
                    "take for the env's doing. Set it to false."
                )
            self._firsts = first_observations(self._stitched_family)
        if stage == "fit" and self.evaluation is None:
            method.trainer.limit_val_batches = 0

    def _require_masks(self, method: Method) -> None:
        """No logged step shows what a forbidden action is worth, yet targets would take the best of all."""
        lacking = self.evaluation and self.evaluation.spec.has_action_mask and not self.spec.has_action_mask
        if lacking and method.acts and not any(isinstance(part, CQL) for part in method.modules()):
            penalty = ", or hold the values of unlogged actions down with --model.critic_penalty+=CQL"
            raise ConfigError(
                f"The env has action masks, but the logs in {self._root} have none, so values would rest on "
                f"forbidden actions. Add {MASKS[0]}.npy and {MASKS[1]}.npy to the logs"
                f"{penalty * hasattr(method, 'penalties')}."
            )

    def teardown(self, stage: str) -> None:
        if self.evaluation:
            self.evaluation.teardown(stage)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")


EVALUATION_KEYS = (
    *("env", *ENV_KEYS, "val_tasks", "test_tasks", "val_trials", "test_trials"),
    *("hide_reward", "baseline", "task_seed", "workers", "episodes_per_trial", "episode_steps"),
)


def _spec_of(dataset: Dataset, episodes_per_trial: int, hide_reward: bool) -> Spec:
    sizes = {len(task_numbers(log.task)) for log in dataset.logs}
    return dataclasses.replace(
        dataset.spec,
        episodes_per_trial=episodes_per_trial,
        has_tasks=len(dataset.logs) > 1,
        independent_episodes=len(dataset.logs) == episodes_per_trial == 1,
        task_size=sizes.pop() if len(sizes) == 1 else 0,
        task_fields=task_fields([log.task for log in dataset.logs]) if len(dataset.logs) > 1 else (),
        hide_reward=hide_reward,
        has_dense_reward=False,
    )
