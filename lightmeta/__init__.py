"""Meta-reinforcement learning on PyTorch Lightning and TorchRL.

Names load on first use, because importing torch takes seconds.
"""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

from lightmeta.catalog import FAMILIES, METHODS
from lightmeta.errors import CheckpointError, ConfigError, LightmetaError, TrainingError

if TYPE_CHECKING:
    from lightmeta.data import OfflineDataModule, TaskDataModule
    from lightmeta.deploy.exporting import export
    from lightmeta.deploy.loading import load
    from lightmeta.methods import (
        DQN,
        IQN,
        MPC,
        PEARL,
        PPO,
        RL2,
        RSSM,
        SAC,
        TDM,
        VAE,
        ActorCriticMethod,
        BOReL,
        Dreamer,
        MetaCURE,
        Method,
        ModelBasedMethod,
        OffPolicyMethod,
        OffPolicyVariBAD,
        OnPolicyMethod,
        PredictiveSAC,
        RecurrentSAC,
        SkewFit,
        TrajectoryClustering,
        VariBAD,
        VariBADVAE,
    )
    from lightmeta.runs.benchmarking import benchmark
    from lightmeta.runs.comparing import compare
    from lightmeta.runs.fitting import fit
    from lightmeta.runs.identifying import identify
    from lightmeta.runs.run import Run, Study
    from lightmeta.runs.testing import test
    from lightmeta.spaces import Field
    from lightmeta.spec import Spec, Steps

__version__ = "0.1.0"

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
    "CheckpointError",
    "ConfigError",
    "Dreamer",
    "Field",
    "LightmetaError",
    "MetaCURE",
    "Method",
    "ModelBasedMethod",
    "OffPolicyMethod",
    "OffPolicyVariBAD",
    "OfflineDataModule",
    "OnPolicyMethod",
    "PredictiveSAC",
    "RecurrentSAC",
    "Run",
    "SkewFit",
    "Spec",
    "Steps",
    "Study",
    "TaskDataModule",
    "TrainingError",
    "TrajectoryClustering",
    "VariBAD",
    "VariBADVAE",
    "benchmark",
    "compare",
    "export",
    "fit",
    "identify",
    "load",
    "test",
]

_SUBPACKAGES = (
    "agents",
    "callbacks",
    "cli",
    "data",
    "envs",
    "functional",
    "methods",
    "nn",
    "planners",
    "replay",
)
_MODULES = {
    **{name: entry.module for name, entry in METHODS.items()},
    **dict.fromkeys(
        ["Method", "OffPolicyMethod", "OnPolicyMethod", "ActorCriticMethod", "ModelBasedMethod"],
        "lightmeta.methods",
    ),
    **dict.fromkeys(["Spec", "Steps"], "lightmeta.spec"),
    "Field": "lightmeta.spaces",
    "OfflineDataModule": "lightmeta.data",
    "TaskDataModule": "lightmeta.data",
    "export": "lightmeta.deploy.exporting",
    "load": "lightmeta.deploy.loading",
    "fit": "lightmeta.runs.fitting",
    "test": "lightmeta.runs.testing",
    "identify": "lightmeta.runs.identifying",
    "compare": "lightmeta.runs.comparing",
    "benchmark": "lightmeta.runs.benchmarking",
    **dict.fromkeys(["Run", "Study"], "lightmeta.runs.run"),
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"lightmeta.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'lightmeta' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


for _name in FAMILIES:
    # Each env applies its family's time limit itself.
    gymnasium.register(f"lightmeta/{_name}-v0", "lightmeta.envs.registry:make_env", kwargs={"family": _name})
