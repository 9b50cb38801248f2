"""Which pictures suit a method and a family."""

import numpy as np
import torch

from lightmeta.agents import PolicyAgent
from lightmeta.callbacks.pictures import goals
from lightmeta.callbacks.pictures.beliefs import belief_pictures
from lightmeta.callbacks.pictures.sample import Figures, Sample, array, on_valid, relive
from lightmeta.data import TaskDataModule
from lightmeta.functional import discounted_sums
from lightmeta.functional.quantiles import midpoints
from lightmeta.methods import (
    TDM,
    VAE,
    ActorCriticMethod,
    Method,
    ModelBasedMethod,
    RecurrentSAC,
    SkewFit,
    TrajectoryClustering,
)
from lightmeta.nn import Arrivals, BeliefVAE, QuantileCritic
from lightmeta.report import pictures, predictions
from lightmeta.report.generalisation import return_by_task
from lightmeta.spec import Steps

OPEN_LOOP_STEPS = 15


def draw(method: Method, data: TaskDataModule, mark_training_tasks: bool) -> Figures:
    """Each picture that applies, under its name."""
    if method.acts:
        references = data.reference_scores("test", device=method.device)
        returns = {name: scores.returns.numpy() for name, scores in references.items()}
        yield "return_by_episode", pictures.return_by_episode(method.scores["test"].returns.numpy(), returns)
        yield from _return_by_task(method, data, mark_training_tasks)
    sample, agent = Sample(method, data), method.agent()
    if sample.paths:
        yield "trajectories", pictures.trajectories(sample.paths)
    if isinstance(vae := getattr(method, "vae", None), BeliefVAE):
        yield from belief_pictures(vae, method.normalizer, data.spec, sample)
    elif data.spec.task_size and "mean" in agent.belief(agent.initial_state(1, method.device)):
        means = agent.belief(relive(agent, sample.trials)[-1])["mean"]
        yield "latent_space", pictures.latent_space(array(means), array(sample.trials.task[:, 0]))
    if isinstance(method, ActorCriticMethod):
        yield from _return_distribution(method, sample)
    if isinstance(method, ModelBasedMethod):
        yield from _open_loop(method, sample.shown)
    if isinstance(method, TDM):
        yield from goals.plan_picture(method, sample)
    if isinstance(method, TDM | SkewFit):
        yield from goals.coverage_picture(method, data.family)
    if isinstance(method, VAE | SkewFit):
        yield from goals.frame_pictures(method, sample)
    if isinstance(method, TrajectoryClustering):
        yield from goals.cluster_picture(method, sample, data.family)


def _return_by_task(method: Method, data: TaskDataModule, mark_training_tasks: bool) -> Figures:
    scores, rng = method.scores["test"], np.random.default_rng(0)
    ids = scores.task_id.unique().tolist()
    returns = np.stack([scores.returns[scores.task_id == each].mean(0) for each in ids])
    training = data.tasks["train"] or [data.sample_task(rng) for _ in range(1000)]
    tasks = [data.tasks["test"][each] for each in ids]
    if figure := return_by_task(tasks, returns, training if mark_training_tasks else []):
        yield "return_by_task", figure


def _return_distribution(method: ActorCriticMethod, sample: Sample) -> Figures:
    agent, critic = method.agent(), method.critic
    if not (isinstance(critic, QuantileCritic) and isinstance(agent, PolicyAgent)):
        return
    if isinstance(method, RecurrentSAC):
        return  # Its critic reads a memory that the agent does not have.
    trials = sample.shown
    moments = zip(relive(agent, trials), trials.observation.unbind(1), strict=False)
    features = torch.stack([agent.features(state, observation) for state, observation in moments], 1)
    values, widths = critic(features, trials.action.unsqueeze(-2))
    unit = method.reward_scale * (method.normalizer.returns.scale if method.normalizer.returns else 1)
    # The critic of an agent that keeps one z for an episode looks no further than the episode does.
    ends = torch.maximum(trials.terminated, trials.truncated)
    reward = trials.reward - (method.normalizer.returns.offset if method.normalizer.returns else 0)
    earned = discounted_sums(reward * trials.valid, method.discount * (1 - ends))
    quantiles, fractions = array(values.mean(0)[:, :, 0] / unit), array(midpoints(widths)[:, :, 0])
    yield (
        "return_distribution",
        predictions.return_distribution(quantiles, fractions, on_valid(earned, trials)),
    )


def _open_loop(method: ModelBasedMethod, trials: Steps) -> Figures:
    model, spec, normalizer = method.world_model, method.spec, method.normalizer
    length = int(trials.valid.sum(1).max())
    # A meta-learner first gets all but the last episode, to learn the task from.
    last_start = int((trials.episode_start * torch.arange(trials.valid.shape[1], device=method.device)).max())
    seen = min(length, last_start + 5)
    arrivals = Arrivals.along(trials[:, : seen + OPEN_LOOP_STEPS - 1])
    states = model.open_loop(arrivals, normalizer, seen)
    reward = normalizer.returns.inverse(model.reward(states)) if normalizer.returns else model.reward(states)
    predicted = torch.cat([reward.unsqueeze(-1), model.observation(states, normalizer)], -1)
    real = torch.cat([arrivals.reward.unsqueeze(-1), arrivals.observation], -1)
    real = real.where(arrivals.valid.bool().unsqueeze(-1), torch.nan)
    numbers = 1 + spec.vector_size
    first = max(1, seen - 4)
    yield (
        "open_loop",
        predictions.open_loop(array(real[:, first:, :numbers]), array(predicted[..., :numbers])),
    )
    for field in spec.image_fields[:1]:
        pixels = [each[0, :, numbers : numbers + field.size] for each in (real[:, seen:], predicted)]
        images = [array(each.unflatten(-1, field.image_shape)) for each in pixels]
        yield "open_loop_images", predictions.open_loop_images(*images)
