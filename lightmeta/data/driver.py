"""The policy that a TorchRL Collector calls."""

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightmeta.agents import Agent, Experience
from lightmeta.agents.base import decide, select_rows
from lightmeta.envs.trials import TrialEnv
from lightmeta.spec import Spec


class Driver:
    """Carries an agent's memory from step to step."""

    def __init__(self, env: TrialEnv, spec: Spec, adaptation_episodes: int | None) -> None:
        # Not under the name spec, which the Collector would take for one of its own.
        self.env, self.env_spec, self.adaptation_episodes = env, spec, adaptation_episodes

    def begin(self, agent: Agent, *, deterministic: bool) -> None:
        self.agent, self.deterministic = agent, deterministic
        state = agent.initial_state(self.env.rows, self.env.simulator_device)
        state = agent.tell_task(state, self.env.task_vectors()) if agent.needs_task else state
        self.state = self.adapted = self.held = state
        self.acted: tuple[Tensor, Tensor] | None = None

    def __call__(self, step: TensorDict) -> TensorDict:
        env, observation = self.env, step.get("observation")
        if self.acted is not None:
            self.state = self.agent.observe(self.state, Experience(*self.acted, env.reward, env.arrival))
        if env.simulator.resets_together and env.episodes > 1:
            self._forget_waiting()
        if env.starts.any():
            self._start_episodes()
        self.state, action = decide(
            self.agent, self.env_spec, self.state, observation, env.mask, deterministic=self.deterministic
        )
        self.acted = (observation, action)
        return step.set("action", action)

    def _forget_waiting(self) -> None:
        """What a row sees between the end of its episode and the start of the next never happened."""
        if self.env.ended.any():
            self.held = select_rows(self._tensor(self.env.ended), self.state, self.held)
        if self.env.starts.any():
            self.state = self.held

    def _start_episodes(self) -> None:
        starts = self.env.starts
        if self.adaptation_episodes is not None:
            # Every scored episode starts from the memory that adaptation ended with.
            scored_so_far = self.env.episode - self.adaptation_episodes
            self.adapted = select_rows(self._tensor(starts & (scored_so_far == 0)), self.state, self.adapted)
            self.state = select_rows(self._tensor(starts & (scored_so_far > 0)), self.adapted, self.state)
        self.state = self.agent.start_episodes(self.state, self._tensor(starts))

    def _tensor(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows).to(self.env.simulator_device)
