import dataclasses

import numpy as np
import pytest
import torch
from torch import tensor
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

import lightmeta
from lightmeta import RSSM, Dreamer, nn
from lightmeta.agents import Experience
from lightmeta.functional.returns import lambda_returns
from lightmeta.functional.two_hot import symexp, symlog, symlog_bins, two_hot_loss, two_hot_mean
from lightmeta.methods.dreamer import Dream
from lightmeta.nn.models.world_model import Arrivals
from lightmeta.planners import CEM, MPPI
from support import fit, make, returns_after, small_data, some_trials, started, steps_of

LATENTS = {"categorical": nn.CategoricalLatent(variables=4, classes=8), "gaussian": nn.GaussianLatent(size=4)}
BINS = symlog_bins(255, 20)


def world(latent="gaussian", **options):
    small = {"memory_size": 24, "width": 32, "bins": 31, "symlog_limit": 3.0, "free_nats": 0.1}
    return nn.WorldModel(latent=LATENTS[latent], **small | options)


def test_two_hot_decoding_inverts_encoding():
    targets, logits = tensor([-3000.0, -0.3, 0, 0.01, 7.5]), torch.zeros(5, 255, requires_grad=True)
    two_hot_loss(logits, targets, BINS).sum().backward()
    encoded = logits.softmax(-1) - logits.grad
    assert ((encoded > 1e-6).sum(-1) <= 2).all()
    assert_close(two_hot_mean(encoded.where(encoded > 1e-6, 0).log(), BINS), targets, rtol=1e-4, atol=1e-6)
    assert two_hot_loss(logits[0], tensor(1e30), BINS).isfinite()
    assert_close(symexp(symlog(targets)), targets, rtol=1e-5, atol=0)


def test_reward_and_value_start_at_exactly_zero():
    model = Dreamer(small_data("toys:Slide").spec)
    state = torch.randn(9, model.world_model.size)
    assert not model.world_model.reward(state).any() and not model.critic(state).any()


@pytest.mark.parametrize(
    ("trace", "expected"), [(0, [6, 12, 7]), (1, [3.75, 5.5, 7]), (0.5, [5.6875, 8.75, 7])]
)
def test_lambda_returns(trace, expected):
    returns = lambda_returns(tensor([1.0, 2, 3]), tensor([10.0, 20, 8]), torch.full((3,), 0.5), trace)
    assert returns.tolist() == expected


def test_the_categorical_latent():
    latent, ours, theirs = (
        LATENTS["categorical"],
        torch.randn(5, 32, requires_grad=True),
        100 * torch.randn(5, 32),
    )
    p, q = (Categorical(0.99 * each.view(5, 4, 8).softmax(-1) + 0.01 / 8) for each in (ours, theirs))
    assert_close(latent.kl(ours, theirs), kl_divergence(p, q).sum(-1))
    assert_close(latent.sample(ours[0].expand(20_000, -1)).mean(0), p.probs[0].flatten(), atol=0.015, rtol=0)
    sample, weight = latent.sample(ours), torch.randn(5, 32)
    assert sample.unique().tolist() == [0, 1]
    gradients = [torch.autograd.grad((weight * each).sum(), ours) for each in (sample, p.probs.flatten(1))]
    assert_close(*gradients)


@pytest.mark.parametrize("latent", LATENTS)
def test_each_kl_moves_one_side_and_stops_at_the_floor(latent):
    model = world(latent, free_nats=1.0).built(small_data("toys:Slide").spec, 0.9)
    size = model.dynamics.latent.output_size
    posterior, prior = (3 * torch.randn(2, size)).requires_grad_().unbind()
    losses = model.kl_losses(posterior, prior)
    assert losses["dynamics_loss"].item() == pytest.approx(10 * losses["representation_loss"].item())
    for name, moved in [("dynamics_loss", [False, True]), ("representation_loss", [True, False])]:
        gradients = torch.autograd.grad(losses[name], [posterior, prior], allow_unused=True)
        assert [gradient is not None for gradient in gradients] == moved
    assert [loss.item() for loss in model.kl_losses(prior, prior).values()] == pytest.approx([1, 0.1])


