"""Replaying an agent's step in collection."""

from types import SimpleNamespace

import pytest
import torch

import lightmeta
from lightmeta import nn
from lightmeta.agents import EpsilonZGreedy, ReactiveAgent
from lightmeta.data.overlap import Order
from lightmeta.data.replaying import ReplayedStep, frozen_agent
from lightmeta.training.recording import Recording
from support import fit, make, small_data

CPU = torch.device("cpu")


@pytest.fixture
def replays(monkeypatch):
    """The recording behind each replay."""
    calls, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: calls.append(self) or replay(self))
    return calls


def collected(model, data, replays, seed=0):
    torch.manual_seed(seed)
    tasks = data.tasks["val"][:1] * 4
    return data.collect(Order(model.collecting_agent(), data.spec, 4, tasks, [0] * 4, seed, replays), CPU)


def same(first, second):
    return all(torch.equal(first[name].nan_to_num(), second[name].nan_to_num()) for name in first.keys())  # noqa: SIM118


@pytest.mark.parametrize(
    ("method", "env", "settings"),
    [
        ("PPO", "strangers:Doors", {}),
        ("SAC", "strangers:Signal", {"warmup_stickiness": 0.5}),
        ("RL2", "strangers:Locks", {"encoder": nn.TransformerEncoder(size=4)}),
        ("VariBAD", "GridNavi", {}),
        ("PEARL", "toys:Wide", {"warmup_steps": 0, "step_latent": nn.StepLatent(refresh_steps=2)}),
        ("PredictiveSAC", "strangers:Board", {"warmup_steps": 0, "exploration": EpsilonZGreedy(epsilon=0.5)}),
    ],
)
def test_replayed_steps_give_the_same_trials_from_one_recording(replays, method, env, settings):
    data = small_data(env)
    model = getattr(lightmeta, method)(data.spec, normalize_observations=True, **settings)
    model.replay = SimpleNamespace(trial_steps=4)
    for seed in range(3):
        assert same(collected(model, data, True, seed), collected(model, data, False, seed))
        for weight in model.parameters():
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
    assert len(replays) >= 6 and len(set(replays)) == 1


def test_a_greedy_agent_is_recorded_again_once_its_critic_has_other_weights(replays):
    data = small_data("strangers:Quiz")
    model = lightmeta.DQN(data.spec, warmup_steps=0)
    model.policy.epsilon.zero_()
    for best in range(2):
        model.critic.network.layers[-1].bias = torch.nn.Parameter(99 * torch.eye(2)[best].view(1, 1, 2))
        assert collected(model, data, True)["action"][..., best].all()
    assert len(set(replays)) == 2


def test_no_code_of_the_users_is_recorded():
    class Mine(ReactiveAgent):
        pass

    model = lightmeta.DQN(small_data("strangers:Quiz").spec)
    assert frozen_agent(model.agent()) == frozen_agent(model.agent()) is not None
    assert frozen_agent(Mine(model.policy, model.normalizer)) is None
    model.policy.value, value = lambda *_: None, model.policy.value
    assert frozen_agent(model.agent()) is None
    model.policy.value = value
    model.critic.network.register_forward_hook(lambda *_: None)
    assert frozen_agent(model.agent()) is None
    assert frozen_agent(make("mpc")[0].agent()) is None


def test_results_may_be_the_inputs_under_other_names():
    step = ReplayedStep(lambda given: {"a": given["b"], "b": given["a"]})
    state = {"a": torch.zeros(1), "b": torch.ones(1)}
    assert [(state := step(state))["a"].item() for _ in range(5)] == [1, 0, 1, 0, 1]


def test_a_step_whose_replay_breaks_runs_as_it_is(monkeypatch):
    monkeypatch.setattr(Recording, "replay", lambda _: torch.rand(1).view(2))
    step = ReplayedStep(lambda given: {"a": torch.rand_like(given["a"])})
    torch.manual_seed(0)
    drawn = torch.cat([step({"a": torch.zeros(1)})["a"] for _ in range(3)])
    assert torch.equal(drawn, torch.rand(3, generator=torch.Generator().manual_seed(0)))


def test_a_step_that_reads_a_value_runs_as_it_is():
    step = ReplayedStep(lambda given: {"a": given["a"] * given["a"].item()})
    assert [step({"a": torch.tensor(value)})["a"].item() for value in (2.0, 3.0, 4.0)] == [4, 9, 16]


@pytest.mark.parametrize("capture", [None, False])
def test_a_fit_replays_its_agent_unless_capture_is_off(replays, capture):
    model, data = make("sac", capture=capture, warmup_steps=1000)
    fit(model, data, 100)
    # The recorder's check of itself replays twice.
    assert model.updates == 0 and (len(replays) > 10) == (capture is None)
