import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.vector.utils import batch_space

import documented
import lightmeta
from lightmeta import CheckpointError, ConfigError, nn
from lightmeta.agents.probing import knowledge
from lightmeta.cli import main
from lightmeta.data.online import evaluation_of
from lightmeta.deploy.exporting import _erfinv
from lightmeta.deploy.step import AgentStep
from lightmeta.planners import CEM
from lightmeta.runs.results import about_rewards
from support import ACTING, FRAMES, PLANNING, RELEASED, SKEWED, TESTS, fit, make, python, small_data

QUICK = ["predictive-sac", "varibad", "dqn", "tdm"]
ROWS = 5


def named(name, observation):
    parts = (
        {f"{name}.{key}": part for key, part in observation.items()}
        if isinstance(observation, dict)
        else {name: observation}
    )
    return {key: part.astype(np.float32) if part.dtype == np.float64 else part for key, part in parts.items()}


def record(space, monkeypatch):
    """Three episodes of ``lightmeta.load``'s agent, on random observations and rewards."""
    agent, rng, steps = lightmeta.load("agent.ckpt", num_envs=ROWS), np.random.default_rng(0), []
    space = batch_space(space, ROWS)
    space.seed(0)
    arrival, reward = space.sample(), np.zeros(ROWS, dtype=np.float32)
    for time in range(12):
        observation = space.sample() if time % 4 == 0 else arrival
        noise = rng.normal(size=(ROWS, 32)).astype(np.float32)
        monkeypatch.setattr(
            torch, "randn", lambda _, size, noise=noise, **kwargs: torch.tensor(noise[:, :size])
        )
        step = named("observation", observation) | named("arrival", arrival)
        step |= {
            "reward": reward,
            "episode_start": np.full(ROWS, time % 4 == 0),
            "action": agent.act(observation),
        }
        step |= {"out_of_range": agent.out_of_range} if agent.out_of_range is not None else {}
        step |= {f"belief.{name}": value for name, value in agent._agent.belief(agent._seen).items()}
        estimates = agent._probe(knowledge(agent._agent, agent._seen), agent._steps) if agent._probe else ()
        for part, values in zip(("mean", "std"), estimates, strict=False):
            step |= {
                f"task_estimate.{name}.{part}": each for name, each in agent.spec.split_task(values).items()
            }
        steps.append(step | {"noise": noise[:, : max(1, agent._agent.noise_size)]})
        arrival, reward = space.sample(), rng.normal(size=ROWS).astype(np.float32)
        agent.observe(reward, arrival, np.zeros(ROWS), np.full(ROWS, time % 4 == 3))
    return {
        key: np.stack(
            [np.asarray(step[key].tolist() if torch.is_tensor(step[key]) else step[key]) for step in steps]
        )
        for key in steps[0]
    }


@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        *(
            pytest.param(case, {}, marks=[] if case in QUICK else pytest.mark.slow, id=case)
            for case in ACTING
            if case not in PLANNING
        ),
        pytest.param(
            "dqn",
            {"critic": nn.QuantileCritic(fractions="iqn", risk="wang")},
            marks=pytest.mark.slow,
            id="wang",
        ),
        pytest.param(
            "rl2", {"encoder": nn.TransformerEncoder(size=4)}, marks=pytest.mark.slow, id="transformer"
        ),
        pytest.param("pearl", {"encoder": nn.SetAttentionEncoder(size=4)}, marks=pytest.mark.slow, id="set"),
        pytest.param("rl2", {"encoder": documented.Traces(size=4)}, id="own-memory"),
        pytest.param("recurrent-sac", {"encoder": nn.MeanMemory(size=4)}, marks=pytest.mark.slow, id="mean"),
        pytest.param("pearl", {"encoder": nn.MeanMemory(size=4)}, marks=pytest.mark.slow, id="mean-context"),
        pytest.param("rl2", {"encoder": nn.NoMemory()}, marks=pytest.mark.slow, id="no-memory"),
        pytest.param("pearl", {"encoder": nn.NoContext()}, marks=pytest.mark.slow, id="no-context"),
    ],
)
def test_onnx_runtime_reproduces_a_trial_without_torch(case, overrides, monkeypatch, capfd):
    model, data = make(case, **overrides)
    assert_exports(model, data, monkeypatch, capfd)


