"""The off-policy default: its targets, predictions, windows and exploration."""

from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import lightmeta
import toys
from lightmeta import PredictiveSAC, nn
from lightmeta.agents import Agent
from lightmeta.agents.exploration import StrayingAgent
from lightmeta.agents.stepping import advance
from lightmeta.cli import main
from lightmeta.errors import ConfigError
from lightmeta.functional.sequences import episode_clock
from lightmeta.nn.models.forecast import Forecast
from lightmeta.replay.priorities import PrioritizedReplay
from lightmeta.spaces import Field
from lightmeta.spec import Experience, Transitions
from support import fit, make, model_in, result, small_data, steps_of


def three_steps(env, terminated):
    """One trial of rewards 1, 2, 4, 8 and then padding, whose observations and summaries count the time."""
    spec = small_data(env).spec
    model, time = (
        PredictiveSAC(spec, discount=0.5, target_steps=3, prediction_weight=3, encoder=nn.NoMemory()),
        torch.arange(5.0).view(1, 5, 1),
    )
    trials = steps_of(
        (1, 5),
        action_size=spec.action_size,
        observation=time.expand(-1, -1, spec.observation_size),
        next_observation=time.expand(-1, -1, spec.observation_size) + 1,
        reward=[[1, 2, 4, 8, 99]],
        valid=[[1, 1, 1, 1, 0]],
        terminated=[[0, 0, 0, terminated, 0]],
    )
    summaries = torch.arange(6.0).view(1, 6, 1) + 10
    plain = model.trunk.transitions(trials, summaries[..., :0])
    return model, trials, plain, model.n_step_transitions(plain, trials.valid, summaries, torch.arange(4))


@pytest.mark.parametrize("terminated", [0, 1])
def test_a_target_sums_n_rewards_and_stops_at_the_trials_end(terminated):
    model, _, _, batch = three_steps("toys:TwoArms", terminated)
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([3, 6, 8, 8], [0.125, 0.125, 0.25, 0.5])
    assert batch.features[:, [0, -1]].tolist() == [[0, 10], [1, 11], [2, 12], [3, 13]]
    assert batch.next_features[:, [0, -1]].tolist() == [[3, 13], [4, 14], [4, 14], [4, 14]]
    last = model.target_critic.network.layers[-1]
    last.weight.zero_()
    last.bias.copy_(tensor([16.0, 0, 0]))
    target, weight = model.critic_target(batch)
    assert_close((target * weight).sum(-1), tensor([5.0, 6, 8, 8] if terminated else [5.0, 8, 12, 16]))


def test_a_target_waits_out_the_steps_that_an_early_end_gives_up():
    model, trials, _, _ = three_steps("toys:TwoArms", 0)
    trials.terminated[0, 1], trials.episode_start[0, 2] = 1, 1
    summaries = torch.zeros(1, 6, 1)
    plain = model.trunk.transitions(trials, summaries[..., :0], longest=4)
    batch = model.n_step_transitions(plain, trials.valid, summaries, torch.arange(4))
    assert batch.reward.tolist() == [1 + 1 + 1 / 4, 2 + (2 + 2) / 4, 8, 8]
    assert batch.terminated.tolist() == [0.75, 0.75, 0, 0]


def test_dueling_values_are_the_states_plus_centred_advantages():
    critic = nn.QCritic(members=1, dueling=True).built(1, small_data("toys:TwoArms").spec, [])
    critic.network.layers[-1].bias.data.copy_(tensor([10.0, 1, 3]))
    assert critic.value(torch.zeros(1, 1), None).tolist() == [[9, 11]]


@pytest.mark.parametrize(("env", "expected"), [("toys:Chain", 1), ("toys:TwoArms", (1 + 4 + 16 + 64) / 4)])
def test_only_with_tasks_does_a_summary_predict_the_whole_trial(env, expected):
    model, trials, plain, batch = three_steps(env, 0)
    for weight in model.reward_predictor.parameters():
        weight.data.zero_()
    first = torch.zeros(20_000, dtype=torch.long)
    seen, batch = model.normalizer.step_features(trials), batch.map(lambda column: column[first])
    loss = model.prediction_losses(plain, trials, seen, batch, first)["reward_loss"]
    assert loss.item() == pytest.approx(3 * expected, rel=0.03)


