import re

import pytest
import torch
from torch.testing import assert_close

import lightmeta
from lightmeta import PEARL, ConfigError, nn
from lightmeta.functional import Gaussian
from lightmeta.replay import PrioritizedSampling
from support import fit, make, returns_after, small_data, some_trials, steps_of

QUICK = {"hidden_sizes": [32, 32], "learning_rate": 5e-3, "discount": 0.7, "temperature": 0.05}
QUICK |= {"warmup_steps": 500, "updates_per_step": 0.15, "steps_per_task": 8, "target_rate": 0.05}


def test_the_kl_is_a_mean_over_tasks():
    model, _ = make("pearl", kl_weight=0.1)
    for tasks in (1, 16):
        assert model.kl_loss(Gaussian(torch.ones(tasks, 4), torch.ones(tasks, 4))).item() == pytest.approx(
            0.2
        )


def conditioned(model, steps, z):
    return model.with_latents(steps, model.normalizer.step_features(steps), z, ())


def test_only_the_critic_trains_the_latent():
    model, _ = make("pearl")
    z = torch.randn(2, 3, 5, requires_grad=True)
    batch = conditioned(model, steps_of((2, 3), 7, 4), z)
    assert not batch.next_features.requires_grad
    model.actor_loss(batch, model.policy(batch.features.detach())).backward()
    assert z.grad is None
    model.critic_loss(batch).backward()
    assert z.grad.any()


def counting(**settings):
    data = small_data("toys:Counter", train_tasks=[{"length": 3}], episodes_per_trial=3)
    model = PEARL(data.spec, warmup_steps=1000, **settings)
    fit(model, data, 100)
    return model.sample_context(model.replay.sample_tasks(100))


def test_trial_context_is_the_first_episodes_of_one_trial():
    context, weight = counting()
    assert weight.sum(1).unique().tolist() == [3, 6]
    assert (context.reward * weight).unique(dim=0).tolist() == [[1, 2, 3, 0, 0, 0], [1, 2, 3] * 2]


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({"learns_without_context": True}, [0, 3, 6]),
        ({"redraw_steps": 2}, [2, 3, 5, 6, 8]),
        ({"redraw_steps": 2, "learns_without_context": True}, [0, 2, 3, 5, 6, 8]),
        ({"redraw_steps": "auto"}, [3, 6]),
    ],
)
def test_a_context_ends_where_the_agent_drew(settings, lengths):
    _, weight = counting(**settings)
    assert weight.sum(1).unique().tolist() == lengths


def test_a_redraw_follows_the_posterior_with_the_episodes_own_noise():
    model, data = make("pearl", redraw_steps=2)
    agent, trials = model.agent(), some_trials(model, data)
    noise = torch.randn(len(trials.valid), agent.noise_size)
    state = agent.start_episode(agent.initial_state(len(noise), "cpu"), noise)
    for time, known in enumerate([0, 2, 2, 4]):
        state = agent.observe(state, trials[:, time])
        posterior = model.infer_posterior(
            trials[:, :4], (torch.arange(4) < known).float().expand(len(noise), -1)
        )
        assert_close(state["latent"], posterior.mean + posterior.variance.sqrt() * noise)


def test_with_one_episode_it_adapts_only_by_drawing_again():
    (drawing,), (control,) = (
        returns_after(PEARL, "toys:TwoSides", 2500, {"episodes_per_trial": 1}, redraw_steps=steps, **QUICK)[1]
        for steps in ("auto", None)
    )
    # The first of four steps is a guess.
    assert drawing > 2.2 and abs(control) < 1


def test_a_thinned_context_keeps_its_weight():
    context, weight = counting(context_size=2)
    assert context.reward.shape == (100, 2)
    assert weight.sum(1).unique().tolist() == [3, 6]


def test_the_critic_may_see_dense_rewards_but_the_context_never_does():
    spec = small_data("SparsePointRobot").spec
    steps, z = steps_of((1, 1), 2, 2, reward=[[0.0]], dense_reward=[[-0.7]]), torch.zeros(1, 1, 5)
    assert conditioned(PEARL(spec), steps, z).reward == 0
    model = PEARL(spec, critic_reward="dense")
    assert conditioned(model, steps, z).reward == -0.7
    assert not model.context_features(steps).any()
    with pytest.raises(ConfigError, match="no dense reward"):
        PEARL(small_data("PointRobot").spec, critic_reward="dense")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"context": "transitions", "context_size": 4},
        {"latent": [nn.DeterministicBlock()]},
        {"encoder": nn.TemperedProductEncoder(), "latent": [nn.CategoricalBlock()]},
        {"encoder": nn.MeanEncoder(), "latent": [nn.LogitNormalBlock()]},
        {"encoder": nn.RecurrentEncoder(size=8), "latent": [nn.DirichletBlock(size=2)]},
        {"encoder": nn.CausalAttentionEncoder(size=8)},
        {"encoder": nn.SetAttentionEncoder(size=8)},
        {"reward_prediction_weight": 1.0, "critic_trains_encoder": False},
        {"precision": "bf16-mixed"},
    ],
    ids=lambda settings: re.sub(r"\W+", " ", str(settings)),
)
def test_it_adapts_to_a_hidden_sign(settings):
    _, returns = returns_after(PEARL, "toys:TwoSides", 2500, **QUICK, **settings)
    assert returns[1] > 3.2


