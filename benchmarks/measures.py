"""What is measured of finished runs."""

import csv
import math
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
import yaml

import lightmeta
from case import Figures
from lightmeta import Run, planners
from lightmeta.agents.base import Agent, Experience, RandomAgent, State
from lightmeta.agents.stepping import select_rows
from lightmeta.catalog import FAMILIES
from lightmeta.nn.models.world_model import Arrivals
from lightmeta.planners import CEM, MPPI
from lightmeta.training.evaluation import score


class Played(NamedTuple):
    """``returns [trials, episodes]``, and the last episode's ``actions [time, trials, ...]`` and end."""

    returns: np.ndarray
    task_ids: np.ndarray
    tasks: list[Any]
    actions: np.ndarray
    last_observations: np.ndarray


def data_settings(run: Run) -> dict[str, Any]:
    return yaml.safe_load((run.folder / "config.yaml").read_text())["data"]["init_args"]


def logged(run: Run, column: str) -> list[tuple[int, float]]:
    """The env steps and the value in each row of ``metrics.csv`` that has this ``column``."""
    with (run.folder / "metrics.csv").open(newline="") as file:
        return [(int(row["env_steps"]), float(row[column])) for row in csv.DictReader(file) if row[column]]


def play(run: Run, trials: int, **overrides: Any) -> Played:
    """Through ``lightmeta.load``, on Gymnasium envs, with tasks that no split has seen."""
    data = data_settings(run)
    name = f"lightmeta/{data['env']}-v0" if data["env"] in FAMILIES else data["env"]
    envs = [gymnasium.make(name, **data["env_kwargs"] or {}) for _ in range(trials)]
    family = lightmeta.TaskDataModule(data["env"], env_kwargs=data["env_kwargs"]).family
    rng = np.random.default_rng(20_260_101)
    # A small finite family is covered evenly.
    task_ids = np.arange(trials) % len(family.all_tasks or envs)
    tasks = [family.all_tasks[index] if family.all_tasks else family.sample_task(rng) for index in task_ids]
    for env, task in zip(envs, tasks, strict=True):
        if task:
            env.unwrapped.set_task(task)

    agent = run.agent(seed=0, num_envs=trials, **overrides)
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


def success_under(run: Run, settings: dict[str, Any]) -> float:
    """The success of the run's agent on the test tasks of other data ``settings``."""
    agent = lightmeta.Method.load_from_checkpoint(run.checkpoint).eval().agent()
    return on_test_tasks(lightmeta.TaskDataModule(**settings), agent, "success").mean().item()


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


def settled_success(run: Run) -> Figures:
    """The success if, as in Meta-World's own evaluator, scored episodes show the agent no reward."""
    data = lightmeta.TaskDataModule(**data_settings(run))
    model = lightmeta.Method.load_from_checkpoint(run.checkpoint).eval()
    agent = Settled(model.agent(), data.family.test_protocol[0])
    return {"settled": on_test_tasks(data, agent, "success").mean()}


def training_kinds(run: Run) -> Figures:
    """The success on validation's goals, which are new ones of the training kinds, by the same test."""
    stored = data_settings(run)
    settings = {key: stored[key] for key in ("env", "env_kwargs", "wrappers", "num_envs")}
    settings["test_tasks"] = lightmeta.TaskDataModule(**settings).tasks["val"]
    return {"training_kinds": success_under(run, settings)}


def settled_and_training_kinds(run: Run) -> Figures:
    return settled_success(run) | training_kinds(run)


def swing(run: Run) -> Figures:
    """The highest validation return less the lowest, in the last fifth of the run."""
    curve = logged(run, "val/return")
    return {"swing": np.ptp([value for steps, value in curve if steps > 0.8 * curve[-1][0]])}


def risk_taking(run: Run) -> Figures:
    """RiskyPoint's last episode: the share of double moves in its first two steps, and how near it ends."""
    played = play(run, 420)
    gaps = np.linalg.norm(played.last_observations - [task["goal"] for task in played.tasks], axis=1)
    doubles = (played.actions[:2, :, 2] > 0).mean()
    return {"double_moves": doubles, "final_distance": gaps.mean(), "share_within_0.2": (gaps <= 0.2).mean()}


@torch.no_grad()
def model_quality(run: Run) -> Figures:
    """The planners' returns, and the squared error 15 steps ahead as a share of that of standing still.

    The error is taken along random actions, from the 5th, the 50th and the 150th step.
    """
    method, data = lightmeta.Method.load_from_checkpoint(run.checkpoint), data_settings(run)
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
    returns = {kind.__name__: play(run, 50, planner=kind(**search)).returns.mean() for kind in (CEM, MPPI)}
    return {"open_loop_error": float(errors[0] / errors[1]), **returns}


def success_rates(run: Run, batches: int, choices: dict[str, planners.Planner | None]) -> Figures:
    """Each planner's share of goals reached with the run's model, on the first ``batches`` of its test."""
    data, rates = lightmeta.TaskDataModule(**data_settings(run)), {}
    for name, planner in choices.items():
        agent = lightmeta.TDM.load_from_checkpoint(run.checkpoint, planner=planner).eval().agent()
        rates[name] = (
            score(torch.cat([data.evaluation_trials(agent, "test", batch) for batch in range(batches)]))
            .success.mean()
            .item()
        )
    return rates


