"""One LightningModule for each paper, and the bases that they share."""

from lightmeta.methods.base import Method
from lightmeta.methods.borel import BOReL
from lightmeta.methods.clustering import TrajectoryClustering
from lightmeta.methods.dqn import DQN
from lightmeta.methods.dreamer import Dreamer
from lightmeta.methods.iqn import IQN
from lightmeta.methods.metacure import MetaCURE
from lightmeta.methods.model_based import ModelBasedMethod
from lightmeta.methods.mpc import MPC
from lightmeta.methods.off_policy import OffPolicyMethod
from lightmeta.methods.off_policy_varibad import OffPolicyVariBAD
from lightmeta.methods.pearl import PEARL
from lightmeta.methods.ppo import PPO, OnPolicyMethod
from lightmeta.methods.predictive_sac import PredictiveSAC
from lightmeta.methods.recurrent_sac import RecurrentSAC
from lightmeta.methods.rl2 import RL2
from lightmeta.methods.rssm import RSSM
from lightmeta.methods.sac import SAC, ActorCriticMethod
from lightmeta.methods.skew_fit import SkewFit
from lightmeta.methods.tdm import TDM
from lightmeta.methods.vae import VAE
from lightmeta.methods.varibad import VariBAD, VariBADVAE
from lightmeta.spec import Transitions

__all__ = [
    "DQN",
    "IQN",
    "MPC",
    "PEARL",
    "PPO",
    "RL2",
    "RSSM",
    "SAC",
    "TDM",
    "VAE",
    "ActorCriticMethod",
    "BOReL",
    "Dreamer",
    "MetaCURE",
    "Method",
    "ModelBasedMethod",
    "OffPolicyMethod",
    "OffPolicyVariBAD",
    "OnPolicyMethod",
    "PredictiveSAC",
    "RecurrentSAC",
    "SkewFit",
    "TrajectoryClustering",
    "Transitions",
    "VariBAD",
    "VariBADVAE",
]
