"""The agent: what acts in collection, evaluation and deployment."""

import torch
from torch import Tensor, nn

from lightmeta.functional.choices import random_actions
from lightmeta.nn import Actor, Policy, Trunk
from lightmeta.nn.inputs.images import Perception
from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.nn.memory.base import State
from lightmeta.nn.policies.head import masking
from lightmeta.spec import Experience, Spec

MASK = "action_mask"


class Agent(nn.Module):
    """Acts for a batch of trials. It holds only weights: its memory is a value, passed in and out.

    Every tensor of a state has the batch as its first axis. Observations and rewards arrive raw. If the
    env has masks, the state that ``see`` and ``act`` get also holds ``action_mask [batch, action_size]``.

    Attributes:
        noise_size: How many standard normal numbers ``start_episode`` needs for each row.
        needs_task: Whether each trial begins with ``tell_task``. Only references and controls do.
        is_replayable: Whether a step only launches kernels, on its state and its modules' tensors. Collection
            then replays them, if the class is one of ours.
    """

    noise_size = 0
    needs_task = is_replayable = False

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

    is_replayable = True

    def features(self, state: State, observation: Tensor) -> Tensor:
        return self.perceive(observation)


class RecurrentAgent(PolicyAgent):
    """Acts on a ``Trunk``'s features, and updates its memory at every step."""

    is_replayable = True

    def __init__(self, policy: Policy | Actor, trunk: Trunk) -> None:
        super().__init__(policy, trunk.normalizer, trunk.perception)
        self.trunk = trunk

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        clock = torch.zeros(batch_size, 1, device=device)
        return self.trunk.encoder.empty_memory(batch_size, device) | {"clock": clock}

    def start_episode(self, state: State, noise: Tensor) -> State:
        if self.trunk.spec.independent_episodes:
            return self.initial_state(noise.shape[0], noise.device)
        return state | {"clock": torch.zeros_like(state["clock"])}

    def features(self, state: State, observation: Tensor) -> Tensor:
        return self.trunk(self.perceive(observation), state["clock"], state["summary"])

    def observe(self, state: State, experience: Experience) -> State:
        return self.trunk.step(state, experience) | {"clock": state["clock"] + 1}

    def belief(self, state: State) -> dict[str, Tensor]:
        return self.trunk.belief(state["summary"])


class RandomAgent(Agent):
    """Takes uniformly random actions.

    Args:
        stickiness: The chance that a step repeats the last action, which carries it further from the start.
    """

    is_replayable = True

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
