"""One LightningModule for each paper, and the bases that they share."""

from lightmeta.methods.actor_critic import ActorCriticMethod
from lightmeta.methods.base import Method
from lightmeta.methods.borel import BOReL
from lightmeta.methods.clustering import TrajectoryClustering
from lightmeta.methods.dqn import DQN
from lightmeta.methods.dreamer import Dream, Dreamer
from lightmeta.methods.iqn import IQN
from lightmeta.methods.metacure import MetaCURE
from lightmeta.methods.model_based import ModelBasedMethod
from lightmeta.methods.mpc import MPC
from lightmeta.methods.off_policy import OffPolicyMethod
from lightmeta.methods.off_policy_varibad import OffPolicyVariBAD
from lightmeta.methods.on_policy import OnPolicyMethod, Rollout
from lightmeta.methods.pearl import PEARL
from lightmeta.methods.ppo import PPO
from lightmeta.methods.recurrent_sac import RecurrentSAC
from lightmeta.methods.rl2 import RL2
from lightmeta.methods.rssm import RSSM
from lightmeta.methods.sac import SAC
from lightmeta.methods.skew_fit import SkewFit
from lightmeta.methods.soft_learner import SoftLearner
from lightmeta.methods.tdm import TDM, GoalBatch
from lightmeta.methods.vae import VAE
from lightmeta.methods.varibad import VariBAD
from lightmeta.methods.varibad_vae import VariBADVAE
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
    "Dream",
    "Dreamer",
    "GoalBatch",
    "MetaCURE",
    "Method",
    "ModelBasedMethod",
    "OffPolicyMethod",
    "OffPolicyVariBAD",
    "OnPolicyMethod",
    "RecurrentSAC",
    "Rollout",
    "SkewFit",
    "SoftLearner",
    "TrajectoryClustering",
    "Transitions",
    "VariBAD",
    "VariBADVAE",
]
