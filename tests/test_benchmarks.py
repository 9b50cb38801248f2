"""The benchmarks' cases, records and pages, and the measures that their figures rest on."""

import dataclasses
import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import lightmeta
from lightmeta import RL2
from lightmeta.runs.configs.mappings import layers_of
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.several import build
from lightmeta.runs.trainers import as_command
from lightmeta.spec import Experience
from support import TESTS, small_data

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(TESTS.parent / "benchmarks")
    import curves
    import measures
    import pages
    import procedures
    import records
    import run
    from case import Case
    from cases import CASES
    from records import Record
    from scoring import misses

TINY = {"model.hidden_sizes": [8], "data.num_envs": 4, "data.test_tasks": 4, "data.test_trials": 4}


def test_the_pages_show_the_records():
    for path, text in pages.pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run benchmarks/pages.py."


def test_the_pages_leave_out_what_has_no_record(monkeypatch):
    monkeypatch.setattr(records, "RESULTS", Path("nothing"))
    page = pages.pages()[pages.ROOT / "docs" / "learning.md"]
    assert "| `sac`" not in page and "| PEARL | not run |" in page
    assert "Not measured: Water heater at 60,000 steps;" in page


def test_every_record_has_the_format_and_belongs_to_a_case():
    fields = [each.name for each in dataclasses.fields(Record)]
    for path in records.RESULTS.rglob("*.json*"):
        if path.name != "speed.json":
            case = CASES[path.relative_to(records.RESULTS).as_posix().removesuffix(".jsonl")]
            found = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
            assert [list(each) for each in found] == [fields] * case.seeds, path
            assert [each["seed"] for each in found] == list(range(case.seeds)), path
            assert all(each["pooled"] == found[0]["pooled"] for each in found), path
            assert all(each["machine"] and each["seconds"] is not None for each in found), path


def test_a_case_needs_only_cases():
    assert {case.needs for case in CASES.values()} <= {"", *CASES}


def test_the_scale_ends_at_the_best_reference():
    returns = {"task-blind": -2, "oracle": 18}
    assert records.normalised(3, returns) == 0.25
    assert records.normalised(3, returns | {"Bayes-optimal": 8}) == 0.5


@pytest.mark.parametrize(
    ("met", "missed"),
    [
        ({"target": 2}, {"target": 2.1}),
        ({"floor": 1}, {"floor": 1.1}),
        ({"minutes": 2}, {"minutes": 1.9}),
        ({"bounds": {"swing": (1, 3)}}, {"bounds": {"swing": (0, 2)}}),
    ],
)
def test_each_demand_of_a_case_can_be_missed(met, missed):
    found = [Record(0, seconds=40 * each, score=each, measures={"swing": each}) for each in (1, 3)]
    assert not misses(Case("", **met), found)
    assert len(misses(Case("", **missed), found)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.procedure != "peer"])
def test_a_case_can_be_planned(name, monkeypatch):
    case = CASES[name]
    # Fetch needs the older MuJoCo that Meta-World pins.
    if ("MetaWorld" in str(case.env) or "metaworld" in name or name == "tdm-fetch") and not find_spec(
        "metaworld"
    ):
        pytest.skip("needs the metaworld extra")
    if "robotics" in str(case.env):
        pytest.importorskip("gymnasium_robotics")
    if "popgym" in str(case.env):
        pytest.importorskip("popgym")
    monkeypatch.setattr(sys, "path", [*sys.path])
    procedures.provide_examples(Path.cwd())
    logs = {"data.path": "logs"} if case.procedure in ("collect", "demonstrate") else {}
    with as_command([]):
        plan = Plan(layers_of([case.config, case.settings | logs]))
        if not logs:
            build(plan)


def test_a_case_runs_into_its_records_and_is_not_trained_twice(monkeypatch):
    shutil.copy(pages.ROOT / "README.md", "README.md")
    Path("docs").mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(pages, "ROOT", Path())
    monkeypatch.setattr(curves, "CURVES", Path())
    monkeypatch.setattr(records, "RESULTS", Path("results"))
    case = Case("rl2.yaml", "PointRobot", TINY, 480, seeds=2, score="last", scaled=True)
    monkeypatch.setitem(CASES, "rl2", case)

    assert run.main(["rl2", "--machine=here", "--jobs=1"]) == 0
    first, second = found = records.read("rl2")
    assert (second.seed, second.machine, second.env_steps, second.trials) == (1, "here", 480, 4)
    assert first.unscaled == pytest.approx(first.returns_by_episode[-1], abs=1e-3)
    assert first.score == pytest.approx(records.normalised(first.unscaled, first.references), abs=1e-5)
    assert first.score != second.score and first.curve[-1][0] == 480
    assert Path("rl2.png").exists() and Path("docs/learning.md").exists()

    monkeypatch.setitem(CASES, "rl2", case.but(floor=2))
    assert run.main(["rl2", "--machine=here", "--jobs=1"]) == 1
    assert records.read("rl2") == found


def test_a_run_is_played_on_the_tasks_of_its_own_env_kwargs():
    wind = {"data.env": "Wind", "data.env_kwargs": {"max_wind": 0.001}, "data.episode_steps": 5}
    played = measures.play(lightmeta.fit("rl2.yaml", TINY, wind, total_steps=20, out="run"), 4)
    assert 0 < max(abs(each) for task in played.tasks for each in task["wind"]) <= 0.001


@pytest.mark.parametrize("adapting", [0, 1, 2])
def test_a_settled_agent_remembers_only_the_episodes_that_it_adapts_in(adapting):
    agent = RL2(small_data("PointRobot").spec).agent()
    settled, noise = measures.Settled(agent, adapting), torch.zeros(3, 0)
    state, expected = settled.initial_state(3, "cpu"), agent.initial_state(3, "cpu")
    for episode in range(3):
        state = settled.start_episode(state, noise)
        for _ in range(2):
            step = Experience(torch.randn(3, 2), torch.randn(3, 2), torch.randn(3), torch.randn(3, 2))
            state = settled.observe(state, step)
            expected = agent.observe(expected, step) if episode < adapting else expected
            assert torch.equal(state["summary"], expected["summary"])
