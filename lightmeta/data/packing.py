"""From the rows that a simulator played to trials, whose padding is zero and comes last."""

import numpy as np
import torch
from torch import Tensor

from lightmeta.envs.timekeeping import FLAGS
from lightmeta.spec import EXTRA

Columns = dict[str, Tensor]


def as_trials(columns: Columns, flags: np.ndarray, episodes: int, *, splits: bool) -> tuple[Columns, Tensor]:
    """``columns [rows, time, ...]`` and ``flags [len(FLAGS), rows, time]`` as trials, and each one's row.

    Args:
        episodes: Those of a trial. The steps of any more in a row get the flag ``extra``.
        splits: Whether those become trials of their own, after all the first ones. Otherwise they stay in
            their row, which needs far less padding.
    """
    named, device = dict(zip(FLAGS, flags, strict=True)), columns["reward"].device
    valid, rows = named["valid"], torch.arange(flags.shape[1], device=device)
    if named["episode_start"].sum(1).max() > episodes:
        episode = named["episode_start"].cumsum(1, dtype=np.int32) - 1
        named[EXTRA] = valid & (episode >= episodes)
    columns = columns | {name: torch.from_numpy(flag).to(device) for name, flag in named.items()}
    if EXTRA in named and splits:
        # A termination that only the cut has made a trial's last step would seem to end that trial.
        is_last = valid & (valid[:, ::-1].cumsum(1, dtype=np.int32)[:, ::-1] == 1)
        valid = valid & ~(is_last & named["terminated"] & ((episode + 1) % episodes > 0))
        return _apart(columns, valid, episode // episodes)
    if (valid[:, 1:] > valid[:, :-1]).any():
        # Rows that waited between two episodes.
        order = np.argsort(~valid, 1, kind="stable")[:, : valid.sum(1).max()]
        steps = torch.from_numpy(order + valid.shape[1] * np.arange(len(valid))[:, None]).to(device).flatten()
        columns = {name: _steps(each, steps).unflatten(0, order.shape) for name, each in columns.items()}
    if not valid.all():
        idle = (~columns["valid"]).nonzero(as_tuple=True)
        for column in columns.values():
            column[idle] = 0
    return columns, rows


def _apart(columns: Columns, valid: np.ndarray, trial: np.ndarray) -> tuple[Columns, Tensor]:
    """``trial [rows, time]`` counts those of each row."""
    steps, device = np.flatnonzero(valid), columns["reward"].device
    keys = trial.ravel()[steps].astype(int) * len(valid) + steps // valid.shape[1]
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    lengths, order = np.diff(firsts, append=len(steps)), keys[firsts].argsort()
    shape = len(firsts), int(lengths.max())
    places = np.repeat(order.argsort() * shape[1] - firsts, lengths) + np.arange(len(steps))
    source, target = torch.from_numpy(np.stack([steps, places])).to(device)

    def moved(column: Tensor) -> Tensor:
        result = column.new_zeros(*shape, *column.shape[2:])
        result.flatten(0, 1).index_copy_(0, target, _steps(column, source))
        return result

    rows = torch.from_numpy(keys[firsts][order] % len(valid)).to(device)
    return {name: moved(column) for name, column in columns.items()}, rows


def _steps(column: Tensor, steps: Tensor) -> Tensor:
    return column.flatten(0, 1).index_select(0, steps)
