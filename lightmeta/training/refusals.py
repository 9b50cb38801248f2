"""What Lightning offers but a method cannot honour, each with what to use instead."""

from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightmeta import internals
from lightmeta.errors import ConfigError
from lightmeta.training.hooks import overrides
from lightmeta.training.precision import require_precision
from lightmeta.training.stock_callbacks import callbacks_of

_LARGER_BATCHES = "does not apply here. Raise the method's batch size instead."
_CALLBACKS: dict[type, str] = {
    callbacks.GradientAccumulationScheduler: _LARGER_BATCHES,
    callbacks.BatchSizeFinder: "sizes a DataLoader. Set the method's batch size and data.num_envs.",
    callbacks.LearningRateFinder: "needs a loss that falls as learning goes on. Compare runs by val/return.",
    callbacks.SpikeDetection: "needs one loss for each batch. Set max_grad_norm instead.",
    callbacks.ModelPruning: "breaks target networks and checkpoints. Use smaller hidden_sizes instead.",
}
_PLAIN_DDP = "A method averages its gradients itself, so use strategy='ddp' without it."


def require_supported(trainer: Trainer) -> None:
    """Refuse what can be seen before the optimizers exist."""
    _require_strategy(trainer)
    require_precision(trainer.precision)
    if internals.is_compiled_whole(trainer.lightning_module):
        raise ConfigError("A method cannot be compiled as a whole. Set compile_losses=True instead.")
    if trainer.state.fn == TrainerFn.PREDICTING:
        _require_predictions(trainer.lightning_module)
    if trainer.state.fn == TrainerFn.FITTING:
        _require_flags(trainer)
        for kind, reason in _CALLBACKS.items():
            if callbacks_of(trainer, kind):
                raise ConfigError(f"{kind.__name__} {reason}")


def _require_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if (device := strategy.root_device.type) in ("mps", "xla"):
        raise ConfigError(
            f"The {device} device has no float64, which statistics need. Set accelerator='cpu'."
        )
    base = DDPStrategy if isinstance(strategy, DDPStrategy) else SingleDeviceStrategy
    if (
        not isinstance(strategy, base)
        or isinstance(strategy, DeepSpeedStrategy)
        or any(overrides(strategy, base, name) for name in ("backward", "optimizer_step"))
    ):
        raise ConfigError(
            f"{type(strategy).__name__} is not supported, because a method makes its own gradient steps on "
            "whole networks. Use strategy='ddp'."
        )
    if isinstance(strategy, DDPStrategy) and internals.has_communication_hook(strategy):
        raise ConfigError(f"A DDP communication hook would never be called. {_PLAIN_DDP}")


def _require_predictions(method: LightningModule) -> None:
    if not any(overrides(method, LightningModule, name) for name in ("predict_step", "forward")):
        raise ConfigError(
            "A method has nothing to predict. Use Trainer.test, or act with lightmeta.load(path)."
        )


def _require_flags(trainer: Trainer) -> None:
    if trainer.lightning_module.automatic_optimization:
        raise ConfigError("automatic_optimization must stay off. Call self.minimize(loss) in update instead.")
    if trainer.gradient_clip_val:
        raise ConfigError("gradient_clip_val does not reach a method's updates. Set max_grad_norm instead.")
    if trainer.accumulate_grad_batches != 1:
        raise ConfigError(f"accumulate_grad_batches {_LARGER_BATCHES}")
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise ConfigError(
            "overfit_batches cannot repeat a batch, because trials are always fresh. Set data.train_tasks=1, "
            "or limit_train_batches for shorter epochs."
        )


def require_optimizable(trainer: Trainer, *, decays: bool) -> None:
    """Refuse what can be seen only when training starts."""
    _require_strategy(trainer)
    method = trainer.lightning_module
    if (wrapper := trainer.strategy.model) is not method and type(wrapper) is not DistributedDataParallel:
        raise ConfigError(f"The strategy's {type(wrapper).__name__} would never be called. {_PLAIN_DDP}")
    if any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
        raise ConfigError(
            "LBFGS must evaluate a loss again, but an update computes it once. Use Adam or SGD."
        )
    if getattr(trainer.precision_plugin, "scaler", None) and overrides(
        method, LightningModule, "optimizer_step"
    ):
        raise ConfigError("Your optimizer_step would bypass the loss scaler of 16-mixed. Use bf16-mixed.")
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
        raise ConfigError(
            "Lightning drops ReduceLROnPlateau's monitor under manual optimization. Leave it out of what "
            "configure_optimizers returns, and step it yourself in on_validation_end."
        )
    rivals = [*schedulers, *callbacks_of(trainer, callbacks.StochasticWeightAveraging)]
    if rivals and decays:
        raise ConfigError(
            f"{type(rivals[0]).__name__} and learning_rate_decay_steps would both set the learning rates. "
            "Set learning_rate_decay_steps to None."
        )


def require_updates_left(trainer: Trainer, updates: int) -> None:
    if 0 <= trainer.max_steps <= updates:
        raise ConfigError(
            f"max_steps is {trainer.max_steps:,}, but counts the {updates:,} updates of this method's "
            "earlier fits too. Raise it."
        )
