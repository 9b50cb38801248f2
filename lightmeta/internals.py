"""Every private name of another library that the package uses. Each has a test, which an upgrade must pass.

Those that only the recorder or the compiler needs are looked up late, so that all else works without them.
"""

import io
from argparse import Action, ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors import accelerator_connector
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def module_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [hook for name in _MODULE_HOOKS for hook in getattr(module, name).values()]


def weight_hooks(weight: Tensor) -> list[Callable[..., Any]]:
    before, after = weight._backward_hooks, weight._post_accumulate_grad_hooks
    return [*(before or {}).values(), *(after or {}).values()] if before or after else []


def optimizer_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    return [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]


def global_hooks() -> list[Callable[..., Any]]:
    """The hooks that every module or every optimizer calls."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    tables = [getattr(nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS]
    tables += [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    return [hook for table in tables for hook in table.values()]


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's norm, by one kernel."""
    return torch.stack(torch._foreach_norm(list(tensors)))


def lerp_each(targets: list[Tensor], ends: list[Tensor], rate: float) -> None:
    """``lerp_`` on every target, by one kernel."""
    torch._foreach_lerp_(targets, ends, rate)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """``copy_`` on every target, by one kernel."""
    torch._foreach_copy_(targets, sources)


def gamma_gradient(shape: Tensor, sample: Tensor) -> Tensor:
    """How a ``sample`` of Gamma(``shape``, 1) moves with its shape."""
    return torch._standard_gamma_grad(shape, sample)


def weight_table(module: nn.Module) -> dict[str, Any]:
    """Where ``module`` looks its own weights up. It also takes plain tensors."""
    return module._parameters


def unchecked_tensordict(tensors: dict[str, Tensor], batch_size: torch.Size) -> TensorDict:
    return TensorDict._new_unsafe(tensors, batch_size)


def options(parser: ArgumentParser) -> list[Action]:
    return parser._actions


def gymnasium_setting(env: object, name: str) -> Any:
    """The value that one of Gymnasium's MuJoCo envs keeps of its constructor's argument."""
    return getattr(env, f"_{name}")


def set_root_folder(trainer: Trainer, folder: str) -> None:
    trainer._default_root_dir = folder  # type: ignore[attr-defined]


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning's own handlers run collectives and save from inside the handler, which can hang."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def compiler_failure() -> Any:
    """What ``torch.compile`` raises if its backend fails, with the cause as ``inner_exception``."""
    from torch._dynamo.exc import BackendCompilerFailed

    return BackendCompilerFailed


def dispatch_mode() -> Any:
    """The base of contexts whose ``__torch_dispatch__`` sees every kernel."""
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def pytree() -> Any:
    """The module with ``tree_leaves`` and ``tree_map_only``."""
    from torch.utils import _pytree

    return _pytree


def schema(operator: Any) -> Any:
    """A kernel's ``arguments``, and whether it ``is_mutable``."""
    return operator._schema


def copying_operators() -> tuple[Any, ...]:
    return torch.ops.aten.clone.default, torch.ops.aten._to_copy.default


@contextmanager
def bare_kernels() -> Iterator[None]:
    """Without autograd and autocast, and cheaper to enter than their public switches."""
    with torch._C._InferenceMode(True), torch._C._DisableAutocast():
        yield


def attached_trainer(module: LightningModule) -> Trainer | None:
    return module._trainer


def is_compiled_whole(module: LightningModule) -> bool:
    """Whether the Trainer was given ``torch.compile(module)``."""
    return module._compiler_ctx is not None


def leave_notebook() -> None:
    """In a process that was forked from a notebook, let Lightning start ranks as it does from a script."""
    vars(accelerator_connector)["_IS_INTERACTIVE"] = False


def set_global_step(trainer: Trainer, step: int) -> None:
    """Lightning would count each wrapped optimizer's step, and none inside a capture."""
    loop = trainer.fit_loop.epoch_loop
    loop.manual_optimization.optim_step_progress.total.completed = step
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step


def default_log_step(trainer: Trainer) -> int:
    """The count of batches that ``self.log`` and the stock callbacks give to loggers as the step."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def call_callbacks(trainer: Trainer, hook: str, *arguments: Any) -> None:
    call._call_callback_hooks(trainer, hook, *arguments)


def call_module(trainer: Trainer, hook: str, *arguments: Any, **keywords: Any) -> None:
    call._call_lightning_module_hook(trainer, hook, *arguments, **keywords)


def saving_steps(callback: ModelCheckpoint) -> int:
    """Its ``every_n_train_steps``, or 0."""
    return callback._every_n_train_steps


def saves_by_time(callback: ModelCheckpoint) -> bool:
    return callback._train_time_interval is not None


def has_communication_hook(strategy: DDPStrategy) -> bool:
    return bool(strategy._ddp_comm_hook or getattr(strategy.model, "_comm_hooks", None))


def return_from_workers(kind: type, courier: Callable[[Any], Any]) -> None:
    """Let a module of ``kind`` send plain data from a forked or spawned rank 0 to the caller's copy.

    No hook runs in the caller's process, so the launcher's class is the only place for this.

    Args:
        courier: Gives what has the module's ``results_of_worker`` and ``take_results_of_worker``.
    """
    launcher: Any = _MultiProcessingLauncher
    send, receive = launcher.get_extra_results, launcher.update_main_process_results

    def get_extra_results(self: Any, trainer: Trainer) -> dict[str, Any]:
        extra = send(self, trainer)
        if isinstance(trainer.lightning_module, kind):
            # As bytes, because a tensor's shared memory would end with the worker.
            torch.save(courier(trainer.lightning_module).results_of_worker(), buffer := io.BytesIO())
            extra["lightmeta"] = buffer.getvalue()
        return extra

    def update_main_process_results(self: Any, trainer: Trainer, extra: dict[str, Any]) -> None:
        receive(self, trainer, extra)
        if "lightmeta" in extra:
            results = torch.load(io.BytesIO(extra["lightmeta"]), weights_only=True)
            courier(trainer.lightning_module).take_results_of_worker(trainer, results)

    launcher.get_extra_results = get_extra_results
    launcher.update_main_process_results = update_main_process_results
