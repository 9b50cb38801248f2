"""Format 2's PredictiveSAC in the terms of today's. It acts as it did, and learns on by today's algorithm."""

import math
from typing import Any

from lightmeta.settings.comparing import Settings

# Its settings that have no successor.
REMOVED = ("acts_in_windows", "informed_critic", "target_steps", "forecast_weight")
RELAY = "lightmeta.nn.memory.relay.RelayEncoder"
OLD_PREDICTORS, NEW_PREDICTORS = ("motion_predictor", "forecast"), ("state_predictor", "task_predictor")
# Its inputs were linear, as they are below a knee this far out.
NO_KNEE = 1e12


def _part(name: str, **arguments: Any) -> Settings:
    return {
        "class_path": name if "." in name else f"lightmeta.nn.{name}",
        "init_args": arguments,
        "omitted": [],
    }


def has_relay(setting: Any) -> bool:
    return isinstance(setting, dict) and setting.get("class_path") == RELAY


def resolved_settings(stored: Settings, weights: dict[str, Any], given: Settings) -> Settings:
    """What that release's rules made of the settings that were not ``given``, or were auto."""
    from lightmeta.spec import Spec

    spec = Spec.from_dict(stored)
    given = {name: value for name, value in given.items() if value not in ("auto", None)}
    numbers, is_greedy = spec.actions.numbers, "policy.epsilon" in weights
    is_body, combinations = numbers > 2, math.inf if numbers else math.prod(spec.actions.groups)
    discount = min(max(1 - 4 / spec.episode_steps, 0.5), 0.99)
    if longest := int(weights["longest_episode"]):
        discount = min(max(1 - 1 / 2 ** (round(2 * math.log2(longest / 4)) / 2), 0.875), 0.99)
    has_bins = spec.vector_size and any(field.kind == "vector" for field in spec.observation_fields)
    has_bins = has_bins and not spec.has_tasks and combinations <= 16 and given.get("reward_scale", 1) == 1
    has_bins = has_bins and "normalizer.returns.scale" in weights
    critic = {"members": 1, "layer_norm": True, "dueling": True, "combinations": combinations <= 64}
    actor = _part("TanhGaussianPolicy" if numbers else "CategoricalPolicy")

    order = _part("GRUMemory", size=32) if spec.has_tasks else _part("FilterMemory")
    encoder = given.get("encoder", _part("JoinedEncoder", memories=[order, _part("MeanMemory", size=32)]))
    window = given.get("window_steps", 64 if is_body else 512)
    if given.get("acts_in_windows", is_body) and spec.memory_steps > window:
        encoder = _part(RELAY, inner=encoder, relay_steps=max(1, window // 2))
    return {
        "encoder": encoder,
        "critic": _part("CategoricalCritic" if has_bins else "QCritic", **critic),
        "policy": _part("EpsilonGreedyPolicy", final_epsilon=0, decay_steps=1) if is_greedy else actor,
        "discount": discount,
        "window_steps": window,
        "head_steps": 4 * is_body,
        "gap_weight": given.get("gap_weight", 0.6 * (not spec.has_tasks)) * is_greedy,
    }


def fit_weights(checkpoint: dict[str, Any], entry: dict[str, Any], model: Any) -> None:
    """Change the ``checkpoint`` in place, to fit the ``model`` that was built from its migrated settings."""
    import torch

    weights, fresh = checkpoint["state_dict"], model.state_dict()
    for name in list(weights):
        owner, _, rest = name.partition(".")
        if owner == "encoder" and f"encoder.inner.{rest}" in fresh:
            weights[f"encoder.inner.{rest}"] = weights.pop(name)
        elif name not in fresh and (owner in OLD_PREDICTORS or name.startswith("normalizer.returns.")):
            del weights[name]
        elif owner in ("critic", "target_critic") and name in fresh:
            weights[name] = _without_task(weights[name], fresh[name], model)
    for moments in (f"normalizer.{each}" for each in ("observations", "changes", "rewards")):
        if f"{moments}.shift" in weights:
            weights[f"{moments}.centre"], weights[f"{moments}.gain"] = (
                weights[f"{moments}.{each}"] for each in ("shift", "scale")
            )
            weights[f"{moments}.knee"] = torch.tensor(NO_KNEE)
    discount = entry["model"]["init_args"].get("discount", "auto")
    discount = resolved_settings(entry["spec"], weights, {})["discount"] if discount == "auto" else discount
    numbers = {"discount": float(discount), "progress": 0.0, "clock_gain": 1.0}
    numbers["normalizer.steps"] = entry["progress"]["env_steps"]
    weights |= {name: torch.tensor(number) for name, number in numbers.items()}
    weights |= {name: each for name, each in fresh.items() if name.partition(".")[0] in NEW_PREDICTORS}
    for rank in entry.get("ranks", []):
        rank["stores"]["targets"] = {"rows": torch.zeros(0, 0), "written": 0}
    for optimizer in checkpoint.get("optimizer_states", []):
        _fit_optimizer(optimizer, model)


def _without_task(theirs: Any, ours: Any, model: Any) -> Any:
    """A critic's weight, less the inputs of the true task. That is what it gave for the mean task."""
    import torch

    first = model.perception.size + 2 + model.summary_size
    for axis, (there, here) in enumerate(zip(theirs.shape, ours.shape, strict=False)):
        if there > here >= first:
            return torch.cat(
                [theirs.narrow(axis, 0, first), theirs.narrow(axis, there - here + first, here - first)], axis
            )
    return theirs


def _fit_optimizer(optimizer: dict[str, Any], model: Any) -> None:
    """Adam's groups, one for each network, with the new predictors in the place of the old."""
    groups, state = [], optimizer["state"]
    unused = 1 + max(index for group in optimizer["param_groups"] for index in group["params"])
    for group in optimizer["param_groups"]:
        if group.get("name") in OLD_PREDICTORS:
            for index in group["params"]:
                state.pop(index, None)
            continue
        groups.append(group)
        if group.get("name") == "critic":
            trained = (weight for weight in model.critic.parameters() if weight.requires_grad)
            for index, weight in zip(group["params"], trained, strict=False):
                if index in state:
                    state[index] = {
                        name: _without_task(each, weight, model) for name, each in state[index].items()
                    }
        for name in NEW_PREDICTORS * (group.get("name") == "reward_predictor"):
            if predictor := getattr(model, name):
                count = len(list(predictor.parameters()))
                groups.append(group | {"name": name, "params": list(range(unused, unused := unused + count))})
    optimizer["param_groups"] = groups
