"""Agents that act on a world model's state."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightmeta.agents.base import MASK, Agent, State
from lightmeta.functional.choices import within
from lightmeta.nn import Actor, WorldModel
from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.nn.policies.head import masking
from lightmeta.planners import ActionPlanner
from lightmeta.planners.actions import choices_of
from lightmeta.spec import Experience

Value = Callable[[Tensor], Tensor]


class FilteringAgent(Agent):
    """Keeps the model's likeliest state for the whole trial. A subclass acts on it."""

    def __init__(self, model: WorldModel, normalizer: Normalizer) -> None:
        super().__init__()
        self.model, self.normalizer = model, normalizer

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        zeros, model = partial(torch.zeros, batch_size, device=device), self.model
        state = {"state": zeros(model.size), "action": zeros(model.spec.action_size)}
        return state | {"reward": zeros(), "clock": zeros()}

    def start_episode(self, state: State, noise: Tensor) -> State:
        # A model that trained on single episodes has never seen a reset, so it starts afresh.
        if self.model.spec.episodes_per_trial == 1:
            return {name: torch.zeros_like(value) for name, value in state.items()}
        return {**state, "clock": torch.zeros_like(state["clock"])}

    def see(self, state: State, observation: Tensor) -> State:
        embedding = self.model.embed(observation, state["clock"], state["reward"], self.normalizer)
        seen, _ = self.model.dynamics.filter(state["state"], state["action"], embedding, deterministic=True)
        return {**state, "state": seen}

    def observe(self, state: State, experience: Experience) -> State:
        step = {"action": experience.action.clamp(-1, 1), "reward": experience.reward}
        return {**state, **step, "clock": state["clock"] + 1}

    def belief(self, state: State) -> dict[str, Tensor]:
        return {"state": state["state"]}


class ActorAgent(FilteringAgent):
    """Dreamer's agent."""

    def __init__(self, model: WorldModel, normalizer: Normalizer, actor: Actor) -> None:
        super().__init__(model, normalizer)
        self.actor = actor

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        return self.actor.act(state["state"], deterministic=deterministic, **masking(state.get(MASK)))


class PlanningAgent(FilteringAgent):
    """Plans anew at every step, from the rest of its last plan.

    Args:
        value: What a plan's last state is worth. Without it, a plan is worth only its rewards.
    """

    def __init__(
        self, model: WorldModel, normalizer: Normalizer, planner: ActionPlanner, value: Value | None
    ) -> None:
        super().__init__(model, normalizer)
        self.planner, self.value, self.discrete = planner, value, choices_of(model.spec)

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        plan = torch.zeros(batch_size, self.planner.horizon, self.model.spec.action_size, device=device)
        return {**super().initial_state(batch_size, device), "plan": plan}

    def start_episode(self, state: State, noise: Tensor) -> State:
        return {**super().start_episode(state, noise), "plan": torch.zeros_like(state["plan"])}

    def see(self, state: State, observation: Tensor) -> State:
        state = super().see(state, observation)
        model = partial(self.score, state["state"])
        return {**state, "plan": self.planner.replan(model, state["plan"], self.model.spec, state.get(MASK))}

    def score(self, start: Tensor, actions: Tensor) -> Tensor:
        """J = Σ_t (Π_{i<t} ĉ_i)·r̂_t + (Π_i ĉ_i)·v, for ``actions [envs, candidates, horizon, n]``."""
        # A copy, because gradients cannot pass by a tensor that was made in inference mode.
        state = start.unsqueeze(1).repeat(1, actions.shape[1], 1)
        total, alive = torch.zeros_like(state[..., 0]), torch.ones_like(state[..., 0])
        for time, action in enumerate(actions.unbind(2)):
            # The model has never seen a forbidden action. The first step's mask is the env's own.
            if time and (mask := self.model.mask(state)) is not None:
                action = within(action, mask, self.model.spec.actions.groups)
            state = self.model.dynamics.imagine(state, action, deterministic=True)
            total, alive = total + alive * self.model.reward(state), alive * self.model.continuation(state)
        return total + alive * self.value(state) if self.value else total

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        return self.planner.first_action(state["plan"], discrete=self.discrete, deterministic=deterministic)
