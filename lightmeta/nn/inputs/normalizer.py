"""Running statistics of observations and rewards. They are buffers, so they travel with the weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightmeta.nn.inputs.moments import RunningMoments
from lightmeta.nn.inputs.return_scale import ReturnScale, RewardScale
from lightmeta.spec import Experience, Spec, Steps, Transitions

# An image that is never brighter than this holds codes, or was taken in the dark.
DIM = 63
NUMBERS_AT_ONCE = 2**22


def scale_pixels(pixels: Tensor) -> Tensor:
    """From [0, 255] to [-1, 1]."""
    return pixels / 127.5 - 1


class StepFeatures(NamedTuple):
    """What steps reveal about the task, each ``[..., size]`` and on the scale that networks read.

    Attributes:
        action: As the env applied it, clipped to [-1, 1].
        reward: 0 if the spec hides it. ``Normalizer.with_reward`` puts it back.
        change: s′ - s on its own scale, which is where a task's dynamics show.
    """

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    change: Tensor


class Normalizer(nn.Module):
    """Turns raw steps into network inputs and learning rewards. What is switched off passes unchanged.

    Pixels always go to [-1, 1]: from [0, 255] or, if an image has always been dim, from its own range.

    Args:
        inputs: Standardise what networks read: observations, their changes, rewards as evidence, and tasks.
        returns: Divide the rewards that values learn from by the spread of the discounted return.
    """

    brightest: Tensor
    moments = RunningMoments

    def __init__(self, spec: Spec, *, inputs: bool, returns: bool, discount: float) -> None:
        super().__init__()
        self.vector_size, self.hides_reward = spec.vector_size, spec.hide_reward
        self.observations = self.moments(spec.vector_size) if inputs else None
        self.changes = self.moments(spec.vector_size, rare_events=True) if inputs else None
        self.rewards = self.moments(1, rare_events=True) if inputs else None
        self.tasks = RunningMoments(spec.task_size) if inputs else None
        self.returns: RewardScale | None = ReturnScale(discount, spec.episode_steps) if returns else None
        self.image_sizes = [field.size for field in spec.image_fields]
        if self.image_sizes:
            self.register_buffer("brightest", torch.zeros(sum(self.image_sizes)))

    def update(
        self,
        trials: Steps,
        sum_over_devices: Callable[[Tensor], Tensor],
        *,
        inputs: bool = True,
    ) -> None:
        """Take in the valid steps of ``trials [trials, time]``; without ``inputs``, only their returns."""
        valid = trials.valid.bool()
        if inputs and self.observations and self.changes and self.rewards and self.tasks:
            # In parts, of which every device has as many, so that a huge batch is never held in float64.
            parts = 1 + int(sum_over_devices(valid.sum())) * self.vector_size // NUMBERS_AT_ONCE
            for part in range(parts):
                steps = valid.nonzero()[part::parts].unbind(1)
                before, after = (
                    each[..., : self.vector_size][steps]
                    for each in (trials.observation, trials.next_observation)
                )
                self.observations.update(before, sum_over_devices)
                self.changes.update(after - before, sum_over_devices)
            self.rewards.update(trials.reward[valid].unsqueeze(-1), sum_over_devices)
            tasks = trials.task[:, 0]
            self.tasks.update(tasks[valid[:, 0] & tasks.isfinite().all(-1)], sum_over_devices)
        if inputs and self.image_sizes:
            self._follow_brightness(trials, sum_over_devices)
        if self.returns:
            self.returns.take_in(trials, sum_over_devices)

    def _follow_brightness(self, trials: Steps, sum_over_devices: Callable[[Tensor], Tensor]) -> None:
        pair = (
            each[..., self.vector_size :].amax((0, 1))
            for each in (trials.observation, trials.next_observation)
        )
        images = torch.maximum(*pair).split(self.image_sizes)
        for image, brightest in zip(images, self.brightest.split(self.image_sizes), strict=True):
            # The maximum over the devices, as the number of levels that any of them reached.
            reached = sum_over_devices((image.max() > torch.arange(255, device=image.device)).float())
            brightest.copy_(brightest.maximum((reached > 0).sum()))

    @property
    def pixel_unit(self) -> Tensor:
        """Half the range of each pixel."""
        return self.brightest.where((self.brightest > 0) & (self.brightest <= DIM), 255.0) / 2

    def pixels(self, pixels: Tensor) -> Tensor:
        """The images at the end of a raw observation, as a network should read them."""
        return pixels / self.pixel_unit - 1 if self.image_sizes else pixels

    def _scaled(
        self, values: Tensor, moments: RunningMoments | None, pixels: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if values.shape[-1] == self.vector_size:
            return moments(values) if moments else values
        numbers, rest = values.tensor_split([self.vector_size], -1)
        return torch.cat([self._scaled(numbers, moments, pixels), pixels(rest)], -1)

    def observation(self, observation: Tensor) -> Tensor:
        """``[..., observation_size]``, or its part before the pixels, as a network should read it."""
        return self._scaled(observation, self.observations, self.pixels)

    def reward_input(self, reward: Tensor) -> Tensor:
        """``reward [...]`` as evidence about the task, ``[..., 1]``."""
        return self.rewards(reward.unsqueeze(-1)) if self.rewards else reward.unsqueeze(-1)

    def task(self, task: Tensor) -> Tensor:
        """A true task's numbers ``[..., task_size]``, as a network should read them."""
        return self.tasks(task) if self.tasks else task

    def step_features(self, steps: Steps | Experience) -> StepFeatures:
        """Raw steps as an encoder or a decoder should read them."""
        change, reward = steps.next_observation - steps.observation, self.reward_input(steps.reward)
        return StepFeatures(
            observation=self.observation(steps.observation),
            action=steps.action.clamp(-1, 1),
            reward=torch.zeros_like(reward) if self.hides_reward else reward,
            next_observation=self.observation(steps.next_observation),
            change=self._scaled(change, self.changes, lambda pixels: pixels / self.pixel_unit),
        )

    def with_reward(self, seen: StepFeatures, steps: Steps) -> StepFeatures:
        """``seen``, with the reward of ``steps`` even if it is hidden: for a prediction's targets."""
        return seen._replace(reward=self.reward_input(steps.reward)) if self.hides_reward else seen

    def transitions(self, steps: Steps) -> Transitions:
        """Raw steps for a learner whose only features are the observation."""
        before, after = self.observation(steps.observation), self.observation(steps.next_observation)
        return Transitions.of(steps, before, after)

    def raw_observation(self, numbers: Tensor) -> Tensor:
        """The inverse of ``observation``, for the part before the pixels."""
        return self.observations.inverse(numbers) if self.observations else numbers

    def raw_change(self, change: Tensor) -> Tensor:
        """The raw s′ - s for the change of an ``StepFeatures``, before the pixels."""
        return self.changes.inverse(change) if self.changes else change

    def raw_reward(self, reward_input: Tensor) -> Tensor:
        """The inverse of ``reward_input``."""
        return (self.rewards.inverse(reward_input) if self.rewards else reward_input).squeeze(-1)

    def reward(self, reward: Tensor) -> Tensor:
        """``reward [...]`` as a value should learn from it. No offset that changes the task is taken off."""
        return self.returns(reward) if self.returns else reward
