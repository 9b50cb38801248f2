"""Time training through ``lightmeta fit``. Run it on a quiet machine.

    python benchmarks/speed.py [update] [sac] [varibad] [collection]

update:      one PEARL update at the paper's size; on a GPU, eager against captured
sac:         SAC on Pendulum-v1 beside Stable-Baselines3 (the benchmarks extra), at equal settings
varibad:     VariBAD on GridNavi at the settings of the authors' code
collection:  16 cheetahs under a 64×2 policy, beside Gymnasium's SyncVectorEnv with random actions
"""

import contextlib
import io
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import lightning
import torch

import lightmeta
from lightmeta import cli
from lightmeta.data.collection import TrialCollector

GPU = torch.cuda.is_available()


class UpdateTimer(lightning.Callback):
    """Times the training steps that only update."""

    milliseconds: ClassVar[list[float]] = []

    def now(self) -> float:
        if GPU:
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_train_batch_start(self, trainer: lightning.Trainer, method: Any, *_: Any) -> None:
        self.start, self.updates = self.now(), method.updates

    def on_train_batch_end(
        self, trainer: lightning.Trainer, method: Any, _: Any, trials: Any, index: int
    ) -> None:
        if not len(trials):
            self.milliseconds.append(1000 * (self.now() - self.start) / (method.updates - self.updates))


def fit(*arguments: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        cli.main(["fit", *arguments, "--cpu_threads=1", f"--trainer.default_root_dir={folder}"])
        return json.loads(Path(folder, "result.json").read_text())


def update() -> None:
    for capture in (False, True) if GPU else (False,):
        UpdateTimer.milliseconds.clear()
        fit(
            "--config=paper/pearl-point-robot.yaml",
            f"--model.capture={capture}",
            f"--trainer.max_steps={2000 if GPU else 64}",
            "--trainer.callbacks+=__main__.UpdateTimer",
        )
        mode = "captured" if capture else "eager"
        print(f"PEARL in float32, {mode}: {statistics.median(UpdateTimer.milliseconds):.2f} ms per update")


def sac(steps: int = 3000, warmup: int = 200) -> None:
    import stable_baselines3

    for width in (64, 256):
        ours = fit(
            "--config=sac.yaml",
            f"--total_steps={steps}",
            f"--model.hidden_sizes=[{width},{width}]",
            f"--model.warmup_steps={warmup}",
            "--model.batch_size=256",
            "--model.updates_per_step=1",
            "--data.num_envs=1",
            "--trainer.limit_val_batches=0",
        )
        peer = stable_baselines3.SAC(
            "MlpPolicy",
            "Pendulum-v1",
            batch_size=256,
            learning_starts=warmup,
            policy_kwargs={"net_arch": [width] * 2},
        )
        start = time.perf_counter()
        peer.learn(steps)
        theirs, mine = steps / (time.perf_counter() - start), ours["env_steps"] / ours["seconds"]
        print(f"SAC {width}×2: {mine:.0f} steps/s; Stable-Baselines3 {theirs:.0f}; ratio {mine / theirs:.2f}")


def varibad() -> None:
    result = fit("--config=paper/varibad-gridnavi.yaml", "--total_steps=400000")
    print(f"VariBAD, the authors' settings: {result['env_steps'] / result['seconds']:,.0f} steps a second")


def collection(envs: int = 16, rounds: int = 7) -> None:
    torch.set_num_threads(1)
    data = lightmeta.TaskDataModule("CheetahVel", test_tasks=envs, test_trials=envs)
    agent, steps = lightmeta.SAC(data.spec, hidden_sizes=[64, 64]).agent(), data.spec.trial_steps
    collector = TrialCollector(data.family, data.spec, envs, torch.device("cpu"), data.tasks["test"][0])
    peer = gymnasium.make_vec("HalfCheetah-v5", envs, "sync")
    peer.reset(seed=0)
    seconds = []
    for seed in range(rounds):
        start = time.perf_counter()
        collector.collect(agent, data.tasks["test"], range(envs), seed, deterministic=False)
        middle = time.perf_counter()
        for _ in range(steps):
            peer.step(peer.action_space.sample())
        seconds.append((middle - start, time.perf_counter() - middle))
    mine, theirs = (envs * steps / statistics.median(each) for each in zip(*seconds, strict=True))
    print(f"Cheetahs: {mine:,.0f} steps/s; SyncVectorEnv {theirs:,.0f}; ratio {mine / theirs:.2f}")


if __name__ == "__main__":
    timings = {timing.__name__: timing for timing in (update, sac, varibad, collection)}
    if not set(sys.argv[1:]) <= set(timings):
        sys.exit(__doc__)
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if GPU else 'CPU'}, one thread")
    for name in sys.argv[1:] or timings:
        timings[name]()
