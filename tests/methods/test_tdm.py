import dataclasses
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import lightmeta
from lightmeta import MPC, TDM, ConfigError, Field, nn, planners
from lightmeta.cli import main
from lightmeta.methods.tdm import GoalBatch
from support import fit, make, refusal, result, returns_after, small_data, steps_of, trainer

QUICK = {
    "learning_rate": 5e-3,
    "warmup_steps": 1600,
    "updates_per_step": 0.15,
    "batch_size": 128,
    "target_rate": 0.05,
}


def constant(network, values):
    """Each member gives its row of ``values``."""
    with torch.no_grad():
        network.layers[-1].weight.zero_()
        network.layers[-1].bias.copy_(tensor(values).unsqueeze(1))


def batch_of(steps_left, terminated):
    state, arrival, goal = (
        tensor([row] * len(steps_left)) for row in ([0.0] * 4, [0.1, 0] * 2, [0.15, -0.5])
    )
    return GoalBatch(state, goal, arrival, tensor(terminated), goal, tensor(steps_left))


def test_the_distance_target_and_losses():
    model = TDM(small_data("GoalPoint").spec, temperature=0)
    constant(model.target_critic.network, [[0.2, -0.2], [0.0, -0.4]])
    batch = batch_of([0.0, 3, 3], [0.0, 1, 0])
    arrived, foreseen = [-0.05, -0.5, 0.05, -0.5], [-0.15, -0.3, -0.05, -0.2]
    assert_close(model.critic_target(batch), tensor([arrived, arrived, foreseen]))

    constant(model.critic.network, [[0.2, 0.0]] * 2)
    batch = batch_of([0.0], [0.0])
    features = model.space.features(batch.state, batch.goal, batch.steps_left)
    # Q is right, but f lies on the wrong side of the goal.
    assert model.critic_loss(batch, features).item() == pytest.approx(0.1**2 / 4)
    assert model.actor_loss(batch, features).item() == pytest.approx(0.55)
    model.critic.prediction_weight = 0
    assert model.critic_loss(batch, features).item() == pytest.approx(0)


@pytest.mark.parametrize(("radius", "reached"), [(0.5, 0), (0.51, 1)])
def test_the_reachability_target(radius, reached):
    model = TDM(small_data("GoalPoint").spec, critic=nn.ReachabilityCritic(), goal_radius=radius)
    constant(model.target_critic.network, [[0.0], [3.0]])
    assert model.critic_target(batch_of([0.0, 3, 3], [0.0, 1, 0])).flatten().tolist() == [
        reached,
        reached,
        0.5,
    ]


def test_relabelling_mixes_three_kinds_of_goal():
    data = small_data("GoalPoint")
    model = TDM(data.spec, future_share=0.5, nearby_share=0.3, batch_size=20_000, max_steps_left=3)
    fit(model, data, 16)
    batch, stored = model.sample_batch(), model.replay.sample_steps(2000)

    def share_among(points):
        return (batch.goal.unsqueeze(1) == points.unique(dim=0)).all(-1).any(-1).float().mean().item()

    assert share_among(stored.observation[:, 2:4]) == pytest.approx(0.2, abs=0.02)
    # A step now and then borrows its own offset.
    assert 0.48 < share_among(stored.next_observation[:, :2]) < 0.54
    assert batch.steps_left.long().bincount().tolist() == pytest.approx([5000] * 4, rel=0.06)


def test_a_waypoint_moves_only_what_repeats_the_achieved_goal():
    space = TDM(small_data("GoalPoint").spec).space
    seen = torch.rand(1, 9, 6)
    seen[..., 5] = seen[..., 0]
    space.update(steps_of((1, 9), next_observation=seen), torch.clone, scales=True)
    assert space.moved_to(tensor([1.0, 2, 3, 1]), tensor([7.0, 8])).tolist() == [7, 8, 3, 7]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    data = lightmeta.TaskDataModule("GoalPoint", num_envs=16, test_tasks=16, test_trials=16)
    model = TDM(
        data.spec,
        max_steps_left=4,
        landmarks=128,
        learning_rate_decay_steps=12_000,
        planner=planners.GoalChooser(),
        **QUICK,
    )
    fit(model, data, 12_000).save_checkpoint(path := tmp_path_factory.mktemp("tdm") / "agent.ckpt")
    return path


@pytest.mark.xdist_group("tdm")
def test_it_learns_the_closed_form_of_q(checkpoint):
    model = TDM.load_from_checkpoint(checkpoint).goal_model()
    point, action, offset = 2 * torch.rand(3, 1000, 2) - 1
    point, goal = 0.5 * point, 0.5 * (point + offset)
    for steps_left in (0, 2, 4):
        exact = -((goal - point - 0.1 * action).abs() - 0.1 * steps_left).clamp(min=0).sum(-1)
        learned = -(model.predict(point.repeat(1, 2), action, goal, steps_left) - goal).abs().sum(-1)
        assert (learned - exact).abs().mean() < 0.05


