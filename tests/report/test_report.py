import csv
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightmeta.cli import main
from lightmeta.report.figures.comparison import compare
from lightmeta.report.runs import Group, read_run
from lightmeta.report.statistics import estimate, interquartile_mean, mean_curve
from support import make, python, refusal, trainer


def write_run(folder, seed, scores=None, steps=(10, 20), env="PointRobot", **model):
    """A run with one test task for each of ``scores``, or an unfinished one."""
    (folder := Path(folder)).mkdir(parents=True)
    config = {"seed_everything": seed, "checkpoint_seconds": 60, "trainer": {"default_root_dir": str(folder)}}
    config |= {"model": {"init_args": {"discount": 0.9} | model}, "data": {"init_args": {"env": env}}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    if steps:
        (folder / "metrics.csv").write_text(
            "env_steps,val/return\n" + "".join(f"{n},{n + seed}\n" for n in steps)
        )
    if scores:
        result = {"env_steps": 20, "seconds": 3.0, "returns_by_episode": [0, np.mean(scores)]}
        (folder / "result.json").write_text(json.dumps(result | {"references": {"oracle": [5, 5]}}))
        (folder / "tasks.csv").write_text("return\n" + "".join(f"{score}\n" for score in scores))


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data.strip())


def table():
    with Path("report.csv").open(encoding="utf-8", newline="") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def test_interquartile_mean():
    assert interquartile_mean(np.array([[100, 1, 2, 3], [4, 5, 6, -50]])) == 3.5
    assert interquartile_mean(np.array([7.0])) == 7
    assert interquartile_mean(np.array([0, 3, 12])) == pytest.approx(2 * 3 / 3 + 2 * 12 / 12)


def test_the_interval_is_that_of_a_mean():
    runs = np.random.default_rng(1).normal(size=400)
    found = estimate(runs)
    assert (found.high - found.low) / 2 == pytest.approx(1.96 * runs.std() / 20, rel=0.08)
    assert np.isnan(estimate(runs[:1]).low)


@pytest.mark.parametrize(("seeds", "t"), [(2, 12.7062), (3, 4.3027), (5, 2.7764), (31, 2.0423)])
def test_few_seeds_get_students_interval(seeds, t):
    runs = np.random.default_rng(0).normal(size=seeds)
    found = estimate(runs)
    assert found.high - found.value == pytest.approx(t * runs.std(ddof=1) / seeds**0.5, rel=1e-4)


def test_an_unfinished_run_counts_for_as_far_as_it_got():
    steps, found = mean_curve([np.array([[0, 0], [10, 10], [20, 20]]), np.array([[0, 2], [5, 9]])])
    assert (steps.tolist(), found.value.tolist()) == ([0, 5, 10, 20], [1, 7, 10, 20])
    assert np.isnan(found.low).tolist() == [False, False, True, True]


def test_seeds_are_grouped_by_their_settings():
    write_run("runs/a/seed-0", 0, [1, 2, 3, 100])
    write_run("runs/a/seed-1", 1, [-50, 4, 5, 6])
    write_run("runs/a/seed-2", 2, steps=(10,))
    write_run("runs/a/seed-3", 3, steps=())
    write_run("runs/a/seed-4", 4, [999], steps=(10, 20, 30))
    write_run("runs/a/seed-0-2", 0, [8], discount=0.5)
    write_run("elsewhere", 0, env="Wind", steps=())
    Path("runs/a/seed-0/logger").mkdir()
    Path("runs/a/seed-0/logger/config.yaml").write_text("project: x")
    main(["report", "runs", "runs/a/seed-0", "elsewhere"])

    rows = table()
    assert list(rows) == ["a (discount=0.9)", "a (discount=0.5)", "elsewhere"]
    row = rows["a (discount=0.9)"]
    assert [float(row[key]) for key in ("runs", "finished", "mean", "iqm")] == [5, 2, 8.875, 3.5]
    bounds = [float(row["mean_low"]), float(row["mean_high"])]
    assert bounds == pytest.approx([8.875 - 12.7062 * 17.625, 8.875 + 12.7062 * 17.625], rel=1e-4)
    assert (rows["a (discount=0.5)"]["mean_low"], rows["elsewhere"]["mean"]) == ("", "")
    text = Page().text
    assert {"2 of 5", "model.discount", "data.env"} <= set(text) and "seed_everything" not in text
    assert len(re.findall(rb"/Type /Page\b", Path("report.pdf").read_bytes())) == 2


