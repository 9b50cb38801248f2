"""The off-policy default: its targets, predictions, windows and exploration."""

import math
from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import toys
from lightmeta import PredictiveSAC, nn
from lightmeta.agents import Agent
from lightmeta.agents.exploration import StrayingAgent
from lightmeta.agents.stepping import advance
from lightmeta.cli import main
from lightmeta.errors import ConfigError
from lightmeta.functional.returns import horizon
from lightmeta.functional.sequences import episode_clock
from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.nn.memory.relay import RelayEncoder
from lightmeta.nn.models.predictor import Forecast
from lightmeta.replay.priorities import PrioritizedReplay
from lightmeta.replay.targets import TargetCache
from lightmeta.settings.comparing import flatten
from lightmeta.spaces import Field
from lightmeta.spec import Transitions
from lightmeta.storage.recipe import settings_in
from support import fit, make, result, small_data, steps_of


def targets(env, terminated=0, actions=(1, 1, 1, 1, 1), **settings):
    """Of one trial with the rewards 1, 2, 4, 8 and then padding, where every state is worth 16."""
    spec = small_data(env).spec
    plain = {"discount": 0.5, "return_lambda": 0.5, "normalize_returns": False, "critic_penalty": None}
    soft = {"tune_temperature": False, "temperature": 1e-12} if spec.actions.numbers else {}
    model = PredictiveSAC(spec, encoder=nn.NoMemory(), **plain | soft | settings)
    last = model.target_critic.network.layers[-1]
    last.weight.zero_()
    last.bias.copy_(tensor([16.0, 0] if spec.actions.numbers else [15.0, -1, 1, 0]))
    model.critic.load_state_dict(model.target_critic.state_dict())
    trials = steps_of(
        (1, 5),
        spec.observation_size,
        action=torch.eye(2)[None, [*actions], : spec.action_size],
        reward=[[1, 2, 4, 8, 99]],
        valid=[[1, 1, 1, 1, 0]],
        terminated=[[0, 0, 0, terminated, 0]],
    )
    batch = model.with_targets(model.trunk.transitions(trials, torch.zeros(1, 6, 1)), trials.valid)
    return (batch.target * batch.target_mass).sum(-1)[0, :4].tolist()


@pytest.mark.parametrize("env", ["toys:TwoSides", "toys:TwoArms"])
def test_a_target_is_the_lambda_return_and_stops_at_the_trials_end(env):
    assert targets(env) == pytest.approx([7.25, 9, 12, 16])
    assert targets(env, terminated=1) == pytest.approx([7.125, 8.5, 10, 8])
    assert targets(env, return_lambda=0) == pytest.approx([9, 10, 12, 16])
    assert targets(env, terminated=1, return_lambda=1) == pytest.approx([4, 6, 8, 8])


def test_a_trace_ends_at_a_listed_action_that_the_policy_would_not_take():
    assert targets("toys:TwoArms", actions=[1, 1, 0, 1, 1]) == pytest.approx([7.5, 10, 12, 16])
    assert targets("toys:TwoSides", actions=[1, 1, 0, 1, 1]) == pytest.approx([7.25, 9, 12, 16])


def test_a_target_loses_a_share_of_its_own_actions_gap_alone():
    gaps = nn.AdvantageLearning(weight=0.5)
    found = targets("toys:TwoArms", actions=[1, 1, 0, 1, 1], critic_penalty=gaps)
    assert found == pytest.approx([7.5, 10, 12 - 0.5 * 2, 16])


def test_a_value_lies_between_the_mean_and_the_least_of_its_members():
    critic = nn.QCritic(pessimism=0.25).built(1, small_data("toys:TwoSides").spec, [])
    critic.network.layers[-1].bias.data.copy_(tensor([2.0, 10]).view(2, 1, 1))
    assert critic.value(torch.zeros(1, 1), torch.zeros(1, 1, 1)).item() == 5


def test_a_weighted_critic_discounts_the_errors_that_it_expects():
    critic = nn.WeightedCritic(members=1).built(1, small_data("toys:TwoSides").spec, [])
    last, spreads = critic.network.layers[-1], tensor([1.0, 9])
    last.weight.data.copy_(tensor([[0.0, 1], [0, 0]]))
    last.bias.data.zero_()
    features = (spreads - 0.02).expm1().log().unsqueeze(1)
    loss = critic.loss(features, torch.zeros(2, 1), tensor([[2.0], [18]]), torch.ones(2, 1))
    squared = (4 / 2**2 + 324 / 10**2) / (1 / 2**2 + 1 / 10**2)
    assert loss.item() == pytest.approx(squared + 0.1 * (2 + math.log(3 / 0.02)))


