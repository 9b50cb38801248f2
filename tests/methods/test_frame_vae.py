"""The VAE of frames, and Skew-Fit."""

import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import tensor
from torch.nn.functional import pad
from torch.testing import assert_close

import lightmeta
from lightmeta import VAE, ConfigError, Field, SkewFit, nn
from lightmeta.callbacks import StateCoverage
from lightmeta.callbacks.coverage import coverage
from lightmeta.functional import Gaussian
from lightmeta.functional.likelihood import (
    ESTIMATORS,
    draw_by_weight,
    estimate_log_likelihood,
    neighbour_counts,
    skewed_weights,
)
from lightmeta.nn import Choices
from lightmeta.spec import Transitions
from support import Rows, fit, returns_after, small_data

LOG_P = -1.5155
NONE = torch.zeros(1, 0)


def estimate(mean, variance, samples, estimator, rows=1):
    """log p(1), for z ~ N(0, 1) and x|z ~ N(z, 1)."""
    posterior = Gaussian(torch.full((rows, 1), mean), torch.full((rows, 1), variance))
    return estimate_log_likelihood(
        lambda z: Gaussian(z, torch.ones(1)).log_prob(torch.ones(1)), posterior, samples, estimator
    )


@pytest.mark.parametrize("estimator", ["importance", "elbo"])
def test_with_the_true_posterior_every_sample_is_exact(estimator):
    assert_close(estimate(0.5, 0.5, 1, estimator, 50), torch.full((50,), LOG_P), atol=1e-4, rtol=0)


def test_with_a_wrong_posterior_only_importance_climbs_to_the_truth():
    importance, elbo = (
        [estimate(-0.5, 1.0, k, name, 4000).mean() for k in (1, 4, 300)] for name in ("importance", "elbo")
    )
    assert importance[0] < importance[1] < importance[2] == pytest.approx(LOG_P, abs=0.01)
    gap = Gaussian(tensor([-0.5]), tensor([1.0])).kl(Gaussian(tensor([0.5]), tensor([0.5])))
    assert elbo == pytest.approx([LOG_P - gap.item()] * 3, abs=0.1)


def test_the_other_estimators():
    for estimator in ("self_normalized", "prior"):
        assert estimate(0.3, 1.5, 200_000, estimator).item() == pytest.approx(LOG_P, abs=0.01)
    biased = Gaussian(tensor([0.5]), tensor([1.5])).log_prob(torch.ones(1)).item()
    assert estimate(0.5, 0.5, 200_000, "biased").item() == pytest.approx(biased, abs=0.01) and biased > LOG_P


@torch.no_grad()
def test_the_module_gives_the_analytic_likelihood_and_elbo():
    spec = dataclasses.replace(small_data("toys:Peak").spec, observation_fields=(Field(shape=(1,)),))
    model = VAE(spec, vae=nn.FrameVAE(latent_size=1, variance=1, hidden_sizes=[], kl_weight=2))
    encoder, decoder = model.vae.encoder[0], model.vae.decoder[0][0]
    for weight, value in zip(
        [*encoder.parameters(), *decoder.parameters()],
        [[[0.5], [0]], [0, math.log(0.5)], [[1]], [0]],
        strict=True,
    ):
        weight.copy_(tensor(value))
    assert model.log_likelihood([[1.0]], samples=1).item() == pytest.approx(LOG_P, abs=1e-4)
    losses = model.vae.losses(torch.ones(100_000, 1, 1), torch.ones(100_000, 1))
    assert losses["kl_loss"] == pytest.approx(0.25 + 0.5 - 1 - math.log(0.5))
    assert losses["reconstruction_loss"] + losses["kl_loss"] / 2 == pytest.approx(-LOG_P, abs=0.01)


