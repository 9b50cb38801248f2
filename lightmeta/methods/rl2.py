"""RL²: a recurrent policy whose memory lasts for the trial (Duan et al., 2016; Wang et al., 2016)."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightmeta import checks
from lightmeta.agents.recurrent import RecurrentAgent
from lightmeta.functional import episode_clock
from lightmeta.methods.base import Metrics
from lightmeta.methods.on_policy import OnPolicyMethod, Rollout
from lightmeta.nn import GRUEncoder, HistoryEncoder
from lightmeta.nn.images import seen_spec
from lightmeta.replay.sizes import BatchSize, covering
from lightmeta.spec import Spec, Steps

# A minibatch's padding may reach this many times ``batch_size``. Beyond that it holds fewer trials.
MOST_PADDING = 16


class RL2(OnPolicyMethod):
    """PPO on whole trials. The RL losses alone teach the encoder what to remember.

    ``batch_size`` is met in whole trials, by their mean length.

    Args:
        encoder: By default a ``GRUEncoder``.
        window_steps: Trials that are longer than both this and ``batch_size`` are cut into windows of this
            length. A GRU begins each with the memory that it had there, and its gradient stops there.
    """

    def __init__(
        self, spec: Spec, *, encoder: HistoryEncoder | None = None, window_steps: int = 128, **kwargs: Any
    ) -> None:
        checks.instance_of(HistoryEncoder, encoder=encoder)
        checks.positive(window_steps=window_steps)
        encoder = (encoder or GRUEncoder()).built(seen_spec(spec, kwargs.get("image_encoder")))
        super().__init__(spec, extra_features=RecurrentAgent.extra_features(encoder.size), **kwargs)
        self.encoder, self.window_steps = encoder, window_steps
        self._can_continue = "start" in inspect.signature(encoder.forward).parameters

    def agent(self) -> RecurrentAgent:
        perception = self.perception
        return RecurrentAgent(self.spec, self.encoder, self.actor, self.normalizer, perception, perception)

    def create_stores(self) -> None:
        super().create_stores()
        self.trials_per_batch = BatchSize()

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        agent = self.agent()
        summaries = agent.stored_summaries(trials)
        rollout = self.assess(agent.transitions(trials, summaries), trials.valid)
        columns = trials.columns() | {
            name: getattr(rollout, name) for name in ("log_prob", "advantage", "target")
        }
        if self._can_continue and trials.valid.shape[1] > max(self.batch_size, self.window_steps):
            columns = self._windows(columns | {"clock": episode_clock(trials.episode_start)}, summaries)
        else:
            held = self.rollout["valid"].shape[1] if "valid" in self.rollout else 0
            width = min(covering(held, trials.valid.shape[1]), self.spec.trial_steps)
            columns = {name: _widened(column, width) for name, column in columns.items()}
        self.rollout.fill(columns, passes=self.epochs)
        self._size_batches(columns["valid"])

    def _windows(self, columns: dict[str, Tensor], summaries: Tensor) -> dict[str, Tensor]:
        """``columns [trials, time]`` as ``[windows, window_steps]``, with the summary at each one's start."""
        valid, size = columns["valid"], self.window_steps
        trial, window = valid[:, ::size].nonzero().unbind(1)
        time = size * window.unsqueeze(1) + torch.arange(size, device=valid.device)
        index = trial.unsqueeze(1), time.clamp(max=valid.shape[1] - 1)
        windows = {name: column[index] for name, column in columns.items()}
        return windows | {
            "valid": windows["valid"] * (time < valid.shape[1]),
            "start": summaries[trial, size * window],
        }

    def _size_batches(self, valid: Tensor) -> None:
        mine = valid.new_tensor([[*valid.shape, int(valid.sum())]])
        trials, longest, steps = self.gather_over_devices(mine).long().T.tolist()
        wanted = self.batch_size * min(sum(trials) / sum(steps), MOST_PADDING / max(longest))
        self.trials_per_batch.follow(math.ceil(wanted - 1e-9), among=sum(trials))

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        return {"update": self.epochs * self.trials_per_batch.batches}

    def update(self) -> Metrics:
        batch = self.rollout.deal(self.per_device(self.trials_per_batch.count))
        log_prob, advantage, target = batch.pop("log_prob"), batch.pop("advantage"), batch.pop("target")
        start, clock = [batch.pop("start")] if "start" in batch else [], batch.pop("clock", None)
        trials, agent = Steps(**batch), self.agent()
        # Encoded anew, so that the gradient runs back through the whole trial.
        features = agent.transitions(trials, agent.summaries(trials, *start), clock).features
        return self.learn(
            Rollout(features, trials.action, log_prob, advantage, target, trials.valid, trials.action_mask)
        )


def _widened(column: Tensor, width: int) -> Tensor:
    spare = width - column.shape[1]
    return pad(column, (0, 0) * (column.ndim - 2) + (0, spare)) if spare > 0 else column
