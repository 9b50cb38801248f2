import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from lightmeta import ConfigError
from lightmeta.functional.descent import adam_descent, lbfgs_descent
from lightmeta.planners import CEM, MPPI, GradientSearch, RandomShooting

SEARCH = {"horizon": 4, "candidates": 2000, "elites": 200, "iterations": 12, "min_std": 0.005}


@pytest.mark.parametrize(
    "planner",
    [
        CEM(**SEARCH),
        MPPI(sharpness=2, **SEARCH),
        GradientSearch(horizon=4, iterations=100),
        RandomShooting(horizon=4, candidates=2_000_000, std=0.2),
    ],
    ids=lambda planner: type(planner).__name__,
)
def test_the_first_action_matches_lqr_in_every_env(planner):
    # x′ = 1.1·x + a, and each step costs x′² + 2a².
    starts, cost_to_go = tensor([0.8, -0.5, 0.0]), 0.0
    for _ in range(4):
        gain = 1.1 * (1 + cost_to_go) / (3 + cost_to_go)
        cost_to_go = 2 * 1.1 * gain

    def model(actions):
        position, score = starts.unsqueeze(1), 0
        for action in actions[..., 0].unbind(2):
            position = 1.1 * position + action
            score = score - position**2 - 2 * action**2
        return score

    assert_close(planner(model, torch.zeros(3, 4, 1))[:, 0, 0], -gain * starts, atol=0.02, rtol=0)


@pytest.mark.parametrize("offset", [0, 1e3])
def test_one_mppi_round_is_a_bayesian_update(offset):
    planner = MPPI(horizon=1, candidates=200_000, elites=200_000, iterations=1, std=0.2, sharpness=0.5)
    plan = planner(lambda actions: offset - 30 * (actions[..., 0, 0] - 0.4) ** 2, torch.full((1, 1, 1), 0.1))
    assert plan.item() == pytest.approx((0.1 / 0.04 + 30 * 0.4) / (1 / 0.04 + 30), abs=0.003)


@pytest.mark.parametrize("kind", [CEM, MPPI])
def test_discrete_plans_find_a_code(kind):
    codes = torch.eye(3)[tensor([[2, 0, 1, 1], [0, 0, 2, 1]])]
    plan = kind(horizon=4)(
        lambda actions: (actions * codes[:, None]).sum((2, 3)), torch.zeros(2, 4, 3), discrete=True
    )
    assert_close(plan, codes)


def test_a_warm_start_is_the_rest_of_the_plan():
    assert CEM().shifted(tensor([[[1.0], [2.0], [3.0]]])).flatten().tolist() == [2, 3, 0]
    with pytest.raises(ConfigError, match="at most the 4 candidates"):
        CEM(candidates=4, elites=5)


def test_gradient_search_escapes_a_local_optimum_and_leaves_no_gradients():
    weight = torch.ones((), requires_grad=True)

    def model(actions):
        action = weight * actions[..., 0, 0]
        return (-50 * action**2).exp() + 2 * (-10 * (action - 1.2) ** 2).exp()

    with torch.inference_mode():
        assert GradientSearch(horizon=1)(model, torch.zeros(2, 1, 1)).flatten().tolist() == [1, 1]
    assert weight.grad is None


def test_lbfgs_solves_rosenbrock_within_bounds_row_by_row():
    def rosenbrock(point):
        x, y = point.unbind(-1)
        return (1 - x) ** 2 + 100 * (y - x**2) ** 2

    starts, high = tensor([[-1.2, 1.0], [0.0, 0.0], [-1.2, 1.0]]), tensor([[2.0, 2], [2, 2], [0.5, 2]])
    found = lbfgs_descent(rosenbrock, starts, -high - 1, high, 80)
    assert_close(found, tensor([[1, 1], [1, 1], [0.5, 0.25]]), atol=2e-3, rtol=0)
    alone = lbfgs_descent(rosenbrock, starts[:1], -high[0] - 1, high[0], 10)
    assert_close(alone, lbfgs_descent(rosenbrock, starts, -high - 1, high, 10)[:1])


def test_adams_first_step_is_its_rate():
    found = adam_descent(
        lambda point: point @ tensor([300.0, -0.01]), torch.zeros(2), -tensor(1.0), tensor(0.1), 1, 0.2
    )
    assert_close(found, tensor([-0.2, 0.1]))
