"""The exact Bayes-optimal search for a hidden goal on a small graph."""

import heapq
from collections.abc import Sequence

import numpy as np

# Bounds the time of a search to a few seconds.
MAX_STATES = 100_000


def shortest_distances(successors: np.ndarray) -> np.ndarray:
    """The fewest moves ``[cells, cells]``, given where each action leads, ``[cells, actions]``."""
    distances = np.where(np.eye(len(successors), dtype=bool), 0, len(successors))
    for _ in successors:
        distances = np.minimum(distances, 1 + distances[successors].min(1))
    return distances


def best_search(
    successors: np.ndarray, start: int, goals: Sequence[int], episode_steps: int, episodes: int
) -> list[int] | None:
    """The cells to visit at each step of a trial, until the goal pays; ``None`` if that is too hard to find.

    With equally likely goals and certain moves, a belief is the set of goals not yet visited, and the best
    policy is one route. Its regret counts each step at which an oracle would stand on a goal that the route
    has not reached yet. A* finds the route of least regret.
    """
    distances, neighbours = shortest_distances(successors)[start], [set(row) for row in successors.tolist()]
    # Sets of cells are bit masks. These are the goals that an oracle has reached after each step.
    within = [sum(1 << goal for goal in goals if distances[goal] <= t) for t in range(episode_steps + 1)]

    def least_regret(time: int, unvisited: int) -> int:
        """The regret from here on, if every move reached a new goal."""
        total, found = 0, 0
        for later in range(time, episodes * episode_steps):
            due = (unvisited & within[later % episode_steps + 1]).bit_count()
            found += due > 0
            total += max(0, due - found)
            if found >= unvisited.bit_count():
                break
        return total

    frontier: list[tuple[int, int, int, int, tuple[int, ...]]] = [(0, 0, 0, within[-1], ())]
    seen: set[tuple[int, int, int]] = set()
    while len(seen) < MAX_STATES:
        _, _, regret, unvisited, route = heapq.heappop(frontier)
        time = len(route)
        if not unvisited or time == episodes * episode_steps:
            return list(route) or [start]
        cell = route[-1] if time % episode_steps else start
        if (time, cell, unvisited) in seen:
            continue
        seen.add((time, cell, unvisited))
        for target in neighbours[cell]:
            left = unvisited & ~(1 << target)
            cost = regret + (left & within[time % episode_steps + 1]).bit_count()
            # Among equals the longest route goes first, since many routes are equally good.
            bound = cost + least_regret(time + 1, left)
            heapq.heappush(frontier, (bound, -time, cost, left, (*route, target)))
    return None
