"""One LightningModule for each paper, and the bases that they share."""

from lightmeta.methods.actor_critic import ActorCriticMethod, Transitions
from lightmeta.methods.base import Method
from lightmeta.methods.off_policy import OffPolicyMethod
from lightmeta.methods.pearl import PEARL
from lightmeta.methods.sac import SAC

__all__ = ["PEARL", "SAC", "ActorCriticMethod", "Method", "OffPolicyMethod", "Transitions"]
