"""Set this checkout beside an older commit: whether seeded runs give the same bits, and an update's time.

    python benchmarks/against.py COMMIT [CONFIG ...]

Both sides run that commit's configs, in turns, on one thread. A time is the least of three runs' CPU time.
"""

import contextlib
import hashlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from pages import markdown_table

ROOT = Path(__file__).resolve().parents[1]
# The updates of each run, and what keeps its warm-up short.
CONFIGS = {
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


def serve() -> None:
    """Make a run for each line of arguments. It uses only documented names, so any commit can."""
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
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            cli.main(["fit", *json.loads(line), f"--trainer.default_root_dir={folder}"])
            method = lightmeta.Method.load_from_checkpoint(Path(folder, "checkpoints", "last.ckpt"))
        weights = b"".join(
            each.detach().numpy().tobytes() for each in method.parameters() if each.requires_grad
        )
        updates, seconds = map(sum, zip(*laps, strict=True))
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

        def run(side: subprocess.Popen, config: str) -> tuple[float, str]:
            updates, flags = CONFIGS[config]
            arguments = [
                f"--config={old}/configs/{config}.yaml",
                f"--trainer.max_steps={updates}",
                *flags.split(),
            ]
            arguments += [
                "--cpu_threads=1",
                "--trainer.limit_val_batches=0",
                "--trainer.limit_test_batches=0",
            ]
            print(json.dumps(arguments), file=side.stdin, flush=True)
            return json.loads(side.stdout.readline())

        rows = []
        for config in configs or CONFIGS:
            before, after = map(
                min, zip(*([run(side, config) for side in sides] for _ in range(3)), strict=True)
            )
            times = {f"ms at {commit}": before[0], "ms now": after[0], "Ratio": after[0] / before[0]}
            rows.append({"Config": config, **times, "Same bits": "yes" if before[1] == after[1] else "no"})
    print(markdown_table(rows))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    serve() if sys.argv[1] == "--serve" else compare(*sys.argv[1:])
