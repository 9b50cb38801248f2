"""From the layers of a run to its checked settings."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule

from lightmeta.catalog import shipped_configs
from lightmeta.data import OfflineDataModule
from lightmeta.errors import ConfigError
from lightmeta.methods import Method
from lightmeta.runs.configs.budget import asked_budget, planned
from lightmeta.runs.configs.layers import (
    File,
    Layer,
    drop_other_families,
    source_of,
    turn_to_logs,
    value_of,
)
from lightmeta.runs.configs.parsing import Parser, blaming, make_parser, parse
from lightmeta.runs.folder import first_budget
from lightmeta.settings import checks
from lightmeta.settings.comparing import Settings, is_resolved
from lightmeta.storage.recipe import refuse_unused

# These say how many runs to make, and so are no setting of any.
COMMAND_KEYS = ("seeds", "jobs")
JOBS = "The runs that train at once; by default as many as the cores and GPUs can serve."


def fit_parser() -> Parser:
    parser = make_parser("fit", "Train a method. The same command again continues its run.")
    add = parser.add_argument
    add("--seed_everything", type=int, default=0, help="The training seed.")
    add("--seeds", type=int | None, help="Train this many seeds from that one on, and write their report.")
    add("--jobs", type=int | None, help=JOBS)
    add("--total_steps", type=int | None, help="The budget in env steps, summed over devices.")
    add("--planned_steps", type=int | None, help="What a shipped config is fitted to; the first total_steps.")
    add("--init_from", type=str | None, help="A checkpoint to start from, or a controller as module:Name.")
    add("--checkpoint_seconds", type=float, default=60.0, help="The time between checkpoints.")
    add("--cpu_threads", type=int | None, help="torch's threads in each process.")
    parser.add_subclass_arguments(Method, "model", fail_untyped=False, required=True)
    default = {"class_path": "lightmeta.TaskDataModule"}
    parser.add_subclass_arguments(LightningDataModule, "data", default=default, fail_untyped=False)
    parser.link_arguments("data.spec", "model.init_args.spec", apply_on="instantiate")
    return parser


class Plan:
    """The checked settings of one run.

    Attributes:
        given: The configs and flags.
        layers: Those, as they were planned at the run's first launch, or are now.
        name: That of the first config file, or else of the method.
        config: What the parser made of them, and ``settings`` the same as plain data.
        unused: A sentence for each setting of a shipped config that ``build`` found no use for.
    """

    def __init__(self, given: Sequence[Layer]) -> None:
        if not given:
            raise ConfigError(
                "Name a config, as in `lightmeta fit --config pearl.yaml`. `lightmeta list` has more."
            )
        self.given, self.parser, self.unused = list(given), fit_parser(), list[str]()
        files = [layer for layer in given if isinstance(layer, File) and not layer.is_mapping]
        self.name = Path(files[0].name).stem if files else ""
        self.layers = self._for_budget(self.given)
        self.config, self.settings = self._parsed(self.layers)
        self._held = self.parser.held
        self.name = self.name or self.config.model.class_path.rpartition(".")[2].lower()
        with blaming(self.layers):
            _check_run_settings(self.config)

    def build(self) -> Any:
        """The config, with the ``model``, the ``data`` and the Trainer's objects made."""

        def serves_any_env(name: str) -> bool:
            source = source_of(name, self.layers)
            if not isinstance(source, File):
                return False
            by_path = Path(source.name).expanduser().resolve() in map(
                Path.resolve, shipped_configs().values()
            )
            return source.is_shipped or by_path or is_resolved(source.content)

        self.parser.held = self._held
        with blaming(self.layers), checks.tolerating(serves_any_env) as self.unused:
            built = self.parser.instantiate(self.config)
            if isinstance(built.data, OfflineDataModule) and not built.data.stitches:
                refuse_unused(
                    built.model, "on logs, where nothing is collected", "exploration", "warmup_stickiness"
                )
        return built

    def resolve(self, stored: File) -> Settings:
        """A stored config, with the default of each key that was added since."""
        return self._parsed([stored])[1]

    def _parsed(self, layers: Sequence[Layer]) -> tuple[Namespace, Settings]:
        settings = self.parser.settings(config := parse(self.parser, layers))
        return config, {key: value for key, value in settings.items() if key not in COMMAND_KEYS}

    def _for_budget(self, layers: list[Layer]) -> list[Layer]:
        def plan(budget: int | None) -> list[Layer]:
            turn_to_logs(result := planned(layers, budget))
            drop_other_families(result)
            return result

        if not any(isinstance(layer, File) and layer.follows_budget for layer in layers):
            _refuse_new_plan(layers)
            return plan(None)

        @cache
        def checked(budget: int | None) -> tuple[list[Layer], Settings]:
            quiet = [layer for layer in plan(budget) if not layer.name.startswith("--print_config")]
            return plan(budget), self._parsed(quiet)[1]

        budget = first_budget(
            asked_budget(layers), lambda budget: checked(budget)[1], self.name, self.resolve
        )
        return checked(budget)[0]


def _refuse_new_plan(layers: Sequence[Layer]) -> None:
    """No config follows the budget here. A run's own only records the one that it was planned for."""
    saved = [layer for layer in layers if isinstance(layer, File) and is_resolved(layer.content)]
    source = source_of("planned_steps", layers)
    if source and value_of("planned_steps", layers) not in (None, value_of("planned_steps", saved)):
        raise ConfigError(
            f"{source.name}: planned_steps would have no effect, since these configs' numbers are fixed. "
            "Start from a shipped config, or from one that says follows_budget: true."
        )


def _check_run_settings(config: Namespace) -> None:
    counts = ("total_steps", "planned_steps", "cpu_threads", *COMMAND_KEYS)
    checks.positive(**{key: config[key] for key in counts})
    checks.at_most(1000, seeds=config.seeds)
    checks.non_negative(checkpoint_seconds=config.checkpoint_seconds)
    if not 0 <= config.seed_everything < 2**32:
        raise ConfigError(f"seed_everything must be from 0 to {2**32 - 1}, but is {config.seed_everything}.")
    limits = config.trainer
    limited = limits.max_epochs is not None or limits.max_steps >= 0 or limits.max_time or limits.fast_dev_run
    if not (config.total_steps or limited):
        raise ConfigError("Training would never end. Set total_steps, as in --total_steps=1e6.")
