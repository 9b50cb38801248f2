"""The base of every method."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from tensordict import TensorDict
from torch import Tensor

from lightmeta import checks
from lightmeta.agents import Agent
from lightmeta.errors import ConfigError, TrainingError
from lightmeta.nn import Normalizer, Part
from lightmeta.replay import Replay
from lightmeta.spec import Spec, Steps
from lightmeta.training.capture import Result, Update, captured, frozen_settings, is_unchanged_library_code
from lightmeta.training.compiling import compiled
from lightmeta.training.evaluated import EvaluatedModule
from lightmeta.training.optimization import (
    decay_rates,
    make_adam,
    prepare_for_device,
    require_precision,
    step_optimizers,
)
from lightmeta.training.ranks import Ranks

Metrics = Mapping[str, Tensor]

# Bounds a training step, so that progress, signals and Lightning's limits are served promptly.
MAX_UPDATES_PER_STEP = 32

# Lightning calls these inside an update, so a replay would skip them.
GRADIENT_HOOKS = ("on_before_backward", "on_after_backward")


class Method(EvaluatedModule):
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
            Python's branches and numbers then freeze. So by default it is on only if no code of yours
            would run inside the update: no subclass, part or hook.
        compile_losses: Compile all of each update but its gradient step, with ``torch.compile``. The first
            update then takes a minute or more.

    Attributes:
        needs_own_trials: Whether it learns only from what its current agent collected, and so not from logs.
    """

    needs_own_trials = False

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
        super().__init__(spec)
        if discount == "auto":
            discount = min(max(1 - 4 / spec.episode_steps, 0.5), 0.99)
        checks.fraction(discount=discount)
        checks.positive(
            learning_rate=learning_rate,
            learning_rate_decay_steps=learning_rate_decay_steps,
            max_grad_norm=max_grad_norm,
        )
        self.automatic_optimization = False
        self.discount, self.max_grad_norm = discount, max_grad_norm
        self.capture, self.compile_losses = capture, compile_losses
        self.learning_rate, self.learning_rate_decay_steps = learning_rate, learning_rate_decay_steps
        self.normalizer = Normalizer(
            spec, inputs=normalize_observations, returns=normalize_returns, discount=discount
        )
        self._runners: dict[str, Update] = {}
        self._captures = False
        self._frozen: list[object] = []
        self._trained: list[Tensor] = []

    def agent(self) -> Agent:
        """What acts, sharing this module's weights."""
        raise NotImplementedError

    def collecting_agent(self) -> Agent:
        """What gathers the next training trials."""
        return self.agent()

    def create_stores(self) -> None:
        """Create replay and the like, on ``self.device``. Attributes with a ``state_dict`` are resumed."""

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        """Receive this rank's fresh ``trials [trials, time]`` and ``task_ids [trials]``: -1 for a one-off."""
        raise NotImplementedError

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

    def learning_rates(self) -> dict[str, float | None]:
        """The rates that differ from ``learning_rate``, by the name of the network's attribute."""
        return {}

    def per_device(self, total: int) -> int:
        """This device's share of a batch size or a capacity, rounded up."""
        return math.ceil(total / self._ranks.count)

    @torch.compiler.disable
    def sum_over_devices(self, values: Tensor) -> Tensor:
        """Sum ``values`` over the devices, in place. Every device must make the same call."""
        return self._ranks.sum(values)

    def gather_over_devices(self, rows: Tensor) -> Tensor:
        """Every device's ``rows``, one after another. Each must make the same call, with the same shape."""
        everyone = rows.new_zeros(self._ranks.count, *rows.shape)
        everyone[self._ranks.index] = rows
        return self.sum_over_devices(everyone).flatten(0, 1)

    def new_replay(self, capacity: int) -> Replay:
        """This device's share of a replay of ``capacity`` steps."""
        return Replay(self.spec, self.per_device(capacity), self.device, sharers=self.trainer.num_devices)

    @torch.compiler.disable
    def minimize(self, loss: Tensor | Metrics) -> None:
        """One optimizer step on a loss or the sum of named ones, with gradients averaged over devices."""
        self.manual_backward(loss if isinstance(loss, Tensor) else torch.stack(list(loss.values())).sum())
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        step_optimizers(self.trainer.optimizers, scaler, self.max_grad_norm)

    @torch.compiler.disable
    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Lightning's ``manual_backward``, followed by the average over devices."""
        super().manual_backward(loss, *args, **kwargs)
        # Before unscaling, so that an fp16 overflow on one rank makes every rank skip the step.
        self._ranks.average_gradients(self._trained)

    def configure_optimizers(self) -> Any:
        parts = [(path, part) for path, part in self.named_modules() if isinstance(part, Part)]
        rates = {
            f"{path}.{name}": rate for path, part in parts for name, rate in part.learning_rates().items()
        }
        return make_adam(self, self.learning_rate, rates | self.learning_rates())

    @property
    def wants_trials(self) -> bool:
        """Whether every due update is made, so that the next batch should hold fresh trials."""
        return not self._progress.backlog

    @property
    def captures_updates(self) -> bool:
        """Whether the current fit replays its updates' kernels."""
        return self._captures

    def _can_capture(self) -> bool:
        # The fp16 scaler and anomaly detection read values, and a CPU's compiled kernels cannot be recorded.
        if getattr(self.trainer.precision_plugin, "scaler", None) or torch.is_anomaly_enabled():
            return False
        if self.device.type not in (("cuda",) if self.compile_losses else ("cuda", "cpu")):
            return False
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        watched = any(is_overridden(hook, callback) for callback in callbacks for hook in GRADIENT_HOOKS)
        return self.allows_capture and bool(self.capture or not watched)

    @property
    def allows_capture(self) -> bool:
        """The ``capture`` setting, with its default worked out."""
        if self.capture is not None:
            return self.capture
        return all(map(is_unchanged_library_code, self.modules()))

    def setup(self, stage: str) -> None:
        require_precision(self.trainer.precision)

    def on_train_start(self) -> None:
        strategy = self.trainer.strategy
        if isinstance(strategy, DDPStrategy):
            # The wrapper has copied rank 0's weights to the others. Its reducer expects one backward
            # pass through every weight in each step, so from here on manual_backward does the averaging.
            strategy.model = self
        self._ranks = Ranks(self.trainer.world_size, self.global_rank)
        self._trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not self._stores():
            self.create_stores()
        self._captures = self._can_capture()
        prepare_for_device(self.trainer.optimizers, self.device, captured=self.captures_updates)
        self._start_or_resume()

    def on_train_end(self) -> None:
        self._stopwatch.stop()
        self._runners.clear()
        self._captures = False

    def training_step(self, trials: TensorDict, batch_idx: int) -> None:
        with self._stopwatch.timing("updating"):
            if len(trials):
                self._receive(trials)
            if self.captures_updates:
                self._drop_stale_captures()
            self._make_due_updates()
            # This waits for a GPU to finish, so the time is the device's too.
            self._require_finite()

    def _drop_stale_captures(self) -> None:
        settings = frozen_settings(self, self.trainer.optimizers)
        # A store's public numbers are the sizes of what it hands out, which follow the episodes.
        tables = [vars(store).items() for store in self._stores().values()]
        settings += [v for table in tables for name, v in table if isinstance(v, int) and name[0] != "_"]
        # On every rank or on none, because a capture's all-reduce has another size.
        if self._ranks.any(settings != self._frozen, self.device):
            self._frozen, self._runners = settings, {}

    def _make_due_updates(self) -> None:
        allowed = MAX_UPDATES_PER_STEP
        if self.trainer.max_steps >= 0:
            allowed = min(allowed, self.trainer.max_steps - self.updates)
        backlog = self._progress.backlog
        while backlog and allowed > 0:
            name = next(iter(backlog))
            self._means.add(*self._runner(name)())
            self._progress.updates += 1
            allowed -= 1
            backlog[name] -= 1
            if not backlog[name]:
                del backlog[name]
        # Lightning counts each wrapped optimizer's step, and none inside a graph.
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = (
            self.updates
        )

    @torch.no_grad()
    def _receive(self, trials: TensorDict) -> None:
        steps = Steps.from_trials(trials)
        counts = torch.stack([trials["valid"].sum(), trials["valid"][:, 0].sum()])
        new_steps, new_trials = self._ranks.sum(counts).tolist()
        self._progress.env_steps += new_steps
        self._means.add(("return",), (steps.reward * steps.valid).sum(1).mean(0, keepdim=True))
        self.update_statistics(steps)
        if self.learning_rate_decay_steps:
            decay_rates(self.trainer.optimizers, self.env_steps / self.learning_rate_decay_steps)
        # As in collection, so that a policy's likelihoods here are those that it acted with.
        with torch.autocast(self.device.type, enabled=False):
            self.take_in(steps, trials["task_id"][:, 0])
        plan = self.plan_updates(new_steps, new_trials)
        self._progress.backlog = {name: count for name, count in plan.items() if count > 0}

    def _runner(self, name: str) -> Update:
        if name not in self._runners:
            update = getattr(self, name)
            runner = partial(_run_and_stack, compiled(update) if self.compile_losses else update, self.device)
            self._runners[name] = captured(runner, self.device) if self.captures_updates else runner
        return self._runners[name]

    @torch.no_grad()
    def _require_finite(self) -> None:
        """Stop every rank at once, before broken weights can reach a checkpoint."""
        total = torch.stack(torch._foreach_norm(self._trained)).sum() + 0 * self._means.checksum()
        if not self._ranks.sum(total).isfinite():
            broken = [name for name, mean in self._means.means().items() if not math.isfinite(mean)]
            raise TrainingError(
                f"{', '.join(broken) or 'A weight'} became NaN or infinite by update {self.updates:,}. Try a "
                "lower learning_rate, max_grad_norm, normalize_observations or normalize_returns."
            )

    def on_train_epoch_end(self) -> None:
        if not self._ranks.agree_on(self._trained):
            raise TrainingError(
                "The devices' weights have drifted apart. Use self.minimize(loss) or "
                "self.manual_backward(loss), never loss.backward()."
            )
        super().on_train_epoch_end()


def _run_and_stack(update: Callable[[], Metrics | None], device: torch.device) -> Result:
    metrics = update() or {}
    with torch.no_grad():
        values: Sequence[Tensor] = [value.mean() if value.ndim else value for value in metrics.values()]
        return tuple(metrics), torch.stack(list(values)).float() if values else torch.zeros(0, device=device)
