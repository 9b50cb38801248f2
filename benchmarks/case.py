"""What a row of the table of cases can say."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from lightmeta import Run

Figures = dict[str, float]


class Case(NamedTuple):
    """What is trained, how it is scored, and what it must reach.

    Attributes:
        config: The method's config.
        env: An env's name, or settings of the data block. By default it is the config's own.
        flags: Further settings, under dotted keys.
        steps: The budget. By default it is the config's own.
        procedure: Besides a plain ``fit``, it may first ``collect`` a dataset of its env, have the env's
            scripts ``demonstrate`` one, or ``cluster`` walks into tasks, and that time counts too. It may
            ``tune`` or ``reuse`` the agents of the case that it ``needs``, be the adaptive agent of a
            ``compare``, or be the ``peer``, which has no config.
        needs: The name of a case that trains first.
        retest: Data settings with which the agents are tested again. That test is the one that counts.
        score: The return of the ``trial``, of its ``last`` episode, or of that in the ``worst`` task; or the
            ``success`` rate.
        episodes: How many of a trial's first episodes count. By default all do.
        trials: So many are played on fresh tasks, through ``lightmeta.load``. By default the test counts.
        scaled: Whether a score of 0 is task-blind, and 1 the best of the family's references.
        measure: Further figures of one run.
        pooled: Figures of all its runs together, given those and the runs of the case that it ``needs``.
        target: The least mean score over the seeds.
        floor: The least score of any seed.
        minutes: The longest time of any seed.
        bounds: The range of a ``measure``'s figure, in every seed.
        table: The generated table that it is in, and ``label`` the name of its row there.
        reference: What that row sets the score against.
    """

    config: str | dict[str, Any]
    env: str | dict[str, Any] | None = None
    flags: dict[str, Any] | None = None
    steps: int | None = None
    seeds: int = 1
    procedure: Literal["fit", "collect", "demonstrate", "cluster", "tune", "reuse", "compare", "peer"] = "fit"
    needs: str = ""
    retest: dict[str, Any] | None = None
    score: Literal["trial", "last", "worst", "success"] = "trial"
    episodes: int | None = None
    trials: int | None = None
    scaled: bool = False
    measure: Callable[[Run], Figures] | None = None
    pooled: Callable[[list[Run], list[Run]], Figures] | None = None
    target: float | None = None
    floor: float = -math.inf
    minutes: float = math.inf
    bounds: dict[str, tuple[float, float]] | None = None
    table: str = ""
    label: str = ""
    reference: str = ""

    @property
    def data(self) -> dict[str, Any]:
        return {"env": self.env} if isinstance(self.env, str) else self.env or {}

    @property
    def settings(self) -> dict[str, Any]:
        """All that it changes in its ``config``."""
        budget = {"total_steps": self.steps} if self.steps else {}
        return budget | {f"data.{key}": value for key, value in self.data.items()} | (self.flags or {})

    def but(self, flags: dict[str, Any] | None = None, **fields: Any) -> "Case":
        """This case with more ``flags`` and other ``fields``."""
        return self._replace(flags=(self.flags or {}) | (flags or {}), **fields)
