"""Collecting whole trials with a TorchRL Collector."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from tensordict import TensorDict, pad
from torch import Tensor
from torchrl.collectors import Collector

from lightmeta.agents import Agent, Experience, State
from lightmeta.agents.base import RandomAgent
from lightmeta.constraints import ACTION_CHANGE, step_costs
from lightmeta.data.driver import Driver
from lightmeta.data.packing import as_trials
from lightmeta.envs.changes import Changes
from lightmeta.envs.family import Controller, TaskFamily
from lightmeta.envs.tasks import Task
from lightmeta.envs.trials import SIGNALS, TrialEnv
from lightmeta.errors import TrainingError
from lightmeta.functional.choices import opened
from lightmeta.functional.sequences import episode_index
from lightmeta.spec import COST, GREEDY, INFO, Spec
from lightmeta.training.randomness import separate_streams

# The steps that the Collector takes in one call. Its buffer is that long, whatever the time limit.
BUFFER_STEPS = 128
KEYS = ("observation", "action", ("next", "arrival"), ("next", "signals"))
# A passing column: the index of each trial's task.
PLACE = "place"


class TrialCollector:
    """Runs ``rows`` trials at once, each from a reset, so no simulator state outlives a batch.

    Args:
        example: Any task that the family can run.
        protocol: The episodes to adapt for and those to score, if trials should follow a test protocol.
    """

    def __init__(
        self,
        family: TaskFamily,
        spec: Spec,
        rows: int,
        device: torch.device,
        example: Task,
        protocol: tuple[int, int] | None = None,
    ) -> None:
        if protocol:
            spec = dataclasses.replace(spec, episodes_per_trial=sum(protocol))
        self.spec, self.rows, self.device, self.protocol = spec, rows, device, protocol
        self._taken: list[Tensor] = []
        # Constructing takes a trial step. A resumed run does that at another moment, and must not differ.
        with separate_streams(0, device), torch.inference_mode(False):
            self.env = TrialEnv(family.simulator(rows, device), spec, rows, device)
            self.env.prepare([example], seed=0)
            self._driver = Driver(self.env, spec, protocol[0] if protocol else None)
            self._driver.begin(RandomAgent(spec), deterministic=False)
            self._collector = Collector(
                self.env,
                self._driver,
                frames_per_batch=rows * min(spec.trial_steps, BUFFER_STEPS),
                interruptor=self.env,
                track_traj_ids=False,
                trust_policy=True,
                use_buffers=True,
                no_cuda_sync=True,
                auto_register_policy_transforms=False,
            )

    def collect(
        self,
        agent: Agent,
        tasks: Sequence[Task],
        task_ids: Sequence[int],
        seed: int,
        *,
        deterministic: bool,
        changes: Changes | None = None,
        with_info: bool = False,
        replays: bool = False,
        refills: bool = False,
        steps: float = math.inf,
        time: float = math.inf,
    ) -> TensorDict:
        """One trial of each task, ``[tasks, time]``, as long as the longest. Padding is zero.

        Args:
            with_info: Add a column ``info.NAME`` for each number that the env reports; NaN where it does not.
                A limit on one of those adds them too.
            replays: Record the agent's step once, if that is safe, and then replay its kernels.
            refills: If an idle row would be stepped anyway, let it go on in its task with a fresh memory,
                until the others have ended. Those steps have the flag ``extra``. They are further trials,
                which may be cut short; for an agent without memory, further episodes of the same one.
            steps: Pause after so many, or at that ``time``. That needs a row for each task.
        """
        self._tasks, self._task_ids, turns = tasks, task_ids, []
        refills &= not self.env.simulator.skips_rows
        self.env.simulator.reports_info = with_info or any(n != ACTION_CHANGE for n, _ in self.spec.limits)
        with torch.inference_mode(False), torch.no_grad():
            for first in range(0, len(tasks), self.rows):
                turn = tasks[first : first + self.rows]
                self.env.prepare(
                    turn, (seed + first) % self.env.simulator.seed_limit, changes, refills=refills
                )
                self.env.allow(steps, time)
                self._driver.begin(agent, deterministic=deterministic, replays=replays)
                self._taken = []
                turns.append(self._play(first, len(turn)))
            return self._checked(join_trials(turns))

    def go_on(self, agent: Agent, memory: dict[str, State], steps: int, *, replays: bool) -> TensorDict:
        """The paused trials from their start, after ``agent`` has gone on from ``memory`` for ``steps``."""
        with torch.inference_mode(False), torch.no_grad():
            self.env.allow(steps, math.inf)
            self._driver.drive(agent, deterministic=self._driver.deterministic, replays=replays)
            self._driver.state, self._driver.held = memory["state"], memory["held"]
            return self._checked(self._play(0, len(self._tasks)))

    @property
    def is_paused(self) -> bool:
        return self.env.is_running

    @property
    def actions(self) -> Tensor:
        """Those of the paused trials, ``[rows, time, action_size]``, idle rows' too."""
        return self._taken[KEYS.index("action")]

    @property
    def memory(self) -> dict[str, State]:
        """All that the agent remembers of the paused trials."""
        return {"state": self._driver.state, "held": self._driver.held}

    def _checked(self, trials: TensorDict) -> TensorDict:
        places = trials.pop(PLACE)[:, 0]
        ids = torch.tensor(self._task_ids, device=self.device)[places]
        trials["task_id"] = ids.unsqueeze(1).expand(trials.shape)
        if self.protocol:
            trials["scored"] = episode_index(trials["episode_start"]) >= self.protocol[0]
        if self.spec.limits:
            trials[COST] = step_costs(trials, self.spec)
            trials[GREEDY] = torch.full_like(trials["valid"], self._driver.deterministic)
        _require_finite(trials, task_of := lambda trial: self._tasks[int(places[trial])])
        if "action_mask" in trials:
            _settle_masks(trials, task_of, self.spec)
        return trials

    def _play(self, first: int, count: int) -> TensorDict:
        """The trials of ``count`` rows, which have the tasks from ``first`` on, once they end or pause."""
        observation, action, arrival, signals = self._roll_out()
        columns = {
            "observation": observation,
            "action": action,
            "next_observation": arrival,
            **dict(zip(SIGNALS, signals.unbind(-1), strict=True)),
        }
        if self.env.masks:
            columns["action_mask"], columns["next_action_mask"] = torch.stack(self.env.masks, 2)
        if self.env.tasks:
            columns["task"] = torch.stack(self.env.tasks, 1)
        absent = np.full(self.rows, np.nan)
        for name in dict.fromkeys(name for info in self.env.infos for name in info):
            values = np.stack([info.get(name, absent) for info in self.env.infos], 1)
            columns[INFO + name] = torch.from_numpy(values).to(self.device)
        columns = {name: column[:count] for name, column in columns.items()}
        flags = np.stack(self.env.time.flags, -1)[:, :count]
        columns, rows = as_trials(
            columns, flags, self.spec.episodes_per_trial, splits=bool(self._driver.state)
        )
        shape = columns["valid"].shape
        columns.setdefault("task", self.env.task[rows].unsqueeze(1).expand(*shape, -1))
        columns[PLACE] = (first + rows).unsqueeze(1).expand(shape)
        return TensorDict(columns, shape, device=self.device)

    def _roll_out(self) -> list[Tensor]:
        """The Collector's ``KEYS [rows, time, ...]`` since the reset, once the env has stopped it."""
        taken = self._taken[0].shape[1] if self._taken else 0
        pieces = [[each] for each in self._taken] or [[] for _ in KEYS]
        while not (taken and self.env.collection_stopped()):
            self._collector.reset_at_each_iter = not taken
            # It saves a CPU a tenth of its time.
            with torch.inference_mode(self.device.type == "cpu"), torch.no_grad():
                buffer = self._collector.rollout()
            # Its end is stale if every trial finished early.
            for parts, key in zip(pieces, KEYS, strict=True):
                parts.append(buffer.get(key)[:, : len(self.env.time.flags) - taken].clone())
            taken = len(self.env.time.flags)
        # Each is let go as soon as it is joined.
        joined = [torch.cat(pieces.pop(0), 1) if len(pieces[0]) > 1 else pieces.pop(0)[0] for _ in KEYS]
        # Copies, because the caller blanks the steps of idle rows.
        self._taken = [each.clone() for each in joined] if self.is_paused else []
        return joined

    def close(self) -> None:
        self._collector.shutdown()
        self.env.simulator.close()


