"""What ships with lightmeta. It imports nothing heavy, so that help and listings answer at once."""

from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    """The module that defines a class, one line about it, and the extra that it needs."""

    module: str
    summary: str
    extra: str | None = None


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
    "PredictiveSAC": Entry("lightmeta.methods", "SAC or DQN on one memory, which also learns to predict"),
    "Dreamer": Entry("lightmeta.methods", "an actor and a critic that learn inside a world model"),
    "RSSM": Entry("lightmeta.methods", "the world model alone; it acts only with a planner"),
    "MPC": Entry("lightmeta.methods", "plans through a one-step dynamics model"),
    "TDM": Entry("lightmeta.methods", "learns where it can be in so many steps, and plans with that"),
    "SkewFit": Entry("lightmeta.methods", "sets itself rare goals, and reaches them in a VAE's latent space"),
    "VAE": Entry("lightmeta.methods", "a density model of vectors or images; it does not act"),
    "TrajectoryClustering": Entry("lightmeta.methods", "makes tasks of unlabelled trials; it does not act"),
}

_BODIES = "lightmeta.envs.families.bodies"

FAMILIES = {
    "PointRobot": Entry(
        "lightmeta.envs.families.point", "reach a hidden goal; the reward is minus the distance"
    ),
    "GoalSequence": Entry(
        "lightmeta.envs.families.point", "follow a hidden goal that moves within an episode"
    ),
    "SparsePointRobot": Entry(
        "lightmeta.envs.families.point", "find a goal on a half circle; paid only near it"
    ),
    "SemiCircle": Entry("lightmeta.envs.families.point", "search a half circle, then return to the goal"),
    "Wind": Entry("lightmeta.envs.families.point", "hold a known goal against a hidden wind"),
    "EscapeRoom": Entry("lightmeta.envs.families.point", "find the door of a round room"),
    "RiskyPoint": Entry(
        "lightmeta.envs.families.point", "reach one of two goals, by safe moves or risky fast ones"
    ),
    "PixelPointRobot": Entry(
        "lightmeta.envs.families.pixels", "PointRobot as an image, with the goal hidden"
    ),
    "PixelReach": Entry("lightmeta.envs.families.pixels", "PointRobot as an image, with the goal drawn"),
    "GoalPoint": Entry(
        "lightmeta.envs.families.goals", "reach a goal that is shown, as a position or an image"
    ),
    "UWall": Entry("lightmeta.envs.families.goals", "the same, with a U-shaped wall in the way"),
    "HiddenArm": Entry("lightmeta.envs.families.bandit", "find which of two arms pays"),
    "BernoulliBandit": Entry("lightmeta.envs.families.bandit", "find the likeliest of five arms"),
    "TabularMDP": Entry("lightmeta.envs.families.bandit", "learn a random MDP of ten states"),
    "PassiveTMaze": Entry("lightmeta.envs.families.t_maze", "remember a cue to the end of a corridor"),
    "DarkRoom": Entry("lightmeta.envs.families.grid", "search a 9×9 grid, from its centre"),
    "GridNavi": Entry("lightmeta.envs.families.grid", "search a 5×5 grid for the goal cell"),
    "TwoRooms": Entry("lightmeta.envs.families.grid", "pass a door, and search the far room of a grid"),
    "WaterHeater": Entry("lightmeta.envs.families.heater", "hold a temperature, through a dead time"),
    "CheetahDir": Entry(f"{_BODIES}.cheetah", "run forwards or backwards", "mujoco"),
    "CheetahVel": Entry(f"{_BODIES}.cheetah", "run at a hidden speed", "mujoco"),
    "CheetahMiswired": Entry(f"{_BODIES}.cheetah", "run with motors reversed or swapped", "mujoco"),
    "AntDir": Entry(f"{_BODIES}.ant", "walk in a hidden direction", "mujoco"),
    "AntGoal": Entry(f"{_BODIES}.ant", "walk to a hidden goal", "mujoco"),
    "AntSemiCircle": Entry(f"{_BODIES}.ant", "find a goal on a half circle; paid only there", "mujoco"),
    "HumanoidDir": Entry(f"{_BODIES}.humanoid", "run in a hidden direction", "mujoco"),
    "WalkerRandParams": Entry(f"{_BODIES}.random_parameters", "walk with an unknown body", "mujoco"),
    "HopperRandParams": Entry(f"{_BODIES}.random_parameters", "hop with an unknown body", "mujoco"),
    "MetaWorldML1": Entry("lightmeta.envs.families.meta_world", "one manipulation, new goals", "metaworld"),
    "MetaWorldML10": Entry("lightmeta.envs.families.meta_world", "10 manipulations, then 5 new", "metaworld"),
    "MetaWorldML45": Entry("lightmeta.envs.families.meta_world", "45 manipulations, then 5 new", "metaworld"),
}


def shipped_configs() -> dict[str, Path]:
    """Every shipped config, under the name that ``--config`` takes."""
    package = Path(__file__).parent
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    paths = sorted(folder.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    return {path.relative_to(folder).as_posix(): path for path in paths}
