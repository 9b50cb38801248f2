"""Pictures of a trained method, for the run folder and the loggers."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from lightmeta.agents import Agent
from lightmeta.agents.base import select_rows
from lightmeta.data import TaskDataModule
from lightmeta.files import replacing
from lightmeta.functional import Gaussian, episode_index
from lightmeta.methods import Method
from lightmeta.nn import BeliefVAE, RewardDecoder, StateDecoder
from lightmeta.spec import Experience, Scene, Steps
from lightmeta.training.randomness import separate_streams

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_TRIALS = 4
LATENT_SAMPLES = 32
MAP_POINTS = 48


class Pictures(Callback):
    """After a test, draws what suits the method and the family into ``pictures/`` of the Trainer's folder.

    TensorBoard gets them too, as does any logger with a ``log_image`` method.
    """

    def on_test_end(self, trainer: Trainer, method: Any) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        if not (trainer.is_global_zero and isinstance(data, TaskDataModule) and "test" in method.scores):
            return
        with torch.no_grad(), separate_streams(0, method.device):
            for name, figure in draw(method, data):
                path = Path(trainer.default_root_dir, "pictures", f"{name}.png")
                with replacing(path, binary=True) as file:
                    figure.savefig(file, format="png", dpi=100)
                for logger in trainer.loggers:
                    if isinstance(logger, TensorBoardLogger):
                        logger.experiment.add_figure(name, figure, method.env_steps, close=False)
                    elif hasattr(logger, "log_image"):
                        logger.log_image(name, [str(path)], step=method.env_steps)


def draw(method: Method, data: TaskDataModule) -> Iterator[tuple[str, "Figure"]]:
    """Each picture that applies, under its name."""
    # Matplotlib takes a while to import, and a mistake in a config should not wait for it.
    from lightmeta.report import pictures

    if method.acts:
        references = data.reference_scores("test", method.device)
        returns = {name: scores.returns.numpy() for name, scores in references.items()}
        yield "return_by_episode", pictures.return_by_episode(method.scores["test"].returns.numpy(), returns)
    batch = data.evaluation_trials(method.agent(), "test", device=method.device)
    trials, vae = Steps.from_trials(batch), getattr(method, "vae", None)
    vae = vae if isinstance(vae, BeliefVAE) else None
    means = (
        _final(vae(trials, method.normalizer).mean, trials) if vae else _final_means(method.agent(), trials)
    )
    if means is not None and data.spec.task_size:
        yield "latent_space", pictures.latent_space(_array(means), _array(trials.task[:, 0]))

    rows = _spread_over_tasks(trials.task[:, 0])
    trials = trials[rows]
    scenes = [data.family.scene(data.tasks["test"][index]) for index in batch["task_id"][rows, 0]]
    paths = [pictures.Trial(scene, *_path(trials[row])) for row, scene in enumerate(scenes) if scene]
    if paths:
        yield "trajectories", pictures.trajectories(paths)
    if vae is None:
        return

    beliefs = vae(trials, method.normalizer)
    z = Gaussian(*(part.expand(LATENT_SAMPLES, *part.shape) for part in beliefs)).sample()
    rewards, states = vae.decoder(RewardDecoder), vae.decoder(StateDecoder)
    if rewards:
        predicted = _array(rewards.expected_reward(z[:, :, :-1], trials, method.normalizer))
        real = _array(trials.reward.where(trials.valid.bool(), torch.nan))
        yield (
            "predicted_rewards",
            pictures.predicted_rewards(real, predicted, _array(trials.episode_start) > 0),
        )
    if not paths:
        return
    steps = data.spec.episode_steps
    times = sorted({0, steps // 6, steps // 3, 2 * steps // 3, steps, data.spec.trial_steps})
    probes = _probes(paths[0].scene, data, trials)
    latents = z[:, :, times, None, None]
    if rewards:
        maps = sum(rewards.expected_reward(sample, probes, method.normalizer) for sample in latents) / len(z)
        yield (
            "reward_belief",
            pictures.belief_maps(paths, times, _array(maps), "The reward that the belief expects"),
        )
    if states and paths[0].scene.walls and not data.spec.discrete:
        change = sum(states.expected_change(sample, probes, method.normalizer) for sample in latents) / len(z)
        title = "How far the belief expects an outward step to get: the wall is dark, the door a gap"
        yield (
            "door_belief",
            pictures.belief_maps(paths, times, _array((change * probes.action).sum(-1)), title),
        )


def _array(values: Any) -> np.ndarray:
    return values.float().cpu().numpy()


def _final(sequence: Tensor, trials: Steps) -> Tensor:
    return sequence[torch.arange(len(sequence)), trials.valid.sum(1).long()]


def _final_means(agent: Agent, trials: Steps) -> Tensor | None:
    """The mean of the agent's belief after each trial, if it has one."""
    state = agent.initial_state(len(trials.valid), trials.valid.device)
    if "mean" not in agent.belief(state):
        return None
    for time in range(trials.valid.shape[1]):
        step = trials[:, time]
        experience = Experience(step.observation, step.action, step.reward, step.next_observation)
        state = select_rows(step.valid.bool(), agent.observe(state, experience), state)
    return agent.belief(state)["mean"]


def _spread_over_tasks(tasks: Tensor) -> list[int]:
    """The rows of a few unlike tasks, chosen without a look at how the agent did."""
    _, rows = np.unique(np.pad(_array(tasks), ((0, 0), (0, 1))), axis=0, return_index=True)
    count = min(SHOWN_TRIALS, len(rows))
    return rows[((np.arange(count) + 0.5) * len(rows) / count).astype(int)].tolist()


def _path(trial: Steps) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    trial = trial[trial.valid.bool()]
    return (
        _array(trial.observation),
        _array(trial.next_observation),
        _array(episode_index(trial.episode_start)),
    )


def _probes(scene: Scene, data: TaskDataModule, like: Steps) -> Steps:
    """Steps ``[y, x]`` that cover the scene: each stays in its place, while pushing away from the origin."""
    left, right, bottom, top = scene.bounds
    columns, rows = data.spec.grid_shape or (MAP_POINTS, MAP_POINTS)
    x = left + (right - left) * (torch.arange(columns) + 0.5) / columns
    y = bottom + (top - bottom) * (torch.arange(rows) + 0.5) / rows
    points = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).to(like.valid.device)
    blank = like.map(lambda value: value.new_zeros(rows, columns, *value.shape[2:]))
    action = blank.action if data.spec.discrete else torch.nn.functional.normalize(points, dim=-1)
    return dataclasses.replace(blank, observation=points, next_observation=points, action=action)
