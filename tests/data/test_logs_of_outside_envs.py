"""Logs of envs with categories, composite actions and masks."""

from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer

import lightmeta
from lightmeta import ConfigError, OfflineDataModule
from lightmeta.cli import main
from strangers import Doors, Quiz
from support import fit, result


class Dials(Quiz):
    observation_space = gymnasium.spaces.MultiDiscrete([2, 3])
    action_space = gymnasium.spaces.MultiDiscrete([2, 3])


def save(observation, action, **more):
    """Two episodes of the same two steps."""
    arrays = {"obs": observation, "next_obs": observation[::-1], "actions": action, "rewards": [0, 1]}
    Path("logs/task").mkdir(parents=True)
    for name, rows in (arrays | {"terminals": [0, 1], "timeouts": [0, 0]} | more).items():
        np.save(f"logs/task/{name}.npy", np.array(rows * 2))


def first_trial(data):
    return data.sample_trials(1, np.random.default_rng(0))[0, :2]


ONE_HOT = [[0, 1, 0, 0, 1], [1, 0, 0, 1, 0]]


@pytest.mark.parametrize("rows", [[[1, 2], [0, 1]], ONE_HOT], ids=["as the env has them", "flat"])
def test_categories_are_read_in_either_form(rows):
    save(rows, rows)
    trial = first_trial(OfflineDataModule("logs", env=Dials))
    assert trial["observation"].tolist() == trial["action"].tolist() == ONE_HOT


@pytest.mark.parametrize(
    ("action", "message"), [([[1, 3], [0, 1]], r"action\[1\] is 3"), ([[1, 1, 0, 0, 1]] * 2, "one-hot rows")]
)
def test_an_action_outside_its_space_is_named(action, message):
    save(ONE_HOT, action)
    with pytest.raises(ConfigError, match=message):
        OfflineDataModule("logs", env=Dials)


def test_logs_without_the_envs_masks_need_a_conservative_critic():
    save([[0.0], [0.0]], [0, 1])
    data = OfflineDataModule("logs", env=Doors, num_envs=2)
    with pytest.raises(ConfigError, match="The env has action masks, but the logs in logs have none"):
        fit(lightmeta.DQN(data.spec), data, 4)
    fit(model := lightmeta.DQN(data.spec, warmup_steps=0, critic_penalty=lightmeta.nn.CQL()), data, 4)
    assert model.updates


def test_logged_masks_reach_replay():
    masks = {"action_mask": [[1, 0, 0], [0, 1, 0]], "next_action_mask": [[0, 1, 0], [0, 0, 0]]}
    save([[0.0], [0.0]], [0, 1], **masks)
    data = OfflineDataModule("logs", env=Doors, num_envs=2)
    fit(model := lightmeta.DQN(data.spec, warmup_steps=0), data, 4)
    steps = model.replay.sample_steps(20)
    assert torch.equal(steps.action, steps.action_mask)
    assert steps.next_action_mask.unique(dim=0).tolist() == [[0, 1, 0], [1, 1, 1]]


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minari_keeps_masks_in_its_infos(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    steps = {"rewards": [1, 1], "terminations": [False, True], "truncations": [False, False]}
    infos = {"action_mask": np.eye(3, dtype=np.int8)}
    episode = EpisodeBuffer(observations=np.zeros((3, 1), np.float32), actions=[0, 1], infos=infos, **steps)
    spaces = {"observation_space": Doors.observation_space, "action_space": Doors.action_space}
    minari.create_dataset_from_buffers("doors-v0", [episode], **spaces)
    trial = first_trial(OfflineDataModule("minari:doors-v0"))
    assert torch.equal(trial["action"], trial["action_mask"])
    assert torch.equal(trial["next_action_mask"][0], trial["action_mask"][1])


def test_collect_writes_mixed_actions_and_masks():
    flags = ["--steps_per_task=32", "--agent.warmup_steps=8", "--replayed_trials=1", "--data.train_tasks=2"]
    main(["collect", "--data.env=strangers:Locks", "--out=logs", *flags])
    trials = OfflineDataModule("logs").sample_trials(8, np.random.default_rng(0))
    assert trials.shape == (8, 8) and trials["action_mask"].sum(-1).unique().tolist() == [5]
    assert not (trials["action"] * (1 - trials["action_mask"])).any()


def test_an_agent_from_one_hot_logs_is_tested_in_their_env():
    save([[1.0, 0], [0, 1]], [0, 1])
    main(
        ["fit", "--config=dqn.yaml", "--data.path=logs", "--total_steps=4", "--trainer.default_root_dir=run"]
    )
    main(["test", "--ckpt_path=run/checkpoints/last.ckpt", "--data.env=strangers:Quiz", "--out=scored"])
    assert result(Path("scored"))["test_trials"] == 100