def test_each_seed_counts_once_wherever_it_lies(capsys):
    write_run("runs/a/seed-0", 0, [1])
    write_run("scratch/other", 1, [3])
    write_run("runs/0-early-backup/seed-0", 0, steps=(10,))
    shutil.copytree("runs/a/seed-0", "runs/backup/a/seed-0")
    shutil.copytree("runs/a/seed-0", "runs/a/seed-3", ignore=shutil.ignore_patterns("config.yaml"))
    links = {"a/seed-1": "scratch/other", "a/seed-2": "purged", "a/up": "runs", "latest": "runs/a/seed-0"}
    for link, target in links.items():
        Path("runs", link).symlink_to(Path(target).resolve(), target_is_directory=True)
    # Written before a release added the setting.
    config = Path("scratch/other/config.yaml")
    config.write_text(config.read_text().replace("    discount", "    newer: null\n    discount"))
    main(["report", "runs"])
    assert [(row["name"], row["runs"], row["mean"]) for row in table().values()] == [("a", "2", "2.0")]
    for said in (capsys.readouterr().out, " ".join(Page().text)):
        for name in ("backup/a/seed-0", "0-early-backup/seed-0", "a/seed-2", "a/seed-3"):
            assert f"Left out: {Path('runs', name)}" in said


def test_a_run_that_went_past_its_budget_is_not_pooled_with_short_ones():
    write_run("runs/a/seed-0", 0, [1], steps=(5, 12))
    write_run("runs/a/seed-1", 1, [9], steps=(5, 12, 20))
    for config in Path("runs").rglob("config.yaml"):
        config.write_text(config.read_text() + "total_steps: 10\n")
    main(["report", "runs"])
    assert list(table()) == ["a (total_steps=10)", "a (total_steps=20)"]


def test_a_report_replaces_only_its_own_files():
    write_run("run", 0, [1])
    for name in ("report.html", "report.pdf"):
        Path(name).write_text(f"my {name}")
    main(["report", "run"])
    Path("run/tasks.csv").write_text("return\n7\n")
    main(["report", "run"])
    assert table()["run"]["mean"] == "7.0" and Path("report-2.pdf").read_bytes().startswith(b"%PDF")
    assert Path("report.pdf").read_text() == "my report.pdf"
    assert Path("report.kept.html").read_text() == "my report.html"
    assert len(list(Path().glob("report*"))) == 7


def test_names_stay_text():
    name = "=1+1 &lt;b&gt; $\\frac{ {{7*7}} é".replace("\\", "")
    markup = "<script>alert(1)</script><img src=x onerror='alert(1)'> $\\nonsense{$"
    write_run(f"runs/{name}", 0, [1], env=markup, note=markup)
    write_run("runs/_plain", 0, [1])
    main(["report", "runs"])
    page = Page()
    assert name in page.text and markup in page.text
    assert "script" not in dict(page.tags)
    assert all(
        attributes["src"].startswith("data:image/png") for tag, attributes in page.tags if tag == "img"
    )
    assert f"'{name}" in table()


def test_a_real_run_brings_its_pictures_and_the_report_needs_no_torch():
    for config in ("pearl.yaml", "varibad-vae.yaml"):
        main(["fit", "--config", config, "--total_steps=1", "--data.num_envs=2", "--data.test_tasks=3"])
    assert " torch" not in python("-X", "importtime", "-m", "lightmeta", "report", "runs").stderr
    result = json.loads(Path("runs/pearl/seed-0/result.json").read_text())
    assert float(table()["pearl"]["mean"]) == pytest.approx(sum(result["returns_by_episode"]), rel=1e-5)
    assert table()["varibad-vae"]["problem"] == "GridNavi (loss)"
    assert {"trajectories", "reward belief"} <= {attributes.get("alt") for _, attributes in Page().tags}


@pytest.mark.parametrize(
    ("file", "content", "arguments", "expected"),
    [
        (None, None, ["nowhere"], "nowhere is not a folder"),
        (None, None, ["empty"], "empty holds no run folder"),
        (None, None, ["run", "--out=report.csv"], "must name an .html file"),
        (None, None, ["run", "--out=run/metrics.html"], "would overwrite"),
        (None, None, ["run", "--out=run/result.json/report.html"], "result.json: "),
        (
            "metrics.csv",
            "step;return\n1;2\n",
            ["run"],
            "metrics.csv has no column env_steps",
        ),
        ("result.json", "{", ["run"], "result.json is not as lightmeta wrote it"),
    ],
)
def test_bad_input_is_explained(file, content, arguments, expected, capsys):
    write_run("run", 0, [1])
    Path("empty").mkdir()
    if file:
        Path("run", file).write_text(content)
    with pytest.raises(SystemExit):
        main(["report", *arguments])
    assert expected in capsys.readouterr().err


