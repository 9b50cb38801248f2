"""Skew-Fit (Pong et al., 2020), which without skew is RIG (Nair et al., 2018)."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from lightmeta.agents.latent_goals import GoalSettingAgent, LatentGoalAgent
from lightmeta.errors import ConfigError
from lightmeta.functional.choices import combined
from lightmeta.functional.likelihood import (
    ESTIMATORS,
    Estimator,
    draw_by_weight,
    neighbour_counts,
    skewed_weights,
)
from lightmeta.methods.base import Metrics
from lightmeta.methods.sac import ActorCriticMethod
from lightmeta.nn import FlatPixels, FrameVAE
from lightmeta.nn.inputs.goal_space import state_fields
from lightmeta.nn.policies.head import masking
from lightmeta.replay.working_set import WorkingSet
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps, Transitions

# A CPU takes longer to map the memory of a larger temporary tensor than to fill it.
PART_NUMBERS = 2**20


def in_parts(rows: Tensor, numbers_per_row: int) -> tuple[Tensor, ...]:
    return rows.split(max(1, PART_NUMBERS // numbers_per_row)) if rows.is_cpu else (rows,)


class SkewFit(ActorCriticMethod):
    """Sets itself goals that its VAE finds rare, and learns by SAC to reach them, for the reward -‖z′ - z_g‖.

    It reads no reward of the env's, and only evaluation reads the env's goals. Replay holds raw frames, and
    each round weighs and encodes a fresh draw of them.

    Args:
        vae: The model of ``achieved_goal``; by default a ``FrameVAE``.
        skew: α, from -1 to 0. Goals and the VAE's batches are drawn with weights p̂(x)^α.
        neighbour_radius: If set, a frame's p̂(x) is also multiplied by the number of weighted frames whose
            codes lie this near to its own. The VAE alone hardly tells a rare frame from a common one.
        goals: Draw goals from those weighted frames of ``replay``, or from the VAE's ``prior``.
        wander_steps: The last steps of each training episode are random, and so lead beyond its goal.
        max_distance: Caps the latent distance in the reward, so that a detour costs no more than waiting.
        octaves: Networks also read sines and cosines of z and z_g, at this many frequencies. That lets
            values jump across a thin wall.
        estimator: How log p̂(x) is estimated.
        likelihood_samples: The samples of z in that estimate.
        weighted_frames: The frames that a round weighs, summed over the devices.
        future_share: The share of an update's goals that are later states of the episode. The rest are drawn.
        goal_draws: Most drawn goals are the nearest of so many. Hindsight offers only reached goals,
            so without these the critic seldom meets one that is near but behind a wall.
        imitation_weight: For hindsight goals, the actor is also drawn to the actions that led there.
        encoded_episodes: The episodes that a round's RL updates draw from, summed over the devices.
        skewed_share: The share of those that are drawn by the weights too, for the ways to rare frames.
        batch_size: The steps in one RL update, summed over the devices.
        vae_learning_rate: The VAE's own rate.
        vae_batch_size: The frames or windows in one VAE update, summed over the devices.
        vae_updates_per_step: VAE updates for each environment step, the warm-up's included.
    """

    encoded: WorkingSet
    weighted: WorkingSet

    def __init__(
        self,
        spec: Spec,
        *,
        vae: FrameVAE | None = None,
        skew: float = -1.0,
        neighbour_radius: float | None = None,
        goals: Literal["replay", "prior"] = "replay",
        wander_steps: int = 0,
        max_distance: float | None = None,
        octaves: int = 0,
        estimator: Estimator = "importance",
        likelihood_samples: int = 10,
        weighted_frames: int = 1024,
        future_share: float = 0.5,
        goal_draws: int = 1,
        imitation_weight: float = 0.0,
        encoded_episodes: int = 128,
        skewed_share: float = 0.0,
        batch_size: int = 256,
        vae_learning_rate: float | None = None,
        vae_batch_size: int = 64,
        vae_updates_per_step: float = 0.05,
        **kwargs: Any,
    ) -> None:
        spec.require_goals("SkewFit")
        checks.instance_of(FrameVAE, vae=vae)
        checks.one_of(["replay", "prior"], goals=goals)
        checks.one_of(ESTIMATORS, estimator=estimator)
        checks.positive(likelihood_samples=likelihood_samples, weighted_frames=weighted_frames)
        checks.positive(encoded_episodes=encoded_episodes, batch_size=batch_size, max_distance=max_distance)
        checks.positive(vae_learning_rate=vae_learning_rate, vae_batch_size=vae_batch_size)
        checks.positive(neighbour_radius=neighbour_radius, goal_draws=goal_draws)
        checks.non_negative(
            vae_updates_per_step=vae_updates_per_step, wander_steps=wander_steps, octaves=octaves
        )
        checks.non_negative(imitation_weight=imitation_weight)
        checks.fraction(future_share=future_share, skewed_share=skewed_share)
        if not -1 <= skew <= 0:
            raise ConfigError(f"skew must be between -1 and 0, but is {skew}.")
        if wander_steps >= spec.episode_steps:
            raise ConfigError(
                f"wander_steps must be fewer than an episode's {spec.episode_steps}, but is {wander_steps}."
            )
        vae = vae or self._chosen("vae", FrameVAE())
        codes = vae.context_size + (3 + 4 * octaves) * vae.latent_size
        super().__init__(
            spec, extra_features=codes, image_encoder=FlatPixels(), normalize_returns=False, **kwargs
        )
        self.vae, self.columns = vae.built(spec.field("achieved_goal")), spec.columns("achieved_goal")
        self.skew, self.goals, self.future_share, self.max_distance = skew, goals, future_share, max_distance
        self.estimator, self.likelihood_samples, self.batch_size = estimator, likelihood_samples, batch_size
        self.weighted_frames, self.encoded_episodes = weighted_frames, encoded_episodes
        self.skewed_share, self.imitation_weight = skewed_share, imitation_weight
        self.neighbour_radius, self.goal_draws = neighbour_radius, goal_draws
        self.vae_learning_rate, self.vae_batch_size = vae_learning_rate, vae_batch_size
        self.vae_updates_per_step, self.wander_steps, self.octaves = (
            vae_updates_per_step,
            wander_steps,
            octaves,
        )

    def perceived_size(self) -> int:
        """Goals and images are read through the VAE alone."""
        return sum(field.size for field in state_fields(self.spec))

    def agent(self) -> LatentGoalAgent:
        return LatentGoalAgent(self.spec, self.vae, self.policy, self.normalizer, self.octaves)

    def exploring_agent(self) -> GoalSettingAgent:
        drawn = self.goals == "replay" and "code" in self.weighted
        proposals = (self.weighted["code"], self.weighted["weight"]) if drawn else None
        return GoalSettingAgent(self.agent(), proposals, self.wander_steps)

    def learning_rates(self) -> dict[str, float | None]:
        return super().learning_rates() | {"vae": self.vae_learning_rate}

    def create_stores(self) -> None:
        super().create_stores()
        self.encoded, self.weighted = WorkingSet(self.device), WorkingSet(self.device)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        self.vae.take_in(trials, self.columns, self.sum_over_devices)
        super().take_in(trials, task_ids)
        self.weigh_frames()
        if self.env_steps > self.warmup_steps:
            self.encode_episodes()

    def weigh_frames(self) -> None:
        """Draw frames from replay, and give each the weight softmax(α log p̂(x)), with any neighbours in p̂."""
        places = self.replay.sample_places(self.per_device(self.weighted_frames))
        windows, first = self.replay.windows_up_to(places, self.vae.window_steps)
        frames = windows.next_observation[..., self.columns]
        first_frame = first.observation[..., self.columns]
        context, last = self.vae.context(first_frame), frames[:, -1]
        estimate = partial(self.vae.log_likelihood, samples=self.likelihood_samples, estimator=self.estimator)
        parts = (in_parts(each, self.likelihood_samples * last.shape[-1]) for each in (last, context))
        log_density = torch.cat([*map(estimate, *parts)])
        code = self.vae.codes(frames[:, -1:], context)[0][:, 0]
        if self.neighbour_radius:
            log_density = log_density + neighbour_counts(code, self.neighbour_radius).log()
        # An untrained density would put all the weight on a few frames.
        weight = skewed_weights(log_density, self.skew if self.env_steps > self.warmup_steps else 0)
        seen = {"place": places, "frames": frames, "first_frame": first_frame}
        self.weighted.fill(seen | {"code": code, "weight": weight})

    def sample_episodes(self) -> Iterator[Steps]:
        """Parts ``[episodes, time]``: ``skewed_share`` by the weight of a frame, and the rest uniformly."""
        count = self.per_device(self.encoded_episodes)
        skewed = round(self.skewed_share * count)
        rare = draw_by_weight(self.weighted["weight"], torch.rand(skewed, device=self.device))
        places = torch.cat([self.weighted["place"][rare], self.replay.sample_places(count - skewed)])
        numbers = self.replay.episode_steps * self.spec.observation_size
        return map(self.replay.episodes_around, in_parts(places, numbers))

    def encode_episodes(self) -> None:
        """Draw episodes from replay, and put the current VAE's codes in place of their frames."""
        parts = [self._with_codes(episodes) for episodes in self.sample_episodes()]
        rows = {name: torch.cat([part[name] for part in parts]).flatten(0, 1) for name in parts[0]}
        valid = rows.pop("valid")
        self.encoded.fill(rows | {"row": torch.arange(len(valid), device=self.device)}, usable=valid)

    def _with_codes(self, episodes: Steps) -> dict[str, Tensor]:
        agent = self.agent()
        first_frame = episodes.observation[:, :1, self.columns]
        frames = torch.cat([first_frame, episodes.next_observation[..., self.columns]], 1)
        context = self.vae.context(frames[:, 0])
        codes, _ = self.vae.codes(frames, context)
        time = torch.arange(episodes.valid.shape[1], device=self.device)
        return {
            "numbers": agent.numbers(episodes.observation),
            "next_numbers": agent.numbers(episodes.next_observation),
            "context": context.unsqueeze(1).expand(-1, len(time), -1),
            "code": codes[:, :-1],
            "next_code": codes[:, 1:],
            "action": episodes.action,
            "valid": episodes.valid,
            "steps_left": episodes.valid.sum(1, keepdim=True) - time,
        } | {name: each for name, each in episodes.columns().items() if name.endswith("action_mask")}

    def sample_batch(self) -> Transitions:
        """Encoded steps with new goals and their rewards. Those ``in_hindsight`` come first."""
        steps, agent = self.encoded.next_minibatch(self.per_device(self.batch_size)), self.exploring_agent()
        later = steps["row"] + (torch.rand_like(steps["steps_left"]) * steps["steps_left"]).long()
        proposed = self.drawn_goals(steps["code"], agent)
        goal = self.encoded["next_code"][later].where(self.in_hindsight(later).unsqueeze(1), proposed)
        reward = -(steps["next_code"] - goal).norm(dim=-1).clamp(max=self.max_distance or math.inf)
        before = agent.joined(steps["numbers"], steps["context"], steps["code"], goal)
        after = agent.joined(steps["next_numbers"], steps["context"], steps["next_code"], goal)
        masks = steps.get("action_mask"), steps.get("next_action_mask")
        terminated = torch.zeros_like(reward)  # No goal ends an episode.
        return Transitions(before, steps["action"], reward, after, terminated, *masks)

    def drawn_goals(self, code: Tensor, agent: GoalSettingAgent) -> Tensor:
        """For two in three of ``code [steps, latent]`` the nearest of ``goal_draws``; else the first."""
        noise = torch.randn_like(code.repeat(self.goal_draws, 1))
        goals, rows = agent.propose(noise).view(-1, *code.shape), torch.arange(len(code), device=code.device)
        nearest = (goals - code).norm(dim=-1).argmin(0) * (rows % 3 > 0)
        return goals[nearest, rows]

    def in_hindsight(self, rows: Tensor) -> Tensor:
        """Which of a batch's ``rows [steps]`` have a later state of their episode as their goal."""
        return torch.arange(len(rows), device=rows.device) < round(self.future_share * len(rows))

    def imitation_loss(self, batch: Transitions) -> Tensor:
        """w·mean ‖ã - a‖² for ã ~ π(·|z, z_g), counting only the steps on the way to their goal."""
        # A step that changed nothing, as against a wall, was no part of the way.
        moved = (batch.next_features - batch.features).norm(dim=-1) > 1e-4
        on_the_way = self.in_hindsight(moved) & moved
        choices = self.policy(batch.features, **masking(batch.mask))
        if choices.actions is None:
            gaps = 2 - 2 * combined(batch.action, self.spec.actions.groups)
        else:
            gaps = (choices.actions - batch.action.unsqueeze(-2)).square().sum(-1)
        return self.imitation_weight * (on_the_way * (choices.weight * gaps).sum(-1)).mean()

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        vae_updates = self.updates_due(new_steps, self.vae_updates_per_step)
        return super().plan_updates(new_steps, new_trials) | {"update_vae": vae_updates}

    def update(self) -> Metrics:
        batch = self.sample_batch()
        losses = {"imitation_loss": self.imitation_loss(batch)} if self.imitation_weight else {}
        return self.learn(batch, **losses)

    def update_vae(self) -> Metrics:
        weight = self.weighted["weight"]
        rows = draw_by_weight(weight, torch.rand(self.per_device(self.vae_batch_size), device=self.device))
        losses = self.vae.losses(self.weighted["frames"][rows], self.weighted["first_frame"][rows])
        self.minimize(losses)
        return losses | {"effective_sample_size": 1 / weight.square().sum()}
