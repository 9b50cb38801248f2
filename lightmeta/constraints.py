"""What ``data.constraints`` bounds: the cost of each step, and its sum over an episode."""

import math
import sys
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightmeta.errors import ConfigError
from lightmeta.spec import INFO, Limits, Spec
from lightmeta.wording import first_few

ACTION_CHANGE = "action_change"


def limits_of(constraints: Mapping[str, Any] | None) -> Limits:
    """The checked entries of ``constraints``, by name. One that is null is left out."""
    if not isinstance(constraints or {}, Mapping):
        raise ConfigError("constraints must give a limit for each name, as in {overspeed: 0.02}.")
    given = {str(name): limit for name, limit in (constraints or {}).items() if limit is not None}
    for name, limit in given.items():
        is_number = isinstance(limit, Real) and not isinstance(limit, bool)
        if not (is_number and abs(limit) <= sys.float_info.max):
            raise ConfigError(
                f"constraints.{name} must be a finite number, the most for an episode, but is {limit!r}."
            )
        if name == ACTION_CHANGE and limit < 0:
            raise ConfigError(f"constraints.{name} must be 0 or more, but is {limit}.")
    return tuple((name, float(given[name])) for name in sorted(given))


def excess(means: Mapping[str, float], limits: Iterable[tuple[str, float]]) -> float:
    """How far the ``means`` are from keeping the ``limits``, each as a share of its size; or 0."""
    return sum((means[name] - limit) / (abs(limit) or 1) for name, limit in limits if means[name] > limit)


def action_units(spec: Spec) -> Tensor:
    """``[action_size]``: what a change by 1 in each column is in the env. Another choice counts as 1."""
    units = [
        np.full(field.size, 0.5) if field.groups else (field.limits[1] - field.limits[0]) / 2
        for field in spec.actions.fields
    ]
    return torch.from_numpy(np.concatenate(units)).float()


def step_costs(trials: Mapping[str, Tensor], spec: Spec) -> Tensor:
    """``[trials, time, limits]``. It is NaN where the env's ``info`` lacks the number, and 0 on padding.

    A NaN that the env itself reported, which ``info_values`` has marked, counts as infinite.
    """
    valid = trials["valid"]

    def column(name: str) -> Tensor:
        if name != ACTION_CHANGE:
            if INFO + name not in trials:
                return valid * torch.nan
            cost = trials[INFO + name]
            return cost.masked_fill(cost.isnan() & cost.signbit(), torch.inf).float()
        changes = _as_applied(trials["action"], spec).diff(dim=1).abs() @ action_units(spec).to(valid.device)
        return pad(changes, (1, 0)) * ~trials["episode_start"]

    return torch.stack([column(name).where(valid, 0) for name, _ in spec.limits], -1)


def require_reported(names: Iterable[str], trials: Mapping[str, Tensor]) -> None:
    """Refuse a limit on what no step of ``trials`` has reported. It would always seem to be kept."""
    columns = {name.removeprefix(INFO): each for name, each in trials.items() if name.startswith(INFO)}
    offered = [name for name, each in columns.items() if not each[trials["valid"]].isnan().all()]
    for name in (name for name in names if name not in (ACTION_CHANGE, *offered)):
        nearest = get_close_matches(name, [*offered, ACTION_CHANGE], len(offered) + 1, 0)
        raise ConfigError(
            f"constraints names {name}, but the env's info held no such number. On offer are "
            f"{first_few(nearest)}. If it is reported only now and then, report 0 in the other steps."
        )


def _as_applied(actions: Tensor, spec: Spec) -> Tensor:
    """Clipped, and rounded where the env takes whole numbers."""
    rows = spec.actions.join(spec.actions.split(actions.flatten(0, 1)), check=False)
    return rows.view_as(actions)


def episode_costs(cost: Tensor, episode_start: Tensor) -> Tensor:
    """The sums of ``cost [trials, time, limits]`` in each episode, ``[trials, episodes, limits]``."""
    episode = (episode_start.long().cumsum(1) - 1).unsqueeze(-1).expand_as(cost)
    sums = cost.new_zeros(len(cost), int(episode.max()) + 1, cost.shape[-1], dtype=torch.float64)
    return sums.scatter_add_(1, episode, cost.double().nan_to_num(0, math.inf, -math.inf))