def test_a_forecast_covers_the_measured_columns_until_the_episode_ends():
    spec = replace(small_data("toys:TwoSides").spec, observation_fields=(Field(shape=(2,)),))
    forecast, time = Forecast(1, spec, 4), torch.arange(6.0).view(1, 6, 1)
    for weight in forecast.parameters():
        weight.data.zero_()
    readings = torch.cat([time + 0.5, 100 * time], -1)
    trials = steps_of((1, 6), observation=readings, episode_start=[[1, 0, 0, 1, 0, 0]], valid=[[1] * 5 + [0]])

    def loss(step):
        return forecast.loss(torch.zeros(1, 1), trials, readings + 0.5, tensor([step])).item()

    assert loss(0) == 0
    forecast.notice(trials, lambda counts: counts)
    assert [8 * loss(step) for step in (0, 2, 3)] == [1 + 4 + 9, 9, 16 + 25]


def test_only_an_env_with_vectors_and_without_tasks_is_forecast():
    envs = ["Pendulum-v1", "toys:TwoSides", "FrozenLake-v1"]
    assert [bool(PredictiveSAC(small_data(env).spec).forecast) for env in envs] == [True, False, False]


def test_a_window_knows_the_time_within_its_episode():
    starts, replay = (
        [[1, 0, 0, 1, 0, 0, 0, 0]],
        PrioritizedReplay(small_data("toys:TwoArms").spec, 100, torch.device("cpu")),
    )
    replay.add(
        steps_of((1, 8), 1, 2, 1, episode_start=starts, reward=episode_clock(tensor(starts))), tensor([0])
    )
    windows, clock = replay.sample_runs(200, 3)
    assert torch.equal(clock, windows.reward.long()) and set(clock[:, 0].tolist()) == {0, 1, 2}


class Steady(Agent):
    def act(self, state, observation, *, deterministic):
        return torch.full_like(observation[:, :1], 5.0)


def test_each_trial_strays_by_its_own_log_uniform_chance():
    spec = small_data("toys:TwoSides").spec
    agent = StrayingAgent(Steady(), spec, 0.01, 0.1, 0.8)
    state = agent.initial_state(40_000, torch.device("cpu"))
    assert state["stray_chance"].median().item() == pytest.approx(0.001**0.5, rel=0.03)
    _, state, action = advance(agent, spec, state, torch.zeros(40_000, 1), deterministic=False)
    strayed = action != 5
    assert strayed.float().mean().item() == pytest.approx(0.09 / 2.303, rel=0.1)
    assert state["stray_chance"][strayed].mean().item() == pytest.approx(0.055, rel=0.1)
    again = advance(agent, spec, state, torch.zeros(40_000, 1), deterministic=False).action
    assert (again == action)[strayed].float().mean().item() == pytest.approx(0.8, abs=0.04)
    starts = torch.ones(40_000, dtype=torch.bool)
    anew = advance(agent, spec, state, torch.zeros(40_000, 1), starts=starts, deterministic=False).action
    assert not (anew == action)[strayed].any()


@pytest.mark.parametrize(
    ("longest", "discount", "steps"), [(5, 0.875, 1), (64, 0.9375, 1), (128, 0.96875, 3), (900, 0.99, 4)]
)
def test_the_horizon_follows_the_longest_episode_so_far(longest, discount, steps):
    spec = small_data("toys:TwoArms").spec
    model, loaded, fixed = (
        PredictiveSAC(spec, discount=each, normalize_observations=False) for each in ("auto", "auto", 0.5)
    )
    for length in (longest, 3):
        starts = (torch.arange(2 * length) % length == 0)[None].float()
        for each in (model, fixed):
            each.update_statistics(steps_of((1, 2 * length), action_size=2, episode_start=starts))
    loaded.load_state_dict(model.state_dict())
    assert (model.discount, model.target_steps) == (loaded.discount, loaded.target_steps) == (discount, steps)
    assert (fixed.discount, fixed.target_steps) == (0.5, 1)


def test_a_bodys_critic_reads_the_task_and_its_heads_take_more_steps():
    data = small_data(toys.Body, vary={"gain": {"uniform": [1, 3]}})
    settings = {"temperature": 0.4, "final_temperature": 0.4, "tune_temperature": False, "warmup_steps": 0}
    model = PredictiveSAC(data.spec, batch_size=16, learned_steps=8, hidden_sizes=[8], **settings)
    state = fit(model, data, 200).optimizers[0].state
    taken = [state[[*part.parameters()][-1]]["step"] for part in (model.encoder, model.critic, model.policy)]
    assert taken == [model.updates, 5 * model.updates, 5 * model.updates]
    assert (model.window_steps, model.temperature.item()) == (64, pytest.approx(0.2))
    trials, steps = model.replay.sample_trials(2), tensor([0, 9])
    plain = model.trunk.transitions(trials, torch.zeros(2, 9, 0))
    batch = model.n_step_transitions(plain, trials.valid, torch.ones(2, 9, 64), steps)
    informed = model.informed(batch, trials, steps)
    assert torch.equal(informed.features[:, -1:], model.normalizer.task(trials.task[:, 0]))
    assert all(map(torch.equal, informed.for_actor(), (batch.features, batch.next_features)))
    assert PredictiveSAC(small_data("toys:TwoSides").spec).shares_features


