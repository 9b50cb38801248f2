"""Pictures of what a method believes of its task."""

import dataclasses

import torch

from lightmeta.agents.probing import relive
from lightmeta.functional import Gaussian
from lightmeta.functional.sequences import gather_steps
from lightmeta.methods import Method, OffPolicyVariBAD, VariBAD, VariBADVAE
from lightmeta.nn import StateDecoder
from lightmeta.nn.inference.decoders import RewardDecoder
from lightmeta.report.figures import behaviour, predictions
from lightmeta.report.pictures.sample import Figures, Sample, array, on_valid, picture_of
from lightmeta.spec import Scene, Spec, Steps

LATENT_SAMPLES = 32
MAP_POINTS = 48


@picture_of(Method)
def latent_space(method: Method, sample: Sample) -> Figures:
    agent = method.agent()
    if method.spec.task_size and "mean" in agent.belief(agent.initial_state(1, method.device)):
        means = agent.belief([*relive(agent, sample.trials)][-1])["mean"]
        yield "latent_space", behaviour.latent_space(array(means), array(sample.trials.task[:, 0]))


@picture_of(VariBADVAE)
def latent_space_without_agent(method: VariBADVAE, sample: Sample) -> Figures:
    if method.spec.task_size:
        means = gather_steps(method(sample.trials).mean, sample.trials.valid.sum(1, keepdim=True).long())
        yield "latent_space", behaviour.latent_space(array(means[:, 0]), array(sample.trials.task[:, 0]))


@picture_of(VariBAD, OffPolicyVariBAD, VariBADVAE)
def decoded_beliefs(method: VariBAD | OffPolicyVariBAD | VariBADVAE, sample: Sample) -> Figures:
    vae, normalizer, spec = method.vae, method.normalizer, method.spec
    trials, paths = sample.shown, sample.paths
    z = Gaussian(*(part.expand(LATENT_SAMPLES, *part.shape) for part in vae(trials, normalizer))).sample()
    rewards, states = vae.decoder(RewardDecoder), vae.decoder(StateDecoder)
    if rewards:
        predicted = array(rewards.expected_reward(z[:, :, :-1], trials, normalizer))
        starts = array(trials.episode_start) > 0
        real = on_valid(trials.reward, trials)
        yield "predicted_rewards", predictions.predicted_rewards(real, predicted, starts)
    if not paths:
        return

    longest = trials.valid.shape[1]
    steps = min(spec.episode_steps, longest)
    times = sorted({0, steps // 6, steps // 3, 2 * steps // 3, steps, longest})
    probes, latents = _probes(paths[0].scene, spec, trials), z[:, :, times, None, None]
    if rewards:
        maps = torch.stack([rewards.expected_reward(each, probes, normalizer) for each in latents]).mean(0)
        title = "The reward that the belief expects"
        yield "reward_belief", behaviour.belief_maps(paths, times, array(maps), title)
    if states and paths[0].scene.walls and spec.continuous:
        change = torch.stack([states.expected_change(each, probes, normalizer) for each in latents]).mean(0)
        title = "How far the belief expects an outward step to get: the wall is dark, the door a gap"
        maps = (change * probes.action).sum(-1)
        yield "door_belief", behaviour.belief_maps(paths, times, array(maps), title)


def _probes(scene: Scene, spec: Spec, like: Steps) -> Steps:
    """Steps ``[y, x]`` that cover the scene: each stays in its place, while pushing away from the origin."""
    left, right, bottom, top = scene.bounds
    columns, rows = spec.grid_shape or (MAP_POINTS, MAP_POINTS)
    x = left + (right - left) * (torch.arange(columns) + 0.5) / columns
    y = bottom + (top - bottom) * (torch.arange(rows) + 0.5) / rows
    points = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).to(like.valid.device)
    blank = like.map(lambda value: value.new_zeros(rows, columns, *value.shape[2:]))
    if spec.continuous:
        blank.action[..., :2] = torch.nn.functional.normalize(points, dim=-1)
    return dataclasses.replace(blank, observation=points, next_observation=points)
