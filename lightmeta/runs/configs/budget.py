"""Fitting configs to a budget. What the user wrote comes later, and wins."""

import copy
import math
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from lightmeta.errors import ConfigError
from lightmeta.methods.controllers import is_controller
from lightmeta.runs.configs.files import find_config, read_value
from lightmeta.runs.configs.layers import File, Flag, Layer, value_of
from lightmeta.settings.budget import Rule, reuse, root_ratio, rules_of, update_ratio
from lightmeta.settings.comparing import Settings, flatten

# A shortened run has at least so many batches.
LEAST_BATCHES = 10
# Beyond this, steps are cheap, and fewer envs would only be slower.
MANY_STEPS = 1_000_000
BATCH_KEYS = ("num_envs", "steps_per_batch", "batches_per_epoch")
# Where a class is that a config names without its module.
PACKAGES = ("lightmeta", "lightmeta.nn", "lightmeta.agents", "lightmeta.replay")


def asked_budget(layers: Sequence[Layer]) -> int | None:
    """``planned_steps``, or else ``total_steps``. What is no count is left for the parser to name."""
    budget = value_of("planned_steps", layers) or value_of("total_steps", layers)
    if isinstance(budget, str):
        # The parser takes a number in quotes.
        budget = read_value(budget, "total_steps")
    return budget if type(budget) is int and 0 < budget < 2**63 else None


def planned(layers: Sequence[Layer], budget: int | None) -> list[Layer]:
    """A copy of ``layers``, in which those that follow a budget suit ``budget``, unless that is ``None``."""
    layers = copy.deepcopy(list(layers))
    given = [layer for layer in layers if not (isinstance(layer, File) and layer.follows_budget)]
    for file in (layer for layer in layers if isinstance(layer, File) and layer.follows_budget):
        path, total = file.is_shipped and find_config(file.name), asked_budget([file])
        if not (file.is_shipped or (total and names_method(file))):
            raise ConfigError(
                f"{file.name}: follows_budget needs total_steps and model.class_path beside it."
            )
        wanted: Any = budget or total
        if (start := value_of("init_from", layers)) and not is_controller(start):
            _leave_form_open(file)
        if total is None:
            continue
        if is_scaled := not total == wanted == asked_budget([file]):
            _fit(file, wanted, faithful=bool(path and path.parent.name == "paper"))
            file.content |= {"total_steps": total, "planned_steps": wanted}
        has_own_batches = any("num_envs" in layer.data or _names_other_data(layer) for layer in given)
        if has_own_batches and (is_scaled or _suits_any_budget(file)):
            file.data.pop("steps_per_batch", None)
        if _suits_any_budget(file) and _turns_to_logs(file, given):
            # Logs are all there from the start, so a batch need only be small beside the schedules.
            file.data["steps_per_batch"] = math.ceil(wanted / LEAST_BATCHES)
    return layers


def _fit(file: File, budget: int, *, faithful: bool) -> None:
    """The model follows its own rules, and batches shrink. A paper's ratio and envs stay."""
    share = budget / (asked_budget([file]) or budget)
    for _, block, name, rule in _following(file.content.get("model"), "model"):
        if block[name] and not (faithful and rule in (update_ratio, root_ratio)):
            block[name] = rule(block[name], share)
    file.content.setdefault("data", {})
    data = file.data
    if share >= 1:
        if not faithful and _suits_any_budget(file):
            _grow(data, share, min(budget, MANY_STEPS) / (budget / share))
        return

    def shrink(key: str, factor: float, least: int) -> None:
        if isinstance(count := data.get(key), int) and count:
            data[key] = max(min(least, count), round(factor * count))

    # Half of the updates come in half of the batches, with as many validations.
    shrink("batches_per_epoch", share * (1 if faithful else reuse(share)), least=8)
    if faithful:
        return
    if budget <= MANY_STEPS:
        # Evaluation needs its copies too. Where trials are long, steps_per_batch uses fewer.
        shrink("num_envs", math.sqrt(share), least=32)
    shrink("steps_per_batch", share, least=1)
    if not _names_other_data(file):
        data.setdefault("steps_per_batch", math.ceil(budget / LEAST_BATCHES))


