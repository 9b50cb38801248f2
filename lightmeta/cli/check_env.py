"""``lightmeta check-env``."""

import sys
import textwrap
from collections.abc import Sequence

from lightmeta.cli.arguments import read_layers
from lightmeta.data import TaskDataModule
from lightmeta.runs.configs.layers import drop_other_families, without_training
from lightmeta.runs.configs.parsing import Parser, blaming, make_parser, parse
from lightmeta.runs.diagnosis import Diagnosis
from lightmeta.runs.trainers import prepare_process
from lightmeta.wording import number


def checking_parser() -> Parser:
    description = "Describe a task family, and look for faults in it. The exit status is 0 if it is sound."
    parser = make_parser("check-env", description, trainer=False)
    parser.add_class_arguments(TaskDataModule, "data", fail_untyped=False)
    return parser


def run(arguments: Sequence[str]) -> None:
    prepare_process()
    layers = [without_training(layer, "trainer") for layer in read_layers(arguments)]
    drop_other_families(layers)
    parser = checking_parser()
    config = parse(parser, layers)
    with blaming(layers):
        data: TaskDataModule = parser.instantiate(config).data
    spec, family = data.spec, data.family
    counts = [f"{'fresh' if tasks is None else len(tasks)} {split}" for split, tasks in data.tasks.items()]
    _show("Env", data.env)
    _show("Observations", family.observation_space)
    _show("Seen as", f"{spec.observation_size:,} numbers: {spec.observations}")
    _show("Actions", f"{family.action_space}" + ", with a mask" * spec.has_action_mask)
    _show("Trial", f"{spec.episodes_per_trial} episode(s) of at most {spec.episode_steps} steps")
    if data.cuts.applies:
        _show("Cap", data.cuts.rule())
    _show("Tasks", f"{', '.join(counts)}; such as {data.tasks['val'][0]}" if spec.has_tasks else "one")

    found = Diagnosis(data)
    returns, (shortest, longest) = found.scores.returns, found.episode_lengths
    _show("Speed", f"{found.steps_per_second:,.0f} steps a second, with {found.envs:,} envs")
    spread = f"{number(returns.mean())} per episode (from {number(returns.min())} to {number(returns.max())})"
    _show("Random policy", f"return {spread}, in episodes of {shortest} to {longest} steps")
    if data.cuts.applies:
        _show("Cap reached", f"in {found.cut_share:.0%} of those episodes")
    if (rate := found.scores.summary().get("success_rate")) is not None:
        _show("Success rate", f"{rate:.1%}")
    for problem in found.problems:
        print(f"problem: {problem}", file=sys.stderr)
    if found.problems:
        sys.exit(1)
    print("No problems found.")


def _show(label: str, value: object) -> None:
    print(f"{label:<15}{textwrap.shorten(str(value), 200, placeholder=' …')}", flush=True)
