"""PEARL: off-policy meta-RL with probabilistic context variables (Rakelly et al., 2019)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from lightmeta.agents import Agent, Experience
from lightmeta.agents.base import PolicyAgent, State
from lightmeta.errors import ConfigError
from lightmeta.functional.sequences import episode_index, gather_steps, spread_over, stratified_times
from lightmeta.methods.base import Metrics
from lightmeta.methods.sac import ActorCriticMethod
from lightmeta.nn import MLP, ContextEncoder, LatentBlock, Memory, Posterior, StepLatent
from lightmeta.nn.inference.ordered_context import context_encoder
from lightmeta.nn.inference.task_latents import TaskLatent
from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps, Transitions

# Sets the step latent's memory apart from the task encoder's.
STEP = "step_"


class PEARL(ActorCriticMethod):
    """Infers a posterior q(z|c) over the task from context c, and runs soft actor-critic on (s, z).

    ``PosteriorSamplingAgent`` gathers each trial, in meta-training and meta-testing alike, and the trials go
    to the replay B. ``update`` is one training step.

    Args:
        encoder: By default a ``ProductEncoder``, the product of one Gaussian factor for each transition.
            A ``Memory`` reads the context in order.
        latent: The blocks of z; by default one ``GaussianBlock``.
        latent_size: The size of z, or of each of its blocks that has none of its own.
        step_latent: Adds OCEAN's z_t, which follows the current episode.
        tasks_per_batch: The tasks in one update, summed over the devices.
        steps_per_task: The steps of each task that the actor and the critic learn from.
        context: Where a task's context comes from in training. ``trial`` takes the first episodes of one
            stored trial, as the agent will see them. ``transitions`` draws single steps, as the paper does.
        context_size: The most steps in a context, unless the encoder needs them in order.
        context_trials: Context comes from this many of the task's latest trials.
        next_observation_in_context: Whether the encoder sees s′. Tasks that differ in dynamics need it.
        kl_weight: β, on the mean over tasks of KL(q(z|c) ‖ prior).
        reward_prediction_weight: Above 0, a network predicts rewards from z, and trains the encoder too.
        critic_trains_encoder: Whether the critic's loss reaches the encoder.
        critic_reward: ``dense`` trains the critic on a sparse family's shaped reward, as the paper does.
            The context keeps the sparse one.
    """

    without_memory: ClassVar = {"encoder": "lightmeta.nn.NoContext", "step_latent": "null"}

    def __init__(
        self,
        spec: Spec,
        *,
        encoder: ContextEncoder | Memory | None = None,
        latent: Sequence[LatentBlock] | None = None,
        latent_size: int = 5,
        step_latent: StepLatent | None = None,
        tasks_per_batch: int = 16,
        steps_per_task: int = 32,
        context: Literal["trial", "transitions"] = "trial",
        context_size: int = 64,
        context_trials: int = 10,
        next_observation_in_context: bool = True,
        kl_weight: float = 0.01,
        reward_prediction_weight: float = 0.0,
        critic_trains_encoder: bool = True,
        critic_reward: Literal["observed", "dense"] = "observed",
        **kwargs: Any,
    ) -> None:
        checks.positive(latent_size=latent_size, context_size=context_size, context_trials=context_trials)
        checks.positive(tasks_per_batch=tasks_per_batch, steps_per_task=steps_per_task)
        checks.non_negative(kl_weight=kl_weight, reward_prediction_weight=reward_prediction_weight)
        checks.one_of(["trial", "transitions"], context=context)
        checks.one_of(["observed", "dense"], critic_reward=critic_reward)
        checks.instance_of(StepLatent, step_latent=step_latent)
        encoder = context_encoder(encoder, ContextEncoder)
        task_latent = encoder.choose_latent(spec, TaskLatent.of(latent, latent_size))
        step_size = step_latent.latent.size if step_latent else 0
        super().__init__(spec, extra_features=task_latent.size + step_size, **kwargs)
        if encoder.needs_order and context != "trial":
            raise ConfigError(
                f"context must be trial, because a {type(encoder).__name__} reads steps in order."
            )
        if critic_reward == "dense" and not spec.has_dense_reward:
            raise ConfigError("critic_reward is dense, but this env has no dense reward. Set it to observed.")
        if step_latent and not critic_trains_encoder:
            raise ConfigError("critic_trains_encoder must be on, because nothing else trains a step_latent.")
        if not (critic_trains_encoder or reward_prediction_weight):
            raise ConfigError(
                "Nothing would train the encoder: turn on critic_trains_encoder or reward_prediction_weight."
            )
        self.tasks_per_batch, self.steps_per_task = tasks_per_batch, steps_per_task
        self.context, self.context_size, self.context_trials = context, context_size, context_trials
        self.next_observation_in_context = next_observation_in_context
        self.kl_weight, self.reward_prediction_weight = kl_weight, reward_prediction_weight
        self.critic_trains_encoder, self.critic_reward = critic_trains_encoder, critic_reward

        self.transition_size = (1 + next_observation_in_context) * self.perception.size + spec.action_size + 1
        self.encoder, self.summary_size = (
            encoder.built(spec, self.transition_size, task_latent),
            task_latent.size,
        )
        self.step_latent = step_latent.built(spec, self.transition_size) if step_latent else None
        if reward_prediction_weight:
            self.reward_predictor = MLP(self.transition_size - 1 + task_latent.size, (64, 64), 1)

    def agent(self) -> Agent:
        return PosteriorSamplingAgent(self)

    def update(self) -> Metrics:
        tasks = self.replay.sample_tasks(self.per_device(self.tasks_per_batch))
        context, weight = self.sample_context(tasks)  # c ~ S_c(B)
        posterior = self.infer_posterior(context, weight)  # q(z|c)
        z = posterior.sample().unsqueeze(1).expand(-1, self.steps_per_task, -1)  # z ~ q(z|c)
        steps, step_z, step_losses = self.sample_batch(tasks)  # b ~ B
        seen = self.batch_features(steps)
        losses = step_losses | self.encoder_losses(posterior, seen, z)  # L_KL, and any reward loss
        losses |= self._auxiliary_losses(context, weight, mean := posterior.mean)
        # L_critic and L_actor are SAC's, on (s, z). The first also trains the encoder, through z.
        metrics = self.learn(self.with_latents(steps, seen, z, step_z), **losses)
        return metrics | {"posterior_mean": mean.abs(), "posterior_variance": posterior.variance}

    def sample_context(self, tasks: Tensor) -> tuple[Steps, Tensor]:
        """Each task's context ``[tasks, n]``, and how many transitions each of its steps stands for."""
        if self.context == "transitions":
            steps = self.replay.sample_task_steps(tasks, self.context_size, latest_trials=self.context_trials)
            return steps, steps.valid

        # The agent's z is drawn after 1 to K - 1 whole episodes.
        trials = self.replay.sample_task_trials(tasks, latest_trials=self.context_trials)
        most_episodes = max(1, self.spec.episodes_per_trial - 1)
        last_episode = torch.randint(most_episodes, (len(tasks), 1), device=tasks.device)
        in_context = trials.valid * (episode_index(trials.episode_start * trials.valid) <= last_episode)
        longest = min(most_episodes * self.replay.episode_steps, self.replay.trial_steps)
        if self.encoder.needs_order or longest <= self.context_size:
            return trials[:, :longest], in_context[:, :longest]
        # A long context is thinned evenly, and weighted so that the posterior is as sharp as on all of it.
        time, weight = stratified_times(in_context.sum(1).long(), longest, self.context_size)
        return trials.map(lambda sequence: gather_steps(sequence, time)), weight

    def infer_posterior(self, context: Steps, weight: Tensor) -> Posterior:
        """q(z|c) ∝ Π_n N(μ_n, σ_n²) by default, so 1/σ² = Σ_n 1/σ_n² and μ = σ²·Σ_n μ_n/σ_n²."""
        told = self.encoder.needs_task
        return self.encoder(
            self.normalizer.task(context.task) if told else self.context_features(context), weight
        )

    def sample_batch(self, tasks: Tensor) -> tuple[Steps, Sequence[Tensor], dict[str, Tensor]]:
        """Steps ``[tasks, n]`` from all of each task's replay. OCEAN adds z_t, z_{t+1} and a loss."""
        if self.step_latent is None:
            return self.replay.sample_task_steps(tasks, self.steps_per_task), (), {}
        # z_t needs all that came before it, so each task's steps share an episode.
        episodes = self.replay.sample_task_episodes(tasks)
        time = spread_over(episodes.valid, self.steps_per_task)
        step_z, kl_loss = self.step_latent.sample(self.context_features(episodes), episodes.valid, time)
        return episodes.map(lambda sequence: gather_steps(sequence, time)), step_z, {"step_kl_loss": kl_loss}

    def batch_features(self, steps: Steps) -> StepFeatures:
        """``steps`` as the losses read them. Unlike a context, they always show their reward."""
        seen = self.perception.step_features(steps, self.normalizer, augment=True)
        return self.normalizer.with_reward(seen, steps)

    def with_latents(
        self, steps: Steps, seen: StepFeatures, z: Tensor, step_z: Sequence[Tensor]
    ) -> Transitions:
        """``steps [tasks, n]`` from (s, z) to (s′, z). Only Q(s, a, z) has a gradient for the encoder."""
        z = z if self.critic_trains_encoder else z.detach()
        z_now, z_next = step_z[:1], step_z[1:]  # OCEAN's, if there are any.
        after = torch.cat([seen.next_observation, z, *z_next], -1).detach()
        batch = Transitions.of(steps, torch.cat([seen.observation, z, *z_now], -1), after)
        return batch._replace(reward=steps.dense_reward) if self.critic_reward == "dense" else batch

    def encoder_losses(self, posterior: Posterior, seen: StepFeatures, z: Tensor) -> dict[str, Tensor]:
        """What trains the encoder, beside the critic's loss."""
        losses = {"kl_loss": self.kl_loss(posterior)} if posterior.latent.noise_size else {}
        return losses | ({"reward_loss": self.reward_loss(seen, z)} if self.reward_prediction_weight else {})

    def _auxiliary_losses(self, context: Steps, weight: Tensor, mean: Tensor) -> Metrics:
        summaries = mean.unsqueeze(1).expand(-1, weight.shape[1] + 1, -1)
        return self.auxiliary_losses(replace(context, valid=weight.sign()), summaries)

    def kl_loss(self, posterior: Posterior) -> Tensor:
        """The information bottleneck, β·KL(q(z|c) ‖ prior), as a mean over tasks."""
        return self.kl_weight * posterior.kl().mean()

    def reward_loss(self, seen: StepFeatures, z: Tensor) -> Tensor:
        """The weighted squared error of rewards ``[tasks, n]`` predicted from the rest of each step and z."""
        transition = self._join(seen)
        predicted = self.reward_predictor(torch.cat([transition[..., :-1], z], -1))
        return self.reward_prediction_weight * (predicted - transition[..., -1:]).square().mean()

    @torch.no_grad()
    def context_features(self, steps: Steps | Experience) -> Tensor:
        """Transitions as the encoder reads them, ``[..., transition_size]``, with the reward last."""
        return self._join(self.perception.step_features(steps, self.normalizer))

    def _join(self, seen: StepFeatures) -> Tensor:
        states = (
            [seen.next_observation, seen.change] if self.next_observation_in_context else [seen.observation]
        )
        return torch.cat([*states, seen.action, seen.reward], -1)

    # 0.1.0's names, whose overrides are refused.
    _replaced: ClassVar = {
        "describe": "context_features",
        "infer": "infer_posterior",
        "condition": "with_latents",
    }


