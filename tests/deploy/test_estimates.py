"""What a deployed agent says of its task, and agents that need no reward."""

import dataclasses

import numpy as np
import onnxruntime
import pytest
import torch

import lightmeta
from lightmeta import ConfigError, nn, planners
from lightmeta.agents.probing import knowledge, relive
from lightmeta.nn.inference.probe import Examples, Ridge, TaskProbe
from lightmeta.replay import recent
from lightmeta.storage.checkpoint import read_checkpoint
from support import CASES, SaveAt, fit, make, same_weights, small_data, some_trials, steps_of, trainer

REMEMBERING = ["pearl", "metacure", "varibad", "rl2", "recurrent-sac", "predictive-sac", "dreamer"]


def test_ridge_solves_its_equations_and_predicts_each_fold_from_the_others():
    inputs = torch.tensor([[1.0], [-1], [2], [-2]], dtype=torch.float64)
    weights, held_out = Ridge(inputs, torch.tensor([0, 0, 1, 1])).fit(3 * inputs)
    # Without noise the least penalty wins: 1e-4 for each of four rows.
    assert weights.item() == pytest.approx(30 / 10.0004, rel=1e-9)
    assert held_out[[0, 2], 0].tolist() == pytest.approx([24 / 8.0004, 2 * 6 / 2.0004], rel=1e-9)


def test_the_spread_follows_the_evidence_and_stays_the_priors_without_any():
    def rows(tasks):
        task = (torch.rand(tasks, 1, 2) * torch.tensor([1000, 0.01])).expand(-1, 10, -1).flatten(0, 1)
        noise = torch.tensor([150.0, 15]).repeat(5 * tasks)
        # Its last features tell the training tasks apart, and mean nothing for others.
        marks = torch.randn(tasks, 20).repeat_interleave(10, 0)
        belief = (task[:, 0] - 500 + noise * torch.randn(len(task))) / (1 + (noise / 289) ** 2)
        return torch.column_stack([belief, noise, marks]), task

    steps, groups = torch.zeros(3000, dtype=torch.long), torch.arange(300).repeat_interleave(10)
    probe = TaskProbe.fitted(Examples(*rows(300), steps, groups, steps == 0))
    memory, task = rows(1000)
    mean, std = probe(memory, torch.zeros(len(memory)))
    assert std[::2, 0].mean() > 3 * std[1::2, 0].mean()
    assert ((mean - task).abs() < 2 * std).float().mean(0).min() > 0.9
    assert std[:, 1].mean().item() == pytest.approx(0.01 / 12**0.5, rel=0.1)
    assert (mean[:, 1] - 0.005).abs().mean() < 0.0005


def test_the_spread_is_that_of_each_stage_of_the_calibrating_trials():
    def rows(trials, noise):
        """The memory does not show its own noise, which a second episode brings back."""
        task, steps = torch.rand(trials, 1).repeat_interleave(3, 0), torch.tensor([1, 10, 11]).repeat(trials)
        return (
            task + noise * torch.tensor([5, 1, 4]).repeat(trials)[:, None] * torch.randn_like(task),
            task,
            steps,
        )

    torch.manual_seed(0)
    both = [torch.cat(pair) for pair in zip(rows(300, 0.003), rows(250, 0.01), strict=True)]
    groups, (memory, task, steps) = torch.arange(550).repeat_interleave(3), rows(3000, 0.01)

    def coverage(calibrates):
        mean, std = TaskProbe.fitted(Examples(*both, groups, calibrates))(memory, steps)
        return ((mean - task).abs() <= 2 * std).float().view(-1, 3).mean(0), std.view(-1, 3).mean(0)

    within, std = coverage(groups >= 300)
    assert within.tolist() == pytest.approx([0.95] * 3, abs=0.03)
    assert std.tolist() == pytest.approx([0.05, 0.01, 0.04], rel=0.15)
    assert coverage(groups < 300)[0].max() < 0.7


