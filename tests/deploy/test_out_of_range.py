"""The flag of a loaded agent and of its ONNX model."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import lightmeta
from lightmeta import ConfigError
from lightmeta.nn.inference.monitor import ERRORS_KEPT, FREEDOM, LEAST_SCALE, Monitor
from lightmeta.nn.inference.monitor_fitting import FALSE_ALARMS, _rarely_passed
from lightmeta.spec import Experience
from plants import Level, timid
from support import RELEASED, TESTS, fit, make, python

STEPS = 30


class Leaky(Level):
    """A load keeps the flow from ever resting, and so shows the gain."""

    episode_steps = STEPS

    def step(self, action):
        self.error += 0.2
        return super().step(action)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    data = {"env": Leaky, "vary": {"gain": {"uniform": [1, 2]}}, "hide_reward": True, "baseline": timid}
    model = {"hidden_sizes": [32], "updates_per_step": 0.03, "head_steps": 3, "batch_size": 256}
    return lightmeta.fit(
        "default.yaml", {"data": data, "model": model}, total_steps=6000, out=tmp_path_factory.mktemp("run")
    )


def flags(agent, gains, *, sense=lambda readings, time: readings, controller=None, steps=STEPS):
    """``[steps, envs]``, for gains that are ``[envs]`` or a function of the time."""
    envs = [Leaky() for _ in range(50)]
    readings, raised = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)]), []
    agent.reset()
    for time in range(steps):
        actions = agent.act(readings)
        actions = controller(readings) if controller else actions
        for env, gain in zip(
            envs, np.broadcast_to(gains(time) if callable(gains) else gains, 50), strict=True
        ):
            env.gain = gain
        readings = sense(np.array([env.step(each)[0] for env, each in zip(envs, actions, strict=True)]), time)
        agent.observe(None, readings, [False] * 50, [False] * 50, action=actions if controller else None)
        raised.append(agent.out_of_range)
    return np.array(raised)


def test_it_is_quiet_in_range_and_finds_a_plant_beyond_it(run):
    for name in ("last", "best"):
        agent = lightmeta.load(run.folder / f"checkpoints/{name}.ckpt", num_envs=50)
        assert flags(agent, np.linspace(1, 2, 50)).any(0).mean() <= 0.08
        assert flags(agent, 3.0)[:20].any(0).mean() >= 0.9 and flags(agent, 0.4)[:20].any(0).mean() >= 0.9
    assert run.result["out_of_range"] <= 0.08


def test_it_finds_a_stuck_sensor(run):
    held = {}
    raised = flags(run.agent(num_envs=50), 1.5, sense=lambda now, time: held.setdefault(min(time, 10), now))
    assert raised[:10].mean() < 0.05 and raised[20].all()


def test_it_clears_also_under_the_users_controller(run):
    for controller in (None, timid):
        raised = flags(
            run.agent(num_envs=50), lambda time: 3 if time < 15 else 1.5, controller=controller, steps=90
        )
        assert raised[14].mean() > 0.9 and raised[-1].mean() < 0.1


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_missing_reading_sets_the_flag_and_stays_out_of_the_memory(run, fault):
    agent = run.agent()
    assert agent.out_of_range is False
    first, blank = agent.act([1.0]), agent.belief["summary"]
    agent.observe(None, [fault], False, False)
    assert agent.out_of_range is True and (agent.belief["summary"] == blank).all()
    # It acts on the last reading that it had, one step later.
    assert agent.act([fault]) == pytest.approx(first, abs=0.5) and agent.out_of_range
    agent.observe(None, [0.5], False, False)
    assert not agent.out_of_range and (agent.belief["summary"] == blank).all()
    agent.act([0.5])
    agent.observe(None, [0.3], False, False)
    assert (agent.belief["summary"] != blank).any()


def test_onnx_gives_the_same_through_faults_and_hand_overs(run):
    pytest.importorskip("onnxscript")
    lightmeta.export(run.checkpoint, "agent.onnx", applied_action=True)
    agent, envs, rows = run.agent(num_envs=5), [Leaky(gain) for gain in (1.5, 3, 1.2, 1.8, 1)], []
    readings = arrival = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    applied, no = np.zeros((5, 1), np.float32), np.zeros(5, bool)
    for time in range(40):
        action = agent.act(readings)
        rows.append(
            {"observation": readings, "arrival": arrival, "applied_action": applied, "action": action}
        )
        rows[-1] |= {
            "episode_start": no | (time == 25),
            "noise": 0 * action,
            "out_of_range": agent.out_of_range,
        }
        rows[-1] |= {"belief.summary": agent.belief["summary"], "reward": no}
        rows[-1] |= {f"task_estimate.gain.{key}": each for key, each in agent.task_estimate["gain"].items()}
        applied = np.where(agent.out_of_range[:, None], np.nan_to_num(readings).clip(-4, 4), action)
        arrival = np.array([env.step(each)[0] for env, each in zip(envs, applied, strict=True)])
        arrival[0], arrival[2] = np.nan if time in (3, 4) else arrival[0], 0.25 if time > 8 else arrival[2]
        agent.observe(None, arrival, no, no | (time == 24), action=applied)
        readings = np.array([env.reset()[0] for env in envs]) if time == 24 else arrival
    recorded = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    assert recorded["out_of_range"][:8, 0].tolist() == [0, 0, 0, 0, 1, 1, 0, 0]
    assert recorded["out_of_range"][20].tolist() == [0, 1, 1, 0, 0]
    np.savez("agent.npz", **recorded)
    python(TESTS / "onnx_player.py", "agent")


def test_bayes_rule_weighs_the_plants():
    # Two plants, which move a reading by -1 and by 1, with a scale of 1.
    one, zero = torch.ones(1), torch.zeros(1)
    layers = [torch.zeros(2, 3), torch.tensor([math.log(1 - LEAST_SCALE), 1])]
    scales = {
        "low": -9 * one,
        "high": 9 * one,
        "centre": zero,
        "gain": one,
        "outcome_centre": zero,
        "outcome_gain": one,
    }
    monitor = Monitor(
        **scales,
        shift=torch.tensor([0]),
        layers=layers,
        codes=torch.tensor([[-1.0], [1]]),
        unit=torch.ones(2),
        noisy=one,
        readings=1,
    )
    step, sound = Experience(zero[None], zero[None], zero, one[None]), torch.tensor([True])
    watch = monitor.observe(monitor.initial_state(1), step, sound)
    odds = (1 + 4 / FREEDOM) ** ((FREEDOM + 1) / 2)
    assert watch.evidence.softmax(1)[0, 1].item() == pytest.approx(odds / (1 + odds))
    # At first either may be the one, so the spread is √2.
    assert watch.errors[0].tolist() == pytest.approx([0.5**0.5, 0.5]) and not monitor.out_of_range(watch)
    assert replace(monitor, unit=2 * one).out_of_range(watch)
    skipped = monitor.observe(watch, step._replace(next_observation=math.nan * one[None]), ~sound)
    assert torch.allclose(skipped.errors, ERRORS_KEPT * watch.errors) and skipped.evidence.isfinite().all()


@pytest.mark.parametrize("trials", [8, 32, 200])
def test_a_threshold_from_few_trials_is_passed_as_seldom(trials):
    peaks = 1 + 0.2 * -(-torch.rand(400, trials + 100).log()).log()
    passed = torch.stack([(each[trials:] > _rarely_passed(each[:trials])).float().mean() for each in peaks])
    assert FALSE_ALARMS / 2 < passed.mean() < 2.5 * FALSE_ALARMS


def test_a_run_of_any_method_ends_with_a_flag_and_an_unfinished_one_has_none():
    model, data = make("ppo")
    fit(model, data, 64).save_checkpoint("whole.ckpt")
    assert lightmeta.load("whole.ckpt").out_of_range is False
    model, data = make("ppo")
    model.calibrates = False
    fit(model, data, 64).save_checkpoint("early.ckpt")
    assert lightmeta.load("early.ckpt").out_of_range is None


def test_an_earlier_releases_agent_has_no_flag_and_so_refuses_a_missing_reading():
    agent = lightmeta.load(RELEASED / "format-2/dqn.ckpt", trust=["toys"])
    assert agent.out_of_range is None
    with pytest.raises(ConfigError, match="NaN"):
        agent.act(0)
        agent.observe(np.nan, 0, False, False)
