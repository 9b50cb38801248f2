import json
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from lightmeta import ConfigError, OfflineDataModule, TaskDataModule
from lightmeta.cli import main
from lightmeta.runs.collecting.task_agents import TaskAgents
from support import COLLECT, contents, refusal


def test_the_files_have_the_authors_layout():
    main([*COLLECT, "--out=logs"])
    folder = Path("logs/seed_0_goal_2_0")
    arrays = {file.stem: np.load(file) for file in folder.glob("*.npy")}
    widths = {"obs": 3, "next_obs": 3, "actions": 5, "rewards": 1, "terminals": 1, "terminations": 1}
    assert {name: array.shape for name, array in arrays.items()} == {
        name: (96, n) for name, n in widths.items()
    }
    assert arrays["next_obs"][:, 2].tolist() == [0, 0, 0, 1] * 24 and (arrays["actions"].sum(1) == 1).all()
    at_goal = (arrays["next_obs"][:, :2] == [2, 0]).all(1)
    assert at_goal.any() and arrays["terminals"][:, 0].tolist() == at_goal.tolist()
    assert arrays["rewards"][:, 0] == pytest.approx(np.where(at_goal, 1, -0.1))
    assert json.loads((folder / "task.json").read_text()) == {"goal": [2, 0]}
    assert len(np.unique(arrays["obs"][::4], axis=0)) > 10


@pytest.mark.parametrize("env", ["toys:TwoSides", "toys:TwoArms"])
def test_each_agent_learns_its_own_task_and_fails_in_the_other(env):
    settings = ["--steps_per_task=1600", "--agent.warmup_steps=100", "--agent.epsilon_decay_steps=800"]
    main(["collect", f"--data.env={env}", *settings, "--agent.learning_rate=0.01", "--out=logs"])
    for folder in ("logs/seed_0_goal_1", "logs/seed_0_goal_-1"):
        own, others = (np.load(f"{folder}/{name}.npy") for name in ("rewards", "replayed/rewards"))
        assert own[:100].mean() < 0.65 and own[-200:].mean() > 0.85 and others.mean() < 0.15


def test_the_agents_share_no_weight():
    agents = TaskAgents(TaskDataModule("PointRobot").spec, 3, 1000)
    features = torch.randn(3, 5, 2)
    agents.critic.value(features, agents.policy(features).actions)[1].sum().backward()
    for weight in [*agents.policy.network.parameters(), *agents.critic.parameters()]:
        assert weight.grad.flatten(1).any(1).view(-1, 3).any(0).tolist() == [False, True, False]


def test_real_terminations_and_dict_observations_survive():
    main([*COLLECT, "--data.env=toys:Wide", "--data.train_tasks=2", "--out=logs"])
    data = OfflineDataModule("logs")
    found = data.sample_trials(50, np.random.default_rng(0))
    assert data.spec == TaskDataModule("toys:Wide", episode_steps=4).spec
    assert found["terminated"].any() and found["truncated"].any()


def test_an_interrupted_collection_has_only_whole_tasks_and_is_finished_by_repeating_it(monkeypatch, capsys):
    command = [*COLLECT, "--tasks_at_once=2"]
    main([*command, "--out=whole"])
    saves, save = iter(range(27)), np.save

    def interrupted(*arguments):
        if next(saves, None) is None:
            raise KeyboardInterrupt
        save(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(np, "save", interrupted)
        main([*command, "--out=logs"])
    partial = {name: data for name, data in contents("logs").items() if name.name != "dataset.json"}
    assert len(partial) == 2 * 13 and partial.items() <= contents("whole").items()
    with pytest.raises(ConfigError, match="unfinished collection"):
        OfflineDataModule("logs")
    capsys.readouterr()
    main([*command, "--out=logs"])
    assert contents("logs") == contents("whole") and "tasks 1 to 2" not in capsys.readouterr().out


def test_nothing_is_overwritten(capsys):
    main([*COLLECT, "--out=logs"])
    before = contents("logs")
    assert "is 0 there and 1 here" in refusal(capsys, *COLLECT, "--out=logs", "--seed_everything=1")
    assert "is None there and random here" in refusal(
        capsys, *COLLECT, "--out=logs", "--data.env_kwargs.start=random"
    )
    assert "already holds other files" in refusal(capsys, *COLLECT, "--out=.")
    assert "out is missing" in refusal(capsys, *COLLECT)
    assert "read only numbers" in refusal(
        capsys, *COLLECT, "--data.env=PixelReach", "--data.train_tasks=1", "--out=new"
    )
    with FileLock("logs/.collect.lock"):
        assert "Another process" in refusal(capsys, *COLLECT, "--out=logs")
    assert contents("logs") == before and not Path("new").exists()


def test_a_newer_dataset_is_refused():
    main([*COLLECT, "--out=logs"])
    Path("logs/dataset.json").write_text('{"lightmeta_format": 99}')
    with pytest.raises(ConfigError, match="Upgrade"):
        OfflineDataModule("logs")
