"""Finding a dataset's folders, so that none is left out or counted twice in silence."""

import os
import re
from pathlib import Path
from typing import NamedTuple, NoReturn

from lightmeta.data.formats.logs import REPLAYED
from lightmeta.data.formats.task_folder import REQUIRED, STEP_NAMES, archives_in
from lightmeta.errors import ConfigError


class Found(NamedTuple):
    """Sorted folders.

    Attributes:
        tasks: Those with a task's arrays.
        minari: The ``data`` folder of each Minari dataset.
        unread: Those that hold neither, or that repeat another.
    """

    tasks: list[Path]
    minari: list[Path]
    unread: list[Path]


def find(root: Path) -> Found:
    files = _visible_files(root)
    arrays = {f"{name}.npy" for name in REQUIRED}
    tasks = [folder for folder, names in files.items() if arrays & {*names} or archives_in(folder)]
    minari = [folder for folder, names in files.items() if folder.name == "data" and "metadata.json" in names]
    # A loose array beside the tasks' folders is not a task.
    if root in tasks and tasks + minari != [root] and not _holds_a_task(root, files[root], tasks):
        tasks.remove(root)
    if tasks and minari:
        _several(root, tasks[0], minari[0].parent)
    if len(parents := sorted({folder.parent for folder in tasks})) > 1:
        if root in tasks:
            raise ConfigError(f"path {root} holds a task's files beside {tasks[1]}. Give them a folder too.")
        _several(root, *parents[:2])
    unread = _unread(files, tasks or [folder.parent for folder in minari])
    # A link such as "latest" names a task a second time. The folder itself comes last, and so stays.
    direct_last = sorted(tasks + minari, key=lambda each: _is_direct(each, root))
    by_place = {each.resolve(): each for each in direct_last}
    twice = {*tasks, *minari} - {*by_place.values()}
    return Found(sorted({*tasks} - twice), sorted({*minari} - twice), sorted([*unread, *twice]))


def _unread(files: dict[Path, list[str]], read: list[Path]) -> list[Path]:
    """The folders off the way to those that are ``read``. One that was meant as a task is refused."""
    above = {parent for folder in read for parent in folder.parents}
    unread = [folder for folder in sorted(files.keys() - above - {*read}) if folder.parent in above]
    patterns, homes = {_pattern(folder) for folder in read}, {folder.parent for folder in read}
    for folder in unread:
        stems = {Path(name).stem for name in files[folder]}
        like_a_task = _pattern(folder) in patterns or stems & {"task", *STEP_NAMES}
        if (like_a_task or not any(folder.iterdir())) and folder.parent in homes:
            raise ConfigError(
                f"{folder} lies among the tasks, but has no steps in .npy, .npz or Minari's files. "
                "Complete it, or move it away."
            )
    return unread


def _visible_files(root: Path) -> dict[Path, list[str]]:
    """The names of the files in each folder at or below ``root``, through links."""

    def refuse(error: OSError) -> NoReturn:
        raise ConfigError(f"{error.filename} cannot be read: {error.strerror}.")

    found = {}
    for place, inner, names in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(place)
        above = [each.resolve() for each in (folder, *folder.parents) if each.is_relative_to(root)]
        visible = [name for name in inner if not name.startswith(".") and name != REPLAYED]
        targets = {name: (folder / name).resolve() for name in visible}
        inner[:] = [name for name in visible if not any(each.is_relative_to(targets[name]) for each in above)]
        found[folder] = [name for name in names if not name.startswith(".")]
        for link in (folder / name for name in found[folder]):
            # Its target is gone, so only its name tells whether it held steps.
            if not link.exists() and (link.suffix[1:] in ("", "npy", "npz") or not link.suffix[1:].isalpha()):
                raise ConfigError(f"{link} is a link to {link.readlink()}, which does not exist.")
    return dict(sorted(found.items()))


def _holds_a_task(folder: Path, names: list[str], tasks: list[Path]) -> bool:
    packed = any(archive.with_suffix("") not in tasks for archive in archives_in(folder))
    return packed or {"obs.npy", "actions.npy"} <= {*names}


def _pattern(folder: Path) -> str:
    """Its name without the numbers."""
    return re.sub(r"[-+]?\d[\d.]*", "#", folder.name)


def _is_direct(folder: Path, root: Path) -> bool:
    return folder.resolve() == root.resolve() / folder.relative_to(root)


def _several(root: Path, first: Path, second: Path) -> NoReturn:
    raise ConfigError(f"path {root} holds several datasets. Name one, such as {first} or {second}.")
