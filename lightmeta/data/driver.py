"""The policy that a TorchRL Collector calls."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightmeta.agents import Agent, Experience, State
from lightmeta.agents.stepping import Turn, advance, select_rows
from lightmeta.data.replaying import ReplayedStep, frozen_agent
from lightmeta.envs.trials import TrialEnv
from lightmeta.spec import Spec

# The names of a step's tensors, beside those of the agent's state.
OBSERVATION, MASK, ACTION = "@observation", "@mask", "@action"
LAST = tuple(f"@last_{name}" for name in Experience._fields)


class Driver:
    """Carries an agent's memory from step to step."""

    def __init__(self, env: TrialEnv, spec: Spec, adaptation_episodes: int | None) -> None:
        # Not under the name spec, which the Collector would take for one of its own.
        self.env, self.env_spec, self.adaptation_episodes = env, spec, adaptation_episodes
        self._waits = env.simulator.resets_together and spec.episodes_per_trial > 1
        self._frozen: object = None

    def begin(self, agent: Agent, *, deterministic: bool, replays: bool = False) -> None:
        """Start a batch of trials. With ``replays``, its plain steps may repeat an earlier one's kernels."""
        self.drive(agent, deterministic=deterministic, replays=replays)
        self.state = self.adapted = self.held = self._blank()
        self.task = self.env.task
        self.acted: tuple[Tensor, Tensor] | None = None

    def _blank(self) -> State:
        state = self.agent.initial_state(self.env.rows, self.env.simulator_device)
        return self.agent.tell_task(state, self.env.task) if self.agent.needs_task else state

    def drive(self, agent: Agent, *, deterministic: bool, replays: bool) -> None:
        """Let ``agent`` take the next steps."""
        self.agent, self.deterministic = agent, deterministic
        frozen = frozen_agent(agent) if replays and self.env.simulator_device.type == "cpu" else None
        if frozen and (frozen, deterministic) != self._frozen:
            self._frozen, self._replayed = (frozen, deterministic), ReplayedStep(self._plain_step)
        self._step = self._replayed if frozen else self._plain_step

    def __call__(self, step: TensorDict) -> TensorDict:
        env, observation = self.env, step.get("observation")
        if self.agent.needs_task and env.task is not self.task:
            self.state, self.task = self.agent.tell_task(self.state, env.task), env.task
        last = Experience(*self.acted, env.reward, env.arrival) if self.acted else None
        if last and self.env_spec.hide_reward:
            last = last._replace(reward=torch.zeros_like(last.reward))
        starts = env.time.starts.any()
        if last and not starts and not (self._waits and env.time.ended.any()):
            given = {**self.state, **dict(zip(LAST, last, strict=True)), OBSERVATION: observation}
            given |= {} if env.mask is None else {MASK: env.mask}
            # A kernel's last bit may depend on the layout, which a replay's copies do not keep.
            self.state = dict(self._step({name: each.contiguous() for name, each in given.items()}))
            action = self.state.pop(ACTION).clone()
        else:
            rows = self._tensor(env.time.starts) if starts else None
            _, self.state, action = self._advance(
                self.state, observation, last=last, carry=self._carry, starts=rows, mask=env.mask
            )
        self.acted = (observation, action)
        return step.set("action", action)

    def _advance(self, state: State, observation: Tensor, **rest: Any) -> Turn:
        return advance(
            self.agent, self.env_spec, state, observation, deterministic=self.deterministic, **rest
        )

    def _plain_step(self, given: State) -> State:
        """A step in which no episode starts, and no memory is carried."""
        state = dict(given)
        last, mask = Experience(*map(state.pop, LAST)), state.pop(MASK, None)
        _, state, action = self._advance(state, state.pop(OBSERVATION), last=last, mask=mask)
        return state | {ACTION: action}

    def _carry(self, state: State) -> State:
        time, starts = self.env.time, self.env.time.starts
        if self._waits:
            # What a row sees between the end of its episode and the start of the next never happened.
            if time.ended.any():
                self.held = select_rows(self._tensor(time.ended), state, self.held)
            state = select_rows(self._tensor(starts), self.held, state) if starts.any() else state
        if state and time.refills and time.flags and (anew := time.trial_starts).any():
            state = select_rows(self._tensor(anew), self._blank(), state)
        if self.adaptation_episodes is not None and starts.any():
            # Every scored episode starts from the memory that adaptation ended with.
            scored_so_far = time.episode - self.adaptation_episodes
            self.adapted = select_rows(self._tensor(starts & (scored_so_far == 0)), state, self.adapted)
            state = select_rows(self._tensor(starts & (scored_so_far > 0)), self.adapted, state)
        return state

    def _tensor(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows).to(self.env.simulator_device)
