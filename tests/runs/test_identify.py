"""Estimating a simulator's parameters from logs."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch

import lightmeta
import plants
from lightmeta import ConfigError
from lightmeta.cli import main
from lightmeta.identification import simulating
from lightmeta.identification.ranges import covering_vary, task_at
from lightmeta.identification.search import Calibration, Fit, Prior
from lightmeta.runs import identifying
from lightmeta.runs.configs.files import as_yaml, read_config
from lightmeta.spec import Field, Spec

VARY = {"gain": {"uniform": [0.5, 1.5]}, "colour": {"uniform": [0, 1]}}


@pytest.mark.parametrize("baseline", ["plants:timid", pytest.param(None, marks=pytest.mark.slow)])
def test_estimates_flags_and_ranges(baseline, monkeypatch, capsys):
    monkeypatch.setattr(identifying, "MOST_PICTURES", 2)
    monkeypatch.setattr(simulating, "CALIBRATING_LOGS", 60)
    gains = [*np.linspace(0.8, 1.2, 20), 3.0]
    logs = plants.write_logs([plants.Level(gain) for gain in gains])
    data = {"env": "plants:Level", "vary": VARY, "path": "logs", "baseline": baseline, "num_envs": 64, **logs}
    Path("plant.yaml").write_text(as_yaml({"total_steps": 1000, "data": data}))
    main(["identify", "--config=default.yaml", "--config=plant.yaml", "--simulated_steps=2e4", "--out=found"])

    with Path("found/estimates.csv").open() as file:
        *rows, beyond = csv.DictReader(file)
    assert [*beyond] == ["file", "colour.mean", "colour.std", "gain.mean", "gain.std", "out_of_range"]
    mean, std, unknown, flags = np.array(
        [
            [float(row[name]) for row in rows]
            for name in ("gain.mean", "gain.std", "colour.std", "out_of_range")
        ]
    )
    errors = abs(mean - gains[:-1])
    assert errors.max() < 0.05 and (errors < 2 * std).mean() >= 0.85 and np.median(std) < 0.03
    assert (
        np.median(unknown) > 0.2
        and "colour: " in (printed := capsys.readouterr().out)
        and "say little" in printed
    )
    assert flags.sum() <= 2 and (beyond["file"], beyond["out_of_range"]) == ("20.csv", "1")
    assert Path("found/pictures/20.csv.png").exists()
    low, high = read_config(Path("found/vary.yaml"))["data"]["vary"]["gain"]["uniform"]
    assert 0.5 <= low <= mean.min() and float(beyond["gain.mean"]) <= high <= 1.5


def test_calibration_scales_a_spread_that_is_too_small():
    generator = torch.Generator().manual_seed(0)
    truth, errors, misfit = (torch.randn(4000, 1, generator=generator) for _ in range(3))
    fit = Fit(
        truth + 0.1 * errors, torch.full_like(truth, 0.02), (0.1 * misfit).exp(), torch.full((4000,), 100)
    )
    std, flags = Calibration(fit, truth, Prior(truth)).applied(fit)
    assert std[~flags].mean().item() == pytest.approx(0.112, abs=0.005)
    assert flags.float().mean().item() == pytest.approx(0.01, abs=0.001) and std[flags].min() > 0.9


def test_ranges_and_tasks_keep_their_kinds():
    fields = (("delay", ()), ("mass", (2,)), ("side", ()))
    spaces = {"observation_fields": (Field(shape=(1,)),), "action_shape": (2,), "action_bounds": None}
    spec = Spec(**spaces, episode_steps=1, task_size=4, task_fields=fields)
    like = {"delay": 0, "mass": np.ones(2), "side": 1.0, "floor": "ice"}
    ramp = torch.linspace(0, 1, 99)
    prior = Prior(torch.stack([(5 * ramp).round(), 1 + ramp, 1 + ramp, ramp.round()], 1))
    vary = {"mass": {"log_uniform": [1, 2], "scale": True}, "side": {"choice": [0.0, 1.0]}}
    mean = torch.tensor([[1.2, 1.25, 1.5, 0], [2.0, 1.5, 1.875, 0]])
    assert covering_vary(mean, torch.full_like(mean, 0.0625), prior, like, spec, vary) == {
        "mass": {"log_uniform": [1.125, 2.0], "scale": True},
        "side": vary["side"],
        "delay": {"integer": [1, 3]},
    }
    task = task_at(mean[0], like, spec)
    assert (task["delay"], task["mass"].tolist(), task["floor"]) == (1, [1.25, 1.5], "ice")


def test_what_it_needs_is_named():
    with pytest.raises(ConfigError, match="identify needs logs"):
        lightmeta.identify({"data": {"env": "plants:Level", "vary": VARY}})
    with pytest.raises(ConfigError, match="needs parameters to estimate"):
        lightmeta.identify({"data": {"env": "plants:Level", "path": "logs"}})
