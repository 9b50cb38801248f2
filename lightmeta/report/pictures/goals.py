"""Pictures of the methods that are shown their goals, or make them up."""

import torch

from lightmeta.agents.probing import relive
from lightmeta.data.coverage import coverage, visits
from lightmeta.methods import TDM, VAE, SkewFit, TrajectoryClustering
from lightmeta.report.figures import behaviour
from lightmeta.report.pictures.sample import Figures, Sample, array, picture_of

SHOWN_FRAMES = 6


@picture_of(TDM)
def plan_picture(method: TDM, sample: Sample) -> Figures:
    agent = method.agent()
    first = agent.belief([*relive(agent, sample.shown[:, :1])][-1])
    if sample.paths and "waypoints" in first:
        landmarks = array(method.goal_model().landmarks)
        yield "plans", behaviour.plans(sample.paths, array(first["waypoints"]), landmarks)


@picture_of(TDM, SkewFit)
def coverage_picture(method: TDM | SkewFit, sample: Sample) -> Figures:
    family = sample.data.family
    # A method that was loaded for a test has no replay.
    shares = visits(method.replay, family, method.device) if hasattr(method, "replay") else None
    if shares is not None and (scene := family.scene(family.example_task())):
        yield "coverage", behaviour.state_coverage(array(shares), coverage(shares), scene)


@picture_of(VAE, SkewFit)
def frame_pictures(method: VAE | SkewFit, sample: Sample) -> Figures:
    vae, trials = method.vae, sample.trials[:SHOWN_FRAMES]
    if not vae.is_image:
        return
    last = trials.valid.sum(1).long() - 1
    frames = trials.next_observation[torch.arange(len(last)), last, method.columns]
    first_frames = trials.observation[:, 0, method.columns]
    context = vae.context(first_frames)
    z = vae.posterior(frames, context).mean
    images = torch.stack([frames, vae.decode(z, context)]).unflatten(-1, vae.field.image_shape)
    title = "Test frames through the VAE"
    yield "reconstructions", behaviour.image_grid(array(images), title, ["frame", "decoded"])
    if vae.context_size:
        grid = frames.new_full((len(z) + 1, len(z) + 1, frames.shape[-1]), torch.nan)
        grid[0, 1:], grid[1:, 0] = frames, first_frames
        grid[1:, 1:] = vae.decode(z.expand(len(z), -1, -1), context.unsqueeze(1))
        title = "z of the top frames, decoded with z_c of the left ones"
        yield "mixed_latents", behaviour.image_grid(array(grid.unflatten(-1, vae.field.image_shape)), title)


@picture_of(TrajectoryClustering)
def cluster_picture(method: TrajectoryClustering, sample: Sample) -> Figures:
    family = sample.data.family
    if scene := family.scene(family.example_task()):
        trials = sample.trials
        paths = family.position(trials.next_observation).where(trials.valid.bool().unsqueeze(-1), torch.nan)
        yield "clusters", behaviour.clusters(array(paths), method.labels(trials).cpu().numpy(), scene)