def test_without_context_it_cannot():
    _, returns = returns_after(PEARL, "toys:TwoSides", 2500, encoder=nn.NoContext(), **QUICK)
    assert returns[1] == pytest.approx(0, abs=1e-6)


def test_told_the_task_it_needs_no_first_episode():
    _, returns = returns_after(PEARL, "toys:TwoSides", 2500, encoder=nn.TrueTask(), **QUICK)
    assert min(returns) > 3.2


def test_the_true_task_control_must_be_told_its_task():
    model, data = make("pearl-discrete", encoder=nn.TrueTask(), normalize_observations=False)
    fit(model, data, 60).save_checkpoint("agent.ckpt")
    agent = lightmeta.load("agent.ckpt", num_envs=2)
    for mistake in (lambda: agent.act([[0, 0]] * 2), agent.reset, lambda: agent.reset(task=[1, 2])):
        with pytest.raises(ConfigError, match=r"reset\(task=...\) with 2 number"):
            mistake()
    agent.reset(task=[[1, 2], [3, 4]])
    agent.reset([False, True], task=[[0, 0], [4, 0]])
    agent.act([[0, 0]] * 2)
    assert agent.belief["latent"].tolist() == [[1, 2], [4, 0]]
    with pytest.raises(lightmeta.CheckpointError, match="told its task"):
        lightmeta.export("agent.ckpt", "agent.onnx")


def test_a_step_latent_adapts_within_the_first_episode():
    step_latent = nn.StepLatent(encoder=nn.RecurrentEncoder(size=8), latent_size=2)
    _, returns = returns_after(
        PEARL, "toys:TwoSides", 4000, encoder=nn.NoContext(), step_latent=step_latent, **QUICK
    )
    # The first of four steps is a guess. Without the step latent this is the control that earns 0.
    assert min(returns) > 2.2 and max(returns) < 3.5


def test_a_step_latent_predicts_rewards_ahead_but_within_its_episode():
    spec = small_data("toys:TwoSides").spec
    step_latent = nn.StepLatent(latent_size=1, reward_prediction_weight=2).built(spec, 3)
    for weight in step_latent.reward_predictor.parameters():
        weight.data.zero_()
    reward = torch.arange(30.0).expand(4000, -1).unsqueeze(-1)
    for length, ahead in [(30, range(3, 15)), (5, [3, 4])]:
        valid, time = (reward[..., 0] < length).float(), torch.full((4000, 1), 3)
        _, losses = step_latent.sample(torch.zeros(4000, 30, 3), valid, time, reward)
        expected = 2 * sum(each**2 for each in ahead) / len(ahead)
        assert losses["step_reward_loss"].item() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"encoder": nn.RecurrentEncoder(), "context": "transitions"}, "reads steps in order"),
        ({"redraw_steps": 0}, "redraw_steps"),
        ({"final_temperature": 0.1}, "would both set α"),
        ({"latent": []}, "one or more LatentBlocks"),
        ({"latent": [nn.GaussianLatent()]}, "one or more LatentBlocks"),
        ({"encoder": nn.GRUEncoder()}, "ContextEncoder"),
        ({"encoder": nn.TrueTask()}, "hold no numbers"),
    ],
)
def test_an_impossible_pair_is_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        PEARL(small_data("toys:Constant").spec, **settings)


def test_it_adapts_with_discrete_actions():
    _, returns = returns_after(PEARL, "toys:TwoArms", 2500, **QUICK)
    assert returns[1] > 3.8 > 3 > returns[0]


def test_it_adapts_to_dynamics_from_a_single_transition():
    # One step shows the motor's sign only through s′. The policy sees the position, so it could probe
    # within an episode; the first move of episode 2 shows what the context alone gave.
    first_moves = {}
    for sees in (True, False):
        data = small_data("toys:Reversed", num_envs=16, episode_steps=2, test_trials=100)
        settings = {"context": "transitions", "context_size": 4, "next_observation_in_context": sees}
        model = PEARL(data.spec, **QUICK, **settings)
        fit(model, data, 2500)
        trials = lightmeta.Steps.from_trials(data.evaluation_trials(model.agent()))
        first_steps = trials[:, :1]
        posterior = model.encoder(model.context_features(first_steps), first_steps.valid)
        features = torch.cat([first_steps.observation[:, 0], posterior.mean], -1)
        moves = model.policy.act(features, deterministic=True) * trials.task[:, 0]
        first_moves[sees] = moves.mean().item()
    assert first_moves[True] > 0.8 > 0.4 > first_moves[False]


def test_a_task_whose_episodes_end_early_is_drawn_as_often_as_any():
    data = small_data("toys:Ledge", episode_steps=10)
    fit(model := PEARL(data.spec, sampling=PrioritizedSampling(recency=1e-9), warmup_steps=10**6), data, 1)
    model.create_stores()
    valid = torch.arange(10) < torch.tensor([[1], [10]])
    trials = steps_of((2, 10), data.spec.observation_size, 2, data.spec.task_size, valid=valid.float())
    model.take_in(trials, torch.arange(2))
    assert model.replay.sample_tasks(1000).bincount().tolist() == pytest.approx([500, 500], abs=1)
