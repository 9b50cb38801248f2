"""What is measured of a finished run: through ``lightmeta.load``, on Gymnasium envs, with fresh tasks."""

import csv
import math
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
import yaml

import lightmeta
from lightmeta import planners
from lightmeta.agents.base import Agent, Experience, RandomAgent, State
from lightmeta.agents.stepping import select_rows
from lightmeta.catalog import FAMILIES
from lightmeta.nn.models.world_model import Arrivals
from lightmeta.planners import CEM, MPPI
from lightmeta.training.evaluation import score

LAST = "checkpoints/last.ckpt"


class Played(NamedTuple):
    """``returns [trials, episodes]``, and the last episode's ``actions [time, trials, ...]`` and end."""

    returns: np.ndarray
    task_ids: np.ndarray
    tasks: list[Any]
    actions: np.ndarray
    last_observations: np.ndarray


def data_settings(folder: Path) -> dict[str, Any]:
    return yaml.safe_load((folder / "config.yaml").read_text())["data"]["init_args"]


def logged(folder: Path, column: str) -> list[tuple[int, float]]:
    """The env steps and the value in each row of ``metrics.csv`` that has this ``column``."""
    with (folder / "metrics.csv").open(newline="") as file:
        return [(int(row["env_steps"]), float(row[column])) for row in csv.DictReader(file) if row[column]]


def play(folder: Path, trials: int, **overrides: Any) -> Played:
    data = data_settings(folder)
    name = f"lightmeta/{data['env']}-v0" if data["env"] in FAMILIES else data["env"]
    envs = [gymnasium.make(name, **data["env_kwargs"] or {}) for _ in range(trials)]
    family, rng = lightmeta.TaskDataModule(data["env"]).family, np.random.default_rng(20_260_101)
    # A small finite family is covered evenly.
    task_ids = np.arange(trials) % len(family.all_tasks or envs)
    tasks = [family.all_tasks[index] if family.all_tasks else family.sample_task(rng) for index in task_ids]
    for env, task in zip(envs, tasks, strict=True):
        if task:
            env.unwrapped.set_task(task)

    agent = lightmeta.load(folder / LAST, seed=0, num_envs=trials, **overrides)
    returns = np.zeros((trials, agent.spec.episodes_per_trial))
    for episode in returns.T:
        observations = [env.reset(seed=int(rng.integers(2**31)))[0] for env in envs]
        ended, actions = np.zeros(trials, dtype=bool), []
        while not ended.all():
            actions.append(agent.act(observations))
            rewards = np.zeros(trials)
            for row in np.flatnonzero(~ended):
                observations[row], rewards[row], terminated, truncated, _ = envs[row].step(actions[-1][row])
                ended[row] = terminated or truncated
            agent.observe(rewards, observations, np.zeros(trials), ended)
            episode += rewards
    return Played(returns, task_ids, tasks, np.array(actions), np.array(observations))


def on_test_tasks(data: lightmeta.TaskDataModule, agent: Agent, name: str) -> torch.Tensor:
    """The score of this ``name`` in one trial of each test task, ``[tasks, ...]``."""
    batches = range(math.ceil(len(data.tasks["test"]) / data.family.parallel_envs))
    return torch.cat([getattr(score(data.evaluation_trials(agent, "test", each)), name) for each in batches])


class Settled(Agent):
    """An ``agent`` whose memory takes in nothing after so many ``episodes``."""

    def __init__(self, agent: Agent, episodes: int) -> None:
        super().__init__()
        self.agent, self.episodes, self.noise_size = agent, episodes, agent.noise_size

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        return self.agent.initial_state(batch_size, device) | {"episodes_begun": torch.zeros(batch_size)}

    def start_episode(self, state: State, noise: torch.Tensor) -> State:
        return self.agent.start_episode(state, noise) | {"episodes_begun": state["episodes_begun"] + 1}

    def act(self, state: State, observation: torch.Tensor, *, deterministic: bool) -> torch.Tensor:
        return self.agent.act(state, observation, deterministic=deterministic)

    def observe(self, state: State, experience: Experience) -> State:
        informed = state | self.agent.observe(state, experience)
        return select_rows(state["episodes_begun"] <= self.episodes, informed, state)


