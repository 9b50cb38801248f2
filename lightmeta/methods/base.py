"""The base of every method."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from lightmeta import checks
from lightmeta.agents import Agent
from lightmeta.errors import ConfigError, TrainingError
from lightmeta.nn import Normalizer, Part
from lightmeta.replay import Replay
from lightmeta.spec import Spec, Steps
from lightmeta.training import internals
from lightmeta.training.capture import prevent_capture
from lightmeta.training.evaluated import EvaluatedModule
from lightmeta.training.hooks import keep_own_hooks
from lightmeta.training.loggers import count_env_steps, log_settings, restore_loggers
from lightmeta.training.optimization import make_adam
from lightmeta.training.refusals import require_supported, require_updates_left
from lightmeta.training.schedules import decay_rates
from lightmeta.training.staleness import is_library_code
from lightmeta.training.stock_callbacks import save_by_time, updates_before_next_limit
from lightmeta.training.updater import Updater

Metrics = Mapping[str, Tensor]

# Bounds a training step, so that progress, signals and Lightning's limits are served promptly.
MAX_UPDATES_PER_STEP = 32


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
            Its Python then runs once. So by default it is on only if no code of yours would run inside the
            update: no subclass, part or hook. An update that cannot be captured runs eagerly.
        compile_losses: Compile all of each update but its gradient step, with ``torch.compile``. The first
            update then takes a minute or more.

    Attributes:
        needs_own_trials: Whether it learns only from what its current agent collected, and so not from logs.
        step_budget: The environment steps that the run will take, if a ``StepBudget`` has said so.
    """

    needs_own_trials = False
    step_budget: int | None = None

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
        self._updater = Updater(self)
        self._stores_device: torch.device | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_own_hooks(cls, Method)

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
        expected, sharers = self.step_budget and self.per_device(self.step_budget), self.trainer.num_devices
        return Replay(self.spec, self.per_device(capacity), self.device, sharers=sharers, expected=expected)

    @torch.compiler.disable
    def minimize(self, loss: Tensor | Metrics) -> None:
        """One optimizer step on a loss or the sum of named ones, with gradients averaged over devices."""
        total = loss if isinstance(loss, Tensor) else torch.stack(list(loss.values())).sum()
        self.manual_backward(total)
        self._updater.step(total, self.max_grad_norm)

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

    @property
    def wants_trials(self) -> bool:
        """Whether every due update is made, so that the next batch should hold fresh trials."""
        return not self._progress.backlog

    @property
    def captures_updates(self) -> bool:
        """Whether the current fit replays its updates' kernels."""
        return self._updater.captures

    @property
    def allows_capture(self) -> bool:
        """The ``capture`` setting, with its default worked out."""
        if self.capture is not None:
            return self.capture
        return is_library_code(self)

    def configure_callbacks(self) -> Any:
        # The first hook. Lightning's own checks come next, and would advise automatic optimization.
        require_supported(self.trainer)
        return []

    def setup(self, stage: str) -> None:
        require_supported(self.trainer)
        count_env_steps(self.trainer, lambda: self.env_steps or self._loaded_steps)

    def teardown(self, stage: str) -> None:
        restore_loggers(self.trainer)

    def on_fit_start(self) -> None:
        log_settings(self.trainer)

    def on_train_start(self) -> None:
        require_updates_left(self.trainer, self.updates)
        self._ranks = self._updater.start()
        self._place_stores()
        self._means.clear()
        self._start_or_resume()

    def _place_stores(self) -> None:
        """Create the stores, or move those of an earlier fit to this one's device."""
        if self._stores_device == self.device:
            return
        earlier = self._stores()
        self.create_stores()
        for name, store in earlier.items():
            if self._stores_device is None:
                setattr(self, name, store)
            elif (moved := getattr(self, name)) is not store:
                moved.load_state_dict(store.state_dict())
        self._stores_device = self.device

    def on_train_end(self) -> None:
        self._stopwatch.stop()
        self._updater.stop()

    def training_step(self, trials: TensorDict, batch_idx: int) -> None:
        with self._stopwatch.timing("updating"):
            if len(trials):
                self._receive(trials)
            if not self.wants_trials:
                self._make_due_updates()
            # This waits for a GPU to finish, so the time is the device's too.
            self._require_finite()
            self._updater.finish_training_step()
        self._offer_to_callbacks(self._means.means())

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        save_by_time(self.trainer, outputs, batch, batch_idx)

    def _make_due_updates(self) -> None:
        allowed = updates_before_next_limit(self.trainer, MAX_UPDATES_PER_STEP)
        progress, backlog = self._progress, self._progress.backlog
        with self._updater.updating(self._stores().values()):
            while backlog and allowed > 0:
                name = next(iter(backlog))
                self._means.add(*self._updater.run(name))
                progress.updates += 1
                allowed -= 1
                backlog[name] -= 1
                if not backlog[name]:
                    del backlog[name]
                self._updater.count(progress.updates)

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

    @torch.no_grad()
    def _require_finite(self) -> None:
        """Stop every rank at once, before broken weights can reach a checkpoint."""
        total = internals.norms(self._updater.weights.tensors).sum() + 0 * self._means.checksum()
        if not self._ranks.sum(total).isfinite():
            broken = [name for name, mean in self._means.means().items() if not math.isfinite(mean)]
            raise TrainingError(
                f"{', '.join(broken) or 'A weight'} became NaN or infinite by update {self.updates:,}. Try a "
                "lower learning_rate, max_grad_norm, normalize_observations or normalize_returns."
            )

    def on_train_epoch_end(self) -> None:
        if not self._ranks.agree_on(self._updater.weights.tensors):
            raise TrainingError(
                "The devices' weights have drifted apart. Use self.minimize(loss) or "
                "self.manual_backward(loss), never loss.backward()."
            )
        super().on_train_epoch_end()


keep_own_hooks(Method, Method)
