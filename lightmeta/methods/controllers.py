"""A controller that the user already has, as an agent."""

import copy
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeta.agents import Agent, Experience, State
from lightmeta.envs.adapters.wrappers import named_code, refusing
from lightmeta.errors import ConfigError
from lightmeta.spec import Spec


def is_controller(start: Any) -> bool:
    """Whether an ``init_from`` is a controller or its ``module:Name``, and so no checkpoint."""
    names_code = isinstance(start, str) and re.fullmatch(r"[\w./]{2,}:[^\W\d][\w.]*|\w:\w+", start)
    return callable(start) or bool(names_code and not Path(start).exists())


class UserController:
    """A class whose instances have ``act(observation)`` and perhaps ``reset()``, or a plain function.

    Args:
        source: It, or its ``module:Name``.
        setting: The setting that gave it, for messages.
    """

    def __init__(self, source: str | Callable[..., Any], setting: str) -> None:
        self.code, self.name = named_code(source, setting)
        self.label = f"{setting} {self.name}"
        if inspect.isclass(self.code) and not hasattr(self.code, "act"):
            raise ConfigError(f"{self.label} is a class without a method act(observation).")
        self.restarted(None)

    def restarted(self, instance: Any) -> Any:
        """``instance`` at the start of an episode; a new one if there is none, or if it has no ``reset``."""
        if not inspect.isclass(self.code):
            return self.code
        with refusing(f"{self.label} cannot be made without arguments, and reset."):
            instance = instance if hasattr(instance, "reset") else self.code()
            if hasattr(instance, "reset"):
                instance.reset()
        return instance


class ControllerAgent(Agent):
    """Gives each row its own instance of a ``controller``, which reads and gives the env's own values.

    Args:
        spec: The spaces that it knows. Any columns before those of its observation are not for it.
    """

    def __init__(self, controller: UserController, spec: Spec) -> None:
        super().__init__()
        self.controller, self.spec = controller, spec

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        self._instances: list[Any] = [None] * batch_size
        return {"starts": torch.ones(batch_size, dtype=torch.bool, device=device)}

    def start_episode(self, state: State, noise: Tensor) -> State:
        return {"starts": torch.ones_like(state["starts"])}

    def observe(self, state: State, experience: Experience) -> State:
        return {"starts": torch.zeros_like(state["starts"])}

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        for row in state["starts"].nonzero()[:, 0].tolist():
            self._instances[row] = self.controller.restarted(self._instances[row])
        codec, label = self.spec.observations, self.controller.label
        arrays = codec.split(observation[:, -codec.size :].cpu().numpy().copy())
        pairs = zip(codec.fields, arrays, strict=True)
        columns = [each.astype(np.uint8) if field.kind == "image" else each for field, each in pairs]
        # It may be a network of the user's.
        with refusing(f"{label} failed to act."), torch.inference_mode(False):
            # Copies, since it may write its next action into the same array.
            actions = [
                copy.deepcopy(getattr(instance, "act", instance)(codec.tree(values)))
                for instance, *values in zip(self._instances, *columns, strict=True)
            ]
        with refusing(f"{label} gave {actions[0]!r:.60}, which is no action of this env."):
            flat = torch.as_tensor(self.spec.actions.encode_each(actions), device=observation.device)
        if not flat.isfinite().all():
            raise ConfigError(f"{label} gave a NaN as its action.")
        return flat
