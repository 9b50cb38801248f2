import math

import pytest
import torch
from torch import tensor
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from lightmeta.functional.gaussians import Gaussian, tanh_gaussian_log_prob
from lightmeta.functional.returns import discounted_sums, td_target
from lightmeta.functional.sequences import episode_clock, episode_index, masked_mean, stratified_times
from lightmeta.methods.ppo import clipped_surrogate, generalized_advantages


def random_gaussian(*shape):
    return Gaussian(torch.randn(shape), torch.rand(shape) + 0.1)


def test_gaussian_agrees_with_torch():
    p, q, value = random_gaussian(4, 3), random_gaussian(4, 3), torch.randn(4, 3)
    their_p, their_q = (Normal(each.mean, each.variance.sqrt()) for each in (p, q))
    assert_close(p.kl(q), kl_divergence(their_p, their_q).sum(-1))
    assert_close(p.kl(), kl_divergence(their_p, Normal(0, 1)).sum(-1))
    assert_close(p.log_prob(value), their_p.log_prob(value).sum(-1))
    assert_close(p.entropy(), their_p.entropy().sum(-1))
    assert_close(p.sample(value), their_p.mean + their_p.stddev * value)


def test_tanh_density_has_known_values_and_integrates_to_one():
    u = tensor([[0.0], [1.0]])
    assert tanh_gaussian_log_prob(u, u, 0 * u).tolist() == pytest.approx([-0.9189, -0.5514], abs=1e-4)
    u = torch.linspace(-6, 6, 4001).double().unsqueeze(-1)
    density = tanh_gaussian_log_prob(u, (u - 0.3) / 0.5, torch.full_like(u, math.log(0.5))).exp()
    assert torch.trapezoid(density, u.tanh().squeeze(-1)).item() == pytest.approx(1, abs=1e-4)


def test_tanh_density_survives_saturation():
    u = tensor([[30.0], [-30.0]], requires_grad=True)
    log_prob = tanh_gaussian_log_prob(u, torch.zeros(2, 1), torch.zeros(2, 1))
    log_prob.sum().backward()
    assert log_prob.tolist() == pytest.approx([60 - 2 * math.log(2) - 0.9189] * 2, abs=1e-3)
    assert u.grad.flatten().tolist() == [2, -2]


def test_only_termination_stops_the_bootstrap():
    assert td_target(tensor([1.0, 1.0]), tensor([0.0, 1.0]), tensor([4.0, 4.0]), 0.5).tolist() == [3, 1]


@pytest.mark.parametrize("length", [1, 2, 7, 16, 33])
def test_discounted_sums_equal_the_recursion(length):
    values, discounts = torch.randn(3, length), torch.rand(3, length)
    expected, carried = torch.zeros(3, length), 0
    for time in reversed(range(length)):
        expected[:, time] = carried = values[:, time] + discounts[:, time] * carried
    assert_close(discounted_sums(values, discounts), expected)


@pytest.mark.parametrize(
    ("gae_lambda", "terminated", "continues", "expected"),
    [
        (0.0, [0, 0, 0], [1, 1, 0], [1, 2, 5]),
        (1.0, [0, 0, 0], [1, 1, 0], [3.25, 4.5, 5]),
        (0.5, [0, 0, 1], [1, 1, 0], [1.5625, 2.25, 1]),
        (1.0, [0, 0, 0], [0, 1, 0], [1, 4.5, 5]),
    ],
)
def test_generalized_advantages(gae_lambda, terminated, continues, expected):
    advantage = generalized_advantages(
        reward=tensor([1.0, 3.0, 3.0]),
        value=tensor([1.0, 2.0, 2.0]),
        next_value=tensor([2.0, 2.0, 8.0]),
        terminated=tensor(terminated),
        continues=tensor(continues),
        discount=0.5,
        gae_lambda=gae_lambda,
    )
    assert advantage.tolist() == expected


def test_clipping_only_removes_the_incentive():
    log_ratio = tensor([2, 2, 0.5, 0.5, 1.1]).log().requires_grad_()
    objective = clipped_surrogate(log_ratio, tensor([1.0, -1, 1, -1, 1]), 0.2)
    objective.sum().backward()
    assert objective.tolist() == pytest.approx([1.2, -2, 0.5, -0.8, 1.1])
    assert log_ratio.grad.tolist() == pytest.approx([0, -2, 0.5, 0, 1.1])


def test_episode_bookkeeping():
    starts = tensor([[1, 0, 0, 1, 1, 0]])
    assert episode_index(starts).tolist() == [[0, 0, 0, 1, 2, 2]]
    assert episode_clock(starts).tolist() == [[0, 1, 2, 0, 0, 1]]
    assert masked_mean(tensor([1.0, 3.0, 99.0]), tensor([1.0, 1.0, 0.0])) == 2


@pytest.mark.parametrize("samples", [1, 3, 7, 50, None])
def test_stratified_times_are_unbiased_and_avoid_padding(samples):
    length = tensor([0, 1, 2, 5, 10]).expand(4000, -1)
    time, weight = stratified_times(length, 10, samples)
    assert ((time < length.unsqueeze(-1)) | (weight == 0)).all()
    assert_close(weight.sum(-1), length.float())
    exact = tensor([0.0, 0, 1, 30, 285])
    assert_close((weight * time**2).sum(-1).mean(0), exact, rtol=0.05, atol=0)
