"""RL²: a recurrent policy whose memory lasts for the trial (Duan et al., 2016; Wang et al., 2016)."""

import math
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from lightmeta import checks
from lightmeta.agents.recurrent import RecurrentAgent
from lightmeta.methods.base import Metrics
from lightmeta.methods.on_policy import OnPolicyMethod, Rollout
from lightmeta.nn import GRUEncoder, HistoryEncoder
from lightmeta.nn.images import seen_spec
from lightmeta.replay.sizes import SteadyCount, covering
from lightmeta.spec import Spec, Steps

# A minibatch's padding may reach this many times ``batch_size``. Beyond that it holds fewer trials.
MOST_PADDING = 16


class RL2(OnPolicyMethod):
    """PPO on whole trials. The RL losses alone teach the encoder what to remember.

    ``batch_size`` is met in whole trials, by their mean length.

    Args:
        encoder: By default a ``GRUEncoder``.
    """

    def __init__(self, spec: Spec, *, encoder: HistoryEncoder | None = None, **kwargs: Any) -> None:
        checks.instance_of(HistoryEncoder, encoder=encoder)
        encoder = (encoder or GRUEncoder()).built(seen_spec(spec, kwargs.get("image_encoder")))
        super().__init__(spec, extra_features=RecurrentAgent.extra_features(encoder.size), **kwargs)
        self.encoder = encoder

    def agent(self) -> RecurrentAgent:
        perception = self.perception
        return RecurrentAgent(self.spec, self.encoder, self.actor, self.normalizer, perception, perception)

    def create_stores(self) -> None:
        super().create_stores()
        self.trials_per_batch = SteadyCount()

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        agent, longest = self.agent(), trials.valid.shape[1]
        rollout = self.assess(agent.transitions(trials, agent.stored_summaries(trials)), trials.valid)
        judged = {name: getattr(rollout, name) for name in ("log_prob", "advantage", "target")}
        width = covering(self.rollout["valid"].shape[1] if "valid" in self.rollout else 0, longest)
        spare = max(0, min(width, self.spec.trial_steps) - longest)
        columns = {
            name: pad(column, (0, 0) * (column.ndim - 2) + (0, spare)) if spare else column
            for name, column in (trials.columns() | judged).items()
        }
        self.rollout.fill(columns, usable=trials.valid[:, 0], passes=self.epochs)
        self._size_batches(trials.valid)

    def _size_batches(self, valid: Tensor) -> None:
        mine = valid.new_tensor([[*valid.shape, int(valid.sum())]])
        trials, longest, steps = self.gather_over_devices(mine).long().T.tolist()
        wanted = self.batch_size * min(sum(trials) / sum(steps), MOST_PADDING / max(longest))
        self.trials_per_batch.follow(min(math.ceil(wanted - 1e-9), sum(trials)))

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        return {"update": self.epochs * math.ceil(new_trials / self.trials_per_batch.count)}

    def update(self) -> Metrics:
        batch = self.rollout.deal(self.per_device(self.trials_per_batch.count))
        log_prob, advantage, target = batch.pop("log_prob"), batch.pop("advantage"), batch.pop("target")
        trials, agent = Steps(**batch), self.agent()
        # Encoded anew, so that the gradient runs back through the whole trial.
        features = agent.transitions(trials, agent.summaries(trials)).features
        return self.learn(
            Rollout(features, trials.action, log_prob, advantage, target, trials.valid, trials.action_mask)
        )
