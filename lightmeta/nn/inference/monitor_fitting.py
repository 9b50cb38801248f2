"""Fitting a ``Monitor`` to training trials, and setting its thresholds on others."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightmeta.nn.inference.monitor import (
    ERRORS_KEPT,
    STUCK_STEPS,
    Monitor,
    Watch,
    log_likelihood,
    predicted,
)
from lightmeta.spec import Experience, Spec, Steps

# The past actions that a prediction reads, which bounds the dead time that it can follow.
ACTION_LAGS = 12
WIDTH, CODE_SIZE, CODE_NOISE = 64, 4, 0.1
# The bank predicts at most so many numbers in a step.
MOST_PLANTS, MOST_PREDICTIONS = 256, 2048
BATCH, MOST_UPDATES, STEPS_PER_UPDATE, RATE = 256, 4000, 10, 5e-3
MOST_STEPS = 50_000
# Fewer updates do not repay a recording.
LEAST_REPLAYS = 200
# The share of trials in range that should ever raise the flag.
FALSE_ALARMS = 0.02


Step = Callable[[], object]


def fit_monitor(spec: Spec, trials: Steps, env_steps: int, repeated: Callable[[Step], Step]) -> Monitor:
    """The plants of the latest ``trials [trials, time]``. It has yet to be ``calibrated``.

    Its effort follows the ``env_steps`` of the run. ``repeated`` makes a gradient step cheap to repeat.
    """
    kept = (trials.valid.sum(1).flip(0).cumsum(0) <= MOST_STEPS).sum().clamp(min=1)
    trials = trials[-int(kept) :]
    valid = trials.valid.bool()
    monitor = _scaled_for(spec, trials[valid])
    inputs, raw, outcome = monitor.read(_experience(trials))
    past, pasts = monitor.initial_state(len(valid)).past, []
    for time in range(valid.shape[1]):
        pasts.append(past := past * (1 - trials.episode_start[:, time, None]))
        past = monitor.following(past, trials.action[:, time], outcome[:, time])
    starts = trials.task_start * trials.valid * spec.has_tasks
    plant = (starts.flatten().long().cumsum(0).view_as(valid)[valid] - 1).clamp(min=0)
    inputs = torch.cat([inputs, torch.stack(pasts, 1)], -1)[valid]
    layers, codes = _trained(
        inputs, outcome[valid], plant, min(MOST_UPDATES, env_steps // STEPS_PER_UPDATE + 2), repeated
    )
    codes = _spread_out(codes, min(MOST_PLANTS, math.ceil(MOST_PREDICTIONS / raw.shape[-1])))
    moves = (raw[valid] != 0).float().mean(0) > 0.98
    return replace(monitor, layers=layers, codes=pad(codes, (1, 0), value=1.0), noisy=moves.float())


def _experience(steps: Steps) -> Experience:
    return Experience(steps.observation, steps.action, steps.reward, steps.next_observation)


def _scaled_for(spec: Spec, steps: Steps) -> Monitor:
    """One that only reads steps like these ``[n]``."""
    readings, after = (each[:, : spec.vector_size] for each in (steps.observation, steps.next_observation))
    outcomes = torch.cat([after - readings, *[steps.reward.unsqueeze(1)] * (not spec.hide_reward)], 1)
    ones, size = torch.ones(spec.action_size), outcomes.shape[1]

    def gain(rows: Tensor) -> Tensor:
        spread = rows.double().std(0, correction=0).float()
        return spread.where(spread > 1e-30, 1) ** -1

    return Monitor(
        low=torch.cat([readings.amin(0), -ones]),
        high=torch.cat([readings.amax(0), ones]),
        centre=torch.cat([readings.mean(0), 0 * ones]),
        gain=torch.cat([gain(readings), ones]),
        outcome_centre=outcomes.mean(0),
        outcome_gain=gain(outcomes),
        shift=_shifting(spec.action_size, spec.vector_size, size),
        layers=[],
        codes=torch.zeros(1, CODE_SIZE),
        unit=torch.zeros(2 * size),
        noisy=torch.zeros(size),
        readings=spec.vector_size,
    )


def _shifting(actions: int, readings: int, outcomes: int) -> Tensor:
    """A past is the latest (1, a), newest first, and then the last Δs."""
    step = 1 + actions
    older = step + outcomes + torch.arange((ACTION_LAGS - 1) * step)
    return torch.cat([torch.arange(step), older, step + torch.arange(readings)])


@torch.enable_grad()
def _trained(
    inputs: Tensor, outcomes: Tensor, plant: Tensor, updates: int, repeated: Callable[[Step], Step]
) -> tuple[list[Tensor], Tensor]:
    """The layers and each plant's code, by maximum likelihood. ``plant [n]`` numbers each step's."""
    size, lengths = outcomes.shape[1], plant.bincount()
    widths = pairwise([inputs.shape[1], WIDTH, WIDTH, (2 + CODE_SIZE) * size])
    layers: list[Tensor] = [weight for pair in widths for weight in nn.Linear(*pair).parameters()]
    codes = nn.Parameter(torch.zeros(len(lengths), CODE_SIZE))
    rates, rows = (torch.zeros(()), torch.zeros(())), torch.zeros(BATCH, dtype=torch.long)
    groups: list[dict[str, Any]] = [{"params": layers, "lr": rates[0]}, {"params": [codes], "lr": rates[1]}]
    optimizer = torch.optim.Adam(groups, fused=True)

    def step() -> None:
        basis, scale = predicted(layers, inputs.index_select(0, rows), size)
        code = codes.index_select(0, own := plant.index_select(0, rows))
        drawn = pad(code + CODE_NOISE * torch.randn_like(code), (1, 0), value=1.0).unsqueeze(1)
        errors = (outcomes.index_select(0, rows).unsqueeze(1) - drawn @ basis) / scale
        # A standard normal prior, so that a trial which shows little of its plant stays among the others.
        prior = code.square().sum(1) / 2 / lengths.index_select(0, own)
        ((scale.log() - log_likelihood(errors)).sum((1, 2)) + prior).mean().backward()
        nn.utils.clip_grad_norm_(layers, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    run = repeated(step) if updates >= LEAST_REPLAYS else step
    for update, drawn_rows in enumerate(torch.randint(len(plant), (updates, BATCH))):
        for rate, gain in zip(rates, (1, 4), strict=True):
            rate.fill_(gain * RATE * min((1 + update) / 50, 1 - update / updates))
        rows.copy_(drawn_rows)
        run()
    return [weight.detach() for weight in layers], codes.detach()


def _spread_out(codes: Tensor, count: int) -> Tensor:
    """Up to ``count`` of ``codes [n, size]``, each the furthest from those before it."""
    chosen, gaps = [], codes.norm(dim=1).neg()
    for _ in range(min(count, len(codes))):
        chosen.append(codes[gaps.argmax()])
        distances = (codes - chosen[-1]).norm(dim=1)
        gaps = distances if len(chosen) == 1 else gaps.minimum(distances)
    return torch.stack(chosen)


def watch_along(monitor: Monitor, trials: Steps) -> Iterator[Watch]:
    """The monitor's memory after each step of ``trials [trials, time]``."""
    watch = monitor.initial_state(len(trials.valid))
    for time in range(trials.valid.shape[1]):
        step = Experience(*(column[:, time] for column in _experience(trials)))
        watch = monitor.start_episode(watch, trials.episode_start[:, time].bool())
        yield (watch := monitor.observe(watch, step, trials.valid[:, time].bool()))