@torch.no_grad()
def test_the_decoders_likelihoods():
    def log_prob(value, output, **settings):
        vae = nn.FrameVAE(**settings).built(Field(kind="image", shape=(1, 2)))
        vae.decoder[0][-1].weight.zero_()
        vae.decoder[0][-1].bias.fill_(output)
        return vae.log_prob(torch.full((1, 2), 255 * value), torch.zeros(1, 4), NONE).item() / 2

    assert log_prob(0.5, math.log(4), decoder="bernoulli") == pytest.approx(0.5 * math.log(0.8 * 0.2))
    assert log_prob(1.0, -200, decoder="bernoulli") == -200
    assert log_prob(1.0, 0.5, variance=0.25) == pytest.approx(-0.5 - 0.5 * math.log(math.pi / 2))


@pytest.mark.parametrize("decoder", ["bernoulli", "gaussian"])
def test_likelihoods_of_images_are_finite(decoder):
    data = small_data("GoalPoint", env_kwargs={"image_size": 48})
    model = VAE(data.spec, vae=nn.FrameVAE(decoder=decoder, channels=[4, 4]))
    images = np.random.default_rng(0).integers(256, size=(3, 48, 48, 3))
    for estimator in ESTIMATORS:
        values = model.log_likelihood(images, samples=5, estimator=estimator)
        assert values.isfinite().all() and (values < -1000).all()


def test_the_module_learns_the_density_of_what_it_sees():
    # Positions are uniform on a square of area 4. An untrained model gives about -15.
    data = {"episode_steps": 1, "num_envs": 500, "test_tasks": 4, "test_trials": 4}
    vae = nn.FrameVAE(latent_size=2, variance=0.02, hidden_sizes=[32])
    model, _ = returns_after(
        VAE, "GoalPoint", 8000, data, vae=vae, learning_rate=1e-2, learning_rate_decay_steps=8000
    )
    assert -1.85 < model.log_likelihood(2 * torch.rand(1000, 2) - 1).mean() < -math.log(4)
    assert model.log_likelihood([[2.0, 2.0]]) < -6 and model.losses["test"]["loss"] < 3


def trained(vae, frames_of, steps=400):
    """``frames_of`` gets a position that changes within an episode, and an appearance that does not."""
    vae = vae.built(Field(shape=(2,)))
    optimizer = torch.optim.Adam(vae.parameters(), 1e-2, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / steps)
        optimizer.zero_grad()
        frames = frames_of(
            pad(torch.rand(64, 4, 1) + 1, (0, 0, 1, 0), value=1.5), torch.rand(64, 1, 1).expand(-1, 5, -1) + 1
        )
        sum(vae.losses(frames[:, 1:], frames[:, 0]).values()).backward()
        optimizer.step()
    return vae.requires_grad_(False)


@pytest.mark.parametrize("decoder", ["learned", "gaussian"])
def test_only_a_learned_variance_finds_the_noise(decoder):
    spread = tensor([1.0, 0.3])
    vae = nn.FrameVAE(latent_size=1, decoder=decoder, variance=0.5, hidden_sizes=[])
    vae = trained(vae, lambda *_: spread * torch.randn(64, 5, 2))
    frames = spread * torch.randn(2000, 2)
    gap = Gaussian(torch.zeros(2), spread**2).log_prob(frames) - vae.log_likelihood(frames, frames[:, :0])
    assert (gap.mean().abs() < 0.05) == (decoder == "learned")


@pytest.mark.parametrize(("kind", "latent_size"), [(nn.ContextVAE, 1), (nn.FrameVAE, 2)])
def test_position_follows_z_and_appearance_follows_the_context(kind, latent_size):
    vae = kind(latent_size=latent_size, variance=0.008, hidden_sizes=[32])
    vae = trained(vae, lambda *parts: 2 * torch.cat(parts, -1) - 3)
    frames, first, other = tensor([[-0.6, -0.6]]), tensor([[0, -0.6]]), tensor([[0, 0.6]])
    mixed = vae.decode(vae.posterior(frames, vae.context(first)).mean, vae.context(other))
    assert_close(mixed, tensor([[-0.6, 0.6 if kind is nn.ContextVAE else -0.6]]), atol=0.2, rtol=0)