@pytest.mark.parametrize("encoder", [None, nn.TransformerMemory(size=8), nn.FilterMemory()])
@pytest.mark.parametrize(
    ("settings", "firsts"),
    [
        ({"window_steps": 4}, [0, 0, 0, 2, 2, 4, 4, 6]),
        ({"window_steps": 4, "acts_in_windows": False}, [0] * 8),
        ({"window_steps": 8}, [0] * 8),
    ],
    ids=["windows", "off", "whole-trials"],
)
def test_a_body_remembers_no_more_than_the_windows_that_it_learns_from(encoder, settings, firsts):
    spec = small_data(toys.Body, vary={"gain": {"uniform": [1, 3]}}).spec
    agent = PredictiveSAC(spec, encoder=encoder, **settings).agent()
    sizes = [(spec.observation_size,), (spec.action_size,), (), (spec.observation_size,)]
    steps = [Experience(*(torch.randn(2, *size) for size in sizes)) for _ in firsts]
    state = agent.initial_state(2, "cpu")
    for time, first in enumerate(firsts):
        state, window = agent.observe(state, steps[time]), agent.trunk.encoder.empty_memory(2, "cpu")
        for step in steps[first : time + 1]:
            window = agent.trunk.step(window, step)
        assert_close(state["summary"], window["summary"])
        assert state["clock"].tolist() == [[time + 1]] * 2


def test_the_temperature_falls_geometrically():
    model, data = make("predictive-sac", temperature=0.4, entropy_decay_steps=200)
    fit(model, data, 100)
    assert model.temperature.item() == pytest.approx(
        2 / model.spec.actions.numbers * 0.4 * 0.25 ** (model.env_steps / 200)
    )


@pytest.mark.parametrize(
    ("flags", "learner"),
    [(["--total_steps=2000"], "PredictiveSAC"), (["--total_steps=150000", "--planned_steps=8e6"], "RL2")],
    ids=["few-steps", "many-steps"],
)
@pytest.mark.parametrize("memory", [True, False], ids=["default", "control"])
def test_each_learner_of_the_default_adapts_and_its_control_does_not(flags, learner, memory):
    control = [] if memory else ["--model.encoder=NoMemory"]
    data = ["--data.env=HiddenArm", "--trainer.limit_val_batches=0", "--trainer.default_root_dir=run"]
    main(["fit", "--config=default.yaml", *data, *flags, *control])
    earned = sum(result(Path("run"))["returns_by_episode"])
    assert type(model_in("run")) is getattr(lightmeta, learner)
    assert earned >= 9 if memory else earned <= 5.5


def test_each_combination_of_choices_has_a_value_and_the_best_allowed_one_is_taken():
    model = PredictiveSAC(small_data("strangers:Board").spec, encoder=nn.NoMemory())
    last, features = model.critic.network.layers[-1], torch.zeros(1, 5)
    last.weight.data.zero_()
    last.bias.data.copy_(tensor([6.5, *range(1, 13)]))
    assert model.critic.value(features, tensor([[[0.0, 1, 0, 0, 0, 1, 0]]])).tolist() == [[7]]
    mask = tensor([[1.0, 1, 0, 1, 1, 0, 0]])
    assert model.policy.act(features, deterministic=True).tolist() == [[0, 0, 1, 0, 0, 0, 1]]
    assert model.policy.act(features, deterministic=True, mask=mask).tolist() == [[0, 1, 0, 0, 1, 0, 0]]
    assert model.policy(features, mask).weight.argmax() == 5


@pytest.mark.parametrize(("sizes", "greedy"), [([8, 8], True), ([8, 9], False), ([99], True)])
def test_many_combinations_get_a_softmax_for_each_choice(sizes, greedy):
    env = type("Dials", (toys.Toy,), {"action_space": gymnasium.spaces.MultiDiscrete(sizes)})
    assert isinstance(PredictiveSAC(small_data(env).spec).policy, nn.EpsilonGreedyPolicy) == greedy


