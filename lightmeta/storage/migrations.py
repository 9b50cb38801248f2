"""All that knows of an earlier release's formats: its checkpoints, its configs and its run folders.

Reports read through it, so it imports torch only where there are weights.
"""

import inspect
import math
import pkgutil
import re
import sys
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightmeta.settings.comparing import Settings, flatten, is_resolved
from lightmeta.storage import earlier_default
from lightmeta.storage.files import RECORD

Checkpoint = dict[str, Any]

# Checkpoints of format 1.


def _from_format_1(checkpoint: Checkpoint, entry: dict[str, Any]) -> None:
    """Its fields already say how its agent reads each array, as a MultiDiscrete's numbers or as pixels."""
    spec, weights = entry["spec"], checkpoint["state_dict"]
    images = [field for field in spec["observation_fields"] if field["kind"] == "image"]
    pixels = sum(math.prod(field["shape"]) for field in images)
    spec["flat_pixels"] = bool(pixels) and not any("perception.encoders." in name for name in weights)
    _add_statistics(weights, pixels)
    _add_widths(entry)
    for group in (group for each in checkpoint.get("optimizer_states", []) for group in each["param_groups"]):
        if "peak_lr" in group:
            group["lr"] = float(group["lr"])
    # A run keeps the tasks that it had, without the later rules for choosing them.
    entry["task_rules"] = {"covers_ranges": False}


def _add_statistics(weights: dict[str, Any], pixels: int) -> None:
    """Those under which it rescales no frame and takes nothing off a reward, now or later."""
    import torch

    if pixels:
        weights["normalizer.brightest"] = torch.full((pixels,), 255.0)
    if (like := weights.get("vae.log_variance")) is not None:
        weights["vae.centre"], weights["vae.unit"] = torch.zeros_like(like), torch.ones_like(like)
        weights["vae.calibrated"] = torch.tensor(True)
    counts = [name for name in weights if name.endswith("normalizer.returns.count")]
    for prefix in (name.removesuffix("count") for name in counts):
        weights[f"{prefix}offset"] = torch.zeros(())
        for part, count in {"rewards": 0.0, "lengths": 1.0}.items():
            blank = {"count": count, "mean": [0.0], "variance": [1.0], "shift": [0.0], "scale": [1.0]}
            for name, value in blank.items():
                dtype = torch.float32 if name in ("shift", "scale") else torch.float64
                weights[f"{prefix}{part}.{name}"] = torch.tensor(value, dtype=dtype)


def _add_widths(entry: dict[str, Any]) -> None:
    """Its stores were as wide as the time limit."""
    episode_steps = entry["spec"]["episode_steps"]
    trial_steps = episode_steps * entry["spec"]["episodes_per_trial"]
    for stores in (rank["stores"] for rank in entry.get("ranks", [])):
        for store in stores.values():
            if {"rows", "pixels", "trials"} <= store.keys():
                store["widths"] = (trial_steps, episode_steps)
        if "rollout" in stores:
            batch_size = entry["model"]["init_args"].get("batch_size", 1024)
            stores["trials_per_batch"] = {"count": math.ceil(batch_size / trial_steps)}


def _rename_weights(weights: dict[str, Any], wanted: Container[str]) -> None:
    """Only the built model's names tell our weights from a user's."""
    for name in [name for name in weights if name not in wanted]:
        renamed = name.replace(".gru.", ".memory.gru.").replace(".attention.", ".memory.")
        if renamed in wanted:
            weights[renamed] = weights.pop(name)
        # DQN had a temperature that it never read, and a second learner had a copy of the normaliser.
        elif re.match(r"log_temperature$|.+\.normalizer\.", name):
            del weights[name]


# Checkpoints and configs of format 2.


def _from_format_2(checkpoint: Checkpoint, entry: dict[str, Any]) -> None:
    """Its settings wait for ``migrate_recipe``: they are signed as they are, and depend on their class."""
    entry["has_flat_settings"] = True
    stored = checkpoint.get(entry["data"]["class_path"].rpartition(".")[2], {}) if entry["data"] else {}
    # A run of format 1 that it continued has that rule in its DataModule's state.
    first = entry.get("task_rules") or {"covers_ranges": stored.get("covers_ranges", True)}
    entry["task_rules"] = first | {"holds_out": False}


