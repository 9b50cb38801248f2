"""The encoders and the latents that task inference is put together from."""

import math
from functools import partial

import pytest
import torch
from torch import distributions, tensor
from torch.testing import assert_close

from lightmeta import nn
from lightmeta.agents import Experience
from lightmeta.functional.sequences import spread_over
from lightmeta.functional.simplex import GAMMA_NOISE, gamma_from_noise
from lightmeta.nn.inference.task_latents import TaskLatent
from lightmeta.nn.inputs.normalizer import StepFeatures
from support import BLOCKS, fit, make, small_data, some_trials

SETS = [nn.ProductEncoder, nn.TemperedProductEncoder, nn.MeanEncoder, nn.SetAttentionEncoder]
ORDERED = [nn.RecurrentEncoder, nn.CausalAttentionEncoder, partial(nn.RecurrentEncoder, reward_change=True)]


@pytest.fixture(scope="module")
def spec():
    return small_data("toys:Wide", episodes_per_trial=2).spec


class Own(nn.ContextEncoder):
    """A user's encoder, which defines only the two required methods."""

    def build(self, spec, transition_size, latent):
        super().build(spec, transition_size, latent)
        self.inner = nn.ProductEncoder().built(spec, transition_size, latent)

    def forward(self, context, weight):
        return self.inner(context, weight)


def pooled(spec, kind, block, factors, weight):
    """The posterior, where each transition is its own factor's parameters."""
    encoder = kind().built(spec, 1, TaskLatent([block], 1))
    encoder.network, encoder.latent.constrain = torch.nn.Identity(), lambda parameters: parameters
    return encoder(tensor([factors]), tensor([weight], dtype=torch.float32))


@pytest.mark.parametrize(
    ("kind", "weight", "mean", "variance"),
    [
        (nn.ProductEncoder, [1, 1], 1, 0.75),
        (nn.ProductEncoder, [1, 0], 0, 1),
        (nn.ProductEncoder, [1, 3], 2, 0.5),
        (nn.TemperedProductEncoder, [1, 1], 1, 1.5),
        (nn.TemperedProductEncoder, [1, 3], 2, 2),
        (nn.MeanEncoder, [1, 1], 2, 2),
        (nn.MeanEncoder, [1, 3], 3, 2.5),
    ],
)
def test_pooling_two_gaussians(spec, kind, weight, mean, variance):
    posterior = pooled(spec, kind, nn.GaussianBlock(), [[0.0, 1.0], [4.0, 3.0]], weight)
    assert (posterior.mean.item(), posterior.variance.item()) == pytest.approx((mean, variance))


def test_pooling_classes_and_shares(spec):
    logits = [[math.log(0.8), math.log(0.2)], [-900.0, -900.0]]
    for kind, weight, odds in [(nn.ProductEncoder, [2, 1], 16), (nn.TemperedProductEncoder, [1, 1], 2)]:
        chance = pooled(spec, kind, nn.CategoricalBlock(size=2), logits, weight).mean[0, 0]
        assert chance == pytest.approx(odds / (1 + odds), abs=1e-4)
    shares = pooled(spec, nn.ProductEncoder, nn.DirichletBlock(size=2), [[1.0, 2.0], [5.0, 2.0]], [1, 1])
    assert shares.parameters.tolist() == [[3, 2]]
    assert_close((shares.mean, shares.variance), (tensor([[0.6, 0.4]]), tensor([[0.04, 0.04]])))


def test_a_combined_kl_is_the_sum_of_the_closed_forms():
    blocks = [*BLOCKS[:2], nn.DirichletBlock(prior_concentration=2), nn.LogitNormalBlock(prior_variance=4)]
    latent = TaskLatent([*blocks, nn.DeterministicBlock()], 3)
    ours, theirs = (nn.Posterior(latent, latent.constrain(torch.randn(5, 21))) for _ in range(2))

    def reference(parameters):
        mean, variance, logits, alpha, logit_mean, logit_variance, _ = parameters.split(3, -1)
        normals = [
            distributions.Normal(m, v.sqrt()) for m, v in [(mean, variance), (logit_mean, logit_variance)]
        ]
        normals = [distributions.Independent(normal, 1) for normal in normals]
        return [*normals, distributions.Categorical(logits=logits), distributions.Dirichlet(alpha)]

    prior = tensor([0.0, 1, 0, 2, 0, 4, 0]).repeat_interleave(3).expand(5, -1)
    for other, parameters in [(theirs, theirs.parameters), (None, prior)]:
        expected = sum(map(distributions.kl_divergence, reference(ours.parameters), reference(parameters)))
        assert_close(ours.kl(other), expected, atol=1e-4, rtol=1e-4)
    assert_close(ours.sample()[:, 3:12].unflatten(1, (3, 3)).sum(-1), torch.ones(5, 3))


def test_a_cold_gumbel_softmax_picks_each_class_by_its_chance():
    chance, block = tensor([0.1, 0.3, 0.6]), nn.CategoricalBlock(temperature=0.01).built(3)
    assert_close(block.sample(chance.log(), torch.randn(40_000, 3)).mean(0), chance, atol=0.01, rtol=0)


