"""What a run, a test and a comparison say of limits, and of where to trust the agent."""

import json
from pathlib import Path

import numpy as np
import pytest

import lightmeta
from lightmeta import ConfigError, TaskDataModule
from lightmeta.cli import main
from lightmeta.report.limits import Standing
from lightmeta.report.trust import TrustMap
from lightmeta.runs.tuning import LAST_VALIDATIONS
from plants import Level
from support import table

SMALL = {"total_steps": 100, "model": {"warmup_steps": 40, "hidden_sizes": [8], "updates_per_step": 0.1}}
SMALL["data"] = {"num_envs": 4, "batches_per_epoch": 3, "val_trials": 4, "test_trials": 12}


def test_a_standing_in_words():
    kept = Standing.of_agent("skid", 2.5, np.array([1.0, 2, 3]), 4)
    assert kept.to_dict() == {
        "limit": 2.5,
        "mean": 2,
        "low": 0,
        "high": pytest.approx(4.484, abs=1e-3),
        "kept": True,
    }
    assert kept.sentence() == (
        "The limit of 2.5 on skid was kept: the mean episode had 2.00 (95% interval 0.00 to 4.48). "
        "The test is too small to rule out that it lies above. The baseline had 4."
    )
    seeds = [Standing.of_agent("skid", 2.5, np.array([each]), None).to_dict() for each in (0.0, 1.0, 3.0)]
    mixed = Standing.of_seeds("skid", [{"constraints": {"skid": each}} for each in seeds])
    assert mixed.outcome == "NOT kept by 1 of 3 seeds" and not mixed.to_dict()["kept"]


def test_a_limit_that_cannot_be_kept_is_said_first(capsys):
    data = {"env": "plants:Road", "baseline": "plants:careful", "constraints": {"one": 3, "dry": 4}}
    run = lightmeta.fit("sac.yaml", SMALL, {"data": data}, {"data.constraints.action_change": 99}, out="run")
    assert run.result["constraints"]["one"] == {"limit": 3, "mean": 4, "low": 4, "high": 4, "kept": False}
    dry = run.result["constraints"]["dry"]
    assert dry["kept"] and dry["mean"] == pytest.approx(run.result["info"]["dry"]["sum_per_episode"])
    # The baseline changes by 5 in half of three steps.
    assert run.result["baseline_constraints"]["action_change"] == pytest.approx(7.5, abs=3)
    lines = capsys.readouterr().out.splitlines()
    first = next(place for place, line in enumerate(lines) if "limit" in line or "Return over" in line)
    assert lines[first].startswith("The limit of 3 on one was NOT kept") and lines[-2] == lines[first]
    assert {row["val/cost.one"] for row in table(Path("run/metrics.csv"))} - {""} == {"4"}
    assert table(Path("run/tasks.csv"))[0]["cost.one"] == "4.0"

    main(["report", "run"])
    assert capsys.readouterr().out.startswith("run: The limit of 3 on one was NOT kept")
    page = Path("report.html").read_text("utf-8")
    assert page.index("NOT kept") < page.index("<h1") and 'id="limits"' in page and "<h2>Costs" in page
    assert "broke one" in Path("report.md").read_text("utf-8")


def test_any_agent_can_be_tested_against_limits():
    run = lightmeta.fit("ppo.yaml", {"data": SMALL["data"] | {"env": "plants:Road"}}, total_steps=16)
    tested = lightmeta.test({"data.constraints.one": 4}, ckpt_path=run.checkpoint)
    assert "constraints" not in run.result and tested.result["constraints"]["one"]["kept"]
    with pytest.raises(ConfigError, match="names two"):
        lightmeta.test({"data.constraints.two": 4}, ckpt_path=run.checkpoint)


def test_a_limit_is_not_kept_by_an_env_that_never_reports_it():
    data = {"env": "plants:Road", "constraints": {"skid": 1}}
    run = lightmeta.fit("sac.yaml", SMALL, {"data": data}, total_steps=16)
    with pytest.raises(ConfigError, match="names skid"):
        lightmeta.test({"data": data | {"env": "plants:Unmeasured"}}, ckpt_path=run.checkpoint)


