import gymnasium
import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import lightmeta
from lightmeta import PEARL, ConfigError, TaskDataModule, TrajectoryClustering, nn
from lightmeta.agents.base import RandomAgent
from lightmeta.functional.clusters import mixture_of_trajectories, spread_out, whiten
from support import fit, make, refusal, returns_after, small_data, some_trials


def test_whitening_gives_unit_covariance_and_leaves_noise_small():
    rows = torch.randn(500, 2) @ tensor([[3.0, 1], [0, 1]]) + 7
    assert_close(whiten(rows).T.cov(correction=0), torch.eye(2), atol=1e-4, rtol=0)
    assert whiten(torch.cat([rows, 1e-4 * torch.randn(500, 1)], 1))[:, 2].std() < 0.01


def test_spread_out_takes_the_furthest_next():
    assert spread_out(tensor([[0.0], [1], [10], [4], [9]]), 3).tolist() == [0, 2, 3]


def test_a_trajectory_has_one_label_even_where_its_points_overlap():
    labels = torch.arange(60) % 2
    points = torch.randn(60, 200, 1) + 0.6 * labels.view(-1, 1, 1)
    assert torch.equal(mixture_of_trajectories(points, tensor([[-0.1], [0.3]])).argmax(1), labels)


class Bundles(gymnasium.Env):
    """Drifts away from the origin in one of three directions, one of which is rare."""

    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (2,)), gymnasium.spaces.Box(-1, 1, (2,))
    episode_steps = 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        turn = 2 * np.pi / 3 * self.np_random.choice(3, p=[0.6, 0.3, 0.1])
        self.drift, self.place = np.float32([np.cos(turn), np.sin(turn)]), np.zeros(2, np.float32)
        return self.place, {}

    def step(self, action):
        self.place = self.place + 0.2 * self.drift + 0.1 * action
        return self.place, 0.0, False, False, {}


@pytest.mark.parametrize("seed", range(3))
def test_three_bundles_are_recovered_up_to_their_names(seed):
    torch.manual_seed(seed)
    data = TaskDataModule("test_clustering:Bundles", num_envs=40, test_trials=48)
    data.family.parallel_envs = 48
    model = TrajectoryClustering(
        data.spec, clusters=3, labelled_trials=128, updates_per_step=0.05, learning_rate=5e-3
    )
    fit(model, data, 3000)
    trials = some_trials(model, data)
    x, y = trials.next_observation[:, -1].T
    bundles = (y.atan2(x) * 3 / (2 * np.pi)).round()
    pairs = set(zip(bundles.tolist(), model.labels(trials).tolist(), strict=True))
    assert len(pairs) == len({bundle for bundle, _ in pairs}) == len({label for _, label in pairs}) == 3
    assert model.shares.sort().values.tolist() == pytest.approx([0.1, 0.3, 0.6], abs=0.13)


@pytest.fixture
def clusters():
    data = TaskDataModule("PointRobot", episodes_per_trial=1, episode_steps=5, num_envs=128)
    model = TrajectoryClustering(
        data.spec, clusters=4, labelled_trials=256, updates_per_step=0.04, learning_rate=5e-3
    )
    fit(model, data, 3000).save_checkpoint("clusters.ckpt")
    return model


def test_a_cluster_pays_its_log_probability(clusters):
    data = small_data("PointRobot", clusters="clusters.ckpt")
    trials = data.evaluation_trials(RandomAgent(data.spec))
    assert data.tasks["test"] == [{"cluster": k} for k in range(4)]
    assert_close(
        trials["reward"],
        clusters(trials["next_observation"].numpy()).gather(-1, trials["task"].long())[..., 0],
    )


def test_pearl_adapts_to_the_clusters_and_its_control_does_not(clusters):
    data = {
        "clusters": "clusters.ckpt",
        "episode_steps": 12,
        "episodes_per_trial": 2,
        "num_envs": 32,
        "test_trials": 200,
    }
    settings = {
        "discount": 0.7,
        "learning_rate": 5e-3,
        "normalize_observations": True,
        "normalize_returns": True,
    }
    settings |= {
        "updates_per_step": 0.04,
        "target_rate": 0.05,
        "temperature": 0.05,
        "tasks_per_batch": 16,
        "steps_per_task": 8,
    }
    settings |= {
        "context_size": 12,
        "kl_weight": 1e-4,
        "reward_prediction_weight": 1.0,
        "hidden_sizes": [32, 32],
    }
    ends = []
    for encoder in (None, nn.NoContext()):
        model, _ = returns_after(PEARL, "PointRobot", 20_000, data, encoder=encoder, **settings)
        ends.append(some_trials(model, TaskDataModule("PointRobot", **data)).reward[:, -1].exp().mean())
    # The chance of the task's cluster, where the trial ends. Without the task it is a quarter at best.
    assert ends[0] > 0.55 and ends[1] < 0.3, ends


def test_unfit_clusters_are_refused(clusters, capsys):
    fit(*make("sac"), 8).save_checkpoint("sac.ckpt")
    fit(*make("clustering"), 8).save_checkpoint("early.ckpt")
    for env, settings, cause in [
        ("PointRobot", {"clusters": "absent.ckpt"}, "is not a file"),
        ("PointRobot", {"clusters": "sac.ckpt"}, "needs a TrajectoryClustering"),
        ("UWall", {"clusters": "clusters.ckpt"}, "other observations"),
        ("toys:Wide", {"clusters": "early.ckpt"}, "fewer than two"),
        ("PointRobot", {"clusters": "clusters.ckpt", "test_tasks": [{"cluster": 4}]}, "with k among"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            TaskDataModule(env, **settings)
    with pytest.raises(lightmeta.CheckpointError, match="does not act"):
        lightmeta.load("clusters.ckpt")
    assert "does not act" in refusal(capsys, "test", "--ckpt_path=clusters.ckpt", "--video")