@pytest.mark.xdist_group("tdm")
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--planner=null"],
        [
            "--planner=GradientSearch",
            "--planner.horizon=1",
            "--planner.iterations=3",
            "--planner.candidates=4",
        ],
        ["--planner=RandomShooting", "--planner.horizon=2", "--planner.candidates=32"],
        ["--planner=ImplicitShooting", "--planner.horizon=1", "--planner.candidates=64"],
        ["--planner=Collocation", "--planner.stride=5", "--planner.iterations=4", "--planner.tolerance=0.2"],
        ["--planner=GoalSampling"],
        ["--planner=Subgoals", "--planner.margin=1"],
        ["--planner=GraphSearch", "--planner.margin=1"],
    ],
    ids=lambda flags: flags[0] if flags else "its own chooser",
)
def test_every_planner_reaches_goals_through_the_learned_model(checkpoint, flags, monkeypatch):
    monkeypatch.setattr("lightmeta.callbacks.Pictures.on_test_end", lambda *_: None)
    main(["test", f"--ckpt_path={checkpoint}", "--out=scores", *flags])
    assert result(Path("scores"))["success_rate"] >= 0.85 and result(Path("scores"))["env_steps"] == 12_000


@pytest.mark.parametrize(
    ("future_share", "steps", "bounds"), [(0.8, 10_000, (0.7, 1)), (0.0, 10_000, (0, 0.4))]
)
def test_reachability_is_learned_only_with_hindsight(future_share, steps, bounds):
    tasks = [{"start": [0, 0], "goal": [0.3 * np.cos(turn), 0.3 * np.sin(turn)]} for turn in range(20)]
    # In training, the env's goal is out of reach.
    data = {
        "train_tasks": [{"start": [0, 0], "goal": [1, 1]}],
        "test_tasks": tasks,
        "episode_steps": 5,
        "test_trials": 20,
        "num_envs": 64,
    }
    settings = {
        "critic": nn.ReachabilityCritic(),
        "max_steps_left": 4,
        "temperature": 0.02,
        "landmarks": 2,
        "exploration_noise": 1.0,
    }
    model, _ = returns_after(
        TDM,
        "GoalPoint",
        steps,
        data,
        future_share=future_share,
        warmup_stickiness=0.7,
        **settings,
        **QUICK | {"updates_per_step": 0.08},
    )
    assert bounds[0] <= model.summary("test")["success_rate"] <= bounds[1]


@pytest.mark.parametrize(
    ("case", "planner"),
    [
        ("tdm", planners.GradientSearch(horizon=1, iterations=2)),
        ("tdm", planners.Collocation(iterations=2, actions="free")),
        ("tdm", planners.Collocation(iterations=2, optimizer="adam", stride=2)),
        ("mpc", planners.GradientSearch(horizon=2, iterations=2)),
        ("rssm", planners.GradientSearch(horizon=2, iterations=2)),
    ],
)
def test_gradient_planners_work_in_fit_test_and_load(case, planner):
    model, data = make(case, planner=planner)
    fitted = trainer(80, limit_val_batches=1)
    fitted.fit(model, data)
    fitted.test(model, data, verbose=False)
    assert np.isfinite([model.summary(split)["return"] for split in ("val", "test")]).all()
    assert all(weight.grad is None for weight in model.parameters())
    fitted.save_checkpoint("agent.ckpt")
    observation = data.family.observation_space.sample()
    action = lightmeta.load("agent.ckpt", seed=0).act(observation)
    with torch.inference_mode():
        assert np.array_equal(lightmeta.load("agent.ckpt", seed=0).act(observation), action) and action.any()


