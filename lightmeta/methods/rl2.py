"""RL²: a recurrent policy whose memory lasts for the trial (Duan et al., 2016; Wang et al., 2016)."""

import math
from typing import Any

from torch import Tensor

from lightmeta import checks
from lightmeta.agents.recurrent import RecurrentAgent
from lightmeta.methods.base import Metrics
from lightmeta.methods.on_policy import OnPolicyMethod, Rollout
from lightmeta.nn import GRUEncoder, HistoryEncoder
from lightmeta.spec import Spec, Steps


class RL2(OnPolicyMethod):
    """PPO on whole trials. The RL losses alone teach the encoder what to remember.

    ``batch_size`` is rounded up to whole trials.

    Args:
        encoder: By default a ``GRUEncoder``.
    """

    def __init__(self, spec: Spec, *, encoder: HistoryEncoder | None = None, **kwargs: Any) -> None:
        checks.instance_of(HistoryEncoder, encoder=encoder)
        encoder = (encoder or GRUEncoder()).built(spec)
        super().__init__(spec, extra_features=RecurrentAgent.extra_features(encoder.size), **kwargs)
        self.encoder = encoder
        self.trials_per_batch = math.ceil(self.batch_size / spec.trial_steps)

    def agent(self) -> RecurrentAgent:
        return RecurrentAgent(self.spec, self.encoder, self.actor, self.normalizer)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        agent = self.agent()
        rollout = self.assess(agent.transitions(trials, agent.summaries(trials)), trials.valid)
        judged = {name: getattr(rollout, name) for name in ("log_prob", "advantage", "target")}
        self.rollout.fill(vars(trials) | judged, usable=trials.valid[:, 0], passes=self.epochs)

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        return {"update": self.epochs * math.ceil(new_trials / self.trials_per_batch)}

    def update(self) -> Metrics:
        batch = self.rollout.deal(self.per_device(self.trials_per_batch))
        log_prob, advantage, target = batch.pop("log_prob"), batch.pop("advantage"), batch.pop("target")
        trials, agent = Steps(**batch), self.agent()
        # Encoded anew, so that the gradient runs back through the whole trial.
        features = agent.transitions(trials, agent.summaries(trials)).features
        return self.learn(Rollout(features, trials.action, log_prob, advantage, target, trials.valid))
