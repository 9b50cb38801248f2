"""The one owner of a run's folder: the same settings continue a run, and nothing overwrites one."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lightning.pytorch.callbacks import Timer

from lightmeta.errors import ConfigError
from lightmeta.runs.configs.files import as_yaml, read_config
from lightmeta.runs.configs.layers import File
from lightmeta.settings.comparing import BUDGET_KEYS, SURROUNDING_KEYS, Settings, differences, flatten
from lightmeta.storage.checkpoint import KEY, read_checkpoint
from lightmeta.storage.files import is_foreign, numbered, record, replacing, set_aside
from lightmeta.storage.migrations import meant_alike, unrecorded_outputs

# These may change when a run continues.
FREE_KEYS = (*BUDGET_KEYS, *SURROUNDING_KEYS)

CONFIG, LAST, BEST = "config.yaml", "checkpoints/last.ckpt", "checkpoints/best.ckpt"
RESULTS = (LAST, BEST, "metrics.csv", "result.json", "tasks.csv")
# What the run was started with, whatever is typed into config.yaml later.
STARTED_WITH = ".settings.yaml"

Resolve = Callable[[File], Settings]


@contextmanager
def run_folder(settings: Settings, name: str, resolve: Resolve, *, writes: bool) -> Iterator[Path]:
    """The folder for ``settings``, with ``config.yaml`` written and other processes locked out.

    The choice depends only on what the folders hold, so every rank makes the same one.

    Args:
        settings: The resolved config.
        name: The config's name, for the default folder.
        resolve: Resolves a stored config, so that a key which was added since then has its default.
        writes: Whether this is the run's first rank.
    """
    for folder in _candidates(settings, name):
        try:
            # Held briefly, so that runs which start together see each other's settings.
            with FileLock(folder / ".claim.lock") if writes else nullcontext():
                obstacle = _obstacle(folder, settings, resolve)
                claim = _Claim(folder, settings) if writes and not obstacle else None
        except OSError as error:
            raise ConfigError(
                f"Cannot use {folder} as the run folder: {error.strerror}. Set --trainer.default_root_dir."
            ) from None
        if not obstacle:
            try:
                yield folder
            finally:
                if claim:
                    claim.release()
            return
    raise ConfigError(f"{folder} {obstacle}, or choose another --trainer.default_root_dir.")


def _candidates(settings: Settings, name: str) -> Iterable[Path]:
    explicit = settings["trainer"]["default_root_dir"]
    default = Path("runs", name, f"seed-{settings['seed_everything']}")
    return [Path(explicit).expanduser()] if explicit else numbered(default)


def first_budget(
    asked: int | None, settings: Callable[[int | None], Settings], name: str, resolve: Resolve
) -> int | None:
    """What the run that would be continued was planned for, or else ``asked``.

    Args:
        settings: Gives the resolved config, as it is planned for a budget.
    """
    for folder in takewhile(lambda folder: (folder / CONFIG).is_file(), _candidates(settings(asked), name)):
        with suppress(ConfigError):
            budget = read_config(_settings_file(folder)).get("planned_steps")
            is_count = budget is None or (type(budget) is int and budget > 0)
            if is_count and not _obstacle(folder, settings(budget), resolve):
                return budget
    return asked


def require_continuable(folder: Path, settings: Settings, resolve: Resolve) -> None:
    """Refuse a ``folder`` in which ``settings`` could neither start nor continue."""
    if obstacle := _obstacle(folder, settings, resolve):
        if plan := re.search(r"planned_steps is (\w+) there", obstacle):
            steps = plan[1].replace("None", "its config's total_steps")
            obstacle = (
                f"was planned for another budget. To extend it as planned, set planned_steps to {steps}"
            )
        raise ConfigError(f"{folder} {obstacle}, or choose another --out.")


def _settings_file(folder: Path) -> Path:
    has_begun = (folder / LAST).exists() and (folder / STARTED_WITH).exists()
    return folder / (STARTED_WITH if has_begun else CONFIG)


class _Claim:
    """Locks a folder and readies it. If the run then writes no result, the folder is put back as it was."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._lock = folder, FileLock(folder / ".run.lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise ConfigError(
                f"Another process is training in {folder}. Wait for it, or use another seed or folder."
            ) from None
        config, continues, text = folder / CONFIG, (folder / LAST).exists(), as_yaml(settings).encode()
        for path in unrecorded_outputs(folder) if continues else ():
            record(path, folder)
        # Without last.ckpt the run starts over, and what an earlier attempt left is not its to replace.
        in_the_way = [] if continues else [folder / name for name in RESULTS if (folder / name).is_file()]
        in_the_way += [config] if is_foreign(config) and config.read_bytes() != text else []
        self._kept = {path: set_aside(path) for path in in_the_way}
        written = config, folder / STARTED_WITH
        self._before = {path: path.read_bytes() if path.exists() else None for path in written}
        for path in self._before:
            _write(path, text)
        record(config)
        self._results = self._stamps()

    def _stamps(self) -> list[tuple[int, int] | None]:
        stats = [path.stat() if path.exists() else None for path in (self._folder / name for name in RESULTS)]
        return [stat and (stat.st_ino, stat.st_mtime_ns) for stat in stats]

    def release(self) -> None:
        if self._stamps() == self._results:
            for path, content in self._before.items():
                _write(path, content)
            for path, kept in self._kept.items():
                kept.replace(path)
                print(f"Nothing was trained, so {kept.name} is {path} again")
        self._lock.release()


