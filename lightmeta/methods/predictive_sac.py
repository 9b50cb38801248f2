"""Off-policy RL on one memory, which also learns by predicting rewards and motion."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, ClassVar, Literal, cast

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import mse_loss, pad

from lightmeta.agents import Agent, EpsilonZGreedy, Exploration, RecurrentAgent
from lightmeta.agents.windowed import WindowedAgent
from lightmeta.errors import ConfigError
from lightmeta.functional.sequences import episode_clock, spread_over, steps_around
from lightmeta.methods.base import Metrics
from lightmeta.methods.sac import ActorCriticMethod
from lightmeta.nn import (
    MLP,
    AdvantageLearning,
    CategoricalCritic,
    Critic,
    CriticPenalty,
    EpsilonGreedyPolicy,
    FilterMemory,
    GRUMemory,
    HistoryEncoder,
    JoinedEncoder,
    MeanMemory,
    Memory,
    Policy,
    QCritic,
    Trunk,
)
from lightmeta.nn.inputs.images import seen_spec
from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.nn.models.forecast import Forecast
from lightmeta.replay import PrioritizedSampling, Sampling
from lightmeta.replay.priorities import PrioritizedReplay
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps, Transitions
from lightmeta.storage.checkpoint import KEY
from lightmeta.storage.recipe import refuse_unused

# The trials in an update, however long they are.
LEAST_TRIALS = 4
# The bounds of an automatic γ, and the most steps of an automatic target.
DISCOUNTS, MOST_TARGET_STEPS = (0.875, 0.99), 4
# An action of more numbers than this moves a body. Each then has so little effect on the value that the
# heads need many more steps, and a critic that is spared the doubt about the task.
FEW_NUMBERS = 2
# Up to so many, each combination of an action's choices gets a value of its own; or even a row of bins.
MOST_COMBINATIONS, MOST_WITH_BINS = 64, 16


def is_one_system(spec: Spec) -> bool:
    """Whether the env has no tasks, and sensors that read vectors."""
    has_readings = bool(spec.vector_size) and any(f.kind == "vector" for f in spec.observation_fields)
    return has_readings and not spec.has_tasks


def has_few_combinations(spec: Spec, most: int = MOST_COMBINATIONS) -> bool:
    return not spec.actions.numbers and math.prod(spec.actions.groups) <= most


def default_critic(spec: Spec, *, normalised: bool) -> Critic:
    """Bins cover only ``normalised`` returns."""
    has_bins = normalised and is_one_system(spec) and has_few_combinations(spec, MOST_WITH_BINS)
    kind = CategoricalCritic if has_bins else QCritic
    return kind(members=1, layer_norm=True, dueling=True, combinations=has_few_combinations(spec))


class PredictiveSAC(ActorCriticMethod):
    """SAC, or double DQN for a few discrete actions, on the features of one ``Trunk``.

    The critic and the predictions train the memory, in one pass over whole trials. It has no target copy.
    For a body of k numbers, a falling α is multiplied by 2/k. The settings that are not listed are
    ``ActorCriticMethod``'s, with the defaults of ``predictive-sac.yaml`` where those need no budget.

    Args:
        encoder: A ``Memory``, or one with its own embedding; by default a ``JoinedEncoder`` of a mean
            and either a GRU, if there are tasks, or filters.
        policy: By default greedy if the critic lists every action's value, and otherwise SAC's.
        critic: By default one dueling Q-function with normalised layers. It lists the values of one
            Discrete choice, and those of several with up to 64 combinations. It is categorical if an env
            with a forecast has up to 16 actions, and returns are normalised.
        discount: γ. With ``auto`` values look ahead for a quarter of the longest episode so far.
        batch_size: The steps encoded in one update, summed over the devices and rounded up to whole trials.
        learned_steps: How many of those the losses are taken on, summed over the devices.
        window_steps: Longer trials are learned in windows of this length, each from an empty memory. With
            ``auto`` it is 512, or 64 for a body: an env whose actions hold more than two numbers.
        acts_in_windows: Whether the agent of such trials also remembers at most a window. With ``auto`` a
            body's does: its windows end before the memory settles, and the heads misread an older one.
        head_steps: More gradient steps in each update, for the critic and the policy alone, on other steps of
            the same trials. With ``auto`` a body gets 4.
        informed_critic: Whether the critic also reads the true task, which the agent never does. With
            ``auto`` a body's does.
        target_steps: n; the critic's target sums so many rewards before it bootstraps. With ``auto`` it is a
            twelfth of 1/(1 - γ), from 1 to 4.
        critic_penalty: With ``auto`` a greedy policy gets ``AdvantageLearning`` with κ = 0.6, unless there
            are tasks. In a list, ``auto`` stands for that too.
        prediction_weight: The weight of the predictions' losses.
        forecast_weight: Multiplies that for a ``Forecast``, which an env gets if it has no tasks and its
            observations hold a vector. The memory then learns at half the rate.
    """

    replay: PrioritizedReplay
    longest_episode: Tensor
    without_memory: ClassVar = {"encoder": "lightmeta.nn.NoMemory"}

    def __init__(
        self,
        spec: Spec,
        *,
        encoder: HistoryEncoder | Memory | None = None,
        policy: Policy | None = None,
        critic: Critic | None = None,
        discount: float | Literal["auto"] = "auto",
        batch_size: int = 2048,
        learned_steps: int = 384,
        window_steps: int | Literal["auto"] = "auto",
        acts_in_windows: bool | Literal["auto"] = "auto",
        head_steps: int | Literal["auto"] = "auto",
        informed_critic: bool | Literal["auto"] = "auto",
        target_steps: int | Literal["auto"] = "auto",
        critic_penalty: CriticPenalty
        | Literal["auto"]
        | list[CriticPenalty | Literal["auto"]]
        | None = "auto",
        prediction_weight: float = 1.0,
        forecast_weight: float = 20.0,
        exploration: Exploration | None = EpsilonZGreedy(),  # noqa: B008
        sampling: Sampling | None = PrioritizedSampling(recency=2.0, luck_weight=1.0),  # noqa: B008
        warmup_stickiness: float = 0.9,
        hidden_sizes: Sequence[int] = (96, 96),
        learning_rate: float = 1.5e-3,
        max_grad_norm: float | None = 1.0,
        target_rate: float = 0.1,
        temperature: float = 0.02,
        tune_temperature: bool = False,
        normalize_observations: bool = True,
        normalize_returns: bool = True,
        updates_per_step: float = 0.05,
        **kwargs: Any,
    ) -> None:
        if not isinstance(spec, Spec):
            raise ConfigError(f"spec must be a DataModule's spec, but is a {type(spec).__name__}.")
        is_body = spec.actions.numbers > FEW_NUMBERS
        if window_steps == "auto":
            window_steps = self._chosen("window_steps", 64 if is_body else 512)
        if head_steps == "auto":
            head_steps = self._chosen("head_steps", 4 * is_body)
        if informed_critic is True and not (spec.task_size and spec.actions.numbers):
            raise ConfigError("informed_critic needs numbers both in the tasks and in the actions.")
        if informed_critic == "auto":
            informed_critic = self._chosen("informed_critic", bool(is_body and spec.task_size))
        self.shares_features = not informed_critic
        checks.positive(batch_size=batch_size, learned_steps=learned_steps, window_steps=window_steps)
        checks.positive(target_steps=None if target_steps == "auto" else target_steps)
        checks.non_negative(prediction_weight=prediction_weight, forecast_weight=forecast_weight)
        checks.non_negative(head_steps=head_steps)
        if encoder is None:
            # A search for a task needs a recurrence. One task is more often hidden by delays.
            order = GRUMemory(size=32) if spec.has_tasks else FilterMemory()
            encoder = self._chosen("encoder", JoinedEncoder(memories=[order, MeanMemory(size=32)]))
        encoder = JoinedEncoder(memories=[encoder]) if isinstance(encoder, Memory) else encoder
        checks.instance_of(HistoryEncoder, encoder=encoder)
        seen = seen_spec(spec, kwargs.get("image_encoder"))
        has_windows = seen.memory_steps > window_steps
        if acts_in_windows == "auto":
            acts_in_windows = self._chosen("acts_in_windows", has_windows and is_body)
        if acts_in_windows and not has_windows:
            refuse_unused(self, "on trials that fit in one window", "acts_in_windows")
        self.acts_in_windows = has_windows and acts_in_windows
        if has_windows:
            seen = replace(seen, episode_steps=window_steps, episodes_per_trial=1, open_ended=False)
        checks.instance_of(Critic, critic=critic)
        normalised = normalize_returns and kwargs.get("reward_scale", 1) == 1
        critic = critic or self._chosen("critic", default_critic(spec, normalised=normalised))
        if policy is None and critic.lists_actions(spec):
            policy = self._chosen("policy", EpsilonGreedyPolicy(final_epsilon=0, decay_steps=1))
        named: Any = critic_penalty if isinstance(critic_penalty, list) else [critic_penalty]
        if "auto" in named:
            gaps = [AdvantageLearning(weight=0.6)] * (
                isinstance(policy, EpsilonGreedyPolicy) and not spec.has_tasks
            )
            named = [part for each in named for part in (gaps if each == "auto" else [each])]
            critic_penalty = self._chosen("critic_penalty", named or None)
        super().__init__(
            spec,
            extra_features=Trunk.extra_features(encoder.size),
            policy=policy,
            critic=critic,
            critic_penalty=cast(Any, critic_penalty),
            discount=discount,
            exploration=exploration,
            # Windows are drawn by weight too.
            sampling=sampling or PrioritizedSampling(),
            updates_per_step=updates_per_step,
            warmup_stickiness=warmup_stickiness,
            hidden_sizes=hidden_sizes,
            learning_rate=learning_rate,
            max_grad_norm=max_grad_norm,
            target_rate=target_rate,
            temperature=temperature,
            tune_temperature=tune_temperature,
            normalize_observations=normalize_observations,
            normalize_returns=normalize_returns,
            **kwargs,
        )
        self.encoder, self.summary_size = encoder.built(seen), encoder.size
        self.batch_size, self.learned_steps, self.window_steps = batch_size, learned_steps, window_steps
        self.prediction_weight, self.head_steps = prediction_weight, head_steps
        self.automatic_discount, self.chosen_target_steps = discount == "auto", target_steps
        self.register_buffer("longest_episode", torch.zeros((), dtype=torch.long))
        size = self.perception.size + Trunk.extra_features(encoder.size)
        if prediction_weight:
            predictor = QCritic(members=1, layer_norm=True, combinations=has_few_combinations(spec))
            self.reward_predictor = predictor.built(size, spec, hidden_sizes)
        self.predicts_motion = bool(
            prediction_weight and spec.has_tasks and spec.dynamics_vary and spec.vector_size
        )
        if self.predicts_motion:
            self.motion_predictor = MLP(size + spec.action_size, hidden_sizes[:1], spec.vector_size)
        forecasts = prediction_weight and forecast_weight and is_one_system(spec)
        self.forecast = Forecast(size, spec, max(hidden_sizes, default=64)) if forecasts else None
        self.forecast_weight = forecast_weight
        if forecast_weight and not forecasts:
            refuse_unused(
                self,
                "with tasks, without a prediction_weight, or on observations that hold no vector",
                "forecast_weight",
            )
        self._follow_episodes()

    def learning_rates(self) -> dict[str, float | None]:
        return super().learning_rates() | ({"encoder": self.learning_rate / 2} if self.forecast else {})

    def new_networks(self, extra_features: int) -> tuple[Critic, Critic, Policy, Parameter]:
        networks = super().new_networks(extra_features)
        if self.shares_features:
            return networks
        return *super().new_networks(extra_features + self.spec.task_size)[:2], *networks[2:]

    def task_readers(self) -> Sequence[str]:
        # The checkpoint's critic may have been informed, though this env has no tasks to tell it.
        informed = self.spec.actions.numbers > FEW_NUMBERS or not self.shares_features
        return (*super().task_readers(), *("critic", "target_critic") * informed)

    @property
    def trunk(self) -> Trunk:
        return Trunk(self.spec, self.normalizer, self.perception, self.encoder, self.discount)

    def agent(self) -> Agent:
        if self.acts_in_windows:
            return WindowedAgent(self.policy, self.trunk, self.window_steps)
        return RecurrentAgent(self.policy, self.trunk)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Its settings hold γ and n as they are now. A run that goes on must know which of them follow."""
        super().on_save_checkpoint(checkpoint)
        follows = {"discount": self.automatic_discount, "target_steps": self.chosen_target_steps == "auto"}
        checkpoint[KEY]["follows_episodes"] = [*filter(follows.get, follows)]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A model that was loaded has those numbers, and follows again only if it takes up the run itself.
        resumes_loaded = self.starts_trained and self.trainer.state.fn == TrainerFn.FITTING
        super().on_load_checkpoint(checkpoint)
        follows = checkpoint[KEY].get("follows_episodes", []) if resumes_loaded else []
        self.automatic_discount |= "discount" in follows
        self.chosen_target_steps = "auto" if "target_steps" in follows else self.chosen_target_steps

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        keys = super().load_state_dict(*args, **kwargs)
        self._follow_episodes()
        return keys

    def update_statistics(self, trials: Steps) -> None:
        lengths = (episode_clock(trials.episode_start) + 1) * trials.valid.long()
        self.longest_episode.clamp_(min=self.gather_over_devices(lengths.max().view(1)).max())
        self._follow_episodes()
        if self.forecast:
            self.forecast.notice(trials, self.sum_over_devices)
        super().update_statistics(trials)

    def _follow_episodes(self) -> None:
        if self.automatic_discount and (longest := int(self.longest_episode)):
            # In steps of √2, because each change captures the update again.
            horizon = 2 ** (round(2 * math.log2(longest / 4)) / 2)
            self.discount = min(max(1 - 1 / horizon, DISCOUNTS[0]), DISCOUNTS[1])
            if self.normalizer.returns:
                self.normalizer.returns.discount = self.discount
            self._chosen("discount", self.discount)
        if self.chosen_target_steps == "auto":
            self._chosen("target_steps", self.target_steps)

    @property
    def target_steps(self) -> int:
        """n. It does not correct for exploration, so it is no longer than the horizon needs."""
        if self.chosen_target_steps != "auto":
            return self.chosen_target_steps
        return max(1, round(1 / max(12 * (1 - self.discount), 1 / MOST_TARGET_STEPS)))

    def scheduled_log_temperature(self, final: float) -> float:
        per_number = FEW_NUMBERS / max(FEW_NUMBERS, self.spec.actions.numbers)
        return super().scheduled_log_temperature(final) + math.log(per_number)

    def update(self) -> Metrics:
        trials, clock = self.sample_trials()
        seen = self.perception.step_features(trials, self.normalizer)
        summaries = self.encoder(seen)  # m_0 to m_T
        steps = spread_over(trials.valid.flatten(), self.per_device(self.learned_steps))
        # Without a summary, these hold the observation and the clock.
        plain = self.trunk.transitions(
            trials, summaries.detach()[..., :0], clock, longest=self.longest_episode
        )
        batch = self.n_step_transitions(plain, trials.valid, summaries, steps)
        losses = {**self.auxiliary_losses(trials, summaries)}
        if self.prediction_weight:
            targets = self.normalizer.with_reward(seen, trials)
            losses |= self.prediction_losses(plain, trials, targets, batch, steps)
        metrics = self.learn(self.informed(batch, trials, steps), **losses)
        for _ in range(self.head_steps):
            steps = spread_over(trials.valid.flatten(), len(steps))
            batch = self.n_step_transitions(plain, trials.valid, summaries.detach(), steps)
            self.learn(self.informed(batch, trials, steps))
        return metrics

    def informed(self, batch: Transitions, trials: Steps, steps: Tensor) -> Transitions:
        """``batch``, with the true task for an informed critic. Beside the memory, that biases no policy."""
        if self.shares_features:
            return batch
        task = self.normalizer.task(trials.task.flatten(0, 1)[steps])
        return batch._replace(
            features=torch.cat([batch.features, task], -1),
            next_features=torch.cat([batch.next_features, task], -1),
            actor_features=batch.features.detach(),
            next_actor_features=batch.next_features,
        )

    def sample_trials(self) -> tuple[Steps, Tensor]:
        """Trials or windows ``[trials, time]``, and each step's time within its episode."""
        length = min(self.replay.trial_steps, self.window_steps)
        count = self.per_device(max(LEAST_TRIALS, math.ceil(self.batch_size / length)))
        return self.replay.sample_runs(count, length)

    def n_step_transitions(
        self, plain: Transitions, valid: Tensor, summaries: Tensor, steps: Tensor
    ) -> Transitions:
        """From (s_t, m_t) to (s_{t+n}, m_{t+n}), for ``steps`` of the flat trials, at whose ends n stops."""
        trial, time = steps // valid.shape[1], steps % valid.shape[1]
        ahead = torch.arange(self.target_steps, device=steps.device)
        count = (valid.sum(1).long()[trial] - time).clamp(max=self.target_steps)
        times = time.unsqueeze(1) + torch.minimum(ahead, count.unsqueeze(1) - 1)
        rewards = self.normalizer.reward(plain.reward[trial.unsqueeze(1), times])
        counted = ahead < count.unsqueeze(1)
        goes_on = (1 - counted * plain.terminated[trial.unsqueeze(1), times]).cumprod(1)
        weights = counted * self.discount**ahead * pad(goes_on[:, :-1], (1, 0), value=1.0)
        first, last = (plain.map(itemgetter((trial, at))) for at in (time, times[:, -1]))
        batch = self.perception.encode_transitions(first._replace(next_features=last.next_features))
        # Each trial has one more summary than steps.
        summary = summaries.flatten(0, 1).index_select(0, steps + trial)
        return batch._replace(
            features=torch.cat([batch.features, summary], -1),
            reward=(weights * rewards).sum(1),
            next_features=torch.cat([batch.next_features, summaries.detach()[trial, time + count]], -1),
            terminated=1 - goes_on[:, -1],
            next_mask=last.next_mask,
            discount=self.discount**count,
        )

    def scaled_reward(self, batch: Transitions) -> Tensor:
        """The rewards were normalised before they were summed."""
        return self.reward_scale * batch.reward

    def prediction_losses(
        self, plain: Transitions, trials: Steps, seen: StepFeatures, batch: Transitions, steps: Tensor
    ) -> dict[str, Tensor]:
        """The squared errors of r_j and of s′_j - s_j, as predicted from (s_j, a_j) and m_t.

        With tasks, j is any step of the trial in t's task, which alone can explain it. Without, it is t.
        """
        features, action = batch.features, batch.action
        trial, time = steps // trials.valid.shape[1], steps % trials.valid.shape[1]
        if self.spec.has_tasks:
            before, after = (each[trial, time] for each in steps_around(trials.task_start, trials.valid))
            time = time - before + (torch.rand_like(batch.reward) * (before + 1 + after)).long()
            state, action = self.perception.encode(plain.features[trial, time]), plain.action[trial, time]
            features = torch.cat([state, features[:, state.shape[1] :]], -1)
        reward = seen.reward[trial, time]
        losses = {
            "reward_loss": self.reward_predictor.loss(features, action, reward, torch.ones_like(reward))
        }
        if self.predicts_motion:
            change = seen.change[trial, time, : self.spec.vector_size].detach()
            losses["motion_loss"] = mse_loss(self.motion_predictor(torch.cat([features, action], -1)), change)
        if self.forecast:
            error = self.forecast.loss(features, trials, seen.next_observation, steps)
            losses["forecast_loss"] = self.forecast_weight * error
        return {name: self.prediction_weight * loss for name, loss in losses.items()}
