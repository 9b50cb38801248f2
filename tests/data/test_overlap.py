"""Collecting while learning."""

import time
from pathlib import Path

import lightning
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lightmeta
import toys
from lightmeta import SAC, ConfigError, TrainingError
from lightmeta.agents import Agent
from lightmeta.envs.adapters.processes import Processes
from support import CASES, REPLAY, SaveAt, fit, make, returns_after, same_weights, small_data, trainer

WITH_REPLAY = [
    pytest.param(case, marks=[pytest.mark.slow] * (case not in ("predictive-sac", "pearl-pixels")))
    for case, (name, env, _) in CASES.items()
    if env != "logs" and not getattr(lightmeta, name).needs_own_trials
]


@pytest.mark.parametrize("case", WITH_REPLAY)
def test_a_run_repeats_and_resumes_exactly(case):
    whole, data = make(case, overlap=True)
    fit(whole, data, 120, callbacks=[SaveAt(5)])
    resumed, data = make(case, seed=1, overlap=True)
    trainer(120, limit_val_batches=0).fit(resumed, data, ckpt_path="middle.ckpt", weights_only=True)
    assert same_weights(resumed, whole) and resumed.env_steps == whole.env_steps


def test_no_replay_travels_with_an_agent(monkeypatch):
    sizes, send = [], Processes.send
    monkeypatch.setattr(Processes, "send", lambda own, *sent: sizes.append(len(sent[0])) or send(own, *sent))

    class Local(lightmeta.PEARL):
        """Its agent refers to it, and no other process could import it."""

    data = small_data("toys:Wide", overlap=True)
    fit(Local(data.spec, **CASES["pearl"][2] | {"replay_capacity": 100_000}), data, None, max_steps=10)
    assert 10_000 < max(sizes) < 200_000


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("case", ["sac", "predictive-sac"])
def test_a_run_resumes_on_a_gpu(case, overlap):
    (whole, data), gpu = make(case, overlap=overlap), {"accelerator": "cuda", "devices": 1}
    fit(whole, data, 200, callbacks=[SaveAt(9)], **gpu)
    resumed, data = make(case, seed=1, overlap=overlap)
    trainer(200, limit_val_batches=0, **gpu).fit(resumed, data, ckpt_path="middle.ckpt", weights_only=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=1e-4, rtol=1e-4)


def test_workers_and_a_longer_budget_change_nothing():
    def run(steps, ckpt_path=None, **settings):
        lightning.seed_everything(0, verbose=False)
        data = small_data("toys:Wide", overlap=True, task_change_steps=3, **settings)
        model, fitting = SAC(data.spec, hidden_sizes=[4], **REPLAY), trainer(steps, limit_val_batches=0)
        fitting.fit(model, data, ckpt_path=ckpt_path, weights_only=True)
        fitting.save_checkpoint("end.ckpt")
        return model

    before = set(psutil.Process().children(recursive=True))
    whole, _ = run(130), run(60, workers=2)
    assert same_weights(run(130, "end.ckpt"), whole)
    assert set(psutil.Process().children(recursive=True)) <= before


class Stamping(Agent):
    def __init__(self, updates):
        super().__init__()
        self.updates = updates

    def act(self, state, observation, *, deterministic):
        return torch.full((len(observation), 1), self.updates / 100)


class Stamped(SAC):
    def collecting_agent(self):
        return Stamping(self.updates)


@pytest.mark.parametrize(("overlap", "expected"), [(False, [0, 4, 8, 12, 16]), (True, [0, 0, 4, 8, 12])])
def test_the_agent_that_collects_is_one_batch_older(overlap, expected):
    data, seen = small_data("toys:Peak", overlap=overlap), []
    watch = LambdaCallback(on_train_batch_start=lambda _, __, trials, ___: seen.append(trials["action"]))
    fit(Stamped(data.spec, warmup_steps=0), data, 20, callbacks=[watch])
    assert [round(100 * float(actions.mean())) for actions in seen] == expected


def meet(mine, theirs):
    Path(mine).touch()
    deadline = time.monotonic() + 30
    while not Path(theirs).exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Waiting(toys.Peak):
    def apply(self, action):
        if abs(action[0] - (2.5 + 1.5 * 0.04)) < 1e-4:
            meet("collecting", "updating")
        return super().apply(action)


def test_the_third_batch_is_collected_while_the_second_is_learned_from():
    class Meeting(Stamped):
        def update(self):
            if self.updates == 4:
                meet("updating", "collecting")
            return super().update()

    data = small_data("test_overlap:Waiting", overlap=True)
    fit(Meeting(data.spec, warmup_steps=0), data, 8)
    assert Path("collecting").exists() and Path("updating").exists()


def test_it_learns():
    _, (earned,) = returns_after(SAC, "toys:Peak", 800, {"overlap": True}, warmup_steps=200, temperature=0.01)
    _, (untrained,) = returns_after(SAC, "toys:Peak", 100, {"overlap": True}, warmup_steps=200)
    assert earned > -0.05 > untrained


@pytest.mark.parametrize(
    ("fault", "message"), [("crash", "the gearbox broke"), ("die", "died with status 9")]
)
def test_a_fault_over_there_is_named_and_leaves_no_process(fault, message):
    before = set(psutil.Process().children())
    tasks = {"train_tasks": [{"size": 2}], "val_tasks": [{"size": 0}], "test_tasks": [{"size": 0.5}]}
    data = small_data("toys:Faulty", env_kwargs={"fault": fault, "limit": 1}, overlap=True, **tasks)
    with pytest.raises(TrainingError, match=message):
        fit(SAC(data.spec), data, 100)
    assert set(psutil.Process().children()) <= before


class Breaking(toys.Peak):
    def apply(self, action):
        assert abs(action[0] - (2.5 + 1.5 * 0.04)) > 1e-4, "the third batch broke"
        return super().apply(action)


def test_a_fault_in_the_batch_ahead_costs_no_checkpoint():
    data = small_data("test_overlap:Breaking", overlap=True)
    with pytest.raises(TrainingError, match="the third batch broke"):
        fit(Stamped(data.spec, warmup_steps=0), data, 100, callbacks=[SaveAt(8)])
    assert torch.load("middle.ckpt")["global_step"] == 8


def test_a_method_without_replay_is_refused():
    with pytest.raises(ConfigError, match="learns only from its current one"):
        fit(*make("ppo", overlap=True), 100)
