"""Composite actions and masks: the head's maths, and every kind of method."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lightmeta
from lightmeta import ConfigError, TaskDataModule, TrainingError, nn, planners
from lightmeta.agents import Agent
from lightmeta.agents.base import RandomAgent
from lightmeta.deploy.agent import DeployedAgent
from lightmeta.functional import Gaussian
from lightmeta.nn.policies.head import Head, Normal, Softmaxes, TanhNormal
from lightmeta.spec import Transitions
from strangers import Console, Doors, Locks
from support import ACTING, CASES, VARIANTS, SaveAt, fit, returns_after, same_weights, small_data, trainer

PROBS = torch.tensor([[0.25, 0.75, 0.2, 0.3, 0.5]])
MASK = torch.tensor([[1.0, 1, 1, 1, 1, 0]])
NOTE = {"hide": ["note"]}


def entropy(*probs):
    return -sum(p * math.log(p) for p in probs)


def test_the_head_is_the_product_of_its_factors():
    head = Head(Normal(Gaussian(torch.zeros(1, 1), torch.ones(1))), Softmaxes(PROBS.log(), (2, 3), MASK))
    normal = 0.5 * math.log(2 * math.pi)
    log_prob = head.log_prob(torch.tensor([[1.0, 0, 1, 1, 0, 0]]))
    assert log_prob.item() == pytest.approx(-0.5 - normal + math.log(0.75 * 0.4))
    assert head.entropy().item() == pytest.approx(0.5 + normal + entropy(0.25, 0.75, 0.4, 0.6))
    assert head.act(deterministic=True).tolist() == [[0, 0, 1, 0, 1, 0]]
    drawn = Softmaxes(PROBS.log().expand(20_000, -1), (2, 3), MASK).sample().mean(0)
    assert drawn.tolist() == pytest.approx([0.25, 0.75, 0.4, 0.6, 0], abs=0.015) and drawn[-1] == 0


def test_sampled_choices_have_the_exact_gradient_under_a_linear_critic():
    logits, worth = PROBS.log().requires_grad_(), torch.tensor([0.0, 1, -2, 3, 0, 1])
    choices = Head(
        TanhNormal(torch.zeros(1, 1), torch.zeros(1, 1)), Softmaxes(logits, (2, 3), None)
    ).choices()
    assert choices.actions[0, 0, 1:].tolist().count(1) == 2
    (sampled,) = torch.autograd.grad((choices.actions @ worth - 0.5 * choices.log_prob).sum(), logits)
    probs = torch.cat([logits[:, :2].softmax(1), logits[:, 2:].softmax(1)], 1)
    assert_close(sampled, torch.autograd.grad((probs * (worth[1:] - 0.5 * probs.log())).sum(), logits)[0])


def valued(method, **settings):
    """A method whose critics value the three doors at 1, 2 and 100, and whose policy is uniform."""
    model = method(TaskDataModule(Doors).spec, hidden_sizes=[], discount=0.5, **settings)
    for critic in (model.critic, model.target_critic):
        critic.network.layers[0].weight.data.zero_()
        critic.network.layers[0].bias.data.copy_(torch.tensor([1.0, 2, 100]))
    for weight in model.policy.parameters():
        weight.data.zero_()
    zero, first = torch.zeros(1, 1), torch.tensor([[1.0, 0, 0]])
    return model, Transitions(zero, first, zero[0], zero, zero[0], first, torch.tensor([[1.0, 1, 0]]))


def test_targets_and_losses_count_only_allowed_actions():
    dqn, batch = valued(lightmeta.DQN)
    assert torch.mul(*dqn.critic_target(batch)).sum().item() == pytest.approx(0.5 * 2)
    sac, batch = valued(lightmeta.SAC, critic_penalty=nn.CQL(), temperature=2.0)
    assert torch.mul(*sac.critic_target(batch)).sum().item() == pytest.approx(0.5 * (1.5 + 2 * math.log(2)))
    # With one door open, nothing is left to prefer, to push down or to explore.
    losses, _ = sac.soft_losses(batch)
    names = ("actor_loss", "cql_loss", "temperature_loss")
    assert [losses[name].item() for name in names] == pytest.approx([-1, 0, 0], abs=1e-6)


def test_ppo_sees_no_ratio_and_no_entropy_where_only_one_action_was_allowed():
    data = small_data(Doors)
    fit(model := lightmeta.PPO(data.spec, batch_size=16), data, 32)
    batch = model.rollout.next_minibatch(16)
    log_prob, spread = model.actor(batch["features"], batch["action"], batch["mask"])
    assert not (batch["log_prob"].any() or log_prob.any() or spread.any())


ONE_CHOICE = ("dqn", "dqn-fqf", "varibad-dqn")
ON_ANY_ENV = [case for case in ACTING if case not in ("borel", "tdm", "tdm-distilled", "skew-fit")]
QUICK = ("dqn", "rl2", "recurrent-sac", "mpc")


def on_locks(case):
    name, _, settings = CASES[case]
    torch.manual_seed(0)
    data = small_data(Doors if case in ONE_CHOICE else Locks, episode_steps=None)
    extra = (
        {"critic_penalty": nn.CQL(weight=0.1)}
        if issubclass(method := getattr(lightmeta, name), lightmeta.ActorCriticMethod)
        else {}
    )
    return method(data.spec, **settings | extra), data


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.slow] * (case not in QUICK))
        for case in ON_ANY_ENV
        if case not in VARIANTS or case in ONE_CHOICE
    ],
)
def test_every_method_keeps_to_masks_on_mixed_actions_and_resumes(case):
    # The envs raise on a forbidden action.
    whole, data = on_locks(case)
    trainer(200, [SaveAt(7)], limit_val_batches=0).fit(whole, data)
    resumed, data = on_locks(case)
    (fitted := trainer(200, limit_val_batches=0)).fit(resumed, data, ckpt_path="middle.ckpt")
    fitted.test(resumed, data, verbose=False)
    assert whole.updates > 7 and same_weights(whole, resumed)

    fitted.save_checkpoint("agent.ckpt")
    agent, env = lightmeta.load("agent.ckpt", deterministic=False), data.family.make()
    env.side, (observation, info) = 0, env.reset(seed=0)
    for _ in range(4):
        action = agent.act(observation, action_mask=info["action_mask"] if info else env.action_masks())
        observation, reward, *ends, info = env.step(action)
        agent.observe(reward, observation, *ends)


def test_an_agent_that_takes_no_notice_of_masks_is_kept_within_them():
    class Stubborn(Agent):
        def act(self, state, observation, *, deterministic):
            return torch.tensor([[0.0, 0, 1]]).expand(len(observation), -1)

    trials = small_data(Doors).evaluation_trials(Stubborn())
    assert torch.equal(trials["action"], trials["action_mask"]) and trials["next_action_mask"][:, -1].all()


def test_an_agent_trained_without_masks_takes_its_best_allowed_action():
    data = small_data("toys:Signpost")
    model = lightmeta.PPO(data.spec, hidden_sizes=[])
    model.actor.network[0].bias.data = torch.tensor([0.0, 5, 9])
    agent, zeros = DeployedAgent(model.agent(), data.spec, num_envs=2), np.zeros((2, 2))
    assert agent.act(zeros, action_mask=[[1, 1, 0], [1, 1, 1]]).tolist() == [1, 2]
    with pytest.raises(ConfigError, match="at least one"):
        agent.act(zeros, action_mask=[[1, 1, 0], [0, 0, 0]])


def test_a_mask_that_allows_nothing_or_comes_late_is_named():
    class Stuck(Doors):
        def info(self):
            return {"action_mask": np.int8([self.time != 2] * 3)}

        def pay(self, action):
            return 0.0

    class Late(Stuck):
        def info(self):
            return {"action_mask": np.ones(3)} if self.time == 3 else {}

    for env, message in [(Stuck, "allowed nothing"), (Late, "only now and then")]:
        data = small_data(env, num_envs=1)
        with pytest.raises(TrainingError, match=message):
            data.evaluation_trials(RandomAgent(data.spec))


def test_a_planner_begins_with_the_best_allowed_choices():
    spec, worth = small_data(Locks).spec, torch.tensor([1.0, 0, 1, 5, 2, 0])
    mask = torch.tensor([[1.0, 1, 1, 0, 1, 1]])
    plan = planners.CEM(horizon=2).replan(
        lambda actions: (actions @ worth).sum(-1), torch.zeros(1, 2, 6), spec, mask
    )
    assert plan[0, :, 1:].round().tolist() == [[0, 1, 0, 1, 0], [0, 0, 1, 1, 0]] and plan[0, 0, 0] > 0.5


class OldPolicy(nn.CategoricalPolicy):
    def forward(self, features):
        return super().forward(features)


@pytest.mark.parametrize(
    ("env", "method", "settings", "message"),
    [
        (Locks, "DQN", {}, "Use SAC or PPO"),
        (Locks, "MPC", {"planner": planners.GradientSearch()}, "Use CEM"),
        (Locks, "PPO", {"actor": nn.CategoricalActor()}, "Set actor to null"),
        ("toys:ManyButtons", "SAC", {"policy": nn.EpsilonGreedyPolicy()}, "several. Set policy to null"),
        (Doors, "SAC", {"policy": OldPolicy()}, "forward takes no mask"),
    ],
)
def test_what_cannot_act_here_is_refused_with_an_alternative(env, method, settings, message):
    with pytest.raises(ConfigError, match=message):
        getattr(lightmeta, method)(small_data(env).spec, **settings)


LEARNERS = {
    "PPO": (4000, {"batch_size": 64, "learning_rate": 5e-3}),
    "SAC": (1200, {"batch_size": 64, "warmup_steps": 200, "learning_rate": 3e-3, "temperature": 0.02}),
}


@pytest.mark.parametrize(("blind", "least", "most"), [(False, 3.8, 4), (True, 1.5, 2.5)])
@pytest.mark.parametrize("name", LEARNERS)
def test_nested_observations_and_mixed_actions_are_learned(name, blind, least, most):
    steps, settings = LEARNERS[name]
    data = {"env_kwargs": {"blind": blind}, **NOTE}
    _, (value,) = returns_after(
        getattr(lightmeta, name), Console, steps, data, discount=0.0, hidden_sizes=[32], **settings
    )
    assert least < value <= most
