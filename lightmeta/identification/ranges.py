"""From estimates, as vectors, back to tasks and to a ``vary`` that covers them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeta.envs.tasks import Task, with_arrays
from lightmeta.identification.search import Prior
from lightmeta.spec import Spec

DIGITS = 4


def task_at(vector: Tensor, like: Task, spec: Spec) -> Task:
    """``like``, with the numbers of ``vector [task_size]`` in the place of its own, and of their type."""
    values = spec.split_task(vector)

    def filled(part: Any, name: str) -> Any:
        if isinstance(part, Mapping):
            return {key: filled(each, f"{name}.{key}" if name else str(key)) for key, each in part.items()}
        if (found := values.get(name or "task")) is None:
            return part
        kind = np.asarray(part).dtype
        return (found if kind.kind == "f" else found.round()).numpy().astype(kind).tolist()

    return with_arrays(filled(like, ""), like)


def covering_vary(
    mean: Tensor, std: Tensor, prior: Prior, like: Task, spec: Spec, vary: Mapping[str, Any]
) -> dict[str, Any]:
    """``vary``, with ranges that reach two deviations beyond each of the estimates ``[logs, task_size]``."""
    ends = torch.stack(
        [(mean - 2 * std).amin(0).maximum(prior.low), (mean + 2 * std).amax(0).minimum(prior.high)]
    )
    columns = spec.split_task(torch.arange(spec.task_size))
    covering = dict(vary)
    for name, both in spec.split_task(ends).items():
        given, low, high = vary.get(name, {}), float(both[0].min()), float(both[1].max())
        is_choice = "choice" in given or all(int(each) in prior.choices for each in columns[name].flatten())
        # An entry of a mapping inside a task cannot be varied on its own.
        if not (isinstance(like, Mapping) and name in like):
            continue
        if "choice" not in given and np.asarray(like[name]).dtype.kind in "iu":
            covering[name] = {"integer": [math.floor(low), math.ceil(high)]}
        elif not is_choice:
            kind = "log_uniform" if "log_uniform" in given else "uniform"
            covering[name] = {kind: [_rounded(low, math.floor), _rounded(high, math.ceil)]}
        else:
            continue
        covering[name] |= {"scale": True} if given.get("scale") else {}
    return covering


def _rounded(value: float, direction: Any) -> float:
    unit = 10.0 ** (math.floor(math.log10(abs(value) or 1)) + 1 - DIGITS)
    return float(f"{direction(value / unit) * unit:.{DIGITS + 1}g}")