def join_trials(batches: Sequence[TensorDict]) -> TensorDict:
    """Several ``[trials, time]`` as one, padded to the longest. A column that one lacks is NaN there."""
    columns = {name: column for batch in batches for name, column in batch.items()}
    for batch in batches:
        for name in columns.keys() - set(batch.keys()):
            batch[name] = columns[name].new_full(batch.shape, torch.nan)
    longest = max(batch.shape[1] for batch in batches)
    padded = [
        batch if batch.shape[1] == longest else pad(batch, [0, 0, 0, longest - batch.shape[1]])
        for batch in batches
    ]
    return padded[0] if len(padded) == 1 else TensorDict.cat(padded)


def _settle_masks(trials: TensorDict, task_of: Callable[[int], Task], spec: Spec) -> None:
    """Allow everything where nothing is chosen: on padding, and after an episode's end."""
    allowed = opened(trials["action_mask"], spec.actions.groups)
    stuck = ((allowed != trials["action_mask"])[..., spec.actions.numbers :].any(-1) & trials["valid"]).any(1)
    if stuck.any():
        raise TrainingError(
            f"The env's action_mask allowed nothing in an episode that went on, in the task "
            f"{task_of(int(stuck.nonzero()[0]))}. End the episode there, or allow a move that passes."
        )
    trials["action_mask"] = allowed
    trials["next_action_mask"] = opened(trials["next_action_mask"], spec.actions.groups)


def _require_finite(trials: TensorDict, task_of: Callable[[int], Task]) -> None:
    if COST in trials and (infinite := trials[COST].isinf().flatten(1).any(1)).any():
        task = task_of(int(infinite.nonzero()[0]))
        raise TrainingError(f"The env's info held a NaN or an infinity for a constraint, in the task {task}.")
    for name in ("observation", "next_observation", "reward"):
        if trials[name].sum().isfinite():
            continue  # Ten times as fast as looking at each.
        finite = trials[name].isfinite().flatten(1).all(1)
        if not finite.all():
            task = task_of(int(finite.logical_not().nonzero()[0]))
            what = name.removeprefix("next_")
            raise TrainingError(f"The env returned a NaN or infinite {what} in the task {task}.")


class ScriptedAgent(Agent):
    """Runs a family's reference controller, which is told each row's task."""

    needs_task = True

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.controller = controller

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        return {"step": torch.zeros(batch_size, dtype=torch.long, device=device)}

    def tell_task(self, state: State, task: Tensor) -> State:
        return {**state, "task": task}

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        return self.controller(observation, state["task"], int(state["step"][0]))

    def observe(self, state: State, experience: Experience) -> State:
        return {**state, "step": state["step"] + 1}
