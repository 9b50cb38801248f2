"""The agent: what acts in collection, evaluation and deployment."""

import torch
from torch import Tensor, nn

from lightmeta.functional.choices import random_actions, within
from lightmeta.nn import Actor, Normalizer, Perception, Policy
from lightmeta.nn.head import masking
from lightmeta.spec import Experience, Spec

State = dict[str, Tensor]

MASK = "action_mask"


class Agent(nn.Module):
    """Acts for a batch of trials. It holds only weights: its memory is a value, passed in and out.

    Every tensor of a state has the batch as its first axis. Observations and rewards arrive raw. If the
    env has masks, the state that ``see`` and ``act`` get also holds ``action_mask [batch, action_size]``.

    Attributes:
        noise_size: How many standard normal numbers ``start_episode`` needs for each row.
        needs_task: Whether each trial begins with ``tell_task``. Only references and controls do.
    """

    noise_size = 0
    needs_task = False

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        """The memory at the start of a trial."""
        return {}

    def tell_task(self, state: State, task: Tensor) -> State:
        """The memory once it is told the true ``task [batch, task_size]``."""
        raise NotImplementedError

    def start_episode(self, state: State, noise: Tensor) -> State:
        """The memory at the start of an episode, given ``noise [batch, noise_size]``."""
        return state

    def see(self, state: State, observation: Tensor) -> State:
        """The memory once it holds the observation that ``act`` is about to get."""
        return state

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        """An action ``[batch, action_size]``: numbers, which get clipped to [-1, 1], and one-hot choices."""
        raise NotImplementedError

    def observe(self, state: State, experience: Experience) -> State:
        """The memory after one more step."""
        return state

    def belief(self, state: State) -> dict[str, Tensor]:
        """What the agent thinks of the task."""
        return {}

    def start_episodes(self, state: State, starts: Tensor) -> State:
        """Apply ``start_episode``, with fresh noise, to the rows where ``starts [batch]`` is true."""
        noise = torch.randn(len(starts), self.noise_size, device=starts.device)
        return select_rows(starts, self.start_episode(state, noise), state)


def decide(
    agent: Agent, spec: Spec, state: State, observation: Tensor, mask: Tensor | None, *, deterministic: bool
) -> tuple[State, Tensor]:
    """Let ``agent`` see and act. The action keeps to ``mask``, also if the agent takes no notice of it."""
    if mask is None:
        state = agent.see(state, observation)
        return state, agent.act(state, observation, deterministic=deterministic)
    state = agent.see(state | {MASK: mask}, observation) | {MASK: mask}
    action = agent.act(state, observation, deterministic=deterministic)
    del state[MASK]
    return state, within(action, mask, spec.actions.groups)


def select_rows(mask: Tensor, chosen: State, others: State) -> State:
    """The rows of ``chosen`` where ``mask [batch]`` is true, and of ``others`` elsewhere."""
    return {
        name: torch.where(mask.view(-1, *[1] * (value.ndim - 1)), value, others[name])
        for name, value in chosen.items()
    }


class PolicyAgent(Agent):
    """Acts by a policy, on features that a subclass computes."""

    def __init__(
        self, policy: Policy | Actor, normalizer: Normalizer, perception: Perception | None = None
    ) -> None:
        super().__init__()
        self.policy, self.normalizer, self.perception = policy, normalizer, perception

    def perceive(self, observation: Tensor) -> Tensor:
        """The features of the raw observation alone."""
        if self.perception is None:
            return self.normalizer.observation(observation)
        return self.perception(observation, self.normalizer)

    def features(self, state: State, observation: Tensor) -> Tensor:
        """What the policy reads, ``[batch, feature_size]``."""
        raise NotImplementedError

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        features = self.features(state, observation)
        return self.policy.act(features, deterministic=deterministic, **masking(state.get(MASK)))


class ReactiveAgent(PolicyAgent):
    """Acts on the current observation alone."""

    def features(self, state: State, observation: Tensor) -> Tensor:
        return self.perceive(observation)


class RandomAgent(Agent):
    """Takes uniformly random actions.

    Args:
        stickiness: The chance that a step repeats the last action, which carries it further from the start.
    """

    def __init__(self, spec: Spec, *, stickiness: float = 0.0) -> None:
        super().__init__()
        self.spec, self.stickiness = spec, stickiness

    def _draw(self, count: int, device: torch.device, mask: Tensor | None = None) -> Tensor:
        uniform = torch.rand(count, self.spec.action_size, device=device)
        return random_actions(uniform, self.spec.actions.groups, mask)

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        return {"action": self._draw(batch_size, device)} if self.stickiness else {}

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        fresh = self._draw(len(observation), observation.device, state.get(MASK))
        if not self.stickiness:
            return fresh
        return state["action"].where(torch.rand_like(fresh[:, :1]) < self.stickiness, fresh)

    def observe(self, state: State, experience: Experience) -> State:
        return {"action": experience.action} if self.stickiness else state
