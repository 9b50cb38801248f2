"""Networks. Those that derive from ``Part`` can be swapped in a config."""

from lightmeta.nn.context import ContextEncoder, DeterministicEncoder, NoContext, ProductEncoder
from lightmeta.nn.critics import Critic, QCritic
from lightmeta.nn.layers import MLP, StackedMLP, frozen, polyak_update
from lightmeta.nn.normalizer import Normalizer
from lightmeta.nn.part import Part
from lightmeta.nn.policies import CategoricalPolicy, Choices, EpsilonGreedyPolicy, Policy, TanhGaussianPolicy

__all__ = [
    "MLP",
    "CategoricalPolicy",
    "Choices",
    "ContextEncoder",
    "Critic",
    "DeterministicEncoder",
    "EpsilonGreedyPolicy",
    "NoContext",
    "Normalizer",
    "Part",
    "Policy",
    "ProductEncoder",
    "QCritic",
    "StackedMLP",
    "TanhGaussianPolicy",
    "frozen",
    "polyak_update",
]