def _suits_any_budget(file: File) -> bool:
    return rules_of(_method_of(file)).get("updates_per_step") is root_ratio


def _turns_to_logs(file: File, given: Sequence[Layer]) -> bool:
    """Whether the ``file`` sizes a simulator's batches, and the ``given`` layers read logs instead."""
    classes = [name for layer in given if (name := _data_class(layer))]
    is_ours = all(name.rpartition(".")[2] == "OfflineDataModule" for name in classes)
    has_path = any(layer.data.get("path") is not None for layer in given)
    return bool(file.data) and not _names_other_data(file) and is_ours and has_path


def _grow(data: dict[str, Any], share: float, useful: float) -> None:
    """Where updates grow as the root of the budget, batches grow too, by the share that is ``useful``."""
    factors = {"batches_per_epoch": share**0.5, "num_envs": useful**0.5, "steps_per_batch": useful}
    for key, factor in factors.items():
        if isinstance(count := data.get(key), int):
            data[key] = round(max(factor, 1) * count)


def _leave_form_open(file: File) -> None:
    """Weights fit only the sizes that they came with, whatever the new budget is."""
    method = _method_of(file)
    for name in rules_of(method).keys() & set(getattr(method, "form_settings", ())):
        file.content["model"].get("init_args", {}).pop(name, None)


def _method_of(file: File) -> type:
    model = file.content.get("model")
    return _class_named(model.get("class_path")) if isinstance(model, dict) else object


def _following(setting: Any, key: str) -> Iterator[tuple[str, dict[str, Any], str, Rule]]:
    """For each number of a method or of its parts that has a rule: its key, its block and name, the rule."""
    for each in setting if isinstance(setting, list) else [setting]:
        if isinstance(each, dict) and isinstance(block := each.get("init_args"), dict):
            rules = rules_of(_class_named(each.get("class_path")))
            for name, rule in rules.items():
                numbers = value if isinstance(value := block.get(name), list) else [value]
                if all(isinstance(number, int | float) and 0 <= number < math.inf for number in numbers):
                    yield f"{key}.{name}", block, name, rule
            for name, value in block.items():
                yield from _following(value, f"{key}.{name}")


def _class_named(name: Any) -> type:
    """What is no class has no rules, and is left for the parser to name."""
    for path in [name] if "." in str(name) else [f"{package}.{name}" for package in PACKAGES]:
        with suppress(Exception):
            if isinstance(found := pkgutil.resolve_name(path), type):
                return found
    return object


def names_method(layer: Layer) -> bool:
    if isinstance(layer, Flag):
        return layer.key in ("--model", "--model.class_path")
    model = layer.content.get("model")
    return isinstance(model, str) or (isinstance(model, dict) and "class_path" in model)


def _data_class(layer: Layer) -> str:
    """The name of the DataModule that it sets, if any."""
    block = layer.content.get("data") if isinstance(layer, File) else layer.key == "--data" and layer.value
    return str(
        (block.get("class_path") if isinstance(block, dict) else block) or layer.data.get("class_path") or ""
    )


def _names_other_data(layer: Layer) -> bool:
    """Whether it sets a DataModule that is no ``TaskDataModule``."""
    named = _data_class(layer)
    other = bool(named) and not named.endswith(("lightmeta.TaskDataModule", "data.TaskDataModule"))
    return other or bool(layer.data.keys() & {"path", "class_path"})


def summary(settings: Settings) -> str:
    """What follows from the budget, in two sentences at most."""
    flat, plan, total = flatten(settings, without=()), settings["planned_steps"], settings["total_steps"]
    keys = [key for key, *_ in _following(settings["model"], "model")] + [f"data.{key}" for key in BATCH_KEYS]
    chosen = ", ".join(f"{key}={flat[key]}" for key in keys if flat.get(key) is not None)
    earlier = f" To plan for {total:,}, start another run folder." if total and total > plan else ""
    return f"Planned for {plan:,} env steps: {chosen}.{earlier}"