def test_chosen_names_and_the_table_for_papers():
    for seed in (0, 1):
        write_run(f"runs/lr=1/seed-{seed}", seed, [seed - 3.0])
    write_run("other", 0, [1], discount=0.5)
    Path("other/result.json").write_text(
        json.dumps(json.loads(Path("other/result.json").read_text()) | {"success_rate": 0.25})
    )
    main(["report", "runs/lr=1", r"50% a|b_c \ <i>=other"])
    assert {name: (row["validation"], row["success"]) for name, row in table().items()} == {
        r"50% a|b_c \ <i>": ("20.0", "0.25"),
        "lr=1": ("20.5", ""),
    }
    markdown, latex = (Path("report" + suffix).read_text(encoding="utf-8") for suffix in (".md", ".tex"))
    assert r"| 50% a\|b\_c \\ &lt;i> | PointRobot | 1 | 20 | 1.00 |" in markdown
    assert "| lr=1 | PointRobot | 2 | 20 | −2.50 (−8.85 to 3.85) |" in markdown
    assert r"50\% a\textbar{}b\_c \textbackslash{} \textless{}i\textgreater{} & PointRobot" in latex
    assert latex.isascii() and "$-$2.50 ($-$8.85 to 3.85)" in latex


@pytest.mark.slow
def test_tests_and_runs_from_python_are_read_and_overlaid():
    expected = {}
    for logger, seed in [(CSVLogger, 0), (CSVLogger, 1), (TensorBoardLogger, 0)]:
        model, data = make("pearl", seed, discount=0.5 if logger is CSVLogger else 0.6)
        fitted = trainer(100, logger=logger("all", logger.__name__))
        fitted.fit(model, data)
        score = fitted.test(model, data, verbose=False)[0]["test/return"]
        expected.setdefault(logger.__name__, []).append((score, model.summary("val")["return"]))
        if logger is CSVLogger:
            fitted.save_checkpoint("agent.ckpt")
            main(["test", "--ckpt_path=agent.ckpt", f"--out=all/tested/seed-{seed}"])
    main(["test", "--ckpt_path=agent.ckpt", "--out=all/again"])
    main(["report", "all"])
    rows = table()
    for name, runs in expected.items():
        assert [float(rows[name][key]) for key in ("mean", "validation")] == pytest.approx(
            np.mean(runs, 0), abs=1e-4
        )
    assert (rows["tested"]["finished"], rows["tested"]["mean"]) == ("2", rows["CSVLogger"]["mean"])
    assert rows["again"]["finished"] == "1"
    assert len({row["problem"] for row in rows.values()}) == 1
    assert {"Return against the task", "Reward within a trial"} <= set(Page().text)


def test_small_returns_keep_their_digits():
    write_run("run", 0, [-0.00312])
    main(["report", "run"])
    assert "| −0.00312 |" in Path("report.md").read_text(encoding="utf-8") and "−0.00312" in Page().text


def test_a_repeated_test_of_one_checkpoint_is_no_second_seed():
    for name, seconds in [("first", 1.0), ("again", 1.0), ("other", 2.0)]:
        result = {"env_steps": 9, "updates": 1, "seconds": seconds, "seconds_by_phase": {"updating": seconds}}
        result |= {"returns_by_episode": [1.0], "settings": {}, "checkpoint": "agent.ckpt"}
        Path(name).mkdir()
        Path(name, "result.json").write_text(json.dumps(result))
    main(["report", "mine=first", "mine=again", "mine=other"])
    assert [row["finished"] for row in csv.DictReader(Path("report.csv").read_text().splitlines())] == ["2"]


def test_long_names_stay_inside_their_figure():
    write_run(name := "a long name " * 12, 0, [1.0], env="module:Plant, " * 20)
    figure = compare(
        [Group(name, [read_run(Path(name), yaml.safe_load(Path(name, "config.yaml").read_text()))])]
    )
    figure.draw_without_rendering()
    for text in (*figure.texts, *figure.legends):
        assert all(figure.bbox.contains(*corner) for corner in text.get_window_extent().corners())


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffenv_steps, val/return \r\n10, 0\r\n20, 2\r\n",
        "env_steps,val/return\n,\n   \n10.0,0\n\n2E+1,2,\n",
        "env_steps,val/return\n20,2\n15,\n10,0\n",
    ],
)
def test_a_table_that_was_saved_again_reads_the_same(text):
    write_run("run", 0, [1.0])
    Path("run/metrics.csv").write_bytes(text.encode())
    Path("run/tasks.csv").write_text("task_id,return\n10,7\n2,5\n")
    run = read_run(Path("run"), {})
    assert (run.curve.tolist(), run.task_scores.tolist()) == ([[10, 0], [20, 2]], [5, 7])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"env_steps;val/return\n10;0,5\n", "begins with 'env_steps;val/return'. Its first line must"),
        (b"My run\nenv_steps,val/return\n", "has no column env_steps, and begins with 'My run'"),
        (b"env_steps,val/return\n10,0,5\n", "line 2: it has more cells than names"),
        (b"env_steps,val/return\n\n10,#DIV/0!\n", "line 3: val/return is '#DIV/0!', not a number"),
        ("env_steps\n".encode("utf-16"), "Save it as CSV UTF-8"),
    ],
)
def test_a_table_that_cannot_be_read_says_where_and_why(content, cause, capsys):
    write_run("run", 0, [1.0])
    Path("run/metrics.csv").write_bytes(content)
    assert cause in refusal(capsys, "report", "run")