def settled_success(folder: Path) -> dict[str, float]:
    """The success if, as in Meta-World's own evaluator, scored episodes show the agent no reward."""
    data = lightmeta.TaskDataModule(**data_settings(folder))
    model = lightmeta.Method.load_from_checkpoint(folder / LAST).eval()
    agent = Settled(model.agent(), data.family.test_protocol[0])
    return {"settled": on_test_tasks(data, agent, "success").mean()}


def swing(folder: Path, _: Played) -> dict[str, float]:
    """The highest validation return less the lowest, in the last fifth of the run."""
    curve = logged(folder, "val/return")
    return {"swing": np.ptp([value for steps, value in curve if steps > 0.8 * curve[-1][0]])}


def risk_taking(folder: Path, played: Played) -> dict[str, float]:
    """RiskyPoint's last episode: the share of double moves in its first two steps, and how near it ends."""
    gaps = np.linalg.norm(played.last_observations - [task["goal"] for task in played.tasks], axis=1)
    doubles = (played.actions[:2, :, 2] > 0).mean()
    return {"double_moves": doubles, "final_distance": gaps.mean(), "share_within_0.2": (gaps <= 0.2).mean()}


@torch.no_grad()
def model_quality(folder: Path, played: Played) -> dict[str, float]:
    """The planners' returns, and the squared error 15 steps ahead as a share of that of standing still.

    The error is taken along random actions, from the 5th, the 50th and the 150th step.
    """
    method, data = lightmeta.Method.load_from_checkpoint(folder / LAST), data_settings(folder)
    trials = lightmeta.TaskDataModule(data["env"], task_seed=1).evaluation_trials
    steps = [trials(RandomAgent(method.spec), "test", batch) for batch in range(6)]
    arrivals, model = Arrivals.along(lightmeta.Steps.from_trials(torch.cat(steps))), method.world_model
    errors = torch.zeros(2)
    for seen in (5, 50, 150):
        part = Arrivals(*(None if column is None else column[:, : seen + 15] for column in arrivals))
        predicted = model.observation(
            model.open_loop(part, method.normalizer, seen)[:, -1], method.normalizer
        )
        errors += (
            (torch.stack([predicted, part.observation[:, seen - 1]]) - part.observation[:, -1])
            .square()
            .mean((1, 2))
        )
    search = {"horizon": 8, "candidates": 48, "elites": 6, "iterations": 2}
    returns = {kind.__name__: play(folder, 50, planner=kind(**search)).returns.mean() for kind in (CEM, MPPI)}
    return {"open_loop_error": float(errors[0] / errors[1]), **returns}


def success_rates(
    folder: Path, batches: int, choices: dict[str, planners.Planner | None]
) -> dict[str, float]:
    """Each planner's share of goals reached with the run's model, on the first ``batches`` of its test."""
    data, rates = lightmeta.TaskDataModule(**data_settings(folder)), {}
    for name, planner in choices.items():
        agent = lightmeta.TDM.load_from_checkpoint(folder / LAST, planner=planner).eval().agent()
        rates[name] = (
            score(torch.cat([data.evaluation_trials(agent, "test", batch) for batch in range(batches)]))
            .success.mean()
            .item()
        )
    return rates


def other_planners(folder: Path) -> dict[str, float]:
    searches = [
        planners.RandomShooting(horizon=3, candidates=128),
        planners.GradientSearch(horizon=1, candidates=4, iterations=10),
        planners.ImplicitShooting(horizon=1),
        planners.Collocation(stride=5),
        planners.GoalSampling(),
    ]
    return success_rates(folder, 1, {type(planner).__name__: planner for planner in searches})


def wall_planners(folder: Path) -> dict[str, float]:
    return success_rates(folder, 5, {"GraphSearch": planners.GraphSearch(), "none": None})


def coverage(folder: Path) -> dict[str, float]:
    return {"coverage": logged(folder, "train/coverage")[-1][1]}


def coverage_and_hard_test(folder: Path) -> dict[str, float]:
    """Also the success of a run on the wall if it starts inside the cup, with the goal just under it."""
    settings = data_settings(folder)
    settings["env_kwargs"]["hard_test"] = True
    agent = lightmeta.Method.load_from_checkpoint(folder / LAST).eval().agent()
    success = on_test_tasks(lightmeta.TaskDataModule(**settings), agent, "success")
    return coverage(folder) | {"hard_test": success.mean()}
