import pytest
import torch
from torch.testing import assert_close

from lightmeta import SAC, ConfigError, RecurrentSAC, nn
from support import make, returns_after, some_trials

QUICK = {"hidden_sizes": [32, 32], "learning_rate": 5e-3, "discount": 0.7, "temperature": 0.05}
QUICK |= {"tune_temperature": False, "learning_rate_decay_steps": 5000}
QUICK |= {"warmup_steps": 500, "updates_per_step": 0.15, "target_rate": 0.05, "batch_size": 128}


def encoded():
    model, data = make("recurrent-sac")
    trials = some_trials(model, data)
    with torch.no_grad():
        for weight in model.target_encoder.parameters():
            weight.add_(0.1)
    steps = trials.valid.flatten().nonzero()[:, 0]
    seen = model.normalizer.step_features(trials)
    summaries = (each(seen) for each in (model.actor_encoder, model.critic_encoder, model.target_encoder))
    return model, trials, steps, model.transitions(trials, steps, *summaries)


def test_each_network_reads_its_own_memory_and_the_target_its_copy():
    model, trials, steps, batch = encoded()
    for encoder, found, name in [
        (model.actor_encoder, batch.actor_features, "features"),
        (model.actor_encoder, batch.next_actor_features, "next_features"),
        (model.critic_encoder, batch.features, "features"),
        (model.target_encoder, batch.next_features, "next_features"),
    ]:
        expected = model.trunk.transitions(trials, encoder(model.normalizer.step_features(trials)))
        assert_close(found, getattr(expected, name).flatten(0, 1)[steps])


@pytest.mark.parametrize("owner", ["actor", "critic"])
def test_each_memory_is_trained_by_its_own_loss_alone(owner):
    model, _, _, batch = encoded()
    model.soft_losses(batch)[0][f"{owner}_loss"].backward()
    moved = {
        name.split(".")[0] for name, w in model.named_parameters() if w.grad is not None and w.grad.any()
    }
    assert moved == ({"actor_encoder", "policy"} if owner == "actor" else {"critic_encoder", "critic"})


def test_the_target_memory_trails_the_critics():
    model, *_ = encoded()
    model.move_targets()
    gap = model.target_encoder.memory.gru.bias_hh_l0 - model.critic_encoder.memory.gru.bias_hh_l0
    assert_close(gap, torch.full_like(gap, 0.1 * (1 - model.target_rate)))


@pytest.mark.parametrize(
    ("env", "encoder"),
    [("toys:TwoSides", nn.GRUEncoder(size=16)), ("toys:TwoArms", nn.TransformerEncoder(size=8))],
    ids=["gru", "transformer-discrete"],
)
def test_it_adapts_within_an_episode_and_remembers_across_the_reset(env, encoder):
    _, returns = returns_after(RecurrentSAC, env, 5000, encoder=encoder, learned_steps=128, **QUICK)
    assert returns[0] > 2.4 and returns[1] > 3.5


def test_without_memory_it_cannot():
    _, returns = returns_after(SAC, "toys:TwoSides", 5000, **QUICK)
    assert abs(returns[1]) < 1


def test_a_policy_without_weights_is_refused():
    with pytest.raises(ConfigError, match="nothing would train its memory"):
        RecurrentSAC(make("dqn")[1].spec, policy=nn.EpsilonGreedyPolicy())
