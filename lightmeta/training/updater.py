"""What makes a method's updates: optimizers, ranks, precision and capture."""

import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any, Protocol

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightmeta import internals
from lightmeta.errors import TrainingError
from lightmeta.training.capture import (
    WARMUP_UPDATES,
    CapturedUpdate,
    Result,
    Update,
    captured,
    compiled,
    recorder_fault,
)
from lightmeta.training.hooks import hooks_inside_updates
from lightmeta.training.loggers import RunningMeans, offer_to_callbacks, write_to_loggers
from lightmeta.training.optimization import TrainedWeights, clip_each_group, prepare_for_device
from lightmeta.training.ranks import Ranks
from lightmeta.training.refusals import require_optimizable, require_updates_left
from lightmeta.training.run_state import RunState, stores_of
from lightmeta.training.schedules import DeviceRates, Schedulers
from lightmeta.training.staleness import frozen_groups, frozen_settings, frozen_state, is_library_code
from lightmeta.training.stock_callbacks import callbacks_of, quieten_checkpoints, updates_before_next_limit

# Bounds a training step, so that progress, signals and Lightning's limits are served promptly.
MAX_UPDATES_PER_STEP = 32


class Owner(Protocol):
    """What an Updater reads of its method, beyond a LightningModule."""

    capture: bool | None
    compile_losses: bool
    learning_rate_decay_steps: int | None

    @property
    def trainer(self) -> Trainer: ...


