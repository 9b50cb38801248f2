"""From the arguments of a training command to the settings of its run."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule

from lightmeta.cli.budget import asked_budget, planned
from lightmeta.cli.config_files import read_settings
from lightmeta.cli.layers import File, Layer, drop_other_families, read_layers, turn_to_logs, value_of
from lightmeta.cli.parsing import Parser, blaming, make_parser, parse
from lightmeta.cli.run_folder import first_budget
from lightmeta.errors import ConfigError
from lightmeta.methods import Method
from lightmeta.settings import checks
from lightmeta.settings.comparing import Settings
from lightmeta.storage.checkpoint import KEY, read_checkpoint

# These say how many runs to make, and so are no setting of any.
COMMAND_KEYS = ("seeds", "jobs")
JOBS = "The runs that train at once; by default as many as there are cores or GPUs."


def fit_parser() -> Parser:
    parser = make_parser("fit", "Train a method. The same command again continues its run.")
    add = parser.add_argument
    add("--seed_everything", type=int, default=0, help="The training seed.")
    add("--seeds", type=int | None, help="Train this many seeds from that one on, and write their report.")
    add("--jobs", type=int | None, help=JOBS)
    add("--total_steps", type=int | None, help="The budget in env steps, summed over devices.")
    add("--planned_steps", type=int | None, help="What a shipped config is fitted to; the first total_steps.")
    add("--init_from", type=str | None, help="A checkpoint whose agent and normalisers the run starts with.")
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
        layers: The configs and flags, as they were planned at the run's first launch, or are now.
        name: That of the first config, or else of the method.
        config: What the parser made of them, and ``settings`` the same as plain data.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        layers = read_layers(arguments)
        if not layers:
            raise ConfigError(
                "Name a config, as in `lightmeta fit --config pearl.yaml`. `lightmeta list` has more."
            )
        self.parser = fit_parser()
        self.name = next((Path(layer.name).stem for layer in layers if isinstance(layer, File)), "")
        self.layers = self._for_budget(layers)
        self.config = parse(self.parser, self.layers)
        self.settings = self._as_settings(self.config)
        self.name = self.name or self.config.model.class_path.rpartition(".")[2].lower()
        with blaming(self.layers):
            _check_run_settings(self.config)

    def resolve(self, stored: File) -> Settings:
        """A stored config, with the default of each key that was added since."""
        return self._as_settings(parse(self.parser, [stored]))

    def _as_settings(self, config: Namespace) -> Settings:
        settings = read_settings(self.parser.dump(config, skip_unset=False), "The resolved config")
        return {key: value for key, value in settings.items() if key not in COMMAND_KEYS}

    def _for_budget(self, layers: list[Layer]) -> list[Layer]:
        def plan(budget: int | None, few_steps: bool | None) -> list[Layer]:
            turn_to_logs(result := planned(layers, budget, few_steps=few_steps))
            drop_other_families(result)
            return result

        if not any(isinstance(layer, File) and layer.is_shipped for layer in layers):
            return plan(None, few_steps=False)
        # Weights fit only the learner that they came from, whatever the new budget is.
        start, few_steps = value_of("init_from", layers), None
        if start and (path := Path(str(start)).expanduser()).exists():
            few_steps = read_checkpoint(path)[KEY]["model"]["class_path"].endswith(".PredictiveSAC")

        @cache
        def checked(budget: int | None) -> tuple[list[Layer], Settings]:
            def parsed(result: list[Layer]) -> tuple[list[Layer], Settings]:
                quiet = [layer for layer in result if not layer.name.startswith("--print_config")]
                return result, self._as_settings(parse(self.parser, quiet))

            # A setting that only the default's own learner takes keeps that learner.
            with suppress(ConfigError):
                return parsed(plan(budget, few_steps=few_steps))
            return parsed(plan(budget, few_steps=False))

        budget = first_budget(
            asked_budget(layers), lambda budget: checked(budget)[1], self.name, self.resolve
        )
        return checked(budget)[0]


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
