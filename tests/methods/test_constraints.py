"""Limits: their costs, their multipliers, and that they are kept."""

import math
from dataclasses import replace

import pytest
import torch

import lightmeta
from lightmeta import ConfigError, TaskDataModule
from lightmeta.callbacks.checkpoints import RunCheckpoints
from lightmeta.constraints import episode_costs, step_costs
from lightmeta.nn.critics import multiplier
from lightmeta.nn.critics.costs import CostScale
from lightmeta.nn.critics.lagrangian import penalized
from lightmeta.spec import Transitions
from plants import Level, write_logs
from support import CASES, SaveAt, fit, same_weights, small_data, trainer

BOTH = {"skid": 2, "action_change": 5}


def limited(case="sac", env="plants:Road", constraints=BOTH, data=None, **overrides):
    name, _, settings = CASES[case]
    torch.manual_seed(0)
    data = small_data(env, constraints=constraints, **data or {})
    return getattr(lightmeta, name)(data.spec, **settings | overrides), data


def trial(action, **columns):
    flags = {"episode_start": [1, 0, 1, 0, 0], "valid": [1, 1, 1, 1, 0]}
    made = {name: torch.tensor([each], dtype=torch.bool) for name, each in flags.items()}
    return made | {
        name: torch.tensor([each]).float() for name, each in (columns | {"action": action}).items()
    }


def test_costs_are_in_the_envs_units_and_start_anew_with_each_episode():
    spec = small_data("plants:Road", constraints=BOTH).spec
    steps = trial([[-1], [0], [1], [3], [0]], **{"info.skid": [1, math.nan, 2, 3, 9]})
    cost = step_costs(steps, spec)
    assert cost[0, :, 0].tolist() == [0, 5, 0, 0, 0]
    assert episode_costs(cost, steps["episode_start"]).tolist() == [[[5, 1], [0, 5]]]


def test_another_choice_is_a_change_of_one():
    spec = small_data("plants:Valves", constraints={"action_change": 1}).spec
    steps = trial([[0, 1, 0], [0.5, 0, 1], [0, 0, 1], [0, 1, 0], [0, 0, 0]])
    assert step_costs(steps, spec)[0, :, 0].tolist() == [0, 3, 0, 1, 0]


def test_costs_count_from_their_least_and_an_end_is_worth_what_it_saves():
    scale, half, no = CostScale([0, 0]), torch.tensor(0.5), torch.zeros(2)
    scale.refit(cost := torch.tensor([[300.0, -1], [302, 3]]), no, half, 1)
    # They lie 1 and 2 above their floors on average, for two steps.
    assert scale(cost, no, half).tolist() == [[0, 0], [10, 10]]
    assert scale(cost, no + 1, half)[:, 1].tolist() == [2.5, 12.5]
    scale.refit(cost, torch.tensor([0.0, 1]), half, 1)
    assert scale.floor.tolist() == [0, -1]


def moments_of(*sums):
    return torch.tensor([[len(sums)], [sum(sums)], [sum(each**2 for each in sums)]], dtype=torch.float64)


def test_a_multiplier_follows_its_three_terms():
    multipliers, spread = multiplier.Multipliers([2.0]), torch.tensor([10.0])
    multipliers.update(moments_of(2, 6), spread, 1000, 1, 1)
    # The mean is 4 and the deviation 2. The unit is the limit and a tenth of a step's deviation.
    excess = 4 + 2 * (multiplier.MARGIN + 2**-0.5) - 2
    error = excess / (excess + 3)
    pushed = multiplier.FIRST + (multiplier.PROPORTIONAL + multiplier.DERIVATIVE) * error
    assert multipliers.values.item() == pytest.approx(math.log1p(math.exp(pushed)))
    multipliers.update(moments_of(*[0] * 10**5), spread, 1010, 0.5, 1)
    error = multipliers.error.item()
    assert error == pytest.approx(0.5 * -2 / (2 + 1), rel=0.02)
    pushed = multiplier.FIRST + (multiplier.PROPORTIONAL + multiplier.INTEGRAL * math.log(1.01)) * error
    assert multipliers.values.item() == pytest.approx(math.log1p(math.exp(pushed)))


