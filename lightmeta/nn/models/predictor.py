"""What a memory should let its agent foresee: the next readings, and the task."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.nn.layers import MLP
from lightmeta.spec import Spec, Steps

STEPS = 8
# A squared error below this, in a reading's normalised units, is hardly worth lowering.
ERROR_FLOOR = 0.02


class Forecast(nn.Module):
    """Predicts s_{t+k} - s_t for k from 1 to 8, from x_t and a_t to a_{t+7}.

    To do that, a memory must filter out noise, infer velocities and keep the actions that are under way.
    """

    def __init__(self, feature_size: int, spec: Spec, width: int = 96) -> None:
        super().__init__()
        self.size = spec.vector_size
        self.network = MLP(feature_size + STEPS * spec.action_size, [width], STEPS * self.size)

    def loss(
        self, features: Tensor, trials: Steps, seen: StepFeatures, trial: Tensor, time: Tensor
    ) -> Tensor:
        """For ``features [n, size]`` at ``trial [n]`` and ``time [n]``.

        It is the mean logarithm of each reading's squared error, which is a Gaussian's likelihood at its best
        variance. So a reading that cannot be foreseen, such as a card, hardly pulls on the memory.
        """
        length = trials.valid.shape[1]
        ahead = time.unsqueeze(1) + torch.arange(STEPS, device=time.device)
        at = trial.unsqueeze(1), ahead.clamp(max=length - 1)
        # A reset is no effect of the actions.
        resets = trials.episode_start[at].cumsum(1)
        counts = (trials.valid[at] * (ahead < length) * (resets == resets[:, :1])).unsqueeze(-1)
        predicted = self.network(torch.cat([features, (seen.action[at] * counts).flatten(1)], -1))
        before, after = (
            each.detach()[..., : self.size] for each in (seen.observation, seen.next_observation)
        )
        errors = (
            predicted.unflatten(1, (STEPS, -1)) - (after[at] - before[trial, time].unsqueeze(1))
        ).square()
        return ((errors * counts).mean(0) / ERROR_FLOOR).log1p().mean()


class TaskGuess(MLP):
    """Predicts a task's numbers from a summary."""

    def loss(self, summary: Tensor, task: Tensor) -> Tensor:
        """A ``task`` that is NaN, as a log's is, counts as guessed."""
        guess = self(summary)
        return mse_loss(guess, task.where(task.isfinite(), guess.detach()))
