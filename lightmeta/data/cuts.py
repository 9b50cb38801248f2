"""How often episodes were cut at a limit that is not the env's own."""

import warnings
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from lightmeta.functional.sequences import episode_clock
from lightmeta.spec import Spec


def cut_steps(trials: TensorDict, limit: int) -> Tensor:
    """``[trials, time]``, true where an episode that could have gone on reached ``limit``."""
    return trials["truncated"] & ~trials["terminated"] & (episode_clock(trials["episode_start"]) + 1 == limit)


class Cuts:
    """Counts over all ranks: the whole of training, and the latest validation and test.

    Args:
        chosen: Whether the user set ``episode_steps``.

    Attributes:
        counts: For each split that has been played, the episodes that reached the limit, and all episodes.
    """

    def __init__(self, spec: Spec, *, chosen: bool) -> None:
        self.limit, self.open_ended = spec.episode_steps, spec.open_ended
        self.applies = spec.open_ended or chosen
        self.counts: dict[str, tuple[int, int]] = {}

    def add(self, split: str, trials: TensorDict, trainer: Any, *, anew: bool = False) -> None:
        """Every rank must call this, if need be with no trials."""
        if not self.applies:
            return
        counts = torch.zeros(2, dtype=torch.long, device=trainer.strategy.root_device)
        if len(trials):
            counts = torch.stack([cut_steps(trials, self.limit).sum(), trials["episode_start"].sum()])
        cut, episodes = trainer.strategy.reduce(counts, reduce_op="sum").tolist()
        if cut and self.open_ended and trainer.is_global_zero and not any(n for n, _ in self.counts.values()):
            warnings.warn(
                f"An episode was cut after {self.limit:,} steps, the cap for an env without a time limit. It "
                "counts as truncated. Set data.episode_steps for another cap.",
                stacklevel=1,
            )
        before = (0, 0) if anew else self.counts.get(split, (0, 0))
        self.counts[split] = before[0] + cut, before[1] + episodes

    def rule(self) -> str:
        """The limit that applies, in a sentence."""
        if self.open_ended:
            return (
                f"The env declares no time limit. An episode that lasts {self.limit:,} steps is cut, and "
                "counts as truncated; data.episode_steps sets another cap."
            )
        return f"An episode is cut after {self.limit:,} steps, and counts as truncated."

    def report(self) -> str:
        """How often it was reached, in a sentence."""
        splits = [(name, self.counts.get(split)) for split, name in [("train", "training"), ("test", "test")]]
        shares = [f"{count[0]:,} of {count[1]:,} {name} episodes" for name, count in splits if count]
        return f"The cap of {self.limit:,} steps was reached in {' and '.join(shares) or 'no episode'}."

    def summary(self) -> dict[str, Any]:
        """The same, for ``result.json``."""
        counts = {split: {"reached": cut, "episodes": total} for split, (cut, total) in self.counts.items()}
        return {"episode_cap": {"steps": self.limit, **counts}} if self.applies else {}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.counts)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = dict(state)
