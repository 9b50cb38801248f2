"""Networks. Those that derive from ``Part`` can be swapped in a config."""

from lightmeta.nn.actors import Actor, BoundedGaussianActor, CategoricalActor, GaussianActor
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
from lightmeta.nn.images import ConvEncoder, FlatPixels, ImageEncoder, Perception
from lightmeta.nn.latents import CategoricalLatent, GaussianLatent, Latent
from lightmeta.nn.layers import MLP, StackedMLP, frozen, polyak_update
from lightmeta.nn.mixture import MixturePolicy
from lightmeta.nn.normalizer import Evidence, Normalizer
from lightmeta.nn.part import Part
from lightmeta.nn.policies import CategoricalPolicy, Choices, EpsilonGreedyPolicy, Policy, TanhGaussianPolicy
from lightmeta.nn.quantile_critic import QuantileCritic
from lightmeta.nn.world_model import Arrivals, WorldModel

__all__ = [
    "MLP",
    "Actor",
    "Arrivals",
    "BeliefVAE",
    "BernoulliRewardDecoder",
    "BoundedGaussianActor",
    "CategoricalActor",
    "CategoricalLatent",
    "CategoricalPolicy",
    "CellRewardDecoder",
    "Choices",
    "ContextEncoder",
    "ConvEncoder",
    "Critic",
    "Decoder",
    "DeterministicEncoder",
    "EpsilonGreedyPolicy",
    "Evidence",
    "FlatPixels",
    "GRUEncoder",
    "GaussianActor",
    "GaussianLatent",
    "GaussianRewardDecoder",
    "HistoryEncoder",
    "ImageEncoder",
    "Latent",
    "MixturePolicy",
    "NoContext",
    "Normalizer",
    "Part",
    "Perception",
    "Policy",
    "ProductEncoder",
    "QCritic",
    "QuantileCritic",
    "RewardDecoder",
    "StackedMLP",
    "StateDecoder",
    "StepDecoder",
    "TanhGaussianPolicy",
    "TaskDecoder",
    "WorldModel",
    "frozen",
    "polyak_update",
]
