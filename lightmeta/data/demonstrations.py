"""Logged trials beside a simulator's."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lightmeta.data.collection import join_trials
from lightmeta.data.formats.logs import MASKS, fingerprint
from lightmeta.data.formats.reading import LogSource
from lightmeta.data.mixing import TrialSampler, in_view_of
from lightmeta.errors import ConfigError
from lightmeta.spec import ADVICE, COST, LOGGED, REPEATED, Spec
from lightmeta.training.randomness import draw_seed


class Demonstrations:
    """Puts trials of a ``source`` before a simulator's fresh ones, so that they make up the ``share``."""

    def __init__(self, source: LogSource, share: float, spec: Spec, hide: Any) -> None:
        if not 0 < share < 1:
            raise ConfigError(
                f"demonstration_share must lie between 0 and 1, but is {share}. For logs alone, set path."
            )
        self.dataset = source.read_beside(spec, hide)
        own = dataclasses.replace(self.dataset.spec, episodes_per_trial=spec.episodes_per_trial, task_size=0)
        self.share, self._sampler = share, TrialSampler(self.dataset.logs, own, 0, None)
        self.root, self.fingerprint = source.root, fingerprint(self.dataset.logs)

    def __str__(self) -> str:
        return f"{self.share:.0%} of the trials are demonstrations: {self.dataset.summary()}"

    def beside(self, fresh: TensorDict, model: Spec, *, is_first: bool) -> TensorDict:
        """``fresh [trials, time]`` after logged ones, which have ``LOGGED`` set and NaN as their task."""
        fresh[ADVICE] = torch.full_like(fresh["action"], torch.nan)
        rng = np.random.default_rng(draw_seed())
        due = len(fresh) * self.share / (1 - self.share)
        # Trials that go on must stay the latest, since the method gives those back.
        if REPEATED in fresh or not (count := max(int(is_first), math.floor(due + rng.uniform()))):
            return fresh
        logged = in_view_of(model, self._sampler.sample(count, rng), self._sampler.spec).to(fresh.device)
        logged[ADVICE], logged[LOGGED] = logged["action"], torch.ones_like(logged["valid"])
        logged["task"] = fresh["task"].new_full((*logged.shape, fresh["task"].shape[-1]), torch.nan)
        logged["task_id"], fresh[LOGGED] = (
            torch.full_like(logged["task_id"], -1),
            torch.zeros_like(fresh["valid"]),
        )
        for name in set(fresh.keys()) - set(logged.keys()):
            # Without masks in the logs, all is allowed.
            like = fresh[name]
            logged[name] = like.new_full(
                (*logged.shape, *like.shape[2:]), torch.nan if name == COST else name in MASKS
            )
        return join_trials([logged.select(*fresh.keys()), fresh])
