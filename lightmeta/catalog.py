"""What ships with lightmeta. It imports nothing heavy, so that help and listings answer at once."""

from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    """The module that defines a class, and one line about it."""

    module: str
    summary: str


METHODS = {
    "SAC": Entry("lightmeta.methods", "soft actor-critic, for one task"),
    "DQN": Entry("lightmeta.methods", "double Q-learning, for one task with discrete actions"),
    "PPO": Entry("lightmeta.methods", "proximal policy optimisation, for one task"),
    "IQN": Entry("lightmeta.methods", "SAC with a quantile critic and a risk measure"),
    "PEARL": Entry("lightmeta.methods", "infers the task between episodes, and acts on a posterior sample"),
    "MetaCURE": Entry("lightmeta.methods", "PEARL with an explorer that is paid for revealing the task"),
    "VariBAD": Entry("lightmeta.methods", "PPO on a belief that is updated at every step"),
    "OffPolicyVariBAD": Entry("lightmeta.methods", "SAC or DQN on VariBAD's belief"),
    "BOReL": Entry("lightmeta.methods", "learns to explore from logs alone"),
    "VariBADVAE": Entry("lightmeta.methods", "VariBAD's belief model alone; it does not act"),
    "RL2": Entry("lightmeta.methods", "PPO with a memory that lasts for the trial"),
    "RecurrentSAC": Entry("lightmeta.methods", "SAC whose actor and critic each remember the trial"),
    "Dreamer": Entry("lightmeta.methods", "an actor and a critic that learn inside a world model"),
    "RSSM": Entry("lightmeta.methods", "the world model alone; it acts only with a planner"),
}

_BODIES = "lightmeta.envs.bodies"

FAMILIES = {
    "PointRobot": Entry("lightmeta.envs.point", "reach a hidden goal; the reward is minus the distance"),
    "SparsePointRobot": Entry("lightmeta.envs.point", "find a goal on a half circle; paid only near it"),
    "SemiCircle": Entry("lightmeta.envs.point", "search a half circle, then return to the goal"),
    "Wind": Entry("lightmeta.envs.point", "hold a known goal against a hidden wind"),
    "EscapeRoom": Entry("lightmeta.envs.point", "find the door of a round room"),
    "RiskyPoint": Entry("lightmeta.envs.point", "reach one of two goals, by safe moves or risky fast ones"),
    "PixelPointRobot": Entry("lightmeta.envs.pixels", "PointRobot as an image, with the goal hidden"),
    "PixelReach": Entry("lightmeta.envs.pixels", "PointRobot as an image, with the goal drawn"),
    "HiddenArm": Entry("lightmeta.envs.bandit", "find which of two arms pays"),
    "GridNavi": Entry("lightmeta.envs.grid", "search a 5×5 grid for the goal cell"),
    "TwoRooms": Entry("lightmeta.envs.grid", "pass a door, and search the far room of a grid"),
    "CheetahDir": Entry(f"{_BODIES}.cheetah", "run forwards or backwards (mujoco extra)"),
    "CheetahVel": Entry(f"{_BODIES}.cheetah", "run at a hidden speed (mujoco extra)"),
    "AntDir": Entry(f"{_BODIES}.ant", "walk in a hidden direction (mujoco extra)"),
    "AntGoal": Entry(f"{_BODIES}.ant", "walk to a hidden goal (mujoco extra)"),
    "AntSemiCircle": Entry(f"{_BODIES}.ant", "find a goal on a half circle; paid only there (mujoco extra)"),
    "HumanoidDir": Entry(f"{_BODIES}.humanoid", "run in a hidden direction (mujoco extra)"),
    "WalkerRandParams": Entry(f"{_BODIES}.random_parameters", "walk with an unknown body (mujoco extra)"),
    "HopperRandParams": Entry(f"{_BODIES}.random_parameters", "hop with an unknown body (mujoco extra)"),
    "MetaWorldML1": Entry("lightmeta.envs.meta_world", "one manipulation, new goals (metaworld extra)"),
    "MetaWorldML10": Entry("lightmeta.envs.meta_world", "10 manipulations, then 5 new (metaworld extra)"),
    "MetaWorldML45": Entry("lightmeta.envs.meta_world", "45 manipulations, then 5 new (metaworld extra)"),
}


def shipped_configs() -> dict[str, Path]:
    """Every shipped config, under the name that ``--config`` takes."""
    package = Path(__file__).parent
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    paths = sorted(folder.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    return {path.relative_to(folder).as_posix(): path for path in paths}
