"""Which modules a checkpoint may bring in.

A checkpoint's settings are signed with a key that only its user has. One's own checkpoint names only what
one has already run. Any other needs the user's agreement for each module.
"""

import hmac
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from filelock import FileLock

from lightmeta.errors import CheckpointError
from lightmeta.storage.files import replacing

KEY_BYTES = 32
# The data settings that each name one class or function.
CODE_KEYS = ("env", "baseline", "reward_function")

_agreed: ContextVar[frozenset[str]] = ContextVar("agreed", default=frozenset())


def signature(entry: Mapping[str, Any]) -> str | None:
    """The signature of a checkpoint entry's recipes, or ``None`` where the user can keep no key."""
    try:
        key = _key()
    except (OSError, RuntimeError):
        return None
    return hmac.new(key, ascii([entry["model"], entry["data"]]).encode(), "sha256").hexdigest()


def _key() -> bytes:
    folder = Path(os.getenv("XDG_STATE_HOME") or Path.home() / ".local/state", "lightmeta")
    path = folder / "key"

    def is_whole() -> bool:
        return path.exists() and path.stat().st_size == KEY_BYTES

    if not is_whole():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Seeds that start together must agree on one key.
        with FileLock(folder / "key.lock"):
            if not is_whole():
                with replacing(path, binary=True) as file:
                    Path(file.name).chmod(0o600)
                    file.write(secrets.token_bytes(KEY_BYTES))
    return path.read_bytes()


def own_modules(entry: Mapping[str, Any]) -> set[str]:
    """The modules that a checkpoint's entry names, if this user saved it."""
    stored, data = entry.get("signature"), entry["data"] or {"init_args": {}}
    if not (isinstance(stored, str) and hmac.compare_digest(ascii(stored), ascii(signature(entry)))):
        return set()
    # Only what was built when it was saved: a look-alike inside a setting has never run.
    return {*class_modules([entry["model"], data], built=True), *env_modules(data["init_args"])}


@contextmanager
def trusting(modules: str | Iterable[str]) -> Iterator[None]:
    """Inside, checkpoints may name these modules and their submodules. That covers nested checkpoints."""
    token = _agreed.set(_agreed.get().union([modules] if isinstance(modules, str) else modules))
    try:
        yield
    finally:
        _agreed.reset(token)


def trusted() -> list[str]:
    """The modules that are agreed to here, for another process."""
    return sorted(_agreed.get())


def is_trusted(module: str) -> bool:
    return any(module == each or module.startswith(f"{each}.") for each in _agreed.get())


def require_trusted(modules: Iterable[str]) -> None:
    if unknown := sorted({module for module in modules if not is_trusted(module)}):
        needed = sorted({*unknown, *_agreed.get()})
        raise CheckpointError(
            f"It would run code from {', '.join(map(repr, unknown))}, and does not carry your signature. "
            f"If you trust that code, add --trust={','.join(needed)} or, in Python, trust={needed}."
        )


def class_modules(settings: Any, *, built: bool = False) -> Iterator[str]:
    """The module of each ``class_path`` in ``settings``, at any depth; with ``built``, only of recipes."""
    if isinstance(settings, dict):
        if isinstance(path := settings.get("class_path"), str) and (not built or is_recipe(settings)):
            yield path.rpartition(".")[0]
        settings = list(settings.values())
    for each in settings if isinstance(settings, list | tuple) else ():
        yield from class_modules(each, built=built)


def is_recipe(value: Mapping[Any, Any]) -> bool:
    return value.keys() - {"inherited"} == {"class_path", "init_args", "omitted"}


def env_modules(data: Mapping[str, Any]) -> set[str]:
    """The modules whose code a DataModule's settings call."""
    wrappers = data.get("wrappers") or []
    wrappers = wrappers if isinstance(wrappers, list | tuple) else [wrappers]
    names = [name for each in wrappers for name in (each if isinstance(each, dict) else [each])]
    # Without a colon, the env is one that is registered already.
    names += [data[key] for key in CODE_KEYS if ":" in str(data.get(key))]
    return {str(name).partition(":")[0] for name in names}
