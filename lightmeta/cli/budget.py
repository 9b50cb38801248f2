"""Fitting the shipped configs to a budget. What the user wrote comes later, and wins."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from lightmeta.catalog import shipped_configs
from lightmeta.cli.config_files import find_config, read_config
from lightmeta.cli.layers import File, Flag, Layer, value_of
from lightmeta.settings.comparing import Settings, flatten

# Up to its own total_steps, this config stands in for default.yaml.
FEW_STEPS = "predictive-sac.yaml"
SCHEDULES = ("learning_rate_decay_steps", "entropy_decay_steps", "epsilon_decay_steps", "vae_steps")
# A shortened run makes at most so many times the updates for each step, in at least so many batches.
MOST_REUSE, LEAST_BATCHES = 6, 10
# Beyond this, steps are cheap, and fewer envs would only be slower.
MANY_STEPS = 1_000_000
SHOWN = (
    *(f"model.{key}" for key in (*SCHEDULES, "warmup_steps", "updates_per_step")),
    *(f"data.{key}" for key in ("num_envs", "steps_per_batch", "batches_per_epoch")),
)


def asked_budget(layers: Sequence[Layer]) -> int | None:
    """``planned_steps``, or else ``total_steps``. What is no count is left for the parser to name."""
    budget = value_of("planned_steps", layers) or value_of("total_steps", layers)
    return budget if type(budget) is int and 0 < budget < 2**63 else None


def planned(layers: Sequence[Layer], budget: int | None, *, few_steps: bool | None) -> list[Layer]:
    """A copy of ``layers``, whose shipped configs suit ``budget``. ``None`` leaves them as they are.

    Args:
        few_steps: Whether default.yaml takes its learner for few steps. ``None`` leaves that to the budget.
    """
    layers = copy.deepcopy(list(layers))
    given = [layer for layer in layers if not (isinstance(layer, File) and layer.is_shipped)]
    for file in (layer for layer in layers if isinstance(layer, File) and layer.is_shipped):
        path, total = find_config(file.name), file.content.get("total_steps")
        wanted: Any = budget or total
        if path == shipped_configs()["default.yaml"] and not any(map(_names_method, given)):
            few = read_config(shipped_configs()[FEW_STEPS])
            file.content = (
                few if (wanted <= few["total_steps"] if few_steps is None else few_steps) else file.content
            )
        if total is None or total == wanted == file.content["total_steps"]:
            continue
        _scale(file, wanted, faithful=path.parent.name == "paper")
        if any(map(_decides_batches, given)):
            file.data.pop("steps_per_batch", None)
        file.content |= {"total_steps": total, "planned_steps": wanted}
    return layers


def _scale(file: File, budget: int, *, faithful: bool) -> None:
    """Schedules stretch and shrink. All else only shrinks, and a paper's ratio and batches stay."""
    share, model, data = budget / file.content["total_steps"], file.content["model"]["init_args"], file.data

    def scale(block: dict[str, Any], factor: float, *keys: str, least: int = 1) -> None:
        block.update(
            {key: max(min(least, block[key]), round(factor * block[key])) for key in keys if block.get(key)}
        )

    scale(model, share, *SCHEDULES)
    if share >= 1:
        return
    scale(model, share, "warmup_steps", least=0)
    # A quarter of the steps get half of the updates, in half of the batches, with as many validations.
    reuse = 1 if faithful else min(share**-0.5, MOST_REUSE)
    scale(data, share * reuse, "batches_per_epoch", least=8)
    if faithful:
        return
    if ratio := model.get("updates_per_step"):
        model["updates_per_step"] = float(f"{max(ratio, min(reuse * ratio, 1)):.3g}")
    if budget <= MANY_STEPS:
        # Evaluation needs its copies too. Where trials are long, steps_per_batch uses fewer.
        scale(data, math.sqrt(share), "num_envs", least=32)
    scale(data, share, "steps_per_batch")
    if "class_path" not in file.content["data"]:
        data.setdefault("steps_per_batch", math.ceil(budget / LEAST_BATCHES))


def _names_method(layer: Layer) -> bool:
    if isinstance(layer, Flag):
        return layer.key in ("--model", "--model.class_path")
    model = layer.content.get("model")
    return isinstance(model, str) or (isinstance(model, dict) and "class_path" in model)


def _decides_batches(layer: Layer) -> bool:
    """Whether it sets ``num_envs``, or another DataModule."""
    block = layer.content.get("data") if isinstance(layer, File) else layer.key == "--data" and layer.value
    named = block.get("class_path") if isinstance(block, dict) else block
    other = bool(named) and not str(named).endswith(("lightmeta.TaskDataModule", "data.TaskDataModule"))
    return other or bool(layer.data.keys() & {"num_envs", "path", "class_path"})


def summary(settings: Settings) -> str:
    """What follows from the budget, in two sentences at most."""
    flat, plan, total = flatten(settings, without=()), settings["planned_steps"], settings["total_steps"]
    chosen = ", ".join(f"{key}={flat[key]}" for key in SHOWN if flat.get(key) is not None)
    earlier = f" To plan for {total:,}, start another run folder." if total and total > plan else ""
    return f"Planned for {plan:,} env steps: {chosen}.{earlier}"
