"""What ``lightmeta tune`` searches over."""

from collections.abc import Mapping
from typing import Any

from lightmeta.envs.adapters.variation import Variation, read_variation
from lightmeta.errors import ConfigError
from lightmeta.runs.configs.files import find_config, read_config, read_value
from lightmeta.settings.comparing import PROBLEM_KEYS, Settings, flatten

# How many times smaller or larger than the config's own value each setting is tried, if the method has it.
FACTORS = {
    "learning_rate": 4,
    "temperature": 4,
    "kl_weight": 10,
    "vae.kl_weight": 10,
    "prediction_weight": 4,
    "intrinsic_weight": 4,
    "discrete_entropy_weight": 4,
    "continuous_entropy_weight": 4,
    "target_rate": 4,
}
# Changing these would make returns mean something else.
FIXED = (
    *(f"data.{key}" for key in (*PROBLEM_KEYS, "env", "task_seed", "val_tasks")),
    "trainer.default_root_dir",
)


def default_space(settings: Settings, *, has_numbers: bool) -> dict[str, Any]:
    """Ranges around the config's own values, for an env whose actions do or do not hold numbers."""
    flat, space = flatten(settings, without=()), {}
    unused = {"discrete_entropy_weight" if has_numbers else "continuous_entropy_weight"}
    # A tuned temperature forgets its start, and a greedy policy has none.
    greedy = "model.temperature" in flat and not has_numbers
    unused |= {"temperature"} if flat.get("model.tune_temperature") or greedy else set()
    for name, factor in FACTORS.items():
        if (value := flat.get(f"model.{name}")) and name not in unused:
            high = min(value * factor, 1) if name == "target_rate" else value * factor
            space[f"model.{name}"] = {"log_uniform": [value / factor, high]}
    if "model.discount" in flat:
        space["model.discount"] = {
            "choice": list(dict.fromkeys([flat["model.discount"], 0.8, 0.9, 0.95, 0.98, 0.99]))
        }
    if "model.gae_lambda" in flat:
        space["model.gae_lambda"] = {"uniform": [0.6, 0.98]}
    return space


def users_space(given: str, settings: Settings) -> dict[str, Any]:
    """That in a file, or in braces. A range with ``scale`` multiplies the value in ``settings``."""
    space = (
        read_value(given, "--space") if given.lstrip().startswith("{") else read_config(find_config(given))
    )
    if not (isinstance(space, Mapping) and space):
        raise ConfigError(
            "--space must map settings to ranges, as in {model.discount: {uniform: [0.9, 0.99]}}."
        )
    for key in space:
        if any(f"{key}.".startswith(f"{fixed}.") for fixed in FIXED):
            raise ConfigError(f"--space cannot vary {key}: its trials' returns could not be compared.")
    flat, space = flatten(settings, without=()), dict(space)
    for key, each in ((key, each) for key, each in distributions(space).items() if each.scales):
        if not all(type(value) in (int, float) for value in (flat.get(key), *each.values)):
            raise ConfigError(f"--space can scale only numbers by numbers, but {key} is {flat.get(key)}.")
        space[key] = {each.kind: [flat[key] * factor for factor in each.values]}
    return space


def distributions(space: Mapping[str, Any]) -> Variation:
    return read_variation(space, "--space")


def suggest(trial: Any, variation: Variation) -> dict[str, Any]:
    """An Optuna trial's value for each setting."""
    values = {}
    for key, each in variation.items():
        if each.kind == "choice":
            # By place, because Optuna stores no lists.
            values[key] = each.values[trial.suggest_categorical(key, range(len(each.values)))]
        elif each.kind == "integer":
            values[key] = trial.suggest_int(key, *map(int, each.values))
        else:
            values[key] = float(
                f"{trial.suggest_float(key, *each.values, log=each.kind == 'log_uniform'):.4g}"
            )
    return values
