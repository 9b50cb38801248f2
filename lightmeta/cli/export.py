"""``lightmeta export``."""

import argparse
from collections.abc import Sequence

import lightmeta
from lightmeta.cli import add_trust_option
from lightmeta.runs.results import about_rewards
from lightmeta.runs.trainers import prepare_process
from lightmeta.spec import Spec
from lightmeta.storage.checkpoint import KEY, read_checkpoint


def make_parser() -> argparse.ArgumentParser:
    description = "Write one step of an agent as an ONNX model, with its memory as an input and an output."
    parser = argparse.ArgumentParser("lightmeta export", description=description, allow_abbrev=False)
    parser.add_argument("--ckpt_path", required=True, help="The checkpoint.")
    parser.add_argument("--out", default="agent.onnx", help="The model; agent.onnx by default.")
    meaning = "Add an input of this name: the last action as the plant got it, from any controller."
    parser.add_argument("--applied_action", action="store_true", help=meaning)
    add_trust_option(parser)
    return parser


def run(arguments: Sequence[str]) -> None:
    options = make_parser().parse_args(arguments)
    prepare_process()
    lightmeta.export(options.ckpt_path, options.out, applied_action=options.applied_action)
    print(f"Wrote {options.out}")
    spec = Spec.from_dict(read_checkpoint(options.ckpt_path)[KEY]["spec"])
    print(about_rewards(spec))
    if spec.actions.groups and not spec.has_action_mask:
        print("The agent was trained without action masks, so the model has no action_mask input.")
