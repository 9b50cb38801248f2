"""Set this checkout beside an older commit: whether seeded runs give the same bits, and an update's time.

    python benchmarks/against.py COMMIT [CONFIG ...]

Each side runs its own configs, in turns, on one thread: by default all that both have. A time is the least of
three runs' CPU time. A config that is not in TIMED makes a few updates, once, and only its bits count.
"""

import contextlib
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from rendering import markdown_table

ROOT = Path(__file__).resolve().parents[1]
# The updates of each run, and what keeps its warm-up short.
TIMED = {
    "sac": (600, ""),
    "dqn": (1200, ""),
    "iqn": (200, ""),
    "ppo": (600, ""),
    "pearl": (300, "--model.warmup_steps=2000"),
    "metacure": (150, "--model.warmup_steps=2000"),
    "rl2": (60, ""),
    "recurrent-sac": (150, "--model.warmup_steps=2000"),
    "varibad": (120, ""),
    "varibad-off-policy": (300, "--model.warmup_steps=2000"),
    "rssm": (50, ""),
    "tdm": (300, ""),
    "mpc": (300, ""),
    "skew-fit": (200, "--model.warmup_steps=1000"),
    "vae": (200, ""),
    "clustering": (300, ""),
}
FEW_UPDATES = 12
UNSCORED = "--cpu_threads=1 --trainer.limit_val_batches=0 --trainer.limit_test_batches=0"
# BOReL learns from each side's own logs, and so its bits are also those of collect.yaml.
COLLECT = "--steps_per_task=240 --replayed_trials=4 --out=logs"
BOREL = "--data.path=logs --data.env=GridNavi --model.vae_steps=2000"


def commands(config: str) -> list[list[str]]:
    """The arguments of what is run for a shipped config. Each side finds its own by that name."""
    path = ROOT / "configs" / f"{config}.yaml"
    warms_up = re.search(r"warmup_steps: \d{5}", path.read_text(encoding="utf-8"))
    updates, flags = TIMED.get(config, (FEW_UPDATES, "--model.warmup_steps=2000" if warms_up else ""))
    first = []
    if config == "borel":
        first = [["collect", "--config=collect.yaml", *COLLECT.split()]]
        updates, flags = 200, BOREL
    flags += f" --trainer.max_steps={updates} --trainer.default_root_dir=run {UNSCORED}"
    return [*first, ["fit", f"--config={config}.yaml", *flags.split()]]


def serve() -> None:
    """Make a run for each line of commands. It uses only documented names, so any commit can."""
    import lightning

    import lightmeta
    from lightmeta import cli

    laps: list[tuple[int, float]] = []
    step = lightmeta.Method.training_step

    def timed(method: lightning.LightningModule, *arguments: Any) -> None:
        before, start = method.updates, time.process_time()
        step(method, *arguments)
        if before > 8:  # The first ones warm up.
            laps.append((method.updates - before, time.process_time() - start))

    lightmeta.Method.training_step = timed
    for line in sys.stdin:
        laps.clear()
        try:
            with (
                tempfile.TemporaryDirectory() as folder,
                contextlib.chdir(folder),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                for arguments in json.loads(line):
                    cli.main(arguments)
                method = lightmeta.Method.load_from_checkpoint(Path("run", "checkpoints", "last.ckpt"))
        except SystemExit:  # The command has said why, such as that an extra is missing.
            print(json.dumps([0, ""]), flush=True)
            continue
        weights = b"".join(
            each.detach().numpy().tobytes() for each in method.parameters() if each.requires_grad
        )
        updates, seconds = map(sum, zip(*laps or [(1, 0)], strict=True))
        print(json.dumps([1000 * seconds / updates, hashlib.sha256(weights).hexdigest()]), flush=True)


def compare(commit: str, *configs: str) -> None:
    with tempfile.TemporaryDirectory() as old, contextlib.ExitStack() as stack:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, "--serve"], env=os.environ | {"PYTHONPATH": root}, **pipes
                )
            )
            for root in (old, str(ROOT))
        ]

        folders = [Path(root, "configs") for root in (old, ROOT)]
        names = set.intersection(
            *(
                {each.relative_to(at).with_suffix("").as_posix() for each in at.rglob("*.yaml")}
                for at in folders
            )
        )

        def run(side: subprocess.Popen, config: str) -> tuple[float, str]:
            print(json.dumps(commands(config)), file=side.stdin, flush=True)
            return json.loads(side.stdout.readline())

        rows = []
        for config in configs or sorted(names - {"collect"}):
            turns = ([run(side, config) for side in sides] for _ in range(3 if config in TIMED else 1))
            (before, old_bits), (after, bits) = map(min, zip(*turns, strict=True))
            times = [before, after, after / before] if config in TIMED and before and after else [""] * 3
            same = "not run" if not (old_bits and bits) else "yes" if old_bits == bits else "no"
            headings = ["Config", f"ms at {commit}", "ms now", "Ratio", "Same bits"]
            rows.append(dict(zip(headings, [config, *times, same], strict=True)))
    print(markdown_table(rows))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    serve() if sys.argv[1] == "--serve" else compare(*sys.argv[1:])