def _write(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_bytes() != content:
        with replacing(path, binary=True) as file:
            file.write(content)


def _obstacle(folder: Path, settings: Settings, resolve: Resolve) -> str | None:
    """Why ``settings`` cannot run in ``folder``, and a remedy."""
    present = [name for name in ("checkpoints", *RESULTS) if (folder / name).exists()]
    if not (folder / CONFIG).exists():
        return f"has {present[0]}, but no {CONFIG}. Restore that" if present else None
    if LAST not in present and BEST in present and "result.json" in present:
        return f"holds a finished run, which cannot continue without its {LAST}. Restore that"
    try:
        stored = _stored_settings(_settings_file(folder), settings, resolve)
    except ConfigError as error:
        return f"holds a run with other settings: {str(error).rstrip('.')}. Repeat that run's settings"
    if changed := differences(stored, settings, without=(*FREE_KEYS, *meant_alike(stored, settings))):
        return f"holds a run with other settings: {'; '.join(changed)}. Repeat that run's settings"
    return _past_budget(folder / LAST, stored, settings) if LAST in present else None


def _stored_settings(path: Path, wanted: Settings, resolve: Resolve) -> Settings:
    """Resolving imports what a config names, and the user has not named this one."""
    stored = read_config(path)
    for key in ("logger", "profiler", "accelerator", "default_root_dir"):
        if isinstance(trainer := stored.get("trainer"), dict):
            trainer.pop(key, None)
    for name in sorted(set(_dotted_names(stored)) - set(_dotted_names(wanted))):
        if name.rpartition(".")[0] not in sys.modules and not re.match(r"lightmeta\.[a-z]", name):
            raise ConfigError(f"{path.name} names {name}")
    return resolve(File(str(path), stored))


def _dotted_names(settings: Any) -> Iterator[str]:
    if isinstance(settings, str):
        yield from re.findall(r"[^\W\d]\w*(?:\.\w+)+", settings)
    elif isinstance(settings, dict | list):
        for each in settings.values() if isinstance(settings, dict) else settings:
            yield from _dotted_names(each)


def _past_budget(last: Path, stored: Settings, wanted: Settings) -> str | None:
    """A run that is past a lowered budget would keep its weights and results under the smaller number."""
    old, new = _limits(stored), _limits(wanted)
    if not (lowered := [key for key in new if new[key] < old[key]]):
        return None
    checkpoint = read_checkpoint(last)
    progress = checkpoint[KEY]["progress"]
    reached = {
        "total_steps": progress["env_steps"],
        "trainer.max_steps": progress["updates"],
        "trainer.max_epochs": checkpoint.get("epoch", 0),
        # Lightning's clock starts with the first limit that it is given.
        "trainer.max_time": sum(checkpoint[KEY]["seconds"].values()) * bool(stored["trainer"]["max_time"]),
    }
    if (key := next((key for key in lowered if reached[key] > new[key]), None)) is None:
        return None
    return f"holds a run that has reached {reached[key]:,.0f}, which is past {key}={new[key]:.0f}. Raise that"


def _limits(settings: Settings) -> dict[str, float]:
    seconds = Timer(settings["trainer"]["max_time"]).time_remaining()
    flat: Settings = flatten(settings, without=()) | {"trainer.max_time": seconds}
    return {key: float("inf") if flat[key] is None or flat[key] < 0 else flat[key] for key in BUDGET_KEYS}
