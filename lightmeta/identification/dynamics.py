"""A learned likelihood of a simulator's steps: p(s′ | the latest steps, a, θ).

It is about the plant alone, and so holds whichever controller chose the actions.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.functional import silu

from lightmeta.functional.sequences import episode_clock
from lightmeta.nn.layers import MLP

# The past actions that it reads, which bounds a dead time; and the most numbers of past changes.
LAGS, MOST_CHANGES = 16, 64
WIDTH, BATCH, UPDATES, RATE = 64, 512, 6000, 4e-3
# Student's t with so many degrees of freedom, so that a glitch in a log does not decide an estimate.
FREEDOM = 8.0
# The share of training steps whose past is cut short, as it is after a gap in a log.
CUT_SHARE = 0.1
# Of the spread of a reading's changes. Without it, a simulator without noise would explain no real log.
LEAST_SCALE = 0.01


class Moves(NamedTuple):
    """Consecutive steps: ``observation``, ``action``, ``change [n, size]``, and episodes' ``clock [n]``."""

    observation: Tensor
    action: Tensor
    change: Tensor
    clock: Tensor

    @classmethod
    def of(cls, trials: TensorDict) -> Self:
        valid, change = trials["valid"], trials["next_observation"] - trials["observation"]
        columns = (
            trials["observation"],
            trials["action"],
            change,
            episode_clock(trials["episode_start"].float()),
        )
        return cls(*(column[valid] for column in columns))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class Standard(nn.Module):
    """Standardises columns as ``rows [n, size]`` would be. A constant one keeps its unit."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.mean, spread = rows.mean(0), rows.std(0)
        self.spread = spread.where(spread > 0, 1)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.spread


class Dynamics(nn.Module):
    """θ scales and shifts a code of the past, so trying another θ on a log costs only two small layers."""

    def __init__(self, moves: Moves, tasks: Tensor) -> None:
        super().__init__()
        self.observations, self.actions, self.changes, self.tasks = map(Standard, (*moves[:3], tasks))
        size, actions = moves.observation.shape[1], moves.action.shape[1]
        self.change_lags = min(max(MOST_CHANGES // size, 2), LAGS)
        inputs = (1 + self.change_lags) * size + (1 + LAGS) * actions + LAGS
        self.past = MLP(inputs, [2 * WIDTH], WIDTH, activation=nn.SiLU)
        self.modulation = MLP(tasks.shape[1], [WIDTH], 2 * WIDTH, activation=nn.SiLU)
        self.head = MLP(WIDTH, [WIDTH], 2 * size, activation=nn.SiLU)

    def code(self, moves: Moves, rows: Tensor, known: Tensor | None = None) -> Tensor:
        """``[n, WIDTH]`` for the steps ``rows [n]``, of whose past so many steps are ``known [n]``."""
        lags = torch.arange(1, 1 + LAGS)
        exists = (lags <= (moves.clock[rows] if known is None else known).unsqueeze(1)).unsqueeze(-1)
        earlier, some = (rows.unsqueeze(1) - lags).clamp(min=0), slice(self.change_lags)
        parts = [
            self.observations(moves.observation[rows]),
            self.actions(moves.action[rows]),
            self.actions(moves.action[earlier]) * exists,
            self.changes(moves.change[earlier[:, some]]) * exists[:, some],
            ~exists,
        ]
        return self.past(torch.cat([part.flatten(1) for part in parts], 1))

    def surprise(self, code: Tensor, change: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        """The two terms of -log p, ``[..., size]``: that of the scaled error, and log scale."""
        gain, shift = self.modulation(self.tasks(task)).chunk(2, -1)
        mean, log_scale = self.head(silu(torch.addcmul(shift, code, 1 + gain))).chunk(2, -1)
        scale = log_scale.clamp(max=5).exp() + LEAST_SCALE
        errors = (self.changes(change) - mean) / scale
        return (FREEDOM + 1) / 2 * (errors.square() / FREEDOM).log1p(), scale.log()

    @classmethod
    def fitted(cls, moves: Moves, tasks: Tensor) -> Self:
        """By maximum likelihood, on simulated ``moves`` with these ``tasks [n, task_size]``."""
        model = cls(moves, tasks)
        optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
        updates = min(UPDATES, 20 * len(tasks) // BATCH + 10)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, updates, pct_start=0.1)
        for rows in torch.randint(len(tasks), (updates, BATCH)):
            cut = torch.randint(round(LAGS / CUT_SHARE), (BATCH,))
            code = model.code(moves, rows, moves.clock[rows].minimum(cut))
            optimizer.zero_grad()
            torch.add(*model.surprise(code, moves.change[rows], tasks[rows])).mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            schedule.step()
        return model.requires_grad_(False)
