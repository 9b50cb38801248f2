"""PPO's losses, and how the agents with memory read a trial."""

import math

import pytest
import torch
from scipy import integrate, special, stats
from torch import tensor
from torch.testing import assert_close

import lightmeta
from lightmeta import PPO, RL2, nn
from lightmeta.agents import Experience
from lightmeta.functional import Gaussian
from lightmeta.methods.ppo import Rollout
from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.nn.policies.head import ClippedNormal
from lightmeta.replay import Replay
from support import fit, make, returns_after, small_data, some_trials, started, steps_of

SPEC = small_data("toys:Constant", episode_steps=2, episodes_per_trial=2).spec
QUICK = {"learning_rate": 5e-3, "hidden_sizes": [32], "batch_size": 256, "normalize_observations": True}
ARMS = {"discount": 0.5, "discrete_entropy_weight": 0.1, **QUICK}


def with_value(model, value):
    model.value_function[-1].weight.data.zero_()
    model.value_function[-1].bias.data.fill_(value)
    model.create_stores()
    return model


def targets(method, **flags):
    """The λ-returns of a trial of two episodes, in which only the last step pays, and V is 4 everywhere."""
    model = with_value(method(SPEC, discount=0.5, gae_lambda=1.0), 4)
    columns = {"reward": [[0, 0, 0, 8]], "episode_start": [[1, 0, 1, 0]]} | flags
    model.take_in(steps_of((1, 4), **columns), tensor([0]))
    return model.rollout.state_dict()["columns"]["target"].flatten().tolist()


def test_without_memory_each_episode_stands_alone():
    assert targets(PPO, truncated=[[0, 1, 0, 1]]) == [1, 2, 5, 10]
    assert targets(PPO, terminated=[[0, 1, 0, 1]]) == [0, 0, 4, 8]


@pytest.mark.parametrize("method", ["RL2", "VariBAD"])
def test_with_memory_credit_crosses_the_inner_boundaries(method, monkeypatch):
    monkeypatch.setattr(
        lightmeta.Method, "new_replay", lambda self, size: Replay(self.spec, size, self.device)
    )
    method = getattr(lightmeta, method)
    assert targets(method, truncated=[[0, 1, 0, 1]]) == [1.25, 2.5, 5, 10]
    assert targets(method, terminated=[[0, 1, 0, 1]]) == [1, 2, 4, 8]
    # An episode of one step, beside one of three, sits out two.
    assert targets(method, terminated=[[1, 0, 0, 1]], episode_start=[[1, 1, 0, 0]]) == [0.25, 2, 4, 8]
    assert targets(method, truncated=[[1, 0, 0, 1]], episode_start=[[1, 1, 0, 0]]) == [1.25, 2.5, 5, 10]


def test_advantages_are_standardised_without_the_padding():
    model = with_value(PPO(SPEC, discount=0.0), 0)
    trials = steps_of((1, 4), reward=[[1, 3, 50, 50]], valid=[[1, 1, 0, 0]])
    rollout = model.compute_advantages(model.normalizer.transitions(trials), trials.valid)
    assert rollout.advantage[0, :2].tolist() == pytest.approx([-1, 1])


def test_losses_by_hand():
    model = with_value(PPO(SPEC, clip_range=0.1, value_weight=0.5), 1)
    zeros = torch.zeros(3, 1)
    batch = Rollout(
        zeros, zeros, torch.zeros(3), tensor([2.0, -1, 9]), tensor([3.0, 1, 9]), tensor([1.0, 1, 0])
    )
    assert model.actor_loss(batch, torch.full((3,), math.log(2))).item() == pytest.approx(-(2.2 - 2) / 2)
    assert model.value_loss(batch).item() == pytest.approx(0.5 * 4 / 2)


@pytest.mark.parametrize("case", ["rl2", "varibad", "varibad-sac"])
def test_training_sees_the_features_that_the_agent_acted_on(case):
    model, data = make(case)
    trials, agent = some_trials(model, data), model.agent()
    model.update_statistics(trials)
    batch = model.trunk.transitions(trials, model.trunk.summaries(trials))
    for row, length in enumerate(trials.valid.sum(1).long()):
        state = agent.initial_state(1, model.device)
        for time in range(length):
            step = trials[row : row + 1, time]
            state = started(agent, state, step)
            features = agent.features(state, step.observation)
            assert_close(features[0], batch.features[row, time])
            assert features[0, data.spec.observation_size + 1] == step.episode_start
            state = agent.observe(
                state, Experience(step.observation, step.action, step.reward, step.next_observation)
            )
        # The bootstrap reads the true last observation, and a memory that includes the last transition.
        last = agent.features(state | {"clock": state["clock"] - 1}, step.next_observation)
        assert_close(last[0], batch.next_features[row, length - 1])


