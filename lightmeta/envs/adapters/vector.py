"""A Gymnasium vector env, in NumPy or torch, as a task family."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from lightmeta.envs.adapters.fields import Hide
from lightmeta.envs.adapters.group import (
    attribute,
    info_values,
    mask_of,
    naming_crashes,
    require_announced,
    unpacked,
)
from lightmeta.envs.adapters.gym import EnvFamily
from lightmeta.envs.adapters.remapping import require_remapped_masks
from lightmeta.envs.family import SEED_LIMIT, Maker, Outcome, Simulator, host_flags
from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError
from lightmeta.masks import encode_mask

Info = Mapping[str, Any]
FINAL_KEYS = ("final_obs", "final_observation")


class VectorFamily(EnvFamily):
    """One vector env, for training and evaluation alike. It has ``set_tasks(tasks)`` if it has tasks.

    Args:
        make: Creates it, from ``num_envs``.
        episode_steps: The time limit, if it should not be the env's own.
        num_envs: Its rows, summed over the devices.
        hide: What the agent must not see.

    Attributes:
        device: Where its tensors are, or ``None`` if it speaks NumPy.
    """

    def __init__(self, make: Maker, episode_steps: int | None, num_envs: int, hide: Hide) -> None:
        self.make, self.num_envs, self.rows = make, num_envs, num_envs
        self._env: Any = None
        self.device: torch.device | None = None
        env = self.env
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        limit = episode_steps or attribute(env, "episode_steps") or attribute(env, "max_episode_steps")
        # EnvPool has it here.
        config = attribute(env, "config")
        limit = limit or (config.get("max_episode_steps") if isinstance(config, Mapping) else None)
        limits = _of_sub_envs(env, "_max_episode_steps") or _of_sub_envs(env, "episode_steps")
        limit = limit or (max(limits) if limits and all(limits) else None)
        self.episode_steps, self.parallel_envs = int(limit) if limit else None, num_envs
        self.mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._read_tasks("set_tasks", env)
        if not self.has_tasks and any(_sub_envs_have(env, "set_task") + _sub_envs_have(env, "sample_task")):
            raise ConfigError(
                "env is a vector env whose sub-envs have tasks, which it cannot hand out. Name the single "
                "env, and set data.workers for processes; or give it sample_task(rng) and set_tasks(tasks)."
            )
        self._info_type: type = dict
        self._sub_masks = any(_sub_envs_have(env, "action_masks"))
        if self._sub_masks and not all(_sub_envs_have(env, "action_masks")):
            raise ConfigError("env is a vector env, and only some of its sub-envs have action_masks.")
        self._read_spaces(hide)
        if self.has_action_mask and isinstance(env.unwrapped, SyncVectorEnv):
            require_remapped_masks(env.unwrapped.envs[0])
        elif self.has_action_mask and isinstance(env.unwrapped, AsyncVectorEnv):
            # Another process's wrappers cannot be looked into.
            with closing(env.unwrapped.env_fns[0]()) as single:
                require_remapped_masks(single)
        if not issubclass(self._info_type, Mapping):
            raise ConfigError(
                f"env gives its info as a {self._info_type.__name__}, but a vector env's must be one dict. "
                "Remove the wrapper that converts it, such as DictInfoToList."
            )

    @property
    def env(self) -> Any:
        if self._env is None:
            self._env = self.make(num_envs=self.rows)
            if (rows := self._env.num_envs) != self.rows:
                raise ConfigError(f"env was given num_envs={self.rows}, but has {rows}. Set data.num_envs.")
        return self._env

    def begin(self, tasks: Sequence[Task], seed: int) -> tuple[Any, Info]:
        if self.has_tasks:
            attribute(self.env, "set_tasks")(list(tasks))
        return self.env.reset(seed=seed % (SEED_LIMIT - self.rows))

    def mask(self, info: Info) -> Any:
        """The raw mask of the vector env, or else those of its sub-envs, if there are any."""
        if (mask := mask_of(self.env, info)) is not None or not self._sub_masks:
            return mask
        return np.fromiter(self.env.unwrapped.call("action_masks"), object)

    def raw_actions(self, actions: Tensor) -> Any:
        return self.actions.decode(actions.to(self.device) if self.device else actions.cpu().numpy())

    def _first_step(self, task: Task) -> Iterator[tuple[Any, Any]]:
        observation, info = self.begin([task] * self.rows, 0)
        codec, self._info_type = self.reading.observations, type(info)
        leaves = (codec.pick(observation, field) for field in codec.fields)
        self.device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
        yield observation, (mask := self.mask(info))
        actions = torch.from_numpy(self._gentle_actions(mask, self.rows))
        observation, *_, info = self.env.step(self.raw_actions(actions))
        yield observation, info.get("action_mask")

    def share_among(self, devices: int) -> None:
        self._resize(-(-self.num_envs // devices))

    def simulator_size(self, trials: int) -> int:
        return self.rows

    def simulator(self, num_envs: int, device: torch.device) -> Simulator:
        self._resize(num_envs)
        return VectorSimulator(self, device)

    def _resize(self, rows: int) -> None:
        if rows != self.rows:
            self.close()
            self.rows = rows

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
            self._env = None


class VectorSimulator(Simulator):
    """Steps every row, and resets them all at once.

    Resetting single rows has no one spelling, and some envs reset every row when asked to. So a row whose
    episode is over plays on until all are: uncounted, unless the env is known to have ``restarted`` it.
    """

    resets_together = True

    def __init__(self, family: VectorFamily, device: torch.device) -> None:
        self.family, self.device, self.env = family, device, family.env
        self.observations, self.actions, self.masked = family.reading
        self._mask: Tensor | None = None
        self._ended = self._going = np.zeros(family.rows, dtype=bool)

    def start(self, tasks: Sequence[Task], seed: int) -> Tensor:
        self._ended = np.zeros_like(self._ended)
        with naming_crashes(lambda: "set_tasks or reset"):
            return self._read(*self.family.begin(tasks, seed))

    def change_tasks(self, tasks: Sequence[Task], rows: np.ndarray) -> None:
        with naming_crashes(lambda: "set_tasks, in mid-episode"):
            attribute(self.env, "set_tasks")(list(tasks))

    def reset(self, rows: np.ndarray) -> Tensor:
        if self._going.any() and self.restarted is not None and self.restarted[rows].all():
            return self._observation
        self._ended = np.zeros_like(self._ended)
        with naming_crashes(lambda: "reset"):
            return self._read(*self.env.reset())

    def action_mask(self) -> Tensor | None:
        return self._mask

    def step(self, action: Tensor, rows: np.ndarray) -> Outcome:
        with naming_crashes(lambda: "step"):
            observation, reward, terminated, truncated, info = unpacked(
                self.env.step(self.family.raw_actions(action)), "step"
            )
            terminated, truncated = host_flags(terminated), host_flags(truncated)
            reward = self._tensor(reward).reshape(-1).clone()
            arrival = self._read(observation, info)
            signals = self._signals(info, reward)
            outcome = Outcome(
                arrival, reward, *signals, terminated, truncated, self._mask, self._numbers(info)
            )
            ended = terminated | truncated
            # The info gives away a same-step reset that the metadata does not declare.
            same_step = self.family.mode is AutoresetMode.SAME_STEP or any(key in info for key in FINAL_KEYS)
            if same_step and (ended & rows).any():
                outcome = self._before_reset(outcome, info, ended & rows)
            if ended.any() and self.family.mode is AutoresetMode.DISABLED:
                # It refuses to step a finished row.
                outcome, mask = outcome._replace(observation=arrival.clone()), self._mask
                after = self._read(*self.env.reset(options={"reset_mask": ended.copy()}))
                if not torch.equal(
                    self._where(rows & ~ended, after, outcome.observation).nan_to_num(),
                    outcome.observation.nan_to_num(),
                ):
                    raise ConfigError(
                        'Its reset(options={"reset_mask": mask}) also changed rows outside the mask. Reset '
                        "only those inside, and return the others' observations as they were."
                    )
                self._mask = self._where(ended, self._mask, mask)
            if same_step or self.family.mode is AutoresetMode.DISABLED:
                self.restarted = ended
            elif "autoreset_mode" in self.env.metadata:
                # An env that declares nothing may never reset by itself.
                self.restarted = self._ended & ~ended & host_flags(reward == 0)
            self._ended, self._going = ended, rows & ~ended
            return outcome

    def _before_reset(self, outcome: Outcome, info: Info, ended: np.ndarray) -> Outcome:
        """``outcome``, with the true arrivals of the rows that the env has already reset."""
        final = next((info[key] for key in FINAL_KEYS if key in info), None)
        if final is None:
            raise ConfigError(
                'It reset a row in the step that ended it, but info["final_obs"] does not say where that '
                "step led. Turn that on in the simulator, or disable its autoreset."
            )
        arrival, indices, codec = outcome.observation.clone(), ended.nonzero()[0], self.observations
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            columns = [[codec.pick(final[row], field) for row in indices] for field in codec.fields]
            leaves = [torch.stack(each) if isinstance(each[0], Tensor) else each for each in columns]
        else:
            leaves = [codec.pick(final, field)[indices] for field in codec.fields]
        arrival[indices] = self._tensor(codec.join(leaves))
        last = info.get("final_info")
        last = last if isinstance(last, Mapping) else info
        dense_reward, success = self._signals(last, outcome.reward)
        mask = self._read_mask(last, None if last is info else last.get("action_mask"))
        now, then = outcome.info or {}, self._numbers(last)
        return outcome._replace(
            observation=arrival,
            info={
                name: np.where(ended, then.get(name, np.nan), now.get(name, np.nan))
                for name in {**now, **then}
            },
            dense_reward=self._where(ended, dense_reward, outcome.dense_reward),
            success=self._where(ended, success, outcome.success),
            action_mask=self._where(ended, mask, outcome.action_mask),
        )

    def _read(self, observation: Any, info: Info) -> Tensor:
        if self.masked:
            self._mask = self._read_mask(info, self.family.mask(info))
        else:
            require_announced(info, self.actions)
        self._observation = self._tensor(self.observations.encode(observation))
        return self._observation

    def _read_mask(self, info: Info, mask: Any) -> Tensor | None:
        if not self.masked:
            return None
        flags = encode_mask(self.actions, mask, self.env.num_envs)
        if "_action_mask" in info:
            flags[~host_flags(info["_action_mask"])] = True
        return torch.from_numpy(flags).to(self.device)

    def _signals(self, info: Info, reward: Tensor) -> tuple[Tensor, Tensor]:
        """The dense reward and the success flag. Gymnasium marks the rows that have a key under ``_key``."""

        def column(names: Sequence[str], default: Tensor) -> Tensor:
            if (name := next(filter(info.__contains__, names), None)) is None:
                return default
            values, present = self._tensor(info[name]).reshape(-1).clone(), info.get(f"_{name}")
            return values if present is None else self._where(host_flags(present), values, default)

        no_flag = torch.full_like(reward, torch.nan)
        return column(["dense_reward"], reward), column(["success", "is_success"], no_flag)

    def _numbers(self, info: Info) -> dict[str, np.ndarray]:
        """The values of ``info``, if they are wanted, without the flags of the rows that have each."""
        if not self.reports_info:
            return {}
        own = {key: value for key, value in info.items() if key not in (*FINAL_KEYS, "final_info")}
        found, numbers = info_values(own, (self.env.num_envs,)), {}
        for name, values in found.items():
            path, dot, key = name.rpartition(".")
            if not key.startswith("_"):
                numbers[name] = np.where(found.get(f"{path}{dot}_{key}", True), values, np.nan)
        return numbers

    def _where(self, rows: np.ndarray, chosen: Any, others: Any) -> Any:
        if chosen is None:
            return None
        return chosen.where(torch.from_numpy(rows).to(self.device).view(-1, *[1] * (chosen.ndim - 1)), others)

    def _tensor(self, values: Any) -> Tensor:
        values = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float32))
        return values.to(self.device, torch.float32)


def _sub_envs_have(env: VectorEnv, name: str) -> tuple[bool, ...]:
    """One flag for each sub-env, if ``env`` is made of single envs."""
    inner = env.unwrapped
    return inner.call("has_wrapper_attr", name) if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else ()


def _of_sub_envs(env: Any, name: str) -> tuple[Any, ...]:
    """An attribute of each sub-env, if all have it."""
    return env.unwrapped.call(name) if set(_sub_envs_have(env, name)) == {True} else ()
