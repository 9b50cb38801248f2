"""From a checkpoint to the module that it holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule

from lightmeta.errors import CheckpointError
from lightmeta.spec import Spec
from lightmeta.storage.checkpoint import KEY, read_checkpoint, rebuilding
from lightmeta.storage.migrations import migrate_recipe
from lightmeta.storage.recipe import import_class, rebuild

Module = TypeVar("Module", bound=LightningModule)


def load_module(
    cls: type[Module], base: type, path: str | Path, strict: bool, trust: Sequence[str], **overrides: Any
) -> Module:
    """The saved subclass of ``base`` or, if that is no ``cls``, a ``cls`` with its settings and weights."""
    checkpoint = read_checkpoint(path)
    entry, recipe, weights = checkpoint[KEY], checkpoint[KEY]["model"], checkpoint["state_dict"]
    held = recipe["class_path"].rpartition(".")[2]
    overrides.setdefault("spec", Spec.from_dict(entry["spec"]))
    try:
        # Constructing draws initial weights, which should not move the caller's random stream. Weights
        # made in inference mode could never pass a planner's gradients.
        with rebuilding(entry, trust), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            # The same name is enough: the class may have been saved from a script's __main__.
            if held != cls.__name__ or cls.__module__.startswith("lightmeta."):
                saved: Any = import_class(recipe["class_path"], base)
                cls = saved if issubclass(saved, cls) else cls
            module = rebuild(cls, migrate_recipe(checkpoint, entry, cls), **overrides)
        module.on_load_checkpoint(checkpoint)
        wanted = module.state_dict().keys()
        swapped = {name.split(".")[0] for name in wanted - weights.keys()} & overrides.keys()
        if strict and swapped:
            raise CheckpointError(f"The new {min(swapped)} has weights of its own, and so needs training.")
        # A part that was swapped for a simpler one, such as a planner, leaves its weights behind.
        kept = [name for name in weights if name in wanted or name.split(".")[0] not in overrides]
        module.load_state_dict({name: weights[name] for name in kept}, strict=strict)
    except (CheckpointError, RuntimeError) as error:
        raise CheckpointError(f"Cannot load {path}. {error}") from None
    except TypeError as error:
        raise CheckpointError(f"Cannot load {path}, which holds a {held}: {error}") from error
    return module
