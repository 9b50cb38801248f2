"""The part of every method that goes into a checkpoint and comes out of one."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol, Self, runtime_checkable

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn

import lightmeta
from lightmeta.checkpoint import (
    FORMAT_VERSION,
    KEY,
    check_format,
    read_checkpoint,
    rebuilding,
    require_intact,
)
from lightmeta.errors import CheckpointError
from lightmeta.recipe import Rebuildable, Recipe, import_class, rebuild
from lightmeta.spec import Spec
from lightmeta.training.capture import prevent_capture
from lightmeta.training.internals import attached_trainer
from lightmeta.training.randomness import draw_seed, get_streams, seed_streams, set_streams
from lightmeta.training.ranks import Ranks
from lightmeta.training.stopwatch import Stopwatch
from lightmeta.trust import signature


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


@dataclass
class Progress:
    """Counters that are the same on every rank."""

    env_steps: int = 0
    updates: int = 0
    # The updates that are due before the next collection: a method's name, and how many calls.
    backlog: dict[str, int] = field(default_factory=dict)


class ResumableModule(Rebuildable, LightningModule):
    """Saves all that the next update depends on, so that a resumed run equals an undisturbed one.

    Lightning covers weights, buffers and optimizers. This adds the counters and, for each rank, its random
    streams and every other attribute with a ``state_dict``, such as replay.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self._progress = Progress()
        self._loaded_steps = 0
        self._ranks = Ranks()
        self._restored: list[dict[str, Any]] | None = None
        self._stopwatch = Stopwatch()

    @property
    def env_steps(self) -> int:
        """The environment steps taken for training, summed over the devices."""
        prevent_capture("it reads env_steps")
        return self._progress.env_steps

    @property
    def updates(self) -> int:
        """The updates made so far. The Trainer's ``global_step`` equals it."""
        prevent_capture("it reads updates")
        return self._progress.updates

    @property
    def seconds(self) -> float:
        """The wall-clock time of training so far, summed over resumes."""
        return sum(self.seconds_by_phase.values())

    @property
    def seconds_by_phase(self) -> dict[str, float]:
        """``seconds``, split into collecting, updating, evaluating, saving and other."""
        return self._stopwatch.read()

    def recipe(self) -> Recipe:
        recipe = super().recipe()
        recipe["omitted"] = [name for name in recipe["omitted"] if name != "spec"]
        return recipe

    def _stores(self) -> dict[str, Stateful]:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {name: value for name, value in public.items() if isinstance(value, Stateful)}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A subclass's save_hyperparameters() would put the spec there, as a pickled object.
        checkpoint.pop(self.CHECKPOINT_HYPER_PARAMS_KEY, None)
        data = getattr(self.trainer, "datamodule", None)
        checkpoint[KEY] = entry = {
            "format": FORMAT_VERSION,
            "version": lightmeta.__version__,
            "spec": self.spec.to_dict(),
            "model": self.recipe(),
            "data": data.recipe() if isinstance(data, Rebuildable) else None,
            "progress": asdict(self._progress),
            "seconds": self.seconds_by_phase,
        }
        entry["signature"] = signature(entry)
        if checkpoint.get("optimizer_states"):
            stores = {name: store.state_dict() for name, store in self._stores().items()}
            mine = {"streams": get_streams(self.device), "stores": stores}
            # Until training starts again, the loaded state is still the latest.
            entry["ranks"] = self._restored or self._ranks.gather(mine)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if attached_trainer(self) and self.trainer.ckpt_path:
            require_intact(self.trainer.ckpt_path)
        check_format(checkpoint, "The checkpoint")
        self._loaded_steps = checkpoint[KEY]["progress"]["env_steps"]
        if attached_trainer(self) is None or self.trainer.state.fn != TrainerFn.FITTING:
            return
        entry = checkpoint[KEY]
        if "ranks" not in entry:
            raise CheckpointError("This checkpoint holds only the agent. Resume from last.ckpt instead.")
        if len(entry["ranks"]) != self.trainer.world_size:
            raise CheckpointError(
                f"The checkpoint was trained on {len(entry['ranks'])} device(s), each with its own replay, "
                f"and cannot resume on {self.trainer.world_size}. Use the same number."
            )
        self._read_as(Spec.from_dict(entry["spec"]))
        self._progress, self._restored = Progress(**entry["progress"]), entry["ranks"]
        self._stopwatch = Stopwatch(entry["seconds"])

    def _read_as(self, stored: Spec) -> None:
        """Build the networks again if those of the checkpoint read the same env in another way."""
        masks = self.spec.has_action_mask and stored.has_action_mask
        if (spec := replace(self.spec.read_as(stored), has_action_mask=masks)) != self.spec:
            trainer, self._arguments["spec"] = self.trainer, spec
            type(self).__init__(self, **self._arguments)
            self.trainer = trainer
            self.setup("fit")

    def _start_or_resume(self) -> None:
        if self._restored is None:
            # Seeding gives every rank the same stream, and they would collect the same trials.
            seed_streams(draw_seed() + self._ranks.index, self.device)
        else:
            mine, self._restored = self._restored[self._ranks.index], None
            for name, store in self._stores().items():
                store.load_state_dict(mine["stores"][name])
            set_streams(mine["streams"], self.device)
        self._stopwatch.start()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device | None = None,
        *,
        strict: bool = True,
        weights_only: Literal[True] = True,
        trust: Sequence[str] = (),
        **overrides: Any,
    ) -> Self:
        """Rebuild the saved method with its weights, unpickling no code.

        Called on a base class, it builds the class that was saved. Fitting the result starts a new run
        from these weights; ``Trainer.fit(ckpt_path=...)`` continues the old one.

        Args:
            checkpoint_path: The file.
            map_location: The device to put it on; the CPU by default.
            strict: Whether the saved weights must be exactly those of the class.
            weights_only: Lightning's argument. Reading is always that safe.
            trust: The modules that a checkpoint from someone else may import.
            **overrides: Constructor arguments that replace the saved ones.
        """
        checkpoint = read_checkpoint(checkpoint_path)
        recipe = checkpoint[KEY]["model"]
        overrides.setdefault("spec", Spec.from_dict(checkpoint[KEY]["spec"]))
        try:
            # Constructing draws initial weights, which should not move the caller's random stream. Weights
            # made in inference mode could never pass a planner's gradients.
            with (
                rebuilding(checkpoint[KEY], trust),
                torch.random.fork_rng(devices=[]),
                torch.inference_mode(False),
            ):
                module = rebuild(cls._class_to_build(recipe["class_path"]), recipe, **overrides)
            # A part that was swapped for a simpler one, such as a planner, leaves its weights behind.
            wanted = module.state_dict()
            weights = checkpoint["state_dict"].items()
            untrained = {name.split(".")[0] for name in wanted.keys() - checkpoint["state_dict"].keys()}
            if strict and (swapped := untrained & overrides.keys()):
                raise CheckpointError(
                    f"The new {min(swapped)} has weights of its own, and so needs training."
                )
            module.load_state_dict(
                {
                    name: each
                    for name, each in weights
                    if name in wanted or name.split(".")[0] not in overrides
                },
                strict=strict,
            )
        except (CheckpointError, RuntimeError) as error:
            raise CheckpointError(f"Cannot load {checkpoint_path}. {error}") from None
        except TypeError as error:
            held = recipe["class_path"].rpartition(".")[2]
            raise CheckpointError(f"Cannot load {checkpoint_path}, which holds a {held}: {error}") from error
        module.on_load_checkpoint(checkpoint)
        return module.to(map_location or "cpu")

    @classmethod
    def _class_to_build(cls, saved_path: str) -> type[Self]:
        # The same name is enough: the class may have been saved from a script's __main__.
        if saved_path.rpartition(".")[2] == cls.__name__ and not cls.__module__.startswith("lightmeta."):
            return cls
        saved = import_class(saved_path, ResumableModule)
        return saved if issubclass(saved, cls) else cls
