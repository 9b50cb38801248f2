"""The base of every method."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import GradClipAlgorithmType
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from lightmeta import internals
from lightmeta.agents import Agent
from lightmeta.constraints import episode_costs, excess
from lightmeta.errors import ConfigError
from lightmeta.methods.controllers import is_controller
from lightmeta.methods.estimating import Estimation, Instruments
from lightmeta.methods.saving import Saving
from lightmeta.nn import Part
from lightmeta.nn.inference.probe import TaskProbe
from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.replay import Replay
from lightmeta.settings import budget, checks
from lightmeta.spec import COST, EXTRA, GREEDY, LOGGED, REPEATED, UNFINISHED, Spec, Steps
from lightmeta.storage.modules import load_module
from lightmeta.storage.recipe import Rebuildable, Recipe
from lightmeta.training.capture import prevent_capture
from lightmeta.training.evaluation import Evaluation, Scores
from lightmeta.training.hooks import keep_own_hooks
from lightmeta.training.loggers import count_env_steps, log_settings, restore_loggers, write_to_loggers
from lightmeta.training.optimization import make_adam
from lightmeta.training.randomness import separate_streams
from lightmeta.training.ranks import Ranks
from lightmeta.training.refusals import require_supported
from lightmeta.training.run_state import RunState
from lightmeta.training.schedules import decay_rates
from lightmeta.training.stock_callbacks import save_by_time
from lightmeta.training.stopwatch import Phase
from lightmeta.training.updater import Updater

Metrics = Mapping[str, Tensor]


class Method(Rebuildable, LightningModule):
    """A LightningModule that learns from whole trials, on any number of devices and in any precision.

    Training alternates between two phases. Fresh trials go to ``take_in``; then the updates that
    ``plan_updates`` asks for are made, over as many training steps as they need. A subclass defines these
    two, ``update`` and ``agent``.

    Args:
        spec: The environment's sizes and bounds, ``data.spec``.
        discount: γ. With ``auto`` values look a quarter of an episode ahead, within 0.5 to 0.99.
        learning_rate: Adam's rate for every network that has none of its own.
        learning_rate_decay_steps: The environment steps over which all rates fall linearly to 5%.
        max_grad_norm: Clips the gradient of each network to this norm.
        normalize_observations: Standardise what the networks read, by running statistics.
        normalize_returns: Divide rewards by the running spread of the discounted return.
        capture: Whether to record each update's kernels once and replay them; on a GPU, as a CUDA graph.
            Its Python then runs once. So by default it is on only if no code of yours would run inside the
            update: no subclass, part or hook. An update that cannot be captured runs eagerly.
        compile_losses: Compile all of each update but its gradient step, with ``torch.compile``. The first
            update then takes a minute or more.

    Attributes:
        acts: False for a model that has no policy to score, such as a VAE. Its held-out losses stand in.
        scores: The latest ``Scores`` of the ``val`` and the ``test`` split.
        losses: The latest means of ``held_out_losses`` on each of those.
        costs: On each of those, what each constraint sums to in a mean episode of each trial.
        summary_size: The length of the summaries that ``auxiliary_losses`` gets, if there is a memory.
        needs_own_trials: Whether it learns only from what its current agent collected, and so not from logs.
        accepts_jumps: Whether it can learn from episodes in which a step need not start where the last led.
        takes_stretches: Whether it takes long trials before they have ended, and again as they grow.
        takes_cut_trials: Whether it can learn from trials that stop anywhere, so that no row need idle.
        takes_demonstrations: Whether logged trials, whose task is NaN, may come beside its own.
        takes_constraints: Whether it keeps ``spec.limits``.
        learns_in_bf16: Whether it is known to learn as well in bf16, which a run may then choose.
        greedy_share: The share of the next training batches in which ``agent`` acts without noise.
        clones_controller: Whether it is yet to clone the controller that ``init_from`` has named.
        step_budget: The environment steps that the run will take, if a ``StepBudget`` has said so.
        calibrates: Whether a fit ends with fresh trials that set the task estimate's spread, and the flag.
        without_memory: The settings that make it its own control, for ``lightmeta compare``.
        follows_budget: A rule for each setting that changes with the budget, beside those of the bases.
        form_settings: Those that shape the networks. Where they are left open, a run that resumes or starts
            from a checkpoint takes them from there.
    """

    acts, needs_own_trials, accepts_jumps, takes_stretches = True, False, False, False
    without_memory: ClassVar[Mapping[str, str]] = {}
    follows_budget: ClassVar[budget.Rules] = {"learning_rate_decay_steps": budget.schedule}
    form_settings: tuple[str, ...] = ()
    normalizer_class = Normalizer
    summary_size: int
    step_budget: int | None = None
    calibrates, takes_demonstrations, clones_controller = True, False, False
    takes_constraints = takes_cut_trials = learns_in_bf16 = False
    greedy_share = 0.0

    def __init__(
        self,
        spec: Spec,
        *,
        discount: float | Literal["auto"] = 0.99,
        learning_rate: float = 1e-3,
        learning_rate_decay_steps: int | None = None,
        max_grad_norm: float | None = None,
        normalize_observations: bool = False,
        normalize_returns: bool = False,
        capture: bool | None = None,
        compile_losses: bool = False,
    ) -> None:
        if not isinstance(spec, Spec):
            raise ConfigError(f"spec must be a DataModule's spec, but is a {type(spec).__name__}.")
        if spec.limits and not self.takes_constraints:
            raise ConfigError(f"constraints do not work with {type(self).__name__}. Use default.yaml or SAC.")
        super().__init__()
        if discount == "auto":
            discount = self._chosen("discount", min(max(1 - 4 / spec.episode_steps, 0.5), 0.99))
        checks.fraction(discount=discount)
        checks.positive(
            learning_rate=learning_rate,
            learning_rate_decay_steps=learning_rate_decay_steps,
            max_grad_norm=max_grad_norm,
        )
        self.automatic_optimization = False
        self.spec, self.discount, self.max_grad_norm = spec, discount, max_grad_norm
        self.capture, self.compile_losses = capture, compile_losses
        self.learning_rate, self.learning_rate_decay_steps = learning_rate, learning_rate_decay_steps
        self.normalizer = self.normalizer_class(
            spec, inputs=normalize_observations, returns=normalize_returns, discount=discount
        )
        self.scores: dict[str, Scores] = {}
        self.losses: dict[str, dict[str, float]] = {}
        self.costs: dict[str, dict[str, Tensor]] = {}
        self._run, self._updater, self._estimation = RunState(), Updater(self), Estimation()
        self._saving = Saving(self, self._run, self._estimation)
        self._evaluation: Evaluation | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_own_hooks(cls, Method)

    # What a method defines.

    def agent(self) -> Agent:
        """What acts, sharing this module's weights."""
        raise NotImplementedError

    def collecting_agent(self) -> Agent:
        """What gathers the next training trials."""
        return self.agent()

    def remembering_agent(self) -> Agent:
        """What has ``agent``'s belief. It is never asked to act, so it can leave out the planning."""
        return self.agent()

    def create_stores(self) -> None:
        """Create replay and the like, on ``self.device``. Attributes with a ``state_dict`` are resumed."""

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        """Receive this rank's fresh ``trials [trials, time]`` and ``task_ids [trials]``: -1 for a one-off."""
        raise NotImplementedError

    def give_back(self, count: int) -> None:
        """Forget the last ``count`` trials, which are about to come again with another stretch."""
        raise NotImplementedError

    def take_costs(self, moments: Tensor, new_steps: int) -> None:
        """Receive ``[3, limits]``: the count, Σc and Σc² of all devices' fresh greedy episodes, if any."""

    def decay_progress(self, steps: int) -> float:
        """How far the learning rates are through a decay of so many ``steps``, from 0 to 1."""
        return self.env_steps / steps

    def update_statistics(self, trials: Steps) -> None:
        """Let the normaliser see fresh ``trials``, before ``take_in`` does."""
        self.normalizer.update(trials, self.sum_over_devices)

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        """How often to call each update method, by name and in order, before collecting again.

        The arguments and ``env_steps`` are totals over the ranks. Use nothing local, or ranks will hang.
        """
        raise NotImplementedError

    def update(self) -> Metrics:
        """Sample, compute the losses and call ``minimize``. The scalars that it returns are logged."""
        raise NotImplementedError

    def auxiliary_losses(self, trials: Steps, summaries: Tensor) -> Metrics:
        """More losses on a method's memory, by name. ``trials [trials, time]`` hold the true ``task``.

        ``summaries [trials, time + 1, summary_size]`` are the memory before each step, and after the last.
        """
        return {}

    def held_out_losses(self, trials: Steps) -> Metrics:
        """Losses to report on validation and test ``trials [trials, time]``, each a mean over the trials."""
        return {}

    def learning_rates(self) -> dict[str, float | None]:
        """The rates that differ from ``learning_rate``, by the name of the network's attribute."""
        return {}

    def task_readers(self) -> Sequence[str]:
        """The attributes that read the true task. For other parameters, ``init_from`` leaves them fresh."""
        return ("normalizer.tasks",)

    # What it can use.

    def per_device(self, total: int) -> int:
        """This device's share of a batch size or a capacity, rounded up."""
        return math.ceil(total / self._run.ranks.count)

    def sum_over_devices(self, values: Tensor) -> Tensor:
        """Sum ``values`` over the devices, in place. Every device must make the same call."""
        return self._run.ranks.sum(values)

    def gather_over_devices(self, rows: Tensor) -> Tensor:
        """Every device's ``rows``, one after another. Each must make the same call, with the same shape."""
        everyone = rows.new_zeros(self._run.ranks.count, *rows.shape)
        everyone[self._run.ranks.index] = rows
        return self.sum_over_devices(everyone).flatten(0, 1)

    def new_replay(self, capacity: int, kind: type[Replay] = Replay, **options: Any) -> Any:
        """This device's share of a replay of ``capacity`` steps."""
        expected, sharers = self.step_budget and self.per_device(self.step_budget), self.trainer.num_devices
        return kind(
            self.spec, self.per_device(capacity), self.device, sharers=sharers, expected=expected, **options
        )

    @torch.compiler.disable
    def minimize(self, loss: Tensor | Metrics) -> None:
        """One optimizer step on a loss or the sum of named ones, with gradients averaged over devices."""
        total = loss if isinstance(loss, Tensor) else torch.stack(list(loss.values())).sum()
        self.manual_backward(total)
        self._updater.step(total, self.max_grad_norm)

    @property
    def env_steps(self) -> int:
        """The environment steps taken for training, summed over the devices."""
        prevent_capture("it reads env_steps")
        return self._run.env_steps

    @property
    def updates(self) -> int:
        """The updates made so far. The Trainer's ``global_step`` equals it."""
        prevent_capture("it reads updates")
        return self._run.updates

    @property
    def seconds(self) -> float:
        """The wall-clock time of training so far, summed over resumes."""
        return sum(self.seconds_by_phase.values())

    @property
    def seconds_by_phase(self) -> dict[str, float]:
        """``seconds``, split into collecting, updating, evaluating, saving and other."""
        return self._run.stopwatch.read()

    def timing(self, phase: Phase) -> AbstractContextManager[None]:
        """Book the time spent inside to one of ``seconds_by_phase``."""
        return self._run.stopwatch.timing(phase)

    def stop_timing(self) -> None:
        """``seconds`` stands still until the next fit."""
        self._run.stopwatch.stop()

    def summary(self, split: str) -> dict[str, float]:
        """The latest results on ``val`` or ``test``, under the names that the logs use."""
        costs = {f"{COST}.{name}": float(each.mean()) for name, each in self.costs.get(split, {}).items()}
        return (self.scores[split].summary() if self.acts else {}) | costs | self.losses[split]

    def validation_excess(self) -> float:
        """How far the last validation was from keeping the limits, each as a share of its size; or 0."""
        means = {name: float(each.mean()) for name, each in self.costs.get("val", {}).items()}
        return excess(means, self.spec.limits)

    def validation_score(self) -> float:
        """What chooses checkpoints and settings: the return or, if it does not act, minus the loss."""
        return self.summary("val")["return"] if self.acts else -self.summary("val")["loss"]

    def task_probe(self) -> TaskProbe | None:
        """What reads the task's numbers from the agent's belief, if there are both."""
        if not (self.acts and self.spec.task_fields):
            return None
        return self._estimation.probe(self.remembering_agent(), self._run.progress, self.device)

    def instruments(self) -> Instruments:
        """That probe, and the monitor behind ``out_of_range``, which only a fit that has ended has."""
        return Instruments(self.task_probe(), self._estimation.monitor)

    def calibrate(self, path: Path | None = None) -> None:
        """Calibrate the ``instruments`` as a fit ends: its own, or those in one of its checkpoints."""
        self._saving.calibrate_file(path) if path else self._saving.calibrate()

    @property
    def starts_trained(self) -> bool:
        """Whether this run began with a checkpoint's weights."""
        return self._run.starts_trained

    @property
    def wants_trials(self) -> bool:
        """Whether every due update is made, so that the next batch should hold fresh trials."""
        return not self._run.backlog

    @property
    def captures_updates(self) -> bool:
        """Whether the current fit replays its updates' kernels."""
        return self._updater.captures

    # Storing and loading.

    def recipe(self) -> Recipe:
        recipe = super().recipe()
        return recipe | {"omitted": [name for name in recipe["omitted"] if name != "spec"]}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._saving.write(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._saving.read(checkpoint)

    def init_from(self, path: str | Path | Callable[..., Any]) -> None:
        """Let the next fit start from a checkpoint's weights and statistics, or from a controller."""
        if is_controller(path):
            self.start_from_controller(cast(Any, path))
        else:
            self._saving.start_from(Path(cast(Any, path)).expanduser())

    def start_from_controller(self, controller: str | Callable[..., Any]) -> None:
        raise ConfigError(
            f"init_from names a controller, which this {type(self).__name__} cannot clone. Use default.yaml."
        )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device | None = None,
        *,
        strict: bool = True,
        weights_only: Literal[True] = True,
        trust: Sequence[str] = (),
        **overrides: Any,
    ) -> Self:
        """Rebuild the saved method with its weights, unpickling no code.

        Called on a base class, it builds the class that was saved. Fitting the result starts a new run
        from these weights; ``Trainer.fit(ckpt_path=...)`` continues the old one.

        Args:
            checkpoint_path: The file.
            map_location: The device to put it on; the CPU by default.
            strict: Whether the saved weights must be exactly those of the class.
            weights_only: Lightning's argument. Reading is always that safe.
            trust: The modules that a checkpoint from someone else may import.
            **overrides: Constructor arguments that replace the saved ones.
        """
        method = load_module(cls, Method, checkpoint_path, strict, trust, **overrides)
        method._run.starts_trained = True  # noqa: SLF001
        return method.to(map_location or "cpu")

    # Training, in Lightning's hooks.

    @torch.compiler.disable
    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Lightning's ``manual_backward``, with the average over devices before ``on_after_backward``."""
        self._updater.backward(loss, *args, **kwargs)

    def clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Lightning's ``clip_gradients``, for ``configure_gradient_clipping``, where they are unscaled."""
        # The mixed-precision plugin would refuse a fused optimizer.
        algorithm = GradClipAlgorithmType((gradient_clip_algorithm or "norm").lower())
        Precision().clip_gradients(optimizer, gradient_clip_val or 0.0, algorithm)

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Lightning's ``log``. An update that calls it runs eagerly, so return its metrics instead."""
        prevent_capture("it calls self.log")
        super().log(*args, **kwargs)

    def configure_optimizers(self) -> Any:
        parts = [(path, part) for path, part in self.named_modules() if isinstance(part, Part)]
        rates = {
            f"{path}.{name}": rate for path, part in parts for name, rate in part.learning_rates().items()
        }
        return make_adam(self, self.learning_rate, rates | self.learning_rates())

    @property
    def global_step(self) -> int:
        prevent_capture("it reads global_step")
        return super().global_step

    @property
    def current_epoch(self) -> int:
        prevent_capture("it reads current_epoch")
        return super().current_epoch

    def configure_callbacks(self) -> Any:
        # The first hook. Lightning's own checks come next, and would advise automatic optimization.
        require_supported(self.trainer)
        return []

    def setup(self, stage: str) -> None:
        require_supported(self.trainer)
        count_env_steps(self.trainer, lambda: self.env_steps or self._run.loaded_steps)

    def teardown(self, stage: str) -> None:
        restore_loggers(self.trainer)

    def on_fit_start(self) -> None:
        log_settings(self.trainer)

    def on_train_start(self) -> None:
        self._run.begin(self, self._updater.start(self.updates), self.create_stores)

    def training_step(self, trials: TensorDict, batch_idx: int) -> None:
        with self.timing("updating"):
            if len(trials):
                self._receive(trials)
            if not self.wants_trials:
                self._updater.make_due_updates(self._run)
            # This waits for a GPU to finish, so the time is the device's too.
            self._updater.finish_training_step(self._run)

    @torch.no_grad()
    def _receive(self, trials: TensorDict) -> None:
        steps, is_new = Steps.from_trials(trials), trials["valid"]
        if REPEATED in trials:
            is_new = is_new & ~trials[REPEATED]
            self.give_back(len(trials))
        is_own = is_new & ~trials[LOGGED] if LOGGED in trials else is_new
        own = steps[~trials[LOGGED][:, 0]] if LOGGED in trials else steps
        new_steps, new_trials = self.sum_over_devices(
            torch.stack([is_own.sum(), is_own[:, 0].sum()])
        ).tolist()
        self._run.env_steps += new_steps
        if UNFINISHED not in trials:
            whole = own.valid * ~trials[EXTRA] if EXTRA in trials else own.valid
            self._updater.means.add(("return",), (own.reward * whole).sum(1)[whole[:, 0] > 0].mean()[None])
        self._estimation.monitor = None
        if self.acts and not (UNFINISHED in trials and len(self._estimation.trials)):
            self._estimation.take_in(own, self.spec)
        self.update_statistics(replace(steps, valid=is_new.float()))
        if self.learning_rate_decay_steps:
            decay_rates(self.trainer.optimizers, self.decay_progress(self.learning_rate_decay_steps))
        # As in collection, so that rounding does not set a policy's likelihoods here apart.
        with torch.autocast(self.device.type, enabled=False):
            self.take_in(steps, trials["task_id"][:, 0])
        if own.cost is not None:
            sums = episode_costs(own.cost, own.episode_start).flatten(0, 1)
            moments = torch.stack([sums.pow(power).sum(0) for power in range(3)])
            counts = UNFINISHED not in trials and bool(trials[GREEDY].any())
            self.take_costs(self.sum_over_devices(counts * moments), new_steps)
        plan = self.plan_updates(new_steps, new_trials)
        self._run.backlog = {name: count for name, count in plan.items() if count > 0}

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        save_by_time(self.trainer, outputs, batch, batch_idx)

    def on_train_epoch_end(self) -> None:
        self._updater.finish_epoch(self._run)

    def on_train_end(self) -> None:
        self.calibrate()
        self.stop_timing()
        self._updater.stop()

    # Evaluation.

    def validation_step(self, trials: TensorDict, batch_idx: int) -> None:
        self._evaluate(trials, batch_idx)

    def test_step(self, trials: TensorDict, batch_idx: int) -> None:
        self._evaluate(trials, batch_idx)

    def _evaluate(self, trials: TensorDict, batch_idx: int) -> None:
        self._evaluation = self._evaluation or Evaluation(self.device)
        seed = batch_idx * self.trainer.world_size + self.global_rank
        with self.timing("evaluating"), separate_streams(seed, self.device):
            self._evaluation.add(
                trials, self.held_out_losses(Steps.from_trials(trials)) if len(trials) else {}
            )

    def on_validation_epoch_end(self) -> None:
        self._finish_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test")

    def _finish_evaluation(self, split: str) -> None:
        evaluation, self._evaluation, trainer = self._evaluation, None, self.trainer
        # A subclass may have its own evaluation.
        if evaluation is None or trainer.sanity_checking:
            return
        self.scores[split], self.losses[split] = evaluation.finish(Ranks(trainer.world_size))
        limits = getattr(getattr(trainer, "datamodule", None), "spec", self.spec).limits
        self.costs[split] = evaluation.costs(limits, Ranks(trainer.world_size))
        infos = evaluation.info_means(Ranks(trainer.world_size)) if split == "val" and self.acts else {}
        summary = {f"{split}/{name}": value for name, value in (self.summary(split) | infos).items()}
        # For callbacks that monitor a value, and for what Trainer.validate and Trainer.test return.
        fitting = trainer.state.fn == TrainerFn.FITTING
        self.log_dict(summary, logger=False if fitting else None, sync_dist=trainer.world_size > 1)
        if fitting:
            write_to_loggers(trainer, self._run, summary)


keep_own_hooks(Method, Method)
internals.return_from_workers(Method, attrgetter("_saving"))
