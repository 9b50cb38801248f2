"""Train the two examples of docs/own-env.md with shipped configs, the motor beside controls without context.

    python benchmarks/own_envs.py [motor-pearl] [motor-varibad] [gravity-pearl] [gravity-varibad]

An agent and its control meet the same test tasks and starts, so their trials are compared in pairs.
"""

import json
import os
import re
import sys
from pathlib import Path

import torch
import yaml

import learning
import lightmeta
from measures import on_test_tasks

ROOT = learning.ROOT.resolve()
FOLDER = Path("runs/benchmarks/own-envs")
PAGE = (ROOT / "docs" / "own-env.md").read_text(encoding="utf-8")
TRIALS = 208
DATA = {"motor": "--data.env=motor:Motor", "gravity": "--config=gravity.yaml"}
CONTROLS = {
    "pearl": "--config=pearl.yaml --model.encoder=lightmeta.nn.NoContext",
    "varibad": "--config=blind.yaml",
}


def write_inputs() -> None:
    for name, language in [("motor.py", "python"), ("gravity.yaml", "yaml")]:
        Path(name).write_text(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[0], encoding="utf-8")
    # VariBAD without its belief is PPO.
    config = yaml.safe_load((ROOT / "configs" / "varibad.yaml").read_text(encoding="utf-8"))
    settings = {key: value for key, value in config["model"]["init_args"].items() if "vae" not in key}
    config["model"] = {"class_path": "lightmeta.PPO", "init_args": settings}
    Path("blind.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")


def train(arguments: str, folder: str) -> tuple[torch.Tensor, int]:
    """The test returns ``[trials, episodes]``, and the CPU seconds that the command took."""
    _, seconds = learning.train(arguments.split(), 0, Path(folder))
    stored = yaml.safe_load(Path(folder, "config.yaml").read_text(encoding="utf-8"))["data"]["init_args"]
    data = lightmeta.TaskDataModule(**stored | {"test_tasks": TRIALS, "test_trials": TRIALS})
    agent = lightmeta.Method.load_from_checkpoint(Path(folder, "checkpoints/last.ckpt")).eval().agent()
    return on_test_tasks(data, agent, "returns"), round(seconds)


def compare(name: str) -> None:
    example, method = name.split("-")
    returns, seconds = train(f"--config={method}.yaml {DATA[example]}", name)
    found = {"agent": returns.mean(0)}
    if example == "motor":
        control, _ = train(f"{CONTROLS[method]} {DATA[example]}", f"{name}-control")
        gain = (returns - control).sum(1)
        found |= {
            "control": control.mean(0),
            "gain": gain.mean(),
            "standard_error": gain.std() / len(gain) ** 0.5,
        }
    line = json.dumps(
        {"seconds": seconds} | {key: value.round(decimals=2).tolist() for key, value in found.items()}
    )
    (ROOT / "benchmarks" / "results" / f"{name}.jsonl").write_text(f"{line}\n")
    print(f"{name}: {line}")


if __name__ == "__main__":
    names = [f"{example}-{method}" for example in DATA for method in CONTROLS]
    if not set(sys.argv[1:]) <= set(names):
        sys.exit(__doc__)
    FOLDER.mkdir(parents=True, exist_ok=True)
    os.chdir(FOLDER)
    write_inputs()
    for name in sys.argv[1:] or names:
        compare(name)