def test_both_checkpoints_are_honest_between_listed_tasks():
    data = {"env": "toys:Cart", "train_tasks": [{"gain": 1}, {"gain": 3.0}], "hide_reward": True}
    model = {"model.batch_size": 256, "model.head_steps": 0}
    run = lightmeta.fit("default.yaml", {"data": data}, model, total_steps=1500, out="run")
    tasks = {"data.test_tasks": [{"gain": gain} for gain in np.linspace(1.05, 2.95, 150).tolist()]}
    for name in ("last", "best"):
        tested = lightmeta.test(tasks, ckpt_path=run.folder / f"checkpoints/{name}.ckpt")
        for stage in tested.result["task_estimate"]["gain"].values():
            assert stage["within_two_std"] >= 0.88 and stage["std"] < 1.5 * stage["error"]
    again = lightmeta.fit("default.yaml", {"data": data}, model, total_steps=1500, out="run")
    assert again.result["task_estimate"] == run.result["task_estimate"]


def test_a_calibration_that_failed_is_made_up_for(monkeypatch):
    def fitted(out):
        data = {"env": "toys:Cart", "vary": {"gain": {"uniform": [1, 3]}}, "test_tasks": 16}
        return lightmeta.fit("default.yaml", {"data": data, "model.batch_size": 64}, total_steps=400, out=out)

    def probes(run):
        files = (run.folder / f"checkpoints/{name}.ckpt" for name in ("last", "best"))
        return [read_checkpoint(file)["lightmeta"]["probe"] for file in files]

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(lightmeta.TaskDataModule, "calibration_trials", lambda *_: 1 / 0)
        fitted("broken")
    torch.testing.assert_close(probes(fitted("broken")), probes(fitted("whole")))


def test_recent_trials_are_bounded_and_padded(monkeypatch):
    monkeypatch.setattr(recent, "MOST_TRIALS", 4)
    monkeypatch.setattr(recent, "LEAST_TRIALS", 2)
    trials = recent.RecentTrials()
    for number, shape in enumerate([(2, 5), (2, 1), (3, 2)]):
        trials.add(steps_of(shape, reward=np.full(shape, number)))
    assert trials.joined().reward.tolist() == [[1, 0]] * 2 + [[2, 2]] * 3
    trials.add(steps_of((9, 1)))
    assert len(trials) == 4
    monkeypatch.setattr(recent, "MOST_NUMBERS", 60)
    trials.add(steps_of((3, 50)))
    assert trials.joined().valid.shape == (2, 3)


@pytest.fixture(scope="module")
def carts(tmp_path_factory):
    """Checkpoints of agents without rewards, with a memory and without, whose gain and mass both vary."""
    folder, vary = (
        tmp_path_factory.mktemp("carts"),
        {key: {"log_uniform": [1, 3]} for key in ("gain", "mass")},
    )
    for name, encoder in {"memory": None, "control": nn.NoMemory()}.items():
        torch.manual_seed(0)
        data = small_data(
            "toys:Cart", vary=vary | {"colour": {"uniform": [0, 12]}}, hide_reward=True, num_envs=32
        )
        model = lightmeta.PredictiveSAC(
            data.spec,
            encoder=encoder,
            batch_size=256,
            learned_steps=128,
            warmup_steps=2000,
            normalize_observations=True,
        )
        fit(model, data, 5000).save_checkpoint(folder / f"{name}.ckpt", weights_only=True)
    return folder


def pushed(agent, reach):
    """Its estimate after an episode of its own pushes."""
    agent.reset()
    place = np.zeros(1)
    for time in range(4):
        place = place + reach * agent.act(place)
        agent.observe(None, place, False, time == 3)
    return agent.task_estimate


@pytest.mark.xdist_group("carts")
def test_an_estimate_follows_a_ratio_and_stays_unsure_of_its_parts(carts):
    agent, control = lightmeta.load(carts / "memory.ckpt"), lightmeta.load(carts / "control.ckpt")
    strong, even, weak = (pushed(agent, reach) for reach in (2.5, 1, 0.4))
    assert (
        strong["gain"]["mean"] > weak["gain"]["mean"] + 0.7
        and weak["mass"]["mean"] > strong["mass"]["mean"] + 0.7
    )
    # The prior's spreads are 0.57 and 3.46. A ratio of 1 leaves the whole range open.
    assert even["gain"]["std"] > 0.33 and even["colour"]["std"] == pytest.approx(3.46, rel=0.15)
    assert type(even["gain"]["mean"]) is float
    assert pushed(control, 2.5) == pushed(control, 0.4)
    assert control.task_estimate["gain"] == pytest.approx({"mean": 1.82, "std": 0.57}, abs=0.1)