def flags_along(monitor: Monitor, trials: Steps) -> Tensor:
    """``out_of_range [trials, time]`` after each step."""
    flags = [monitor.out_of_range(watch) for watch in watch_along(monitor, trials)]
    return torch.stack(flags, 1) & trials.valid.bool()


def calibrated(monitor: Monitor, trials: Steps) -> Monitor:
    """A copy whose flag rises in few of these ``trials [trials, time]``, which it was not fitted to."""
    peaks, repeats = (torch.zeros_like(each) for each in monitor.initial_state(len(trials.valid))[2:])
    for watch, valid in zip(watch_along(monitor, trials), trials.valid.T.unsqueeze(-1), strict=True):
        peaks, repeats = peaks.maximum(watch.errors.abs() * valid), repeats.maximum(watch.repeats * valid)
    usual = peaks.quantile(0.9, 0).clamp(min=0.5 / (1 - ERRORS_KEPT))
    noisy = monitor.noisy * (repeats.amax(0) < STUCK_STEPS / 2)
    return replace(monitor, unit=1 / (usual * _rarely_passed((peaks / usual).amax(1))), noisy=noisy)


def _rarely_passed(peaks: Tensor) -> Tensor:
    """What the share ``FALSE_ALARMS`` of such ``peaks [n]`` pass. Beyond them, the tail is Gumbel's."""
    rank, ordered = FALSE_ALARMS * (len(peaks) + 1), peaks.sort(descending=True).values
    if rank >= 1:
        return ordered[int(rank) - 1].clamp(min=1)
    spread = (math.sqrt(6) / math.pi * peaks.std(correction=0)).clamp(min=1 / len(peaks))
    return ordered[0].clamp(min=1) - spread * math.log(rank)