@pytest.mark.parametrize("combinations", [True, False], ids=["default", "control"])
def test_the_default_finds_a_cell_whose_row_and_column_look_bad(combinations):
    control = [] if combinations else ["--model.critic=QCritic"]
    data = ["--data.env=strangers:Board", "--trainer.limit_val_batches=0", "--trainer.default_root_dir=run"]
    small = ["--model.batch_size=128", "--model.learned_steps=128"]
    main(["fit", "--config=default.yaml", "--total_steps=2000", *data, *small, *control])
    earned = sum(result(Path("run"))["returns_by_episode"])
    assert earned == 4 if combinations else earned <= 2.5


@pytest.mark.parametrize(("mask", "expected"), [(None, [0, -1, -3]), ([0.0, 1, 1], [0, 0, -2])])
def test_a_target_loses_a_share_of_its_actions_gap_to_the_best_allowed(mask, expected):
    model = PredictiveSAC(
        small_data("strangers:Doors").spec,
        encoder=nn.NoMemory(),
        critic_penalty=nn.AdvantageLearning(weight=0.5),
        normalize_returns=False,
    )
    last, zeros, ones = model.target_critic.network.layers[-1], torch.zeros(3, 4), torch.ones(3)
    last.weight.zero_()
    last.bias.copy_(tensor([0.0, 7, 5, 1]))
    target, weight = model.critic_target(
        Transitions(zeros, torch.eye(3), 10 * ones, zeros, ones, mask and tensor(mask))
    )
    assert_close((target * weight).sum(-1), 10.0 + tensor(expected))


def test_gaps_and_bins_are_for_single_tasks_with_few_actions():
    envs = ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1", "toys:TwoArms"]
    models = [PredictiveSAC(small_data(env).spec, normalize_returns=True) for env in envs]
    assert [[each.weight for each in model.penalties] for model in models] == [[0.6], [0.6], [], []]
    assert [type(model.critic) for model in models] == [nn.CategoricalCritic, *[nn.QCritic] * 3]
    assert type(PredictiveSAC(models[0].spec, normalize_returns=False).critic) is nn.QCritic
    with pytest.raises(ConfigError, match="weight must be from 0 to below 1"):
        nn.AdvantageLearning(weight=1)


def test_a_categorical_target_is_a_gaussian_whose_mean_is_exact():
    critic = nn.CategoricalCritic().built(1, small_data("toys:TwoArms").spec, [])
    targets = tensor([-900, -100, -5, -0.1, 0, 0.03, 1, 42.0]).unsqueeze(1)
    shares = critic.shares(targets)
    assert_close(shares @ critic.centres, targets[:, 0].clamp(min=-100), rtol=1e-5, atol=1e-6)
    assert_close(shares[4, 34:37], tensor([0.2297, 0.4950, 0.2297]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("env", ["toys:TwoArms", "toys:TwoSides"])
def test_a_categorical_critics_value_is_its_mean_and_its_loss_a_cross_entropy(env):
    spec = small_data(env).spec
    critic, action = nn.CategoricalCritic().built(1, spec, []), torch.eye(spec.action_size)[:1]
    last, shares = critic.network.layers[-1], critic.shares(tensor([3.0]))
    last.weight.data.zero_()
    last.bias.data.copy_((shares + 1e-20).log().repeat(last.bias.shape[-1] // 71))
    assert critic.value(torch.zeros(1, 1), action[None]).item() == pytest.approx(3, rel=1e-5)
    loss = critic.loss(torch.zeros(1, 1), action, tensor([[0, 6.0]]), tensor([[0.5, 0.5]]))
    assert_close(loss, 0.1 * 2 * torch.special.entr(shares).sum())


@pytest.mark.parametrize("kind", [nn.QCritic, nn.CategoricalCritic])
def test_the_gradient_for_one_choice_is_the_value_of_each_of_its_alternatives(kind):
    critic = kind(members=1, combinations=True).built(1, small_data("strangers:Board").spec, [4])
    features, action = torch.ones(1, 1), tensor([[[1.0, 0, 0, 0, 0, 1, 0]]], requires_grad=True)
    critic.value(features, action).sum().backward()
    assert_close(action.grad[0, 0, :3], critic.value(features, None).view(3, 4)[:, 2])


def test_a_critic_refuses_too_few_bins_and_too_many_combinations():
    with pytest.raises(ConfigError, match="bins must be at least 25"):
        nn.CategoricalCritic(bins=1)
    env = type("Switches", (toys.Toy,), {"action_space": gymnasium.spaces.MultiBinary(20)})
    with pytest.raises(ConfigError, match="choices have 1,048,576"):
        nn.QCritic(combinations=True).built(1, small_data(env).spec, [4])
