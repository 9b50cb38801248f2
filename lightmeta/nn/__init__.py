"""Networks. Those that derive from ``Part`` can be swapped in a config."""

from lightmeta.nn.critics.categorical import CategoricalCritic
from lightmeta.nn.critics.goals import DistanceCritic, GoalCritic, ReachabilityCritic
from lightmeta.nn.critics.penalties import CQL, AdvantageLearning, CriticPenalty
from lightmeta.nn.critics.q import Critic, QCritic
from lightmeta.nn.critics.quantiles import QuantileCritic
from lightmeta.nn.critics.weighted import WeightedCritic
from lightmeta.nn.inference.belief import BeliefVAE
from lightmeta.nn.inference.context import (
    CausalEncoder,
    ContextEncoder,
    MeanEncoder,
    NoContext,
    ProductEncoder,
    SetAttentionEncoder,
    TemperedProductEncoder,
    TrueTask,
)
from lightmeta.nn.inference.decoders import (
    BernoulliRewardDecoder,
    CellRewardDecoder,
    Decoder,
    GaussianRewardDecoder,
    StateDecoder,
    TaskDecoder,
)
from lightmeta.nn.inference.ordered_context import CausalAttentionEncoder, RecurrentEncoder
from lightmeta.nn.inference.step_latent import StepLatent
from lightmeta.nn.inference.task_latents import (
    CategoricalBlock,
    DeterministicBlock,
    DirichletBlock,
    GaussianBlock,
    LatentBlock,
    LogitNormalBlock,
    Posterior,
)
from lightmeta.nn.inputs.images import ConvEncoder, FlatPixels, ImageEncoder
from lightmeta.nn.layers import MLP, frozen, polyak_update
from lightmeta.nn.memory.attention import TransformerMemory
from lightmeta.nn.memory.base import MaxMemory, MeanMemory, Memory, NoMemory
from lightmeta.nn.memory.encoders import GRUEncoder, HistoryEncoder, TransformerEncoder
from lightmeta.nn.memory.filters import FilterMemory
from lightmeta.nn.memory.gru import GRUMemory
from lightmeta.nn.memory.joined import CompactEncoder, JoinedEncoder
from lightmeta.nn.models.frame_vae import ContextVAE, FrameVAE, RecurrentVAE
from lightmeta.nn.models.latents import CategoricalLatent, GaussianLatent, Latent
from lightmeta.nn.models.world_model import WorldModel
from lightmeta.nn.part import Part
from lightmeta.nn.policies.actors import Actor, BoundedGaussianActor, CategoricalActor, GaussianActor
from lightmeta.nn.policies.guidance import Guidance
from lightmeta.nn.policies.head import Choices
from lightmeta.nn.policies.mixture import MixturePolicy
from lightmeta.nn.policies.soft import CategoricalPolicy, EpsilonGreedyPolicy, Policy, TanhGaussianPolicy
from lightmeta.nn.trunk import Trunk

__all__ = [
    "CQL",
    "MLP",
    "Actor",
    "AdvantageLearning",
    "BeliefVAE",
    "BernoulliRewardDecoder",
    "BoundedGaussianActor",
    "CategoricalActor",
    "CategoricalBlock",
    "CategoricalCritic",
    "CategoricalLatent",
    "CategoricalPolicy",
    "CausalAttentionEncoder",
    "CausalEncoder",
    "CellRewardDecoder",
    "Choices",
    "CompactEncoder",
    "ContextEncoder",
    "ContextVAE",
    "ConvEncoder",
    "Critic",
    "CriticPenalty",
    "Decoder",
    "DeterministicBlock",
    "DirichletBlock",
    "DistanceCritic",
    "EpsilonGreedyPolicy",
    "FilterMemory",
    "FlatPixels",
    "FrameVAE",
    "GRUEncoder",
    "GRUMemory",
    "GaussianActor",
    "GaussianBlock",
    "GaussianLatent",
    "GaussianRewardDecoder",
    "GoalCritic",
    "Guidance",
    "HistoryEncoder",
    "ImageEncoder",
    "JoinedEncoder",
    "Latent",
    "LatentBlock",
    "LogitNormalBlock",
    "MaxMemory",
    "MeanEncoder",
    "MeanMemory",
    "Memory",
    "MixturePolicy",
    "NoContext",
    "NoMemory",
    "Part",
    "Policy",
    "Posterior",
    "ProductEncoder",
    "QCritic",
    "QuantileCritic",
    "ReachabilityCritic",
    "RecurrentEncoder",
    "RecurrentVAE",
    "SetAttentionEncoder",
    "StateDecoder",
    "StepLatent",
    "TanhGaussianPolicy",
    "TaskDecoder",
    "TemperedProductEncoder",
    "TransformerEncoder",
    "TransformerMemory",
    "TrueTask",
    "Trunk",
    "WeightedCritic",
    "WorldModel",
    "frozen",
    "polyak_update",
]
