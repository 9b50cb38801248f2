"""The documented API as plain data. Run this file to add what is new to the record."""

import ast
import importlib.util
import inspect
import json
import textwrap
from pathlib import Path

import lightmeta
from lightmeta import catalog, cli
from lightmeta.cli import benchmark, check_env, compare, export, identify, report, test, tune
from lightmeta.deploy.agent import DeployedAgent
from lightmeta.envs.registry import _built_in_class
from lightmeta.runs.collecting import collecting_parser
from lightmeta.runs.configs import planning

RECORD = Path(__file__).parent / "released" / "api.json"
HAS_META_WORLD = importlib.util.find_spec("metaworld") is not None
PACKAGES = ["", *(f".{name}" for name in lightmeta._SUBPACKAGES)]
# The members that the written pages show.
MEMBERS = {
    "Method": "agent update take_in plan_updates create_stores minimize per_device auxiliary_losses "
    "load_from_checkpoint env_steps updates follows_budget",
    "ActorCriticMethod": "learn new_learner critic_target critic_loss actor_loss temperature_loss",
    "OnPolicyMethod": "actor_loss value_loss compute_advantages store_rollout",
    "ModelBasedMethod": "sample_arrivals",
    "DQN": "critic_target critic_loss",
    "PEARL": "kl_loss reward_loss",
    "MetaCURE": "information",
    "Dreamer": "actor_loss critic_loss replay_value_loss",
    "TDM": "critic_target critic_loss actor_loss cost",
    "MPC": "planning_reward",
    "VAE": "forward codes log_likelihood",
    "VariBADVAE": "forward",
    "Spec": "observation_size action_size",
    "Agent": "initial_state start_episode see act observe",
    "ReactiveAgent": "features perceive",
    "DeployedAgent": "reset act observe belief",
    "Replay": "sample_steps",
    "Part": "built",
    "Policy": "build forward act",
    "Actor": "build forward act",
    "Critic": "build value",
    "Memory": "build initial_state forward step",
    "HistoryEncoder": "build forward empty_memory remember",
    "ContextEncoder": "build forward",
    "LatentBlock": "sample kl moments",
    "Posterior": "kl",
    "BeliefVAE": "kl_loss",
    "Decoder": "loss",
    "FrameVAE": "losses",
    "WorldModel": "kl_losses task_loss",
    "GoalModel": "policy predict value cost",
    "GoalPlanner": "blank survey forward",
    "TaskFamily": "spaces sample_task simulator",
    "Exploration": "build around",
    "Sampling": "weights",
    "CriticPenalty": "build lowered losses",
    "Run": "agent",
    "Simulator": "start reset step action_mask",
}


def ours(value):
    return getattr(value, "__module__", "").startswith("lightmeta")


def shown(default):
    if isinstance(default, lightmeta.nn.Part):
        return repr(default.recipe())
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
            if not inspect.getfullargspec(inspect.unwrap(base.__init__)).varkw:
                break
            taken |= {f"{name}({keyword})" for keyword in passed_on(base.__init__)}
    if issubclass(cls, tuple):
        found = {f"{name}({field})": f"position {place}" for place, field in enumerate(cls._fields)}
    return found


def members(name, cls):
    found = {}
    for key in set(MEMBERS.get(cls.__name__, "").split()).intersection(dir(cls)):
        found[f"{name}.{key}"] = "member"
        if inspect.isfunction(function := getattr(getattr(cls, key), "__func__", getattr(cls, key))):
            found |= arguments(f"{name}.{key}", function)
    return found


def describe():
    named = {}
    for package in PACKAGES:
        module = importlib.import_module(f"lightmeta{package}")
        named |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    api, seen = {}, []
    for name, value in named.items():
        api[name] = "name"
        if ours(value) and value not in seen:
            seen.append(value)
            if inspect.isclass(value):
                api |= constructor(name, value) | members(name, value)
            elif inspect.isfunction(value):
                api |= arguments(name, value)

    api |= members("lightmeta.load()", DeployedAgent)
    parsers = {
        "fit": planning.fit_parser(),
        "test": test.make_parser(),
        "check-env": check_env.checking_parser(),
    }
    parsers |= {
        "report": report.make_parser(),
        "compare": compare.make_parser(),
        "tune": tune.make_parser(),
        "identify": identify.make_parser(),
        "export": export.make_parser(),
        "collect": collecting_parser(),
        "benchmark": benchmark.make_parser(),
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
