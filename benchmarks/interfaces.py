"""What each way of calling lightmeta costs, beside the training itself."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from timeit import repeat

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.csv

import lightmeta
from lightmeta.storage.checkpoint import KEY, read_checkpoint, write_checkpoint
from timings import Rows, seconds_of

ENVS = {"Water heater, 3 readings": "WaterHeater", "Ant-v5, 105 readings": "Ant-v5"}


def _command(line: str, folder: str) -> float:
    command = [sys.executable, "-m", "lightmeta", *line.split()]
    return seconds_of(partial(subprocess.run, command, check=True, capture_output=True, cwd=folder))


def _microseconds(step: object) -> float:
    return 1e6 * min(repeat(step, number=200, repeat=5)) / 200


def _loaded_step(path: Path, rows: int | None) -> float:
    agent = lightmeta.load(path, num_envs=rows)
    shape = (rows,) if rows else ()
    reading, no = np.zeros((*shape, agent.spec.observation_size), np.float32), np.zeros(shape, bool)
    return _microseconds(lambda: (agent.act(reading), agent.observe(None, reading, no, no)))


def _onnx_step(path: Path) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    inputs = {
        each.name: np.zeros([1, *each.shape[1:]], bool if "bool" in each.type else np.float32)
        for each in session.get_inputs()
    }
    return _microseconds(partial(session.run, None, inputs))


def _of_env(env: str) -> dict[str, float]:
    data, last = f"--data.env={env} --data.hide_reward=true", "--ckpt_path=run/checkpoints/last.ckpt"
    with tempfile.TemporaryDirectory() as folder:
        run = partial(_command, folder=folder)
        whole = run(f"fit --config=default.yaml {data} --total_steps=5000 --trainer.default_root_dir=run")
        trained = json.loads(Path(folder, "run", "result.json").read_bytes())["seconds"]
        checkpoint, unflagged = Path(folder, "run", "checkpoints", "last.ckpt"), Path(folder, "plain.ckpt")
        stored = read_checkpoint(checkpoint)
        write_checkpoint(stored | {KEY: stored[KEY] | {"monitor": None}}, unflagged)
        lightmeta.export(unflagged, Path(folder, "plain.onnx"))
        return {
            "`--help`, s": run("--help"),
            "`check-env`, s": run(f"check-env {data}"),
            "`fit`, without its training, s": whole - trained,
            "`test`, s": run(f"test {last} --out=test"),
            "`report`, s": run("report run --out=report.html"),
            "`export`, s": run(f"export {last} --out=agent.onnx"),
            "`lightmeta.load`, s": seconds_of(partial(lightmeta.load, checkpoint)),
            "A loaded agent's step, µs": _loaded_step(checkpoint, None),
            "The same for 1,024 envs, µs": _loaded_step(checkpoint, 1024),
            "An ONNX step, µs": _onnx_step(Path(folder, "agent.onnx")),
            "The same without the flag, µs": _onnx_step(Path(folder, "plain.onnx")),
        }


def interfaces() -> Rows:
    columns = {label: _of_env(env) for label, env in ENVS.items()}
    return [
        {"": name} | {label: column[name] for label, column in columns.items()}
        for name in next(iter(columns.values()))
    ]


def logs() -> Rows:
    rows, rng = [], np.random.default_rng(0)
    columns = {"observation": ["a", "b", "c"], "action": ["u"], "reward": "r", "episode": "run"}
    for count in (10**5, 10**6):
        with tempfile.TemporaryDirectory() as folder:
            table = {name: rng.random(count).round(4) for name in "abcur"} | {"run": np.arange(count) // 100}
            pyarrow.csv.write_csv(pa.table(table), Path(folder, "log.csv"))
            seconds = seconds_of(partial(lightmeta.OfflineDataModule, folder, columns=columns))
        rows.append({"Rows of CSV": count, "Seconds to open": seconds})
    return rows


def memory() -> Rows:
    """Few updates, since the replay and its checkpoints are what takes the memory."""
    flags = "--config=default.yaml --data.env=Ant-v5 --total_steps=1e6 --model.updates_per_step=0.0002"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "lightmeta", "fit", *flags.split(), "--trainer.limit_val_batches=0"]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        *_, usage = os.wait4(process.pid, 0)
    return [{"Run": "The default, 1M steps of Ant-v5", "Peak memory, GB": usage.ru_maxrss * 1024 / 1e9}]
