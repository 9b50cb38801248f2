import copy

import pytest
import torch

from lightmeta import ConfigError, OffPolicyVariBAD, Steps, VariBAD, nn
from lightmeta.agents.base import RandomAgent
from support import fit, make, returns_after, same_weights, small_data

ON_POLICY = {"learning_rate": 5e-3, "hidden_sizes": [32], "batch_size": 256, "discount": 0.5}
ON_POLICY |= {"warmup_steps": 8000, "discrete_entropy_weight": 0.1, "normalize_observations": True}
OFF_POLICY = {
    "learning_rate": 0.01,
    "hidden_sizes": [32],
    "batch_size": 64,
    "discount": 0.5,
    "temperature": 0.05,
}
OFF_POLICY |= {
    "warmup_steps": 2000,
    "updates_per_step": 0.1,
    "vae_updates_per_step": 0.03,
    "target_rate": 0.1,
}


def vae(**options):
    return nn.BeliefVAE(encoder=nn.GRUEncoder(size=16, joint_embedding=32, **options))


@pytest.mark.parametrize(
    ("case", "frozen"), [("varibad", {"vae_updates": 0}), ("varibad-sac", {"vae_updates_per_step": 0})]
)
def test_no_rl_gradient_reaches_the_vae(case, frozen):
    model, data = make(case, **frozen)
    before = copy.deepcopy(model.vae)
    fit(model, data, 100)
    assert model.updates > 0
    assert same_weights(model.vae.encoder, before.encoder) and same_weights(model.vae.head, before.head)


def test_the_vae_stops_after_its_steps_and_the_policy_goes_on():
    def trained(vae_steps, steps):
        model, data = make("varibad", vae_steps=vae_steps)
        fit(model, data, steps)
        return model

    early, late, unlimited = trained(100, 150), trained(100, 300), trained(None, 300)
    assert same_weights(early.vae.encoder, late.vae.encoder)
    assert not same_weights(early.vae.encoder, unlimited.vae.encoder)
    assert not same_weights(early.actor, late.actor)


def test_replay_never_serves_beliefs_of_an_older_encoder(monkeypatch):
    model, data = make("varibad-sac", vae_learning_rate=0.05)
    learn, checked = model.learn, []

    def checking(batch):
        with torch.no_grad():
            current = model.trunk.transitions(stored[0], model.trunk.summaries(stored[0]))
        served = torch.cat([batch.features, batch.next_features], -1)
        fresh = torch.cat([current.features, current.next_features], -1).flatten(0, 1)
        checked.append((served[:, None] - fresh).abs().amax(-1).amin(-1).max())
        return learn(batch)

    def remembering(trials, beliefs):
        stored[:] = [trials]
        return trials.reward

    stored = []
    monkeypatch.setattr(model, "learn", checking)
    monkeypatch.setattr(model, "belief_reward", remembering)
    fit(model, data, 300)
    assert len(checked) > 40 and max(checked) < 1e-5


def test_belief_rewards_replace_the_real_ones():
    model, data = make("varibad-dqn", belief_reward_samples=3, vae_updates_per_step=0)
    last = model.vae.decoders[0].network[-1]
    last.weight.data.zero_()
    last.bias.data.zero_()
    fit(model, data, 100)
    assert model.encoded.next_minibatch(50)["reward"].tolist() == pytest.approx([0.45] * 50)
    with pytest.raises(ConfigError, match="needs a reward decoder"):
        make("varibad-sac", vae=nn.BeliefVAE(decoders=[nn.StateDecoder()]))


def test_reaching_the_goal_ends_nothing():
    model, data = make("varibad-dqn")
    data = small_data("GridNavi", test_tasks=[{"goal": [0, 0]}], test_trials=32)
    trials = Steps.from_trials(data.evaluation_trials(RandomAgent(data.spec)))
    assert (trials.reward == 1).any()
    assert not model.trunk.transitions(trials, model.trunk.summaries(trials)).terminated.any()


def test_warm_up_actions_fill_the_whole_range():
    model, data = make("varibad-sac", warmup_steps=1000, replay_capacity=1000)
    fit(model, data, 300)
    actions = data.spec.to_env_actions(model.replay.sample_steps(1000).action.numpy())
    assert (actions.min(), actions.max()) == pytest.approx((-2, 6), abs=0.1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_varibad_is_bayes_optimal_on_two_arms(precision):
    _, returns = returns_after(
        VariBAD, "toys:TwoArms", 20_000, {"num_envs": 64}, precision, vae=vae(), **ON_POLICY
    )
    assert returns == [3.5, 4]


def test_varibad_is_at_chance_without_the_reward_input():
    blind = vae(reward_embedding=0)
    assert returns_after(VariBAD, "toys:TwoArms", 20_000, {"num_envs": 64}, vae=blind, **ON_POLICY)[1] == [
        2,
        2,
    ]


@pytest.mark.parametrize("belief_reward_samples", [0, 4])
def test_off_policy_varibad_with_dqn_is_bayes_optimal(belief_reward_samples):
    settings = {
        "policy": nn.EpsilonGreedyPolicy(),
        "belief_reward_samples": belief_reward_samples,
        **{name: value for name, value in OFF_POLICY.items() if name != "temperature"},
    }
    assert returns_after(OffPolicyVariBAD, "toys:TwoArms", 5000, vae=vae(), **settings)[1] == [3.5, 4]


@pytest.mark.parametrize(("reward_embedding", "least", "most"), [(16, 3.2, 4), (0, -0.01, 0.01)])
def test_off_policy_varibad_with_sac_adapts_only_if_it_sees_rewards(reward_embedding, least, most):
    model = vae(reward_embedding=reward_embedding)
    assert (
        least < returns_after(OffPolicyVariBAD, "toys:TwoSides", 5000, vae=model, **OFF_POLICY)[1][1] <= most
    )
