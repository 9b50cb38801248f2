"""Runs every method on the stand-in device, and saves what came of each: its figures, or its traceback."""

import json
import traceback
from functools import partial
from pathlib import Path

import torch

import lightmeta
import stand_in
from support import CASES, make, small_data, trainer


def on_device(**settings):
    return trainer(limit_val_batches=0, **stand_in.trainer_settings(), **settings)


def fit_resume_and_test(case):
    # Dreamer's updates have by far the most kernels.
    fewer = {"updates_per_step": 0.07} if CASES[case][0] == "Dreamer" else {}
    model, data = make(case, **fewer)
    (first := on_device(max_steps=2)).fit(model, data)
    first.save_checkpoint("first.ckpt")
    # Far enough for fresh trials, and for every kind of update.
    steps = max(model.env_steps + 1, (getattr(model, "vae_steps", 0) or 0) + 1)
    model, data = make(case, seed=1, **fewer)
    (second := on_device(steps=steps)).fit(model, data, ckpt_path="first.ckpt")
    scores = second.test(model, data, verbose=False)[0]
    return {"updates": model.updates, "scores": list(scores.values())}


def change_devices(case):
    model, data = make(case, replay_capacity=1000)
    held = []
    for round, new_trainer in enumerate([partial(trainer, limit_val_batches=0), on_device] * 2, 1):
        new_trainer(max_steps=2 * round).fit(model, data)
        held.append(len(model.replay))
    return {"updates": model.updates, "held": held, "env_steps": model.env_steps}


class Mixing(lightmeta.SAC):
    def critic_loss(self, batch):
        return (super().critic_loss(batch) * torch.ones(2)).mean()


def mix():
    data = small_data("toys:Wide")
    on_device(max_steps=1).fit(Mixing(data.spec, warmup_steps=0), data)


def placed(env, method=lightmeta.SAC):
    """Where training trials are collected; and a run that began there goes on without the device."""
    data = small_data(env)
    (first := on_device(max_steps=2)).fit(method(data.spec, hidden_sizes=[8], warmup_steps=0), data)
    first.save_checkpoint("placed.ckpt")
    found = {"overlaps": bool(data.ahead), "on_host": data._acts_on_host}
    model = method((data := small_data(env)).spec, hidden_sizes=[8], warmup_steps=0)
    trainer(steps=64, limit_val_batches=0).fit(model, data, ckpt_path="placed.ckpt")
    return found | {"env_steps": model.env_steps}


remote = partial(torch.zeros, device=stand_in.DEVICE)
RUNS = {case: partial(fit_resume_and_test, case) for case in CASES} | {
    "moved sac": partial(change_devices, "sac"),
    "moved varibad": partial(change_devices, "varibad"),
    **{f"placed {env}": partial(placed, env) for env in ("Pendulum-v1", "toys:Wide", "PointRobot")},
    "mixed loss": mix,
    "mixed index": lambda: torch.zeros(3)[remote(1, dtype=torch.long)].tolist(),
    "mixed total": lambda: torch.zeros(()).add_(remote(())).tolist(),
    "mixed numpy": lambda: remote(1).numpy().tolist(),
}
results = {}
for name, run in RUNS.items():
    try:
        results[name] = run()
    except Exception:
        results[name] = traceback.format_exc()
Path("results.json").write_text(json.dumps(results))
