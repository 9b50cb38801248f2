"""The public API as plain data. Run this file to add what is new to the record; it never removes anything."""

import ast
import importlib.util
import inspect
import json
import textwrap
from pathlib import Path

import lightmeta
from lightmeta import catalog, cli
from lightmeta.cli import check_env, collect, export, fit, report, test
from lightmeta.envs.registry import _built_in_class

RECORD = Path(__file__).parent / "released" / "api.json"
HAS_META_WORLD = importlib.util.find_spec("metaworld") is not None
PACKAGES = ["", *(f".{name}" for name in lightmeta._SUBPACKAGES)]


def ours(value):
    return getattr(value, "__module__", "").startswith("lightmeta")


def shown(default):
    return "a function" if inspect.isfunction(default) else repr(default)


def arguments(owner, function):
    """Each argument's place and default."""
    parameters = [
        each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")
    ]
    for place, each in enumerate(parameters):
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            where = "keyword" if each.kind is each.KEYWORD_ONLY else f"position {place}"
            yield (
                f"{owner}({each.name})",
                f"{where}, " + ("required" if each.default is each.empty else shown(each.default)),
            )


def passed_on(function):
    """The keywords that a constructor gives to its base's, which a caller therefore cannot."""
    calls = [
        each
        for each in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
        if isinstance(each, ast.Call)
    ]
    return {
        each.arg for call in calls if ast.unparse(call.func) == "super().__init__" for each in call.keywords
    }


def constructor(name, cls):
    """Settings reach a base class through ``**kwargs``, so its keyword arguments count too."""
    found, first, taken = {}, True, set()
    for base in filter(ours, cls.__mro__):
        if "__init__" in vars(base):
            inherited = {
                key: value
                for key, value in arguments(name, base.__init__)
                if first or (value.startswith("keyword") and key not in taken)
            }
            found, first = inherited | found, False
            if not inspect.getfullargspec(base.__init__).varkw:
                break
            taken |= {f"{name}({keyword})" for keyword in passed_on(base.__init__)}
    if issubclass(cls, tuple):
        found = {f"{name}({field})": f"position {place}" for place, field in enumerate(cls._fields)}
    return found


def members(name, cls, public):
    """What ``cls`` defines, with what it takes from bases that have no entry of their own."""
    found = {f"{name} is a {base.__name__}": "base" for base in cls.__mro__[1:] if base in public}
    covered = {inherited for base in cls.__mro__[1:] if base in public for inherited in base.__mro__}
    for base in reversed([base for base in filter(ours, cls.__mro__) if base not in covered]):
        for key, value in vars(base).items():
            # Lightning's and torch's hooks keep their makers' promise.
            borrowed = any(key in vars(other) for other in cls.__mro__ if not ours(other))
            if not key.startswith("_") and (key in ("forward", "load_from_checkpoint") or not borrowed):
                found[f"{name}.{key}"] = "member"
                if inspect.isfunction(function := getattr(value, "__func__", value)):
                    found |= arguments(f"{name}.{key}", function)
    return found


def describe():
    named = {}
    for package in PACKAGES:
        module = importlib.import_module(f"lightmeta{package}")
        named |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    public, api, seen = [value for value in named.values() if inspect.isclass(value)], {}, []
    for name, value in named.items():
        api[name] = "name"
        if ours(value) and value not in seen:
            seen.append(value)
            if inspect.isclass(value):
                api |= constructor(name, value) | members(name, value, public)
            elif inspect.isfunction(value):
                api |= arguments(name, value)

    parsers = {
        "fit": fit.fit_parser(),
        "test": test.scoring_parser(),
        "check-env": check_env.checking_parser(),
    }
    parsers |= {
        "report": report.make_parser(),
        "export": export.make_parser(),
        "collect": collect.collecting_parser(),
    }
    api |= {f"lightmeta {command}": "command" for command in cli.COMMANDS}
    for command, parser in parsers.items():
        for action in parser._actions:
            if not action.dest.startswith(("trainer", "print_")) and "help" not in action.dest:
                default = getattr(action.default, "class_path", action.default)
                # The flags with a colon are jsonargparse's own.
                flags = [flag for flag in action.option_strings if ":" not in flag]
                api |= {f"lightmeta {command} {flag}": str(default) for flag in flags}
    api |= {f"config {name}": "shipped" for name in catalog.shipped_configs()}
    for name in catalog.FAMILIES:
        api[f"env {name}"] = "family"
        if HAS_META_WORLD or not name.startswith("MetaWorld"):
            api |= constructor(f"env {name}", _built_in_class(name))
    return api


if __name__ == "__main__":
    recorded = json.loads(RECORD.read_text(encoding="utf-8")) if RECORD.exists() else {}
    RECORD.write_text(json.dumps(describe() | recorded, indent=0, sort_keys=True) + "\n", encoding="utf-8")
