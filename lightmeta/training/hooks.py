"""Lightning's hooks: those that a method needs for itself, and those that belong inside an update."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

OWN_HOOKS = (
    "configure_callbacks",
    "setup",
    "teardown",
    "on_fit_start",
    "on_train_start",
    "on_train_batch_end",
    "on_train_epoch_end",
    "on_train_end",
    "on_validation_epoch_end",
    "on_test_epoch_end",
    "on_save_checkpoint",
    "on_load_checkpoint",
)
CALLBACK_HOOKS = (
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
)
MODULE_HOOKS = (
    *CALLBACK_HOOKS,
    "backward",
    "configure_gradient_clipping",
    "optimizer_step",
    "optimizer_zero_grad",
)


def keep_own_hooks(cls: type, base: type) -> None:
    """Let ``base``'s hooks run once, even where ``cls`` overrides one without ``super()``, as is usual."""
    for name in OWN_HOOKS:
        if cls is base:
            setattr(cls, name, _counted(name, getattr(cls, name)))
        elif getattr(cls, name) is not getattr(base, name):
            setattr(cls, name, _completed(name, getattr(cls, name), getattr(base, name)))


def _calls(module: object) -> Counter[str]:
    return vars(module).setdefault("_hook_calls", Counter())


def _counted(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(own)
    def hook(module: object, *args: Any, **kwargs: Any) -> Any:
        _calls(module)[name] += 1
        return own(module, *args, **kwargs)

    return hook


def _completed(name: str, override: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(override)
    def hook(module: object, *args: Any, **kwargs: Any) -> Any:
        before = _calls(module)[name]
        result = override(module, *args, **kwargs)
        if _calls(module)[name] == before:
            own(module, *args, **kwargs)
        return result

    return hook


def overrides(owner: object, base: type, name: str) -> bool:
    return name in vars(owner) or getattr(type(owner), name) is not getattr(base, name)


def hooks_inside_updates(trainer: Trainer) -> set[str]:
    """The hooks that someone has defined, and that a replay would skip."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    hooks = {name for name in CALLBACK_HOOKS for each in callbacks if overrides(each, Callback, name)}
    return hooks | {
        name for name in MODULE_HOOKS if overrides(trainer.lightning_module, LightningModule, name)
    }
