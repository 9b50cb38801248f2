"""MetaCURE: meta-RL with empowerment-driven exploration (Zhang et al., 2021)."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightmeta import checks
from lightmeta.agents.exploring import ExploreThenExploitAgent
from lightmeta.agents.posterior_sampling import PosteriorSamplingAgent
from lightmeta.errors import ConfigError
from lightmeta.functional import episode_clock, episode_index, gather_steps
from lightmeta.functional.sequences import spread_over
from lightmeta.methods.base import Metrics
from lightmeta.methods.pearl import PEARL
from lightmeta.nn import MLP, CausalEncoder, Evidence, Posterior
from lightmeta.spec import Spec, Steps, Transitions


class MetaCURE(PEARL):
    """PEARL as the exploiter, on a context from an explorer that is paid for what it reveals of the task.

    The explorer is a second SAC with the same settings. It acts on the belief q_t, and cannot train it.

    Args:
        encoder: By default a ``ProductEncoder``.
        explorer_episodes: How many of a trial's episodes explore; by default all but the last.
        intrinsic_reward: The ``prediction_gap`` is how much better knowing the task predicts a step than
            the belief does. The ``information_gain`` is KL(q_{t+1} ‖ q_t), and needs no true tasks.
        intrinsic_weight: λ; the explorer earns r + λ·r_int.
        explorer_steps: The steps of each task that the explorer learns from.
    """

    encoder: CausalEncoder

    def __init__(
        self,
        spec: Spec,
        *,
        encoder: CausalEncoder | None = None,
        explorer_episodes: int | None = None,
        intrinsic_reward: Literal["prediction_gap", "information_gain"] = "prediction_gap",
        intrinsic_weight: float = 0.2,
        explorer_steps: int = 16,
        **kwargs: Any,
    ) -> None:
        checks.instance_of(CausalEncoder, encoder=encoder)
        checks.positive(explorer_episodes=explorer_episodes, explorer_steps=explorer_steps)
        checks.one_of(["prediction_gap", "information_gain"], intrinsic_reward=intrinsic_reward)
        checks.non_negative(intrinsic_weight=intrinsic_weight)
        super().__init__(spec, encoder=encoder, step_latent=None, context="trial", context_size=1, **kwargs)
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

    def agent(self) -> ExploreThenExploitAgent:
        exploiter = super().agent()
        assert isinstance(exploiter, PosteriorSamplingAgent)
        return ExploreThenExploitAgent(self.spec, self.explorer.policy, exploiter, self.explorer_episodes)

    def learning_rates(self) -> dict[str, float | None]:
        return super().learning_rates() | {"explorer.policy": self.policy_learning_rate}

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        self.explorer.policy.schedule(self.env_steps)

    def update(self) -> Metrics:
        tasks = self.replay.sample_tasks(self.per_device(self.tasks_per_batch))
        context, explored = self.sample_context(tasks)
        beliefs = self.encoder.prefixes(self.describe(context), explored)

        # Every prefix trains the encoder: each of the exploiter's steps draws its z from another.
        after = spread_over(explored, self.steps_per_task) + 1
        posterior = beliefs.map(lambda sequence: gather_steps(sequence, after))
        steps, z = self.replay.sample_task_steps(tasks, self.steps_per_task), posterior.sample()
        seen = self.perception.evidence(steps, self.normalizer, augment=True)

        losses, metrics = self.explorer_losses(context, explored, beliefs.map(Tensor.detach))
        losses |= self.encoder_losses(posterior, seen, z)
        return self.learn(self.condition(steps, seen, z, z), **losses) | metrics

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
        ended = 1 - gather_steps(pad(explored, (0, 1)), time + 1)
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
            seen = self.perception.evidence(steps, self.normalizer)
        meta_error = self.prediction_error(
            self.meta_predictor, seen, ExploreThenExploitAgent.knowledge(before)
        )
        task_error = self.prediction_error(self.task_predictor, seen, self.normalizer.task(steps.task))
        # The difference cancels the noise that no knowledge of the task would explain.
        return (meta_error - task_error).detach(), {"predictor_loss": (meta_error + task_error).mean()}

    def prediction_error(self, predictor: MLP, seen: Evidence, knowledge: Tensor) -> Tensor:
        """The squared error ``[...]`` of the reward and, if dynamics vary, the mean one of s′ - s."""
        predicted = predictor(torch.cat([seen.observation, seen.action, knowledge], -1))
        error = (predicted[..., 0] - seen.reward[..., 0]).square()
        if predicted.shape[-1] > 1:
            error = error + (predicted[..., 1:] - seen.change[..., : self.spec.vector_size]).square().mean(-1)
        return error

    def move_targets(self) -> None:
        super().move_targets()
        self.explorer.move_targets()