def test_arrivals_show_the_new_start_and_end_only_with_the_trial():
    steps = steps_of(
        (1, 5),
        observation=[[[10], [11], [20], [21], [0]]],
        next_observation=[[[11], [12], [21], [22], [0]]],
        reward=[[1, 2, 3, 4, 0]],
        episode_start=[[1, 0, 1, 0, 0]],
        terminated=[[0, 1, 0, 1, 0]],
        valid=[[1, 1, 1, 1, 0]],
    )
    arrivals = {
        name: column.flatten()[:5].tolist()
        for name, column in Arrivals.along(steps)._asdict().items()
        if column is not None
    }
    assert arrivals["observation"] == [10, 11, 20, 21, 22]
    assert arrivals["reward"] == [0, 1, 2, 3, 4]
    assert arrivals["clock"] == [0, 1, 0, 1, 2]
    assert arrivals["terminated"] == [0, 0, 0, 0, 1]
    assert Arrivals.along(steps).valid.tolist() == [[1, 1, 1, 1, 1, 0]]


@pytest.mark.parametrize("case", ["dreamer", "dreamer-discrete"])
def test_filtering_step_by_step_equals_one_pass(case):
    model, data = make(case)
    trials, agent = some_trials(model, data), model.agent()
    states, _ = model.world_model(Arrivals.along(trials), model.normalizer, deterministic=True)
    memory = agent.initial_state(len(states), model.device)
    for time in range(trials.valid.shape[1]):
        step = trials[:, time]
        memory = agent.see(started(agent, memory, step), step.observation)
        assert_close(memory["state"], states[:, time])
        memory = agent.observe(
            memory, Experience(step.observation, step.action, step.reward, step.next_observation)
        )


def test_padding_changes_no_loss():
    data = small_data("toys:Wide")
    model = RSSM(data.spec, world_model=world())
    trials = some_trials(model, data)
    junk = 50 * (1 - trials.valid)
    assert junk.any()
    noisy = dataclasses.replace(
        trials, reward=trials.reward + junk, observation=trials.observation + junk[..., None]
    )
    losses = []
    for batch in (trials, noisy):
        torch.manual_seed(0)
        losses.append(model.held_out_losses(batch))
    assert_close(*losses)


def test_a_reset_clears_only_its_own_rows():
    model, data = make("dreamer-discrete")
    fit(model, data, 60).save_checkpoint("agent.ckpt", weights_only=True)
    agent = lightmeta.load("agent.ckpt", num_envs=2, planner=CEM(horizon=3))
    for _ in range(2):
        assert set(agent.act(np.zeros((2, 1)))) <= {0, 1}
        agent.observe([1, 1], np.zeros((2, 1)), [False, False], [False, False])
    agent.reset([True, False])
    assert agent.belief["state"].any(1).tolist() == [False, True]


def test_imagination_by_hand():
    model = Dreamer(small_data("toys:Slide").spec, world_model=world(), horizon=3, return_lambda=1.0)
    model.world_model.ending[-1].weight.data.zero_()
    model.world_model.ending[-1].bias.data.zero_()
    for head, index in [(model.world_model.reward, 20), (model.critic, 25)]:
        head.network[-1].bias.data[index] = 100
    reward, value = model.critic.bins[20], model.critic.bins[25]
    dream = model.imagine(torch.randn(2, model.world_model.size), tensor([1.0, 0.0]))
    assert dream.weight.tolist() == [[1, 0.5, 0.25], [0, 0, 0]]
    expected = [1.75 * reward + value / 8, 1.5 * reward + value / 4, reward + value / 2]
    assert_close(dream.target[0], torch.stack(expected))


def test_the_actor_loss_by_hand():
    model, data = make("dreamer-discrete", discrete_entropy_weight=0.1)
    fit(model, data, 1)
    model.return_range.copy_(tensor([0.0, 400.0]))
    target = torch.arange(101.0).unsqueeze(0)
    dream = Dream(None, None, torch.full_like(target, 10), target, torch.full_like(target, 0.5))
    loss = model.actor_loss(dream, torch.full_like(target, -2), torch.full_like(target, 3))
    assert loss.item() == pytest.approx(-0.5 * (-2 * 40 / (0.99 * 400 + 0.01 * 90) + 0.3))