@pytest.mark.parametrize("kind", [nn.RecurrentVAE, nn.FrameVAE])
def test_only_a_recurrent_code_survives_occlusion(kind):
    vae = trained(
        kind(latent_size=2, variance=0.002, hidden_sizes=[32]), lambda _, still: still.repeat(1, 1, 2)
    )
    frames = tensor([[[1.2] * 2, [1.2] * 2, [0, 0]], [[1.8] * 2, [1.8] * 2, [0, 0]]])
    context = NONE.expand(2, -1)
    codes, _ = vae.codes(frames, context)
    assert ((vae.decode(codes[:, -1], context) - frames[:, 0]).abs().max() < 0.1) == (kind is nn.RecurrentVAE)
    memory = None
    for time in range(3):
        code, memory = vae.codes(frames[:, time, None], context, memory)
        assert_close(code[:, 0], codes[:, time], atol=1e-5, rtol=0)


@pytest.mark.parametrize("detach_means", [False, True])
def test_detached_means_keep_the_memory_loss_from_the_encoder(detach_means):
    vae = nn.RecurrentVAE(detach_means=detach_means).built(Field(shape=(2,)))
    vae.losses(torch.rand(5, 3, 2), torch.rand(5, 2))["memory_loss"].backward()
    assert (vae.encoder[0].weight.grad is None) == detach_means


def test_the_vae_asks_which_part_to_model():
    with pytest.raises(ConfigError, match="must be one of joints, image"):
        VAE(small_data("toys:Camera").spec)
    with pytest.raises(ConfigError, match="channels are for images"):
        VAE(small_data("GoalPoint").spec, vae=nn.FrameVAE(channels=[4]))


def test_data_without_a_likelihood_is_refused():
    data = small_data("GoalPoint")
    for method in (VAE, SkewFit):
        with pytest.raises(ConfigError, match="bernoulli, which needs numbers on"):
            fit(method(data.spec, vae=nn.FrameVAE(decoder="bernoulli")), data, 16)
    with pytest.raises(ConfigError, match="wander_steps must be fewer"):
        SkewFit(data.spec, wander_steps=4)
    model, images = VAE(small_data("toys:Camera").spec, key="image"), np.full((1, 6, 8, 3), 200, np.uint8)
    with pytest.raises(ConfigError, match="scaled to"):
        model.log_likelihood(images / 255)
    with pytest.raises(ConfigError, match="samples must be above 0"):
        model.log_likelihood(images, samples=0)


def test_an_episodes_codes_read_its_past():
    spec, episode = small_data("GoalPoint").spec, np.float32([[0.5, 0], [0, 0.5], [0, 0.5]])
    model = VAE(spec, vae=nn.ContextVAE())
    assert_close(model.codes(episode), model(episode, episode[[0, 0, 0]]).mean)
    model = VAE(spec, vae=nn.RecurrentVAE())
    codes = model.codes(episode)
    assert_close(codes[:2], model.codes(episode[:2]))
    assert not torch.equal(codes[1], codes[2])


@pytest.mark.parametrize(("skew", "expected"), [(0, 0.9), (-0.5, 0.75), (-1, 0.5)])
def test_skew_flattens_the_masses(skew, expected):
    weights = skewed_weights(tensor([0.9] * 9 + [0.1]).log() - 5000, skew)
    assert weights[:9].sum() == pytest.approx(expected, abs=1e-3)
    assert (draw_by_weight(weights, torch.rand(50_000)) < 9).float().mean() == pytest.approx(
        expected, abs=0.01
    )


def test_each_code_counts_itself_and_those_within_the_radius():
    assert neighbour_counts(tensor([[0, 0], [0.3, 0.4], [0.6, 0.8], [5, 5]]), 0.51).tolist() == [2, 3, 2, 1]
    assert neighbour_counts(30 * torch.randn(200, 4), 1e-9).eq(1).all()


