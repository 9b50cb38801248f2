"""Which rows of a simulator play, wait and restart, step by step."""

from typing import Any

import numpy as np

from lightmeta.envs.family import Simulator, host_flags
from lightmeta.spec import Spec

FLAGS = ("terminated", "truncated", "episode_start", "valid")


class Timekeeper:
    """Follows the ``wanted [rows]`` from a reset, until each has played one whole trial.

    Args:
        refills: Whether a row then begins further trials, rather than idle. They are cut short when the last
            of the first trials ends. Leaving those out would favour short trials.

    Attributes:
        running: ``[rows]``; whether the next step counts.
        starts: ``[rows]``; whether the current observation comes from a reset.
        ended: ``[rows]``; whether the latest step ended an episode.
        episode: ``[rows]``; how many episodes each row has finished.
        steps: How many have counted, over all rows.
        flags: ``[len(FLAGS), rows]`` for each step so far. They stay on the host, as a copy to a GPU in
            every step would wait for it.
    """

    def __init__(self, simulator: Simulator, spec: Spec, wanted: np.ndarray, *, refills: bool) -> None:
        self.simulator, self.wanted, self.refills = simulator, wanted, refills
        self.episode_steps, self.episodes = spec.episode_steps, spec.episodes_per_trial
        self.running, self.starts, self.ended = wanted, wanted, np.zeros_like(wanted)
        self._clock, self._waited, self.episode = np.zeros((3, len(wanted)), dtype=int)
        self.flags: list[np.ndarray] = []
        self.steps = 0

    @property
    def trial_starts(self) -> np.ndarray:
        return self.starts & (self.episode % self.episodes == 0)

    def tick(self, terminated: Any, truncated: Any) -> None:
        """Note a step's flags, and work out which rows start an episode and which go on."""
        valid, clock = self.running, self._clock
        clock += valid
        self.steps += int(np.count_nonzero(valid))
        terminated = valid & host_flags(terminated)
        truncated = valid & (host_flags(truncated) | (clock >= self.episode_steps))
        self.flags.append(np.array([terminated, truncated, self.starts, valid]))
        self.starts = self.ended = terminated | truncated
        if not (self.refills or self.ended.any()):
            return
        clock *= ~self.ended
        self.episode += self.ended
        going, owing = valid & ~self.ended, self.wanted & (self.episode < self.episodes)
        if not owing.any():
            self.flags[-1][FLAGS.index("truncated")] |= going
            self.starts = self.running = owing
            return
        self.starts = (self.wanted if self.refills else owing) & ~going
        if self.simulator.resets_together and going.any():
            self.starts = self._alone(self.starts, owing) if self.refills else np.zeros_like(going)
        self._waited *= ~self.starts
        self.running = going | self.starts

    def _alone(self, due: np.ndarray, owing: np.ndarray) -> np.ndarray:
        """Those of the ``due`` rows that can start although others are running."""
        starts = due & host_flags(self.simulator.restarted)
        self._waited += due & ~starts
        # Such a row may need a reset of all, for which the others must come to an end.
        is_stuck = (owing & due & (self._waited > 1)).any()
        return starts & owing if is_stuck else starts
