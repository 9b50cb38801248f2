"""Several runs side by side, under one progress display."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from lightmeta.callbacks.progress import SECONDS_BETWEEN_LINES
from lightmeta.callbacks.signals import StopRequest
from lightmeta.envs.adapters.processes import START_METHOD
from lightmeta.errors import ConfigError, Interrupted, TrainingError
from lightmeta.runs.cluster import device_count
from lightmeta.runs.configs.layers import Layer
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.job import work
from lightmeta.storage.trust import trusted

# Each holds about half a GB of its memory, beside its replay.
RUNS_PER_GPU = 10


@dataclass(eq=False)
class Job:
    """One ``lightmeta fit``. Its process fills in all but the first three.

    Attributes:
        tests: Whether it ends with the test.
        validation: The env steps and the score of its latest.
        kind: Whether its agent needs rewards, as a sentence.
    """

    label: str
    layers: Sequence[Layer]
    tests: bool = True
    share: float = 0.0
    status: str = "starting"
    validation: tuple[int, float] | None = None
    kind: str = ""
    is_done: bool = False
    is_dropped: bool = False
    folder: Path = field(default_factory=Path)
    error: BaseException | None = None


def places(plan: Plan) -> list[str | None]:
    """One entry for each run that can train at once: its GPUs, or ``None`` if it needs none of its own."""
    config, wanted = plan.config, plan.config.jobs
    trainer, data = config.trainer, plan.settings["data"].get("init_args", {})
    if trainer.num_nodes > 1:
        raise ConfigError("trainer.num_nodes must be 1 for several runs. Start each with `lightmeta fit`.")
    gpus = torch.cuda.device_count() if trainer.accelerator in ("auto", "cuda", "gpu") else 0
    devices = device_count("cuda" if gpus else "cpu", trainer.devices)
    groups: list[Any] = [None]
    if gpus and str(trainer.devices).isdigit() and devices <= gpus:
        names = os.getenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        groups = [",".join(names[first : first + devices]) for first in range(0, gpus - devices + 1, devices)]
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    overlaps = bool(gpus) if data.get("overlap") is None else data["overlap"]
    fitting = cores // (devices * (max(config.cpu_threads or 1, data.get("workers") or 0) + overlaps))
    if gpus:
        # One run of a quick config leaves a GPU idle for most of the time.
        shares = RUNS_PER_GPU if config.cpu_threads and devices == 1 else 1
        fitting = min(max(fitting, len(groups)), shares * len(groups))
    # An env of which one copy may exist, such as a rig, serves one run.
    count = wanted or (1 if data.get("num_envs") == 1 else max(1, fitting))
    return [groups[index % len(groups)] for index in range(count)]


class _Display:
    """A bar for each run in a terminal, and elsewhere a line now and then."""

    def __init__(self, total: int, enabled: bool) -> None:
        console = Console()
        texts = (TextColumn(f"{{task.{name}}}", markup=False) for name in ("description", "fields[status]"))
        # Without a thread or a redirection, which a forked run would inherit.
        quiet: Any = {
            "auto_refresh": False,
            "redirect_stdout": False,
            "redirect_stderr": False,
            "transient": True,
        }
        self._bars: Any = Progress(
            next(texts), BarColumn(bar_width=12), next(texts), console=console, **quiet
        )
        self._total, self._enabled, self._live = total, enabled, enabled and console.is_terminal
        self._tasks: dict[Job, Any] = {}
        self._ended, self._last_line = 0, time.monotonic()
        if self._live:
            self._bars.start()

    def show(self, jobs: Iterable[Job]) -> None:
        if self._live:
            for job in jobs:
                if job not in self._tasks:
                    self._tasks[job] = self._bars.add_task(job.label, total=1, status="")
                self._bars.update(self._tasks[job], completed=job.share, status=job.status)
            self._bars.refresh()
        elif self._enabled and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print("\n".join(f"{job.label}: {job.share:4.0%}  {job.status}" for job in jobs), flush=True)

    def end(self, job: Job) -> None:
        if job in self._tasks:
            self._bars.remove_task(self._tasks.pop(job))
        self._ended += 1
        how = "failed" if job.error else "finished" if job.is_done else "stopped"
        line = f"[{self._ended} of {self._total}] {job.label} {how}: {job.error or job.status}"
        self._bars.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def close(self) -> None:
        if self._live:
            self._bars.stop()


def side_by_side(
    jobs: Iterable[Job], total: int, plans: Sequence[Plan], drops: Callable[[Job], bool] = lambda _: False
) -> Generator[Job, None, None]:
    """Run ``total`` ``jobs``, and yield each as it ends. The next is taken only when there is room.

    Args:
        drops: Says after each of a job's validations whether to stop it.
    """
    # A forked process cannot use a GPU that its parent has touched, as an env may have.
    context: Any = multiprocessing.get_context("spawn" if torch.cuda.is_initialized() else START_METHOD)
    free, waiting = min(map(places, plans), key=len), iter(jobs)
    running: dict[Any, tuple[Job, Any, str | None]] = {}
    display = _Display(total, plans[0].config.trainer.enable_progress_bar is not False)
    with StopRequest() as stop, closing(display):
        try:
            while not stop.number:
                while free and (job := next(waiting, None)):
                    (ours, theirs), place = context.Pipe(), free.pop(0)
                    process = context.Process(
                        target=work, args=(job.layers, job.tests, place, trusted(), theirs)
                    )
                    process.start()
                    theirs.close()
                    running[ours] = job, process, place
                if not running:
                    return
                wait(list(running), timeout=0.25)
                for pipe, (job, process, place) in list(running.items()):
                    if not (_follow(job, process, pipe, drops) or stop.number):
                        del running[pipe]
                        free.append(place)
                        display.end(job)
                        yield job
                display.show(job for job, *_ in running.values())
        finally:
            _stop(running)
    message = f"Stopped by {signal.Signals(stop.number).name}, and saved. The same command continues."
    raise Interrupted(message, stop.number)


def _follow(job: Job, process: Any, pipe: Any, drops: Callable[[Job], bool]) -> bool:
    """Take in a job's news, and say whether it goes on."""
    # First, so that all of an ended process's news is read.
    alive = process.is_alive()
    try:
        while pipe.poll():
            vars(job).update(news := pipe.recv())
            if "validation" in news and not job.is_dropped and drops(job):
                job.is_dropped = True
                _ask_to_stop(pipe)
    except (EOFError, ConnectionError):
        process.join()
        alive = False
    if not (alive or job.is_done or job.is_dropped or job.error):
        job.error = TrainingError(f"Its process was ended from outside, with status {process.exitcode}.")
    return alive


def _ask_to_stop(pipe: Any) -> None:
    with suppress(ConnectionError):
        pipe.send("stop")


def _stop(running: dict[Any, tuple[Job, Any, str | None]]) -> None:
    """Let each run save and end. A second Ctrl-C does not wait for that."""
    processes = [process for _, process, _ in running.values()]
    try:
        for pipe in running:
            _ask_to_stop(pipe)
        for process in processes:
            process.join()
    finally:
        for process in processes:
            process.kill()


def run_all(jobs: Sequence[Job], *plans: Plan) -> None:
    """Run every job. A bad setting stops them all, and any other fault only its own run."""
    with closing(side_by_side(jobs, len(jobs), plans)) as ended:
        for job in ended:
            if job.error and not isinstance(job.error, TrainingError):
                raise job.error
    if failed := [job for job in jobs if job.error]:
        names = ", ".join(job.label for job in failed)
        raise TrainingError(f"{len(failed)} of {len(jobs)} runs failed: {names}. {failed[0].error}")
