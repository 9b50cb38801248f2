"""Trains with a stock Trainer on two processes. Each rank saves what it ends with."""

import sys

import lightning
import torch

import documented
import lightmeta
from cuda_graphs import RecordingGraph, capture_on_cpu
from support import CASES, REPLAY, SaveAt, make, small_data, stored_logs, trainer

ACCELERATOR, THOROUGH = sys.argv[1], sys.argv[2] == "thorough"
results = {}
# Before the second process starts.
stored_logs()


class FirstActions(lightning.Callback):
    actions = None

    def on_train_batch_start(self, trainer, model, trials, index):
        if self.actions is None and len(trials):
            self.actions, self.steps = trials["action"].cpu(), 0
        self.steps += int(trials["valid"].sum()) if len(trials) else 0


def run(name, model, data, steps=150, callbacks=(), ckpt_path=None, **settings):
    seen = FirstActions()
    fitted = trainer(steps, [seen, *callbacks], accelerator=ACCELERATOR, devices=2, **settings)
    fitted.fit(model, data, ckpt_path=ckpt_path)
    fitted.test(model, data, verbose=False)
    results[name] = {
        "weights": model.state_dict(),
        "actions": seen.actions,
        "own_steps": seen.steps,
        "env_steps": model.env_steps,
        "test": model.summary("test"),
    }
    torch.save(results, f"rank-{fitted.global_rank}.pt")


class Drifting(lightmeta.SAC):
    def minimize(self, loss):
        sum(loss.values()).backward()
        self.trainer.optimizers[0].step()


for case in CASES if THOROUGH else ["pearl", "varibad", "tdm-distilled", "skew-fit", "clustering"]:
    if THOROUGH or case == "pearl":
        run(f"{case} bf16", *make(case), precision="bf16-mixed")
    run(case, *make(case), callbacks=[SaveAt(3)])
    run(f"{case} resumed", *make(case, seed=1), ckpt_path="middle.ckpt")

data = small_data("toys:Wide")
run("overridden loss", documented.FreeBitsPEARL(data.spec, **REPLAY), data)
data = small_data("toys:Peak", num_envs=16)
run("new method", documented.DDPG(data.spec, warmup_steps=200, batch_size=64), data, 600)

try:
    run("drift", Drifting(data.spec, warmup_steps=0), data)
except lightmeta.TrainingError as error:
    results["drift"] = str(error)

if ACCELERATOR == "cpu":
    capture_on_cpu(setattr)
    for case in ("pearl", "varibad", "dreamer") if THOROUGH else ("pearl",):
        RecordingGraph.replays = 0
        model, data = make(case)
        run(f"{case} recorded", model, data)
        assert RecordingGraph.replays >= 2 * (model.updates - 6)
