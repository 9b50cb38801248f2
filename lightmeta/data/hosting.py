"""Where an agent acts, if its method learns on an accelerator."""

import os

import gymnasium
import torch

from lightmeta.catalog import FAMILIES
from lightmeta.data.replaying import frozen_agent
from lightmeta.envs.adapters.gym import GymFamily
from lightmeta.envs.derived import DerivedFamily
from lightmeta.envs.family import TaskFamily
from lightmeta.methods import Method

# For more rows than this, an accelerator's products make up for its launches and copies.
FEW_ROWS = 64


def acts_on_host(family: TaskFamily, method: Method, rows: int) -> bool:
    """Whether a copy of the agent on the CPU is faster: a small one of ours, for a few Gymnasium envs."""
    while isinstance(family, DerivedFamily):
        family = family.base
    is_remote = method.trainer.strategy.root_device != torch.device("cpu")
    is_small = rows <= FEW_ROWS and method.spec.vector_size == method.spec.observation_size
    return is_remote and is_small and isinstance(family, GymFamily) and bool(frozen_agent(method.agent()))


def may_overlap(env: object, method: Method) -> bool:
    """Whether another process can collect unasked. A user's own env may allow no second copy."""
    registered = gymnasium.registry.get(env) if isinstance(env, str) else None
    is_known = env in tuple(FAMILIES) or str(registered and registered.entry_point).startswith("gymnasium.")
    has_cores = (os.cpu_count() or 1) >= 2 * method.trainer.num_devices
    is_patient = not (method.needs_own_trials or method.clones_controller or method.spec.open_ended)
    return is_known and has_cores and is_patient
