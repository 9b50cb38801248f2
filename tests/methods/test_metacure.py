import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from lightmeta import ConfigError, MetaCURE, nn
from lightmeta.agents.probing import relive
from support import Rows, fit, make, returns_after, small_data, some_trials, steps_of

QUICK = {"hidden_sizes": [32, 32], "learning_rate": 5e-3, "discount": 0.7, "temperature": 0.05}
QUICK |= {"warmup_steps": 500, "updates_per_step": 0.2, "steps_per_task": 8, "target_rate": 0.05}
QUICK |= {"latent_size": 2, "kl_weight": 0.05, "tune_temperature": False}


def gaussian(model, mean, variance):
    return nn.Posterior(model.encoder.latent, tensor([[[mean, variance]]]))


def test_information_gain_is_the_kl_from_the_last_belief():
    model, _ = make("metacure", intrinsic_reward="information_gain", latent_size=1)
    gain, losses = model.information(None, gaussian(model, 1.0, 4.0), gaussian(model, 3.0, 1.0))
    assert gain.item() == pytest.approx(0.5 * (1 / 4 + 1.386294 + 4 / 4 - 1)) and not losses


def test_the_prediction_gap_is_what_knowing_the_task_saves():
    model, _ = make("metacure", latent_size=1, normalize_observations=False)
    for predictor, reward, change in [(model.meta_predictor, 1.0, 2.0), (model.task_predictor, 2.5, 1.0)]:
        predictor[-1].weight.data.zero_()
        predictor[-1].bias.data = tensor([reward] + [change] * 7)
    belief, steps = gaussian(model, 0.0, 1.0), steps_of((1, 1), 7, 4, 3, reward=[[3.0]])
    gap, losses = model.information(steps, belief, belief)
    assert (gap.item(), losses["predictor_loss"].item()) == pytest.approx((8 - 1.25, 8 + 1.25))
    assert not gap.requires_grad


def test_the_explorer_learns_from_the_features_that_it_acted_on(monkeypatch):
    data = small_data("toys:Wide", episodes_per_trial=3)
    model, acted, batches = MetaCURE(data.spec, explorer_steps=40, intrinsic_weight=0), [], []
    act = model.explorer.policy.act
    monkeypatch.setattr(model.explorer.policy, "act", lambda x, **how: acted.append(x) or act(x, **how))
    monkeypatch.setattr(model.explorer, "soft_losses", lambda batch: batches.append(batch) or ({}, {}))
    trials = some_trials(model, data)
    explored = trials.valid * (trials.episode_start.cumsum(1) <= 2)
    model.explorer_losses(trials, explored, model.encoder.prefixes(model.context_features(trials), explored))
    for row, features in enumerate(torch.stack(acted, 1)):
        batch, length = batches[0], int(explored[row].sum())
        distance, time = (batch.features[row, :, None] - features).abs().amax(-1).min(1)
        assert distance.max() < 1e-4 and time.unique().tolist() == list(range(length))
        last = time == length - 1
        assert torch.equal(batch.terminated[row] == 1, last)
        assert_close(batch.next_features[row][~last], features[time[~last] + 1], atol=1e-4, rtol=1e-4)
        assert_close(batch.reward[row], trials.reward[row, time])


def test_the_explorer_never_trains_the_encoder(monkeypatch):
    model, data = make("metacure", kl_weight=0)
    monkeypatch.setattr(model, "critic_loss", lambda batch: torch.zeros(()))
    before = [[each.clone() for each in part.parameters()] for part in (model.encoder, model.explorer.critic)]
    fit(model, data, 100)
    assert all(map(torch.equal, before[0], model.encoder.parameters()))
    assert not any(map(torch.equal, before[1], model.explorer.critic.parameters()))


@pytest.mark.parametrize(
    ("settings", "finds"),
    [
        ({"intrinsic_weight": 5}, True),
        ({"intrinsic_weight": 5, "intrinsic_reward": "information_gain"}, True),
        ({"intrinsic_weight": 0}, False),
    ],
)
def test_it_pays_for_a_clue_only_for_its_information(settings, finds):
    _, returns = returns_after(MetaCURE, "toys:Signpost", 2500, **QUICK, **settings)
    assert (returns[1] > 0.8) if finds else (returns[1] < 0.4)


def test_what_cannot_explore_is_refused():
    spec = small_data("toys:Wide").spec
    for arguments, cause in [
        ({"spec": small_data("Wind").spec}, "leaves none to exploit"),
        ({"explorer_episodes": 2}, "leaves none to exploit"),
        ({"encoder": nn.SetAttentionEncoder()}, "CausalEncoder"),
        ({"spec": small_data("toys:Constant", episodes_per_trial=2).spec}, "Use information_gain"),
        ({"latent": [nn.DeterministicBlock()], "intrinsic_reward": "information_gain"}, "deterministic"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            MetaCURE(**{"spec": spec} | arguments)


def test_the_exploiters_step_latent_goes_on_after_the_context_has_ended():
    model, data = make("metacure", step_latent=nn.StepLatent(latent_size=2))
    fit(model, data, 100, logger=(logger := Rows()))
    trials = some_trials(model, data)
    row = trials[trials.valid.sum(1).argmax().unsqueeze(0)]
    second = int(row.episode_start[0].nonzero()[1])
    before, after = [*relive(model.agent(), row)][second : second + 2]
    assert logger.rows[-1]["train/step_kl_loss"] > 0 and torch.equal(before["total"], after["total"])
    assert not torch.equal(before["step_summary"], after["step_summary"])
