"""Planners that search a graph of places that the agent has been to."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from lightmeta.functional import masked_mean
from lightmeta.functional.paths import feasibility_cost, shortest_paths
from lightmeta.functional.sequences import gather_steps
from lightmeta.nn import MLP
from lightmeta.nn.inputs.goal_space import waves
from lightmeta.planners.goal_model import GoalModel, GoalPlanner, Plan
from lightmeta.planners.waypoints import WaypointPlanner
from lightmeta.settings import checks

# The frequencies at which a distilled policy reads its place, so that it can turn sharply at a wall.
OCTAVES = 3


class GraphPlanner(WaypointPlanner):
    """Its waypoints are the model's landmarks, and an edge is the chance β of getting from one to another.

    An agent that is stuck on its way to a landmark goes back to where its plan before began. For the rest of
    the episode it does not head for that landmark: the model would believe in the same false edge for ever.

    Args:
        margin: An edge must hold from this many goal radii to every side of its start. Reaching a landmark
            means only being near it, and that could be on the wrong side of a thin wall.
    """

    needs_prediction = False

    def __init__(self, *, horizon: int = 10, stride: int | None = None, margin: float = 2.0) -> None:
        super().__init__(horizon=horizon, stride=stride)
        checks.non_negative(margin=margin)
        self.margin = margin

    def edges(self, model: GoalModel, targets: Tensor) -> Tensor:
        """log β ``[targets, landmarks]`` of going from each landmark to each of ``targets``."""
        landmarks, steps_left = model.landmarks, self.steps_between(model) - 1
        axes = torch.eye(landmarks.shape[1], device=landmarks.device)
        # From just outside a corner, only a diagonal leads to its inside.
        sides = normalize(torch.cat([axes, axes[:-1] + axes[1:], axes[:-1] - axes[1:]]))
        offsets = self.margin * model.radius * (torch.cat([sides, -sides]) if self.margin else sides[:1])
        starts = (model.moved_to(model.visited, landmarks + offset) for offset in offsets)
        reach = [model.log_reach(start, targets.unsqueeze(1), steps_left) for start in starts]
        return torch.stack(reach).amin(0)

    def blank(self, model: GoalModel, envs: int) -> Plan:
        zeros, (count, size) = model.landmarks.new_zeros, model.landmarks.shape
        last = {"goal": zeros(envs, size), "last_edges": zeros(envs, count), "has_edges": zeros(envs)}
        trail = {"start": zeros(envs, size), "start_before": zeros(envs, size), "barred": zeros(envs, count)}
        return super().blank(model, envs) | last | trail

    def towards(self, model: GoalModel, plan: Plan, goal: Tensor) -> Plan:
        """``last_edges [envs, landmarks]``, to the goal. They are most of a plan's cost, so they are kept."""
        stale = (plan["has_edges"] == 0) | (plan["goal"] != goal).any(-1)
        edges = plan["last_edges"]
        if stale.any():
            edges = edges.index_put((stale,), self.edges(model, goal[stale]))
        return {"goal": goal, "last_edges": edges, "has_edges": torch.ones_like(plan["has_edges"])}

    def route(self, model: GoalModel, survey: Plan, nodes: Tensor, first: Tensor, last: Tensor) -> Plan:
        """``waypoints`` among the ``nodes [envs, landmarks + 1, goal_size]``, of which the last is the goal.

        ``first`` is log β from the agent to each node, and ``last`` from each landmark to the goal.
        """
        raise NotImplementedError

    def replan(self, model: GoalModel, survey: Plan, plan: Plan, state: Tensor, goal: Tensor) -> Plan:
        here, aim, begun = model.achieved(state), plan["waypoints"][:, 0], plan["has_edges"][:, None] > 0
        moved, short = ((here - point).norm(dim=-1, keepdim=True) for point in (plan["start"], aim))
        stuck = begun & (moved < model.radius) & (short > 2 * model.radius)
        missed = stuck & (model.landmarks == aim.unsqueeze(1)).all(-1)
        barred = plan["barred"].masked_fill(missed, 1)

        nodes = torch.cat([model.landmarks.expand(len(goal), -1, -1), goal.unsqueeze(1)], 1)
        first = model.log_reach(state.unsqueeze(1), nodes, self.steps_between(model) - 1)
        first = first.masked_fill(pad(barred, (0, 1)) > 0, -math.inf)
        last = self.towards(model, plan, goal)
        route = self.route(model, survey, nodes, first, last["last_edges"])
        back = missed.any(-1)[:, None, None]
        route["waypoints"] = torch.where(back, plan["start_before"].unsqueeze(1), route["waypoints"])
        trail = {"start": here, "start_before": plan["start"].where(begun, here), "barred": barred}
        return last | route | trail


