"""Handing over long trials a stretch at a time, so that updates do not wait for their end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from lightmeta.agents import Agent, Experience, State
from lightmeta.data.collection import TrialCollector
from lightmeta.data.overlap import Order
from lightmeta.envs.changes import Changes
from lightmeta.spec import REPEATED, UNFINISHED
from lightmeta.training.randomness import separate_streams


class Draw(NamedTuple):
    """The numbers from which an ``Order``'s tasks and starts follow."""

    trials: int
    simulator_size: int
    task_seed: int
    env_seed: int
    greedy: bool = False


class Rehearsal(Agent):
    """Takes ``actions [rows, time, action_size]`` again."""

    def __init__(self, actions: Tensor) -> None:
        super().__init__()
        self.actions = actions

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        self.time = 0
        return {}

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        return self.actions[:, self.time].to(observation.device)

    def observe(self, state: State, experience: Experience) -> State:
        self.time += 1
        return state


class Stretches:
    """Pauses trials after so many steps, and goes on with them in the next batch.

    A simulator's state cannot be stored. So after a validation or a resume, the paused trials are played
    again from their seeds, with the actions that they took. If that leads elsewhere, new trials begin.

    Attributes:
        is_live: Whether the simulator still stands where it was paused.
    """

    def __init__(self) -> None:
        self.is_live = False
        self._paused: dict[str, Any] = {}

    def collect(
        self,
        steps: int,
        draw: Callable[[], Draw],
        prepare: Callable[[Draw], tuple[Order, TrialCollector]],
        changes: Changes | None,
    ) -> TensorDict:
        """Trials ``[trials, time]`` from their start, which hold about ``steps`` new ones at most."""
        paused, self._paused, is_live = self._paused, {}, self.is_live
        if paused:
            order, collector = prepare(drawn := Draw(*paused["draw"]))
            fits = order.agent.initial_state(1, collector.device).keys() == paused["memory"]["state"].keys()
            paused = paused if fits and (is_live or _rehearse(paused, order, collector, changes)) else {}
        if paused:
            memory = _on(collector.device, paused["memory"])
            trials = collector.go_on(order.agent, memory, steps, replays=order.replays)
            time = torch.arange(trials.shape[1], device=collector.device)
            trials[REPEATED] = time < paused["lengths"].to(collector.device).unsqueeze(1)
        else:
            order, collector = prepare(drawn := draw())
            trials = order.run(collector, changes, steps=steps)
        self.is_live = collector.is_paused
        if collector.is_paused:
            trials[UNFINISHED] = torch.ones_like(trials["valid"])
            self._paused = {
                "draw": tuple(drawn),
                "actions": collector.actions.clone(),
                "memory": _on(collector.device, collector.memory),
                "lengths": trials["valid"].sum(1),
                "arrival": _last_arrivals(trials),
            }
        return trials

    def state_dict(self) -> dict[str, Any]:
        return self._paused

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A run that had overlap has left a batch instead.
        self._paused, self.is_live = state if "draw" in state else {}, False


def _rehearse(
    paused: dict[str, Any], order: Order, collector: TrialCollector, changes: Changes | None
) -> bool:
    """Whether the same actions lead to the same place."""
    with separate_streams(0, collector.device):
        again = order._replace(agent=Rehearsal(paused["actions"]), replays=False)
        trials = again.run(collector, changes, time=paused["actions"].shape[1])
    is_as_long = collector.is_paused and torch.equal(trials["valid"].sum(1).cpu(), paused["lengths"].cpu())
    return is_as_long and torch.equal(_last_arrivals(trials).cpu(), paused["arrival"].cpu())


def _last_arrivals(trials: TensorDict) -> Tensor:
    last = trials["valid"].sum(1) - 1
    return trials["next_observation"][torch.arange(len(last), device=last.device), last]


def _on(device: torch.device, memory: dict[str, State]) -> dict[str, State]:
    """Copies, since a replayed step writes to its results again."""
    return {
        kind: {name: each.to(device, copy=True) for name, each in state.items()}
        for kind, state in memory.items()
    }
