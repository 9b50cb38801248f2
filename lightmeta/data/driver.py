"""The policy that a TorchRL Collector calls."""

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightmeta.agents import Agent, Experience, State
from lightmeta.agents.base import select_rows
from lightmeta.envs.trials import TrialEnv
from lightmeta.training.recording import Recording
from lightmeta.training.staleness import frozen_settings


class Driver:
    """Carries an agent's memory from step to step."""

    def __init__(self, env: TrialEnv, adaptation_episodes: int | None) -> None:
        self.env, self.adaptation_episodes = env, adaptation_episodes
        self._recorded: dict[tuple[type, bool], _RecordedStep] = {}

    def begin(self, agent: Agent, *, deterministic: bool, capture: bool = False) -> None:
        self.agent, self.deterministic, self.capture = agent, deterministic, capture and agent.can_capture
        recorded = self._recorded.get((type(agent), deterministic))
        if recorded and self.capture and recorded.settings != frozen_settings(agent, []):
            del self._recorded[type(agent), deterministic]
        state = agent.initial_state(self.env.rows, self.env.simulator_device)
        self.state = self.adapted = (
            agent.tell_task(state, self.env.task_vectors()) if agent.needs_task else state
        )
        self.acted: tuple[Tensor, Tensor] | None = None

    def __call__(self, step: TensorDict) -> TensorDict:
        observation, starting, experience = step.get("observation"), self.env.starts.any(), None
        if self.acted is not None:
            experience = Experience(*self.acted, self.env.outcome.reward, self.env.outcome.observation)
        if self.capture and experience and not starting:
            key = type(self.agent), self.deterministic
            if key not in self._recorded:
                self._recorded[key] = _RecordedStep(self.agent, self.state, experience, self.deterministic)
            self.state, action = self._recorded[key](self.state, experience)
        else:
            if experience:
                self.state = self.agent.observe(self.state, experience)
            if starting:
                self._start_episodes()
            self.state = self.agent.see(self.state, observation)
            action = self.agent.act(self.state, observation, deterministic=self.deterministic)
        self.acted = (observation, action)
        return step.set("action", action)

    def _start_episodes(self) -> None:
        if self.adaptation_episodes is not None:
            # Every scored episode starts from the memory that adaptation ended with.
            scored_so_far = self.env.episode - self.adaptation_episodes
            self.adapted = select_rows(self._starting(scored_so_far == 0), self.state, self.adapted)
            self.state = select_rows(self._starting(scored_so_far > 0), self.adapted, self.state)
        self.state = self.agent.start_episodes(self.state, self._starting())

    def _starting(self, among: np.ndarray | bool = True) -> Tensor:
        return torch.from_numpy(self.env.starts & among).to(self.env.simulator_device)


class _RecordedStep:
    """An agent's step inside an episode, as a replay of its kernels. Each call overwrites the last state."""

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, agent: Agent, state: State, experience: Experience, deterministic: bool) -> None:
        self.settings = frozen_settings(agent, [])
        self._state = {name: value.clone() for name, value in state.items()}
        self._experience = Experience(*(value.clone() for value in experience))
        arrival = self._experience.next_observation
        # Recording runs the step, and must leave the random stream to the first replay.
        with torch.random.fork_rng(devices=[]), Recording() as self._recording:
            following = agent.see(agent.observe(self._state, self._experience), arrival)
            action = agent.act(following, arrival, deterministic=deterministic)
            for name, value in self._state.items():
                value.copy_(following[name])
        self._action = self._recording.twin(action)

    def __call__(self, state: State, experience: Experience) -> tuple[State, Tensor]:
        if state is not self._state:
            for name, value in self._state.items():
                value.copy_(state[name])
        torch._foreach_copy_(self._experience, experience)
        self._recording.replay()
        return self._state, self._action.clone()
