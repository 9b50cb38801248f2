"""Trials that an agent stitches together from logged steps.

An agent that searches soon holds beliefs that no logged trial leads to, and nothing corrects its values
there. Here it leads the way itself, and each of its moves is answered by the nearest logged step. That only
decides which steps it learns from: each is real, so no model's error enters a backup.
"""

from contextlib import closing

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad

from lightmeta.agents import Agent
from lightmeta.agents.stepping import advance
from lightmeta.data.formats.logs import Columns
from lightmeta.data.mixing import TrialSampler
from lightmeta.envs.family import TaskFamily
from lightmeta.spec import Experience

# Each batch looks among a fresh draw of this many logged steps, or of as many as hold this many numbers.
CANDIDATES, MOST_NUMBERS = 2**15, 2**23
STARTS = 64


class NearestSteps:
    """Finds the logged step that is nearest to an observation and an action.

    Each number of an observation counts in units of its usual change in one step. A miss in the observation
    and one in the action then shift the outcome about equally.
    """

    def __init__(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> None:
        change = (next_observation - observation).square().mean(0).sqrt()
        unit = torch.maximum(change, 0.01 * observation.std(0, correction=0))
        self.centre, self.unit = observation.mean(0), unit.where(unit > 0, 1.0)
        keys = self._key(observation, action)
        # The nearest key k to q has the largest q·k - ‖k‖²/2.
        self.keys = torch.cat([keys, -0.5 * keys.square().sum(1, keepdim=True)], 1).T.contiguous()

    def _key(self, observation: Tensor, action: Tensor) -> Tensor:
        return torch.cat([(observation - self.centre) / self.unit, action.clamp(-1, 1)], -1)

    def places(self, observation: Tensor) -> np.ndarray:
        """The indices ``[rows]`` of the steps that begin nearest, whatever their action."""
        logged = self.keys[: len(self.unit)].T
        return torch.cdist((observation - self.centre) / self.unit, logged).numpy().argmin(1)

    def __call__(self, observation: Tensor, action: Tensor) -> np.ndarray:
        """Their indices ``[rows]``. Of equally near ones it is the first."""
        queries = pad(self._key(observation, action), (0, 1), value=1.0)
        # A few rows at a time stay in the cache, and NumPy's argmax is several times as fast as torch's.
        return np.concatenate([(rows @ self.keys).numpy().argmax(1) for rows in queries.split(16)])


def why_not_stitch(sampler: TrialSampler) -> str | None:
    if sampler.relabel is None:
        return "it needs relabelling"
    # Whether a step would end another task's episode, or one at another time, is in no log.
    for log in sampler.logs:
        if log.read(log.episodes.sum(1) - 1)["terminated"].any():
            return f"episodes of {log.name} terminate"
    return None


def first_observations(family: TaskFamily) -> np.ndarray:
    """Some starts of ``family``'s episodes, always the same. Logs may start elsewhere. No step is taken."""
    rng, size = np.random.default_rng(0), family.simulator_size(1)
    starts = []
    with closing(family.simulator(size, torch.device("cpu"))) as simulator:
        for seed in range(0, STARTS, size):
            observation = simulator.start([family.sample_task(rng) for _ in range(size)], seed)
            starts.append(observation.numpy().copy())
    return np.concatenate(starts)


@torch.no_grad()
def stitched_trials(
    sampler: TrialSampler,
    agent: Agent,
    firsts: np.ndarray,
    count: int,
    rng: np.random.Generator,
    device: torch.device,
) -> TensorDict:
    """``[count, time]``. An episode starts near one of ``firsts``, and is as long as the longest logged."""
    assert sampler.relabel is not None
    spec, longest = sampler.spec, sampler.episodes[:, 1].max()
    size = max(1, min(CANDIDATES, MOST_NUMBERS // (spec.observation_size + min(count, sampler.task_count))))
    logged = sampler.some_steps(size, rng)
    moves = [torch.from_numpy(logged[name]) for name in ("observation", "action", "next_observation")]
    nearest, tasks = NearestSteps(*moves), rng.integers(sampler.task_count, size=count)
    origins = nearest.places(torch.from_numpy(firsts))
    present, task_rows = np.unique(tasks, return_inverse=True)
    rewards = np.stack([sampler.relabel(logged, task) for task in present]).astype(np.float32)

    def seen(name: str) -> Tensor | None:
        """``name`` after the last step, or at the ``first`` places if an episode starts."""
        if name not in logged:
            return None
        return torch.from_numpy(logged[f"next_{name}"][chosen] if clock else logged[name][first])

    state, last, history = agent.initial_state(count, device), None, []
    clocks, chosen = np.tile(np.arange(longest), spec.episodes_per_trial), np.zeros(count, int)
    for clock in clocks:
        first = rng.choice(origins, count)
        observation, mask = seen("observation"), seen("action_mask")
        assert observation is not None
        _, state, action = advance(
            agent,
            spec,
            state,
            observation.to(device),
            last=last,
            starts=None if clock else torch.ones(count, dtype=torch.bool, device=device),
            mask=None if mask is None else mask.to(device),
            deterministic=False,
        )
        chosen = nearest(observation, action.float().cpu())
        reward, (before, taken, after) = rewards[task_rows, chosen], (each[chosen] for each in moves)
        shown = torch.from_numpy(reward * (not spec.hide_reward))
        last = Experience(*(each.to(device) for each in (before, taken, shown, after)))
        history.append((chosen, reward))

    chosen, reward = (np.stack(each, 1).ravel() for each in zip(*history, strict=True))
    steps: Columns = {name: each[chosen] for name, each in logged.items()} | {"reward": reward}
    starts, ends = (np.tile(clocks == at, count) for at in (0, longest - 1))
    return sampler.as_trials(steps, starts, ends, tasks, np.full(count, len(clocks)))
