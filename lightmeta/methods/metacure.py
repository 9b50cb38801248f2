"""MetaCURE: meta-RL with empowerment-driven exploration (Zhang et al., 2021)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightmeta.agents.base import MASK, Agent, Experience, State
from lightmeta.agents.stepping import select_rows
from lightmeta.errors import ConfigError
from lightmeta.functional.sequences import (
    clock_features,
    episode_clock,
    episode_index,
    gather_steps,
    spread_over,
)
from lightmeta.methods.base import Metrics
from lightmeta.methods.pearl import PEARL, STEP, PosteriorSamplingAgent
from lightmeta.nn import MLP, CausalEncoder, Memory, Policy, Posterior, ProductEncoder
from lightmeta.nn.inference.ordered_context import context_encoder
from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.nn.policies.head import masking
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps, Transitions


class MetaCURE(PEARL):
    """PEARL as the exploiter, on a context from an explorer that is paid for what it reveals of the task.

    The explorer is a second SAC with the same settings. It acts on the belief q_t, and cannot train it.

    Args:
        encoder: By default a ``ProductEncoder``. It reads every step in order, whatever ``context_size`` is.
        explorer_episodes: How many of a trial's episodes explore; by default all but the last.
        intrinsic_reward: The ``prediction_gap`` is how much better knowing the task predicts a step than
            the belief does. The ``information_gain`` is KL(q_{t+1} ‖ q_t), and needs no true tasks.
        intrinsic_weight: λ; the explorer earns r + λ·r_int.
        explorer_steps: The steps of each task that the explorer learns from.
    """

    encoder: CausalEncoder

    without_memory: ClassVar = {"encoder": "lightmeta.nn.NoMemory", "step_latent": "null"}

    def __init__(
        self,
        spec: Spec,
        *,
        encoder: CausalEncoder | Memory | None = None,
        explorer_episodes: int | None = None,
        intrinsic_reward: Literal["prediction_gap", "information_gain"] = "prediction_gap",
        intrinsic_weight: float = 0.2,
        explorer_steps: int = 16,
        **kwargs: Any,
    ) -> None:
        checks.positive(explorer_episodes=explorer_episodes, explorer_steps=explorer_steps)
        checks.one_of(["prediction_gap", "information_gain"], intrinsic_reward=intrinsic_reward)
        checks.non_negative(intrinsic_weight=intrinsic_weight)
        encoder = encoder or self._chosen("encoder", ProductEncoder())
        super().__init__(spec, encoder=context_encoder(encoder, CausalEncoder), **kwargs)
        if self.context != "trial":
            raise ConfigError(
                "context must be trial, because the explorer acts on the belief after each step."
            )
        if self.redraw_steps:
            raise ConfigError("redraw_steps must be null, because the exploiter's steps add no context.")
        self.explorer_episodes = explorer_episodes or spec.episodes_per_trial - 1
        if not 0 < self.explorer_episodes < spec.episodes_per_trial:
            raise ConfigError(
                f"episodes_per_trial is {spec.episodes_per_trial}, which leaves none to exploit after "
                f"{max(1, self.explorer_episodes)} to explore. Raise it in the data settings."
            )
        self.intrinsic_reward, self.intrinsic_weight = intrinsic_reward, intrinsic_weight
        self.explorer_steps, latent = explorer_steps, self.encoder.latent
        self.explorer = self.new_learner(ExploreThenExploitAgent.extra_features(latent.size))
        if intrinsic_reward == "information_gain":
            if not latent.noise_size:
                raise ConfigError(
                    "intrinsic_reward is information_gain, which a deterministic latent never has."
                )
            return
        if not spec.task_size:
            raise ConfigError(
                "intrinsic_reward is prediction_gap, but the tasks hold no numbers. Use information_gain."
            )
        inputs, outputs = self.perception.size + spec.action_size, 1 + spec.dynamics_vary * spec.vector_size
        self.meta_predictor = MLP(inputs + 2 * latent.size, (64, 64), outputs)
        self.task_predictor = MLP(inputs + spec.task_size, (64, 64), outputs)

    def agent(self) -> "ExploreThenExploitAgent":
        exploiter = PosteriorSamplingAgent(self)
        return ExploreThenExploitAgent(self.spec, self.explorer.policy, exploiter, self.explorer_episodes)

    def task_readers(self) -> Sequence[str]:
        return (*super().task_readers(), "task_predictor")

    def learning_rates(self) -> dict[str, float | None]:
        return super().learning_rates() | {"explorer.policy": self.policy_learning_rate}

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        self.explorer.policy.schedule(self.env_steps)
        if self.final_temperature:
            self.explorer.log_temperature.copy_(self.log_temperature)

    def update(self) -> Metrics:
        tasks = self.replay.sample_tasks(self.per_device(self.tasks_per_batch))
        context, explored = self.sample_context(tasks)
        beliefs = self.encoder.prefixes(self.context_features(context), explored)

        # Every prefix trains the encoder: each of the exploiter's steps draws its z from another.
        after = spread_over(pad(explored, (1, 0), value=self.learns_without_context), self.steps_per_task)
        posterior = beliefs.map(lambda sequence: gather_steps(sequence, after))
        (steps, step_z, step_losses), z = self.sample_batch(tasks), posterior.sample()
        seen = self.batch_features(steps)

        losses, metrics = self.explorer_losses(context, explored, beliefs.map(Tensor.detach))
        losses |= self.encoder_losses(posterior, seen, z) | step_losses
        losses |= self.auxiliary_losses(replace(context, valid=explored), beliefs.mean)
        return self.learn(self.with_latents(steps, seen, z, step_z), **losses) | metrics

    def sample_context(self, tasks: Tensor) -> tuple[Steps, Tensor]:
        """The start of one trial of each task, ``[tasks, n]``, and 1 on the steps that the explorer took."""
        trials = self.replay.sample_task_trials(tasks, latest_trials=self.context_trials)
        trials = trials[:, : self.explorer_episodes * self.replay.episode_steps]
        episode = episode_index(trials.episode_start * trials.valid)
        return trials, trials.valid * (episode < self.explorer_episodes)

    def explorer_losses(
        self, context: Steps, explored: Tensor, beliefs: Posterior
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """SAC's losses on steps of ``context``, given its ``beliefs [tasks, n + 1]``; and metrics."""
        agent, time = self.agent(), spread_over(explored, self.explorer_steps)
        clock, episode = episode_clock(context.episode_start), episode_index(context.episode_start)

        def at(moment: Tensor) -> tuple[Posterior, Tensor]:
            belief = beliefs.map(lambda sequence: gather_steps(sequence, moment))
            moment = moment.clamp(max=explored.shape[1] - 1)
            observation, step, index = (
                gather_steps(each, moment) for each in (context.observation, clock, episode)
            )
            perceived = self.perception(observation, self.normalizer).detach()
            return belief, agent.explorer_features(perceived, step, index, agent.knowledge(belief))

        (before, features), (after, next_features) = at(time), at(time + 1)
        steps = context.map(lambda sequence: gather_steps(sequence, time))
        intrinsic, losses = self.information(steps, before, after)
        # Values cross the resets within the exploration, and stop at its end.
        ending = context.ending(clock, self.discount)
        ended = gather_steps(ending.maximum(1 - pad(explored[:, 1:], (0, 1))), time)
        batch = Transitions.of(steps, features, next_features)._replace(
            reward=steps.reward + self.intrinsic_weight * intrinsic, terminated=ended
        )
        if context.action_mask is not None:
            following = (time + 1).clamp(max=explored.shape[1] - 1)
            batch = batch._replace(next_mask=gather_steps(context.action_mask, following))
        soft_losses, metrics = self.explorer.soft_losses(batch)
        losses |= {f"explorer_{name}": loss for name, loss in soft_losses.items()}
        return losses, {f"explorer_{name}": value for name, value in metrics.items()} | {
            "intrinsic_reward": intrinsic
        }

    def information(
        self, steps: Steps, before: Posterior, after: Posterior
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """r_int of ``steps [tasks, n]``, without gradient, and the losses of the predictors behind it."""
        if self.intrinsic_reward == "information_gain":
            return after.kl(before), {}
        with torch.no_grad():
            seen = self.normalizer.with_reward(self.perception.step_features(steps, self.normalizer), steps)
        meta_error = self.prediction_error(
            self.meta_predictor, seen, ExploreThenExploitAgent.knowledge(before)
        )
        task_error = self.prediction_error(self.task_predictor, seen, self.normalizer.task(steps.task))
        # The difference cancels the noise that no knowledge of the task would explain.
        return (meta_error - task_error).detach(), {"predictor_loss": (meta_error + task_error).mean()}

    def prediction_error(self, predictor: MLP, seen: StepFeatures, knowledge: Tensor) -> Tensor:
        """The squared error ``[...]`` of the reward and, if dynamics vary, the mean one of s′ - s."""
        predicted = predictor(torch.cat([seen.observation, seen.action, knowledge], -1))
        error = (predicted[..., 0] - seen.reward[..., 0]).square()
        if predicted.shape[-1] > 1:
            error = error + (predicted[..., 1:] - seen.change[..., : self.spec.vector_size]).square().mean(-1)
        return error

    def move_targets(self) -> None:
        super().move_targets()
        self.explorer.move_targets()


class ExploreThenExploitAgent(Agent):
    """An explorer gathers the context, acting on the changing belief. An exploiter then acts on a sample.

    Args:
        episodes: How many the explorer gets. All later ones are the exploiter's, and add no context.
    """

    def __init__(
        self, spec: Spec, explorer: Policy, exploiter: PosteriorSamplingAgent, episodes: int
    ) -> None:
        super().__init__()
        self.spec, self.explorer, self.exploiter, self.episodes = spec, explorer, exploiter, episodes
        self.noise_size = exploiter.noise_size

    @staticmethod
    def extra_features(latent_size: int) -> int:
        """How many of the explorer's features follow the observation's."""
        return 3 + 2 * latent_size

    @staticmethod
    def knowledge(belief: Posterior) -> Tensor:
        """What the explorer and the meta-predictor read of a belief, ``[..., 2·latent_size]``."""
        return torch.cat([belief.mean, belief.variance.sqrt()], -1)

    def explorer_features(
        self, observation: Tensor, clock: Tensor, episode: Tensor, knowledge: Tensor
    ) -> Tensor:
        """For a perceived ``observation``, ``clock [...]`` steps into the ``episode [...]``, from 0."""
        progress = (2 * episode + 1) / self.episodes - 1
        times = [clock_features(clock, self.spec.episode_steps, self.spec.open_ended), progress.unsqueeze(-1)]
        return torch.cat([observation, *times, knowledge], -1)

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        clock = torch.zeros(batch_size, device=device)
        return self.exploiter.initial_state(batch_size, device) | {"clock": clock, "episode": clock - 1}

    def start_episode(self, state: State, noise: Tensor) -> State:
        times = {"clock": torch.zeros_like(state["clock"]), "episode": state["episode"] + 1}
        return self.exploiter.start_episode(state, noise) | times

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        knowledge = self.knowledge(self.exploiter.encoder.recall(state))
        features = self.explorer_features(
            self.exploiter.perceive(observation), state["clock"], state["episode"], knowledge
        )
        return torch.where(
            (state["episode"] < self.episodes).unsqueeze(-1),
            self.explorer.act(features, deterministic=deterministic, **masking(state.get(MASK))),
            self.exploiter.act(state, observation, deterministic=deterministic),
        )

    def observe(self, state: State, experience: Experience) -> State:
        observed = self.exploiter.observe(state, experience)
        # The context ends with the exploration, but a step latent follows every episode.
        state = select_rows(state["episode"] < self.episodes, observed, state) | {"clock": state["clock"] + 1}
        return state | {name: value for name, value in observed.items() if name.startswith(STEP)}

    def belief(self, state: State) -> dict[str, Tensor]:
        return self.exploiter.belief(state)
