"""A run is never lost."""

import errno
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import lightning
import psutil
import pytest
import torch

import lightmeta
from lightmeta.cli import main
from support import RUN, TINY, model_in, python, refusal, result, same_weights, table

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

FIT = ["fit", "--config=tiny.yaml", "--trainer.accelerator=cpu"]
LAST = RUN / "checkpoints/last.ckpt"


@pytest.fixture(autouse=True)
def tiny():
    Path("tiny.yaml").write_text(TINY, encoding="utf-8")


@pytest.fixture
def start():
    """Starts ``lightmeta fit`` in a process group of its own, which ends with the test."""
    processes = []

    def start(*flags):
        command = [sys.executable, "-m", "lightmeta", *FIT, *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, start_new_session=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.0005)


def second_rank(process):
    """Imports start short-lived helpers too, which look like their parent until they are replaced."""
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.Error):
            if child.environ().get("LOCAL_RANK") == "1":
                return child
    return None


def saved_steps():
    return torch.load(LAST, weights_only=True)["lightmeta"]["progress"]["env_steps"] if LAST.exists() else 0


def stamp(path):
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns


def assert_one_rising_log():
    steps = [int(row["env_steps"]) for row in table(RUN / "metrics.csv")]
    assert steps == sorted(set(steps))


class SignalsItself(lightning.Callback):
    number = None

    def on_after_backward(self, trainer, method):
        if self.number and method.updates == 5:
            signal.raise_signal(self.number)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2"])
def test_a_signal_during_an_update_saves_at_the_next_boundary(name, monkeypatch, capsys):
    command, number = [*FIT, f"--trainer.callbacks+={__name__}.SignalsItself"], getattr(signal, name)
    before = signal.getsignal(number)
    main([*command, "--trainer.default_root_dir=whole"])
    monkeypatch.setattr(SignalsItself, "number", number)
    with pytest.raises(SystemExit) as stop:
        main(command)
    assert (stop.value.code, signal.getsignal(number)) == (128 + number, before)
    assert f"Stopped by {name}" in capsys.readouterr().err
    assert 0 < saved_steps() < 200 and not (RUN / "result.json").exists()
    main(command)
    assert same_weights(model_in(RUN), model_in("whole"))
    assert_one_rising_log()


@pytest.mark.parametrize("saves", [True, False])
def test_signals_are_held_back_only_while_there_is_something_to_save(saves, monkeypatch):
    held = []

    def note(*_):
        held.append("StopRequest" in repr(signal.getsignal(signal.SIGINT)))

    for hook in ("on_train_start", "on_test_start"):
        monkeypatch.setattr(SignalsItself, hook, note)
    main([*FIT, f"--trainer.callbacks+={__name__}.SignalsItself", f"--trainer.enable_checkpointing={saves}"])
    assert held == [saves, False]


def test_a_full_disk_leaves_the_last_checkpoint(capsys):
    import resource

    main(FIT)
    before, limits = LAST.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 4, limits[1]))
    try:
        message = refusal(capsys, *FIT, "--total_steps=400", "--checkpoint_seconds=0")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Could not write" in message and os.strerror(errno.EFBIG) in message
    assert LAST.read_bytes() == before
    assert sorted(path.name for path in LAST.parent.iterdir()) == ["best.ckpt", "last.ckpt"]
    main([*FIT, "--total_steps=400"])
    assert result()["env_steps"] == 416


def test_a_loss_that_is_not_finite_never_reaches_a_checkpoint(monkeypatch, capsys):
    real = lightmeta.PEARL.kl_loss
    monkeypatch.setattr(
        lightmeta.PEARL, "kl_loss", lambda self, q: real(self, q) * (1 if self.updates < 9 else torch.inf)
    )
    assert "kl_loss" in refusal(capsys, *FIT, "--checkpoint_seconds=0", "--model.capture=false")
    assert saved_steps() == 128
    assert all(weight.isfinite().all() for weight in model_in(RUN).parameters())


@pytest.mark.slow
def test_two_devices_stop_on_a_signal_and_continue(start):
    process = start("--trainer.devices=2", "--total_steps=1e9")
    wait_for((RUN / "metrics.csv").exists, process)
    process.send_signal(signal.SIGTERM)
    message = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + signal.SIGTERM, message
    assert message.startswith("Stopped by SIGTERM") and message.count("\n") == 1, message
    budget = saved_steps() + 64
    done = python("-m", "lightmeta", *FIT, "--trainer.devices=2", f"--total_steps={budget}")
    assert (done.stderr, done.stdout.count("Continuing"), result()["env_steps"]) == ("", 1, budget)


@pytest.mark.slow
def test_twenty_kills_change_nothing(start):
    rng, partial, during_a_save = random.Random(0), LAST.with_name(".last.ckpt.partial"), 0
    for attempt in range(20):
        process, before = start("--total_steps=1e9", "--checkpoint_seconds=0.2"), stamp(RUN / "metrics.csv")
        partial.unlink(missing_ok=True)
        wait_for(lambda before=before: stamp(RUN / "metrics.csv") != before, process)
        time.sleep(rng.uniform(0, 0.6))
        if attempt % 2:
            wait_for(partial.exists, process)
        process.kill()
        process.wait()
        during_a_save += partial.exists()
    assert during_a_save >= 3 and saved_steps() > 1000
    budget = f"--total_steps={saved_steps() + 500}"
    main([*FIT, budget])
    main([*FIT, budget, "--trainer.default_root_dir=whole"])
    assert same_weights(model_in(RUN), model_in("whole"))
    assert result()["returns_by_episode"] == result(Path("whole"))["returns_by_episode"]
    assert_one_rising_log()


@pytest.mark.slow
def test_twenty_sigterms_to_two_ranks_never_hang(start):
    rng = random.Random(0)
    for attempt in range(20):
        process, before = start("--trainer.devices=2", "--total_steps=1e9"), stamp(RUN / "metrics.csv")
        wait_for(lambda process=process: second_rank(process), process)
        ranks = [psutil.Process(process.pid), second_rank(process)]
        # Every fifth signal comes while the second rank is still starting.
        if not (early := attempt % 5 == 4):
            wait_for(lambda before=before: stamp(RUN / "metrics.csv") != before, process)
        time.sleep(rng.uniform(0, 1))
        targets = [ranks, ranks[:1], ranks[1:]][attempt % 3]
        for rank in targets:
            rank.terminate()
        message = process.communicate(timeout=120)[1]
        assert process.returncode == 143 or (early and ranks[1] in targets and process.returncode), message
    assert saved_steps() > 1000
    assert_one_rising_log()


class MemoryGauge(lightning.Callback):
    readings = ()

    def on_train_epoch_end(self, trainer, method):
        if method.env_steps > 1.2 * method.replay_capacity:
            MemoryGauge.readings += (psutil.Process().memory_info().rss / 2**20,)


@pytest.mark.slow
def test_memory_stays_flat_over_a_long_run():
    main(
        ["fit", "--config=pearl.yaml", "--total_steps=3.6e6", f"--trainer.callbacks+={__name__}.MemoryGauge"]
    )
    first, *_, last = (part.median().item() for part in torch.tensor(MemoryGauge.readings).chunk(5))
    print(f"{first:.0f} MiB once replay was full, and {last:.0f} MiB at the end")
    assert last < 1.05 * first