@pytest.mark.parametrize(("chunk", "reached"), [(None, [True] * 8), (3, [False] * 6 + [True] * 2)])
def test_chunks_cut_the_gradient_but_not_the_memory(chunk, reached):
    whole, chunked = nn.GRUEncoder().built(SPEC), nn.GRUEncoder(gradient_steps=chunk).built(SPEC)
    chunked.load_state_dict(whole.state_dict())
    evidence = StepFeatures(*torch.randn(5, 2, 8, 1))
    evidence.reward.requires_grad_()
    summaries = chunked(evidence)
    assert_close(summaries, whole(evidence))
    summaries[:, -1].sum().backward()
    assert evidence.reward.grad.any(0).flatten().tolist() == reached


def test_ppo_learns_continuous_and_discrete_actions():
    assert returns_after(PPO, "toys:Peak", 10_000, {"num_envs": 128}, **QUICK)[1][0] > -0.05
    assert returns_after(PPO, "toys:Chain", 3000, {"num_envs": 128}, **QUICK)[1] == [1]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_rl2_is_bayes_optimal_on_two_arms(precision):
    encoder = nn.GRUEncoder(size=16, joint_embedding=32)
    _, returns = returns_after(
        RL2, "toys:TwoArms", 36_000, {"num_envs": 64}, precision, encoder=encoder, **ARMS
    )
    assert returns == [3.5, 4]


def test_rl2_is_at_chance_without_the_reward_input():
    encoder = nn.GRUEncoder(size=16, joint_embedding=32, reward_embedding=0)
    _, returns = returns_after(RL2, "toys:TwoArms", 36_000, {"num_envs": 64}, encoder=encoder, **ARMS)
    assert returns == [2, 2]


@pytest.mark.parametrize(("decay_steps", "share"), [(None, 1), (640, 0.5), (100, 0)])
def test_the_entropy_bonus_decays(decay_steps, share):
    data = small_data("toys:Constant")
    model = PPO(data.spec, continuous_entropy_weight=100, entropy_decay_steps=decay_steps, batch_size=8)
    fit(model, data, 160)
    before = model.actor.log_std.item()
    fit(model, data, 320)
    assert model.entropy_share == share
    assert (model.actor.log_std.item() - before > 0.06) == (share > 0)


def clipped_normal(mean, std):
    return ClippedNormal(Gaussian(torch.as_tensor(mean), torch.as_tensor(std) ** 2))


def test_a_clipped_number_has_its_tails_mass_at_a_bound():
    normal, actions = stats.norm(0.5, 2), torch.tensor([[-3], [-1], [0.2], [1], [7]])
    expected = [normal.logcdf(-1)] * 2 + [normal.logpdf(0.2)] + [normal.logsf(1)] * 2
    assert clipped_normal([[0.5]], [2.0]).log_prob(actions).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("mean", "std"), [(0.0, 0.05), (0.5, 2.0), (-1.2, 0.3), (9.0, 1.0)])
def test_a_clipped_numbers_entropy_is_the_integral(mean, std):
    normal = stats.norm(mean, std)
    between, _ = integrate.quad(lambda a: -normal.pdf(a) * normal.logpdf(a), -1, 1)
    expected = between + special.entr([normal.cdf(-1), normal.sf(1)]).sum()
    assert clipped_normal([mean] * 2, [std] * 2).entropy().item() == pytest.approx(2 * expected, abs=1e-5)


def test_a_mean_far_beyond_a_bound_moves_no_likelihood_ratio():
    mean = torch.tensor([[3.0], [500], [1e6]], requires_grad=True)
    numbers = clipped_normal(mean, [0.1])
    (numbers.log_prob(mean.detach() + 0.2) + numbers.entropy()).sum().backward()
    assert mean.grad.abs().max() < 1e-6


@pytest.mark.parametrize("clipped", [True, False])
def test_the_bonus_widens_only_an_unclipped_gaussian_for_ever(clipped):
    data = small_data("toys:Constant")
    settings = {"continuous_entropy_weight": 10, "learning_rate": 0.01, "batch_size": 8}
    fit(model := PPO(data.spec, clipped_gaussian=clipped, **settings), data, 320)
    std = model.actor.log_std.exp().item()
    assert 1.2 < std < 1.8 if clipped else std > 3


def test_a_gaussian_actor_of_ones_own_is_clipped_too():
    spec, actor = small_data("toys:Constant").spec, nn.GaussianActor(std=0.5)
    assert PPO(spec, actor=actor, clipped_gaussian=True).actor.clipped
    assert not PPO(spec, actor=actor).actor.clipped