def migrate_recipe(checkpoint: Checkpoint, entry: dict[str, Any], cls: type) -> Settings:
    """The recipe of the checkpoint's model, which is to be a ``cls``, in today's settings."""
    recipe = entry["model"]
    if not entry.get("has_flat_settings"):
        return recipe
    ours = {base.__name__ for base in cls.__mro__ if base.__module__.startswith("lightmeta.")}
    own = _own_arguments(cls)
    given = {name: value for name, value in recipe["init_args"].items() if name not in own}
    inherited = {name: value for base in ours for name, value in FORMAT_2_DEFAULTS.get(base, {}).items()}
    if "PredictiveSAC" in ours:
        inherited |= earlier_default.resolved_settings(entry["spec"], checkpoint["state_dict"], given)
        # Its own encoder may now stand inside a relay.
        gone = {*earlier_default.REMOVED, *["encoder"] * ("encoder" not in recipe["omitted"])} - own
        recipe = recipe | {
            "init_args": {name: each for name, each in recipe["init_args"].items() if name not in gone}
        }
        given = {"stray_chance": 0.05, "recency": 2.0, "luck_weight": 1.0} | given
        given["gap_weight"] = inherited.pop("gap_weight")
    elif given.get("discount") == "auto":
        inherited["discount"] = _quarter_of_an_episode(entry["spec"])
    if given.get("redraw_steps") == "auto":
        inherited["redraw_steps"] = 1 if entry["spec"]["episodes_per_trial"] == 1 else None
    if not ours & {"ActorCriticMethod", "DQN"}:
        return recipe | {"inherited": inherited}
    inherited |= _parts(given, omitted=[])
    kept = {name: value for name, value in recipe["init_args"].items() if name in own or name not in MOVED}
    return recipe | {"init_args": kept, "inherited": inherited}


# Those that have changed since.
_UNSCALED = {"normalize_observations": False, "normalize_returns": False, "max_grad_norm": None}
FORMAT_2_DEFAULTS: dict[str, Settings] = {
    "PredictiveSAC": {"learning_rate": 1e-3, "hidden_sizes": (64, 64), "target_rate": 0.005, **_UNSCALED}
    | {"temperature": 1.0, "tune_temperature": True, "warmup_stickiness": 0.0}
    | {"batch_size": 2048, "learned_steps": 384},
    "OffPolicyVariBAD": {"updates_per_step": 1.0, "normalize_observations": False},
    "RL2": {"gae_lambda": 0.95},
}
# The settings that parts have gained, as they then were.
ADDED: dict[str, Settings] = {
    "lightmeta.nn.QCritic": {"pessimism": 1.0},
    "lightmeta.nn.TanhGaussianPolicy": {"layer_norm": False},
}
# The flat settings, and where each lies now.
MOVED = {
    "stray_chance": "exploration.epsilon",
    "stray_stickiness": "exploration.stickiness",
    "recency": "sampling.recency",
    "luck_weight": "sampling.luck_weight",
    "gap_weight": "critic_penalty.weight",
    "cql_weight": "critic_penalty.weight",
    "cql_samples": "critic_penalty.samples",
}


def _own_arguments(cls: Any) -> set[str]:
    """Those that a user's class declares, which may have the name of one that moved."""
    theirs = [base for base in getattr(cls, "__mro__", ()) if not base.__module__.startswith("lightmeta.")]
    constructors = filter(inspect.isfunction, (vars(base).get("__init__") for base in theirs))
    return {name for each in constructors for name in inspect.signature(each).parameters}


def _parts(flat: Settings, **more: Any) -> Settings:
    """``exploration``, ``sampling`` and ``critic_penalty``, for the ``flat`` settings that they replace."""

    def part(path: str, is_on: Any, **arguments: Any) -> Settings | None:
        return {"class_path": f"lightmeta.{path}", "init_args": arguments, **more} if is_on else None

    epsilon, stickiness = flat.get("stray_chance"), flat.get("stray_stickiness", 0.85)
    priorities = {name: flat.get(name, 0.0) for name in ("recency", "luck_weight")}
    steps = flat.get("entropy_decay_steps", 1_000_000) if priorities["luck_weight"] else 1_000_000
    gap, cql = flat.get("gap_weight"), flat.get("cql_weight")
    gaps = "auto" if gap == "auto" else part("nn.AdvantageLearning", gap, weight=gap)
    conservative = part("nn.CQL", cql, weight=cql, samples=flat.get("cql_samples", 10))
    return {
        "exploration": part("agents.EpsilonZGreedy", epsilon, epsilon=epsilon, stickiness=stickiness),
        "sampling": part(
            "replay.PrioritizedSampling", any(priorities.values()), **priorities, luck_decay_steps=steps
        ),
        "critic_penalty": [gaps, conservative] if gaps and conservative else gaps or conservative,
    }


def _quarter_of_an_episode(spec: Settings) -> float:
    return min(max(1 - 4 / spec["episode_steps"], 0.5), 0.99)