def test_a_weighted_critic_learns_the_mean_of_a_rare_reward():
    critic = nn.WeightedCritic(members=1).built(1, small_data("toys:TwoSides").spec, [])
    optimizer, zeros = torch.optim.Adam(critic.parameters(), 0.05), torch.zeros(10, 1)
    for _ in range(200):
        optimizer.zero_grad()
        critic.loss(zeros, zeros, 20 * torch.eye(10)[:, :1], 1 + zeros).backward()
        optimizer.step()
    assert critic.value(zeros[:1], zeros[:1, None]).item() == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(("temperature", "unit"), [(0.005, 0.005), (0.5, 0.02)])
def test_jitter_costs_by_its_logarithm_and_more_as_the_run_goes_on(monkeypatch, temperature, unit):
    model = PredictiveSAC(small_data("toys:TwoSides").spec, smoothness_weight=3, temperature=temperature)
    monkeypatch.setattr(model.policy, "act", lambda features, deterministic: features)
    batch = Transitions(torch.zeros(4, 1), None, None, torch.full((4, 1), 0.06), None)
    assert model.smoothness_loss(batch) == 0
    model.progress.fill_(0.5)
    assert model.smoothness_loss(batch).item() == pytest.approx(3 * 0.25 * unit * math.log(4))


@pytest.mark.parametrize(("temperature", "give"), [(0.01, 0), (0.01 / math.e, 0.5), (0.01 * math.e**2, -1)])
def test_the_target_entropy_falls_over_the_run_and_with_its_price(temperature, give):
    model = PredictiveSAC(small_data(toys.Body).spec, temperature=temperature)
    numbers = model.spec.actions.numbers
    for progress, wanted in [(0, 0), (0.5, -1.25 * numbers), (1, -2.5 * numbers)]:
        model.progress.fill_(progress)
        (slope,) = torch.autograd.grad(model.temperature_loss(tensor(1.0)), model.log_temperature)
        assert slope.item() == pytest.approx(1 - wanted - give * numbers, abs=1e-4)


def test_masks_never_put_the_target_entropy_out_of_reach():
    env = type("Dials", (toys.Toy,), {"action_space": gymnasium.spaces.MultiDiscrete([10, 10])})
    model = PredictiveSAC(small_data(env).spec)
    batch = Transitions(*[None] * 5, mask=(torch.arange(20) % 10 < 2).float()[None])
    for progress, share in [(0, 0.5), (1, 0.1)]:
        model.progress.fill_(progress)
        wanted = model.wanted_entropy - model.unreachable_entropy(batch)
        assert wanted.item() == pytest.approx(share * math.log(4), rel=1e-4)


def test_readings_end_as_targets_do():
    replay = PrioritizedReplay(small_data("toys:TwoArms").spec, 100, torch.device("cpu"))
    flags = {"terminated": [[1, 0, 0, 1, 1]], "episode_start": [[1, 1, 0, 0, 1]]}
    replay.add(steps_of((1, 5), 1, 2, 1, reward=[range(5)], **flags), tensor([0]))
    *_, step, ending = replay.sample_readings(100, tensor(0.5), tensor(3))
    assert_close(ending, tensor([0.75, 0, 0, 0, 1])[step.long()])


def test_dueling_values_are_the_states_plus_centred_advantages():
    critic = nn.QCritic(members=1, dueling=True).built(1, small_data("toys:TwoArms").spec, [])
    critic.network.layers[-1].bias.data.copy_(tensor([10.0, 1, 3]))
    assert critic.value(torch.zeros(1, 1), None).tolist() == [[9, 11]]


def test_a_forecast_covers_the_changes_until_the_episode_ends():
    spec = replace(small_data("toys:TwoSides").spec, observation_fields=(Field(shape=(1,)),))
    forecast, time = Forecast(1, spec), torch.arange(6.0).view(1, 6, 1)
    for weight in forecast.parameters():
        weight.data.zero_()
    trials = steps_of((1, 6), episode_start=[[1, 0, 0, 1, 0, 0]], valid=[[1] * 5 + [0]])
    seen = StepFeatures(time, trials.action, None, time + 1, None)
    for step, errors in {0: [1, 4, 9], 2: [1], 3: [1, 4]}.items():
        loss = forecast.loss(torch.zeros(1, 1), trials, seen, tensor([0]), tensor([step]))
        assert 8 * loss.item() == pytest.approx(sum(math.log1p(error / 0.02) for error in errors))


def test_only_the_heads_follow_the_env():
    varied = {"vary": {"gain": {"uniform": [1, 3]}}}
    specs = [small_data(env).spec for env in ("Pendulum-v1", "toys:TwoArms", "FrozenLake-v1", toys.Body)]
    models = [PredictiveSAC(spec) for spec in (*specs, small_data(toys.Body, **varied).spec)]
    settings = [flatten(settings_in(model.recipe()), without=()) for model in models]
    differing = {
        key.partition(".")[0] for each in settings for key in each if each[key] != settings[0].get(key)
    }
    assert differing == {"policy", "critic", "exploration", "critic_penalty", "target_entropy"}
    assert settings[1] | {"target_entropy": 0} == settings[2] | {"target_entropy": 0}
    assert settings[3] == settings[4]


