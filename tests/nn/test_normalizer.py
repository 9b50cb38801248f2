"""Units, offsets and stray values must not matter, and rare events must."""

import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import lightning
import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import lightmeta
from lightmeta.nn.inputs.moments import RunningMoments
from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.spec import Field, Spec
from support import returns_after, steps_of

BOTH_KINDS = pytest.mark.parametrize("rare_events", [False, True])


def moments_of(*batches, rare_events=False):
    moments = RunningMoments(1, rare_events=rare_events)
    for batch in batches:
        moments.update(batch.view(-1, 1), torch.clone)
    return moments


def bits(count):
    return (torch.arange(count) % 2).float()


@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (1e-30, 0), (1e30, 0), (2, 1e7), (1e-9, -1e-6)])
def test_units_and_offsets_vanish(unit, offset):
    rows = unit * bits(100) + offset
    moments = moments_of(*rows.split(10))
    assert_close(moments(rows[:2, None]), tensor([[-1.0], [1]]), atol=1e-3, rtol=0)
    assert_close(moments.inverse(moments(rows[:, None]))[:, 0], rows, atol=1e-3 * unit, rtol=0)


@BOTH_KINDS
@pytest.mark.parametrize(("place", "batch"), [(0, 10), (0, 200), (5, 1), (150, 10), (199, 50)])
@pytest.mark.parametrize("wild", [65535, -3e38])
def test_one_wild_value_flattens_nothing(wild, place, batch, rare_events):
    rows = bits(200)
    rows[place] = wild
    low, high = moments_of(*rows.split(batch), rare_events=rare_events)(tensor([[0.0], [1]]))
    assert high - low > 1.3


def test_an_error_code_that_keeps_coming_flattens_no_reading():
    rows = bits(1000)
    rows[7] = 65535
    assert moments_of(*[rows] * 50).spread < 0.6


@BOTH_KINDS
def test_a_rare_category_and_a_late_region_stay_visible(rare_events):
    rare = moments_of(torch.zeros(5000), torch.eye(100)[3], rare_events=rare_events)
    assert rare(tensor([[0.0], [1]]))[:, 0].tolist() == pytest.approx([0, 10], abs=0.02)
    batches = bits(5000), torch.cat([bits(400), 1000 + bits(100)])
    late = moments_of(*batches, rare_events=rare_events)
    assert late.variance.item() == pytest.approx(torch.cat(batches).var(correction=0).item())


@BOTH_KINDS
@pytest.mark.parametrize("departures", [(1e9, 1, 1), (1, 1e9, 1)])
def test_a_wild_value_among_the_first_rare_events_hides_none(departures, rare_events):
    batches = [each for size in departures for each in (size * torch.eye(100)[3], torch.zeros(100))]
    nothing, event = moments_of(*batches, rare_events=rare_events)(tensor([[0.0], [1]]))
    assert event - nothing > 2


def test_a_rare_prize_comes_to_count_in_full():
    rewards = 0.01 * bits(1000)
    rewards[7] = 100
    spread = moments_of(*[rewards] * 100, rare_events=True).spread.item()
    assert spread == pytest.approx(rewards.std().item(), rel=0.15)


@pytest.mark.parametrize("level", [0, 0.1, 101325])
def test_a_constant_reading_is_ignored_until_it_varies(level):
    moments = moments_of(*torch.full((77,), float(level)).split(10))
    assert moments(tensor([[level + 0.5]])) == 0 and moments.inverse(tensor([3.0])) == tensor(float(level))
    moments.update(level + bits(10)[:, None], torch.clone)
    assert moments(tensor([[level + 0.5]])) > 1


def test_ranks_agree_whatever_rows_each_has():
    shares, sent, barrier = [bits(50), tensor([*bits(20), 1e9]), bits(0)], {}, threading.Barrier(3)

    def run(rank):
        def total(values):
            sent[rank] = values
            barrier.wait(10)
            summed = sent[0] + sent[1] + sent[2]
            barrier.wait(10)
            return summed

        (moments := RunningMoments(1)).update(shares[rank][:, None], total)
        return moments.state_dict()

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(run, range(3))
    assert_close(others, [first, first], atol=0, rtol=0)
    assert first["count"] == 71 and first["variance"] < 1