def test_a_multiplier_waits_for_the_policys_updates():
    multipliers, spread = multiplier.Multipliers([0.0]), torch.tensor([0.0])
    for steps in (100, 200):
        multipliers.update(moments_of(1), spread, steps, 1, 0.04)
    assert multipliers.integral.item() == pytest.approx(multiplier.FIRST + 4 * multiplier.PER_UPDATE)


@pytest.mark.parametrize("unit", [1e-4, 1, 1e5])
def test_a_multiplier_settles_a_plant_in_any_unit(unit):
    multipliers, spread = multiplier.Multipliers([unit]), torch.tensor([unit])
    for steps in range(1000, 100_000, 500):
        cost = unit * (100 if steps < 2000 else 2 / multipliers.values.item())
        multipliers.update(moments_of(0.9 * cost, 1.1 * cost), spread, steps, 1 - steps / 100_000, 1)
    assert 0.85 < cost / unit < 1


def test_the_cost_critics_target_and_the_penalised_value():
    model, _ = limited(discount=0.5)
    lagrangian = model.lagrangian
    for critic, values in ((lagrangian.critic, [1.0, 2.0]), (lagrangian.target_critic, [4.0, 8.0])):
        critic.forward = lambda features, actions, v=values: torch.tensor(v).view(2, 1, 1).expand(2, 3, 1)
    lagrangian.costs.floor.zero_()
    lagrangian.costs.gain.fill_(1)
    zeros, cost = torch.zeros(3, 1), torch.tensor([[1, 2], [1, 2], [math.nan] * 2])
    batch = Transitions(zeros, zeros, zeros[:, 0], zeros, torch.tensor([0.0, 1, 0]), cost=cost)
    target = lagrangian.target(model.policy, batch, 0.5)
    assert target[:2].tolist() == [[3, 6], [1, 2]]
    # The logged step, which has no cost, adds nothing.
    assert lagrangian.critic_loss(batch, target).item() == pytest.approx((3 * math.log(3) - 2) * (1 + 2) / 3)
    lagrangian.multipliers.values.copy_(torch.tensor([30, 0.5]))
    actions = zeros.unsqueeze(1)
    lowered = model.critic.value(zeros, actions) - penalized(model.critic, lagrangian).value(zeros, actions)
    assert lowered.flatten().tolist() == pytest.approx([4] * 3)


LEARNERS = {
    "default": (
        "PredictiveSAC",
        {"batch_size": 64, "learned_steps": 64, "head_steps": 3, "updates_per_step": 0.08},
    ),
    "sac": (
        "SAC",
        {"batch_size": 64, "discount": 0.5, "target_rate": 0.1, "temperature": 0.3, "updates_per_step": 0.4},
    ),
}


def on_the_road(learner, env, constraints):
    name, settings = LEARNERS[learner]
    data = TaskDataModule(env, constraints=constraints, num_envs=16, test_trials=200)
    sizes = {"hidden_sizes": [32], "warmup_steps": 200, "learning_rate": 5e-3}
    model = getattr(lightmeta, name)(data.spec, **sizes, **settings, learning_rate_decay_steps=4000)
    fit(model, data, 4000).test(model, TaskDataModule(env, constraints=BOTH, test_trials=200), verbose=False)
    return model.summary("test")


@pytest.mark.parametrize(
    ("learner", "env"),
    [
        ("default", "Road"),
        ("sac", "Road"),
        ("default", "Gears"),
        pytest.param("sac", "Gears", marks=pytest.mark.slow),
    ],
)
def test_it_slows_down_only_where_the_road_is_wet(learner, env):
    # Flat out earns 20 and skids 20. The best within the limit earns 11.9, and one speed everywhere 3.8.
    found = on_the_road(learner, f"plants:{env}", {"skid": 2})
    assert found["cost.skid"] <= 2 and found["return"] > 7


def test_without_the_limit_it_skids():
    assert on_the_road("sac", "plants:Road", None)["cost.skid"] > 12


@pytest.mark.parametrize("learner", ["sac", pytest.param("default", marks=pytest.mark.slow)])
def test_a_limit_on_changes_makes_it_slow_down_everywhere(learner):
    # Under the first limit alone, it changes by 14.
    found = on_the_road(learner, "plants:Road", {"skid": 8, "action_change": 3})
    assert found["cost.action_change"] <= 3 and found["cost.skid"] <= 8 and found["return"] > 5


