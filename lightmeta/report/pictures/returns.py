"""Pictures of returns, of paths, and of what critics and world models predict."""

import torch

from lightmeta.agents.base import PolicyAgent
from lightmeta.agents.probing import relive
from lightmeta.data import TaskDataModule
from lightmeta.functional.quantiles import midpoints
from lightmeta.functional.returns import discounted_sums
from lightmeta.methods import DQN, ActorCriticMethod, Method, ModelBasedMethod
from lightmeta.nn import QuantileCritic
from lightmeta.nn.models.world_model import Arrivals
from lightmeta.report.figures import behaviour, predictions
from lightmeta.report.figures.generalisation import return_by_task
from lightmeta.report.pictures.sample import Figures, Sample, array, on_valid, picture_of

OPEN_LOOP_STEPS = 15


@picture_of(Method)
def returns_and_paths(method: Method, sample: Sample) -> Figures:
    if method.acts:
        references = sample.data.reference_scores("test", device=method.device)
        returns = {name: scores.returns.numpy() for name, scores in references.items()}
        yield "return_by_episode", behaviour.return_by_episode(method.scores["test"].returns.numpy(), returns)
        yield from _return_by_task(method, sample.data, sample.mark_training_tasks)
    if sample.paths:
        yield "trajectories", behaviour.trajectories(sample.paths)


def _return_by_task(method: Method, data: TaskDataModule, mark_training_tasks: bool) -> Figures:
    ids, returns = method.scores["test"].by_task()
    tasks, trained = (
        [data.tasks["test"][each] for each in ids],
        data.training_examples() if mark_training_tasks else [],
    )
    played = data.baseline_trials(method.device)
    baseline = played and played.scores.by_task()[1].numpy()
    if figure := return_by_task(tasks, returns.numpy(), trained, baseline):
        yield "return_by_task", figure


@picture_of(ActorCriticMethod, DQN)
def return_distribution(method: ActorCriticMethod | DQN, sample: Sample) -> Figures:
    agent, critic = method.agent(), method.critic
    if not (isinstance(critic, QuantileCritic) and isinstance(agent, PolicyAgent) and method.shares_features):
        return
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
    figure = predictions.return_distribution(quantiles, fractions, on_valid(earned, trials))
    yield "return_distribution", figure


@picture_of(ModelBasedMethod)
def open_loop(method: ModelBasedMethod, sample: Sample) -> Figures:
    model, spec, normalizer, trials = method.world_model, method.spec, method.normalizer, sample.shown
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
    numbers, first = 1 + spec.vector_size, max(1, seen - 4)
    figure = predictions.open_loop(array(real[:, first:, :numbers]), array(predicted[..., :numbers]))
    yield "open_loop", figure
    for field in spec.image_fields[:1]:
        pixels = [each[0, :, numbers : numbers + field.size] for each in (real[:, seen:], predicted)]
        images = [array(each.unflatten(-1, field.image_shape)) for each in pixels]
        yield "open_loop_images", predictions.open_loop_images(*images)
