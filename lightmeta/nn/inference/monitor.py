"""Telling when a plant is unlike those of training, from the errors of one-step predictions.

It is a bank of models, as in multiple-model adaptive estimation (Magill, 1965). Each is one plant that was
met in training, and Bayes' rule weighs them. A network that had to infer the plant would extrapolate, and so
explain away the very plants that it should find.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, silu

from lightmeta.spec import Experience

# Student's t with so many degrees of freedom, so that one glitch does not rule a plant out.
FREEDOM = 6.0
# Of a reading's usual change. Without it, a simulator without noise would explain no real plant.
LEAST_SCALE = 0.02
# What a step leaves of the evidence for each plant, and of the running errors.
EVIDENCE_KEPT, ERRORS_KEPT = 0.9, 0.9
# No error counts for more deviations, so that the flag clears soon after any fault.
MOST_ERROR = 6.0
# A noisy reading that has kept its value for so many steps is stuck.
STUCK_STEPS = 8


class Watch(NamedTuple):
    """A monitor's memory of each row, ``[batch, size]`` each. Zeros begin a trial.

    Attributes:
        past: The episode's latest actions and changes.
        evidence: Each plant's fading log-likelihood.
        errors: The running mean of each outcome's error in deviations, and then that of its square.
        repeats: For how many steps each outcome has been exactly 0.
    """

    past: Tensor
    evidence: Tensor
    errors: Tensor
    repeats: Tensor


def predicted(layers: Sequence[Tensor], inputs: Tensor, outcomes: int) -> tuple[Tensor, Tensor]:
    """For ``inputs [n, size]``: the ``basis [n, code_size, outcomes]``, and the ``scale [n, 1, outcomes]``.

    A plant's code times the basis is its prediction. ``layers`` are weights and biases in turn.
    """
    *hidden, last = zip(layers[::2], layers[1::2], strict=True)
    for weight, bias in hidden:
        inputs = silu(linear(inputs, weight, bias))
    outputs = linear(inputs, *last).unflatten(1, (-1, outcomes))
    log_scale, basis = outputs.split([1, outputs.shape[1] - 1], 1)
    return basis, log_scale.clamp(max=2).exp() + LEAST_SCALE


def log_likelihood(errors: Tensor) -> Tensor:
    """Of ``errors`` in units of their scale, but for a constant."""
    return -(FREEDOM + 1) / 2 * (FREEDOM + errors * errors).log()


@dataclass(frozen=True, kw_only=True)
class Monitor:
    """Follows the errors of the bank's prediction of each step's outcomes: Δs, and any reward that is read.

    It is plain tensors on the CPU, which ``fit_monitor`` makes.

    Attributes:
        low: With ``high``, the range of (s, a) in training. ``centre`` and ``gain`` standardise that.
        shift: The columns of (1, a, Δs, past) that make up the next past.
        codes: ``[plants, code_size]``.
        unit: One over the threshold of each running error.
        noisy: 1 for each outcome that is hardly ever 0.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    gain: Tensor
    outcome_centre: Tensor
    outcome_gain: Tensor
    shift: Tensor
    layers: list[Tensor]
    codes: Tensor
    unit: Tensor
    noisy: Tensor
    readings: int

    def initial_state(self, batch_size: int) -> Watch:
        sizes = len(self.shift), len(self.codes), len(self.unit), len(self.noisy)
        return Watch(*(torch.zeros(batch_size, size) for size in sizes))

    def start_episode(self, watch: Watch, starts: Tensor) -> Watch:
        """Where ``starts [batch]`` is true, nothing is under way."""
        return watch._replace(past=watch.past.masked_fill(starts.unsqueeze(1), 0))

    def read(self, step: Experience) -> tuple[Tensor, Tensor, Tensor]:
        """Of raw steps: s and a for the network, and the outcomes, both in their own units and scaled."""
        before, after = step.observation, step.next_observation
        if before.shape[-1] > self.readings:
            before, after = before[..., : self.readings], after[..., : self.readings]
        # Beyond the readings of training, it predicts as at their edge, and so errs.
        inputs = torch.cat([before, step.action], -1).maximum(self.low).minimum(self.high)
        raw = after - before
        raw = torch.cat([raw, step.reward.unsqueeze(-1)], -1) if len(self.noisy) > self.readings else raw
        return (inputs - self.centre) * self.gain, raw, (raw - self.outcome_centre) * self.outcome_gain

    def following(self, past: Tensor, action: Tensor, outcome: Tensor) -> Tensor:
        """The ``past [batch, size]`` after one more step."""
        columns = torch.cat([pad(action, (1, 0), value=1.0), outcome, past], 1)
        return columns.index_select(1, self.shift).clamp(-10, 10)

    def observe(self, watch: Watch, step: Experience, sound: Tensor) -> Watch:
        """The memory after a raw ``step``. One that is not ``sound [batch]`` counts as foreseen."""
        inputs, raw, outcome = self.read(step)
        basis, scale = predicted(self.layers, torch.cat([inputs, watch.past], 1), len(self.noisy))
        means, weights = self.codes @ basis, watch.evidence.softmax(1).unsqueeze(1)
        mean = weights @ means
        outcome, apart = outcome.unsqueeze(1).where(sound.view(-1, 1, 1), mean), means - mean
        spread = (scale * scale + weights @ (apart * apart)).sqrt()
        error = ((outcome - mean) / spread).clamp(-MOST_ERROR, MOST_ERROR).squeeze(1)
        misses = ((outcome - means) / scale).clamp(-1e3, 1e3)
        return Watch(
            self.following(watch.past, step.action, outcome.squeeze(1)),
            EVIDENCE_KEPT * watch.evidence + log_likelihood(misses).sum(2) * sound.unsqueeze(1),
            ERRORS_KEPT * watch.errors + torch.cat([error, error * error], 1),
            (watch.repeats + self.noisy) * ((raw == 0) & sound.unsqueeze(1)),
        )

    def out_of_range(self, watch: Watch) -> Tensor:
        """``[batch]``: whether a running error has passed its threshold, or a reading is stuck."""
        return torch.cat([(watch.errors * self.unit).abs(), watch.repeats / STUCK_STEPS], 1).amax(1) >= 1