@pytest.mark.filterwarnings("error:Updates run eagerly")
@pytest.mark.parametrize(
    ("case", "env", "data"),
    [
        ("sac", "plants:Road", {}),
        ("predictive-dqn", "plants:Gears", {}),
        ("predictive-sac", "plants:Road", {}),
        pytest.param("predictive-sac", "plants:Road", {"overlap": True}, marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_is_the_same(case, env, data):
    whole, own = limited(case, env, data=data)
    fit(whole, own, 300, callbacks=[SaveAt(20)])
    assert whole.lagrangian.multipliers.measured_at > 250
    resumed, own = limited(case, env, data=data)
    trainer(300, limit_val_batches=0).fit(resumed, own, ckpt_path="middle.ckpt")
    assert same_weights(whole, resumed)


def test_demonstrations_have_no_cost_and_spoil_none():
    logs = write_logs([Level()], moves=3) | {"demonstrations": "logs", "episode_steps": 8}
    model, data = limited("predictive-sac", "plants:Level", {"action_change": 1}, logs)
    fit(model, data, 200)
    assert model.replay.sample_steps(200).cost.isnan().any()
    assert all(weight.isfinite().all() for weight in model.state_dict().values())


def test_a_run_may_start_from_one_with_other_limits():
    for name, constraints in (("free", None), ("held", BOTH)):
        first, data = limited(constraints=constraints)
        fit(first, data, 60).save_checkpoint(f"{name}.ckpt")
    for name, constraints in [
        ("free", BOTH),
        ("held", None),
        ("held", {"skid": 1}),
        ("held", BOTH | {"skid": 1}),
    ]:
        model, _ = limited(constraints=constraints)
        model.init_from(f"{name}.ckpt")
        assert same_weights(model.policy, lightmeta.Method.load_from_checkpoint(f"{name}.ckpt").policy)
    assert same_weights(model.lagrangian.critic, first.lagrangian.critic)
    assert model.lagrangian.multipliers.limits.tolist() == [5, 1]


def test_the_best_checkpoint_is_the_best_that_keeps_the_limits(monkeypatch):
    model, _ = limited(constraints={"skid": 2})
    checkpoints, saved = RunCheckpoints(60), []
    monkeypatch.setattr(checkpoints, "_save", lambda *_, **__: saved.append(model.validation_score()))
    for earned, skid in [(40, 20), (30, 9), (35, 10), (5, 0), (39, 2.1), (20, 2), (19, 0)]:
        monkeypatch.setattr(model, "validation_score", lambda earned=earned: earned)
        model.scores["val"], model.costs["val"] = None, {"skid": torch.tensor([float(skid)])}
        checkpoints.on_validation_end(trainer(), model)
    assert saved == [40, 30, 5, 20]


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"skidd": 1}, "names skidd, but the env's info held no such number. On offer are skid, "),
        ({"skid": "low"}, "constraints.skid must be a finite number"),
        ({"skid": math.inf}, "constraints.skid must be a finite number"),
        ({"skid": 10**400}, "constraints.skid must be a finite number"),
        ({"skid": True}, "constraints.skid must be a finite number"),
        ({"action_change": -1}, "must be 0 or more"),
        (["skid"], "a limit for each name"),
    ],
)
def test_a_limit_that_means_nothing_is_refused(constraints, message):
    with pytest.raises(ConfigError, match=message):
        fit(*limited(constraints=constraints), 16)


def test_a_cost_that_is_nan_does_not_count_as_none():
    with pytest.raises(lightmeta.TrainingError, match="a NaN or an infinity for a constraint"):
        fit(*limited(env="plants:Garbled"), 16)


def test_methods_that_cannot_keep_limits_refuse_them():
    spec = small_data("plants:Gears", constraints=BOTH).spec
    for method in (lightmeta.PPO, lightmeta.DQN, lightmeta.RL2, lightmeta.PEARL, lightmeta.RecurrentSAC):
        with pytest.raises(ConfigError, match=f"constraints do not work with {method.__name__}"):
            method(spec)
    with pytest.raises(ConfigError, match="built for limits"):
        fit(lightmeta.SAC(replace(spec, limits=())), small_data("plants:Gears", constraints=BOTH), 16)
    with pytest.raises(ConfigError, match="constraints is not a setting of OfflineDataModule"):
        lightmeta.fit(
            "default.yaml",
            {"data": write_logs([Level()]) | {"path": "logs", "constraints": BOTH}},
            total_steps=1,
        )
