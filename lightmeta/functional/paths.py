"""Paths through graphs whose edges can fail."""

import torch
from torch import Tensor


def shortest_paths(edge_cost: Tensor) -> tuple[Tensor, Tensor]:
    """Floyd–Warshall on ``edge_cost [from, to]``, which is infinite where there is no edge.

    Returns the cost of each cheapest path, and the node that it visits first; both ``[from, to]``.
    """
    nodes = torch.arange(len(edge_cost), device=edge_cost.device)
    cost, next_hop = edge_cost.masked_fill(nodes == nodes.unsqueeze(1), 0), nodes.expand_as(edge_cost)
    for via in range(len(nodes)):
        detour = cost[:, via, None] + cost[via]
        next_hop = torch.where(detour < cost, next_hop[:, via, None], next_hop)
        cost = torch.minimum(cost, detour)
    return cost, next_hop


def feasibility_cost(log_reach: Tensor, cost: Tensor, failure_cost: float) -> Tensor:
    """Σ_t [P_t·c_t + (1 - P_t)·C] with P_t = Π_{i≤t} β_i, for log β and c ``[..., time]``."""
    return (failure_cost + log_reach.cumsum(-1).exp() * (cost - failure_cost)).sum(-1)
