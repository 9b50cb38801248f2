"""Progress in environment steps."""

import datetime
import math
import time
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from lightmeta.callbacks.budget import StepBudget
from lightmeta.methods import Method, PredictiveSAC
from lightmeta.wording import number

# Where output goes to a file, a line is printed this often in place of the bar.
SECONDS_BETWEEN_LINES = 15
# How much of the run the first estimate of its time rests on.
SHARE_TO_ESTIMATE = 0.02
LONG, MANY_STEPS = datetime.timedelta(hours=1), 1_000_000
CHEAP_STEPS = "That is long, and most of it is updates. Where steps are cheap, rl2.yaml is far quicker."


class StepProgressBar(ProgressBar):
    """One Rich bar for the whole run: environment steps, the latest validation return, and the time left."""

    _enabled = True
    _bar: Progress | None = None
    # When learning was first seen under way, and how far the run was. A warm-up goes much faster.
    _since: tuple[float, float] | None = None

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, method: Method) -> None:
        self._last_line = time.monotonic()
        self._since, self._has_estimated = None, False
        console = Console()
        if self._enabled and console.is_terminal:
            columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=console, refresh_per_second=4)
            self._task = self._bar.add_task("", total=1)
            self._bar.start()

    def on_train_batch_end(self, trainer: Trainer, method: Method, *_: Any) -> None:
        # Steps count as soon as they are collected, so only whole rounds give a fair rate.
        if self._enabled and method.updates and method.wants_trials and not self._has_estimated:
            share = _share_done(trainer, method)
            self._since = self._since or (time.monotonic(), share)
            if share >= self._since[1] + SHARE_TO_ESTIMATE:
                print(f"Estimated time left: {self._left(share)}", flush=True)
                self._has_estimated = True
                if self._left(share) > LONG and isinstance(method, PredictiveSAC) and _is_cheap(method):
                    print(CHEAP_STEPS, flush=True)
        if self._bar or time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._show(trainer, method)

    def on_train_end(self, trainer: Trainer, method: Method) -> None:
        self._show(trainer, method)
        self._close()

    def on_exception(self, *_: Any) -> None:
        self._close()

    def status(self, trainer: Trainer, method: Method) -> tuple[float, str]:
        """The share of the run that is done, and the words beside the bar."""
        share, parts = _share_done(trainer, method), [f"{method.env_steps:,} env steps"]
        if "val" in method.scores and not method.acts:
            parts.append(f"val loss {method.losses['val']['loss']:.3g}")
        elif "val" in method.scores:
            returns = method.scores["val"].returns.mean(0)
            last = f" (last episode {number(returns[-1])})" if len(returns) > 1 else ""
            parts.append(f"val return {number(returns.sum())}{last}")
            parts += [f"{name} {number(each.mean())}" for name, each in method.costs.get("val", {}).items()]
        if self._since and self._since[1] < share < 1:
            parts.append(f"{self._left(share)} left")
        return share, ", ".join(parts)

    def _show(self, trainer: Trainer, method: Method) -> None:
        (share, words), self._last_line = self.status(trainer, method), time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=share, description=words)
        elif self._enabled:
            print(f"{share:4.0%}  {words}", flush=True)

    def _left(self, share: float) -> datetime.timedelta:
        assert self._since
        seconds = (time.monotonic() - self._since[0]) * (1 - share) / (share - self._since[1])
        return datetime.timedelta(seconds=round(seconds))

    def _close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None


def _is_cheap(method: Method) -> bool:
    """Whether the run has many steps, from a simulator that takes little of its time."""
    seconds = method.seconds_by_phase
    return (method.step_budget or 0) >= MANY_STEPS and seconds["collecting"] < seconds["updating"]


def _share_done(trainer: Trainer, method: Method) -> float:
    """How close the nearest of the limits is, from 0 to 1."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    limits: list[tuple[float, float]] = [(method.updates, trainer.max_steps)]
    limits += [(method.env_steps, each.total_steps) for each in callbacks if isinstance(each, StepBudget)]
    if trainer.max_epochs and math.isfinite(trainer.num_training_batches):
        batches = trainer.fit_loop.epoch_loop.total_batch_idx + 1
        limits.append((batches, trainer.max_epochs * trainer.num_training_batches))
    return min(1.0, max((done / limit for done, limit in limits if limit > 0), default=0.0))