@pytest.mark.slow
@pytest.mark.xdist_group("carts")
def test_the_onnx_model_has_the_estimate_and_no_reward(carts):
    lightmeta.export(carts / "memory.ckpt", "agent.onnx")
    session, agent = (
        onnxruntime.InferenceSession("agent.onnx"),
        lightmeta.load(carts / "memory.ckpt", num_envs=2),
    )
    inputs = {each.name: np.zeros((2, *each.shape[1:]), np.float32) for each in session.get_inputs()}
    assert "reward" not in inputs and not agent.needs_reward
    inputs["episode_start"], place = np.zeros(2, bool), np.zeros((2, 1), np.float32)
    for _ in range(3):
        wanted = ["action", "next_memory", "task_estimate.gain.mean", "task_estimate.mass.std"]
        action, inputs["memory"], mean, std = session.run(
            wanted, inputs | {"observation": place, "arrival": place}
        )
        estimate = agent.task_estimate
        np.testing.assert_allclose(
            [mean, std], [estimate["gain"]["mean"], estimate["mass"]["std"]], atol=1e-3
        )
        np.testing.assert_allclose(action, agent.act(place), atol=1e-4)
        place = place + np.float32([[0.5], [2]]) * action
        agent.observe(None, place, [False] * 2, [False] * 2)


@pytest.mark.parametrize("case", REMEMBERING)
@pytest.mark.parametrize("hidden", [True, False])
def test_each_method_with_a_memory_estimates_its_task_and_can_do_without_rewards(case, hidden):
    name, _, settings = CASES[case]
    data = small_data("PointRobot", hide_reward=hidden, episodes_per_trial=2)
    model = getattr(lightmeta, name)(data.spec, **settings)
    fit(model, data, 96).save_checkpoint("agent.ckpt", weights_only=True)
    agent = lightmeta.load("agent.ckpt")
    assert {part: value.shape for part, value in agent.task_estimate["goal"].items()} == {
        "mean": (2,),
        "std": (2,),
    }

    trials, inner = some_trials(model, data)[:4], model.remembering_agent()
    other = dataclasses.replace(trials, reward=trials.reward + 1)
    first, second = (knowledge(inner, [*relive(inner, each)][-1]) for each in (trials, other))
    assert torch.equal(first, second) == hidden
    agent.act([0, 0])
    if hidden:
        agent.observe(None, [0, 0], False, False)
    else:
        with pytest.raises(ConfigError, match="hide_reward"):
            agent.observe(None, [0, 0], False, False)


def test_an_agent_that_only_plans_for_a_goal_in_view_estimates_nothing():
    fit(*make("tdm", planner=planners.Subgoals()), 600).save_checkpoint("agent.ckpt", weights_only=True)
    agent = lightmeta.load("agent.ckpt")
    assert "waypoints" in agent.belief and agent.task_estimate == {}


def test_a_hidden_reward_is_still_what_a_decoder_learns():
    spec = small_data("toys:TwoSides", hide_reward=True).spec
    model, steps = lightmeta.VariBAD(spec), steps_of((1, 2), reward=[[3, 4]])
    decoder = model.vae.decoder(nn.GaussianRewardDecoder)
    assert decoder.labels(steps, decoder._seen(steps, model.normalizer)).flatten().tolist() == [3, 4]
    assert not model.normalizer.step_features(steps).reward.any()


def test_the_probe_changes_nothing_that_is_learned_and_resumes_exactly():
    (plain, data), (probed, same), (resumed, again) = (make("rl2") for _ in range(3))
    for model, own, callbacks in [(plain, data, []), (probed, same, [SaveAt(6)])]:
        torch.manual_seed(1)
        fit(model, own, 300, callbacks=callbacks)
    trainer(300, limit_val_batches=0).fit(resumed, again, ckpt_path="middle.ckpt")
    assert same_weights(plain, probed) and same_weights(plain.task_probe(), resumed.task_probe())


def test_without_a_memory_there_is_no_estimate():
    data = small_data("PointRobot")
    fit(lightmeta.PPO(data.spec), data, 100).save_checkpoint("agent.ckpt")
    assert lightmeta.load("agent.ckpt").task_estimate == {}
