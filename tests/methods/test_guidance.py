"""Starting from a controller, from logs, from demonstrations and from a checkpoint."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

import lightmeta
import plants
from lightmeta import ConfigError, OfflineDataModule, PredictiveSAC, TaskDataModule, nn
from lightmeta.methods.advising import Teacher
from lightmeta.methods.controllers import ControllerAgent, UserController, is_controller
from lightmeta.nn.policies.guidance import (
    action_slope,
    advised_mean,
    critic_error,
    squared_misses,
    value_misses,
)
from lightmeta.spec import Steps, Transitions
from support import SaveAt, fit, same_weights, trainer

VARY = {"gain": {"uniform": [0.8, 1.2]}}
SMALL = {"batch_size": 64, "learned_steps": 32, "hidden_sizes": [16], "warmup_steps": 32, "head_steps": 2}


def batch_of(advice):
    zeros = torch.zeros(len(advice))
    return Transitions(zeros[:, None], zeros, zeros, zeros, zeros, advice=torch.tensor(advice))


class Known:
    """A critic with Q = 3a, or with the listed values 0, 0 and ln 2."""

    def value(self, features, actions):
        return (
            torch.tensor([0, 0, math.log(2)]).expand(len(features), -1)
            if actions is None
            else 3 * actions[..., 0]
        )


def test_the_losses_by_hand():
    spec, batch = TaskDataModule(plants.Level).spec, batch_of([[0.5], [math.nan], [-0.1]])
    misses = squared_misses(torch.tensor([[0.2], [0.9], [0.0]]), batch, spec)
    assert advised_mean(misses, batch).item() == pytest.approx((0.09 + 0.01) / 2)
    assert advised_mean(misses[:1], batch_of([[math.nan]])) == 0
    assert action_slope(Known(), batch.features, torch.zeros(3, 1), spec).item() == pytest.approx(3)
    known = batch._replace(action=torch.ones(3, 1), target=torch.tensor([[1.0], [5], [5]]), target_mass=1)
    assert critic_error(Known(), known).item() == pytest.approx(2)
    chosen = batch_of([[1.0, 0, 0], [0, 0, 1.0]])
    found = value_misses(Known(), chosen, TaskDataModule(plants.Relay).spec)
    assert found.tolist() == pytest.approx([math.log(4), math.log(2)])


class Summing:
    total = 0.0

    def act(self, observation):
        self.total += observation[0] / 8
        return [self.total]


def test_a_controller_advises_on_anothers_trials_and_starts_each_episode_anew():
    data = TaskDataModule(plants.Level, episodes_per_trial=2)
    trials = Steps.from_trials(data.trials_of(lightmeta.agents.base.RandomAgent(data.spec), [{}] * 3, 0))
    teacher = Teacher(ControllerAgent(UserController(Summing, "init_from"), data.spec))
    lessons = teacher.lessons(trials, 4, PredictiveSAC(data.spec, normalize_observations=False).normalizer)
    for steps, advice in ((trials, teacher.advice(trials)), (lessons, lessons.advice)):
        expected = steps.observation.unflatten(1, (2, 8)).cumsum(2).flatten(1, 2) / 8 / 4
        torch.testing.assert_close(advice, expected.clamp(-1, 1))
    drift = lessons.observation - trials.observation.repeat_interleave(4, 0)
    assert 0 < drift.abs().mean() < 0.5 and lessons.observation.max() <= trials.observation.max()


def test_a_name_is_a_controller_and_a_path_is_not():
    assert all(map(is_controller, ["arm:PID", "a.b:c.D", "m:f", Summing]))
    assert not any(map(is_controller, [None, "runs/last.ckpt", r"C:\runs\last.ckpt", "runs/12:30/last.ckpt"]))


def guided(kind, env="Level"):
    """A small model and its data, for each way to start."""
    plant, controller = getattr(plants, env), plants.timid if env == "Level" else plants.switch
    logs = {"columns": plants.COLUMNS, "reward_function": "plants:reward"}
    if kind in ("logs", "demonstrations") and not Path("logs").exists():
        plants.write_logs([plant()] * 2, controller)
    if kind == "logs":
        data = OfflineDataModule("logs", env=plant, num_envs=4, **logs)
    else:
        data = TaskDataModule(
            plant,
            vary=VARY,
            num_envs=4,
            **{"demonstrations": "logs", **logs} if kind == "demonstrations" else {},
        )
    torch.manual_seed(0)
    model = PredictiveSAC(data.spec, guidance=nn.Guidance(clone_steps=64), updates_per_step=0.1, **SMALL)
    model.calibrates = False
    if kind == "controller":
        model.init_from(controller)
    if kind == "checkpoint":
        if not Path("start.ckpt").exists():
            fit(*guided("alone", env), 64).save_checkpoint("start.ckpt")
        model.init_from("start.ckpt")
    torch.manual_seed(0)
    return model, data


@pytest.mark.parametrize("env", ["Level", pytest.param("Relay", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["controller", "logs", "demonstrations", "checkpoint"])
def test_a_guided_run_resumes_exactly(kind, env):
    whole, data = guided(kind, env)
    fit(whole, data, 160, callbacks=[SaveAt(2)])
    resumed, data = guided(kind, env)
    trainer(160, limit_val_batches=0).fit(resumed, data, ckpt_path="middle.ckpt")
    assert whole.leash and whole.env_steps == 160 and same_weights(whole, resumed)
    assert all(weight.isfinite().all() for weight in whole.parameters())
    if kind == "demonstrations":
        advised = whole.replay.sample_steps(2000).advice.isfinite().float().mean()
        assert len(whole.replay) == 320 and 0.3 < advised < 0.7


@pytest.mark.parametrize("method", ["SAC", "DQN"])
def test_other_methods_replay_demonstrations_which_cost_no_steps(method):
    logs = plants.write_logs([plants.Relay()], plants.switch)
    data = TaskDataModule(plants.Relay, demonstrations="logs", demonstration_share=0.75, num_envs=2, **logs)
    fit(model := getattr(lightmeta, method)(data.spec, warmup_steps=16, updates_per_step=0.1), data, 32)
    assert (model.env_steps, len(model.replay)) == (32, 128)


@pytest.mark.parametrize(("env", "controller", "told"), [("Valves", "both", False), ("Level", "timid", True)])
def test_a_controller_is_cloned_for_mixed_actions_and_for_a_told_agent(env, controller, told):
    data = TaskDataModule(getattr(plants, env), vary=VARY, show_task=told, num_envs=4, test_tasks=2)
    model = PredictiveSAC(data.spec, guidance=nn.Guidance(clone_steps=64), updates_per_step=0.1, **SMALL)
    model.init_from(f"plants:{controller}")
    fit(model, data, 96)
    steps = model.replay.sample_steps(50)
    torch.testing.assert_close(steps.advice[:, 0], (steps.observation[:, -1] / 4).clamp(-1, 1))


def test_a_controller_may_reuse_its_array():
    first, second = (TaskDataModule(plants.Level, baseline=each) for each in (plants.timid, plants.thrifty))
    assert torch.equal(first.baseline_trials().scores.returns, second.baseline_trials().scores.returns)


def test_the_first_batch_has_a_demonstration_however_small_their_share():
    logs = plants.write_logs([plants.Level()])
    data = TaskDataModule(plants.Level, demonstrations="logs", demonstration_share=0.01, num_envs=1, **logs)
    fit(model := lightmeta.SAC(data.spec), data, 8)
    assert len(model.replay) == 16


def test_what_cannot_start_so_is_refused():
    logs = plants.write_logs([plants.Level()])
    data = TaskDataModule(plants.Level, demonstrations="logs", **logs)
    with pytest.raises(ConfigError, match="demonstrations do not work with PPO"):
        fit(lightmeta.PPO(data.spec), data, 8)
    with pytest.raises(ConfigError, match="this SAC cannot clone"):
        lightmeta.SAC(data.spec).init_from("plants:timid")
    with pytest.raises(ConfigError, match="columns would have no effect without demonstrations"):
        TaskDataModule(plants.Level, columns=plants.COLUMNS)
    with pytest.raises(ConfigError, match="init_from has plants:nothing, but that module has no such"):
        PredictiveSAC(data.spec).init_from("plants:nothing")


def run(steps, out, *configs, env="Level", controller="timid", **settings):
    data = {"env": f"plants:{env}", "baseline": f"plants:{controller}", "test_trials": 50}
    model = {"model.batch_size": 256, "model.learned_steps": 128, "trainer.enable_progress_bar": False}
    return lightmeta.fit(
        "default.yaml", {"data": data}, model, *configs, total_steps=steps, out=out, **settings
    )


def share_of_cost(found):
    """The agent's cost as a share of its baseline's."""
    return sum(found.result["returns_by_episode"]) / found.result["baseline"]["mean"]


def test_a_clone_does_what_its_controller_does_and_stands_alone():
    clone = run(400, "clone", init_from=plants.timid)
    assert share_of_cost(clone) == pytest.approx(1, abs=0.1)
    assert clone.agent().act(np.float32([1.0])) == pytest.approx([1], abs=0.15)
    assert "timid" not in str(torch.load(clone.checkpoint)["lightmeta"]["model"])
    assert abs(share_of_cost(run(400, "control")) - 1) > 0.2


@pytest.mark.slow
def test_it_then_beats_the_controller_and_fine_tuning_keeps_that():
    first = run(4000, "first", {"model.guidance.clone_steps": 500}, init_from="plants:timid")
    assert first.result["gain_over_baseline"]["low"] > 0 and share_of_cost(first) < 0.6
    assert share_of_cost(run(600, "second", init_from=first.checkpoint)) < 1.15 * share_of_cost(first)
    assert share_of_cost(run(600, "control")) > 1.15 * share_of_cost(first)


@pytest.mark.slow
@pytest.mark.parametrize(("env", "controller"), [("Level", "timid"), ("Relay", "switch")])
def test_narrow_logs_are_cloned_and_without_guidance_they_mislead(env, controller):
    logs = {
        "data": {
            "path": "logs",
            **plants.write_logs([getattr(plants, env)()] * 10, getattr(plants, controller)),
        }
    }
    assert share_of_cost(run(3000, "safe", logs, env=env, controller=controller)) < 1.1
    if env == "Level":
        free = run(3000, "free", logs, {"model.guidance": None}).agent()
        assert abs(free.act(np.float32([1.0]))[0] - 1) > 0.5


@pytest.mark.slow
def test_noisy_logs_are_improved_on():
    logs = {"data": {"path": "logs", **plants.write_logs([plants.Level()] * 20, noise=0.5)}}
    improved, cloned = run(4000, "noisy", logs), run(4000, "cloned", logs, {"model.guidance.trust": 0})
    assert improved.result["gain_over_baseline"]["low"] > 0
    assert share_of_cost(improved) < 0.9 < share_of_cost(cloned)


def test_without_a_simulator_it_says_so(capsys):
    logs = {"data": {"path": "logs", **plants.write_logs([plants.Level()] * 2)}}
    found = lightmeta.fit("default.yaml", logs, {"model.batch_size": 64}, total_steps=100, out="run")
    assert "unscored" in capsys.readouterr().out and abs(found.agent().act(np.float32([50.0]))) <= 2