@pytest.mark.parametrize(
    ("radius", "skew", "power"), [(0.5, -1, 0), (0.5, -0.5, 0.5), (0.5, 0, 1), (None, -1, 1)]
)
def test_neighbours_skew_the_frames_that_the_vae_finds_equally_likely(radius, skew, power):
    data = small_data("GoalPoint")
    model = SkewFit(data.spec, skew=skew, neighbour_radius=radius, warmup_steps=0, updates_per_step=0.01)
    model.vae.log_likelihood = lambda frames, *_, **__: torch.zeros(len(frames))
    fit(model, data, 200)
    model.vae.codes = lambda frames, _: ((frames[..., :1] > 0.5).float().expand(-1, -1, 4), None)
    model.weigh_frames()
    rare = model.weighted["code"][:, 0].bool()
    masses = [int(rare.sum()) ** power, int((~rare).sum()) ** power]
    assert 0 < rare.float().mean() < 0.4
    assert model.weighted["weight"][rare].sum().item() == pytest.approx(masses[0] / sum(masses), abs=1e-4)


def test_coverage_is_the_evenly_visited_share():
    assert coverage(tensor([[0.5, 0.5], [0, 0]])) == pytest.approx(0.5)


def test_a_batch_pays_minus_the_latent_distance_to_a_later_or_a_drawn_goal():
    data = small_data("GoalPoint")
    model = SkewFit(
        data.spec, warmup_steps=0, updates_per_step=0.1, batch_size=4000, future_share=0.3, goals="prior"
    )
    fit(model, data, 16)
    batch = model.sample_batch()
    _, code, goal, offset = batch.next_features.split([2, 4, 4, 4], -1)
    assert_close(batch.reward, -(code - goal).norm(dim=-1))
    assert torch.equal(batch.features[:, 6:10], goal) and torch.equal(offset, goal - code)
    later = (goal.unsqueeze(1) == model.encoded["next_code"].unique(dim=0)).all(-1).any(-1)
    assert torch.equal(model.in_hindsight(later), later)
    assert later.float().mean() == pytest.approx(0.3, abs=0.03) and goal[~later].std() == pytest.approx(
        1, abs=0.05
    )
    model.max_distance = 1
    assert model.sample_batch().reward.min() == -1


@pytest.mark.parametrize(
    ("actions", "choices", "expected"),
    [
        ("numbers", (tensor([[[0.5, 1.0]]] * 2), torch.ones(2, 1)), 0.5**2 + 1),
        ("choices", (None, tensor([[0.75, 0.25]] * 2)), 0.25 * 2),
    ],
)
def test_only_the_steps_that_reached_their_goal_are_imitated(actions, choices, expected):
    spec = small_data("GoalPoint").spec
    spec = dataclasses.replace(spec, action_bounds=None) if actions == "choices" else spec
    model = SkewFit(spec, imitation_weight=3, future_share=0.5)
    model.policy.forward = lambda _: Choices(*choices, log_prob=None)
    batch = Transitions(torch.zeros(2, 1), tensor([[1.0, 0], [0, 1]]), None, torch.ones(2, 1), None)
    assert model.imitation_loss(batch).item() == pytest.approx(3 * expected / 2)
    assert model.imitation_loss(batch._replace(next_features=batch.features)) == 0, "It was blocked."


def test_octaves_add_the_waves_of_both_codes():
    agent = SkewFit(small_data("GoalPoint").spec, vae=nn.FrameVAE(latent_size=1), octaves=1).agent()
    nothing, quarter = torch.zeros(1, 0), math.pi / 4
    features = agent.joined(nothing, nothing, tensor([[quarter]]), tensor([[0.0]]))
    assert_close(features, tensor([[quarter, 0, -quarter, 1, 0, 0, 1]]))


def test_a_share_of_the_episodes_are_those_of_the_heaviest_frames():
    data = small_data("GoalPoint")
    model = SkewFit(data.spec, warmup_steps=10**6, encoded_episodes=400, skewed_share=0.75)
    fit(model, data, 400)
    model.weighted["weight"].zero_()[5] = 1
    frames = torch.cat([each.next_observation[..., model.columns] for each in model.sample_episodes()])
    holds = (frames == model.weighted["frames"][5, -1]).all(-1).any(-1)
    assert holds[:300].all() and holds[300:].float().mean() < 0.1


