"""Multilayer perceptrons, single and stacked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightmeta import internals


def _with_exact_output(layers: nn.Sequential, rows: Tensor) -> Tensor:
    """Under autocast the last layer stays in float32. In bf16, a value of 1,000 would move in steps of 4."""
    *hidden, output = layers
    for layer in hidden:
        rows = layer(rows)
    if not (torch.amp.is_autocast_available(kind := rows.device.type) and torch.is_autocast_enabled(kind)):
        return output(rows)
    with torch.autocast(kind, enabled=False):
        return output(rows.float())


class MLP(nn.Sequential):
    """``[..., input_size]`` to ``[..., output_size]``, always in float32, as targets and densities need.

    Args:
        layer_norm: Normalise each hidden layer before its activation.
        output_scale: Multiplies the last layer's initial weights and biases.
    """

    def __init__(
        self,
        input_size: int,
        hidden_sizes: Sequence[int],
        output_size: int,
        *,
        activation: type[nn.Module] = nn.ReLU,
        layer_norm: bool = False,
        output_scale: float = 1.0,
    ) -> None:
        sizes = [input_size, *hidden_sizes]
        hidden: list[nn.Module] = []
        for before, after in pairwise(sizes):
            hidden += [nn.Linear(before, after), *[nn.LayerNorm(after)] * layer_norm, activation()]
        output = nn.Linear(sizes[-1], output_size)
        with torch.no_grad():
            output.weight.mul_(output_scale)
            output.bias.mul_(output_scale)
        super().__init__(*hidden, output)

    def forward(self, input: Tensor) -> Tensor:
        return _with_exact_output(self, input)


def normalized_mlp(
    input_size: int, hidden_sizes: Sequence[int], output_size: int, *, output_scale: float = 1.0
) -> MLP:
    """An MLP of Dreamer's layers: linear, normalised, SiLU."""
    return MLP(
        input_size, hidden_sizes, output_size, activation=nn.SiLU, layer_norm=True, output_scale=output_scale
    )


def orthogonal(network: nn.Sequential, *, output_gain: float) -> nn.Sequential:
    """Give ``network`` orthogonal weights and zero biases."""
    layers = [layer for layer in network if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, output_gain if layer is layers[-1] else 2**0.5)
        assert layer.bias is not None
        nn.init.zeros_(layer.bias)
    return network


class StackedLinear(nn.Module):
    """Linear layers as one batched product: ``[members, rows, in]`` to ``[members, rows, out]``."""

    def __init__(self, members: int, input_size: int, output_size: int) -> None:
        super().__init__()
        bound = input_size**-0.5
        self.weight = nn.Parameter(torch.empty(members, input_size, output_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, output_size).uniform_(-bound, bound))

    def forward(self, rows: Tensor) -> Tensor:
        if self.weight.shape[-1] == 1:
            # Matrix kernels are several times slower than this for a single column.
            return (rows * self.weight.mT).sum(-1, keepdim=True) + self.bias
        return torch.baddbmm(self.bias, rows, self.weight)


class StackedMLP(nn.Module):
    """Independent MLPs on one input: ``[..., input_size]`` to ``[members, ..., output_size]`` in float32."""

    def __init__(
        self,
        members: int,
        input_size: int,
        hidden_sizes: Sequence[int],
        output_size: int,
        *,
        layer_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.members = members
        sizes = [input_size, *hidden_sizes]
        layers: list[nn.Module] = []
        for before, after in pairwise(sizes):
            layers.append(StackedLinear(members, before, after))
            if dropout:
                layers.append(nn.Dropout(dropout))
            if layer_norm:
                # A learned gain would be shared between members, and the next layer can stand in for it.
                layers.append(nn.LayerNorm(after, elementwise_affine=False))
            layers.append(nn.ReLU(inplace=True))
        self.layers = nn.Sequential(*layers, StackedLinear(members, sizes[-1], output_size))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(1, -1, inputs.shape[-1]).expand(self.members, -1, -1)
        return _with_exact_output(self.layers, rows).view(self.members, *inputs.shape[:-1], -1)

    def each(self, inputs: Tensor) -> Tensor:
        """The same, for ``inputs [members, ..., input_size]`` that differ between the members."""
        return _with_exact_output(self.layers, inputs.flatten(1, -2)).view(*inputs.shape[:-1], -1)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Inside, gradients pass through ``module`` to its inputs but do not reach its weights."""
    # Detached stand-ins, because torch.compile cannot follow a change of requires_grad.
    tables = [(table, dict(table)) for layer in module.modules() if (table := internals.weight_table(layer))]
    for table, weights in tables:
        for name, weight in weights.items():
            table[name] = None if weight is None else weight.detach()
    try:
        yield
    finally:
        for table, weights in tables:
            table.update(weights)


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, rate: float) -> None:
    """Move every weight of ``target`` the fraction ``rate`` of the way to ``source``."""
    internals.lerp_each(list(target.parameters()), list(source.parameters()), rate)