class Subgoals(GraphPlanner):
    """Minimises the feasibility cost Σ_t [P_t·c(s_t) + (1 - P_t)·C] exactly, by dynamic programming.

    P_t is the chance of reaching every waypoint up to t. Each waypoint is charged, so arrival is not put off.

    Args:
        failure_cost: C, which also caps c. By default it is the cost at one goal radius: a plan then counts
            the waypoints that are not at the goal, and a detour costs no more than waiting. Set it if you
            override the cost.
    """

    def __init__(self, *, failure_cost: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        checks.positive(failure_cost=failure_cost)
        self.failure_cost = failure_cost

    def survey(self, model: GoalModel) -> Plan:
        return {"edges": self.edges(model, model.landmarks).T}

    def blank(self, model: GoalModel, envs: int) -> Plan:
        return super().blank(model, envs) | {"cost": model.landmarks.new_zeros(envs)}

    def route(self, model: GoalModel, survey: Plan, nodes: Tensor, first: Tensor, last: Tensor) -> Plan:
        # [envs, from, to]. From the goal, the only edge is to stay there.
        edges = first.new_full((*first.shape, first.shape[1]), -math.inf)
        edges[:, :-1, :-1], edges[:, :-1, -1], edges[:, -1, -1] = survey["edges"], last, 0
        failure = self.failure_cost or model.cost_weights.max().item() * model.radius**2
        cost = model.cost(nodes, nodes[:, -1:]).clamp(max=failure)

        # What a plan saves against failing: W_t(p) = C - c(p) + max_q β(p, q)·W_{t+1}(q), kept as logarithms.
        log_saving = log_worth = (failure - cost).log()
        successors: list[Tensor] = []
        for _ in range(self.horizon - 1):
            onward, successor = (edges + log_worth.unsqueeze(1)).max(-1)
            log_worth = torch.logaddexp(log_saving, onward)
            successors.insert(0, successor)
        # The goal comes first among equals, so that the policy heads for it if no plan saves anything.
        path = [first.shape[1] - 1 - (first + log_worth).flip(1).argmax(1, keepdim=True)]
        links = [first.gather(1, path[0])]
        for successor in successors:
            path.append(successor.gather(1, path[-1]))
            links.append(gather_steps(edges, path[-2]).squeeze(1).gather(1, path[-1]))
        visited = torch.cat(path, 1)
        expected = feasibility_cost(torch.cat(links, 1), cost.gather(1, visited), failure)
        return {"waypoints": gather_steps(nodes, visited), "cost": expected}


class GraphSearch(GraphPlanner):
    """Follows the shortest path through the landmarks, as in SoRB (Eysenbach et al., 2019).

    An edge costs -log β + ``hop_cost``. Where no path leads to the goal, the policy heads straight for it.

    Args:
        hop_cost: What each edge costs besides its risk.
        least_reach: Edges with a lower β are dropped.
    """

    def __init__(self, *, hop_cost: float = 0.3, least_reach: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        checks.non_negative(hop_cost=hop_cost)
        checks.fraction(least_reach=least_reach)
        self.hop_cost, self.least_reach = hop_cost, least_reach

    def edge_cost(self, log_reach: Tensor) -> Tensor:
        return (self.hop_cost - log_reach).masked_fill(log_reach.exp() < self.least_reach, math.inf)

    def survey(self, model: GoalModel) -> Plan:
        distance, next_hop = shortest_paths(self.edge_cost(self.edges(model, model.landmarks).T))
        return {"distance": distance, "next_hop": next_hop}

    def route(self, model: GoalModel, survey: Plan, nodes: Tensor, first: Tensor, last: Tensor) -> Plan:
        # For each landmark i, the best j of D_ij + cost(j, g).
        onward, exits = (survey["distance"] + self.edge_cost(last).unsqueeze(1)).min(-1)
        total = self.edge_cost(first) + pad(onward, (0, 1))
        through_graph, entry = total[:, :-1].min(1)
        at_goal, exit_ = through_graph >= total[:, -1], exits.gather(1, entry.unsqueeze(1)).squeeze(1)
        path, node = [], entry
        for _ in range(self.horizon):
            path.append(node.masked_fill(at_goal, -1))
            at_goal, node = at_goal | (node == exit_), survey["next_hop"][node, exit_]
        return {"waypoints": gather_steps(nodes, torch.stack(path, 1))}


class DistilledSearch(GoalPlanner):
    """A network that learns, for (s, g), what the policy does on its way to a ``GraphSearch``'s next hop.

    It acts in one forward pass. Each round of updates searches the graph of the current landmarks.

    Args:
        search: By default a ``GraphSearch``.
        hidden_sizes: Its layer widths.
    """

    needs_prediction = False
    next_hop: Tensor

    def __init__(
        self, *, search: GraphSearch | None = None, hidden_sizes: Sequence[int] = (128, 128)
    ) -> None:
        super().__init__()
        checks.instance_of(GraphSearch, search=search)
        checks.positive(hidden_sizes=hidden_sizes)
        self.search, self.hidden_sizes = search or self._chosen("search", GraphSearch()), hidden_sizes
        self.stride = self.search.stride

    def build(self, model: GoalModel) -> None:
        count, goal_size = model.landmarks.shape
        self.network = MLP(goal_size * (2 + 2 * OCTAVES), self.hidden_sizes, model.action_size)
        # -1 where no path leads.
        self.register_buffer("next_hop", torch.full((count, count), -1, dtype=torch.int32))

    def action(self, model: GoalModel, point: Tensor, goal: Tensor) -> Tensor:
        low, high = model.landmarks.aminmax(dim=0)
        scale = (high - low).max() / 4 + model.radius
        place = (point - (high + low) / 2) / scale
        return self.network(torch.cat([place, (goal - point) / scale, waves(place, OCTAVES)], -1))

    def forward(self, model: GoalModel, survey: Plan, plan: Plan, state: Tensor, goal: Tensor) -> Plan:
        return {"action": self.action(model, model.achieved(state), goal).clamp(-1, 1)}

    def refresh(self, model: GoalModel) -> None:
        search, landmarks = self.search, model.landmarks
        clear = search.edge_cost(search.edges(model, landmarks).T)
        distance, _ = shortest_paths(clear)
        # Beside a wall the right first edge has no margin, so it must be allowed. It counts as half as sure,
        # or the ways would graze corners, where a network that is slightly off gets stuck.
        tight = model.log_reach(model.visited.unsqueeze(1), landmarks, search.steps_between(model) - 1)
        first = torch.minimum(clear, search.edge_cost(tight) + math.log(2))
        for hops, cost in zip(self.next_hop, first, strict=True):
            total, hop = (cost.unsqueeze(1) + distance).min(0)
            hops.copy_(hop.masked_fill(total.isinf(), -1))

    def losses(self, model: GoalModel, state: Tensor, goal: Tensor) -> dict[str, Tensor]:
        start, end = torch.randint(len(model.landmarks), (2, len(state)), device=state.device)
        hop, points = self.next_hop[start, end].long(), model.landmarks
        # With steps to spare the policy dawdles, and this network has no clock that would hurry it later.
        steps_left = min(1, self.steps_between(model) - 1)
        with torch.no_grad():
            target = model.policy(model.visited[start], points[hop], steps_left)
        # Not squared: where two ways are as good, the mean of their actions leads nowhere.
        error = (self.action(model, points[start], points[end]) - target).abs().sum(-1)
        return {"distillation_loss": masked_mean(error, (hop >= 0).float())}
