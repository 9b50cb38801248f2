"""lightmeta against SBX and Stable-Baselines3, in one process and on one core or one GPU."""

import importlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from timings import DEVICE, Rows, fit, seconds_of

PEERS = {"SBX": "sbx", "SB3": "stable_baselines3"}
RAW = "--model.normalize_observations=false --model.normalize_returns=false"
CHEETAH_RETURN, CHEETAH_STEPS = 6000, 5000
Peer = Callable[[Any], Any]


def cart_poles(count: int) -> Any:
    # The page is also rendered where no peer is installed.
    from stable_baselines3.common.env_util import make_vec_env

    return make_vec_env("CartPole-v1", count)


def _sac(width: int) -> tuple[str, Peer]:
    ours = f"--config=paper/sac-pendulum.yaml --model.hidden_sizes=[{width},{width}] --model.warmup_steps=200"
    layers = {"net_arch": [width, width]}
    return ours, lambda peer: peer.SAC(
        "MlpPolicy", "Pendulum-v1", learning_starts=200, policy_kwargs=layers, seed=0
    )


def _ppo(peer: Any) -> Any:
    settings = {"n_steps": 256, "batch_size": 256, "n_epochs": 8, "learning_rate": 1e-3, "ent_coef": 0.01}
    return peer.PPO("MlpPolicy", cart_poles(16), **settings, seed=0)


def _dqn(peer: Any) -> Any:
    settings = {"batch_size": 128, "learning_starts": 2000, "train_freq": 1, "gradient_steps": 2}
    settings |= {
        "learning_rate": 1e-3,
        "target_update_interval": 200,
        "policy_kwargs": {"net_arch": [64, 64]},
    }
    return peer.DQN("MlpPolicy", cart_poles(8), **settings, seed=0)


def _greedy_return(model: Any, episodes: int) -> float:
    env, returns = gymnasium.make(model.env.get_attr("spec")[0].id), np.zeros(episodes)
    for episode in range(episodes):
        (observation, _), ends = env.reset(seed=episode), [False]
        while not any(ends):
            observation, reward, *ends, _ = env.step(model.predict(observation, deterministic=True)[0])
            returns[episode] += reward
    return returns.mean()


def _compiled(make: Peer, module: str, steps: int) -> Any:
    """A fresh model. An earlier one has borne the cost of JAX's compiling."""
    make(peer := importlib.import_module(module)).learn(steps)
    return make(peer)


def _training_seconds(result: dict[str, Any]) -> float:
    return result["seconds"] - result["seconds_by_phase"]["evaluating"]


def beside_peers() -> Rows:
    dqn = (
        f"--config=dqn.yaml {RAW} --model.updates_per_step=0.25 --model.critic=null --model.max_grad_norm=10"
    )
    cases = {"SAC, 256×2": (*_sac(256), 6000)}
    if DEVICE == "cpu":
        wide, peer = _sac(256)
        cases |= {
            "The same in float32": (f"{wide} --trainer.precision=32-true", peer, 6000),
            "SAC, 64×2": (*_sac(64), 8000),
            "PPO, 64×2, 16 envs": (f"--config=ppo.yaml {RAW}", _ppo, 25 * 4096),
            "DQN, 64×2, 8 envs": (dqn, _dqn, 40_000),
        }
    rows = []
    for name, (arguments, make, steps) in cases.items():
        result = fit(f"{arguments} --total_steps={steps} --trainer.limit_val_batches=0")
        rates = {"lightmeta": result["env_steps"] / _training_seconds(result)}
        returns = [result["returns_by_episode"][0]]
        for peer, module in PEERS.items():
            model = _compiled(make, module, steps // 15)
            rates[peer] = steps / seconds_of(partial(model.learn, steps))
            returns.append(_greedy_return(model, 50))
        ratio = rates["lightmeta"] / max(rates[peer] for peer in PEERS)
        earned = ", ".join(f"{each:.0f}" for each in returns)
        rows.append({"Method": name, "Steps": steps, **rates, "Over the faster": ratio, "Returns": earned})
    return rows


def cheetah() -> Rows:
    """A peer stops at the return, or after twice the default's time."""
    result = fit("--config=default.yaml --data.env=HalfCheetah-v5 --total_steps=1e5", planned=False)
    seconds = _training_seconds(result)
    figures = {"The default": (result["env_steps"], seconds, result["returns_by_episode"][0])}
    for name in ("SAC", "TQC"):
        model = getattr(importlib.import_module("sbx"), name)(
            "MlpPolicy", "HalfCheetah-v5", learning_starts=CHEETAH_STEPS, seed=0
        )
        spent = earned = 0.0
        while spent < 2 * seconds and earned < CHEETAH_RETURN:
            start = time.perf_counter()
            model.learn(CHEETAH_STEPS, reset_num_timesteps=False)
            spent, earned = spent + time.perf_counter() - start, _greedy_return(model, 3)
        figures[f"SBX's {name}"] = model.num_timesteps, spent, earned
    return [
        dict(zip(["", "Env steps", "Seconds", "Return"], [name, *each], strict=True))
        for name, each in figures.items()
    ]
