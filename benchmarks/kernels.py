"""Where the default's update spends its time on a CPU, kernel by kernel."""

import statistics
import time
from collections import Counter
from typing import Any
from unittest.mock import patch

from lightmeta import internals
from lightmeta.training import recording
from lightmeta.training.kernels import Call, Kernel
from timings import UNSCORED, Laps, Rows, fit

ENVS = {"Point robot": "PointRobot", "CountRecall": "popgym:popgym-CountRecallEasy-v0"}
PRODUCTS, REST = "Matrix products", "Elementwise and the rest"
KINDS = {
    PRODUCTS: ("mm", "addmm", "bmm", "baddbmm"),
    "Layer norms": ("native_layer_norm",),
    "Fourier transforms": ("_fft", "_conj"),
    "Sampling, gathering, padding and copying": (
        *("index", "embedding", "searchsorted", "rand", "cat", "stack", "clone", "copy", "_to_copy"),
        *("fill", "flip", "roll"),
    ),
    "Sums": ("sum", "mean", "cumsum"),
    "Adam, clipping and targets": ("_fused_adam", "_foreach"),
}


def _kind(kernel: Kernel) -> str:
    name = kernel.operator.overloadpacket.__name__
    return next((kind for kind, names in KINDS.items() if name.startswith(names)), REST)


def _profile(flags: str, rounds: int = 40) -> dict[str, Any]:
    kinds: dict[Call, str] = {}
    replays, make, lay_out = [], Kernel.call, recording.replay_of

    def noted(kernel: Kernel) -> Call:
        kinds[call := make(kernel)] = _kind(kernel)
        return call

    def kept(*arguments: Any) -> list[Call]:
        replays.append(lay_out(*arguments))
        return replays[-1]

    with patch.object(Kernel, "call", noted), patch.object(recording, "replay_of", kept):
        fit(flags)
    # The agent's step is replayed too, and has far fewer kernels.
    update, calls = Laps.milliseconds_per_update(), max(replays, key=len)

    def milliseconds(calls: list[Call]) -> Counter[str]:
        laps: dict[Call, list[float]] = {call: [] for call in calls}
        with internals.bare_kernels():
            for call in calls * rounds:
                start = time.perf_counter()
                call()
                laps[call].append(1000 * (time.perf_counter() - start))
        totals = Counter(dict.fromkeys([*KINDS, REST], 0.0))
        for call, times in laps.items():
            totals[kinds[call]] += statistics.median(times)
        return totals

    parts = milliseconds(calls)
    floor = milliseconds([call for call in calls if kinds[call] == PRODUCTS]).total()
    whole = {"The update, within a run": update, "The floor: its matrix products alone": floor}
    return {**parts, **whole, "Times the floor": update / floor, "Kernels": len(calls)}


def default_update() -> Rows:
    flags = f"--config=predictive-sac.yaml --model.warmup_steps=8000 --trainer.max_steps=400 {UNSCORED}"
    columns = {label: _profile(f"{flags} --data.env={env}") for label, env in ENVS.items()}
    return [
        {"Milliseconds": name} | {label: column[name] for label, column in columns.items()}
        for name in next(iter(columns.values()))
    ]
