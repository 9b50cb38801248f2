"""The goal planners, on exact models."""

import heapq
import itertools
import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from lightmeta import TaskDataModule
from lightmeta.envs.families.goals import UWall
from lightmeta.functional.paths import feasibility_cost, shortest_paths
from lightmeta.planners import (
    CEM,
    Collocation,
    DistilledSearch,
    GoalChooser,
    GoalModel,
    GoalSampling,
    GradientSearch,
    GraphSearch,
    ImplicitShooting,
    RandomShooting,
    Subgoals,
)
from lightmeta.planners.direct import ActionSearch, Countdown

M = 0.1


def grid(size, side):
    return torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * size).view(-1, size)


class Plane(GoalModel):
    """s′ = s + M·a."""

    def __init__(self, size=1, side=21, max_steps_left=0, **kwargs):
        super().__init__(
            action_size=size, visited=grid(size, side), radius=0.06, max_steps_left=max_steps_left, **kwargs
        )

    def policy(self, state, goal, steps_left):
        return ((goal - state) / M).clamp(-1, 1)

    def predict(self, state, action, goal, steps_left):
        after, reach = state + M * action, M * torch.as_tensor(steps_left).unsqueeze(-1)
        return after + (goal - after).clamp(-reach, reach)


class Maze(Plane):
    """The U-shaped wall, for a policy that heads straight for its goal."""

    def __init__(self):
        super().__init__(size=2, side=12, max_steps_left=3)

    def predict(self, state, action, goal, steps_left):
        state = UWall().move(state + 0 * goal, action, None)
        for _ in range(steps_left):
            state = UWall().move(state, self.policy(state, goal, 0), None)
        return state


def first_plan(planner, model, state, goal):
    state, goal = tensor(state), tensor(goal)
    return planner(model, planner.survey(model), planner.blank(model, len(state)), state, goal)


def test_the_exact_model_has_the_closed_form_of_q_and_beta():
    model, (state, goal, action) = Plane(2), 2 * torch.rand(3, 500, 2) - 1
    q = -((goal - state - M * action).abs() - 4 * M).clamp(min=0)
    assert_close(model.value(state, action, goal, 4), q.sum(-1))
    best = -((goal - state).abs() - 5 * M).clamp(min=0)
    assert torch.equal(model.log_reach(state, goal, 4).exp() == 1, best.norm(dim=-1) < model.radius)


