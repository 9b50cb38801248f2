"""Living through stored trials again, to read the task from what an agent remembers of them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lightmeta.agents.base import Agent, State
from lightmeta.agents.stepping import select_rows
from lightmeta.nn.inference.probe import FOLDS, TaskProbe
from lightmeta.spec import Experience, Steps

# The moments of each trial that a probe is fitted on, within so many of its first steps.
MOMENTS, MOST_STEPS = 32, 2048
# With fewer tasks than this, a held-out one would lie far from all others. Trials are then held out.
LEAST_TASKS = 10
# What an agent has chosen to act on: a draw from its belief, or a plan for a goal that it sees.
CHOICES = ("latent", "waypoints")


def relive(agent: Agent, trials: Steps) -> Iterator[State]:
    """The agent's memory at each step of ``trials [trials, time]``, and after the last."""
    count, device = len(trials.valid), trials.valid.device
    state = agent.initial_state(count, device)
    state = agent.tell_task(state, trials.task[:, 0]) if agent.needs_task else state
    for time in range(trials.valid.shape[1]):
        step = trials[:, time]
        if (starts := step.episode_start.bool()).any():
            noise = torch.randn(count, agent.noise_size, device=device)
            state = select_rows(starts, agent.start_episode(state, noise), state)
        yield state
        experience = Experience(step.observation, step.action, step.reward, step.next_observation)
        informed = agent.observe(agent.see(state, step.observation), experience)
        state = select_rows(step.valid.bool(), informed, state)
    yield state


def knowledge(agent: Agent, state: State) -> Tensor | None:
    """What a probe reads, ``[batch, size]``: the agent's belief, without what it chose from that."""
    parts = [value.flatten(1).float() for name, value in agent.belief(state).items() if name not in CHOICES]
    return torch.cat(parts, 1) if parts else None


def fit_probe(agent: Agent, trials: Steps) -> TaskProbe | None:
    """A probe on the CPU, unless the agent has no belief or there are too few ``trials [trials, time]``."""
    trials = trials[:, :MOST_STEPS]
    count, longest = trials.valid.shape
    if count < FOLDS or knowledge(agent, agent.initial_state(1, trials.valid.device)) is None:
        return None
    # Half of them early, where beliefs change fastest.
    early, even = torch.logspace(0, 1, MOMENTS // 2, base=longest), torch.linspace(0, longest, MOMENTS // 2)
    times = torch.cat([early, even]).round().long().unique()
    wanted = set(times.tolist())
    memories: Any = [
        knowledge(agent, state) for time, state in enumerate(relive(agent, trials)) if time in wanted
    ]
    memory = torch.stack(memories, 1).cpu()
    # After t steps, the latest evidence is of the task of step t - 1.
    latest = (times - 1).clamp(min=0)
    task, valid = trials.task.cpu()[:, latest], trials.valid.cpu()[:, latest].bool()
    known, groups = task[:, 0].unique(dim=0, return_inverse=True)
    # Shuffled, because that numbers the tasks in the order of their values.
    groups = torch.randperm(len(known))[groups] if len(known) >= LEAST_TASKS else torch.arange(count)
    return TaskProbe.fitted(memory[valid], task[valid], groups.unsqueeze(1).expand_as(valid)[valid])


def estimates_along(agent: Agent, probe: TaskProbe, trials: Steps, numbers: list[int]) -> Tensor:
    """The mean and the spread of these of the task's numbers after each step, ``[2, trials, time, n]``."""
    memories: Any = (knowledge(agent, state) for state in islice(relive(agent, trials), 1, None))
    return torch.stack([torch.stack(probe(memory.cpu()))[..., numbers] for memory in memories], 2)
