import math

import pytest
import torch
from torch import tensor
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal
from torch.testing import assert_close

from lightmeta import DQN, IQN, PEARL, SAC, ConfigError, OffPolicyVariBAD, nn
from lightmeta.functional.quantiles import midpoints, quantile_loss, risk_value
from lightmeta.methods import Transitions
from support import returns_after, small_data

BOX, DISCRETE = small_data("toys:Wide").spec, small_data("toys:Gamble").spec
MODES = ["fixed", "iqn", "fqf"]


def normal(count):
    widths = torch.full((count,), 1 / count, dtype=torch.float64)
    return Normal(0, 1).icdf(midpoints(widths)), widths


@pytest.mark.parametrize(
    ("risk", "level", "count", "expected"),
    [
        ("neutral", 0, 32, 0),
        ("cvar", 0.25, 32, -1.257),
        ("cvar", 0.25, 20_000, -1.271),
        ("wang", 0.75, 32, -0.720),
        ("wang", 0.75, 20_000, -0.75),
        ("cpw", 1, 32, 0),
        ("var", 0.25, 32, -0.674),
        ("mean_std", 0.5, 20_000, -0.5),
    ],
)
def test_risk_measures_match_their_closed_forms(risk, level, count, expected):
    assert risk_value(*normal(count), risk, level).item() == pytest.approx(expected, abs=2e-3)
    assert risk_value(*normal(count), risk, level, seeking=True).item() == pytest.approx(-expected, abs=2e-3)


def test_cpw_by_hand():
    low = 0.25**0.5 / (0.25**0.5 + 0.75**0.5) ** 2
    assert risk_value(tensor([1.0, 5.0]), tensor([0.25, 0.75]), "cpw", 0.5).item() == pytest.approx(
        5 - 4 * low
    )


@pytest.mark.parametrize(
    ("risk", "level"), [("cvar", 0.1), ("cvar", 0.001), ("wang", 3), ("cpw", 0.3), ("var", 1)]
)
def test_a_sure_return_is_worth_itself(risk, level):
    widths = torch.randn(50, 32).softmax(-1)
    assert_close(risk_value(torch.full((50, 32), 7.0), widths, risk, level), torch.full((50,), 7.0))


def test_the_fraction_belongs_to_the_prediction_and_the_mass_to_the_target():
    loss = quantile_loss(
        tensor([0.0, 2.0]), tensor([0.25, 0.75]), tensor([0.5, 4.0, -2.0]), tensor([0.5, 0.3, 0.2]), 1
    )
    first = 0.5 * 0.25 * 0.125 + 0.3 * 0.25 * 3.5 + 0.2 * 0.75 * 1.5
    second = 0.5 * 0.25 * 1.0 + 0.3 * 0.75 * 1.5 + 0.2 * 0.25 * 3.5
    assert loss.item() == pytest.approx((first + second) / 2)


def fitted(draw, steps=500, **options):
    """The quantiles that a critic learns for the rewards of ``draw``, and their bins' widths."""
    critic = nn.QuantileCritic(members=1, quantiles=8, **options).built(1, DISCRETE, [32, 32])
    optimizer = torch.optim.Adam(critic.parameters(), 0.02, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    features, action = torch.ones(8, 1), tensor([[0.0, 1.0]] * 8)
    for _ in range(steps):
        optimizer.zero_grad()
        critic.loss(features, action, draw(8, 64), torch.full((8, 64), 1 / 64)).backward()
        optimizer.step()
        schedule.step()
    values, widths = critic.eval()(features[0], None)
    return values[0, 1].detach(), widths[1]


@pytest.mark.parametrize("fractions", MODES)
def test_learned_quantiles_match_a_known_distribution(fractions):
    values, widths = fitted(lambda *shape: 2 + 3 * torch.randn(shape), fractions=fractions)
    assert_close(values, Normal(2, 3).icdf(midpoints(widths)), atol=0.25, rtol=0)
    if fractions == "fqf":
        # The Wasserstein error is least with narrow bins in the tails.
        assert max(widths[0], widths[-1]) < 0.8 * widths[3:5].min()


@pytest.mark.parametrize(
    ("kappa", "expected"), [(0.01, [0] * 4 + [1] * 4), (1, [(i + 0.5) / 8 for i in range(8)])]
)
def test_a_large_kappa_blurs_a_coin_into_expectiles(kappa, expected):
    values, _ = fitted(lambda *shape: torch.randint(2, shape).float(), kappa=kappa)
    assert values.tolist() == pytest.approx(expected, abs=0.03)


def critic_with(values, **options):
    critic = nn.QuantileCritic(quantiles=3, **options).built(7, BOX, [4])
    critic.head.layers[-1].weight.data.zero_()
    critic.head.layers[-1].bias.data = tensor(values).unsqueeze(1)
    return critic, torch.zeros(7), torch.zeros(1, 4)


def test_members_combine_by_their_minimum_or_by_truncation():
    members = [[1.0, 5.0, 6.0], [2.0, 3.0, 10.0]]
    critic, *inputs = critic_with(members)
    assert critic.atoms(*inputs)[0].tolist() == [[1, 3, 6]]
    assert critic.value(*inputs).item() == pytest.approx(4)
    critic, *inputs = critic_with(members, truncation=1)
    assert [each.tolist() for each in critic.atoms(*inputs)] == [[[1, 2, 3, 5]], [[0.25] * 4]]
    assert critic.value(*inputs).item() == pytest.approx(4.5)


def test_the_fraction_network_has_its_own_rate():
    model = IQN(BOX, critic=nn.QuantileCritic(fractions="fqf"), learning_rate=0.1)
    rates = {group["name"]: group["lr"] for group in model.configure_optimizers().param_groups}
    assert (rates["critic"], rates["critic.fraction_network"]) == (0.1, 1e-5)


@pytest.mark.parametrize("fractions", MODES)
@pytest.mark.parametrize(
    ("method", "spec"), [(SAC, BOX), (DQN, DISCRETE), (PEARL, DISCRETE), (OffPolicyVariBAD, BOX)]
)
def test_every_off_policy_method_takes_the_critic(method, spec, fractions):
    model = method(spec, critic=nn.QuantileCritic(fractions=fractions, quantiles=5, risk="cvar"))
    size = next(model.critic.parameters()).shape[1] - (0 if spec.discrete else spec.action_size)
    features, action = torch.randn(2, 3, size), torch.rand(2, 3, spec.action_size)
    batch = Transitions(features, action, torch.rand(2, 3), features, torch.zeros(2, 3))
    assert_close(model.critic_target(batch)[1].sum(-1), torch.ones(2, 3))
    model.critic_loss(batch).backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.critic.parameters())