@pytest.mark.parametrize("horizon", [1, 2])
@pytest.mark.parametrize("kind", [GradientSearch, CEM, RandomShooting])
def test_a_search_over_actions_finds_the_best_on_each_axis(kind, horizon):
    search = kind(
        horizon=horizon,
        **{"iterations": 100} if kind is GradientSearch else {"candidates": 200_000 // 10 ** (kind is CEM)},
    )
    plan = first_plan(ActionSearch(search), Plane(2), [[0.0, 0], [0.5, 0.5]], [[0.9, -0.04], [0.53, -1]])
    assert_close(plan["action"], tensor([[1, -0.4], [0.3, -1]]), atol=0.1, rtol=0)


def test_shooting_sums_its_costs_over_time():
    # Waiting a step and then arriving has the same cheapest step, and the same last one.
    plan = first_plan(
        ActionSearch(RandomShooting(horizon=2, candidates=20_000)), Plane(), [[0.0]] * 8, [[0.08]] * 8
    )
    assert_close(plan["actions"][..., 0], tensor([[0.8, 0]] * 8), atol=0.07, rtol=0)


def test_tau_counts_down_and_wraps_round():
    model, planner, state, seen = Plane(max_steps_left=2), Countdown(), torch.zeros(1, 1), []
    plan = planner.blank(model, 1)
    for _ in range(5):
        seen.append((plan := planner(model, {}, plan, state, state))["steps_left"].item())
    assert seen == [2, 1, 0, 2, 1]


@pytest.mark.parametrize("multiplier", [0.5, 10])
@pytest.mark.parametrize(
    "settings",
    [
        {"actions": "free"},
        {"actions": "policy"},
        {"actions": "free", "optimizer": "adam", "iterations": 400, "candidates": 3},
    ],
    ids=["lbfgs", "states only", "adam"],
)
def test_collocation_matches_its_closed_form(settings, multiplier):
    planner = Collocation(horizon=1, multiplier=multiplier, **settings)
    plan = first_plan(planner, Plane(), [[0.0], [0.2]], [[0.8], [-0.5]])
    expected = (tensor([0.8, -0.5]) + multiplier * tensor([M, 0.2 - M])) / (1 + multiplier)
    assert_close(plan["waypoints"].flatten(), expected, atol=1e-3, rtol=0)
    assert_close(plan["action"].flatten(), tensor([1.0, -1]))


def test_collocation_spaces_subgoals_by_its_stride_and_keeps_them():
    model, planner = Plane(max_steps_left=2), Collocation(stride=3, multiplier=1000, iterations=200)
    plan = first_plan(planner, model, [[-0.5]], [[0.3]])
    assert_close(plan["waypoints"].flatten(), tensor([-0.2, 0.1, 0.3]), atol=0.01, rtol=0)
    later = planner(model, {}, plan, tensor([[-0.4]]), tensor([[-1.0]]))
    assert torch.equal(later["waypoints"], plan["waypoints"]) and later["steps_left"] == 1


def test_a_warm_start_is_shifted_and_the_multiplier_follows_the_first_waypoint():
    model, planner = Plane(), Collocation(multiplier=1, tolerance=0.5, actions="free")
    plan = {
        "waypoints": tensor([1.0, 2, 3]).view(1, 3, 1).expand(5, -1, -1),
        "actions": tensor([4.0, 5, 6]).view(1, 3, 1).expand(5, -1, -1),
        "multiplier": tensor([0, 4, 4, 0.15, 600]),
    }
    state = tensor([[9], [1.4], [2], [1], [0]])
    assert planner.next_multiplier(model, plan, state).tolist() == pytest.approx([1, 2, 8, 0.1, 1000])
    assert planner.warm_start(model, plan, state)[:2].tolist() == [[[9, 0]] * 3, [[2, 5], [3, 6], [3, 6]]]


@pytest.mark.parametrize("actions", ["free", "policy"])
def test_implicit_shooting_matches_its_closed_form(actions):
    planner = ImplicitShooting(horizon=2, multiplier=20, candidates=400_000, spread=3, actions=actions)
    plan = first_plan(planner, Plane(), [[0.0]], [[0.9]])
    # Each link overreaches by the same amount e, which minimises (0.9 - 2(M + e))² + 2λe².
    stride = M + (0.9 - 2 * M) / (2 + 20)
    assert_close(plan["waypoints"].flatten(), tensor([stride, 2 * stride]), atol=0.02, rtol=0)
    assert plan["action"] > 0.85


def test_the_feasibility_cost():
    cost = tensor([3.0, 2, 1])
    assert feasibility_cost(torch.zeros(3), cost, 10) == 6
    assert feasibility_cost(torch.full((3,), -math.inf), cost, 10) == 30
    assert feasibility_cost(tensor([1, 0.5, 0.5]).log(), cost, 10) == pytest.approx(3 + 6 + 7.75)


def test_subgoals_are_the_cheapest_of_all_chains():
    class Unsure(Plane):
        def log_reach(self, state, goal, steps_left):
            return -2 * (state - goal).abs().sum(-1) ** 3

    model = Unsure(side=6)
    plan = first_plan(Subgoals(horizon=3, failure_cost=4, margin=0), model, [[-0.9]], [[0.7]])
    chains = tensor(list(itertools.product([*model.landmarks.flatten().tolist(), 0.7], repeat=3))).unsqueeze(
        -1
    )
    before = torch.cat([torch.full_like(chains[:, :1], -0.9), chains[:, :-1]], 1)
    costs = feasibility_cost(model.log_reach(before, chains, 0), model.cost(chains, tensor([0.7])), 4)
    assert_close(plan["waypoints"][0], chains[costs.argmin()])
    assert_close(plan["cost"][0], costs.min())


def test_shortest_paths_match_dijkstra_and_multiply_probabilities():
    reach = torch.rand(12, 12) * (torch.rand(12, 12) < 0.3)
    reach[:, 11] = 0
    distance, next_hop = shortest_paths(-reach.log())
    best, frontier = {}, [(-1.0, 0)]
    while frontier:
        product, node = heapq.heappop(frontier)
        if node not in best:
            best[node] = -product
            for other in range(12):
                heapq.heappush(frontier, (product * reach[node, other].item(), other))
    assert_close((-distance[0]).exp(), tensor([best[node] for node in range(12)]))
    assert distance[0, 11] == math.inf and distance[0].isfinite().sum() > 6
    for end in distance[0].isfinite().nonzero()[1:, 0]:
        hop = next_hop[0, end]
        assert_close(distance[0, end], distance[hop, end] - reach[0, hop].log())


def success_rate(planner, model, count=12):
    tasks = TaskDataModule("UWall").tasks["val"][:count]
    state, goal = (tensor([task[key] for task in tasks]) for key in ("start", "goal"))
    survey, plan, arrived = (
        planner.survey(model),
        planner.blank(model, count),
        torch.zeros(count, dtype=torch.bool),
    )
    for _ in range(50):
        plan = planner(model, survey, plan, state, goal)
        state = UWall().move(state, plan["action"], None)
        arrived |= (state - goal).norm(dim=-1) < 0.1
    return arrived.float().mean()


@pytest.mark.parametrize(
    ("planner", "rate"),
    [(GraphSearch(), 1), (Subgoals(horizon=13), 1), (Countdown(), 0), (GraphSearch(margin=0), None)],
)
def test_plans_lead_round_the_wall(planner, rate):
    model = Maze()
    if rate is None:
        # Without a margin, a landmark just behind the wall is a way through it.
        model.visited = torch.cat([model.visited, tensor([[0, -0.31]])])
        assert success_rate(planner, model) < 0.8 and success_rate(GraphSearch(), model) == 1
    else:
        assert success_rate(planner, model) == rate


@pytest.mark.parametrize("planner", [GraphSearch(), Subgoals(horizon=13)])
def test_a_landmark_just_outside_a_corner_is_no_way_through_it(planner):
    model = Maze()
    model.visited = torch.cat([model.visited, tensor([[-0.51, -0.31]])])
    assert planner.edges(model, tensor([[-0.6, -0.6]]))[0, -1].exp() < 0.01
    assert success_rate(planner, model) == 1


@pytest.mark.parametrize("planner", [GraphSearch(margin=0), Subgoals(margin=0)])
def test_a_stuck_agent_goes_back_and_heads_for_another_landmark(planner):
    model, goal = Plane(max_steps_left=1, side=11), tensor([[0.95]])
    survey, plan, aims = planner.survey(model), planner.blank(model, 1), []
    # It gets to -0.2, is held there, and then gets back to -0.4.
    for place in (-0.42, -0.2, -0.2, -0.4, -0.2):
        plan = plan | planner.replan(model, survey, plan, tensor([[place]]), goal)
        aims.append(plan["waypoints"][0, 0, 0].item())
    assert aims[:4] == pytest.approx([-0.2, 0, -0.42, -0.2], abs=1e-6) and abs(aims[4]) > 0.1
    assert plan["barred"].nonzero().tolist() == [[0, 5]]


@pytest.mark.parametrize("planner", [GraphSearch(), Subgoals()])
def test_slow_progress_without_a_path_is_not_being_stuck(planner):
    model, goal = Plane(side=2), tensor([[0.5]])
    survey, plan = planner.survey(model), planner.blank(model, 1)
    for place in (0.0, 0.01, 0.02):
        plan = planner(model, survey, plan, tensor([[place]]), goal)
        assert plan["waypoints"][0, 0] == 0.5


@pytest.mark.parametrize("scale", [0.001, 1000])
def test_subgoals_do_not_depend_on_the_scale_of_the_cost_weights(scale):
    plain, scaled = Maze(), Maze()
    scaled.cost_weights = scale * plain.cost_weights
    first, second = (first_plan(Subgoals(), each, [[0.0, 0]], [[0, -0.6]]) for each in (plain, scaled))
    assert_close(second["waypoints"], first["waypoints"])
    assert_close(second["cost"], scale * first["cost"])


@pytest.mark.parametrize("planner", [GraphSearch(), Subgoals()])
def test_without_a_path_or_a_need_for_one_the_policy_heads_for_the_goal(planner):
    goals = [[5.0, 5.0], [0.15, 0.1]]
    assert_close(first_plan(planner, Maze(), [[0.0, 0], [0, 0]], goals)["waypoints"][:, 0], tensor(goals))


@pytest.mark.parametrize("planner", [GraphSearch(), Subgoals()])
def test_the_edges_to_a_goal_are_kept_until_it_changes(planner):
    model, starts, goals = Maze(), [[0.0, 0], [0, 0]], [[0, -0.6], [0.5, 0.5]]
    plan, fresh = (first_plan(planner, model, starts, each) for each in ([goals[0]] * 2, goals))
    kept = planner.towards(model, plan | {"last_edges": plan["last_edges"] + 1}, tensor(goals))["last_edges"]
    assert_close(kept, fresh["last_edges"] + tensor([[1.0], [0]]))


def test_an_edge_costs_its_risk_and_a_hop_unless_it_is_too_risky():
    cost = GraphSearch(hop_cost=0.1, least_reach=0.4).edge_cost(tensor([1, 0.5, 0.3]).log())
    assert_close(cost, tensor([0.1, 0.7931, torch.inf]), atol=1e-4, rtol=0)


def trained(planner, model, steps, rate):
    planner = planner.built(model)
    planner.refresh(model)
    optimizer = torch.optim.Adam(planner.parameters(), rate, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        optimizer.zero_grad()
        sum(planner.losses(model, *(2 * torch.rand(2, 256, model.action_size) - 1)).values()).backward()
        optimizer.step()
    return planner


def test_the_distilled_policy_leaves_the_cup_without_a_search():
    model = Maze()
    model.visited = grid(2, 16)
    planner = trained(
        DistilledSearch(search=GraphSearch(margin=1.5), hidden_sizes=[64, 64]), model, 2000, 1e-2
    )
    with torch.no_grad():
        assert success_rate(planner, model, 40) >= 0.7


def test_the_distilled_hop_from_just_outside_the_wall_leads_down_it():
    model = Maze()
    model.visited = torch.cat([model.visited, tensor([[-0.53, 0.1], [0, -0.7]])])
    planner = DistilledSearch().built(model)
    planner.refresh(model)
    hop = planner.next_hop[-2, -1]
    assert hop >= 0 and (model.landmarks[hop] < tensor([-0.5, 0.0])).all()


class Overshooting(Plane):
    """Its policy ends 0.3 to the right of the goal that it is given."""

    def policy(self, state, goal, steps_left):
        return goal

    def predict(self, state, action, goal, steps_left):
        return action + 0.3


def test_goal_sampling_and_the_chooser_aim_off():
    model = Overshooting(side=41)
    for planner in (GoalSampling(candidates=1000), trained(GoalChooser(), model, 300, 1e-2)):
        action = first_plan(planner, model, [[0.0], [0.4]], [[0.5], [-0.2]])["action"]
        assert_close(action, tensor([[0.2], [-0.5]]), atol=0.03, rtol=0)


def test_goal_sampling_fills_in_the_axes_that_do_not_count():
    class Coupled(Overshooting):
        def predict(self, state, action, goal, steps_left):
            return action * (action[..., 1:] < -0.75)

    model = Coupled(2, side=9, cost_weights=tensor([1.0, 0]))
    assert first_plan(GoalSampling(), model, [[0.0, 0]], [[0.4, 0.9]])["action"][0].tolist() == pytest.approx(
        [0.4, -1]
    )
