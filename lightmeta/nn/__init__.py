"""Networks. Those that derive from ``Part`` can be swapped in a config."""

from lightmeta.nn.actors import Actor, BoundedGaussianActor, CategoricalActor, GaussianActor
from lightmeta.nn.belief import BeliefVAE
from lightmeta.nn.context import (
    CausalEncoder,
    ContextEncoder,
    MeanEncoder,
    NoContext,
    ProductEncoder,
    SetAttentionEncoder,
    TemperedProductEncoder,
    TrueTask,
)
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
from lightmeta.nn.frame_vae import ContextVAE, FrameVAE, RecurrentVAE
from lightmeta.nn.goal_critics import DistanceCritic, GoalCritic, ReachabilityCritic
from lightmeta.nn.head import Choices
from lightmeta.nn.history import GRUEncoder, HistoryEncoder, TransformerEncoder
from lightmeta.nn.images import ConvEncoder, FlatPixels, ImageEncoder, Perception
from lightmeta.nn.latents import CategoricalLatent, GaussianLatent, Latent
from lightmeta.nn.layers import MLP, StackedMLP, frozen, polyak_update
from lightmeta.nn.mixture import MixturePolicy
from lightmeta.nn.normalizer import Evidence, Normalizer
from lightmeta.nn.ordered_context import CausalAttentionEncoder, RecurrentEncoder
from lightmeta.nn.part import Part
from lightmeta.nn.policies import CategoricalPolicy, EpsilonGreedyPolicy, Policy, TanhGaussianPolicy
from lightmeta.nn.quantile_critic import QuantileCritic
from lightmeta.nn.step_latent import StepLatent
from lightmeta.nn.task_latents import (
    CategoricalBlock,
    DeterministicBlock,
    DirichletBlock,
    GaussianBlock,
    LatentBlock,
    LogitNormalBlock,
    Posterior,
    TaskLatent,
)
from lightmeta.nn.world_model import Arrivals, WorldModel

__all__ = [
    "MLP",
    "Actor",
    "Arrivals",
    "BeliefVAE",
    "BernoulliRewardDecoder",
    "BoundedGaussianActor",
    "CategoricalActor",
    "CategoricalBlock",
    "CategoricalLatent",
    "CategoricalPolicy",
    "CausalAttentionEncoder",
    "CausalEncoder",
    "CellRewardDecoder",
    "Choices",
    "ContextEncoder",
    "ContextVAE",
    "ConvEncoder",
    "Critic",
    "Decoder",
    "DeterministicBlock",
    "DirichletBlock",
    "DistanceCritic",
    "EpsilonGreedyPolicy",
    "Evidence",
    "FlatPixels",
    "FrameVAE",
    "GRUEncoder",
    "GaussianActor",
    "GaussianBlock",
    "GaussianLatent",
    "GaussianRewardDecoder",
    "GoalCritic",
    "HistoryEncoder",
    "ImageEncoder",
    "Latent",
    "LatentBlock",
    "LogitNormalBlock",
    "MeanEncoder",
    "MixturePolicy",
    "NoContext",
    "Normalizer",
    "Part",
    "Perception",
    "Policy",
    "Posterior",
    "ProductEncoder",
    "QCritic",
    "QuantileCritic",
    "ReachabilityCritic",
    "RecurrentEncoder",
    "RecurrentVAE",
    "RewardDecoder",
    "SetAttentionEncoder",
    "StackedMLP",
    "StateDecoder",
    "StepDecoder",
    "StepLatent",
    "TanhGaussianPolicy",
    "TaskDecoder",
    "TaskLatent",
    "TemperedProductEncoder",
    "TransformerEncoder",
    "TrueTask",
    "WorldModel",
    "frozen",
    "polyak_update",
]