def other_planners(run: Run) -> Figures:
    searches = [
        planners.RandomShooting(horizon=3, candidates=128),
        planners.GradientSearch(horizon=1, candidates=4, iterations=10),
        planners.ImplicitShooting(horizon=1),
        planners.Collocation(stride=5),
        planners.GoalSampling(),
    ]
    return success_rates(run, 1, {type(planner).__name__: planner for planner in searches})


def wall_planners(run: Run) -> Figures:
    return success_rates(run, 5, {"GraphSearch": planners.GraphSearch(), "none": None})


def coverage(run: Run) -> Figures:
    return {"coverage": logged(run, "train/coverage")[-1][1]}


def coverage_and_hard_test(run: Run) -> Figures:
    """Also the success of a run on the wall if it starts inside the cup, with the goal just under it."""
    settings = data_settings(run)
    settings["env_kwargs"]["hard_test"] = True
    return coverage(run) | {"hard_test": success_under(run, settings)}


def last_episode(run: Run) -> Figures:
    """The return of the agent and of each reference in the test's last episode."""
    everyone = {"agent": run.result["returns_by_episode"], **run.result["references"]}
    return {f"last {name}": each[-1] for name, each in everyone.items()}


def paired_gain(runs: list[Run], controls: list[Run]) -> Figures:
    """An agent and its control meet the same test tasks and starts, so their trials are compared in pairs."""

    def returns(run: Run) -> list[float]:
        with (run.folder / "tasks.csv").open(newline="", encoding="utf-8") as file:
            return [float(row["return"]) for row in csv.DictReader(file)]

    gains = np.subtract([*map(returns, runs)], [*map(returns, controls)]).mean(0)
    return {"gain": gains.mean(), "standard_error": gains.std(ddof=1) / len(gains) ** 0.5}


def estimate(run: Run) -> Figures:
    """The estimates after an episode, and the range of their coverage over the parameters and the stages.

    The stages are the first step, every doubling of that, and the last. ``width`` is spread over error.
    """
    columns, found = _traces(run), run.result["task_estimate"]
    last = int(columns["step"].max())
    stages = [columns["step"] == step for step in {2**n - 1 for n in range(last.bit_length())} | {last}]
    coverage, width = [], []
    for name in found:
        error, std = np.abs(columns[f"estimate.{name}"] - columns[f"task.{name}"]), columns[f"std.{name}"]
        coverage += [np.mean(error[rows] <= 2 * std[rows]) for rows in stages]
        width.append(np.sqrt(np.mean(std**2) / np.mean(error**2)))
    figures = {"least_coverage": min(coverage), "most_coverage": max(coverage), "width": max(width)}
    return next(iter(found.values()))["first_episode"] | figures | {"coverage": np.mean(coverage)}


def chatter(run: Run) -> Figures:
    """The mean change of the action in a step, in the second half of each episode and in the env's units."""
    columns, half = _traces(run), run.agent().spec.episode_steps // 2
    actions = np.column_stack([columns[name] for name in columns.dtype.names if name.startswith("action")])
    return {"chatter": np.abs(np.diff(actions, axis=0))[columns["step"][1:] % (2 * half) > half].mean()}


def _traces(run: Run) -> np.ndarray:
    """Only a test writes them, so a run that is none is tested."""
    with TemporaryDirectory() as out:
        tested = (
            run if (run.folder / "traces.csv").exists() else lightmeta.test(ckpt_path=run.checkpoint, out=out)
        )
        return np.genfromtxt(tested.folder / "traces.csv", delimiter=",", names=True, deletechars="")


def errors_after_changes(run: Run) -> Figures:
    """The estimate's root-mean-square error after 0, 10 and 30 steps in a new task that lasts so long."""
    (name,) = run.result["task_estimate"]
    columns = _traces(run)
    trial, task, guess = columns["trial"], columns[f"task.{name}"], columns[f"estimate.{name}"]
    starts = 1 + np.flatnonzero((np.diff(task) != 0) & (np.diff(trial) == 0))
    starts = np.array([each for each in starts if np.sum(task[each : each + 30] == task[each]) == 30])
    return {f"error_{n}": np.sqrt(np.mean((guess[starts + n - 1] - task[starts]) ** 2)) for n in (0, 10, 30)}


def long_flight(runs: list[Run], _: list[Run]) -> Figures:
    """One episode of 100 trials' length: the mean errors in its second such stretch and in its last."""
    from drone import Drone

    errors, payloads = [], np.linspace(0.1, 1.4, 8)
    for run in runs:
        agent = run.agent(num_envs=len(payloads))
        envs = gymnasium.vector.SyncVectorEnv([lambda each=each: Drone(each) for each in payloads])
        observation, _ = envs.reset(seed=0)
        for _ in range(8000):
            observation, reward, terminated, truncated, _ = envs.step(agent.act(observation))
            agent.observe(None, observation, terminated, truncated)
            errors.append([-reward.mean(), np.abs(agent.task_estimate["payload"]["mean"] - payloads).mean()])
    by_trial = np.reshape(errors, (len(runs), 100, 80, 2)).mean((0, 2))
    names = ("early_distance", "early_error", "late_distance", "late_error")
    return dict(zip(names, by_trial[[1, -1]].flat, strict=True))