def test_two_in_three_drawn_goals_are_the_nearest_of_their_draws():
    model = SkewFit(small_data("GoalPoint").spec, goal_draws=2)
    draws = tensor([[5.0], [5], [5], [5], [1], [1], [9], [1]])
    agent = SimpleNamespace(propose=lambda noise: draws.view_as(noise))
    assert model.drawn_goals(torch.zeros(4, 1), agent).flatten().tolist() == [5, 1, 5, 5]


def test_episodes_are_encoded_alike_in_parts_and_at_once(monkeypatch):
    data = small_data("GoalPoint")
    model = SkewFit(data.spec, warmup_steps=10**6, encoded_episodes=7)
    fit(model, data, 400)
    found = []
    for numbers, parts in [(1, 7), (10**9, 1)]:
        monkeypatch.setattr("lightmeta.methods.skew_fit.PART_NUMBERS", numbers)
        assert len([*model.sample_episodes()]) == parts
        torch.manual_seed(0)
        model.encode_episodes()
        found.append({name: model.encoded[name].clone() for name in ("next_code", "row", "steps_left")})
    assert_close(*found)


def test_training_reads_neither_the_envs_goal_nor_its_reward():
    weights = []
    for goal in ([0.05, 0], [-1, 1]):
        torch.manual_seed(0)
        data = small_data("GoalPoint", train_tasks=[{"start": [0, 0], "goal": goal}])
        fit(model := SkewFit(data.spec, warmup_steps=16, updates_per_step=0.2, weighted_frames=8), data, 64)
        weights.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    assert torch.equal(*weights)


def test_skew_covers_more_than_none_and_goals_are_reached():
    outcomes = []
    for skew in (-1, 0):
        torch.manual_seed(0)
        data = lightmeta.TaskDataModule(
            "GoalPoint",
            env_kwargs={"start": "origin"},
            episode_steps=12,
            num_envs=64,
            test_tasks=100,
            test_trials=100,
            batches_per_epoch=20,
        )
        vae = nn.FrameVAE(latent_size=2, variance=0.002, hidden_sizes=[32])
        settings = {
            "discount": 0.8,
            "learning_rate": 5e-3,
            "batch_size": 64,
            "hidden_sizes": [32, 32],
            "target_rate": 0.05,
            "temperature": 0.1,
        }
        model, logger = (
            SkewFit(
                data.spec,
                vae=vae,
                skew=skew,
                updates_per_step=0.06,
                vae_updates_per_step=0.03,
                wander_steps=1,
                weighted_frames=512,
                **settings,
            ),
            Rows(),
        )
        fit(model, data, 16_000, callbacks=[StateCoverage()], logger=logger).test(model, data, verbose=False)
        outcomes.append(
            (
                [row["train/coverage"] for row in logger.rows if "train/coverage" in row][-1],
                model.summary("test")["success_rate"],
            )
        )
    (skewed, reached), (plain, _) = outcomes
    assert skewed > 1.5 * plain and reached > 0.6, outcomes


@pytest.mark.parametrize(("unit", "origin"), [(1e-6, 0), (1e3, 1e6)])
def test_a_vectors_units_change_only_the_jacobian(unit, origin):
    def calibrated(frames):
        torch.manual_seed(0)
        (vae := nn.FrameVAE().built(Field(shape=(2,)))).calibrate(frames, lambda values: values)
        return vae

    frames, z, context = torch.randn(50, 2), torch.randn(50, 4), torch.zeros(50, 0)
    frames = (frames - frames.mean(0)) / frames.std(0, correction=0) / 2
    plain, other = calibrated(frames), calibrated(moved := frames * unit + origin)
    assert plain.unit.tolist() == [1, 1] and not plain.centre.any()
    close = {"atol": 0.02, "rtol": 1e-3}
    torch.testing.assert_close(
        other.posterior(moved, context).mean, plain.posterior(frames, context).mean, **close
    )
    torch.testing.assert_close((other.decode(z, context) - origin) / unit, plain.decode(z, context), **close)
    expected = plain.log_prob(frames, z, context) - 2 * np.log(unit)
    torch.testing.assert_close(other.log_prob(moved, z, context), expected, **close)
