"""The agents behind ``lightmeta collect``: one for each task, all trained as one batched model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightmeta.agents import Agent, ReactiveAgent
from lightmeta.errors import ConfigError
from lightmeta.methods.base import Metrics
from lightmeta.methods.sac import ActorCriticMethod
from lightmeta.nn import CategoricalPolicy, EpsilonGreedyPolicy, Policy, QCritic, TanhGaussianPolicy
from lightmeta.nn.layers import StackedMLP
from lightmeta.settings import checks
from lightmeta.spec import Spec


class PerTask(nn.Module):
    """A separate MLP for each task. The first axis of the inputs is split evenly over the tasks, in order.

    With ``members``, each task has that many, and they are the first axis of the result.
    """

    def __init__(self, tasks: int, members: int | None, *sizes: Any) -> None:
        super().__init__()
        self.tasks, self.members = tasks, members
        self.stack = StackedMLP(tasks * (members or 1), *sizes)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(self.tasks, -1, inputs.shape[-1]).repeat(self.members or 1, 1, 1)
        outputs = self.stack.each(rows).view(self.members or 1, *inputs.shape[:-1], -1)
        return outputs if self.members else outputs[0]


class PerTaskNetworks:
    """Gives a critic or a policy a ``PerTask`` wherever it would have an MLP."""

    def __init__(self, tasks: int) -> None:
        super().__init__()
        self.tasks = tasks

    def new_network(self, inputs: int, hidden_sizes: Sequence[int], outputs: int) -> nn.Module:
        return PerTask(self.tasks, getattr(self, "members", None), inputs, hidden_sizes, outputs)


class PerTaskCritic(PerTaskNetworks, QCritic): ...


class PerTaskGaussian(PerTaskNetworks, TanhGaussianPolicy): ...


class PerTaskCategorical(PerTaskNetworks, CategoricalPolicy): ...


class TaskAgents(ActorCriticMethod):
    """SAC with a fixed temperature, or double DQN for discrete actions. The agents share no weight.

    Args:
        tasks: How many agents there are.
        capacity: The steps that replay holds, over all tasks.
        hidden_sizes: The layer widths.
        discount: γ.
        learning_rate: Adam's rate.
        batch_size: The steps of each task in one update.
        updates_per_step: Updates for each of one task's steps.
        warmup_steps: Each task's steps of random actions.
        temperature: SAC's α.
        final_epsilon: Where DQN's ε ends, having started at 1.
        epsilon_decay_steps: Each task's steps over which ε falls.
    """

    calibrates = False

    def __init__(
        self,
        spec: Spec,
        tasks: int,
        capacity: int,
        *,
        hidden_sizes: Sequence[int] = (32, 32),
        discount: float = 0.9,
        learning_rate: float = 3e-3,
        batch_size: int = 64,
        updates_per_step: float = 0.1,
        warmup_steps: int = 2000,
        temperature: float = 0.02,
        final_epsilon: float = 0.1,
        epsilon_decay_steps: int = 15_000,
    ) -> None:
        checks.positive(batch_size=batch_size, updates_per_step=updates_per_step)
        checks.positive(epsilon_decay_steps=epsilon_decay_steps)
        checks.non_negative(warmup_steps=warmup_steps)
        if spec.image_fields:
            raise ConfigError("env has images, and the agents of `lightmeta collect` read only numbers.")
        greedy = EpsilonGreedyPolicy(final_epsilon=final_epsilon, decay_steps=tasks * epsilon_decay_steps)
        soft: Policy = PerTaskGaussian(tasks) if spec.actions.numbers else PerTaskCategorical(tasks)
        super().__init__(
            spec,
            policy=greedy if spec.discrete else soft,
            critic=PerTaskCritic(tasks),
            hidden_sizes=hidden_sizes,
            discount=discount,
            learning_rate=learning_rate,
            updates_per_step=updates_per_step / tasks,
            warmup_steps=tasks * warmup_steps,
            replay_capacity=capacity,
            target_rate=0.05,
            temperature=temperature,
            tune_temperature=False,
            normalize_observations=True,
        )
        self.tasks, self.batch_size = tasks, batch_size

    def agent(self) -> Agent:
        return ReactiveAgent(self.policy, self.normalizer, self.perception)

    def update(self) -> Metrics:
        # The losses are means over the tasks too, and Adam is blind to that common factor.
        steps = self.replay.sample_task_steps(torch.arange(self.tasks, device=self.device), self.batch_size)
        return self.learn(self.perception.transitions(steps, self.normalizer))
