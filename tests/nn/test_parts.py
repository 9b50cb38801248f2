import math
from functools import partial

import pytest
import torch
from torch import tensor
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from lightmeta import ConfigError, nn
from lightmeta.nn.inputs.moments import RunningMoments
from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.nn.layers import StackedMLP
from support import small_data, steps_of

BOX, DISCRETE = small_data("toys:Wide").spec, small_data("GridNavi").spec


@pytest.mark.parametrize("spread", ["learned", "state_independent", "fixed"])
def test_tanh_policy_reports_its_own_density(spread):
    policy = nn.TanhGaussianPolicy(spread=spread, std=0.4).built(3, BOX, [8], None)
    features = torch.randn(50, 3)
    choices, (mean, log_std) = policy(features), policy.mean_and_log_std(features)
    theirs = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    assert_close(choices.log_prob[:, 0], theirs.log_prob(choices.actions[:, 0]).sum(-1), atol=1e-4, rtol=0)
    assert_close(policy.act(features, deterministic=True), mean.tanh())
    choices.entropy().sum().backward()
    assert (policy.log_std.grad is not None) == (spread == "state_independent")
    assert bool(log_std.std(0).max() > 1e-6) == (spread == "learned")


def test_categorical_policy_samples_its_probabilities():
    policy = nn.CategoricalPolicy().built(3, DISCRETE, [8], None)
    policy.network[-1].bias.data = tensor([0.5, 0.2, 0.15, 0.1, 0.05]).log()
    features = torch.zeros(20_000, 3)
    assert_close(
        policy.act(features, deterministic=False).mean(0), policy(features).weight[0], atol=0.01, rtol=0
    )


def test_epsilon_greedy_flips_one_coin_for_each_row():
    critic = nn.QCritic().built(3, DISCRETE, [8])
    policy = nn.EpsilonGreedyPolicy(final_epsilon=0.2, decay_steps=100).built(3, DISCRETE, [8], critic)
    features = torch.zeros(20_000, 3)
    greedy = policy.act(features, deterministic=True)
    for env_steps, epsilon in [(0, 1), (50, 0.6), (1000, 0.2)]:
        policy.schedule(env_steps)
        share = (policy.act(features, deterministic=False) * greedy).sum(-1).mean()
        assert share.item() == pytest.approx(1 - epsilon + epsilon / 5, abs=0.01)


def test_actors_agree_with_torch():
    features = torch.randn(6, 3)
    actor = nn.GaussianActor(std=0.3).built(BOX, partial(nn.MLP, 3, [8]))
    action, theirs = actor.act(features, deterministic=False), Normal(actor.network(features), 0.3)
    assert_close(actor(features, action), (theirs.log_prob(action).sum(-1), theirs.entropy().sum(-1)))
    actor = nn.CategoricalActor().built(DISCRETE, partial(nn.MLP, 3, [8]))
    action, theirs = actor.act(features, deterministic=False), Categorical(logits=actor.network(features))
    assert_close(actor(features, action), (theirs.log_prob(action.argmax(-1)), theirs.entropy()))


def test_a_policy_refuses_the_wrong_actions():
    with pytest.raises(ConfigError, match="needs Box actions"):
        nn.TanhGaussianPolicy().built(3, DISCRETE, [8], None)
    with pytest.raises(ConfigError, match="needs Discrete actions"):
        nn.CategoricalActor().built(BOX, partial(nn.MLP, 3, [8]))


def test_stacked_members_are_independent_networks():
    network, inputs = StackedMLP(3, 4, [5], 2), torch.randn(7, 4)
    first, _, last = network.layers
    alone = (inputs @ first.weight[1] + first.bias[1]).relu() @ last.weight[1] + last.bias[1]
    assert_close(network(inputs)[1], alone)


def test_polyak_update():
    target, source = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    expected = 0.9 * target.weight + 0.1 * source.weight
    nn.polyak_update(target, source, 0.1)
    assert_close(target.weight, expected)


def test_moments_do_not_depend_on_the_split():
    rows, moments = 1000 + 3 * torch.randn(500, 2), RunningMoments(2)
    whole = RunningMoments(2)
    whole.update(rows, torch.clone)
    for part in rows.split([1, 0, 199, 300]):
        moments.update(part, torch.clone)
    assert_close(moments.state_dict(), whole.state_dict())
    assert_close(moments.mean.float(), rows.mean(0), atol=1e-3, rtol=0)
    assert moments(tensor([[1e9, -1e9]])).tolist() == [[10, -10]]
    assert moments.count.dtype == torch.float64


def test_returns_are_scaled_and_never_shifted():
    noise = torch.randn(200, 500)
    scaled = []
    for factor in (1, 50):
        normalizer = Normalizer(BOX, inputs=False, returns=True, discount=0.9)
        normalizer.update(steps_of(noise.shape, reward=factor * noise), torch.clone)
        assert normalizer.returns.variance.item() == pytest.approx(factor**2 / (1 - 0.81), rel=0.05)
        scaled.append(normalizer.reward(factor * tensor([0.0, 1.0])))
    assert_close(scaled[0], scaled[1])
    assert scaled[0].tolist() == pytest.approx([0, math.sqrt(0.19)], rel=0.03)


def test_normalizer_ignores_padding_and_passes_raw_values_when_off():
    trials = steps_of(
        (1, 3),
        7,
        task_size=3,
        observation=tensor([1.0, 3.0, 500.0]).view(1, 3, 1).expand(1, 3, 7),
        valid=[[1, 1, 0]],
    )
    on, off = (Normalizer(BOX, inputs=flag, returns=flag, discount=0.9) for flag in (True, False))
    for normalizer in (on, off):
        normalizer.update(trials, lambda sums: sums)
    assert on.observation(trials.observation)[0, :2, 0].tolist() == pytest.approx([-1, 1], abs=1e-3)
    assert torch.equal(off.observation(trials.observation), trials.observation)


def test_a_bounded_actors_spread_stays_between_its_limits():
    actor = nn.BoundedGaussianActor(min_std=0.2, max_std=0.5).built(BOX, lambda _: torch.nn.Identity())
    spread = actor.distribution(tensor([[0.0, -99], [0, -2], [0, 99]])).variance.sqrt()
    assert_close(spread[:, 0], tensor([0.2, 0.35, 0.5]))
    with pytest.raises(ConfigError, match="min_std must be at most"):
        nn.BoundedGaussianActor(max_std=0.05)


def test_a_categorical_latent_keeps_a_uniform_share():
    latent = nn.CategoricalLatent(variables=1, classes=2, uniform_share=0.2)
    assert_close(latent.probabilities(tensor([99.0, 0])), tensor([[0.9, 0.1]]))


def test_a_risk_seeking_critic_values_the_upper_tail():
    values = []
    for seeking in (False, True):
        settings = {"members": 1, "quantiles": 2, "risk": "cvar", "risk_level": 0.5, "risk_seeking": seeking}
        critic = nn.QuantileCritic(**settings).built(3, BOX, [4]).requires_grad_(False)
        critic.head.layers[-1].weight.zero_()
        critic.head.layers[-1].bias.copy_(tensor([1.0, 3]))
        values.append(critic.value(torch.zeros(1, 3), torch.zeros(1, 1, BOX.action_size)).item())
    assert values == pytest.approx([1, 3])
