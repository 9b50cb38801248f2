"""A stranger's env, as it is: wrappers, episodes without a limit, images, and what the env itself needs."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import lightmeta
from lightmeta import ConfigError, TaskDataModule, TrainingError, nn
from lightmeta.agents.base import RandomAgent
from lightmeta.catalog import shipped_configs
from lightmeta.cli import main
from lightmeta.deploy.agent import DeployedAgent
from lightmeta.envs.adapters.group import mask_of
from lightmeta.runs.configs.files import read_config
from strangers import Console, Lasting, Quiz, Rig, Shared, Signal, make_quiz
from support import (
    CASES,
    TESTS,
    SaveAt,
    fit,
    python,
    refusal,
    result,
    returns_after,
    same_weights,
    small_data,
    trainer,
)

POPGYM = [
    *("Autoencode", "Battleship", "Concentration", "CountRecall", "HigherLower", "MineSweeper"),
    *("MultiarmedBandit", "NoisyPositionOnlyCartPole", "NoisyPositionOnlyPendulum", "PositionOnlyCartPole"),
    *("PositionOnlyPendulum", "RepeatFirst", "RepeatPrevious", "VelocityOnlyCartpole"),
]
MEMORY = "minigrid:MiniGrid-MemoryS7-v0"
OUTSIDE = {
    **{name: {"env": f"popgym:popgym-{name}Easy-v0"} for name in POPGYM},
    **{name: {"env": name} for name in ("Blackjack-v1", "CliffWalking-v1", "Taxi-v4")},
    "Memory-hidden": {"env": MEMORY, "hide": ["mission"]},
    "Memory-wrapped": {"env": MEMORY, "wrappers": ["minigrid.wrappers:ImgObsWrapper"]},
}
RUN = Path("runs/default/seed-0")
CHECKPOINT = RUN / "checkpoints/last.ckpt"


def play(data):
    return data.evaluation_trials(RandomAgent(data.spec))


def assert_deploys(data, steps=12):
    """The loaded agent and the ONNX model take the same legal actions in the env itself."""
    env, agent = TaskDataModule(**data).family.make(), lightmeta.load(CHECKPOINT)
    session, spec = onnxruntime.InferenceSession("agent.onnx"), agent.spec
    inputs = {each.name: each for each in session.get_inputs()}
    types = {"tensor(float)": "float32", "tensor(double)": "float64"}
    feed = {"memory": np.zeros(inputs["memory"].shape[1]), "noise": [0], "reward": 0, "episode_start": True}
    arrival, info = observation, _ = env.reset(seed=0)
    for _ in range(steps):
        mask = mask_of(env, info)
        for name, value in {"observation": observation, "arrival": arrival}.items():
            for field in spec.observation_fields:
                feed[".".join(filter(None, [name, field.name]))] = spec.observations.pick(value, field)
        feed |= {} if mask is None else {"action_mask": mask}
        typed = {k: np.array([v], types.get(inputs[k].type, inputs[k].type[7:-1])) for k, v in feed.items()}
        outputs = dict(
            zip([each.name for each in session.get_outputs()], session.run(None, typed), strict=True)
        )
        action = agent.act(observation, action_mask=mask)
        assert env.action_space.contains(action) and (mask is None or mask[action])
        for field in spec.actions.fields:
            exported = outputs[".".join(filter(None, ["action", field.name]))][0]
            np.testing.assert_allclose(exported, spec.actions.pick(action, field), atol=1e-4)
        arrival, reward, terminated, truncated, info = env.step(action)
        agent.observe(reward, arrival, terminated, truncated)
        observation, info = env.reset() if terminated or truncated else (arrival, info)
        feed |= {
            "memory": outputs["next_memory"][0],
            "reward": reward,
            "episode_start": terminated or truncated,
        }


def commands(data):
    Path("mine.yaml").write_text(json.dumps({"data": data}))
    return [
        ["fit", "--config=default.yaml", "--config=mine.yaml", "--total_steps=1"],
        ["test", f"--ckpt_path={CHECKPOINT}", "--out=again"],
        ["export", f"--ckpt_path={CHECKPOINT}", "--out=agent.onnx"],
    ]


@pytest.mark.parametrize(
    "name", ["MineSweeper", "Blackjack-v1", "Taxi-v4", "Memory-hidden", "Memory-wrapped"]
)
def test_one_env_of_each_kind_trains_and_acts(name):
    data = TaskDataModule(**OUTSIDE[name], num_envs=2, test_trials=2)
    fit(model := lightmeta.RL2(data.spec, hidden_sizes=[8]), data, 1).save_checkpoint("agent.ckpt")
    env = data.family.make()
    observation, info = env.reset(seed=0)
    action = lightmeta.load("agent.ckpt").act(observation, action_mask=info.get("action_mask"))
    assert model.updates and env.action_space.contains(action)
    assert data.spec.has_action_mask == (name == "Taxi-v4") != data.spec.open_ended


@pytest.mark.slow
def test_a_function_with_nested_spaces_goes_through_every_command():
    limit = {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 3}}
    data = {"env": "strangers:make_quiz", "hide": ["note", "heat.0"], "wrappers": [limit], "num_envs": 4}
    for command in commands(data):
        main(command)
    assert result(Path("again"))["returns_by_episode"] == result(RUN)["returns_by_episode"]
    assert result(RUN)["env_steps"] == 12 and "episode_cap" not in result(RUN)
    assert_deploys(data)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder / "dist", TESTS.parent)
    python("-m", "pip", "install", "--no-deps", "--target", folder / "site", *(folder / "dist").iterdir())
    return folder / "site"


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTSIDE)
def test_an_outside_env_needs_no_setting_in_an_installed_wheel(name, installed):
    script = f"import lightmeta.cli as c\nassert c.__file__.startswith({str(installed)!r})\n"
    script += "".join(f"c.main({command})\n" for command in commands(OUTSIDE[name]))
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(installed)}, check=True
    )
    assert result(Path("again"))["returns_by_episode"] == result(RUN)["returns_by_episode"]
    assert_deploys(OUTSIDE[name])


@pytest.mark.parametrize(
    "env", [Console, make_quiz, functools.partial(Console, blind=False), lambda: Console()]
)
def test_any_callable_makes_the_env(env):
    named = small_data("strangers:Console", hide=["note"])
    assert torch.equal(play(small_data(env, hide=["note"]))["observation"], play(named)["observation"])


def test_a_checkpoint_names_a_callable_that_can_be_imported():
    named, lost = (small_data(env, hide=["note"]).recipe() for env in (make_quiz, lambda: Console()))
    assert (named["init_args"]["env"], named["omitted"], lost["omitted"]) == (
        "strangers:make_quiz",
        [],
        ["env"],
    )


def test_wrappers_apply_innermost_first_also_around_a_built_in_family():
    wrappers = [
        {"gymnasium.wrappers:ClipReward": {"min_reward": 3, "max_reward": 4}},
        functools.partial(gymnasium.wrappers.TransformReward, func=lambda reward: 2 * reward),
    ]
    for env in (Quiz, "PointRobot"):
        assert play(small_data(env, wrappers=wrappers))["reward"].unique().tolist() == [6]


def test_hiding_part_of_a_batched_family():
    whole, part = (play(small_data("PointRobot", hide=hide)) for hide in (None, [0]))
    assert torch.equal(part["next_observation"], whole["next_observation"][..., 1:])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wrappers": ["TimeLimit"]}, "wrappers has 'TimeLimit', but takes module:Class"),
        ({"wrappers": ["nowhere:Thing"]}, "wrappers has nowhere:Thing, which cannot be loaded"),
        ({"wrappers": ["gymnasium.wrappers:Limit"]}, "no such class"),
        ({"wrappers": ["gymnasium.wrappers:TimeLimit"]}, "TimeLimit, which cannot wrap.*max_episode_steps"),
        (
            {"wrappers": ["gymnasium.wrappers:NormalizeObservation"]},
            "no checkpoint.*model.normalize_observations",
        ),
        ({"env": lambda: gymnasium.wrappers.NormalizeReward(Quiz())}, "model.normalize_returns"),
        ({"env": Quiz()}, "a class or function that makes an env, but is a Quiz"),
        ({"env": lambda: 3}, "must give a gymnasium.Env, but gave a int"),
        ({"env": MEMORY}, r"observation\['mission'\].*data.hide: \[mission\]"),
        ({"num_envs": 10**9}, "num_envs must be at most"),
        ({"episode_steps": 10**9}, "episode_steps must be at most"),
        ({"test_tasks": 10**9}, "test_tasks must be at most"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        TaskDataModule(**{"env": "Pendulum-v1"} | settings)


def test_an_env_that_ends_its_own_episodes_is_not_cut():
    data = TaskDataModule(Lasting, env_kwargs={"steps": 1500}, num_envs=1, test_trials=1)
    trials = play(data)
    assert trials.shape == (1, 1500) and trials["terminated"][0, -1] and not trials["truncated"].any()
    assert trials["next_observation"][0, :, 0].tolist() == list(range(1, 1501))


def test_the_cap_is_a_truncation_that_is_stated_and_counted(monkeypatch, capsys):
    monkeypatch.setattr("lightmeta.envs.family.EPISODE_CAP", 7)
    flags = ["--data.env=strangers:Lasting", "--data.env_kwargs={steps: [7, 99]}", "--data.test_trials=16"]
    with pytest.warns(UserWarning, match="cut after 7 steps"):
        main(["fit", "--config=ppo.yaml", *flags, "--data.num_envs=16", "--total_steps=1"])
    cut = play(TaskDataModule(Lasting, env_kwargs={"steps": [7, 99]}, test_trials=16))
    assert torch.equal(cut["truncated"][:, -1], torch.ones(16, dtype=torch.bool))
    reached, output = int((~cut["terminated"][:, -1]).sum()), capsys.readouterr().out
    cap = result(Path("runs/ppo/seed-0"))["episode_cap"]
    assert (cap["steps"], cap["test"], cap["train"]["episodes"]) == (
        7,
        {"reached": reached, "episodes": 16},
        16,
    )
    assert (
        0 < reached < 16 and "lasts 7 steps is cut" in output and f"{reached} of 16 test episodes" in output
    )


@pytest.mark.parametrize("case", ["rl2", "recurrent-sac", "varibad-sac", "pearl", "dreamer-discrete"])
def test_the_cap_changes_no_size_and_no_count_until_it_is_reached(case):
    def sizes(cap):
        torch.manual_seed(0)
        name, _, settings = CASES[case]
        data = small_data("Blackjack-v1", episode_steps=cap)
        fit(
            model := getattr(lightmeta, name)(
                data.spec,
                **settings | {"replay_capacity": 1000} if "replay_capacity" in settings else settings,
            ),
            data,
            60,
        )
        held = model.rollout["valid"] if case == "rl2" else model.replay.sample_trials(3).valid
        return model.updates, model.env_steps, held.shape

    assert sizes(1000) == sizes(20) and sizes(1000)[2][1] < 8


@pytest.mark.parametrize("case", ["ppo", "rl2", "recurrent-sac"])
def test_growing_episodes_resume_exactly_and_capture_changes_nothing(case):
    def run(checkpoint=None, **overrides):
        torch.manual_seed(0)
        name, _, settings = CASES[case]
        data = small_data(Lasting, env_kwargs={"steps": [1, 2, 3, 5, 9, 20]}, episode_steps=None, num_envs=2)
        model = getattr(lightmeta, name)(data.spec, **settings | overrides)
        trainer(250, [] if checkpoint else [SaveAt(9)], limit_val_batches=0).fit(
            model, data, ckpt_path=checkpoint
        )
        return model

    eager, captured = run(capture=False), run()
    assert same_weights(captured, run("middle.ckpt"))
    # Only the learning rate differs: a float32 tensor, in place of a float.
    torch.testing.assert_close(captured.state_dict(), eager.state_dict())


def test_rl2_learns_a_long_trial_in_windows_with_the_features_that_it_acted_on():
    data = small_data(Lasting, env_kwargs={"steps": [3, 22]}, episode_steps=None)
    model, ratios = lightmeta.RL2(data.spec, batch_size=10, window_steps=5, learning_rate=1e-12), []
    model.actor.network[-1].weight.data.normal_()

    def actor_loss(batch, log_prob):
        ratios.append((log_prob - batch.log_prob) * batch.valid)
        return log_prob.mean()

    model.actor_loss = actor_loss
    fit(model, data, 1)
    held = model.rollout
    assert held["valid"].shape[1] == 5 and held["valid"].sum() == model.env_steps > 22
    assert torch.equal(held["clock"][held["valid"] > 0].float(), held["observation"][held["valid"] > 0][:, 0])
    assert torch.cat(ratios).abs().max() < 1e-5 and held["start"].any()


@pytest.mark.slow
@pytest.mark.parametrize("config", ["default", "ppo", "predictive-sac", "recurrent-sac", "varibad"])
def test_episodes_of_5000_steps_train_in_bounded_memory(config):
    flags = ["--data.env=strangers:Lasting", "--data.env_kwargs={steps: 5000}", "--data.test_trials=2"]
    flags += ["--data.num_envs=1", "--model.warmup_steps=4800"] * (
        replays := config not in ("ppo", "varibad")
    )
    # The config's own batches, which a plan for one step would shrink.
    flags += [f"--planned_steps={read_config(shipped_configs()[f'{config}.yaml'])['total_steps']}"]
    flags += [f"--config={config}.yaml", f"--total_steps={5000 if replays else 1}"]
    script = "import resource, sys, lightmeta.cli as c\nc.main(sys.argv[1:])\n"
    script += "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    peak = int(python("-c", script, "fit", *flags[-2:], *flags[:-2], timeout=900).stdout.split()[-1]) * 1024
    finished = result(Path(f"runs/{config}/seed-0"))
    assert finished["updates"] and finished["returns_by_episode"] == [5000] and peak < 2 * 2**30


@pytest.mark.parametrize(("env", "fresh"), [(Quiz, True), ("toys:TwoArms", False)])
def test_memory_outlasts_an_episode_only_where_there_are_tasks(env, fresh):
    spec = small_data(env).spec
    agent = DeployedAgent(lightmeta.RL2(spec).agent(), spec)
    observation = 0 if fresh else np.zeros(1)
    agent.act(observation)
    agent.observe(1, observation, True, False)
    agent.act(observation)
    assert agent.belief["summary"].any() != fresh


@pytest.mark.parametrize("case", ["ppo", "rl2", "varibad", "varibad-sac", "recurrent-sac", "vae"])
def test_every_network_reads_images_through_an_encoder_that_learns(case):
    name, _, settings = CASES[case]
    data = small_data("toys:Camera")
    model = getattr(lightmeta, name)(data.spec, **settings)
    before = {layer: layer.weight.clone() for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)}
    fit(model, data, 64)
    assert before and not any(torch.equal(layer.weight, weight) for layer, weight in before.items())
    inputs = [layer.in_features for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    assert max(inputs) < 6 * 8 * 3 and not any(isinstance(each, nn.FlatPixels) for each in model.modules())


@pytest.mark.parametrize(("brightness", "least", "most"), [(255, 3.8, 4), (2, 3.8, 4), (0, 1.5, 2.5)])
def test_rl2_learns_from_an_image_however_dim_unless_it_is_dark(brightness, least, most):
    settings = {"image_encoder": nn.ConvEncoder(channels=[4], size=4), "encoder": nn.GRUEncoder(size=4)}
    data = {"env_kwargs": {"brightness": brightness}}
    _, (value,) = returns_after(
        lightmeta.RL2, Signal, 1200, data, batch_size=64, discount=0.0, learning_rate=5e-3, **settings
    )
    assert least < value <= most


def test_one_copy_serves_a_run_from_start_to_end(capsys):
    flags = [
        "fit",
        "--config=ppo.yaml",
        "--data.env=strangers:Rig",
        "--total_steps=8",
        "--data.test_trials=3",
    ]
    main([*flags, "--data.num_envs=1"])
    assert Rig.open == 0 and result(Path("runs/ppo/seed-0"))["success_rate"] == 1
    assert "set data.num_envs to 1. OSError: The port is busy" in refusal(capsys, *flags)
    assert Rig.open == 0


def test_scores_do_not_depend_on_the_number_of_copies():
    one, many = (
        play(small_data(Lasting, env_kwargs={"steps": [1, 2, 4]}, num_envs=n, test_trials=7)) for n in (1, 5)
    )
    assert torch.equal(one["reward"], many["reward"]) and len(one["reward"].sum(1).unique()) == 3


@pytest.mark.parametrize("env", [functools.partial(Shared, 9), functools.cache(lambda: Quiz())])
def test_copies_that_share_a_simulator_are_refused(env):
    with pytest.raises(TrainingError, match=r"share a simulator.*data\.num_envs to 1"):
        play(small_data(env))
    assert play(small_data(env, num_envs=1))["valid"].all()


def test_an_env_that_exits_or_leaves_its_space_has_failed():
    class Quits(Quiz):
        def pay(self, action):
            return sys.exit() if self.time == 4 else 0.0

    class Strays(Quiz):
        def show(self):
            return self.time

    for env, message in [(Quits, "crashed in step.*SystemExit"), (Strays, "observation is 2, but its space")]:
        with pytest.raises(TrainingError, match=message):
            play(small_data(env))


def test_a_deployed_agent_notices_misuse():
    spec = small_data("toys:Slide").spec
    agent = DeployedAgent(lightmeta.RL2(spec).agent(), spec)
    with pytest.raises(ConfigError, match="observation holds a NaN"):
        agent.act([np.nan])
    agent.act([0.0])
    with pytest.raises(ConfigError, match="reward holds a NaN"):
        agent.observe(np.inf, [0.0], False, False)
    with pytest.warns(UserWarning, match=r"observe\(\) was not called"):
        agent.act([1.0])
    assert not agent.belief["summary"].any()
