"""Recomputing what a simulator derives from the numbers that a task has changed."""

import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from lightmeta.errors import ConfigError

# From this version on, mj_setConst is known to follow a model's geometry too.
FOLLOWS_GEOMETRY = (4, 2)
GEOMETRY = {"geom_size", "geom_pos", "geom_quat", "site_pos", "site_quat", "body_ipos", "body_iquat"}


def refresh(simulator: Any, changed: Collection[str]) -> None:
    """Bring ``simulator`` up to date after its ``changed`` attributes were set, if it is of a known kind."""
    mujoco = sys.modules.get("mujoco")
    if mujoco and isinstance(simulator, mujoco.MjModel):
        _refresh_mujoco(mujoco, simulator, changed)


def _refresh_mujoco(mujoco: Any, model: Any, changed: Collection[str]) -> None:
    moved = model.body_ipos.any(1) | model.body_iquat[:, 1:].any(1)
    if len(simple := np.flatnonzero(moved & (model.body_simple > 0) & (model.body_dofnum > 0))):
        raise ConfigError(
            f"MuJoCo compiled body {simple[0]} as simple, so its body_ipos and body_iquat cannot change. "
            "Give it an off-centre <inertial> in the model's file."
        )
    if tuple(map(int, mujoco.__version__.split(".")[:2])) < FOLLOWS_GEOMETRY and GEOMETRY & {*changed}:
        _refresh_geometry(mujoco, model)
    # The search for contacts first looks at these summaries of each body's geoms.
    for name, join in [("contype", np.bitwise_or), ("conaffinity", np.bitwise_or), ("margin", np.maximum)]:
        if f"geom_{name}" in changed:
            (summary := getattr(model, f"body_{name}"))[:] = 0
            join.at(summary, model.geom_bodyid, getattr(model, f"geom_{name}"))
    try:
        # It overwrites the state that it is given.
        mujoco.mj_setConst(model, mujoco.MjData(model))
    except mujoco.FatalError as error:
        raise ConfigError(f"MuJoCo cannot follow this change of its model: {error}.") from None


def _refresh_geometry(mujoco: Any, model: Any) -> None:
    kinds, (x, y, z) = mujoco.mjtGeom, model.geom_size.T
    half_sizes_and_radius = {
        kinds.mjGEOM_SPHERE: ((x, x, x), x),
        kinds.mjGEOM_CAPSULE: ((x, x, x + y), x + y),
        kinds.mjGEOM_CYLINDER: ((x, x, y), np.hypot(x, y)),
        kinds.mjGEOM_ELLIPSOID: ((x, y, z), model.geom_size.max(1)),
        kinds.mjGEOM_BOX: ((x, y, z), np.linalg.norm(model.geom_size, axis=1)),
    }
    for kind, (half_sizes, radius) in half_sizes_and_radius.items():
        chosen = model.geom_type == int(kind)
        model.geom_aabb[chosen, 3:] = np.transpose(half_sizes)[chosen]
        model.geom_rbound[chosen] = radius[chosen]
    # The rest are shortcuts that assume the compiled geometry. Without them the results are the same.
    model.geom_sameframe[:] = model.site_sameframe[:] = model.body_sameframe[:] = 0
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MIDPHASE)
