"""Networks. Those that derive from ``Part`` can be swapped in a config."""

from lightmeta.nn.actors import Actor, CategoricalActor, GaussianActor
from lightmeta.nn.belief import BeliefVAE
from lightmeta.nn.context import ContextEncoder, DeterministicEncoder, NoContext, ProductEncoder
from lightmeta.nn.critics import Critic, QCritic
from lightmeta.nn.decoders import (
    BernoulliRewardDecoder,
    CellRewardDecoder,
    Decoder,
    GaussianRewardDecoder,
    RewardDecoder,
    StateDecoder,
    StepDecoder,
    TaskDecoder,
)
from lightmeta.nn.history import GRUEncoder, HistoryEncoder
from lightmeta.nn.layers import MLP, StackedMLP, frozen, polyak_update
from lightmeta.nn.normalizer import Evidence, Normalizer
from lightmeta.nn.part import Part
from lightmeta.nn.policies import CategoricalPolicy, Choices, EpsilonGreedyPolicy, Policy, TanhGaussianPolicy

__all__ = [
    "MLP",
    "Actor",
    "BeliefVAE",
    "BernoulliRewardDecoder",
    "CategoricalActor",
    "CategoricalPolicy",
    "CellRewardDecoder",
    "Choices",
    "ContextEncoder",
    "Critic",
    "Decoder",
    "DeterministicEncoder",
    "EpsilonGreedyPolicy",
    "Evidence",
    "GRUEncoder",
    "GaussianActor",
    "GaussianRewardDecoder",
    "HistoryEncoder",
    "NoContext",
    "Normalizer",
    "Part",
    "Policy",
    "ProductEncoder",
    "QCritic",
    "RewardDecoder",
    "StackedMLP",
    "StateDecoder",
    "StepDecoder",
    "TanhGaussianPolicy",
    "TaskDecoder",
    "frozen",
    "polyak_update",
]
