"""An agent for a plain control loop: NumPy in, NumPy out."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeta.agents.base import Agent, Experience
from lightmeta.agents.probing import knowledge
from lightmeta.agents.stepping import advance, if_sound, select_rows
from lightmeta.errors import ConfigError, LightmetaError
from lightmeta.functional.choices import opened
from lightmeta.masks import encode_mask
from lightmeta.methods.estimating import Instruments
from lightmeta.nn.inference.monitor import Watch
from lightmeta.settings import checks
from lightmeta.spaces import Codec
from lightmeta.spec import Spec


class DeployedAgent:
    """A trained agent together with its memory, on the CPU. ``lightmeta.load`` makes one.

    With ``num_envs``, every argument and result has the envs as its first axis.
    """

    def __init__(
        self,
        agent: Agent,
        spec: Spec,
        *,
        instruments: Instruments | None = None,
        deterministic: bool = True,
        seed: int | None = None,
        num_envs: int | None = None,
    ) -> None:
        checks.positive(num_envs=num_envs)
        self.spec = spec
        self._agent, self._deterministic = agent, deterministic
        self._probe, self._monitor = instruments or Instruments()
        self._batched, self._rows = num_envs is not None, num_envs or 1
        self._generator = torch.Generator()
        self._generator.manual_seed(self._generator.seed() if seed is None else seed)
        with torch.no_grad():
            self._state = agent.initial_state(self._rows, torch.device("cpu"))
        self._starts = torch.ones(self._rows, dtype=torch.bool)
        self._steps = torch.zeros(self._rows)
        self._acted: tuple[Tensor, Tensor] | None = None
        self._unobserved = torch.zeros_like(self._starts)
        self._untold = torch.full_like(self._starts, agent.needs_task)
        self._watch = self._monitor.initial_state(self._rows) if self._monitor else None
        # The last finite value of each reading, and the rows in which one has lately been missing.
        self._held = torch.zeros(self._rows, spec.observation_size)
        self._is_whole, self._has_arrived = torch.ones_like(self._starts), torch.ones_like(self._starts)

    @property
    def needs_task(self) -> bool:
        """Whether this is the ``TrueTask`` control, whose ``reset`` must be given the task."""
        return self._agent.needs_task

    @property
    def needs_reward(self) -> bool:
        """Whether ``observe`` must be given rewards. One that trained with ``hide_reward`` ignores them."""
        return not self.spec.hide_reward

    @torch.no_grad()
    def reset(self, mask: Any = None, *, task: Any = None) -> None:
        """Begin a new task and forget the last one, in every env or in those where ``mask`` is true.

        Args:
            task: Only if it ``needs_task``: the numbers of each env's task, in the order of its sorted keys.
        """
        rows = torch.ones_like(self._starts) if mask is None else self._flags("mask", mask)
        fresh = self._agent.initial_state(self._rows, rows.device)
        if self.needs_task:
            if task is None or np.size(task) != self._rows * self.spec.task_size or isinstance(task, Mapping):
                raise ConfigError(self._ask_for_task())
            fresh = self._agent.tell_task(fresh, torch.tensor(np.float32(task)).view(self._rows, -1))
            self._untold = self._untold & ~rows
        elif task is not None:
            raise ConfigError("This agent infers its task, and cannot be told it. Leave out task.")
        self._state = select_rows(rows, fresh, self._state)
        self._starts, self._steps = self._starts | rows, self._steps * ~rows
        self._unobserved, self._held = self._unobserved & ~rows, self._held * ~rows.unsqueeze(1)
        self._is_whole, self._has_arrived = self._is_whole | rows, self._has_arrived | rows
        self._watch = self._watch and Watch(*(part.masked_fill(rows.unsqueeze(1), 0) for part in self._watch))

    @torch.no_grad()
    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """The action for a raw observation, in the environment's own action space.

        Args:
            action_mask: 1 for each value of each choice that is allowed, as the env gives it.
        """
        if self._untold.any():
            raise ConfigError(self._ask_for_task())
        flat, mask = self._flatten(observation), self._mask(action_mask)
        is_read = self._finite("observation", flat)
        self._held, self._is_whole = flat.where(is_read, self._held), is_read.all(1)
        self._notice_silence(flat := self._held)
        starts, self._starts = self._starts if self._starts.any() else None, torch.zeros_like(self._starts)
        if starts is not None and self._monitor and self._watch:
            self._watch = self._monitor.start_episode(self._watch, starts)
        step = partial(advance, self._agent, self.spec, deterministic=self._deterministic)
        with self._own_randomness():
            # What it sees is kept apart until observe(), so that asking twice does not count as two steps.
            self._state, self._seen, action = step(self._state, flat, starts=starts, mask=mask)
        self._acted, self._unobserved = (flat, action), torch.ones_like(self._starts)
        codec = self.spec.actions
        return codec.decode(action.numpy()) if self._batched else codec.decode_each(action.numpy())[0]

    @torch.no_grad()
    def observe(
        self, reward: Any, next_observation: Any, terminated: Any, truncated: Any, *, action: Any = None
    ) -> None:
        """Learn what the last action led to. An episode's end keeps the memory; only ``reset`` clears it.

        Args:
            reward: ``None`` will do, unless the agent ``needs_reward``.
            action: What the plant got in place of the agent's own action, as from another controller.
        """
        if self._acted is None:
            raise LightmetaError("observe() reports on the last action: call act() before each observe().")
        observation, own = self._acted
        applied = own if action is None else _finite("action", self._flatten(action, self.spec.actions))
        experience = Experience(observation, applied, self._reward(reward), self._flatten(next_observation))
        ended = self._flags("terminated", terminated) | self._flags("truncated", truncated)
        has_arrived = self._finite("reward", experience.reward)
        has_arrived &= self._finite("observation", experience.next_observation).all(1)
        is_sound = has_arrived & self._is_whole
        if not (all_sound := bool(is_sound.all())):
            # What is learned from these is dropped, but a network may refuse them.
            experience = Experience(*(each.nan_to_num(0, 0, 0) for each in experience))
        with self._own_randomness():
            informed = self._agent.observe(self._seen, experience)
        informed = informed if all_sound else if_sound(is_sound, informed, self._seen)
        # A row that was reset since it acted must not learn from its old task.
        self._state = select_rows(self._unobserved, informed, self._state)
        if self._monitor and self._watch:
            self._watch = self._monitor.observe(self._watch, experience, is_sound & self._unobserved)
        self._is_whole, self._has_arrived = torch.ones_like(ended), has_arrived | ~self._unobserved
        self._starts, self._acted = self._starts | ended, None
        self._steps = self._steps + self._unobserved

    @property
    def out_of_range(self) -> Any:
        """Whether recent steps are unlike those of training, or the latest had a NaN or infinite reading.

        It is ``None`` for an agent without the flag: that of an unfinished run or of an earlier release.
        """
        if not (self._monitor and self._watch):
            return None
        flags = self._monitor.out_of_range(self._watch) | ~(self._is_whole & self._has_arrived)
        return flags.numpy() if self._batched else bool(flags)

    @property
    def belief(self) -> dict[str, np.ndarray]:
        """What the agent thinks of the task. It is empty for an agent without memory."""
        with torch.no_grad():
            belief = self._agent.belief(self._state)
        return {name: (value if self._batched else value[0]).numpy().copy() for name, value in belief.items()}

    @property
    def task_estimate(self) -> dict[str, dict[str, Any]]:
        """The ``mean`` and ``std`` of each numeric parameter of the task, in its own units and shape.

        It is empty for an agent without memory, for tasks without numbers, and for a checkpoint of 0.1.0.
        """
        if self._probe is None:
            return {}
        with torch.no_grad():
            estimate = self._probe(knowledge(self._agent, self._state), self._steps)
        means, spreads = map(self.spec.split_task, estimate)

        def plain(rows: Tensor) -> Any:
            return rows.numpy() if self._batched else rows.item() if rows.ndim == 1 else rows[0].numpy()

        return {name: {"mean": plain(means[name]), "std": plain(spreads[name])} for name in means}

    def _reward(self, reward: Any) -> Tensor:
        if not self.needs_reward:
            return torch.zeros(self._rows)
        if reward is None:
            raise ConfigError(
                "reward is None, but this agent was trained to read rewards. Give the reward, or train one "
                "that needs none, with --data.hide_reward=true."
            )
        return self._column("reward", reward)

    def _ask_for_task(self) -> str:
        numbers = f"{self.spec.task_size} number(s) for each env"
        return f"This agent must be told its task: call reset(task=...) with {numbers}."

    def _notice_silence(self, observation: Tensor) -> None:
        """Warn if the env has moved on since the last action, and the memory has not been told."""
        if self._state and self._acted and (self._acted[0] != observation)[self._unobserved].any():
            warnings.warn(
                "act() got a new observation, but observe() was not called after the last action. This agent "
                "has a memory, which stays empty without it, so it cannot adapt.",
                stacklevel=4,
            )

    def _flatten(self, values: Any, codec: Codec | None = None) -> Tensor:
        codec = codec or self.spec.observations
        flat = torch.as_tensor(codec.encode(values) if self._batched else codec.encode_each([values]))
        if len(flat) != self._rows:
            raise ConfigError(f"Expected {self._rows} {codec.what}s, one for each env, but got {len(flat)}.")
        return flat.to("cpu", copy=True)

    def _finite(self, name: str, values: Tensor) -> Tensor:
        """Which ``values`` are. An agent without the flag could not report others, so it refuses them."""
        return (values if self._monitor else _finite(name, values)).isfinite()

    def _flags(self, name: str, values: Any) -> Tensor:
        return _finite(name, self._column(name, values)).bool()

    def _mask(self, raw: Any) -> Tensor | None:
        codec = self.spec.actions
        if raw is None:
            return None
        if not codec.groups:
            raise ConfigError("action_mask does not apply: this agent's actions hold no choice.")
        mask = torch.from_numpy(encode_mask(codec, raw, self._rows)).float()
        if not torch.equal(mask, opened(mask, codec.groups)):
            raise ConfigError("action_mask must allow at least one value of each choice.")
        return mask

    def _column(self, name: str, values: Any) -> Tensor:
        values = values.detach().cpu() if isinstance(values, Tensor) else values
        column = torch.tensor(np.asarray(values, dtype=np.float32).reshape(-1))
        if len(column) != self._rows:
            raise ConfigError(f"{name} must have one value for each of {self._rows} envs, not {len(column)}.")
        return column

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Agents draw from torch's global generator, so lend it this agent's own stream."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._generator.get_state())
            yield
            self._generator.set_state(torch.get_rng_state())


def _finite(name: str, values: Tensor) -> Tensor:
    """Checked before anything changes, so that the memory outlives a faulty reading."""
    if not values.isfinite().all():
        raise ConfigError(f"{name} holds a NaN or an infinity. The agent's memory is as it was.")
    return values