def test_an_unmodified_robotics_env_trains():
    pytest.importorskip("gymnasium_robotics")
    data = small_data("gymnasium_robotics:PointMaze_Open-v3")
    model = TDM(data.spec, warmup_steps=0, updates_per_step=0.2, batch_size=8)
    fit(model, data, 32).save_checkpoint("agent.ckpt")
    env = gymnasium.make("PointMaze_Open-v3")
    assert env.action_space.contains(lightmeta.load("agent.ckpt").act(env.reset(seed=0)[0]))
    assert (model.space.mismatches == 0).nonzero().tolist() == [[0, 0], [0, 2], [1, 1], [1, 3]]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--data.env=PointRobot"], "env must show its goal for TDM"),
        (["--data.env_kwargs={image_size: 16}"], "SkewFit takes both"),
        (["--model.critic=ReachabilityCritic", "--model.planner=Collocation"], "only a DistanceCritic"),
        (["--model.planner=Subgoals", "--model.planner.stride=12"], "max_steps_left allows only 11"),
        (
            ["--model.planner=Collocation", "--model.planner.stride=2", "--model.planner.actions=free"],
            "stride of 1",
        ),
        (["--model.cost_weights=[1]"], "a goal has 2"),
        (["--model.cost_weights=[0, 0]"], "all 0"),
        (["--model.planner.horizon=1"], "Name one first, with --model.planner=NAME"),
        (["--model.planner=GoalPlanner"], "more than a base"),
        (["--model.planner=Graphsearch"], "Did you mean GraphSearch?"),
        (["--model.discount=0.9"], "not a setting of TDM. --print_config"),
        (["--model.nearby_share=0.5"], "sum to at most 1"),
    ],
)
def test_impossible_settings_are_refused(flags, cause, capsys):
    assert cause in refusal(capsys, "fit", "--config=tdm.yaml", *flags)


@pytest.mark.xdist_group("tdm")
def test_a_planner_that_cannot_be_swapped_in_is_refused(checkpoint, capsys):
    assert "needs training" in refusal(
        capsys, "test", f"--ckpt_path={checkpoint}", "--planner=DistilledSearch"
    )
    fit(*make("sac"), 8).save_checkpoint("sac.ckpt")
    assert "cannot plan" in refusal(capsys, "test", "--ckpt_path=sac.ckpt", "--planner=CEM")
    Path("planner.yaml").write_text("planner: {class_path: CEM}")
    assert "cannot plan" in refusal(capsys, "test", "--ckpt_path=sac.ckpt", "--config=planner.yaml")
    with pytest.raises(lightmeta.CheckpointError, match=r"holds a TDM.*planer"):
        lightmeta.load(checkpoint, planer=None)


@pytest.mark.xdist_group("tdm")
def test_a_radius_in_other_units_is_pointed_out(checkpoint, recwarn):
    lightmeta.load(checkpoint, cost_weights=np.ones(2))
    lightmeta.load(checkpoint, goal_radius=100, planner=None)
    assert not recwarn
    for radius, cause in [(0.001, "tiny beside"), (100, "larger than")]:
        with pytest.warns(UserWarning, match=cause):
            lightmeta.load(checkpoint, goal_radius=radius)


def test_further_keys_of_a_goal_env_belong_to_the_state():
    spec = small_data("GoalPoint").spec
    spec = dataclasses.replace(
        spec, observation_fields=(*spec.observation_fields, Field(name="wind", shape=(1,)))
    )
    observation = torch.arange(7.0).unsqueeze(0)
    assert TDM(spec).space.state(observation).tolist() == [[0, 1, 4, 5, 6]]
    skew_fit = lightmeta.SkewFit(spec, normalize_observations=False).agent()
    assert skew_fit.numbers(observation).tolist() == [[4, 5, 6]]
    assert MPC(spec).planning_reward(observation, torch.zeros(1)).item() == pytest.approx(-(8**0.5))


def test_a_run_that_ends_in_its_warm_up_says_so(capsys):
    few = [f"--data.{key}=2" for key in ("num_envs", "test_tasks", "test_trials", "val_trials")]
    main(["fit", "--config=tdm.yaml", "--total_steps=100", "--model.warmup_steps=3000", *few])
    assert "ended within model.warmup_steps" in capsys.readouterr().out


@pytest.mark.parametrize(("updates_per_step", "bounds"), [(0.3, (0.9, 1)), (1e-6, (0, 0.4))])
def test_mpc_reaches_goals_only_once_it_has_learned(updates_per_step, bounds):
    data = {"test_tasks": 20, "test_trials": 20, "episode_steps": 25}
    settings = {
        "planner": planners.CEM(horizon=3, candidates=32, elites=4, iterations=2),
        "learning_rate": 5e-3,
    }
    model, _ = returns_after(MPC, "GoalPoint", 2000, data, updates_per_step=updates_per_step, **settings)
    assert bounds[0] <= model.summary("test")["success_rate"] <= bounds[1]


@torch.no_grad()
def test_mpc_sums_rewards_for_as_long_as_the_episode_may_last():
    model = MPC(small_data("toys:Slide").spec, discount=0.8, normalize_observations=False)
    model.dynamics.network[-1].weight.zero_()
    model.dynamics.network[-1].bias[-2:] = tensor([2.0, 0])
    score = model.score(
        torch.zeros(1, model.spec.observation_size), torch.zeros(1, 1, 3, model.spec.action_size)
    )
    assert score.item() == pytest.approx(2 * (1 + 0.4 + 0.16))
    with pytest.raises(ConfigError, match="needs continuous actions"):
        MPC(small_data("toys:Chain").spec, planner=planners.GradientSearch())
