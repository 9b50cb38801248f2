import dataclasses

import pytest
import torch
from torch import tensor
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.testing import assert_close

from lightmeta import ConfigError, Steps, TaskDataModule, VariBADVAE, nn
from lightmeta.agents import Experience
from lightmeta.functional import Gaussian
from lightmeta.nn.memory.gru import run_gru
from support import make, small_data, some_trials, started, steps_of, trainer

DECODERS = {
    "gaussian": lambda **options: nn.GaussianRewardDecoder(**options),
    "gaussian-on-state": lambda **options: nn.GaussianRewardDecoder(reads="next_state", **options),
    "bernoulli": lambda **options: nn.BernoulliRewardDecoder(**options),
    "bernoulli-on-transition": lambda **options: nn.BernoulliRewardDecoder(reads="transition", **options),
    "state": lambda **options: nn.StateDecoder(**options),
    "cell": lambda step_samples, **options: nn.CellRewardDecoder(**options),
    "task": lambda step_samples, **options: nn.TaskDecoder(**options),
}


def setting(kind, step_samples=None, **options):
    """A VAE and padded trials. The observation, the action and the latent all differ in size."""
    data = small_data("GridNavi" if kind == "cell" else "toys:Wide", episodes_per_trial=2, test_tasks=4)
    spec = dataclasses.replace(data.spec, reward_levels=(0.0, 1.0))
    decoder = DECODERS[kind](step_samples=step_samples, weight=2.0)
    model = VariBADVAE(spec, vae=nn.BeliefVAE(latent_size=6, decoders=[decoder], **options))
    trials = some_trials(model, data)
    trials = trials.map(
        lambda column: torch.cat([column, column.new_zeros(4, 8, *column.shape[2:])], 1)[:, :8]
    )
    valid = trials.valid * (torch.arange(8) < tensor([[8], [5], [8], [3]]))
    return model, dataclasses.replace(trials, valid=valid, reward=torch.randint(2, (4, 8)).float())


def error_of_step(kind, decoder, z, step):
    change = step.next_observation - step.observation
    if kind == "cell":
        x, y = step.next_observation.long()
        return cross_entropy(decoder.network(z)[5 * x + y], step.reward)
    if kind == "state":
        return (decoder.network(torch.cat([z, step.observation, step.action])) - change).square().mean()
    more = [change, step.action] if decoder.reads == "transition" else []
    (output,) = decoder.network(torch.cat([z, step.next_observation, *more]))
    return cross_entropy(output, step.reward) if "bernoulli" in kind else (output - step.reward) ** 2


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(Gaussian, "sample", lambda belief: belief.mean)


@pytest.mark.parametrize(("decode", "prior"), [("trial", "previous"), ("past", "fixed")])
@pytest.mark.parametrize("kind", DECODERS)
@torch.no_grad()
def test_the_elbo_equals_a_loop_over_its_terms(kind, decode, prior, no_noise):
    model, trials = setting(kind, belief_samples=None, kl_weight=0.3, decode=decode, prior=prior)
    (decoder,), reconstruction, kl = model.vae.decoders, 0, 0
    for row, length in enumerate(trials.valid.sum(1).int().tolist()):
        beliefs, previous, share = model(trials[row : row + 1, :length]), Normal(0, 1), 1 / (4 * (length + 1))
        for time, (mean, variance) in enumerate(zip(beliefs.mean[0], beliefs.variance[0], strict=True)):
            belief = Normal(mean, variance.sqrt())
            kl += share * kl_divergence(belief, previous).sum()
            previous = belief if prior == "previous" else previous
            if kind == "task":
                reconstruction += share * (decoder.network(mean) - trials.task[row, 0]).square().mean()
                continue
            for step in range(length if decode == "trial" else time):
                reconstruction += share * error_of_step(kind, decoder, mean, trials[row, step])
    expected = {f"{decoder.target}_loss": 2 * reconstruction, "kl_loss": 0.3 * kl}
    assert_close(model.held_out_losses(trials), expected)


@pytest.mark.parametrize("kind", ["gaussian", "state", "cell"])
@torch.no_grad()
def test_subsampling_is_unbiased_and_never_reads_padding(kind, no_noise):
    whole, trials = setting(kind, belief_samples=None)
    sampled, _ = setting(kind, step_samples=2, belief_samples=3)
    sampled.load_state_dict(whole.state_dict())
    junk = 1000 * (1 - trials.valid)
    noisy = dataclasses.replace(
        trials, reward=trials.reward + junk, observation=trials.observation + junk[..., None]
    )
    many = noisy.map(lambda column: torch.cat([column] * 500))
    assert_close(sampled.held_out_losses(many), whole.held_out_losses(trials), rtol=0.02, atol=0)


