"""Finding a wrapper that renames an env's actions, and leaves its mask as it was."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium
import numpy as np

from lightmeta.envs.adapters.fields import action_codec
from lightmeta.envs.adapters.group import keeping_streams, mask_of
from lightmeta.errors import ConfigError
from lightmeta.masks import encode_mask

# So many allowed actions are sent through the wrappers. None is changed so often by chance.
STEPS, TRIES = 128, 4


class _Watching(gymnasium.Wrapper):
    """Notes the flat actions that reach the env inside it. If it ``guards`` that, no forbidden one does."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.actions, self.rng = action_codec(env.action_space), np.random.default_rng(0)
        self.guards = False
        self.got: list[tuple[np.ndarray, bool]] = []

    def reset(self, **kwargs: Any) -> Any:
        return self._noting_mask(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        chosen = self.actions.encode_each([action])[0, self.actions.numbers :] > 0
        forbidden = self.guards and (chosen & ~self.allowed()[self.actions.numbers :]).any()
        self.got.append((chosen, bool(forbidden)))
        return self._noting_mask(self.env.step(self.any_allowed() if forbidden else action))

    def _noting_mask(self, result: Any) -> Any:
        # An outer wrapper may change it in place.
        self.mask = copy.deepcopy(mask_of(self.env, result[-1]))
        return result

    def allowed(self) -> np.ndarray:
        return encode_mask(self.actions, self.mask, 1)[0]

    def any_allowed(self) -> Any:
        scores = self.rng.uniform(0.1, 1, self.actions.size) * self.allowed()
        scores[: self.actions.numbers] = 0
        return self.actions.decode_each(scores[None].astype(np.float32))[0]


def require_remapped_masks(env: gymnasium.Env) -> None:
    """Refuse an ``env`` in which what its mask allows is renamed to what is forbidden. It steps the env."""
    layers = [layer for layer in _wrappers(env) if type(layer).__module__ != "gymnasium.wrappers.common"]
    if all(type(layer).step is gymnasium.Wrapper.step for layer in layers):
        return
    culprit = None
    # A fault of the env's is left for the first trial, which can name its task.
    with keeping_streams(), ExitStack() as undo, suppress(Exception):
        watchers = [_Watching(env)]
        for layer in layers:
            with suppress(ConfigError):  # Inside, the actions may be of a space that no agent could have.
                watchers.append(_Watching(inner := layer.env))
                undo.callback(setattr, layer, "env", inner)
                layer.env = watchers[-1]
        if inside := _first_to_get_renamed(watchers):
            culprit = next(layer for layer in layers if layer.env is inside)
    if culprit:
        raise ConfigError(
            f"{type(culprit).__name__} remaps the env's actions but not their mask, which then forbids the "
            'wrong ones. Let it give the remapped mask, as info["action_mask"] or by its own action_masks().'
        )


def _first_to_get_renamed(watchers: list[_Watching]) -> _Watching | None:
    """The outermost that gets other actions than were chosen, if forbidden ones reach the mask's source."""
    (outer := watchers[0]).reset(seed=0)
    source = [each for each in watchers if each.mask is not None][-1]
    source.guards, steps, first = True, [], None
    for _ in range(STEPS):
        for each in watchers:
            each.got.clear()
        if any(outer.step(outer.any_allowed())[2:4]):
            outer.reset()
        if source.got:
            steps.append((chosen := outer.got[0][0], *source.got[0]))
            if source.got[0][1]:
                first = next(each for each in watchers if not np.array_equal(each.got[0][0], chosen))
    given, sent, forbidden = map(np.array, zip(*steps, strict=True))
    # A sticky or a noisy wrapper mostly passes an action on as it is.
    kept = (given & sent if given.shape == sent.shape else np.zeros_like(given)).any(0)
    always_renamed = ~kept & ((given.sum(0) >= TRIES) | ~kept.any())
    return first if (given[forbidden] & always_renamed).any() else None


def _wrappers(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    """Outermost first."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
