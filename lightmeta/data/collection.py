"""Collecting whole trials with a TorchRL Collector."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.collectors import Collector

from lightmeta.agents import Agent, Experience, RandomAgent, State
from lightmeta.data.driver import Driver
from lightmeta.envs.family import Controller, Task, TaskFamily
from lightmeta.envs.trials import FLAGS, SIGNALS, TrialEnv
from lightmeta.errors import TrainingError
from lightmeta.functional import episode_index
from lightmeta.spec import Spec
from lightmeta.training.randomness import separate_streams


class TrialCollector:
    """Runs up to ``rows`` trials at once, each from a reset, so no simulator state outlives a batch.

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
        self.spec, self.device, self.protocol = spec, device, protocol
        # Constructing takes a trial step. A resumed run does that at another moment, and must not differ.
        with separate_streams(0, device):
            self.env = TrialEnv(family.simulator(rows, device), spec, rows, device)
            self.env.prepare([example], seed=0)
            self._driver = Driver(self.env, protocol[0] if protocol else None)
            self._driver.begin(RandomAgent(spec), deterministic=False)
            self._collector = Collector(
                self.env,
                self._driver,
                frames_per_batch=rows * spec.trial_steps,
                reset_at_each_iter=True,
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
        capture: bool = False,
    ) -> TensorDict:
        """One trial of each task, as a TensorDict ``[tasks, trial_steps]``. Padding is zero.

        With ``capture``, a CPU replays the kernels of the agent's step. All agents of one class that come
        with it must then be the same function of the same weights.
        """
        self.env.prepare(tasks, seed)
        self._driver.begin(agent, deterministic=deterministic, capture=capture and self.device.type == "cpu")
        with torch.no_grad():
            rollout = self._collector.rollout()
        # The Collector returns its whole buffer, whose end is stale if every trial finished early.
        rollout = rollout[:, : len(self.env.flags)]
        flags = torch.from_numpy(np.stack(self.env.flags, 1)).to(self.device)
        following = rollout.get("next")
        columns = {
            "observation": rollout.get("observation"),
            "action": rollout.get("action"),
            "next_observation": following.get("arrival"),
            **dict(zip(SIGNALS, following.get("signals").unbind(-1), strict=True)),
            **dict(zip(FLAGS, flags.unbind(-1), strict=True)),
        }
        shape = (len(tasks), self.spec.trial_steps)
        trials = {name: _padded(column, columns["valid"], shape) for name, column in columns.items()}
        vectors = self.env.task_vectors()[: len(tasks)]
        trials["task"] = vectors.unsqueeze(1).expand(*shape, -1)
        trials["task_id"] = torch.tensor(task_ids, device=self.device).unsqueeze(1).expand(shape)
        if self.protocol:
            trials["scored"] = episode_index(trials["episode_start"]) >= self.protocol[0]
        _require_finite(trials, tasks)
        return TensorDict(trials, shape, device=self.device)

    def close(self) -> None:
        self._collector.shutdown()
        self.env.simulator.close()


def _padded(column: Tensor, valid: Tensor, shape: tuple[int, int]) -> Tensor:
    padded = column.new_zeros(*shape, *column.shape[2:])
    idle = ~valid.view(*valid.shape, *[1] * (column.ndim - 2))
    padded[:, : column.shape[1]] = column.masked_fill(idle, 0)[: shape[0]]
    return padded


def _require_finite(trials: dict[str, Tensor], tasks: Sequence[Task]) -> None:
    for name in ("observation", "next_observation", "reward"):
        finite = trials[name].isfinite().flatten(1).all(1)
        if not finite.all():
            task = tasks[int(finite.logical_not().nonzero()[0])]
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
