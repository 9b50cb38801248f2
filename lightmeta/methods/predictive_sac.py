"""Off-policy RL on one memory, which also learns by predicting. It is the learner of ``default.yaml``.

``update`` is the algorithm: one gradient step through the memory, and many cheap ones for the heads.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, ClassVar, Literal, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightmeta.agents import Agent, EpsilonZGreedy, Exploration, RecurrentAgent
from lightmeta.agents.base import RandomAgent
from lightmeta.errors import ConfigError
from lightmeta.functional.choices import combined
from lightmeta.functional.returns import horizon, traced_returns
from lightmeta.functional.sequences import episode_clock, spread_over
from lightmeta.methods.base import Metrics
from lightmeta.methods.guiding import GuidedMethod
from lightmeta.methods.sac import soft_target
from lightmeta.nn import (
    AdvantageLearning,
    CompactEncoder,
    Critic,
    CriticPenalty,
    EpsilonGreedyPolicy,
    HistoryEncoder,
    JoinedEncoder,
    Memory,
    Policy,
    QCritic,
    TanhGaussianPolicy,
    Trunk,
    WeightedCritic,
)
from lightmeta.nn.inputs.images import seen_spec
from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.nn.inputs.robust import Readings, RobustNormalizer
from lightmeta.nn.models.predictor import Forecast, TaskGuess
from lightmeta.replay import PrioritizedSampling, Sampling
from lightmeta.replay.priorities import PrioritizedReplay
from lightmeta.replay.targets import TargetCache
from lightmeta.settings import budget, checks
from lightmeta.spec import Spec, Steps, Transitions
from lightmeta.storage.recipe import refuse_unused

# An update encodes at least so many trials, each whole if it has at most so many steps.
LEAST_TRIALS, WINDOW_STEPS = 2, 4096
# The heads learn from each encoded step about twice, within 16 updates.
REUSE, MOST_HEAD_STEPS, CACHED_BATCHES = 2, 15, 16
# The steps that scales are fitted to.
READINGS = 2048
# Up to so many, each combination of an action's choices gets a value of its own.
MOST_COMBINATIONS = 64
# The first and the last target entropy: in nats for a number, and as a share of the most for choices.
NUMBER_ENTROPY, CHOICE_ENTROPY = (0.0, -2.5), (0.5, 0.1)
# For each factor e that α lies below the first, a number's target entropy rises by the second. An action that
# hardly moves the values would otherwise follow the critic's noise, and one that needs precision stay noisy.
USUAL_TEMPERATURE, ENTROPY_GIVE = 0.01, 0.5
# The predictions' weight beside the critic's loss, in the memory that both train.
PREDICTION_SCALE = 3.0
# With so many trials in the replay, the summary costs half as much.
FEW_TRIALS = 300
# A change of an action by more than this, of its range of 2, counts by its logarithm.
JITTER = 0.02
# A plant that needs precision has a high α, at which the cost of changes would make its loop sluggish.
MOST_SMOOTHNESS_UNIT = 0.02
# How far through its schedule of noise a run begins, if it starts from something that works.
COMPETENT_PROGRESS = 0.4

Auto = Literal["auto"]


def default_heads(spec: Spec, critic: Critic | None) -> tuple[Critic, Policy | None]:
    """A value for each action and a greedy policy, if actions can be listed. Else twins and an actor."""
    lists = not spec.actions.numbers and math.prod(spec.actions.groups) <= MOST_COMBINATIONS
    critic = critic or (
        WeightedCritic(members=1, layer_norm=True, dueling=True, combinations=lists)
        if lists or spec.discrete
        else WeightedCritic(layer_norm=True, pessimism=0.5)
    )
    if critic.lists_actions(spec):
        return critic, EpsilonGreedyPolicy(final_epsilon=0, decay_steps=1)
    return critic, TanhGaussianPolicy(layer_norm=True) if spec.actions.numbers else None


class PredictiveSAC(GuidedMethod):
    """SAC, or double DQN for a few discrete actions, on x_t = (s_t, clock, m_t) and with λ-returns.

    The critic and the predictions train the memory m, in one pass over whole trials. The settings that are
    not listed are ``ActorCriticMethod``'s, with the defaults of ``default.yaml`` where those need no budget.

    Args:
        encoder: A ``Memory``, or one with its own embedding; by default a ``CompactEncoder``.
        policy: By default greedy if the critic lists every action's value, and otherwise SAC's.
        critic: By default a ``WeightedCritic``. It lists the values of one Discrete choice, and those of
            several with up to 64 combinations. Otherwise it has two members.
        discount: γ. With ``auto`` it follows the length of trials, and how seldom they pay.
        batch_size: The steps encoded in one update, summed over the devices and rounded up to whole trials.
        learned_steps: The steps in one gradient step, summed over the devices.
        window_steps: Longer trials are learned in windows of this length; with ``auto``, 4,096.
        head_steps: More gradient steps in each update, for the critic and the policy alone. With ``auto``
            they learn from each encoded step about twice.
        return_lambda: λ, the share of the later rewards in a target, beside the critic's own values.
        prediction_weight: The weight of the predictions' losses.
        smoothness_weight: What a small change of the action from step to step costs the policy, in units of
            α. It grows to this over ``entropy_decay_steps``, while a tuned α's target entropy falls.
        exploration: With ``auto`` a greedy policy gets ``EpsilonZGreedy``. Any other has its own noise.
        critic_penalty: With ``auto`` a greedy policy gets ``AdvantageLearning`` with κ = 0.6. In a list,
            ``auto`` stands for that too.
        hidden_sizes: The layer widths of the policy and the critic; by default two of 128.
    """

    normalizer: RobustNormalizer
    discount: Any
    longest_episode: Tensor
    progress: Tensor
    clock_gain: Tensor
    normalizer_class, learns_in_bf16 = RobustNormalizer, True
    without_memory: ClassVar = {"encoder": "lightmeta.nn.NoMemory"}
    form_settings = ("encoder", "policy", "critic", "window_steps", "hidden_sizes")
    follows_budget: ClassVar[Any] = {
        "updates_per_step": budget.root_ratio,
        "hidden_sizes": budget.widths,
        "warmup_steps": budget.schedule,
    }

    def __init__(
        self,
        spec: Spec,
        *,
        encoder: HistoryEncoder | Memory | None = None,
        policy: Policy | None = None,
        critic: Critic | None = None,
        discount: float | Auto = "auto",
        batch_size: int = 1024,
        learned_steps: int = 256,
        window_steps: int | Auto = "auto",
        head_steps: int | Auto = "auto",
        return_lambda: float = 0.65,
        prediction_weight: float = 1.0,
        smoothness_weight: float = 10.0,
        exploration: Exploration | Auto | None = "auto",
        critic_penalty: CriticPenalty | Auto | list[CriticPenalty | Auto] | None = "auto",
        sampling: Sampling | None = PrioritizedSampling(recency=3.0, luck_weight=1.0),  # noqa: B008
        hidden_sizes: Sequence[int] | None = None,
        warmup_stickiness: float = 0.9,
        max_grad_norm: float | None = 1.0,
        target_rate: float = 0.5,
        temperature: float = 0.02,
        normalize_observations: bool = True,
        normalize_returns: bool = True,
        updates_per_step: float = 0.05,
        **kwargs: Any,
    ) -> None:
        if not isinstance(spec, Spec):
            raise ConfigError(f"spec must be a DataModule's spec, but is a {type(spec).__name__}.")
        window_steps = self._chosen("window_steps", WINDOW_STEPS) if window_steps == "auto" else window_steps
        checks.positive(batch_size=batch_size, learned_steps=learned_steps, window_steps=window_steps)
        checks.non_negative(prediction_weight=prediction_weight, smoothness_weight=smoothness_weight)
        checks.non_negative(head_steps=None if head_steps == "auto" else head_steps)
        checks.fraction(return_lambda=return_lambda)
        checks.instance_of(Critic, critic=critic)
        encoder = encoder or self._chosen("encoder", CompactEncoder())
        encoder = JoinedEncoder(memories=[encoder]) if isinstance(encoder, Memory) else encoder
        checks.instance_of(HistoryEncoder, encoder=encoder)
        seen = seen_spec(spec, kwargs.get("image_encoder"))
        if seen.memory_steps > window_steps:
            seen = replace(seen, episode_steps=window_steps, episodes_per_trial=1, open_ended=False)
        encoder, (its_critic, its_policy) = encoder.built(seen), default_heads(spec, critic)
        critic, policy = (
            critic or self._chosen("critic", its_critic),
            policy or self._chosen("policy", its_policy),
        )
        is_greedy = isinstance(policy, EpsilonGreedyPolicy)
        if exploration == "auto":
            exploration = self._chosen("exploration", EpsilonZGreedy() if is_greedy else None)
        named: Any = critic_penalty if isinstance(critic_penalty, list) else [critic_penalty]
        if "auto" in named:
            gaps = [AdvantageLearning(weight=0.6)] * is_greedy
            named = [part for each in named for part in (gaps if each == "auto" else [each])]
            critic_penalty = self._chosen("critic_penalty", named or None)
        hidden_sizes = self._chosen("hidden_sizes", (128, 128)) if hidden_sizes is None else hidden_sizes
        self.fixed_discount = None if discount == "auto" else discount
        super().__init__(
            spec,
            extra_features=Trunk.extra_features(encoder.size),
            policy=policy,
            critic=critic,
            critic_penalty=cast(Any, critic_penalty),
            discount=0.9 if discount == "auto" else discount,
            exploration=exploration,
            # Windows are drawn by weight too.
            sampling=sampling or PrioritizedSampling(),
            updates_per_step=updates_per_step,
            warmup_stickiness=warmup_stickiness,
            hidden_sizes=hidden_sizes,
            max_grad_norm=max_grad_norm,
            target_rate=target_rate,
            temperature=temperature,
            normalize_observations=normalize_observations,
            normalize_returns=normalize_returns,
            **kwargs,
        )
        self.encoder, self.summary_size, self.return_lambda = encoder, encoder.size, return_lambda
        self.batch_size, self.learned_steps, self.window_steps = batch_size, learned_steps, window_steps
        self.head_steps, self.smoothness_weight = head_steps, smoothness_weight
        if not spec.actions.numbers:
            refuse_unused(self, "on actions that hold no number", "smoothness_weight")
        self._add_predictors(prediction_weight, hidden_sizes)
        # At full size, the clock would let a critic learn its few trials by heart.
        numbers = {"discount": vars(self).pop("discount"), "progress": 0.0, "clock_gain": 0.2}
        for name, number in numbers.items():
            self.register_buffer(name, torch.tensor(float(number)))
        self.register_buffer("longest_episode", torch.zeros((), dtype=torch.long))

    def _add_predictors(self, weight: float, hidden_sizes: Sequence[int]) -> None:
        spec, size = self.spec, self.perception.size + Trunk.extra_features(self.summary_size)
        lists = not spec.actions.numbers and math.prod(spec.actions.groups) <= MOST_COMBINATIONS
        rewards = QCritic(members=1, layer_norm=True, combinations=lists)
        self.prediction_weight = weight
        self.reward_predictor = rewards.built(size, spec, hidden_sizes) if weight else None
        self.state_predictor = Forecast(size, spec) if weight and spec.vector_size else None
        self.task_predictor = (
            TaskGuess(self.summary_size, [64], spec.task_size) if weight and spec.task_size else None
        )

    # The algorithm.

    def update(self) -> Metrics:
        trials, clock = self._runs(self.replay)
        losses, metrics, known = self.trial_losses(trials, clock)
        self.targets.add(known, trials.valid)
        self.minimize(losses)
        for step in range(self._head_steps):
            batch = self.targets.sample(self.per_device(self.learned_steps))
            # The policy learns half as often as the critic, as in TD3.
            self.minimize(self.soft_losses(batch)[0] if step % 2 else self.critic_losses(batch))
        self.move_targets()
        return losses | metrics | {"discount": self.discount}

    def _runs(self, replay: PrioritizedReplay) -> tuple[Steps, Tensor]:
        length = min(replay.trial_steps, self.window_steps)
        return replay.sample_runs(
            self.per_device(max(LEAST_TRIALS, math.ceil(self.batch_size / length))), length
        )

    def trial_losses(
        self, trials: Steps, clock: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], Transitions]:
        """The losses and metrics on some of ``trials [trials, time]``, and every step with its target."""
        seen = self.perception.step_features(trials, self.normalizer, augment=True)
        summaries = self.encoder(seen)  # m_0 to m_T
        whole = self.trunk.transitions(trials, summaries, clock, longest=self.longest_episode, seen=seen)
        known = self.with_targets(whole, trials.valid)

        steps = spread_over(trials.valid.flatten(), self.per_device(self.learned_steps))
        at = steps // clock.shape[1], steps % clock.shape[1]
        features = whole.features.flatten(0, 1).index_select(0, steps)
        batch = known.map(itemgetter(at))._replace(features=features)
        losses, metrics = self.soft_losses(batch)
        losses |= self.prediction_losses(batch, trials, seen, *at)
        return losses | dict(self.auxiliary_losses(trials, summaries)), metrics, known

    @torch.no_grad()
    def with_targets(self, batch: Transitions, valid: Tensor) -> Transitions:
        """``batch [trials, time]``, with G_t = y_t + γ·c_{t+1}·(G_{t+1} - V(x_{t+1})) as each step's target.

        The trace c is λ, as in Peng's Q(λ). Where actions are listed it is λ·π(a|x), as in tree backup.
        """
        reward = self.normalizer.centred_reward(batch.reward, batch.terminated, self.discount)
        batch = batch.map(torch.Tensor.detach)._replace(reward=reward)
        target, mass = self.critic_target(batch)
        traces = self.return_lambda * pad(valid[:, 1:], (0, 1))
        if self.spec.discrete or not self.policy_learns:
            taken = combined(batch.action[:, 1:], self.spec.actions.groups).unsqueeze(-1)
            traces = traces * pad(
                (mass[:, :-1].unflatten(-1, (taken.shape[-2], -1)) * taken).sum((-2, -1)), (0, 1)
            )
        one_step, discounts = (target * mass).sum(-1), self.discount * (1 - batch.terminated)
        later = traced_returns(one_step, self.scaled_reward(batch), discounts, traces) - one_step
        target = self.penalties.lowered(target + later.unsqueeze(-1), self.target_critic, batch)
        if self.lagrangian:
            batch = batch._replace(
                cost_target=self.lagrangian.target(self.policy, batch, self.discount, traces)
            )
        return batch._replace(target=target, target_mass=mass)

    def critic_target(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """SAC's y. Entropy counts from its target, so that it pays neither for surviving nor for ending."""
        reward, alpha = self.scaled_reward(batch), self.temperature
        if self.log_temperature.requires_grad:
            entropy = self.wanted_entropy - self.unreachable_entropy(batch)
            reward = reward - self.discount * (1 - batch.terminated) * alpha * entropy
        return soft_target(self.policy, self.target_critic, alpha, batch, reward, self.discount)

    def critic_loss(self, batch: Transitions) -> Tensor:
        """J_Q = Σ_j mean (Q_j(x, a) - G)², which a ``WeightedCritic`` weighs by 1/σ²."""
        assert batch.target is not None and batch.target_mass is not None
        return self.critic.loss(batch.features, batch.action, batch.target, batch.target_mass)

    def soft_losses(self, batch: Transitions) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        losses, metrics = super().soft_losses(batch)
        if self.smoothness_weight and self.spec.actions.numbers:
            losses["smoothness_loss"] = self.smoothness_loss(batch)
        if self.leash and self.policy_learns:
            losses = self.guided(losses, batch, self.wanted_entropy)
        return losses, metrics

    def temperature_loss(self, entropy: Tensor) -> Tensor:
        return super().temperature_loss(entropy + self.target_entropy - self.wanted_entropy)

    def smoothness_loss(self, batch: Transitions) -> Tensor:
        """L_Δ = w·α·mean log(1 + |μ_i(x′) - μ_i(x)| / ε): dear for jitter, and cheap for a bold move.

        α is capped, and w grows with the square of the run's progress.
        """
        pairs = torch.stack([each[: math.ceil(len(each) / 4)] for each in batch.for_actor()])
        now, then = self.policy.act(pairs, deterministic=True)[..., : self.spec.actions.numbers]
        roughness = ((then - now).abs() / JITTER).log1p().mean()
        unit = self.temperature.clamp(max=MOST_SMOOTHNESS_UNIT)
        return self.smoothness_weight * self.progress.square() * unit * roughness

    def prediction_losses(
        self, batch: Transitions, trials: Steps, seen: StepFeatures, trial: Tensor, time: Tensor
    ) -> dict[str, Tensor]:
        """L_r, L_s and L_τ, which make m_t tell rewards, readings and the task; and L_m, which shrinks it."""
        if not self.reward_predictor:
            return {}
        features, summary = batch.features, batch.features[:, -self.summary_size :]
        reward = self.normalizer.reward_input(trials.reward[trial, time])
        # As a prior does, it counts for less with more trials, which are harder to learn by heart.
        cost = self.encoder.summary_cost / (1 + self.replay.trial_count / FEW_TRIALS)
        losses = {
            "reward_loss": self.reward_predictor.loss(
                features, batch.action, reward, torch.ones_like(reward)
            ),
            "summary_loss": cost * summary.square().sum(-1).mean(),
        }
        if self.state_predictor:
            losses["forecast_loss"] = self.state_predictor.loss(features, trials, seen, trial, time)
        if self.task_predictor:
            losses["task_guess_loss"] = self.task_predictor.loss(
                summary, self.normalizer.task(trials.task[trial, time])
            )
        return {name: PREDICTION_SCALE * self.prediction_weight * loss for name, loss in losses.items()}

    def scaled_reward(self, batch: Transitions) -> Tensor:
        """``with_targets`` has normalised it."""
        return self.reward_scale * batch.reward

    def remembered(self, replay: PrioritizedReplay, blur: float) -> Transitions:
        trials, clock = self._runs(replay)
        seen = self.perception.step_features(trials, self.normalizer, augment=True)
        noise = torch.randn_like(seen.action) + torch.randn_like(seen.action[:, :1])
        summaries = self.encoder(seen._replace(action=seen.action + blur * noise))
        whole = self.trunk.transitions(trials, summaries, clock, longest=self.longest_episode, seen=seen)
        assert whole.advice is not None
        advice = whole.advice.where(trials.valid.bool().unsqueeze(-1), torch.nan)
        return whole._replace(advice=advice).map(lambda column: column.flatten(0, 1))

    # What follows the data and the run.

    def update_statistics(self, trials: Steps) -> None:
        lengths = (episode_clock(trials.episode_start) + 1) * trials.valid.long()
        self.longest_episode.clamp_(min=self.gather_over_devices(lengths.max().view(1)).max())
        self._follow_trials()
        self.normalizer.count(int(self.sum_over_devices(trials.valid.sum())))
        super().update_statistics(trials)

    def _follow_trials(self) -> None:
        """Count the head steps from what every device knows, since each is a sum over all of them."""
        length = min(max(1, int(self.longest_episode)) * self.spec.episodes_per_trial, self.window_steps)
        encoded = length * max(LEAST_TRIALS, math.ceil(self.batch_size / length))
        usual = min(MOST_HEAD_STEPS, round(REUSE * encoded / self.learned_steps) - 1)
        self._head_steps = usual if self.head_steps == "auto" else self.head_steps

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        head_start = COMPETENT_PROGRESS * self.starts_competent
        self.progress.fill_(head_start + (1 - head_start) * min(1, self.env_steps / self.entropy_decay_steps))
        own = self.replay.sample_readings(self.per_device(READINGS), self.discount, self.longest_episode)
        readings = Readings(*map(self.gather_over_devices, own))
        episode = int(self.longest_episode) if self.spec.open_ended else self.spec.episode_steps
        wanted = horizon(readings.reward, episode * self.spec.episodes_per_trial)
        rate, steps = self.normalizer.rate, 1 / max(1 - float(self.discount), 1e-6)
        followed = 1 - 1 / (steps ** (1 - rate) * wanted**rate)
        self.discount.fill_(followed if self.fixed_discount is None else self.fixed_discount)
        self.normalizer.refit(readings, self.discount)
        self.take_lessons(trials)

    def default_target_entropy(self) -> float:
        return NUMBER_ENTROPY[1] * self.spec.actions.numbers + CHOICE_ENTROPY[1] * self._choice_entropy

    @property
    def scheduled_entropy(self) -> Tensor:
        """On its way down to ``target_entropy``."""
        first = NUMBER_ENTROPY[0] * self.spec.actions.numbers + CHOICE_ENTROPY[0] * self._choice_entropy
        return self.target_entropy + (first - self.default_target_entropy()) * (1 - self.progress)

    @property
    def wanted_entropy(self) -> Tensor:
        """H̄ now."""
        if (logged := self.logged_entropy) is not None:
            return self.spec.actions.numbers * logged + CHOICE_ENTROPY[1] * self._choice_entropy
        give = ENTROPY_GIVE * (math.log(USUAL_TEMPERATURE) - self.log_temperature.detach())
        return self.scheduled_entropy + self.spec.actions.numbers * give

    def choice_entropy_share(self) -> Tensor:
        number = NUMBER_ENTROPY[0] + (NUMBER_ENTROPY[1] - NUMBER_ENTROPY[0]) * self.progress
        return ((self.scheduled_entropy - number * self.spec.actions.numbers) / self._choice_entropy).clamp(
            0, 1
        )

    def uses_entropy_schedule(self) -> bool:
        return self.policy_learns or super().uses_entropy_schedule()

    def learning_rates(self) -> dict[str, float | None]:
        return super().learning_rates() | {"log_temperature": 3 * self.learning_rate}

    def create_stores(self) -> None:
        super().create_stores()
        self._follow_trials()
        longest = LEAST_TRIALS * min(self.spec.trial_steps, self.window_steps)
        self.targets = TargetCache(self.per_device(CACHED_BATCHES * self.batch_size) + longest, self.device)

    def task_readers(self) -> Sequence[str]:
        return (*super().task_readers(), "task_predictor")

    # Acting.

    @property
    def trunk(self) -> Trunk:
        return Trunk(
            self.spec, self.normalizer, self.perception, self.encoder, self.discount, self.clock_gain
        )

    def agent(self) -> Agent:
        return RecurrentAgent(self.policy, self.trunk)

    def collecting_agent(self) -> Agent:
        """Only half of the warm-up holds its actions. That finds a far goal, but throws a robot over."""
        if self.warmup_steps / 2 <= self.env_steps < self.warmup_steps and self.starts_at_random:
            return RandomAgent(self.spec)
        return super().collecting_agent()
