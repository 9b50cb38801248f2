"""Living through stored trials again, to read the task from what an agent remembers of them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lightmeta.agents.base import Agent, State
from lightmeta.agents.stepping import select_rows
from lightmeta.nn.inference.probe import FOLDS, Examples, TaskProbe
from lightmeta.spec import Experience, Steps

# A probe is fitted on moments within so many steps of a trial: some spread evenly, and some early in each of
# the first episodes, where beliefs change fastest.
MOST_STEPS, EVEN_MOMENTS, EARLY_MOMENTS, EPISODES = 2048, 16, 16, 3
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


def has_belief(agent: Agent, device: torch.device) -> bool:
    return knowledge(agent, agent.initial_state(1, device)) is not None


def knowledge(agent: Agent, state: State) -> Tensor | None:
    """What a probe reads, ``[batch, size]``: the agent's belief, without what it chose from that."""
    parts = [value.flatten(1).float() for name, value in agent.belief(state).items() if name not in CHOICES]
    return torch.cat(parts, 1) if parts else None


def fit_probe(agent: Agent, trials: Steps, calibrating: int = 0) -> TaskProbe | None:
    """A probe on the CPU, unless the agent has no belief or there are too few ``trials [trials, time]``.

    The spread is that of the errors in the last ``calibrating`` trials, or else in all.
    """
    trials = trials[:, :MOST_STEPS]
    count, longest = trials.valid.shape
    if count < FOLDS or not has_belief(agent, trials.valid.device):
        return None
    starts = ((trials.episode_start * trials.valid).mean(0) > 0.5).nonzero()[:EPISODES].cpu()
    early = starts + torch.logspace(0, 1, EARLY_MOMENTS, base=longest / max(1, len(starts)))
    times = torch.cat([early.flatten(), torch.linspace(0, longest, EVEN_MOMENTS)])
    times = times.round().long().clamp(max=longest).unique()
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
    calibrates = torch.arange(count) >= count - (calibrating or count)
    labels = (each.expand_as(valid)[valid] for each in (times, groups[:, None], calibrates[:, None]))
    return TaskProbe.fitted(Examples(memory[valid], task[valid], *labels))


def estimates_along(agent: Agent, probe: TaskProbe, trials: Steps, numbers: list[int]) -> Tensor:
    """The mean and the spread of these of the task's numbers after each step, ``[2, trials, time, n]``."""
    memories: Any = (knowledge(agent, state) for state in islice(relive(agent, trials), 1, None))
    steps = trials.valid.cumsum(1).cpu().unbind(1)
    estimates = (probe(memory.cpu(), count) for memory, count in zip(memories, steps, strict=True))
    return torch.stack([torch.stack(each)[..., numbers] for each in estimates], 2)
