"""Finding the folders that a report reads."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from lightmeta.errors import ConfigError
from lightmeta.report.logged import is_logged_run, read_logged_run
from lightmeta.report.runs import Run, read_run, read_test
from lightmeta.settings.comparing import Settings

ReadConfig = Callable[[Path], Settings]


def find_runs(
    paths: Sequence[tuple[str | None, Path]], read_config: ReadConfig
) -> tuple[list[Run], list[str]]:
    """Every run in or below ``paths``, once, and a sentence for each folder that is left out.

    Args:
        paths: Each with the name that its runs should have, or ``None``.
    """
    folders: dict[Path, Run] = {}
    left_out: list[str] = []
    for name, path in paths:
        if not (found := list(_run_folders(path, read_config, left_out))):
            cause = "holds no run folder" if path.is_dir() else "is not a folder"
            raise ConfigError(f"{path} {cause}. Name folders that `lightmeta fit` wrote, such as runs/pearl.")
        for folder, read in found:
            run = folders[folder.resolve()] = folders.get(folder.resolve()) or read()
            run.chosen_name = run.chosen_name or name
            run.settings |= {"test": run.name} if "test" in run.settings else {}
    runs = list(folders.values())
    # A copy or a repeat is no further evidence. The one that got furthest stands for the seed.
    seeds: dict[tuple[str, object], Run] = {}
    for run in sorted(runs, key=lambda run: (not run.result, -len(run.curve), len(run.folder.parts))):
        if (first := seeds.setdefault((run.experiment, run.origin), run)) is not run:
            left_out.append(f"{run.folder} has the settings and the seed of {first.folder}.")
    return list(seeds.values()), list(dict.fromkeys(left_out))


def _run_folders(
    root: Path, read_config: ReadConfig, left_out: list[str]
) -> Iterator[tuple[Path, Callable[[], Run]]]:
    """Each folder, and what reads it."""

    def unreadable(error: OSError) -> None:
        left_out.append(f"{error.filename} cannot be read: {error.strerror}.")

    seen = set()
    for name, subfolders, files in os.walk(root, onerror=unreadable, followlinks=True):
        # Links can lead in a circle. Real folders come first, so that `latest` does not rename a run.
        if (real := (folder := Path(name)).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        links = {each for each in subfolders if (folder / each).is_symlink()}
        subfolders.sort(key=lambda each: (each in links, each))
        broken = [folder / each for each in files if not (folder / each).exists() and each[0] != "."]
        left_out += [f"{link} is a link that leads nowhere." for link in broken]
        if _is_run(folder / "config.yaml"):
            yield folder, partial(read_run, folder, read_config(folder / "config.yaml"))
        elif is_logged_run(folder):
            yield folder, partial(read_logged_run, folder)
        elif (folder / "checkpoints/last.ckpt").exists() or {"metrics.csv", "result.json"} <= {*files}:
            left_out.append(f"{folder} has no config.yaml that `lightmeta fit` wrote.")
        elif _is_test(folder):
            yield folder, partial(read_test, folder)


def _is_run(config: Path) -> bool:
    """Loggers and people write files of that name too."""
    text = config.read_bytes() if config.is_file() else b""
    return all(key in text for key in (b"checkpoint_seconds:", b"seed_everything:", b"default_root_dir:"))


def _is_test(folder: Path) -> bool:
    """Whether ``lightmeta test --out`` wrote it."""
    result = folder / "result.json"
    text = result.read_bytes() if result.is_file() and not (folder / "metrics.csv").exists() else b""
    return all(key in text for key in (b'"returns_by_episode"', b'"seconds_by_phase"'))
