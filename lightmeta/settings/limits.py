"""The sizes past which a setting is a mistake, and is refused before it can exhaust the machine."""

import itertools
from collections.abc import Mapping
from typing import Any

from lightmeta.errors import ConfigError

# Of a config, with its aliases written out, and of the settings in a checkpoint.
MOST_BYTES = 32 * 2**20
MOST_VALUES = 1_000_000
MOST_NESTING = 50

MOST_LAYERS = 256
MOST_HIDDEN_WEIGHTS = 500_000_000

_NAMES = {
    MOST_LAYERS: "layers members octaves heads",
    16_384: """
        hidden_sizes channels size width latent_size memory_size embedding_size state_embedding
        action_embedding reward_embedding joint_embedding extra_features variables classes bins components
        quantiles cosines clusters landmarks horizon updates_per_step vae_updates_per_step
    """,
    1_000_000: """
        context_size context_trials tasks_per_batch steps_per_task belief_samples step_samples samples
        belief_reward_samples likelihood_samples elites iterations gradient_steps epochs
        vae_updates window_steps learned_steps explorer_steps max_steps_left imagined_starts encoded_trials
        encoded_episodes weighted_frames labelled_trials states_per_trial
    """,
    10_000_000: "batch_size vae_batch_size candidates",
}
MODEL_SIZES = {name: most for most, names in _NAMES.items() for name in names.split()}


def check_model_sizes(arguments: Mapping[str, Any]) -> None:
    """Refuse the arguments of a method, a part or a planner that are past ``MODEL_SIZES``."""
    for name, setting in arguments.items():
        if name not in MODEL_SIZES:
            continue
        entries = setting if isinstance(setting, list | tuple) else [setting]
        if len(entries) > MOST_LAYERS:
            raise ConfigError(f"{name} may have at most {MOST_LAYERS} entries, but has {len(entries):,}.")
        sizes = [entry for entry in entries if isinstance(entry, int | float)]
        if (largest := max(sizes, default=0)) > MODEL_SIZES[name]:
            raise ConfigError(f"{name} must be at most {MODEL_SIZES[name]:,}, but is {largest:,}.")
        if (weights := sum(a * b for a, b in itertools.pairwise(sizes))) > MOST_HIDDEN_WEIGHTS:
            raise ConfigError(f"{name} makes {weights:,} weights; the limit is {MOST_HIDDEN_WEIGHTS:,}.")


def is_bounded(settings: Any) -> bool:
    """Whether plain data is within ``MOST_NESTING`` and ``MOST_VALUES``, and so holds no cycle either."""
    level, count = [settings], 0
    for _ in range(MOST_NESTING + 1):
        containers = [each for each in level if isinstance(each, dict | list | tuple)]
        if (count := count + sum(map(len, containers))) > MOST_VALUES:
            return False
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return not level
