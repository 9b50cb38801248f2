"""A memory is trained on whole sequences, but acts step by step. The two must give the same."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightmeta.errors import ConfigError

CHECKED_STEPS = 6


@torch.no_grad()
def require_agreement(memory: nn.Module, both_ways: Callable[[], tuple[Tensor, Tensor]]) -> None:
    """Refuse ``memory`` unless ``both_ways`` gives one result by ``forward`` and by steps."""
    training, weights = memory.training, [weight.clone() for weight in memory.parameters()]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # A layer that starts at zero would hide all that comes before it.
        for weight in memory.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
        memory.eval()
        whole, stepped = both_ways()
    memory.train(training)
    for weight, value in zip(memory.parameters(), weights, strict=True):
        weight.copy_(value)
    if whole.shape != stepped.shape or not torch.allclose(whole, stepped, atol=1e-3, rtol=1e-2):
        how = f"shape {tuple(stepped.shape)} for {tuple(whole.shape)}"
        how = how if whole.shape != stepped.shape else f"a gap of {(whole - stepped).abs().max():.2g}"
        raise ConfigError(
            f"encoder is a {type(memory).__name__}, whose remember disagrees with its forward on the same "
            f"steps ({how}). The agent would act on another memory than the one that is trained."
        )
