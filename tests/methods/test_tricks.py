"""exploration, sampling and critic_penalty, and the settings that would have no effect."""

from pathlib import Path

import numpy as np
import pytest
import torch

import lightmeta
from lightmeta import SAC, ConfigError, nn
from lightmeta.agents import EpsilonZGreedy
from lightmeta.catalog import shipped_configs
from lightmeta.cli import main
from lightmeta.replay import HeldTrials, PrioritizedSampling, Sampling
from lightmeta.spec import Transitions
from support import CASES, TINY, fit, make, refusal, same_weights, small_data, stored_logs

OFF_POLICY = {
    name: case
    for case, (name, *_) in reversed(CASES.items())
    if issubclass(getattr(lightmeta, name), lightmeta.OffPolicyMethod)
}


def test_weights_are_recency_plus_a_luck_that_fades():
    # Four trials of 25 steps, of which the first holds the only reward.
    paid = np.array([1.0, 0, 0, 0])
    trials, sampling = (
        HeldTrials(np.full(4, 25), paid, paid, paid),
        PrioritizedSampling(recency=1, luck_weight=2, luck_decay_steps=100),
    )
    recent, luck = np.array([0.4, 0.8, 1.2, 1.6]), 4 * (0.9825 / 0.99 - 0.25) * paid
    for steps, share in [(0, 1), (75, 0.25), (100, 0), (900, 0)]:
        assert sampling.weights(trials, steps) == pytest.approx(recent + 2 * share * luck)


def test_the_most_careful_trials_turn_once_in_four():
    agent = SAC(spec := small_data("toys:Wide").spec).agent()
    long, short = (EpsilonZGreedy(epsilon=0.1).built(spec).around(agent, steps) for steps in (50, 1))
    assert (long.least, long.most, short.least) == (0.005, 0.1, 0.1)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.slow] * (case not in ("dqn", "tdm")))
        for case in OFF_POLICY.values()
    ],
)
def test_every_off_policy_method_is_changed_by_each_part_that_it_takes(case):
    def trained(**part):
        model, data = make(case, **part)
        fit(model, data, 160)
        return model

    plain = trained()
    assert not same_weights(plain, trained(sampling=PrioritizedSampling(recency=8)))
    if plain.acts:
        assert not same_weights(plain, trained(exploration=EpsilonZGreedy(epsilon=0.9)))
    else:
        with pytest.raises(ConfigError, match="exploration would have no effect"):
            trained(exploration=EpsilonZGreedy())


@pytest.mark.parametrize("weight", [0, -1, np.nan])
def test_weights_that_cannot_be_drawn_by_are_refused(weight):
    broken = type("Broken", (Sampling,), {"weights": lambda _, trials, steps: weight * trials.steps})
    with pytest.raises(ConfigError, match="sampling must give each trial a finite weight"):
        fit(*make("sac", sampling=broken()), 1)


def test_penalties_add_up_in_dqn_too():
    spec = small_data("strangers:Doors").spec
    model = lightmeta.DQN(spec, critic_penalty=[nn.AdvantageLearning(weight=0.5), nn.CQL(weight=2)])
    for critic in (model.critic, model.target_critic):
        critic.network.layers[-1].weight.data.zero_()
        critic.network.layers[-1].bias.data.copy_(torch.tensor([7.0, 5, 1]))
    zeros, ones = torch.zeros(3, spec.observation_size), torch.ones(3)
    batch = Transitions(zeros, torch.eye(3), 10 * ones, zeros, ones)
    assert torch.mul(*model.critic_target(batch)).sum(-1).tolist() == [10, 9, 7]
    expected = 2 * (np.log(np.exp([7, 5, 1]).sum()) - 13 / 3)
    assert model.penalties.losses(model.critic, model.policy, batch)["cql_loss"].item() == pytest.approx(
        expected
    )


