"""Comparing the resolved settings of runs."""

from collections.abc import Iterator
from typing import Any

Settings = dict[str, Any]

# These say how long to train.
BUDGET_KEYS = ("total_steps", "trainer.max_epochs", "trainer.max_steps", "trainer.max_time")
# These say where to train and how to watch it, and do not change what is learned.
SURROUNDING_KEYS = (
    *("checkpoint_seconds", "cpu_threads", "data.workers", "data.overlap", "data.baseline"),
    *("model.capture", "model.compile_losses"),
    *("trainer.accelerator", "trainer.default_root_dir", "trainer.logger", "trainer.profiler"),
    *("trainer.enable_model_summary", "trainer.enable_progress_bar", "trainer.log_every_n_steps"),
)
# The data settings that change the env, and those with which it decides whose returns are comparable.
ENV_KEYS = ("env_kwargs", "wrappers", "hide", "vary", "test_vary")
PROBLEM_KEYS = (*ENV_KEYS, "clusters", "task_change_steps", "episodes_per_trial", "episode_steps")
# Those of a simulator's DataModule that are about logs.
LOG_KEYS = ("demonstrations", "demonstration_share", "columns", "reward_function")


def without_logs(data: Settings) -> Settings:
    return {key: value for key, value in data.items() if key not in LOG_KEYS}


def flatten(settings: Settings, *, without: tuple[str, ...]) -> Settings:
    """Each value under its dotted key, as a flag would name it."""

    def walk(block: Settings, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in block.items():
            if (key := f"{prefix}{name}") in without:
                continue
            if isinstance(value, dict):
                yield from walk(value, prefix if name == "init_args" else f"{key}.")
            else:
                yield key, value

    return dict(walk(settings, ""))


def is_resolved(config: Settings) -> bool:
    """Whether ``config`` spells out every setting, as a run's ``config.yaml`` does."""
    trainer = config.get("trainer")
    has_folder = isinstance(trainer, dict) and "default_root_dir" in trainer
    return has_folder and config.keys() >= {"checkpoint_seconds", "seed_everything"}


def differences(stored: Settings, wanted: Settings, *, without: tuple[str, ...] = ()) -> list[str]:
    """One phrase for each setting that a folder's ``stored`` ones and the ``wanted`` ones disagree on."""
    there, here = flatten(stored, without=without), flatten(wanted, without=without)
    pairs = {key: (there.get(key), here.get(key)) for key in there | here}
    # The text too, because NaN does not equal itself.
    changed = [key for key, (old, new) in pairs.items() if old != new and repr(old) != repr(new)]
    return [f"{key} is {there.get(key)} there and {here.get(key)} here" for key in changed]
