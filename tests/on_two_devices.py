"""Trains with a stock Trainer on two processes. Each rank saves what it ends with."""

import sys
import warnings

import lightning
import torch

import documented
import lightmeta
from cuda_graphs import RecordingGraph, capture_on_cpu
from support import CASES, REPLAY, SaveAt, make, small_data, stored_logs, trainer

ACCELERATOR, THOROUGH = sys.argv[1], sys.argv[2] == "thorough"
results, ROOMY = {}, {"replay_capacity": 1000, "updates_per_step": 0.05, "hidden_sizes": [8]}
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


class Branching(lightmeta.SAC):
    """Reads on the host, and on one rank only. That rank then has no gradient for the temperature."""

    def minimize(self, loss):
        if self.global_rank and loss["temperature_loss"].isfinite():
            loss = {name: each for name, each in loss.items() if name != "temperature_loss"}
        super().minimize(loss)


class Gradients(lightning.Callback):
    def on_after_backward(self, trainer, model):
        self.seen = [weight.grad.clone() for weight in model.critic.parameters()]


class Widening(lightning.Callback):
    """Makes the captures of one rank stale."""

    def on_train_batch_end(self, trainer, model, *_):
        model.replay.width = model.updates // 10 * model.global_rank


for case in CASES if THOROUGH else ["pearl", "varibad", "tdm-distilled", "skew-fit", "clustering"]:
    if THOROUGH or case == "pearl":
        run(f"{case} bf16", *make(case), precision="bf16-mixed")
    run(case, *make(case), callbacks=[SaveAt(3)])
    run(f"{case} resumed", *make(case, seed=1), ckpt_path="middle.ckpt")

run("overlap", *make("sac", overlap=True), callbacks=[SaveAt(3)])
run("overlap resumed", *make("sac", seed=1, overlap=True), ckpt_path="middle.ckpt")

# Each rank's replay has another longest trial.
data = small_data("CartPole-v1", episode_steps=200, num_envs=2)
run(
    "uneven", lightmeta.PredictiveSAC(data.spec, batch_size=32, learned_steps=16, **REPLAY | ROOMY), data, 200
)

data = small_data("toys:Wide")
run("overridden loss", documented.FreeBitsPEARL(data.spec, **REPLAY), data)
data = small_data("toys:Peak", num_envs=16)
run("new method", documented.DDPG(data.spec, warmup_steps=200, batch_size=64), data, 600)

run("stale on one rank", *make("sac"), callbacks=[Widening()])
run("watched", *make("sac"), 60, callbacks=[gradients := Gradients()])
results["watched"]["gradients"] = gradients.seen
with warnings.catch_warnings(record=True) as caught:
    run("failed on one rank", Branching(data.spec, capture=True, **REPLAY), data, 100)
results["failed on one rank"]["said"] = sum("eagerly" in str(each.message) for each in caught)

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