@pytest.mark.parametrize("kind", DECODERS)
def test_every_decoder_trains_the_encoder(kind):
    model, trials = setting(kind, step_samples=3)
    model.held_out_losses(trials)[f"{model.vae.decoders[0].target}_loss"].backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.vae.parameters())


@pytest.mark.parametrize("case", ["varibad", "varibad-sac"])
def test_beliefs_step_by_step_equal_one_pass(case):
    model, data = make(case)
    trials, agent = some_trials(model, data), model.agent()
    # Every step reaches the goal and ends an episode, and neither may wipe the belief.
    ones = torch.ones_like(trials.reward)
    trials = dataclasses.replace(trials, reward=ones, terminated=ones, episode_start=ones)
    beliefs, state = model.vae(trials, model.normalizer), agent.initial_state(len(ones), model.device)
    for time in range(ones.shape[1] + 1):
        assert_close(
            agent.belief(state), {"mean": beliefs.mean[:, time], "variance": beliefs.variance[:, time]}
        )
        step = trials[:, min(time, ones.shape[1] - 1)]
        state = started(agent, state, step)
        state = agent.observe(
            state, Experience(step.observation, step.action, step.reward, step.next_observation)
        )


@pytest.mark.parametrize("decoder", [nn.CellRewardDecoder(), nn.BernoulliRewardDecoder()], ids=str)
def test_an_expected_reward_is_a_reward_and_not_a_probability(decoder):
    model = VariBADVAE(small_data("GridNavi").spec, vae=nn.BeliefVAE(decoders=[decoder]))
    (decoder,) = model.vae.decoders
    decoder.network[-1].weight.data.zero_()
    decoder.network[-1].bias.data.fill_(tensor(0.25).logit())
    reward = decoder.expected_reward(torch.zeros(1, 5), steps_of((1,), 2, 5), model.normalizer)
    assert reward.item() == pytest.approx(-0.1 + 1.1 * 0.25)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("GridNavi", [nn.CellRewardDecoder]),
        ("SemiCircle", [nn.BernoulliRewardDecoder]),
        ("PointRobot", [nn.GaussianRewardDecoder]),
        ("Wind", [nn.StateDecoder]),
        ("toys:Wide", [nn.GaussianRewardDecoder, nn.StateDecoder]),
    ],
)
def test_decoders_follow_from_the_family(env, expected):
    assert [type(decoder) for decoder in VariBADVAE(small_data(env).spec).vae.decoders] == expected


@pytest.mark.parametrize(
    ("decoders", "message"),
    [
        ([nn.CellRewardDecoder()], "no grid"),
        ([nn.BernoulliRewardDecoder()], "only two rewards"),
        ([nn.TaskDecoder()], "hold no numbers"),
        ([nn.StateDecoder(), nn.StateDecoder()], "one at most of a kind"),
        ([], "at least one"),
    ],
)
def test_a_decoder_that_does_not_fit_is_refused(decoders, message):
    with pytest.raises(ConfigError, match=message):
        VariBADVAE(small_data("toys:Constant").spec, vae=nn.BeliefVAE(decoders=decoders))


@pytest.mark.parametrize("reward_embedding", [16, 0])
def test_alone_it_learns_to_predict_the_future_only_if_it_sees_rewards(reward_embedding):
    data = TaskDataModule("toys:TwoSides", num_envs=32)
    vae = nn.BeliefVAE(encoder=nn.GRUEncoder(size=16, reward_embedding=reward_embedding, joint_embedding=16))
    model = VariBADVAE(data.spec, vae=vae, learning_rate=0.01, updates_per_step=0.05, warmup_steps=0)
    trainer(4000).fit(model, data)
    trials = Steps.from_trials(data.evaluation_trials(model.agent()))
    after_first_episode = model(trials).mean[:, 4:5]
    predicted = model.vae.decoders[0].expected_reward(after_first_episode, trials[:, 4:], model.normalizer)
    unexplained = (predicted - trials.reward[:, 4:]).square().mean() / trials.reward.var()
    assert unexplained < 0.1 if reward_embedding else unexplained > 0.8
    assert model.summary("val").keys() == {"loss", "reward_loss", "kl_loss"}


@pytest.mark.parametrize("steps", [1, 7])
def test_the_grus_own_backward_pass_equals_torchs(steps):
    gru = torch.nn.GRU(3, 4, batch_first=True).double()
    inputs, start, weight = (torch.randn(shape).double() for shape in [(2, steps, 3), (2, 4), (2, steps, 4)])
    leaves = [inputs.requires_grad_(), *gru.parameters()]
    ours, theirs = run_gru(gru, inputs, start), gru(inputs, start[None])[0]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, weight) for each in (ours, theirs)))