def test_a_second_learner_takes_sacs_own_step_without_the_methods_overrides():
    spec, settings = small_data("toys:TwoSides").spec, {"critic_penalty": nn.CQL(), "reward_scale": 3.0}
    changed = type("Changed", (SAC,), {"actor_loss": lambda *_: torch.zeros(())})(spec, **settings)
    plain, second = SAC(spec, **settings), changed.new_learner(0)
    second.load_state_dict(plain.state_dict(), strict=False)
    batch = Transitions(
        torch.randn(5, 1), torch.rand(5, 1), torch.randn(5), torch.randn(5, 1), torch.zeros(5)
    )
    found = [(torch.manual_seed(0), learner.soft_losses(batch))[1] for learner in (plain, second)]
    assert found[0] == found[1] and len(found[0][0]) == 4


GREEDY = {"policy": nn.EpsilonGreedyPolicy()}


@pytest.mark.parametrize(
    ("method", "env", "beside", "setting"),
    [
        ("SAC", "toys:Wide", {}, {"critic_penalty": nn.AdvantageLearning()}),
        ("SAC", "toys:Chain", GREEDY, {"target_entropy": 0.1}),
        ("SAC", "toys:Chain", GREEDY, {"policy_learning_rate": 0.1}),
        ("SAC", "toys:Chain", GREEDY, {"temperature": 0.1}),
        ("SAC", "toys:Wide", {"tune_temperature": False}, {"target_entropy": 0.1}),
        ("SAC", "toys:Wide", {}, {"entropy_decay_steps": 5}),
        ("PEARL", "toys:Wide", {"context": "transitions"}, {"learns_without_context": True}),
        ("PredictiveSAC", "toys:TwoArms", {}, {"smoothness_weight": 1.0}),
        ("PredictiveSAC", "toys:TwoArms", {}, {"entropy_decay_steps": 5}),
        ("BOReL", "GridNavi", {}, {"averaged_share": 0.1}),
        ("BOReL", "GridNavi", {}, {"decays_by_stage": True}),
    ],
)
def test_a_setting_without_effect_is_refused(method, env, beside, setting):
    getattr(lightmeta, method)(spec := small_data(env).spec, **beside)
    with pytest.raises(ConfigError, match=f"{next(iter(setting))} would have no effect"):
        getattr(lightmeta, method)(spec, **beside, **setting)


def test_a_parts_setting_without_effect_is_refused():
    with pytest.raises(ConfigError, match="samples would have no effect on discrete actions"):
        lightmeta.DQN(small_data("toys:Chain").spec, critic_penalty=nn.CQL(samples=3))
    with pytest.raises(ConfigError, match="luck_decay_steps would have no effect"):
        PrioritizedSampling(luck_decay_steps=3)


def test_a_shipped_config_serves_any_env_and_says_what_it_leaves_unused(capsys):
    command = [
        "fit",
        "--config=predictive-sac.yaml",
        "--data.env=HiddenArm",
        "--total_steps=1",
        "--data.test_trials=1",
    ]
    main(command)
    assert "The config's entropy_decay_steps has no effect" in capsys.readouterr().out
    main(["fit", "--config=runs/predictive-sac/seed-0/config.yaml", "--trainer.default_root_dir=again"])
    main(
        [
            *command,
            f"--config={shipped_configs()['predictive-sac.yaml']}",
            "--data.env=HiddenArm",
            "--data.num_envs=1",
            "--total_steps=1",
        ]
    )
    said = refusal(capsys, *command, "--model.final_temperature=0.001")
    assert "--model.final_temperature=0.001: final_temperature would have no effect" in said


def test_nothing_explores_on_logs(capsys):
    flags = ["--config=pearl.yaml", f"--data.path={stored_logs()}", "--model.exploration.epsilon=0.5"]
    assert "exploration would have no effect on logs" in refusal(capsys, "fit", *flags)


def test_a_flat_setting_of_an_earlier_release_is_pointed_to_its_part(capsys):
    Path("tiny.yaml").write_text(TINY)
    assert "now critic_penalty.weight" in refusal(capsys, "fit", "-c", "tiny.yaml", "--model.cql_weight=1")
    default = ["fit", "--config=default.yaml", "--total_steps=1e5", "--model.luck_weight=0"]
    assert "of PredictiveSAC. It is now sampling.luck_weight" in refusal(capsys, *default)
    assert "It is gone" in refusal(capsys, *default[:-1], "--model.target_steps=3")
