"""CSV and Parquet logs with named columns."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from lightmeta import ConfigError, OfflineDataModule

CLEAN = """\
time,move,angle,speed,torque
0.0,a,0.5,1.0,-1.5
0.1,a,1.5,2.0,0.5
0.2,a,2.5,3.0,1.5
0.3,b,3.5,4.0,0.25
0.4,b,4.5,5.0,0.75
"""
COLUMNS = {"observation": ["angle", "speed"], "action": ["torque"], "episode": "move", "time": "time"}


def reward(observation, action, next_observation):
    return next_observation[:, 0] - action[:, 0]


def load(content=None, name="run.csv", columns=COLUMNS, **settings):
    Path("logs").mkdir(exist_ok=True)
    if content is not None:
        Path("logs", name).write_bytes(content.encode() if isinstance(content, str) else content)
    return OfflineDataModule("logs", columns=columns, **{"reward_function": reward} | settings)


def steps(data):
    log = data.logs[0]
    read = log.read(np.arange(log.episodes[:, 1].sum()))
    return {name: column.tolist() for name, column in read.items()} | {"lengths": log.episodes[:, 1].tolist()}


EXPECTED = {
    "observation": [[0.5, 1], [1.5, 2], [3.5, 4]],
    "action": [[-0.75], [0.25], [0.125]],
    "next_observation": [[1.5, 2], [2.5, 3], [4.5, 5]],
    "reward": [3, 2, 4.25],
    "terminated": [0, 0, 0],
    "lengths": [2, 1],
}


def with_times(form):
    return "".join(
        line if line[0] == "t" else form.format(line[2]) + line[3:]
        for line in CLEAN.splitlines(keepends=True)
    )


SAVED = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "title": 'Rig 2; the angle, in "rad\n\nsep=,\n' + CLEAN,
    "empty rows": CLEAN.replace("0.2,", "\n,,,,\n  \n0.2,") + "\n\n",
    "units": CLEAN.replace("angle,speed", "Angle [rad],speed (rad/s)").replace("time", "# time"),
    "spaced quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "rows end in a separator": CLEAN.replace("\n", ",\n").replace("torque,", "torque"),
    "the header does": CLEAN.replace("torque", "torque,"),
    "early in the day": with_times("9:00:00.{}"),
    "cut short": CLEAN + "0.5,b,5",
    "last action left out": CLEAN.replace("0.75", ""),
    "iso times": with_times("2027-01-31T12:00:00.{}"),
    "zoned times": with_times("2027-01-31 12:00:00.{}+01:00"),
    "times of day": with_times("12:00:00.{}"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(way):
    assert steps(load(SAVED[way], action_bounds=[-2, 2])) == EXPECTED


@pytest.mark.parametrize("text", [CLEAN, SAVED["iso times"]])
def test_parquet_and_gzip_read_the_same(text):
    assert steps(load(gzip.compress(text.encode()), "run.csv.gz", action_bounds=[-2, 2])) == EXPECTED
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("logs/run.csv.gz"), "logs/run.parquet")
    Path("logs/run.csv.gz").unlink()
    assert steps(load(action_bounds=[-2, 2])) == EXPECTED


def test_gaps_and_missing_readings_end_episodes_and_are_counted():
    rows = [
        f"{time + 5 * (time > 6)},a,{'NaN' if time == 3 else time + 0.5},0,0.{time}" for time in range(10)
    ]
    data = load("\n".join([CLEAN.splitlines()[0], *rows]))
    assert steps(data)["lengths"] == [2, 2, 2]
    assert [row[0] for row in steps(data)["observation"]] == [0.5, 1.5, 4.5, 5.5, 7.5, 8.5]
    assert "1 at a gap in time, 1 at a missing value" in str(data)
    assert "Actions stay within the logged 0 to 0.8" in str(data)


def test_a_row_of_nothing_but_missing_readings_is_no_empty_row():
    data = load("x,u\n1,0.5\n2,1\nNaN,NaN\n4,1\n5,1\n", columns={"observation": "x", "action": "u"})
    assert steps(data)["next_observation"] == [[2], [5]] and "1 at a missing value" in str(data)


@pytest.mark.parametrize("names_episodes", [False, True])
def test_rewards_and_terminations_belong_to_their_rows_action(names_episodes):
    last = "1,2.5,0,0,False\n" * names_episodes
    text = f"move,x,u,r,end\n1,0.5,1,5,False\n1,1.5,0,6,True\n{last}2,3.5,2,7,False\n2,4.5,1,8,False\n"
    columns = {"observation": "x", "action": "u", "reward": "r", "terminated": "end"}
    data = load(text, columns=columns | {"episode": "move" if names_episodes else None}, reward_function=None)
    found = steps(data)
    assert (found["reward"], found["terminated"], found["lengths"]) == ([5, 6, 7], [0, 1, 0], [2, 1])
    assert found["next_observation"][1] == [2.5 if names_episodes else 1.5]
    assert data.spec.actions.groups == (3,)


def test_a_long_run_is_cut_at_the_envs_limit_and_read_in_its_units():
    text = "reading,error,power\n" + "30.5,1,9\n" * 250 + "30.5,1,13\n" * 2
    data = load(text, columns={"observation": ["reading", "error"], "action": "power"}, env="WaterHeater")
    assert steps(data)["lengths"] == [100, 100, 51] and steps(data)["action"][0] == [0.5]
    assert "cut every 100 steps" in str(data) and "Clipped to their bounds: 0.4%" in str(data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "Title\n\n" + CLEAN.replace("0.2,a,2.5", "\n0.2,a,high"),
            "run.csv, row 7, column angle: 'high' is not",
        ),
        (CLEAN.replace("speed", "rate"), "run.csv has no column 'speed'. Its header holds 'time', 'move'"),
        (CLEAN.replace("move", "angle"), "several columns that could be 'angle'"),
        (CLEAN.replace("1.5,2.0", "1,5,2.0"), "run.csv, row 3: it has 6 cells, but the header has 5"),
        (CLEAN.replace("1.5,2.0", '"1,500",2.0'), "row 3, column angle: '1,500' is not a number"),
        (SAVED["decimal commas"].replace("2,5", "2.500"), "row 4, column angle: '2.500' has a point"),
        ("time;move;angle;speed;torque\n0;a;1.200;2,5;1\n", "row 2, column angle: '1.200' has a point"),
        ("time|move|angle|speed|torque\n0|a|950|2|1\n1|a|1,200|2|1\n", "row 3, .* decimals or thousands"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (with_times("1.8E+09"), "column time: the time is too coarse"),
        (with_times("-0.{}"), "column time: the time runs backwards"),
        (with_times("31.01.2027 12:00:0{}"), "row 2, column time: .* a time such as"),
        ("", "has no column 'angle'. Its header holds nothing"),
        (CLEAN.splitlines(keepends=True)[0], "no step"),
    ],
)
def test_a_fault_is_named_with_its_place(content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_files_that_disagree_are_refused():
    load(SAVED["units"])
    with pytest.raises(ConfigError, match=r"has angle in deg, but .* in rad"):
        load(SAVED["units"].replace("[rad]", "[deg]"), "other.csv")
    with pytest.raises(ConfigError, match=r"a row every 0\.1, but .* every 1\."):
        load(with_times("{}"), "other.csv")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_function": None}, "columns names no reward"),
        ({"reward_function": lambda *_: 0.0}, "must give a reward for each of 3 steps"),
        ({"reward_function": lambda *_: [0, np.inf, 0]}, r"gave inf for logs.run\.csv, row 3"),
        ({"columns": COLUMNS | {"actions": []}}, "columns has actions, but takes only"),
        ({"columns": None, "reward_function": None}, "For CSV or Parquet, set columns"),
        ({"env": "Pendulum-v1"}, "columns names 2 as the observation, but the env's has 3"),
    ],
)
def test_settings_that_do_not_fit(settings, message):
    with pytest.raises(ConfigError, match=message):
        load(CLEAN, **settings)
