"""Scales that a wild start cannot flatten."""

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from lightmeta.nn.inputs.robust import SquashedMoments, ValueScale
from support import steps_of


def fitted(rows):
    moments = SquashedMoments(rows.shape[1])
    moments.update(rows, lambda sums: sums)
    moments.refit(rows, 1)
    return moments


def test_squashed_readings_are_standard_in_any_unit():
    rows = torch.randn(4000, 1)
    raw = torch.cat([rows, 1e-6 * rows, 300 + 5 * rows, (rows > 0).float(), 0 * rows + 7], 1)
    read = (moments := fitted(raw))(raw)
    assert_close(read[:, :4].mean(0), torch.zeros(4), rtol=0, atol=1e-3)
    assert_close(read[:, :4].std(0), torch.ones(4), rtol=0, atol=3e-2)
    assert_close(read[:, 1:3], read[:, :1].expand(-1, 2), rtol=0, atol=1e-3)
    assert not moments(raw + 1)[:, 4].any()
    assert_close(moments.inverse(read), raw, rtol=1e-4, atol=1e-4)


def test_a_reading_that_mostly_rests_counts_for_as_little():
    forces = torch.randn(4000, 3) * (torch.arange(4000).unsqueeze(1) < tensor([40, 400, 4000]))
    assert fitted(forces)(forces).var(0).tolist() == pytest.approx([0.02, 0.2, 1], rel=0.02)


def test_a_small_error_still_shows_beside_a_joint_that_spun():
    rows = torch.cat([0.02 * torch.randn(3920, 1), 10 * torch.randn(80, 1)])
    moments, errors = fitted(rows), tensor([[0.0], [0.02]])
    assert moments(errors).diff(dim=0) > 0.2 > 10 * (errors / rows.std()).diff(dim=0)


def value_scale(rewards, terminated, discount):
    scale = ValueScale()
    scale.take_in(steps_of((1, len(rewards)), reward=[rewards]), lambda sums: sums)
    scale.refit(tensor(rewards), tensor(terminated), tensor(discount), 1)
    return scale


@pytest.mark.parametrize(("terminated", "offset", "unit"), [(0.0, 100, 10), (1.0, 1, 0.1)])
def test_values_are_centred_and_scaled_over_the_steps_that_they_span(terminated, offset, unit):
    scale = value_scale([99.0, 101], [terminated] * 2, 0.99)
    assert (scale.offset.item(), 1 / scale.scale.item()) == pytest.approx((offset, unit), rel=1e-4)


def test_centring_lowers_the_value_of_a_long_life_and_of_a_short_one_alike():
    scale, discount = value_scale([1.0, 2, 1, 2], [0.0, 0, 0, 1], 0.9), tensor(0.9)
    for steps in (1, 5, 40):
        weights, ending = discount ** torch.arange(steps), (torch.arange(steps) == steps - 1).float()
        scaled = scale.centred(torch.ones(steps), ending, discount)
        lowered = weights.sum() - (weights * scaled).sum() / scale.scale[0]
        assert lowered.item() == pytest.approx(10 * scale.offset.item(), rel=1e-4)


@pytest.mark.parametrize(
    "rewards", [[100.0, 101] * 50, [1.0] * 50 + [0] * 40 + [10] * 10, [0.0] * 297 + [9] * 3]
)
def test_the_rewards_of_one_step_episodes_are_only_shifted_and_scaled(rewards):
    scale, rewards = value_scale(rewards, [1.0] * len(rewards), 0.9), tensor(rewards)
    scaled = scale.centred(rewards, tensor(1.0), tensor(0.9))
    assert_close(scaled, (rewards - rewards.mean()) * scale.scale, rtol=1e-3, atol=1e-3)


def test_a_wild_reward_does_not_flatten_the_others():
    usual = [0.0, 1] * 500
    assert (
        value_scale([*usual, 1e9], [0.0] * 1001, 0.9).scale
        > 0.9 * value_scale(usual, [0.0] * 1000, 0.9).scale
    )


def test_equal_rewards_leave_the_scale_alone():
    assert value_scale([0.3] * 7, [0.0] * 7, 0.9).scale == 1