@pytest.mark.parametrize("concentration", [0.2, 1.0, 7.0])
def test_gamma_samples_and_their_gradients(concentration):
    alpha = torch.full((100_000, 1), concentration, requires_grad=True)
    samples = gamma_from_noise(alpha, torch.randn(100_000, GAMMA_NOISE))
    levels = torch.special.gammainc(tensor(concentration), samples.detach().flatten().sort().values)
    assert_close(levels, torch.linspace(0, 1, 100_000), atol=0.01, rtol=0)
    samples.sum().backward()
    assert alpha.grad.mean() == pytest.approx(1, abs=0.03)  # The mean is α.


@pytest.mark.parametrize("kind", [*SETS, *ORDERED, Own])
def test_a_context_can_be_padded_and_read_step_by_step(spec, kind):
    encoder, context = kind().built(spec, 6, TaskLatent(BLOCKS, 2)), torch.randn(2, 7, 6)
    memory = encoder.empty_memory(2, "cpu")
    for length in range(8):
        weight = (torch.arange(7) < length).float().expand(2, -1)
        whole = encoder(context, weight)
        assert_close(encoder.recall(memory).parameters, whole.parameters, atol=1e-4, rtol=1e-4)
        if isinstance(encoder, nn.CausalEncoder):
            prefixes = encoder.prefixes(context, torch.ones(2, 7)).parameters
            assert_close(prefixes[:, length], whole.parameters, atol=1e-4, rtol=1e-4)
        assert bool(whole.kl().any()) == (length > 0)
        (whole.kl().sum() + whole.sample().square().sum()).backward()
        assert all(each.grad.isfinite().all() for each in encoder.parameters())
        memory = encoder.remember(memory, context[:, length % 7])


@pytest.mark.parametrize("kind", [*SETS, *ORDERED])
def test_only_an_ordered_encoder_minds_the_order(spec, kind):
    encoder, context = kind().built(spec, 6, TaskLatent(BLOCKS, 2)), torch.randn(2, 5, 6)
    forwards, backwards = (encoder(each, torch.ones(2, 5)).parameters for each in (context, context.flip(1)))
    assert torch.allclose(forwards, backwards, atol=1e-5) == (not encoder.needs_order) == (kind in SETS)


@pytest.mark.parametrize("kind", SETS)
def test_a_weight_of_two_is_two_copies(spec, kind):
    encoder, context = kind().built(spec, 6, TaskLatent(BLOCKS, 2)), torch.randn(1, 2, 6)
    copies = encoder(context[:, [0, 1, 1]], torch.ones(1, 3))
    assert_close(encoder(context, tensor([[1.0, 2.0]])).parameters, copies.parameters)


def test_a_transformer_steps_as_it_reads_even_past_its_window(spec):
    encoder = nn.TransformerEncoder(size=8, layers=2).built(spec)
    evidence = StepFeatures(*(torch.randn(2, 3 * spec.trial_steps, size) for size in (7, 4, 1, 7, 7)))
    memory = encoder.empty_memory(2, "cpu")
    for time, summary in enumerate(encoder(evidence)[:, :-1].unbind(1)):
        assert_close(memory["summary"], summary, atol=1e-5, rtol=1e-4)
        memory = encoder.remember(memory, StepFeatures(*(column[:, time] for column in evidence)))


def test_the_step_latent_is_in_training_what_it_was_in_acting():
    model, data = make("pearl-ocean")
    fit(model, data, 60)
    episodes = model.replay.sample_task_episodes(model.replay.sample_tasks(50))
    assert episodes.episode_start.mul(episodes.valid).tolist() == [[1, 0, 0, 0]] * 50
    assert (episodes.terminated + episodes.truncated)[:, -1].all() and not episodes.valid.all()
    agent = model.agent()
    noise, posteriors = torch.randn(50, agent.noise_size), []
    for time in range(4):
        posteriors.append(
            model.step_latent(model.context_features(episodes), episodes.valid, torch.full((50, 1), time))
        )
    assert not posteriors[1].kl().any() and posteriors[2].kl().all()  # It refreshes every two steps.

    # What an earlier episode showed is forgotten.
    earlier = some_trials(model, data)[:1, 0].map(lambda column: column.expand(50, *column.shape[1:]))
    state = agent.start_episode(agent.observe(agent.initial_state(50, "cpu"), earlier), noise)
    for time, posterior in enumerate(posteriors):
        step, expected = episodes[:, time], posterior.sample(noise[:, None, -2:])[:, 0]
        valid = step.valid.bool()
        assert_close(agent.belief(state)["step_latent"][valid], expected[valid])
        state = agent.observe(
            state, Experience(step.observation, step.action, step.reward, step.next_observation)
        )


def test_places_are_spread_evenly_over_a_mask():
    mask = tensor([[0.0, 1, 1, 0, 1], [1, 0, 0, 0, 0]])
    assert spread_over(mask, 6).tolist() == [[1, 1, 2, 2, 4, 4], [0] * 6]
