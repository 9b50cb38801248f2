"""No command loses a file, and a folder's config.yaml tells the truth about its run."""

import errno
import os
import shutil
from contextlib import chdir
from pathlib import Path

import fsspec
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only

import lightmeta
import support
from lightmeta.callbacks.checkpoints import AtomicCheckpointIO
from lightmeta.callbacks.metrics_file import MetricsFile
from lightmeta.cli import main
from lightmeta.runs.cluster import cluster_plugins
from lightmeta.storage.files import publishing
from support import refusal, result, table

CONFIG = """\
# Why these settings were chosen.
total_steps: 48
model: {class_path: lightmeta.SAC, init_args: {hidden_sizes: [4], replay_capacity: 100}}
data: {env: toys:TwoSides, num_envs: 2, batches_per_epoch: 1, test_tasks: 1, test_trials: 1, val_trials: 1}
"""
FIT = ["fit", "--config=mine.yaml", "--trainer.default_root_dir=run"]
RUN = Path("run")


@pytest.fixture(autouse=True)
def config():
    Path("mine.yaml").write_text(CONFIG)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("trained")):
        Path("mine.yaml").write_text(CONFIG)
        main(FIT)
        return RUN.resolve()


@pytest.fixture
def finished(trained):
    return contents(shutil.copytree(trained, RUN))


def contents(folder=RUN):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_an_output_replaces_only_an_unchanged_output():
    def publish(text):
        with publishing(Path("out/agent.onnx")) as file:
            file.write(text)

    for text in ("first", "second"):
        publish(text)
    for text in ("edited", "edited again"):
        Path("out/agent.onnx").write_text(text)
        publish("third")
    assert {path.name: text for path, text in contents(Path("out")).items()} == {
        "agent.onnx": b"third",
        "agent.kept.onnx": b"edited",
        "agent.kept-2.onnx": b"edited again",
    }


def test_files_of_ones_own_in_a_run_folder_are_kept(capsys):
    (RUN / "pictures").mkdir(parents=True)
    for name in ("config.yaml", "metrics.csv", "pictures/return_by_episode.png"):
        (RUN / name).write_text(CONFIG.replace("100", "1e13"))
    before = contents()
    assert "replay_capacity" in refusal(capsys, *FIT, "--config=run/config.yaml")
    assert contents() == before
    (RUN / "config.yaml").write_text(CONFIG)
    main(FIT)
    assert (RUN / "config.kept.yaml").read_text() == CONFIG
    for name in ("metrics.kept.csv", "pictures/return_by_episode.kept.png"):
        assert (RUN / name).read_bytes() == before[RUN / "config.yaml"]


def test_a_run_without_its_last_checkpoint_keeps_the_rest(finished, capsys):
    (RUN / "checkpoints/last.ckpt").unlink()
    assert "without its checkpoints/last.ckpt" in refusal(capsys, *FIT)
    (RUN / "result.json").unlink()
    main([*FIT, "--total_steps=1"])
    assert (RUN / "checkpoints/best.kept.ckpt").read_bytes() == finished[RUN / "checkpoints/best.ckpt"]
    assert (RUN / "metrics.kept.csv").read_bytes() == finished[RUN / "metrics.csv"]
    assert len(table(RUN / "metrics.csv")) == 1


def test_a_run_is_never_relabelled(finished, capsys):
    assert "has reached 48, which is past total_steps=10" in refusal(capsys, *FIT, "--total_steps=10")
    assert "past trainer.max_epochs=1" in refusal(capsys, *FIT, "--trainer.max_epochs=1")
    (last := RUN / "checkpoints/last.ckpt").write_bytes(finished[last][:-100])
    assert "cut short" in refusal(capsys, *FIT, "--total_steps=1000")
    last.write_bytes(finished[last])
    assert contents() == finished
    (edited := RUN / "config.yaml").write_text(edited.read_text().replace("discount: 0.99", "discount: 0.5"))
    assert "discount is 0.99 there" in refusal(capsys, *FIT, f"--config={edited}")


def test_a_stored_config_imports_nothing(capsys):
    RUN.mkdir()
    Path("beside_the_run.py").write_text("open('ran', 'w').close()")
    (RUN / "config.yaml").write_text(CONFIG.replace("lightmeta.SAC", "beside_the_run.Method"))
    assert "names beside_the_run.Method" in refusal(capsys, *FIT)
    assert not Path("ran").exists()


def test_a_test_keeps_what_its_folder_held(trained):
    Path("out").mkdir()
    for name in ("result.json", "tasks.csv"):
        Path("out", name).write_text("mine")
    main(["test", f"--ckpt_path={trained}/checkpoints/best.ckpt", "--out=out"])
    assert Path("out/result.kept.json").read_text() == Path("out/tasks.kept.csv").read_text() == "mine"
    assert result(Path("out"))["test_trials"] == 1


def test_a_locked_metrics_file_loses_no_row(monkeypatch):
    def replace(source, target, real=Path.replace):
        if target.name in locked:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    metrics = MetricsFile(iter(range(1, 4)).__next__)
    metrics.open(Path("metrics.csv"))
    for locked in (["metrics.csv"], [], ["metrics.csv"]):
        metrics.log_metrics({"locked": len(locked)})
        metrics.save()
    metrics.close()
    assert [len(table(Path(name))) for name in ("metrics.csv", "metrics-2.csv")] == [2, 3]


def test_each_slurm_task_is_a_run_of_its_own(finished, monkeypatch, capsys):
    for name, value in {"NTASKS": "3", "PROCID": "2", "LOCALID": "2", "NODEID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(rank_zero_only, "rank", 2)
    main([*FIT, "--total_steps=64"])
    assert "total_steps: 64" in (RUN / "config.yaml").read_text()
    assert table(RUN / "metrics.csv")[-1]["env_steps"] == "64"
    assert not list(RUN.rglob("*.kept.*"))


def test_slurms_tasks_must_match_the_devices(monkeypatch):
    def environments(tasks):
        monkeypatch.setenv("SLURM_NTASKS", tasks)
        monkeypatch.setenv("SLURM_NTASKS_PER_NODE", tasks)
        settings = {"strategy": "auto", "accelerator": "cpu", "devices": 2, "num_nodes": 1}
        return [type(plugin).__name__ for plugin in cluster_plugins(settings, [])]

    assert (environments("1"), environments("2")) == (["LightningEnvironment"], [])
    with pytest.raises(lightmeta.ConfigError, match="--ntasks-per-node=2"):
        environments("3")


def test_a_url_never_becomes_a_local_folder(capsys):
    assert "must be a local path" in refusal(capsys, *FIT, "--trainer.default_root_dir=memory://run")
    assert "must be a local path" in refusal(capsys, "report", ".", "--out=memory://report.html")
    saver = ModelCheckpoint("memory://saved", save_on_train_epoch_end=True)
    data = support.small_data("toys:Wide", batches_per_epoch=1)
    settings = {"callbacks": [saver], "enable_checkpointing": True, "plugins": AtomicCheckpointIO()}
    model = lightmeta.SAC(data.spec, hidden_sizes=[4], batch_size=4, capture=False, **support.REPLAY)
    support.fit(model, data, 96, **settings)
    assert len(fsspec.filesystem("memory").ls("saved")) == 1 and os.listdir() == ["mine.yaml"]  # noqa: PTH208
    assert lightmeta.load(saver.best_model_path).spec == data.spec
