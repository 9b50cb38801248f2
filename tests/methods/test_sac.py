"""The losses that SAC, DQN, PEARL and off-policy VariBAD share."""

import math

import pytest
import torch
from torch import tensor

from lightmeta import DQN, SAC, ConfigError, nn
from lightmeta.methods import Transitions
from support import fit, make, returns_after, small_data

CHAIN = small_data("toys:Chain").spec
BATCH = Transitions(torch.eye(4)[:2], torch.eye(2), tensor([1.0, 2.0]), torch.eye(4)[1:3], tensor([0.0, 1.0]))


def set_output(layer, values):
    layer.weight.data.zero_()
    layer.bias.data = tensor(values).view_as(layer.bias)


def expected_target(model):
    atoms, mass = model.critic_target(BATCH)
    return (atoms * mass).sum(-1).tolist()


def test_discrete_losses_by_hand():
    model = SAC(CHAIN, discount=0.5, temperature=0.1, reward_scale=3)
    set_output(model.policy.network[-1], [0, math.log(3)])
    set_output(model.critic.network.layers[-1], [[1.0, 4.0], [2.0, 3.0]])
    set_output(model.target_critic.network.layers[-1], [[8.0, 4.0], [9.0, 0.0]])
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    first = 3 + 0.5 * (0.25 * 8 + 0.75 * 0 + 0.1 * entropy)
    assert expected_target(model) == pytest.approx([first, 6])
    errors = (1 - first) ** 2 + (4 - 6) ** 2 + (2 - first) ** 2 + (3 - 6) ** 2
    assert model.critic_loss(BATCH).item() == pytest.approx(errors / 2)
    actor_loss = model.actor_loss(BATCH, model.policy(BATCH.features))
    assert actor_loss.item() == pytest.approx(-0.1 * entropy - (0.25 * 1 + 0.75 * 3))
    assert model.target_entropy == pytest.approx(0.3 * math.log(2))


def test_dqn_chooses_with_one_network_and_values_with_the_other():
    model = DQN(CHAIN, discount=0.5)
    set_output(model.critic.network.layers[-1], [2.5, 7.0])
    set_output(model.target_critic.network.layers[-1], [10.0, 4.0])
    assert expected_target(model) == [3, 2]
    assert model.critic_loss(BATCH).item() == pytest.approx((0.5 * 0.5**2 + (5 - 0.5)) / 2)
    with pytest.raises(ConfigError, match="DQN needs Discrete actions"):
        DQN(small_data("toys:Peak").spec)


def test_each_loss_trains_only_its_own_network():
    model, _ = make("sac")
    batch = Transitions(torch.randn(5, 7), torch.rand(5, 4), torch.rand(5), torch.randn(5, 7), torch.zeros(5))
    losses = {
        "critic": lambda: model.critic_loss(batch),
        "policy": lambda: model.actor_loss(batch, model.policy(batch.features)),
        "log_temperature": lambda: model.temperature_loss(model.policy(batch.features).entropy().mean()),
    }
    for network, loss in losses.items():
        model.zero_grad()
        loss().backward()
        assert {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None} == {network}


@pytest.mark.parametrize(("entropy", "rises"), [(-0.5, True), (0.5, False)])
def test_temperature_rises_below_a_target_of_zero(entropy, rises):
    model, _ = make("sac", target_entropy=0)
    model.temperature_loss(tensor(entropy)).backward()
    assert (model.log_temperature.grad < 0) == rises
    assert "log_temperature" in model.state_dict()


@pytest.mark.parametrize(
    ("terminates", "precision", "expected"),
    [(False, "32-true", 10), (False, "bf16-mixed", 10), (True, "32-true", 1)],
)
def test_a_time_limit_does_not_end_the_value(terminates, precision, expected):
    data = small_data("toys:Constant", env_kwargs={"terminates": terminates})
    settings = {"temperature": 1e-6, "tune_temperature": False, "target_rate": 0.5, "learning_rate": 0.02}
    model = SAC(data.spec, discount=0.9, hidden_sizes=[16], batch_size=16, warmup_steps=0, **settings)
    fit(model, data, 300, precision=precision)
    action = model.policy.act(torch.zeros(1), deterministic=True)
    assert model.critic.value(torch.zeros(1), action[None]).item() == pytest.approx(expected, rel=0.05)


def test_sac_finds_a_peak_between_lopsided_bounds():
    _, returns = returns_after(SAC, "toys:Peak", 700, warmup_steps=200, batch_size=64, temperature=0.02)
    assert returns[0] > -0.01  # The untrained policy earns -0.25.


@pytest.mark.parametrize("method", [DQN, SAC])
def test_values_along_a_chain(method):
    cold = {"temperature": 1e-3, "tune_temperature": False} if method is SAC else {}
    settings = {"discount": 0.8, "target_rate": 0.1, "warmup_steps": 300, "batch_size": 64, **cold}
    model, returns = returns_after(
        method, "toys:Chain", 800, hidden_sizes=[32], learning_rate=5e-3, **settings
    )
    assert returns == [1]
    values = model.critic.value(torch.eye(4)[:3], None)
    torch.testing.assert_close(values, tensor([[0, 0.64], [0, 0.8], [0, 1]]), atol=0.03, rtol=0)


def test_a_part_of_the_wrong_kind_is_refused():
    with pytest.raises(ConfigError, match="policy must be an instance of Policy"):
        SAC(CHAIN, policy=nn.CategoricalActor())


@pytest.mark.parametrize("stickiness", [0, 0.8])
def test_warm_up_actions_repeat_with_the_given_chance(stickiness):
    data = small_data("PointRobot", num_envs=100, episode_steps=10)
    model = SAC(data.spec, warmup_steps=10_000, warmup_stickiness=stickiness)
    fit(model, data, 3000)
    actions = model.replay.sample_trials(200).action
    repeats = (actions[:, 1:] == actions[:, :-1]).all(-1).float().mean()
    assert repeats == pytest.approx(stickiness, abs=0.03)
    assert actions.std() == pytest.approx(3**-0.5, abs=0.03)