@pytest.mark.slow
@pytest.mark.parametrize(("vae", "channels"), [(nn.FrameVAE, []), (nn.ContextVAE, [2])])
def test_onnx_runtime_heads_for_goal_images(vae, channels, monkeypatch, capfd):
    data = small_data("UWall", env_kwargs={"image_size": 16})
    model = lightmeta.SkewFit(data.spec, vae=vae(channels=channels, **FRAMES), **SKEWED)
    assert_exports(model, data, monkeypatch, capfd)


@pytest.mark.parametrize(
    "name", ["predictive-sac", pytest.param("settings/auto-body", marks=pytest.mark.slow)]
)
def test_onnx_runtime_reproduces_an_earlier_default(name, monkeypatch):
    shutil.copy(RELEASED / f"format-2/{name}.ckpt", "agent.ckpt")
    data = lightmeta.TaskDataModule(**torch.load("agent.ckpt")["lightmeta"]["data"]["init_args"])
    main(["export", "--ckpt_path", "agent.ckpt", "--out", "agent.onnx"])
    np.savez("agent.npz", **record(data.family.observation_space, monkeypatch))
    python(TESTS / "onnx_player.py", "agent")


def assert_exports(model, data, monkeypatch, capfd):
    fit(model, data, 100).save_checkpoint("agent.ckpt", weights_only=True)
    capfd.readouterr()
    main(["export", "--ckpt_path", "agent.ckpt", "--out", "agent.onnx"])
    note = "The agent was trained without action masks, so the model has no action_mask input.\n"
    unmasked = bool(model.spec.actions.groups) and not model.spec.has_action_mask
    assert capfd.readouterr() == (f"Wrote agent.onnx\n{about_rewards(model.spec)}\n" + note * unmasked, "")
    assert str(Path(lightmeta.__file__).parent).encode() not in Path("agent.onnx").read_bytes()
    np.savez("agent.npz", **record(evaluation_of(data).family.observation_space, monkeypatch))
    python(TESTS / "onnx_player.py", "agent")


def test_the_stand_in_for_erfinv():
    values = torch.linspace(-0.999, 0.999, 101)
    torch.testing.assert_close(_erfinv(values), values.erfinv(), atol=1e-4, rtol=0)


def test_what_cannot_be_exported_is_explained(monkeypatch):
    model, data = make("rssm", planner=CEM(horizon=2, candidates=4, elites=2))
    fit(model, data, 40).save_checkpoint("agent.ckpt")
    with pytest.raises(CheckpointError, match="an agent that plans"):
        lightmeta.export("agent.ckpt", "agent.onnx")
    with pytest.raises(ConfigError, match=r"must end in \.onnx"):
        lightmeta.export("agent.ckpt", "agent.ckpt")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ConfigError, match="pip install onnx"):
        lightmeta.export("agent.ckpt", "agent.onnx")
    assert not Path("agent.onnx").exists()


@pytest.mark.parametrize("case", ["predictive-sac", "pearl", "sac"])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_faulty_reading_is_held_and_never_enters_the_memory(case, fault):
    model, _ = make(case)
    step = AgentStep(model.eval().agent(), model.spec)

    def play(*readings):
        """The last action and the agent's state, after observations and the rewards before them."""
        inputs = step.example_inputs(1)
        for observation, reward in readings:
            for name in (name for name in inputs if name.startswith(("observation", "arrival"))):
                inputs[name][:] = observation if inputs[name].is_floating_point() else 0
            inputs["reward"][:] = reward
            with torch.no_grad():
                action, inputs["memory"], *_ = step(*inputs.values())
            assert action.isfinite().all() and inputs["memory"].isfinite().all()
        state = dict(zip(step.initial, inputs["memory"].split(step.sizes, 1)[3:], strict=True))
        assert state.pop("clock", len(readings) - 1) == len(readings) - 1
        return action, torch.cat([action[:, :0], *state.values()], 1)

    sound = [(0.1, 0), (0.2, 1)]
    action, state = play(*sound)
    held, kept = play(*sound, (fault, 1))
    # The first reads the clock too.
    assert torch.equal(kept, state) and (case == "predictive-sac" or torch.equal(held, action))
    assert torch.equal(play(*sound, (fault, 1), (0.5, 1))[1], state)
    assert torch.equal(play(*sound, (0.5, fault))[1], state)
    assert not state.numel() or not torch.equal(play(*sound, (fault, 1), (0.5, 1), (0.7, 1))[1], state)