def learned_from(rewards, **flags):
    """The normaliser after ``rewards [episodes, time]``."""
    steps = rewards.shape[1]
    spec = Spec(
        observation_fields=(Field(shape=(1,)),), action_shape=(2,), action_bounds=None, episode_steps=99
    )
    normalizer = Normalizer(spec, inputs=False, returns=True, discount=0.9)
    flags = flags or {"truncated": torch.eye(steps)[-1].expand(rewards.shape)}
    normalizer.update(steps_of(rewards.shape, reward=rewards, **flags), torch.clone)
    return normalizer


@pytest.mark.parametrize("steps", [1, 10])
@pytest.mark.parametrize(("unit", "offset"), [(1, 100), (1, -1e6), (1e-9, 0), (1e20, 1e23)])
def test_rewards_far_from_zero_stay_apart(unit, offset, steps):
    rewards = (offset + unit * bits(200)).view(-1, steps)
    worse, better = learned_from(rewards).reward(rewards.flatten()[:2])
    assert better - worse > 0.15 and max(abs(worse), abs(better)) < 10


def test_an_offset_that_pays_for_surviving_is_kept():
    rewards, valid = (100 + bits(40)).view(-1, 2), torch.ones(20, 2)
    assert learned_from(rewards, terminated=tensor([0, 1]).expand(20, 2)).returns.offset > 90
    valid[0, 1] = 0
    early = learned_from(rewards * valid, valid=valid, terminated=torch.eye(2)[[0] + [1] * 19])
    worse, better = early.reward(tensor([100.0, 101]))
    assert better / worse == pytest.approx(1.01)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_the_first_sparse_reward_counts_in_any_unit(unit):
    rewards = torch.zeros(5, 10)
    rewards[2, 9] = unit
    assert learned_from(rewards).reward(tensor([0.0, unit])).tolist() == pytest.approx([0, 50**0.5])


def test_a_wild_reward_is_squeezed_and_spares_the_others():
    rewards = bits(200).view(-1, 20)
    usual = learned_from(rewards).reward(tensor(1.0))
    rewards[0, 0] = 1e30
    one, large, larger, wild = learned_from(rewards).reward(tensor([1, 100, 200, 1e30]))
    assert one.item() == pytest.approx(usual.item(), rel=0.2) and 10 < large < larger < wild < 30


class Shop(gymnasium.Env):
    """It pays a large wage, and 1 more for repeating a faint cue. One reading and one wage are wild."""

    observation_space, action_space = (
        gymnasium.spaces.Box(-np.inf, np.inf, (1,)),
        gymnasium.spaces.Discrete(2),
    )
    episode_steps, steps = 10, 0

    def look(self):
        self.cue = self.np_random.integers(2)
        return np.float32([65535 if Shop.steps == 9 else 1e-9 * self.cue])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        Shop.steps += 1
        reward = 1e12 if Shop.steps == 30 else 10_000 + (action == self.cue)
        return self.look(), float(reward), False, False, {}


LEARNERS = {
    "PPO": {"epochs": 8, "batch_size": 256, "max_grad_norm": 0.5},
    "DQN": {"hidden_sizes": [32], "warmup_steps": 300, "batch_size": 64, "updates_per_step": 0.2},
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", LEARNERS)
def test_a_method_learns_through_all_of_that(method, seed):
    Shop.steps = 0
    lightning.seed_everything(seed, verbose=False)
    settings = {"normalize_observations": True, "normalize_returns": True, **LEARNERS[method]}
    _, (earned,) = returns_after(getattr(lightmeta, method), f"{__name__}:Shop", 12000, **settings)
    assert earned - 100_000 > 9.5
