"""PEARL: off-policy meta-RL with probabilistic context variables (Rakelly et al., 2019)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from lightmeta.agents import Agent, Experience
from lightmeta.agents.base import PolicyAgent, State
from lightmeta.errors import ConfigError
from lightmeta.functional.sequences import (
    episode_clock,
    episode_index,
    gather_steps,
    spread_over,
    stratified_times,
)
from lightmeta.methods.base import Metrics
from lightmeta.methods.sac import ActorCriticMethod
from lightmeta.nn import MLP, ContextEncoder, LatentBlock, Memory, Posterior, ProductEncoder, StepLatent
from lightmeta.nn.inference.ordered_context import context_encoder
from lightmeta.nn.inference.task_latents import TaskLatent
from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps, Transitions
from lightmeta.storage.recipe import refuse_unused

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
        redraw_steps: Draw z again after so many steps of an episode, from the posterior as it then is. With
            ``auto`` that is after every step if a trial has one episode, and otherwise never.
        learns_without_context: Whether some of an update's contexts are empty, as before the first episode.
            That episode then hedges among the tasks, where a draw from the prior would commit to one.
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
        redraw_steps: int | Literal["auto"] | None = None,
        learns_without_context: bool = False,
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
        encoder = context_encoder(encoder or self._chosen("encoder", ProductEncoder()), ContextEncoder)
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
            raise ConfigError(
                "critic_trains_encoder must be on, because a step_latent learns through the critic."
            )
        if not (critic_trains_encoder or reward_prediction_weight):
            raise ConfigError(
                "Nothing would train the encoder: turn on critic_trains_encoder or reward_prediction_weight."
            )
        if context == "transitions":
            refuse_unused(self, "on a context of transitions", "learns_without_context")
        if redraw_steps == "auto":
            redraw_steps = self._chosen("redraw_steps", 1 if spec.episodes_per_trial == 1 else None)
        checks.positive(redraw_steps=redraw_steps)
        self.redraw_steps, self.learns_without_context = redraw_steps, learns_without_context
        self.tasks_per_batch, self.steps_per_task = tasks_per_batch, steps_per_task
        self.window_steps = spec.trial_steps  # A task whose episodes end early is drawn no less often.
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

        trials = self.replay.sample_task_trials(tasks, latest_trials=self.context_trials)
        in_context, longest = self.steps_before_a_draw(trials)
        if self.encoder.needs_order or longest <= self.context_size:
            return trials[:, :longest], in_context[:, :longest]
        # A long context is thinned evenly, and weighted so that the posterior is as sharp as on all of it.
        time, weight = stratified_times(in_context.sum(1).long(), longest, self.context_size)
        return trials.map(lambda sequence: gather_steps(sequence, time)), weight

    def steps_before_a_draw(self, trials: Steps) -> tuple[Tensor, int]:
        """1 on what the agent had seen at one of its draws of z, ``[tasks, time]``; and the most steps."""
        starts, first = trials.episode_start * trials.valid, int(not self.learns_without_context)
        if self.redraw_steps:
            draws = trials.valid * (episode_clock(starts) % self.redraw_steps == 0)
            time = torch.arange(draws.shape[1], device=draws.device)
            # An episode may end before its second draw.
            draws = draws * ((time >= first) | (draws.sum(1, keepdim=True) == 1))
            return (time < spread_over(draws, 1)).float(), self.replay.trial_steps
        most = max(1, self.spec.episodes_per_trial - 1)
        episodes = torch.randint(first, most + 1, (len(starts), 1), device=starts.device)
        longest = min(most * self.replay.episode_steps, self.replay.trial_steps)
        return trials.valid * (episode_index(starts) < episodes), longest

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
        seen, reward = self.context_features(episodes), self.normalizer.reward_input(episodes.reward)
        step_z, losses = self.step_latent.sample(seen, episodes.valid, time, reward)
        return episodes.map(lambda sequence: gather_steps(sequence, time)), step_z, losses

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


class PosteriorSamplingAgent(PolicyAgent):
    """Draws a task from its posterior before each episode, and acts as if that were the real one."""

    is_replayable = True

    def __init__(self, method: PEARL) -> None:
        super().__init__(method.policy, method.normalizer, method.perception)
        self.encoder, self.step_latent = encoder, step_latent = method.encoder, method.step_latent
        self.context_features, self.redraw_steps = method.context_features, method.redraw_steps
        self.noise_size = encoder.latent.noise_size + (step_latent.latent.noise_size if step_latent else 0)
        self.needs_task = encoder.needs_task

    @torch.no_grad()
    def initial_state(self, batch_size: int, device: torch.device) -> State:
        latent = torch.zeros(batch_size, self.encoder.latent.size, device=device)
        episode = self._episode_memory(latent.new_zeros(batch_size, self.noise_size))
        return {**self.encoder.empty_memory(batch_size, device), **episode, "latent": latent}

    def tell_task(self, state: State, task: Tensor) -> State:
        return state | self.encoder.remember(state, self.normalizer.task(task))

    def start_episode(self, state: State, noise: Tensor) -> State:
        latent = self.encoder.recall(state).sample(noise[:, : self.encoder.latent.noise_size])  # z ~ q(z|c)
        return {**state, **self._episode_memory(noise), "latent": latent}

    def _episode_memory(self, noise: Tensor) -> State:
        """What lasts for one episode. Its draws share their noise, so z moves only as the posterior does."""
        own, step_noise = noise.tensor_split([self.encoder.latent.noise_size], -1)
        memory = {"since_draw": noise.new_zeros(noise.shape[0], 1)} if self.redraw_steps else {}
        if self.redraw_steps and self.encoder.latent.noise_size:
            memory["noise"] = own
        if self.step_latent is not None:
            memory |= {STEP + name: value for name, value in self.step_latent.start(step_noise).items()}
        return memory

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
        if not self.needs_task:
            state = state | self.encoder.remember(state, transition)  # c grows.
        if not self.redraw_steps:
            return state
        since_draw = (state["since_draw"] + 1) % self.redraw_steps
        fresh = self.encoder.recall(state).sample(state.get("noise", transition[:, :0]))
        return state | {"latent": fresh.where(since_draw == 0, state["latent"]), "since_draw": since_draw}

    def belief(self, state: State) -> dict[str, Tensor]:
        posterior = self.encoder.recall(state)
        return {"mean": posterior.mean, "variance": posterior.variance, **self._latents(state)}
