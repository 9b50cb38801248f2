"""From a checkpoint to an agent."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightmeta.deploy.agent import DeployedAgent
from lightmeta.errors import CheckpointError
from lightmeta.methods import Method


def load(
    path: str | Path,
    *,
    deterministic: bool = True,
    seed: int | None = None,
    num_envs: int | None = None,
    trust: Sequence[str] = (),
    **overrides: Any,
) -> DeployedAgent:
    """Load a trained agent. It needs no Trainer, config or environment.

    Args:
        path: A checkpoint, such as ``runs/pearl/seed-0/checkpoints/last.ckpt``.
        deterministic: Take the policy's likeliest action. PEARL still samples a task for each episode.
        seed: Fixes the samples of latents and actions.
        num_envs: Serve this many environments in batched calls.
        trust: The modules that a checkpoint from someone else may import. Your own need none.
        **overrides: Settings of the method that replace the saved ones, such as ``planner``.
    """
    method = load_acting(path, trust=trust, **overrides)
    options: dict[str, Any] = {"deterministic": deterministic, "seed": seed, "num_envs": num_envs}
    return DeployedAgent(method.agent(), method.spec, instruments=method.instruments(), **options)


def load_acting(path: str | Path, **overrides: Any) -> Method:
    """The saved method in evaluation mode, if it can act."""
    method = Method.load_from_checkpoint(path, **overrides).eval()
    if not method.acts:
        name = type(method).__name__
        raise CheckpointError(f"{path} holds a {name}, which does not act. Use {name}.load_from_checkpoint.")
    if broken := [name for name, weight in method.named_parameters() if weight.isnan().any()]:
        raise CheckpointError(f"{path} is damaged: its {broken[0]} holds NaN.")
    return method
