"""Distributional soft actor-critic (Ma et al., 2020), with implicit quantiles (Dabney et al., 2018)."""

from typing import Any

from lightmeta.methods.sac import SAC
from lightmeta.nn import QuantileCritic
from lightmeta.settings import checks
from lightmeta.spec import Spec


class IQN(SAC):
    """SAC whose critic learns the return's distribution, and whose policy maximises a risk measure of it.

    All that differs lives in the critic, so PEARL, DQN and off-policy VariBAD accept the same one.

    Args:
        critic: By default a ``QuantileCritic`` with ``iqn`` fractions.
    """

    def __init__(self, spec: Spec, *, critic: QuantileCritic | None = None, **kwargs: Any) -> None:
        checks.instance_of(QuantileCritic, critic=critic)
        critic = critic or self._chosen("critic", QuantileCritic(fractions="iqn"))
        super().__init__(spec, critic=critic, **kwargs)