@pytest.mark.parametrize("gradient", ["reinforce", "dynamics"])
def test_the_actor_loss_trains_only_the_actor(gradient):
    model, data = make("dreamer", actor_gradient=gradient, continuous_entropy_weight=0)
    fit(model, data, 60)
    dream = model.imagine(torch.randn(4, model.world_model.size), torch.ones(4))
    model.actor_loss(dream, *model.actor(dream.state, dream.action)).backward()
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None} == {"actor"}


QUICK = {
    "learning_rate": 0.01,
    "normalize_observations": True,
    "window_steps": 6,
    "batch_size": 32,
    "discount": 0.8,
}
DREAMS = {"hidden_sizes": [32], "horizon": 4, "imagined_starts": 96, "actor_learning_rate": 5e-3, **QUICK}


# Classes round a position at every step, and so drift much sooner than a Gaussian.
@pytest.mark.parametrize(("latent", "ahead", "share"), [("gaussian", 15, 0.25), ("categorical", 3, 0.6)])
def test_the_model_predicts_a_linear_system_and_can_be_planned_through(latent, ahead, share):
    data = lightmeta.TaskDataModule("toys:Slide", num_envs=16, test_trials=32)
    settings = QUICK | {"updates_per_step": 0.1, "learning_rate_decay_steps": 4000}
    model = RSSM(data.spec, world_model=world(latent, observation_weight=30), **settings)
    fitted = fit(model, data, 4000)
    arrivals = Arrivals.along(some_trials(model, data))
    states = model.world_model.open_loop(arrivals, model.normalizer, seen=3)
    predicted, real = (
        model.world_model.observation(states[:, ahead - 1], model.normalizer),
        arrivals.observation[:, 2 + ahead],
    )
    assert (predicted - real).square().mean() < share * (arrivals.observation[:, 2] - real).square().mean()

    fitted.save_checkpoint("model.ckpt", weights_only=True)
    for kind in (CEM, MPPI):
        planning = RSSM.load_from_checkpoint("model.ckpt", planner=kind(horizon=4, candidates=32, elites=4))
        assert some_trials(planning, data).reward.sum(1).mean() > -3  # Standing still earns -10.


@pytest.mark.parametrize("gradient", ["reinforce", "dynamics"])
def test_dreamer_learns_continuous_actions(gradient):
    model = world(observation_weight=30)
    _, (value,) = returns_after(
        Dreamer, "toys:Slide", 3500, world_model=model, actor_gradient=gradient, **DREAMS
    )
    assert value > -3


@pytest.mark.parametrize(("reads_reward", "expected"), [(None, 9.5), (False, 5)])
def test_dreamer_finds_the_hidden_arm_only_if_it_reads_rewards(reads_reward, expected):
    model = world("categorical", reads_reward=reads_reward)
    settings = DREAMS | {"discrete_entropy_weight": 0.1, "discount": 0.5, "horizon": 2, "learning_rate": 3e-3}
    _, returns = returns_after(Dreamer, "HiddenArm", 10_000, world_model=model, **settings)
    assert sum(returns) == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_dreamer_remembers_a_cue():
    settings = DREAMS | {
        "window_steps": 11,
        "discrete_entropy_weight": 0.1,
        "horizon": 2,
        "imagined_starts": 64,
    }
    settings |= {"learning_rate": 5e-3, "discount": 0.95, "updates_per_step": 0.05, "batch_size": 48}
    settings |= {"learning_rate_decay_steps": 40_000, "max_grad_norm": 1.0, "actor_learning_rate": 2e-3}
    data = small_data("toys:Cue", episode_steps=11, num_envs=32, test_trials=16)
    memory = world(representation_weight=0, dynamics_weight=0.01, bins=7, symlog_limit=2.0)
    fit(model := Dreamer(data.spec, world_model=memory, **settings), data, 40_000)
    trials = some_trials(model, data)
    assert trials.reward.sum(1).tolist() == (3 * (trials.observation[:, 0, 0] > 0)).tolist()


def test_returns_beyond_the_bins_stop_the_run():
    data = small_data("toys:Constant", env_kwargs={"reward": 1e4})
    with pytest.raises(lightmeta.TrainingError, match=r"bins end at 1.1e\+03.*normalize_returns"):
        fit(lightmeta.RSSM(data.spec, world_model=nn.WorldModel(symlog_limit=7)), data, 16)
