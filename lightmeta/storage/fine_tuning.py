"""A checkpoint's weights, as the start of another run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from lightmeta.errors import ConfigError
from lightmeta.storage.checkpoint import KEY
from lightmeta.storage.migrations import fit_weights

SHOWN = 3


def take_weights(
    module: nn.Module, checkpoint: dict[str, Any], path: str | Path, fresh: Sequence[str]
) -> None:
    """Give ``module`` the state of ``checkpoint``, but for ``fresh``, or name the misfits."""
    fit_weights(checkpoint, checkpoint[KEY], module)
    ours, theirs = module.state_dict(), dict(checkpoint["state_dict"])
    for name in [name for name in ours.keys() & theirs.keys() if name.endswith(".filters")]:
        # A filter is no longer than a training trial. It starts blind to the lags that it has never met.
        theirs[name] = nn.functional.pad(theirs[name], (0, ours[name].shape[-1] - theirs[name].shape[-1]))
    prefixes = tuple(f"{each}." for each in fresh)
    theirs = {name: each for name, each in theirs.items() if not name.startswith(prefixes)}
    theirs |= {name: each for name, each in ours.items() if name.startswith(prefixes)}

    def shape(weights: dict[str, Any], name: str) -> str:
        return f"has shape {tuple(weights[name].shape)}" if name in weights else "is missing"

    pairs = {name: (shape(theirs, name), shape(ours, name)) for name in ours | theirs}
    if faults := [
        f"{name} {there} there and {here} here" for name, (there, here) in pairs.items() if there != here
    ]:
        held = checkpoint[KEY]["model"]["class_path"].rpartition(".")[2]
        more = f"; and {len(faults) - SHOWN} more" * (len(faults) > SHOWN)
        raise ConfigError(
            f"init_from {path} holds a {held} that does not fit this {type(module).__name__}: "
            f"{'; '.join(faults[:SHOWN])}{more}. Use that run's model settings."
        )
    module.load_state_dict(theirs)
