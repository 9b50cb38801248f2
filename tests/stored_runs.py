"""Checkpoints, a run folder and a dataset as a release wrote them. Run this to add what is missing."""

import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch

import lightmeta
from lightmeta.cli import main
from lightmeta.data.formats.logs import DATASET_FORMAT
from lightmeta.nn.models.world_model import Arrivals
from lightmeta.storage.checkpoint import FORMAT_VERSION
from support import CASES, COLLECT, RELEASED, RUN, TINY, fit, make, some_trials


def behaviour(checkpoint, trials):
    """What the stored model makes of recorded ``trials``, as a flat array. No random number enters it."""
    method = lightmeta.Method.load_from_checkpoint(checkpoint).eval()
    with torch.no_grad():
        if isinstance(method, lightmeta.VariBADVAE):
            return torch.cat(method(trials), -1).flatten().numpy()
        if isinstance(method, lightmeta.RSSM):
            states = method.world_model.open_loop(Arrivals.along(trials), method.normalizer, 2)
            return method.world_model.observation(states, method.normalizer).flatten().numpy()
        if isinstance(method, lightmeta.VAE):
            frames = trials.observation[0, :, method.columns]
            return method.vae.posterior(frames, method.vae.context(frames)).mean.flatten().numpy()
        if isinstance(method, lightmeta.TrajectoryClustering):
            return method(trials.observation).flatten().numpy()
        if isinstance(method, lightmeta.MPC):
            return method.score(trials.observation[:, 0], trials.action.unsqueeze(1)).flatten().numpy()
        agent, actions = method.agent(), []
        state = agent.initial_state(1, method.device)
        for time in range(int(trials.valid.sum())):
            step = trials[:, time]
            if step.episode_start:
                state = agent.start_episode(state, torch.full((1, agent.noise_size), 0.5))
            state = agent.see(state, step.observation)
            actions += [agent.act(state, step.observation, deterministic=True), *agent.belief(state).values()]
            experience = lightmeta.agents.Experience(
                step.observation, step.action, step.reward, step.next_observation
            )
            state = agent.observe(state, experience)
        return torch.cat(actions, -1).flatten().numpy()


def recorded(checkpoint):
    """The trial that was stored beside ``checkpoint``, and the behaviour on it."""
    arrays = dict(np.load(checkpoint.with_suffix(".npz")))
    expected = arrays.pop("behaviour")
    return lightmeta.Steps(**{name: torch.from_numpy(array) for name, array in arrays.items()}), expected


def store_what_is_missing():
    folder, dataset = RELEASED / f"format-{FORMAT_VERSION}", RELEASED / f"dataset-{DATASET_FORMAT}"
    hidden = shutil.ignore_patterns(".*", "pictures")
    if not dataset.exists():
        main([*COLLECT, "--out=collected"])
        shutil.copytree("collected", dataset, ignore=hidden)
    for case in CASES:
        if not (path := folder / f"{case}.ckpt").exists():
            model, data = make(case)
            fit(model, data, 100).save_checkpoint(path)
            trials = some_trials(model, data)[:1]
            np.savez_compressed(
                path.with_suffix(".npz"), behaviour=behaviour(path, trials), **trials.columns()
            )
    if not (folder / "run").exists():
        Path("tiny.yaml").write_text(TINY, encoding="utf-8")
        main(["fit", "--config=tiny.yaml"])
        shutil.copytree(RUN, folder / "run", ignore=hidden)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        store_what_is_missing()