@pytest.mark.parametrize("method", [DQN, IQN])
@pytest.mark.parametrize(("risk", "gambles"), [({}, True), ({"risk": "cvar", "risk_level": 0.25}, False)])
def test_only_a_risk_neutral_agent_gambles(method, risk, gambles):
    critic = nn.QuantileCritic(fractions="iqn", quantiles=8, members=1, **risk)
    settings = {
        "hidden_sizes": [32],
        "batch_size": 32,
        "learning_rate": 0.01,
        "updates_per_step": 0.5,
        "warmup_steps": 400,
    }
    model, _ = returns_after(
        method, "toys:Gamble", 2000, critic=critic, learning_rate_decay_steps=2000, **settings
    )
    assert model.policy.act(torch.zeros(1), deterministic=True).argmax() == gambles
    values = model.critic.eval().value(torch.zeros(1), None).tolist()
    assert values == pytest.approx([1, 2 if gambles else -1.7], abs=0.8)


def test_dropout_acts_in_training_only():
    critic, inputs = (
        nn.QCritic(dropout=0.5, layer_norm=True).built(7, BOX, [32]),
        (torch.ones(7), torch.ones(1, 4)),
    )
    assert critic.value(*inputs) != critic.value(*inputs)
    assert critic.eval().value(*inputs) == critic.value(*inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fractions": "learned"}, "one of fixed, iqn, fqf"),
        ({"risk": "cvar", "risk_level": 2}, "between 0 and 1"),
        ({"risk_level": 0.1}, "Name a measure"),
        ({"truncation": 32}, "below the 32 quantiles"),
    ],
)
def test_impossible_critics_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        nn.QuantileCritic(**options)


@pytest.mark.parametrize(("components", "std"), [(3, None), (3, 0.4), (1, None)])
def test_the_mixture_density_agrees_with_torch(components, std):
    policy = nn.MixturePolicy(components=components, std=std).built(7, BOX, [8], None)
    policy.network[-1].bias.data.normal_(std=0.3)
    features = torch.randn(6, 7)
    choices, (log_weight, mean, log_std) = policy(features), policy.mixture(features)
    theirs = MixtureSameFamily(Categorical(logits=log_weight), Independent(Normal(mean, log_std.exp()), 1))
    actions = choices.actions.transpose(0, 1)
    expected = theirs.log_prob(actions.atanh()) - (1 - actions**2).log().sum(-1)
    assert_close(choices.log_prob, expected.T, atol=1e-3, rtol=0)
    assert_close(policy.act(features, deterministic=True), mean[range(6), log_weight.argmax(-1)].tanh())
    assert std is None or log_std.unique().item() == pytest.approx(math.log(std))


def test_the_critic_moves_the_mixture_weights():
    model = SAC(BOX, policy=nn.MixturePolicy(components=3), temperature=1e-9)
    batch = Transitions(torch.randn(5, 7), *[None] * 4)
    model.actor_loss(batch, model.policy(batch.features)).backward()
    assert model.policy.network[-1].bias.grad.view(3, -1)[:, 0].abs().min() > 1e-5


@pytest.mark.parametrize(
    ("policy", "two_modes"), [(nn.MixturePolicy(components=2), True), (nn.TanhGaussianPolicy(), False)]
)
def test_only_a_mixture_keeps_two_peaks(policy, two_modes):
    settings = {"temperature": 0.4, "tune_temperature": False, "learning_rate": 0.01, "batch_size": 64}
    model, _ = returns_after(
        SAC, "toys:TwoPeaks", 1500, policy=policy, learning_rate_decay_steps=1500, **settings
    )
    actions = model.policy.act(torch.zeros(2000, 1), deterministic=False)
    shares = [((actions - peak).abs() < 0.25).float().mean() for peak in (-0.6, 0.6)]
    assert (min(shares) > 0.3 and sum(shares) > 0.9) == two_modes
