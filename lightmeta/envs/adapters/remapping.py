"""Finding a wrapper that renames an env's actions, and leaves its mask as it was."""

import copy
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from lightmeta.envs.adapters.group import keeping_streams, mask_of
from lightmeta.errors import ConfigError

# So many actions are sent through a wrapper, twice.
SAMPLES = 64


class _Watching(gymnasium.Wrapper):
    """Notes the mask that leaves the env inside it: the object, and its values at that time."""

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        self.info_mask = info.get("action_mask")
        self.values = repr(self.info_mask)
        return observation, info


def require_remapped_masks(env: gymnasium.Env) -> None:
    """Refuse an ``env`` whose mask speaks of other actions than the agent's. It resets the env."""
    layers = list(_wrappers(env))
    for depth, layer in enumerate(layers):
        if not isinstance(layer, gymnasium.ActionWrapper):
            continue
        inner, watching = layer.env, _Watching(layer.env)
        with keeping_streams():
            layer.env = watching
            try:
                mask = env.reset(seed=0)[1].get("action_mask")
            finally:
                layer.env = inner
            if mask is None:
                has_own = any(hasattr(outer, "action_masks") for outer in layers[: depth + 1])
                passes_through = not has_own and mask_of(inner, {}) is not None
            else:
                passes_through = mask is watching.info_mask and repr(mask) == watching.values
            if passes_through and _renames_choices(layer):
                where = "its own action_masks()" if mask is None else 'info["action_mask"] in reset and step'
                raise ConfigError(
                    f"{type(layer).__name__} remaps the env's actions but not their mask, which would then "
                    f"forbid the wrong ones. Let it give the remapped mask, as {where}."
                )


def _wrappers(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    """Outermost first."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _renames_choices(wrapper: gymnasium.ActionWrapper) -> bool:
    """Whether it always turns some choice into one other. A sticky or a noisy wrapper does not."""
    space = copy.deepcopy(wrapper.action_space)
    space.seed(0)
    outcomes: dict[str, set[str]] = {}
    for action in [space.sample() for _ in range(SAMPLES)] * 2:
        sent = wrapper.action(copy.deepcopy(action))
        outcomes.setdefault(repr(_choices(space, action)), set()).add(
            repr(_choices(wrapper.env.action_space, sent))
        )
    return all(len(sent) == 1 for sent in outcomes.values()) and any(
        given not in sent for given, sent in outcomes.items()
    )


def _choices(space: gymnasium.Space, action: Any) -> list[int]:
    """The place of each choice among its values, which is all that a mask knows of it."""
    if isinstance(space, gymnasium.spaces.Dict):
        return [place for key, part in space.items() for place in _choices(part, action[key])]
    if isinstance(space, gymnasium.spaces.Tuple):
        return [place for pair in zip(space, action, strict=True) for place in _choices(*pair)]
    if isinstance(space, gymnasium.spaces.Box) and space.dtype is not None and space.dtype.kind == "f":
        return []
    return (np.ravel(action) - np.ravel(getattr(space, "start", 0))).astype(int).tolist()
