"""The one order in which an agent is called: in collection, deployment, export and pictures."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightmeta.agents.base import MASK, Agent, State
from lightmeta.functional.choices import within
from lightmeta.spec import Experience, Spec

CLOCKS = {"clock"}


class Turn(NamedTuple):
    """An agent's memory ``before`` it saw the observation, its ``state`` after that, and its ``action``."""

    before: State
    state: State
    action: Tensor


def advance(
    agent: Agent,
    spec: Spec,
    state: State,
    observation: Tensor,
    *,
    last: Experience | None = None,
    carry: Callable[[State], State] | None = None,
    starts: Tensor | None = None,
    noise: Tensor | None = None,
    mask: Tensor | None = None,
    deterministic: bool = True,
) -> Turn:
    """Observe the ``last`` step, start episodes, see ``observation [batch, size]``, and act.

    Args:
        carry: Replaces the memory of rows that must not keep what they have just observed.
        starts: ``[batch]``, true where an episode begins.
        noise: ``[batch, noise_size]`` for those; drawn here by default.
        mask: The action keeps to it, also if the agent takes no notice of it.
    """
    state = state if last is None else agent.observe(state, last)
    state = state if carry is None else carry(state)
    if starts is not None:
        noise = torch.randn(len(starts), agent.noise_size, device=starts.device) if noise is None else noise
        state = select_rows(starts, agent.start_episode(state, noise), state)
    masks = {} if mask is None else {MASK: mask}
    seen = agent.see(state | masks, observation) | masks
    action = agent.act(seen, observation, deterministic=deterministic)
    seen.pop(MASK, None)
    return Turn(state, seen, action if mask is None else within(action, mask, spec.actions.groups))


def if_sound(is_sound: Tensor, informed: State, before: State) -> State:
    """The ``informed`` memory where a step ``is_sound [batch]``. In any other, only time passes."""
    return select_rows(
        is_sound, informed, before | {name: informed[name] for name in informed.keys() & CLOCKS}
    )


def select_rows(mask: Tensor, chosen: State, others: State) -> State:
    """The rows of ``chosen`` where ``mask [batch]`` is true, and of ``others`` elsewhere."""
    return {
        name: torch.where(mask.view(-1, *[1] * (value.ndim - 1)), value, others[name])
        for name, value in chosen.items()
    }
