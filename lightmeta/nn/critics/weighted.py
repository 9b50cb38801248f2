"""Action values by weighted least squares."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import softplus

from lightmeta.nn.critics.q import QCritic

# The least σ: on its own, and as a share of the batch's mean.
LEAST_SPREAD, LEAST_SHARE = 0.02, 0.2
# The weight of learning σ, beside learning Q.
SPREAD_WEIGHT = 0.1


class WeightedCritic(QCritic):
    """Each Q-function also predicts the size σ of its own error, and weighs its squared error by 1/σ².

    The small errors near a set point then count beside the large ones of a fall, or of an unknown task. As
    the weight does not depend on the target, Q still learns the mean return.
    """

    def __init__(
        self,
        *,
        members: int = 2,
        layer_norm: bool = False,
        dueling: bool = False,
        combinations: bool = False,
        pessimism: float = 1.0,
    ) -> None:
        super().__init__(
            members=members,
            layer_norm=layer_norm,
            dueling=dueling,
            combinations=combinations,
            pessimism=pessimism,
        )

    def new_network(self, inputs: int, hidden_sizes: Sequence[int], outputs: int) -> nn.Module:
        return super().new_network(inputs, hidden_sizes, outputs + 1)

    def with_spread(self, features: Tensor, actions: Tensor | None) -> tuple[Tensor, Tensor]:
        """Q ``[members, ..., choices]``, and σ before its softplus. Listed actions share one σ."""
        if not self.discrete:
            values, spread = self.paired(features, actions).unbind(-1)
            return values, spread
        outputs, spread = self.network(features).tensor_split([-1], -1)
        return self.listed(self.action_values(outputs), actions), spread

    def forward(self, features: Tensor, actions: Tensor | None) -> Tensor:
        return self.with_spread(features, actions)[0]

    def loss(self, features: Tensor, action: Tensor, target: Tensor, mass: Tensor) -> Tensor:
        value, spread = self.with_spread(features, action.unsqueeze(-2))
        error, spread = value - (target * mass).sum(-1, keepdim=True), softplus(spread) + LEAST_SPREAD
        weight = (spread.detach() + LEAST_SHARE * spread.detach().mean()).square().reciprocal()
        # A Laplace likelihood, whose best σ is the mean absolute error.
        spread_loss = (error.detach().abs() / spread + (spread / LEAST_SPREAD).log()).mean()
        return self.members * ((weight * error.square()).sum() / weight.sum() + SPREAD_WEIGHT * spread_loss)
