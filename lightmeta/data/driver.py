"""The policy that a TorchRL Collector calls."""

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightmeta.agents import Agent, Experience, State
from lightmeta.agents.stepping import advance, select_rows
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
        state = agent.tell_task(state, self.env.task) if agent.needs_task else state
        self.state = self.adapted = self.held = state
        self.task = self.env.task
        self.acted: tuple[Tensor, Tensor] | None = None

    def __call__(self, step: TensorDict) -> TensorDict:
        env, observation = self.env, step.get("observation")
        if self.agent.needs_task and env.task is not self.task:
            self.state, self.task = self.agent.tell_task(self.state, env.task), env.task
        last = Experience(*self.acted, env.reward, env.arrival) if self.acted else None
        if last and self.env_spec.hide_reward:
            last = last._replace(reward=torch.zeros_like(last.reward))
        _, self.state, action = advance(
            self.agent,
            self.env_spec,
            self.state,
            observation,
            last=last,
            carry=self._carry,
            starts=self._tensor(env.starts) if env.starts.any() else None,
            mask=env.mask,
            deterministic=self.deterministic,
        )
        self.acted = (observation, action)
        return step.set("action", action)

    def _carry(self, state: State) -> State:
        env, starts = self.env, self.env.starts
        if env.simulator.resets_together and env.episodes > 1:
            # What a row sees between the end of its episode and the start of the next never happened.
            if env.ended.any():
                self.held = select_rows(self._tensor(env.ended), state, self.held)
            state = self.held if starts.any() else state
        if self.adaptation_episodes is not None and starts.any():
            # Every scored episode starts from the memory that adaptation ended with.
            scored_so_far = env.episode - self.adaptation_episodes
            self.adapted = select_rows(self._tensor(starts & (scored_so_far == 0)), state, self.adapted)
            state = select_rows(self._tensor(starts & (scored_so_far > 0)), self.adapted, state)
        return state

    def _tensor(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows).to(self.env.simulator_device)
