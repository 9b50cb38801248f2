"""Starting from what the user has: clone it, fit the critic, and then improve on it without leaving it."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightmeta.agents import Agent
from lightmeta.agents.exploration import DisturbedAgent
from lightmeta.errors import CheckpointError
from lightmeta.methods.advising import Teacher
from lightmeta.methods.base import Metrics
from lightmeta.methods.controllers import ControllerAgent, UserController
from lightmeta.methods.sac import ActorCriticMethod
from lightmeta.nn import Guidance
from lightmeta.nn.critics.lagrangian import penalized
from lightmeta.nn.policies.guidance import (
    action_slope,
    advised_mean,
    choice_misses,
    critic_error,
    squared_misses,
    value_misses,
)
from lightmeta.nn.policies.head import masking
from lightmeta.replay.priorities import PrioritizedReplay
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps, Transitions

# The steps of `clone` for each update: for a controller, and for logs whose noise is below the third. They
# fade out up to twice that, since noise blurs the past actions by itself.
CONTROLLER_CLONES, LOG_CLONES, NARROW = 6, 2, 0.03
# The controller itself acts for this share of its cloning, against a load of this size that jumps so often.
DRIVEN_SHARE, LOAD, LOAD_STEPS = 0.4, 0.1, 15
# A trial gives up to so many lessons, and all of them hold at most so many readings.
MOST_COPIES, MOST_READINGS = 16, 2**24
# The noise on the past actions that a clone remembers. It would copy them, and so add up its own errors.
ACTION_BLUR = 0.2
# The advice's weight in the memory, beside the other losses; and within it, that of the policy's noise.
ADVICE_SCALE, NOISE_WEIGHT = 4.0, 0.05
# A run of so many steps takes as many to leave its advice. Four times the steps take twice as many.
# A critic soon knows short trials, so the steps are those of at most so many trials.
FADE_STEPS, FADE_TRIALS = 40_000, 800
# A trained agent begins so far through the decay of its learning rates.
TRAINED_HEAD_START = 0.7
# The effect of the logs' noise on a value, as a share of the critic's error, from which on t holds in full.
CLEAR_SIGNAL = 0.27
# A smaller miss counts by its square. The policy's own noise on logs is no smaller.
LEAST_MISS = 0.01


class Leash:
    """What an update reads of the run's guidance, on the device.

    Attributes:
        least_trust: The least t.
        reach: The distance from the advice that t should allow.
        weight: That of advice on choices, which have no distance.
        miss: The running distance from the advice.
    """

    def __init__(self, device: torch.device) -> None:
        numbers = (torch.tensor(each, device=device) for each in (0.0, 0.0, 1.0, 0.1))
        self.least_trust, self.reach, self.weight, self.miss = numbers

    def state_dict(self) -> dict[str, Any]:
        return {name: float(number) for name, number in vars(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, number in vars(self).items():
            number.fill_(state[name])


class GuidedMethod(ActorCriticMethod):
    """An actor-critic method that keeps near its advice, in a run that has any.

    Args:
        guidance: How near. With null, logs and checkpoints are learned from as any steps are.
    """

    replay: PrioritizedReplay
    takes_demonstrations = takes_constraints = True
    _controller: UserController | None = None
    leash: Leash | None = None
    teacher: Teacher | None = None

    def __init__(self, spec: Spec, *, guidance: Guidance | None = Guidance(), **kwargs: Any) -> None:  # noqa: B008
        super().__init__(spec, **kwargs)
        checks.instance_of(Guidance, guidance=guidance)
        self._guidance: Any = guidance and guidance.built()

    def remembered(self, replay: PrioritizedReplay, blur: float) -> Transitions:
        """``[n]`` steps of ``replay``, whose memory has read their past actions with this much noise."""
        raise NotImplementedError

    # The losses.

    def clone(self) -> Metrics:
        """A step of behaviour cloning through the memory, as in DAgger (Ross et al., 2011)."""
        batch = self.remembered(self.lessons if self._controller else self.replay, ACTION_BLUR)
        misses = self.choice_misses(batch) if self.spec.actions.groups else torch.zeros_like(batch.reward)
        if self.spec.actions.numbers:
            misses = misses + (squared_misses(self._best(batch), batch, self.spec) + LEAST_MISS**2).sqrt()
        self.minimize(loss := ADVICE_SCALE * advised_mean(misses, batch))
        return {"clone_loss": loss}

    def choice_misses(self, batch: Transitions) -> Tensor:
        if self.policy_learns:
            return choice_misses(self.policy, batch, self.spec)
        return value_misses(penalized(self.critic, self.lagrangian), batch, self.spec)

    def critic_losses(self, batch: Transitions) -> dict[str, Tensor]:
        losses = super().critic_losses(batch)
        return losses if self.policy_learns else losses | self._choice_advice(batch)

    def guided(self, losses: dict[str, Tensor], batch: Transitions, entropy: Tensor) -> dict[str, Tensor]:
        """``losses``, with those of the policy as ``Guidance`` has them. Past t = 1, advice fades instead.

        ``entropy`` is the one that the policy should have.
        """
        losses, numbers = losses | self._choice_advice(batch), self.spec.actions.numbers
        if not (self.leash and numbers):
            return losses
        best, half = (
            self._best(batch),
            batch.map(lambda column: column[: math.ceil(len(column) / 2)].detach()),
        )
        miss = (advised_mean(squared_misses(best, batch, self.spec), batch) + 1e-6).sqrt()
        self.leash.miss.lerp_(miss.detach().float(), 0.02)
        critic = penalized(self.critic, self.lagrangian)
        slope = numbers * action_slope(critic, half.features, best[: len(half.reward)], self.spec) + 1e-6
        trust = (self.leash.reach / self.leash.miss).clamp(min=self.leash.least_trust)
        if self._logged_share == 1:
            # No simulator corrects a critic that takes its own errors for the effect of an action.
            signal = slope * self.leash.miss / critic_error(self.critic, half)
            trust = trust * (signal / CLEAR_SIGNAL).clamp(max=1).pow(3)
        for name in ("actor_loss", "smoothness_loss", "action_change_loss"):
            if name in losses:
                losses[name] = ADVICE_SCALE * trust.clamp(max=1) * losses[name] / slope
        if "temperature_loss" in losses:
            losses["temperature_loss"] = (trust > 0) * losses["temperature_loss"]
        hold = ADVICE_SCALE / trust.clamp(min=1)
        # Without trust, nothing else would set the policy's noise.
        own = self.policy(half.features, **masking(half.mask))
        noise = NOISE_WEIGHT * (own.entropy() - entropy).square().mean() / numbers
        return losses | {"advice_loss": hold * miss, "noise_loss": hold * noise}

    def _choice_advice(self, batch: Transitions) -> dict[str, Tensor]:
        if not (self.leash and self.spec.actions.groups):
            return {}
        return {"choice_advice_loss": self.leash.weight * advised_mean(self.choice_misses(batch), batch)}

    def _best(self, batch: Transitions) -> Tensor:
        return self.policy.act(batch.features, deterministic=True, **masking(batch.mask))

    @property
    def logged_entropy(self) -> Tensor | None:
        """On logs alone: each number's, at half of their noise, so that targets rest on logged actions."""
        if not (self.leash and self._logged_share == 1):
            return None
        return (self.leash.miss / 2).clamp(min=LEAST_MISS).log() + math.log(2 * math.pi * math.e) / 2

    # The stages of a run.

    def start_from_controller(self, controller: str | Callable[..., Any]) -> None:
        if not self._guidance:
            super().start_from_controller(controller)
        self._controller = UserController(controller, "init_from")

    def _as_agent(self, controller: UserController) -> Agent:
        data = getattr(self.trainer, "datamodule", None)
        return ControllerAgent(controller, getattr(data, "untold_spaces", self.spec))

    @property
    def clones_controller(self) -> bool:  # type: ignore[override]
        return bool(self._controller and self.env_steps < self._guidance.clone_steps)

    @property
    def takes_stretches(self) -> bool:  # type: ignore[override]
        # A controller's own state cannot be stored.
        return not self.clones_controller

    @property
    def starts_at_random(self) -> bool:
        return super().starts_at_random and not self.leash

    @property
    def starts_competent(self) -> bool:
        """Whether the run has guidance that it need not explore to reach."""
        return bool(self.leash and (self.teacher or self._logged_share == 1))

    def create_stores(self) -> None:
        self._logged_share = getattr(getattr(self.trainer, "datamodule", None), "logged_share", 0)
        if self._run.guide is None:
            given = {
                "controller": self._controller,
                "checkpoint": self.starts_trained,
                "logs": self._logged_share,
            }
            self._run.guide = next((name for name, each in given.items() if each and self._guidance), "")
        if (self._run.guide == "controller") != bool(self._controller):
            raise CheckpointError("A run goes on as it began: with init_from a controller, or without.")
        if not self._run.guide:
            super().create_stores()
            return
        self.leash = Leash(self.device)
        self.replay = self.new_replay(self.replay_capacity, PrioritizedReplay, advised=True)
        if self._controller:
            self.teacher = Teacher(self._as_agent(self._controller))
            steps = self._guidance.clone_steps + self.spec.trial_steps
            self._copies = min(max(1, MOST_READINGS // (steps * self.spec.observation_size)), MOST_COPIES)
            self.lessons = self.new_replay(self._copies * steps, PrioritizedReplay, advised=True)
        elif self.starts_trained and self._logged_share < 1:
            self.teacher = Teacher(*copy.deepcopy((self.agent(), self.critic)))

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        if self.leash:
            self._slacken(self.leash)
            advice = torch.full_like(trials.action, torch.nan) if trials.advice is None else trials.advice
            if self.teacher and self.leash.weight:
                taught = self.teacher.advice(trials)
                advice = taught if self._controller else advice.where(advice.isfinite(), taught)
            trials = replace(trials, advice=advice)
        super().take_in(trials, task_ids)

    def take_lessons(self, trials: Steps) -> None:
        """From the controller, if it is being cloned. The normaliser must have seen these ``trials``."""
        if self.teacher and self._controller and (self.clones_controller or not len(self.lessons)):
            lessons = self.teacher.lessons(trials, self._copies, self.normalizer)
            self.lessons.add(lessons, torch.full((len(lessons.valid),), -1))

    def _slacken(self, leash: Leash) -> None:
        start = max(self.warmup_steps, self._guidance.clone_steps * bool(self._controller))
        fade = min(FADE_STEPS, FADE_TRIALS * self.spec.trial_steps)
        gone = (self.env_steps - start) / math.sqrt(fade * self.entropy_decay_steps)
        share = 0 if self._logged_share == 1 else min(max(gone, 0), 1)
        leash.least_trust.fill_(self._guidance.trust * bool(gone > 0 and self._logged_share))
        # Slowly at first: on a slow plant, the critic's slope misleads for thousands of steps.
        leash.reach.fill_(self._guidance.reach * 2 * share**2 / max(1 - share, 1e-6))
        leash.weight.fill_(1 - share)

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        if not self.leash or self.starts_trained:
            return super().plan_updates(new_steps, new_trials)
        due, before = self.updates_due(new_steps, self.updates_per_step), self.env_steps - new_steps
        if self._controller:
            clones = CONTROLLER_CLONES * (before < self._guidance.clone_steps)
        else:
            miss = float(self.gather_over_devices(self.leash.miss.view(1)).mean())
            clones = round(LOG_CLONES * min(max(2 - miss / NARROW, 0), 1)) * (self._logged_share == 1)
        return {"update": due, "clone": clones * due}

    def decay_progress(self, steps: int) -> float:
        head_start = TRAINED_HEAD_START * bool(self.leash and self.starts_trained)
        return head_start + (1 - head_start) * super().decay_progress(steps)

    def collecting_agent(self) -> Agent:
        if self._controller and self.env_steps < DRIVEN_SHARE * self._guidance.clone_steps:
            return DisturbedAgent(self._as_agent(self._controller), self.spec, LOAD, LOAD_STEPS)
        return super().collecting_agent()