def test_a_cache_holds_the_latest_valid_steps_also_after_a_resume():
    def add(cache, first):
        numbers = first + torch.arange(6.0).view(2, 3)
        batch = Transitions(numbers[..., None], -numbers[..., None], numbers, numbers[..., None] + 1, numbers)
        cache.add(batch, tensor([[1.0, 1, 0], [1, 0, 0]]))

    cache, resumed = (TargetCache(5, torch.device("cpu")) for _ in range(2))
    add(cache, 0)
    assert set(cache.sample(200).reward.tolist()) == {0, 1, 3}
    resumed.load_state_dict(cache.state_dict())
    add(resumed, 10)
    batch = resumed.sample(200)
    assert set(batch.reward.tolist()) == {1, 3, 10, 11, 13} and batch.mask is None
    assert torch.equal(batch.next_features, 1 - batch.action)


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


@pytest.mark.parametrize(("paying", "expected"), [(0, 80), (4000, 80), (100, 80), (20, 200), (1, 400)])
def test_the_horizon_is_short_unless_rewards_are_rare(paying, expected):
    assert horizon(7 + (torch.arange(4000) < paying).float(), 400) == pytest.approx(expected)


def test_the_horizon_grows_with_the_trial_up_to_a_point():
    assert [horizon(torch.ones(9), steps) for steps in (100, 1000, 2500, 10_000)] == [30, 200, 200, 300]


def test_the_memory_steps_once_in_an_update_and_the_policy_half_as_often_as_the_critic():
    data = small_data(toys.Body, vary={"gain": {"uniform": [1, 3]}})
    model = PredictiveSAC(data.spec, batch_size=16, learned_steps=4, hidden_sizes=[8], warmup_steps=0)
    state = fit(model, data, 100).optimizers[0].state
    taken = [state[[*part.parameters()][-1]]["step"] for part in (model.encoder, model.critic, model.policy)]
    assert taken == [model.updates, 8 * model.updates, 4 * model.updates]


@pytest.mark.parametrize("inner", [nn.CompactEncoder(), nn.TransformerMemory(size=8), nn.FilterMemory()])
def test_a_stored_body_remembers_no_more_than_the_windows_that_it_learned_from(inner):
    spec = small_data(toys.Body, vary={"gain": {"uniform": [1, 3]}}).spec
    encoder = RelayEncoder(inner=inner, relay_steps=2).built(spec)
    sizes = [spec.observation_size, spec.action_size, 1, spec.observation_size, spec.observation_size]
    seen = StepFeatures(*(torch.randn(2, 8, size) for size in sizes))
    for time, first in enumerate([0, 0, 0, 2, 2, 4, 4, 6], 1):
        window = StepFeatures(*(each[:, first:time] for each in seen))
        assert_close(encoder(seen)[:, time], encoder.inner(window)[:, -1])


def test_the_first_step_of_a_long_trial_still_shows_in_the_last_summary():
    spec = small_data(toys.Body, episode_steps=1000).spec
    sizes = [spec.observation_size, spec.action_size, 1, spec.observation_size, spec.observation_size]
    seen = StepFeatures(*(torch.zeros(2, 1000, size) for size in sizes))
    seen.reward[0, 0] = 5
    with_it, without = PredictiveSAC(spec).encoder(seen)[:, -1]
    assert (with_it - without).abs().max() > 1e-3


def test_the_temperature_falls_geometrically():
    model, data = make("predictive-sac", temperature=0.4, entropy_decay_steps=200)
    fit(model, data, 100)
    assert model.temperature.item() == pytest.approx(0.4 * 0.25 ** (model.env_steps / 200))


@pytest.mark.parametrize("memory", [True, False], ids=["default", "control"])
def test_the_default_adapts_and_its_control_does_not(memory):
    control = [] if memory else ["--model.encoder=NoMemory"]
    data = ["--data.env=HiddenArm", "--trainer.limit_val_batches=0", "--trainer.default_root_dir=run"]
    main(["fit", "--config=default.yaml", *data, "--total_steps=2000", *control])
    earned = sum(result(Path("run"))["returns_by_episode"])
    assert earned >= 9 if memory else earned <= 5.5


def test_each_combination_of_choices_has_a_value_and_the_best_allowed_one_is_taken():
    model = PredictiveSAC(small_data("strangers:Board").spec, encoder=nn.NoMemory())
    last, features = model.critic.network.layers[-1], torch.zeros(1, 5)
    last.weight.data.zero_()
    last.bias.data.copy_(tensor([6.5, *range(1, 13), 0]))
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
    last.bias.copy_(tensor([0.0, 7, 5, 1, 0]))
    batch = Transitions(zeros, torch.eye(3), ones, zeros, ones, mask and tensor(mask))
    lowered = model.penalties.lowered(torch.full((3, 1), 10.0), model.target_critic, batch)
    assert_close(lowered[:, 0], 10.0 + tensor(expected))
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
