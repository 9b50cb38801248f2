"""Adam with a rate for each network, and the weights that it trains."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightmeta.errors import ConfigError


def make_adam(model: nn.Module, rate: float, special_rates: Mapping[str, float | None]) -> Optimizer:
    """One fused Adam, with a group for each attribute of ``model`` and each path in ``special_rates``."""
    groups: dict[str, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            owners = [path for path in special_rates if name.startswith(f"{path}.")]
            groups.setdefault(max(owners, key=len, default=name.partition(".")[0]), []).append(parameter)
    peaks = {name: special_rates.get(name) or rate for name in groups}
    return torch.optim.Adam(
        [{"params": groups[name], "name": name, "lr": peak, "peak_lr": peak} for name, peak in peaks.items()],
        fused=True,
    )


def prepare_for_device(optimizers: Iterable[Optimizer], device: torch.device, *, captured: bool) -> None:
    """Set what depends on the device. It travels in a checkpoint, which may come from another kind."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if "capturable" in group:
            group["capturable"] = captured and device.type == "cuda"


def clip_each_group(optimizer: Optimizer, max_norm: float) -> None:
    for group in optimizer.param_groups:
        if weights := [weight for weight in group["params"] if weight.grad is not None]:
            nn.utils.clip_grad_norm_(weights, max_norm, foreach=True)


class TrainedWeights:
    """The weights that learn, followed through a callback's changes.

    Attributes:
        tensors: Those that take gradients.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._named: dict[str, nn.Parameter] = {}
        self._forgotten: dict[str, Tensor] = {}

    def follow(self, model: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        """Give each replaced weight's place in its optimizer to the new one of the same name."""
        named = dict(model.named_parameters())
        present, trained = set(named.values()), set(self.tensors)
        places = {
            weight: (optimizer, group["params"], index)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for index, weight in enumerate(group["params"])
        }
        self._forgotten = {name: weight for name, weight in self._forgotten.items() if weight not in places}
        for name, weight in named.items():
            if not self._named or weight in places or weight in trained:
                continue
            if (old := self._named.get(name, weight)) in places and old not in present:
                optimizer, weights, index = places[old]
                weights[index] = weight
                optimizer.state.pop(old, None)
            # A constant beside weights that learn, such as a fixed spread, is thawed only in passing.
            elif weight.requires_grad and places.keys().isdisjoint(_owner(model, name).parameters()):
                self._forgotten[name] = weight
        self._named, self.tensors = named, [weight for weight in named.values() if weight.requires_grad]

    def require_optimized(self) -> None:
        for name, weight in self._forgotten.items():
            if weight.grad is not None:
                raise ConfigError(
                    f"{name} was added or unfrozen during training, but is in no optimizer and so cannot "
                    "learn. Call add_param_group, or use BaseFinetuning.unfreeze_and_add_param_group."
                )


def _owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])
