"""What an agent is scored against: the user's baseline, and the family's own reference policies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch.nn.utils.rnn import pad_sequence

from lightmeta.agents import Agent
from lightmeta.data.collection import ScriptedAgent
from lightmeta.data.held_out import HeldOutTrials
from lightmeta.envs.adapters.telling import TellingFamily
from lightmeta.methods.controllers import ControllerAgent, UserController
from lightmeta.settings.comparing import without_logs
from lightmeta.spec import Spec
from lightmeta.storage.recipe import Rebuildable
from lightmeta.training.evaluation import Evaluation, Scores
from lightmeta.training.ranks import Ranks


class Played(NamedTuple):
    """A reference's ``scores`` and ``costs``, its mean ``rewards [time]``, and the means of ``info``."""

    scores: Scores
    rewards: torch.Tensor
    info: dict[str, float]
    costs: dict[str, torch.Tensor]


class ReferenceTrials(Rebuildable, HeldOutTrials):
    """Plays them on the agent's own tasks and starts."""

    baseline: UserController | None = None
    # With the test tasks that it met, which a stored run's rules can replace.
    _baseline_trials: tuple[Any, Played] | None = None

    def reference_scores(
        self, split: str = "test", *, device: torch.device | str = "cpu"
    ) -> dict[str, Scores]:
        """The scores of the baseline and the family's references, on the split's own tasks and starts."""
        controllers = self.family.reference_controllers(self.spec).items()
        references = {
            name: self._play(ScriptedAgent(each), split, device, self._tested(split))
            for name, each in controllers
        }
        if self.baseline:
            played = self.baseline_trials(device) if split == "test" else None
            references["baseline"] = played or self._play_baseline(split, device)
        return {name: each.scores for name, each in references.items()}

    def baseline_trials(self, device: torch.device | str = "cpu") -> Played | None:
        """The baseline on the test tasks, if there is one. It plays once for each test."""
        if not self.baseline:
            return None
        if not (self._baseline_trials and self._baseline_trials[0] is self.tasks):
            self._baseline_trials = self.tasks, self._play_baseline("test", device, self._tested("test"))
        return self._baseline_trials[1]

    def _tested(self, split: str) -> int | None:
        """How many batches the agent has met, which ``limit_test_batches`` may have cut short."""
        if not (split == "test" and self.trainer and self.trainer.num_test_batches):
            return None
        dealt = int(self.trainer.num_test_batches[0]) * self.trainer.world_size
        return min(dealt, len(self._evaluation_ids(split)))

    def _play_baseline(self, split: str, device: torch.device | str, batches: int | None = None) -> Played:
        with self.with_baseline() as (data, agent):
            return data._play(agent, split, device, batches)  # noqa: SLF001

    @contextmanager
    def with_baseline(self) -> Iterator[tuple[Self, Agent]]:
        """These trials as the baseline sees them, and its agent."""
        assert self.baseline is not None
        with self._in_full_view() as (data, spaces):
            yield data, ControllerAgent(self.baseline, spaces)

    @property
    def untold_spaces(self) -> Spec:
        """The spaces without what ``show_task`` adds."""
        return (self.family.base if isinstance(self.family, TellingFamily) else self.family).spaces()

    def baseline_in_view(self) -> Agent | None:
        """The baseline, if there is one and it needs nothing that ``hide`` leaves out."""
        sees_all = not self._arguments.get("hide")
        return ControllerAgent(self.baseline, self.untold_spaces) if self.baseline and sees_all else None

    @contextmanager
    def _in_full_view(self) -> Iterator[tuple[Self, Spec]]:
        if not self._arguments.get("hide"):
            yield self, self.untold_spaces
            return
        # A rig or a licence may allow only one copy.
        self._close_collectors()
        self.family.close()
        shown: dict[str, Any] = {"hide": None, "show_task": False}
        whole = type(self)(**without_logs(self._arguments) | shown)
        whole.tasks = self.tasks
        with whole.keeping_env():
            yield whole, whole.spec

    def _play(
        self, agent: Agent, split: str, device: torch.device | str, batches: int | None = None
    ) -> Played:
        evaluation, rewards = Evaluation(torch.device(device), gathers=False), []
        for batch in range(batches or len(self._evaluation_ids(split))):
            evaluation.add(trials := self.evaluation_trials(agent, split, batch, device=device), {})
            rewards += trials["reward"].cpu().unbind()
        mean_rewards = pad_sequence(rewards, batch_first=True).mean(0)
        infos, costs = evaluation.info_means(Ranks()), evaluation.costs(self.spec.limits, Ranks())
        return Played(evaluation.finish(Ranks())[0], mean_rewards, infos, costs)
