from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import lightmeta
from lightmeta.callbacks import Pictures
from lightmeta.nn import ContextVAE
from lightmeta.planners import GraphSearch
from lightmeta.report.pictures import Sample, draw
from support import Rows, fit, small_data, trainer

RETURNS = ["return_by_episode", "return_by_task"]
PATHS = [*RETURNS, "trajectories"]
REWARDS = ["latent_space", "predicted_rewards"]


@pytest.mark.parametrize(
    ("method", "env", "expected"),
    [
        ("VariBAD", "TwoRooms", [*PATHS, *REWARDS, "reward_belief"]),
        ("OffPolicyVariBAD", "EscapeRoom", [*PATHS, "latent_space", "door_belief"]),
        ("VariBADVAE", "toys:Wide", REWARDS),
        ("PEARL", "PointRobot", [*PATHS, "latent_space"]),
        ("SAC", "toys:Peak", ["return_by_episode"]),
        ("IQN", "toys:Chain", ["return_by_episode", "return_distribution"]),
        ("Dreamer", "PixelPointRobot", [*RETURNS, "open_loop", "open_loop_images"]),
        ("RSSM", "toys:Wide", ["open_loop"]),
    ],
)
def test_pictures_reach_the_folder_and_the_logger(method, env, expected):
    data, logger = small_data(env, test_tasks=3), Rows()
    trainer(callbacks=[Pictures()], logger=logger).test(
        getattr(lightmeta, method)(data.spec), data, verbose=False
    )
    assert (
        sorted(path.stem for path in Path("pictures").iterdir()) == sorted(logger.images) == sorted(expected)
    )
    assert all(imread(path)[..., :3].std() > 0.05 for (path,) in logger.images.values())


@torch.no_grad()
def test_the_reward_map_lights_the_cell_that_the_decoder_names():
    data = small_data("TwoRooms", test_tasks=[{"goal": [7, 1]}])
    model = lightmeta.VariBAD(data.spec)
    last = model.vae.decoders[0].network[-1]
    last.weight.zero_()
    last.bias.copy_(torch.where(torch.arange(50) == 7 * 5 + 1, 20, -20))
    trainer().test(model, data, verbose=False)
    axes = dict(draw(Sample(model, data, False)))["reward_belief"].axes[0]
    expected = np.full((5, 10), -0.1)
    expected[1, 7] = 1
    np.testing.assert_allclose(axes.images[0].get_array(), expected, atol=1e-5)
    assert axes.images[0].origin == "lower" and axes.patches[0].center == (7, 1)


@pytest.mark.parametrize(
    ("method", "settings", "expected"),
    [
        ("TDM", {"planner": GraphSearch(), "landmarks": 8}, ["plans", "coverage"]),
        (
            "SkewFit",
            {"vae": ContextVAE(), "weighted_frames": 8},
            ["coverage", "reconstructions", "mixed_latents"],
        ),
        ("TrajectoryClustering", {"clusters": 2, "labelled_trials": 8}, ["clusters"]),
    ],
)
def test_goal_methods_draw_their_own_pictures(method, settings, expected):
    data = small_data("UWall", test_tasks=3, env_kwargs={"image_size": 16} if method == "SkewFit" else {})
    model = getattr(lightmeta, method)(data.spec, replay_capacity=100, **settings)
    fit(model, data, 16, callbacks=[Pictures()]).test(model, data, verbose=False)
    assert {path.stem for path in Path("pictures").iterdir()} - set(PATHS) == set(expected)
    assert all(imread(f"pictures/{name}.png")[..., :3].std() > 0.05 for name in expected)
