"""Trials that an agent stitches together from logged steps."""

import numpy as np
import pytest
import torch
from torch import tensor

import lightmeta
from lightmeta import ConfigError, Field, OfflineDataModule
from lightmeta.agents import Agent
from lightmeta.agents.base import RandomAgent
from lightmeta.data import offline
from lightmeta.data.formats.logs import Log
from lightmeta.data.mixing import TrialSampler
from lightmeta.data.stitching import NearestSteps, first_observations, stitched_trials, why_not_stitch
from lightmeta.spec import Spec
from support import VAE, fit, stored_logs

LEFT, RIGHT = torch.eye(2)


def corridor(*, masks=False, goal=None, **settings):
    """One log of every move in cells 0 to 3, ending at any ``goal``. Task i pays 1 in cell i + 1."""
    cells, right = np.float32([[0, 0, 1, 0, 1, 2, 1, 2], [0, 1, 0, 1, 1, 0, 1, 1]])
    after = np.maximum(cells + 2 * right - 1, 0)
    columns = {"observation": cells[:, None], "next_observation": after[:, None], "reward": 0 * cells}
    columns |= {"action": np.stack([1 - right, right], 1), "terminated": np.float32(after == goal)}
    if masks:
        names = {"action_mask": cells, "next_action_mask": after}
        columns |= {name: np.float32(np.stack([at >= 0, at < 2], 1)) for name, at in names.items()}
    log = Log("", [0], np.array([[0, 3], [3, 5]]), lambda rows: {k: v[rows] for k, v in columns.items()}, "")
    spaces = {"observation_fields": (Field(shape=(1,)),), "action_shape": (2,), "action_bounds": None}
    spec = Spec(**spaces, episode_steps=5, episodes_per_trial=2, **settings)
    return TrialSampler([log, log], spec, 2, lambda steps, i: steps["next_observation"][:, 0] == i + 1)


class Turning(Agent):
    """Goes right until it has been paid ``most`` times, and then left."""

    def __init__(self, most):
        super().__init__()
        self.most = most

    def initial_state(self, batch_size, device):
        return {"paid": torch.zeros(batch_size, 1)}

    def act(self, state, observation, *, deterministic):
        return torch.where(state["paid"] < self.most, RIGHT, LEFT)

    def observe(self, state, experience):
        return {"paid": state["paid"] + experience.reward.unsqueeze(1)}


def stitched(sampler, agent, first=0):
    """The valid steps of one trial of each task."""
    trials = stitched_trials(
        sampler, agent, np.float32([[first]]), 16, np.random.default_rng(0), torch.device("cpu")
    )
    trials = [trials[trials["task_id"][:, 0] == task][0] for task in (0, 1)]
    return [trial[trial["valid"]] for trial in trials]


def cells(trial):
    return trial["next_observation"].flatten().tolist()


def test_the_agent_leads_and_is_paid_by_its_own_task():
    near, far = stitched(corridor(), Turning(1))
    assert cells(near) == [1, 0, 0, 0, 0] + [0] * 5 and near["reward"].tolist() == [1] + [0] * 9
    assert cells(far) == [1, 2, 1, 0, 0] + [0] * 5 and far["reward"].tolist() == [0, 1] + [0] * 8
    assert far["truncated"].nonzero().flatten().tolist() == [4, 9] and not far["terminated"].any()


def test_no_task_is_given_the_endings_of_another():
    assert why_not_stitch(corridor()) is None and "terminate" in why_not_stitch(corridor(goal=3))


def test_a_run_says_why_it_does_not_stitch():
    data = OfflineDataModule(stored_logs(), stitching=True)
    assert "Mixing: none. No stitching: it needs relabelling." in str(data)


def test_episodes_start_at_the_logged_place_nearest_to_the_envs_start():
    assert cells(stitched(corridor(), Turning(0), first=1.8)[1]) == [1, 0, 0, 0, 0] * 2
    assert first_observations(lightmeta.TaskDataModule("GridNavi").family).tolist() == [[0, 0]] * 64
    anywhere = lightmeta.TaskDataModule("GridNavi", env_kwargs={"start": "random"}).family
    assert len(np.unique(first_observations(anywhere), axis=0)) > 15


def test_one_copy_of_a_gymnasium_env_gives_many_starts_and_still_evaluates():
    data = lightmeta.TaskDataModule("Pendulum-v1", num_envs=1, episode_steps=2, val_trials=1)
    assert np.unique(first_observations(data.family), axis=0).shape == (64, 3)
    assert data.evaluation_trials(RandomAgent(data.spec), "val").shape == (1, 2)


def test_hidden_rewards_are_stored_but_never_shown():
    near, _ = stitched(corridor(hide_reward=True), Turning(1))
    assert cells(near) == [1, 2, 3, 3, 3] * 2 and near["reward"].tolist() == [1, 0, 0, 0, 0] * 2


def test_the_logged_masks_bind_the_agent():
    assert cells(stitched(corridor(masks=True), Turning(9))[0]) == [1, 2, 1, 2, 1] * 2


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-3, 5), (1e4, -1e6)])
def test_nearness_counts_an_observation_in_steps_whatever_its_units(unit, offset):
    before = tensor([[0.0, 7], [1, 7], [2, 7]]) * unit + offset
    nearest = NearestSteps(before, tensor([[-1.0], [1], [0]]), before + tensor([unit, 0]))
    asked = tensor([[0.9, 7], [0.9, 7], [1.4, 7], [1.4, 7]]) * unit + offset
    assert nearest(asked, tensor([[-1.0], [0.5], [0], [9]])).tolist() == [0, 1, 2, 1]


def borel(**settings):
    data = OfflineDataModule(stored_logs(), mixing="relabelling", stitching=True, num_envs=2, **settings)
    torch.manual_seed(0)
    return lightmeta.BOReL(data.spec, vae=VAE, vae_steps=64, updates_per_step=0.1, encoded_trials=4), data


def test_stitching_begins_after_the_vaes_stage(monkeypatch):
    (model, data), began = borel(), []
    monkeypatch.setattr(
        offline, "stitched_trials", lambda *given: began.append(model.env_steps) or stitched_trials(*given)
    )
    fit(model, data, 128)
    assert began == [64, 96]


def test_a_method_that_would_believe_the_jumps_is_refused():
    _, data = borel()
    with pytest.raises(ConfigError, match=r"stitching makes episodes jump.*Set it to false"):
        fit(lightmeta.RecurrentSAC(data.spec), data, 16)