class PosteriorSamplingAgent(PolicyAgent):
    """Draws a task from its posterior before each episode, and acts as if that were the real one."""

    is_replayable = True

    def __init__(self, method: PEARL) -> None:
        super().__init__(method.policy, method.normalizer, method.perception)
        self.encoder, self.step_latent = encoder, step_latent = method.encoder, method.step_latent
        self.context_features = method.context_features
        self.noise_size = encoder.latent.noise_size + (step_latent.latent.noise_size if step_latent else 0)
        self.needs_task = encoder.needs_task

    @torch.no_grad()
    def initial_state(self, batch_size: int, device: torch.device) -> State:
        latent = torch.zeros(batch_size, self.encoder.latent.size, device=device)
        step_memory = self._start_step_latent(latent.new_zeros(batch_size, self.noise_size))
        return {**self.encoder.empty_memory(batch_size, device), **step_memory, "latent": latent}

    def tell_task(self, state: State, task: Tensor) -> State:
        return state | self.encoder.remember(state, self.normalizer.task(task))

    def start_episode(self, state: State, noise: Tensor) -> State:
        latent = self.encoder.recall(state).sample(noise[:, : self.encoder.latent.noise_size])  # z ~ q(z|c)
        return {**state, **self._start_step_latent(noise), "latent": latent}

    def _start_step_latent(self, noise: Tensor) -> State:
        if self.step_latent is None:
            return {}
        memory = self.step_latent.start(noise[:, self.encoder.latent.noise_size :])
        return {STEP + name: value for name, value in memory.items()}

    def features(self, state: State, observation: Tensor) -> Tensor:
        return torch.cat([self.perceive(observation), *self._latents(state).values()], -1)

    def _latents(self, state: State) -> State:
        return {name: state[name] for name in ("latent", STEP + "latent") if name in state}

    def observe(self, state: State, experience: Experience) -> State:
        transition = self.context_features(experience)
        if self.step_latent is not None:
            memory = {
                name.removeprefix(STEP): value for name, value in state.items() if name.startswith(STEP)
            }
            memory = self.step_latent.remember(memory, transition)
            state = state | {STEP + name: value for name, value in memory.items()}
        return state if self.needs_task else state | self.encoder.remember(state, transition)  # c grows.

    def belief(self, state: State) -> dict[str, Tensor]:
        posterior = self.encoder.recall(state)
        return {"mean": posterior.mean, "variance": posterior.variance, **self._latents(state)}
