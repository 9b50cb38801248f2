"""RL²: a recurrent policy whose memory lasts for the trial (Duan et al., 2016; Wang et al., 2016)."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightmeta.agents import RecurrentAgent
from lightmeta.functional.sequences import episode_clock, widened
from lightmeta.methods.base import Metrics
from lightmeta.methods.ppo import OnPolicyMethod, Rollout
from lightmeta.nn import GRUEncoder, HistoryEncoder, Memory, Trunk
from lightmeta.nn.inputs.images import seen_spec
from lightmeta.nn.memory.encoders import history_encoder
from lightmeta.replay.sizes import BatchSize, covering
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps

# A minibatch's padding may reach this many times ``batch_size``. Beyond that it holds fewer trials.
MOST_PADDING = 16


class RL2(OnPolicyMethod):
    """PPO on whole trials. The RL losses alone teach the encoder what to remember.

    ``batch_size`` is met in whole trials, by their mean length.

    Args:
        encoder: A ``Memory``, or one with its own embedding; by default a ``GRUEncoder``.
        window_steps: Trials that are longer than both this and ``batch_size`` are cut into windows of this
            length. A GRU begins each with the memory that it had there, and its gradient stops there.
        gae_lambda: λ. It is below PPO's, whose advantages are too noisy to teach a memory.
    """

    without_memory: ClassVar = {"encoder": "lightmeta.nn.NoMemory"}

    def __init__(
        self,
        spec: Spec,
        *,
        encoder: HistoryEncoder | Memory | None = None,
        window_steps: int = 128,
        gae_lambda: float = 0.8,
        **kwargs: Any,
    ) -> None:
        checks.positive(window_steps=window_steps)
        encoder = encoder or self._chosen("encoder", GRUEncoder())
        encoder = history_encoder(encoder).built(seen_spec(spec, kwargs.get("image_encoder")))
        super().__init__(
            spec, extra_features=Trunk.extra_features(encoder.size), gae_lambda=gae_lambda, **kwargs
        )
        self.encoder, self.summary_size, self.window_steps = encoder, encoder.size, window_steps

    @property
    def trunk(self) -> Trunk:
        return Trunk(self.spec, self.normalizer, self.perception, self.encoder, self.discount)

    def agent(self) -> RecurrentAgent:
        return RecurrentAgent(self.actor, self.trunk)

    def create_stores(self) -> None:
        super().create_stores()
        self.trials_per_batch = BatchSize()

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        summaries = self.trunk.stored_summaries(trials)
        transitions = self.trunk.transitions(trials, summaries)
        rollout = self.compute_advantages(transitions, trials.valid)
        columns = trials.columns() | {
            name: getattr(rollout, name) for name in ("log_prob", "advantage", "target")
        }
        if self.encoder.can_resume and trials.valid.shape[1] > max(self.batch_size, self.window_steps):
            columns = self._windows(columns | {"clock": episode_clock(trials.episode_start)}, summaries)
        else:
            held = self.rollout["valid"].shape[1] if "valid" in self.rollout else 0
            width = min(covering(held, trials.valid.shape[1]), self.spec.trial_steps)
            columns = {name: widened(column, width) for name, column in columns.items()}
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
        batch = self.rollout.next_minibatch(self.per_device(self.trials_per_batch.count))
        log_prob, advantage, target = batch.pop("log_prob"), batch.pop("advantage"), batch.pop("target")
        start, clock = [batch.pop("start")] if "start" in batch else [], batch.pop("clock", None)
        trials, trunk = Steps(**batch), self.trunk
        # Encoded anew, so that the gradient runs back through the whole trial.
        summaries = trunk.summaries(trials, *start)
        features = trunk.transitions(trials, summaries, clock).features
        rollout = Rollout(
            features, trials.action, log_prob, advantage, target, trials.valid, trials.action_mask
        )
        return self.learn(rollout, **self.auxiliary_losses(trials, summaries))