class Updater:
    """Runs a method's updates eagerly, compiled or captured, with one result and with Lightning's hooks.

    Attributes:
        ranks: The processes of the current fit.
        weights: Those that it trains.
        means: The metrics of this epoch's updates.
        captures: Whether it replays kernels. All ranks agree on that.
    """

    def __init__(self, owner: Owner) -> None:
        self._owner, self.means = owner, RunningMeans()
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        # A capture is tied to the memory of the original, so a copy starts without any.
        return Updater, (self._owner,)

    def _reset(self) -> None:
        self.ranks, self.weights, self.captures = Ranks(), TrainedWeights(), False
        self._runners: dict[str, Update] = {}
        self._hooks: set[str] = set()
        self._stores: list[object] = []
        self._frozen: list[object] = []
        self._rates: DeviceRates | None = None
        self._failed = self._ran_python = False

    @property
    def _trainer(self) -> Trainer:
        return self._owner.trainer

    @property
    def _method(self) -> LightningModule:
        return self._trainer.lightning_module

    @property
    def _scaler(self) -> GradScaler | None:
        return getattr(self._trainer.precision_plugin, "scaler", None)

    def start(self, updates: int) -> Ranks:
        """Begin a fit, after so many ``updates``."""
        trainer = self._trainer
        require_updates_left(trainer, updates)
        require_optimizable(trainer, decays=bool(self._owner.learning_rate_decay_steps))
        self.means.clear()
        # DDP's wrapper has copied rank 0's weights to the others. Its reducer expects one backward pass
        # through every weight in each step, so from here on backward does the averaging.
        trainer.strategy.model = self._method
        self._reset()
        self.ranks = Ranks(trainer.world_size, trainer.global_rank)
        self._schedulers, self._averagers = Schedulers(trainer), callbacks_of(trainer, WeightAveraging)
        internals.set_global_step(trainer, updates)
        quieten_checkpoints(trainer)
        self._begin_anew()
        return self.ranks

    def stop(self) -> None:
        self._reset()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """The strategy's ``backward``, with the average over ranks where DDP would take it."""
        plugin = self._trainer.precision_plugin
        scaled = plugin.pre_backward(loss, self._method)
        plugin.backward(scaled, self._method, None, *args, **kwargs)
        # Before unscaling, so that an fp16 overflow on one rank makes every rank skip the step.
        self.ranks.average_gradients(self.weights.tensors)
        plugin.post_backward(scaled, self._method)

    def step(self, loss: Tensor, max_norm: float | None) -> None:
        """Step the weights that have gradients, clipping each group on its own, and clear the gradients."""
        scaler = self._scaler
        for optimizer in self._trainer.optimizers:
            if all(weight.grad is None for group in optimizer.param_groups for weight in group["params"]):
                continue
            if scaler is not None:
                scaler.unscale_(optimizer)
            if "optimizer_step" in self._hooks:
                self._call_with_place(
                    "optimizer_step", optimizer, partial(self._prepare, optimizer, loss, max_norm)
                )
            else:
                self._prepare(optimizer, loss, max_norm)
                optimizer.step() if scaler is None else scaler.step(optimizer)
            self._announce("on_before_zero_grad", optimizer)
            if "optimizer_zero_grad" in self._hooks:
                self._call_with_place("optimizer_zero_grad", optimizer)
            else:
                optimizer.zero_grad()
        if scaler is not None:
            scaler.update()

    def _prepare(self, optimizer: Optimizer, loss: Tensor, max_norm: float | None) -> Tensor:
        """What is left of Lightning's closure once the gradients exist."""
        self._announce("on_before_optimizer_step", optimizer)
        if "configure_gradient_clipping" in self._hooks:
            unset = dict.fromkeys(["gradient_clip_val", "gradient_clip_algorithm"])
            internals.call_module(self._trainer, "configure_gradient_clipping", optimizer, **unset)
        if max_norm is not None:
            clip_each_group(optimizer, max_norm)
        return loss

    def _announce(self, hook: str, optimizer: Optimizer) -> None:
        if hook in self._hooks:
            internals.call_callbacks(self._trainer, hook, optimizer)
            internals.call_module(self._trainer, hook, optimizer)

    def _call_with_place(self, hook: str, *arguments: Any) -> None:
        trainer = self._trainer
        internals.call_module(trainer, hook, trainer.current_epoch, self._batch_index, *arguments)

    @property
    def _batch_index(self) -> int:
        return self._trainer.fit_loop.epoch_loop.batch_idx

    def make_due_updates(self, run: RunState) -> None:
        """Work off one training step's share of the run's backlog."""
        allowed, backlog = updates_before_next_limit(self._trainer, MAX_UPDATES_PER_STEP), run.backlog
        with self._updating(stores_of(self._method).values()):
            while backlog and allowed > 0:
                name = next(iter(backlog))
                self.means.add(*self._run(name))
                run.updates, allowed, backlog[name] = run.updates + 1, allowed - 1, backlog[name] - 1
                if not backlog[name]:
                    del backlog[name]
                self._count(run.updates)

    @contextmanager
    def _updating(self, stores: Iterable[object]) -> Iterator[None]:
        """Around a training step's updates, between which no callback can change anything."""
        self._stores = list(stores)
        self._lend_rates()
        try:
            # On every rank or on none, because a capture's all-reduce has another size.
            if self.ranks.any(self._all_frozen() != self._frozen, self._method.device):
                self._take_rates_back()
                self._begin_anew()
                self._lend_rates()
                self._ran_python = True
            yield
            if self._ran_python and (self.captures or not self._frozen):
                # Warming up creates optimizer state, which the capture already knows.
                self._frozen = self._all_frozen()
        finally:
            self._take_rates_back()
            self._ran_python = False
        self.weights.require_optimized()

    def _run(self, name: str) -> Result:
        """Make one update, by the method of that ``name``."""
        runner = self._runner(name)
        if not isinstance(runner, CapturedUpdate):
            self._ran_python = True
            return runner()
        if runner.replays:
            return runner()
        self._ran_python = True
        if runner.eager_runs == WARMUP_UPDATES - 1:
            # The last rehearsal shows whether the update's Python does more than launch kernels.
            before, result = self._python_state(), runner()
            changed = before != self._python_state()
            failure = self.ranks.first("it changes a Python value or draws one" if changed else None)
        else:
            result, failure = runner(), runner.failure
        if failure:
            self._fall_back(failure)
        return result

    def _count(self, updates: int) -> None:
        """Do what Lightning does after an optimizer's step, now that ``updates`` are made."""
        trainer = self._trainer
        internals.set_global_step(trainer, updates)
        if trainer.lr_scheduler_configs:
            before = frozen_groups(trainer.optimizers)
            self._take_rates_back()
            self._schedulers.step(trainer, "step", updates)
            self._lend_rates()
            if self.captures and before != frozen_groups(trainer.optimizers):
                self._fall_back("a scheduler changes more than fused Adam's rate after each of them")
        for averager in self._averagers:
            averager.on_train_batch_end(trainer, self._method, None, None, self._batch_index)

    @torch.no_grad()
    def finish_training_step(self, run: RunState) -> None:
        trainer, means = self._trainer, self.means.means()
        # Every rank stops at once, before broken weights can reach a checkpoint.
        if not self.ranks.sum(
            internals.norms(self.weights.tensors).sum() + 0 * sum(means.values())
        ).isfinite():
            broken = [name for name, mean in means.items() if not math.isfinite(mean)]
            raise TrainingError(
                f"{', '.join(broken) or 'A weight'} became NaN or infinite by update {run.updates:,}. Try a "
                "lower learning_rate, max_grad_norm, normalize_observations or normalize_returns."
            )
        offer_to_callbacks(trainer, means)
        if self._batch_index + 1 == trainer.num_training_batches:
            # Now, as in Lightning, so that every checkpoint of the epoch's end has the new rates.
            self._schedulers.step(trainer, "epoch", trainer.current_epoch + 1)

    def finish_epoch(self, run: RunState) -> None:
        if not self.ranks.agree_on(self.weights.tensors):
            raise TrainingError(
                "The devices' weights have drifted apart. Use self.minimize(loss) or "
                "self.manual_backward(loss), never loss.backward()."
            )
        shared = self.ranks.share(self.means.means())
        means = {name: fmean(rank[name] for rank in shared if name in rank) for name in shared[0]}
        write_to_loggers(self._trainer, run, offer_to_callbacks(self._trainer, means))
        self.means.clear()

    def _all_frozen(self) -> list[object]:
        """All that the updates' set-up rests on. If any of it changes, the captures are out of date."""
        optimizers = self._trainer.optimizers
        if self._failed or self._owner.capture is False:
            # Eager updates read everything afresh, but for which weights and hooks there are.
            weights = [(id(weight), weight.requires_grad) for weight in self._method.parameters()]
            sizes = [len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups]
            return [weights, sizes, self._owner.compile_losses, hooks_inside_updates(self._trainer)]
        return [
            frozen_settings(self._method, self._stores),
            frozen_groups(optimizers),
            frozen_state(optimizers),
            hooks_inside_updates(self._trainer),
            torch.is_anomaly_enabled(),
        ]

    def _python_state(self) -> list[object]:
        numpy: Any = np.random.get_state()
        return [
            frozen_settings(self._method, self._stores),
            frozen_groups(self._trainer.optimizers),
            [getattr(each.scheduler, "last_epoch", None) for each in self._trainer.lr_scheduler_configs],
            (random.getstate(), numpy[1].tobytes(), numpy[2:]),
        ]

    def _begin_anew(self) -> None:
        """Forget the captures, and decide again whether to make any."""
        method, trainer = self._method, self._trainer
        self._runners, self._frozen, self._hooks = {}, [], hooks_inside_updates(trainer)
        self.weights.follow(method, trainer.optimizers)
        self.captures = not self.ranks.any(not self._wants_capture(), method.device)
        if self.captures and (obstacle := self.ranks.first(self._obstacle())):
            self._fall_back(obstacle)
        if self.captures and self._rates is None:
            # Kept after a fall back, so that the rates' rounding does not depend on when that was.
            self._rates = DeviceRates()
        prepare_for_device(trainer.optimizers, method.device, captured=self._rates is not None)

    def _wants_capture(self) -> bool:
        method = self._method
        # The fp16 scaler and anomaly detection read values, and a CPU's compiled kernels cannot be recorded.
        if self._failed or self._scaler or torch.is_anomaly_enabled():
            return False
        if method.device.type not in (("cuda",) if self._owner.compile_losses else ("cuda", "cpu")):
            return False
        if self._owner.capture is not None:
            return self._owner.capture
        return not self._hooks and is_library_code(method, self._trainer.optimizers, self._stores)

    def _obstacle(self) -> str | None:
        if self._hooks:
            return f"a replay would skip {min(self._hooks)}"
        return recorder_fault() if self._method.device.type == "cpu" else None

    def _fall_back(self, reason: str) -> None:
        self._runners, self._failed, self.captures = {}, True, False
        if self.ranks.index == 0:
            # Without a source line under it.
            message = f"Updates run eagerly, which is only slower, because capture failed: {reason}."
            warnings.warn_explicit(message, UserWarning, "lightmeta", 0)

    def _runner(self, name: str) -> Update:
        if name not in self._runners:
            method = self._method
            update = getattr(method, name)
            runner: Update = partial(
                _run_and_stack, compiled(update) if self._owner.compile_losses else update, method.device
            )
            if self.captures:
                runner = captured(runner, self.weights.tensors, self.ranks.first, method.device)
            self._runners[name] = runner
        return self._runners[name]

    def _lend_rates(self) -> None:
        if self._rates:
            self._rates.lend(self._trainer.optimizers, self._method.device)

    def _take_rates_back(self) -> None:
        if self._rates:
            self._rates.take_back(may_have_changed=self._ran_python)


def _run_and_stack(update: Callable[[], Mapping[str, Tensor] | None], device: torch.device) -> Result:
    metrics = update() or {}
    with torch.no_grad():
        values = [value.mean() if value.ndim else value for value in metrics.values()]
        return tuple(metrics), torch.stack(values).float() if values else torch.zeros(0, device=device)