def fit_weights(checkpoint: Checkpoint, entry: dict[str, Any], model: Any) -> None:
    """The rest of a checkpoint's migration, which needs the built ``model``."""
    weights, wanted = checkpoint["state_dict"], model.state_dict().keys()
    _rename_weights(weights, wanted)
    if (
        entry.get("has_flat_settings")
        and "longest_episode" in weights
        and "clock_gain" in wanted - weights.keys()
    ):
        earlier_default.fit_weights(checkpoint, entry, model)


def migrate_config(config: Settings, *, imports: bool = False) -> Settings:
    """A run's ``config.yaml``, or a search's record, in today's settings. Any other config stays as it is.

    Args:
        imports: Whether a user's method may be imported, to see which settings are its own.
    """
    model = config.get("model")
    flat = model.get("init_args") if isinstance(model, dict) else None
    # Such a file has every setting, and only DQN and the SAC family had this one.
    if not (is_resolved(config) and isinstance(flat, dict) and "cql_samples" in flat):
        return config
    path, own = str(config["model"].get("class_path")), set()
    if not path.startswith("lightmeta.") and (imports or path.rpartition(".")[0] in sys.modules):
        # The parser names what cannot be imported.
        with suppress(Exception):
            own = _own_arguments(pkgutil.resolve_name(path))
    moved = {*(MOVED if "stray_stickiness" in flat else ("cql_weight", "cql_samples"))} - own
    if "space" in config:
        names = {f"model.{old}": f"model.{MOVED[old]}" for old in moved}
        config = config | {"space": {names.get(key, key): each for key, each in config["space"].items()}}
    parts = _parts({name: flat[name] for name in (*moved, "entropy_decay_steps") if name in flat})
    gone = moved | ({*earlier_default.REMOVED} - own if "informed_critic" in flat else set())
    kept = {name: value for name, value in flat.items() if name not in gone}
    for name, part in kept.items():
        if isinstance(part, dict) and (added := ADDED.get(part.get("class_path", ""))):
            kept[name] = part | {"init_args": added | part.get("init_args", {})}
    return config | {"model": config["model"] | {"init_args": parts | kept}}


def meant_alike(stored: Settings, wanted: Settings) -> tuple[str, ...]:
    """The keys in which an earlier run's ``stored`` settings and the ``wanted`` ones only seem to differ."""
    there, here = (flatten(each, without=()) for each in (stored, wanted))
    is_varied = any(key.startswith("data.vary.") for key in there) or isinstance(
        there.get("data.train_tasks"), list
    )
    lengths = there.get("data.episodes_per_trial"), here.get("data.episodes_per_trial")
    alike = {
        # A varied env had two episodes, even if it declared one.
        "data.episodes_per_trial": is_varied and lengths == (None, 2),
        "model.sampling.luck_decay_steps": not there.get("model.sampling.luck_weight"),
    }
    return tuple(filter(alike.get, alike))


MIGRATIONS: dict[int, Callable[[Checkpoint, dict[str, Any]], None]] = {1: _from_format_1, 2: _from_format_2}


def migrate(checkpoint: Checkpoint, entry: dict[str, Any]) -> None:
    """Bring a checkpoint, whose own ``entry`` this is, to today's format in place."""
    while entry["format"] in MIGRATIONS:
        MIGRATIONS[entry["format"]](checkpoint, entry)
        entry["format"] += 1


# Run folders and reports of format 1.


def unrecorded_outputs(folder: Path) -> list[Path]:
    """What a run wrote before folders kept a record of their outputs."""
    outputs = [folder / "result.json", folder / "tasks.csv", *folder.glob("pictures/*.png")]
    return [] if (folder / RECORD).exists() else [*filter(Path.is_file, outputs)]


def is_unrecorded_report(page: Path, beside: Path) -> bool:
    """Whether the file ``beside`` a ``page`` was written with it, before that record."""
    mark = {".pdf": b"/Creator (Matplotlib", ".csv": b"name,problem,runs,finished,"}.get(beside.suffix)
    return bool(mark and b"Written by lightmeta 0.1.0" in page.read_bytes() and mark in beside.read_bytes())


def correct_budget(settings: Settings, logged_steps: Sequence[int]) -> None:
    """A smaller budget could relabel a run. Only its last row can be at its real budget, or past it."""
    budget = settings.get("total_steps")
    if isinstance(budget, int) and sum(steps >= budget for steps in logged_steps) > 1:
        settings["total_steps"] = max(logged_steps)


def tested_settings(result: Settings, folder: Path) -> Settings:
    """A test did not say what it had tested, so such a folder is pooled with no other."""
    return result.get("settings", {"folder": str(folder)})
