"""BOReL: Bayesian offline reinforcement learning (Dorfman et al., 2021)."""

import copy
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from lightmeta.agents import Agent, RecurrentAgent
from lightmeta.errors import ConfigError
from lightmeta.methods.base import Method
from lightmeta.methods.off_policy_varibad import OffPolicyVariBAD
from lightmeta.methods.varibad import VariBAD, VariBADVAE
from lightmeta.nn import BeliefVAE, EpsilonGreedyPolicy, Policy
from lightmeta.settings import budget, checks
from lightmeta.spec import Spec, Steps, Transitions
from lightmeta.storage.recipe import Recipe, rebuild, refuse_unused

Source = VariBAD | OffPolicyVariBAD | VariBADVAE


class BOReL(OffPolicyVariBAD):
    """Learns to explore from logs of agents that each knew their task, in two stages.

    1. For the first ``vae_steps`` steps that it reads, only the VAE learns.
    2. The VAE is then frozen. It turns trials into transitions between hyper-states (s, q), on which DQN
       or SAC learns.

    The remedy for MDP ambiguity comes before both, in the ``OfflineDataModule``'s ``mixing``.

    Args:
        vae_steps: The length of stage 1.
        vae_checkpoint: A checkpoint of any method with a VAE. That VAE and its input statistics take the
            place of ``vae`` and ``normalize_observations``, and stage 1 is skipped.
        decays_by_stage: The rates decay in each stage, so that the VAE settles before it is frozen.
        policy: By default greedy for discrete actions, which is double DQN, and otherwise SAC's.
        averaged_share: Above 0, the trained agent has a running average of the policy's weights, over about
            this share of its updates so far. A greedy policy has no weights to average.
        terminal_reward: A step that earns at least this counts as terminal, as reaching the goal does in the
            authors' code. The critic's values are then not returns.
    """

    average_rate: Tensor
    follows_budget: ClassVar = {"vae_steps": budget.schedule}

    def __init__(
        self,
        spec: Spec,
        *,
        vae_steps: int = 1_000_000,
        vae_checkpoint: str | Path | None = None,
        decays_by_stage: bool = False,
        policy: Policy | None = None,
        averaged_share: float = 0.0,
        terminal_reward: float | None = None,
        **kwargs: Any,
    ) -> None:
        checks.non_negative(vae_steps=vae_steps)
        checks.fraction(averaged_share=averaged_share)
        checks.finite(terminal_reward=terminal_reward)
        source = _trained_source(vae_checkpoint, spec) if vae_checkpoint else None
        reused: dict[str, Any] = {}
        if source:
            spec = spec.read_as(source.spec)
            reused["vae"] = source.vae.recipe()
            reused["normalize_observations"] = bool(source.normalizer.observations)
            kwargs |= reused | {"vae": rebuild(type(source.vae), reused["vae"])}
        if policy is None and isinstance(spec, Spec) and spec.discrete:
            policy = self._chosen("policy", EpsilonGreedyPolicy())
        super().__init__(spec, policy=policy, warmup_steps=0 if source else vae_steps, **kwargs)
        self.decays_by_stage, self.terminal_reward, self._reused = decays_by_stage, terminal_reward, reused
        self.averaged_share, averages = averaged_share, averaged_share and self.policy_learns
        self.average_policy = copy.deepcopy(self.policy).requires_grad_(False) if averages else None
        self.register_buffer("average_rate", torch.ones(()), persistent=bool(averages))
        if not self.policy_learns:
            refuse_unused(self, "on a greedy policy", "averaged_share")
        if not self.learning_rate_decay_steps:
            refuse_unused(self, "without learning_rate_decay_steps", "decays_by_stage")
        if source:
            self._copy_vae(source, vae_checkpoint)

    def agent(self) -> RecurrentAgent:
        return RecurrentAgent(self.average_policy or self.policy, self.trunk)

    def exploring_agent(self) -> Agent:
        """π itself, since the critic must learn from the errors of the policy that it guides."""
        return super().agent() if self.average_policy else self.agent()

    @property
    def trains_vae(self) -> bool:
        """Whether this is stage 1."""
        return self.env_steps <= self.warmup_steps

    def decay_progress(self, steps: int) -> float:
        if not self.decays_by_stage:
            return super().decay_progress(steps)
        start, end = (0, self.warmup_steps) if self.trains_vae else (self.warmup_steps, steps)
        return (self.env_steps - start) / max(1, end - start)

    def update_statistics(self, trials: Steps) -> None:
        # A frozen VAE needs frozen inputs.
        self.normalizer.update(trials, self.sum_over_devices, inputs=self.trains_vae)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        updates = (self.env_steps - self.warmup_steps) * self.updates_per_step
        self.average_rate.fill_(1 / max(1, self.averaged_share * updates))

    @torch.no_grad()
    def move_targets(self) -> None:
        super().move_targets()
        if self.average_policy:
            for mean, weight in zip(self.average_policy.parameters(), self.policy.parameters(), strict=True):
                mean.lerp_(weight, self.average_rate)

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        name = "update_vae" if self.trains_vae else "update"
        return {name: super().plan_updates(new_steps, new_trials)[name]}

    def belief_transitions(self, trials: Steps, summaries: Tensor) -> Transitions:
        transitions = super().belief_transitions(trials, summaries)
        if self.terminal_reward is None:
            return transitions
        at_goal = (trials.reward >= self.terminal_reward).float()
        return transitions._replace(terminated=torch.maximum(transitions.terminated, at_goal))

    def _copy_vae(self, source: Source, path: str | Path | None) -> None:
        inputs = {key: each for key, each in source.normalizer.state_dict().items() if "returns" not in key}
        self.normalizer.load_state_dict(inputs, strict=False)
        try:
            self.vae.load_state_dict(source.vae.state_dict())
        except RuntimeError:
            raise ConfigError(
                f"vae_checkpoint {path} has other decoders than this data calls for. "
                "Train it on the same dataset, or set the same env for both."
            ) from None

    def recipe(self) -> Recipe:
        """A reused VAE is described in full, so that a checkpoint does not need the one that it came from."""
        recipe = super().recipe()
        if self._reused:
            recipe["init_args"] |= self._reused | {"vae_checkpoint": None, "vae_steps": 0}
        return recipe


def _trained_source(path: str | Path, spec: Spec) -> Source:
    source = Method.load_from_checkpoint(Path(path).expanduser())
    if not isinstance(getattr(source, "vae", None), BeliefVAE):
        raise ConfigError(f"vae_checkpoint {path} holds a {type(source).__name__}, which has no VAE.")
    try:
        spec.require_compatible(source.spec, training=False)
    except ConfigError as error:
        raise ConfigError(f"vae_checkpoint {path} does not fit. {error}") from None
    return cast(Source, source)