@pytest.mark.slow
def test_a_comparison_and_a_search_show_the_limits(capsys):
    data = {"env": "plants:Level", "vary": {"gain": {"uniform": [1, 2]}}, "test_tasks": 4, "val_tasks": 4}
    data |= {"constraints": {"action_change": 0}, "baseline": "plants:timid"}
    study = lightmeta.compare("default.yaml", SMALL, {"data": data}, seeds=2, out="study")
    assert "adaptive: The limit of 0 on action_change was NOT kept by 2 of 2 seeds" in capsys.readouterr().out
    stored = json.loads(Path("study/comparison.json").read_bytes())
    assert stored == study.result and not stored["constraints"]["action_change"]["kept"]
    assert stored["baseline_constraints"]["action_change"] > 0
    main(["tune", "--config=study/adaptive/seed-0/config.yaml", "--trials=2", "--out=search"])
    assert "No trial kept all of its limits" in (out := capsys.readouterr().out)
    costs = [
        [
            float(row["val/cost.action_change"])
            for row in table(Path(f"search/trial-{trial}/metrics.csv"))
            if row["val/cost.action_change"]
        ][-LAST_VALIDATIONS:]
        for trial in (0, 1)
    ]
    assert f"The best is trial {np.mean(costs, 1).argmin()}" in out


def sweeps(env="plants:Level", **settings):
    return {sweep.name: sweep for sweep in TaskDataModule(env, **settings).sweeps()}


def test_a_sweep_reaches_one_width_beyond_the_range_and_keeps_the_sign():
    listed = sweeps(train_tasks=[{"gain": 1.0, "colour": -1.0}, {"gain": 3.0, "colour": 1.0}])
    assert listed["gain"].values == [0.5, 0.75, 0.875, 1, 1.5, 2, 2.5, 3, 3.5, 4, 5]
    assert listed["colour"].values == [-3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3]
    assert listed["gain"].at(5.0, 2) == [{"gain": 5, "colour": -1}, {"gain": 5, "colour": 1}]
    drawn = sweeps(vary={"gain": {"integer": [0, 2]}}, test_vary={"colour": {"choice": [1, 7]}})
    assert (drawn["gain"].values, drawn["colour"].values) == ([0, 1, 2, 3, 4], [1, 7])
    assert [*sweeps("PointRobot")] == ["goal[0]", "goal[1]"] and not sweeps()


def test_a_map_in_words():
    rows = [
        {
            "parameter": "mass",
            "value": value,
            "return": own,
            "baseline_return": 0,
            "cost.heat": heat,
            "out_of_range": flag,
        }
        for value, own, heat, flag in [(-1, 1, 0, 0.9), (0, -1, 0, 0), (1, 1, 1, 0.1), (2, 1, 3, 0.5)]
    ]
    assert TrustMap(rows, {"mass": (0, 1)}, {"heat": 1}, []).summary()["mass"] == {
        "trained on": "0 to 1",
        "tried": "−1 to 2",
        "limits kept": "−1 to 1",
        "beats baseline": "−1, 1 to 2",
        "mostly unflagged": "0 to 1",
    }


class Fussy(Level):
    def __init__(self, gain=1.0):
        if gain > 2.6:
            raise ValueError("too much")
        super().__init__(gain)


def test_a_test_maps_where_the_agent_can_be_trusted(capsys):
    data = {"env": Fussy, "vary": {"gain": {"uniform": [1, 2]}}, "test_tasks": 12, "val_tasks": 4}
    run = lightmeta.fit("sac.yaml", SMALL, {"data": data | {"constraints": {"action_change": 1}}})
    lightmeta.test({"data.baseline": "plants:timid"}, ckpt_path=run.checkpoint, out="map")
    said, rows = capsys.readouterr().out, table(Path("map/trust.csv"))
    assert "Where to trust the agent" in said and "The env did not run gain=3.0." in said
    assert [float(rows[each]["value"]) for each in (0, -1)] == pytest.approx([0.5, 2.5], abs=0.01)
    assert {"return", "cost.action_change", "baseline_cost.action_change", "out_of_range"} <= rows[0].keys()
    # From the same starts, the timid controller does better with every rise of the gain.
    theirs = [float(row["baseline_return"]) for row in rows]
    assert theirs == sorted(theirs) and Path("map/pictures/trust.png").exists()
    lightmeta.test(ckpt_path=run.checkpoint, out="plain", trust_map=False)
    assert not Path("plain/trust.csv").exists()


def test_a_baseline_meets_only_the_batches_that_a_shortened_test_does():
    data = {"env": "WaterHeater", "episode_steps": 4, "baseline": "lightmeta.envs.families.heater:HeaterPID"}
    run = lightmeta.fit("sac.yaml", {"data": data, "trainer.limit_test_batches": 1}, total_steps=8, out="run")
    rows = table(Path("run/tasks.csv"))
    assert len(rows) == run.result["test_trials"] < 100
    assert run.result["references"]["baseline"] == pytest.approx([run.result["baseline"]["mean"]])
