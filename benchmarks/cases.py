"""The table of cases, in the order of their kinds. A case's name is also that of its file in results/."""

from functools import partial
from typing import Any

import measures
import trusting
from case import Case
from lightmeta.runs.configs.layers import read_file

# Each shipped config

single = partial(Case, seeds=3, trials=100)
meta = partial(Case, trials=420)
body = partial(Case, trials=100, minutes=60)
goals = partial(Case, score="success", target=0.8, minutes=15)
default_body = partial(body, "default.yaml", steps=1_000_000)
world = partial(Case, score="success", minutes=60)
default_world = partial(world, "default.yaml", measure=measures.settled_success)
borel = partial(meta, "borel.yaml", procedure="collect", measure=measures.swing, minutes=10)
risk = partial(meta, "pearl-risk.yaml", seeds=3, score="last", measure=measures.risk_taking, minutes=10)
robotics = partial(goals, "tdm.yaml", flags={"data.num_envs": 8})
clusters = partial(Case, "pearl.yaml", procedure="cluster", score="last", minutes=15)
dreamer = partial(meta, "dreamer-meta.yaml", minutes=20)
wall = partial(goals, "tdm-wall.yaml", seeds=3)
skew_fit = partial(goals, "skew-fit.yaml", measure=measures.coverage, minutes=10)

STEADY, NEAR = {"swing": (0, 3)}, {"final_distance": (0, 0.2)}
GOOD_MODEL = {"open_loop_error": (0, 0.25), "CEM": (-400, 0), "MPPI": (-400, 0)}
TWO_DEVICES = {"trainer.devices": 2, "model.learning_rate_decay_steps": 500_000}
NO_PUCK = {"data.hide": ["4:18", "22:36"]}
NO_CONTEXT, NO_MEMORY = {"model.encoder": "NoContext"}, {"model.encoder": "NoMemory"}
PUSH = {"env": "MetaWorldML1", "env_kwargs": {"name": "push-v3"}}
MIXED_REACH = {"env": "MetaWorldML1", "env_kwargs": {"random_pucks": True}}
MIXED_PUSH = {"env": "MetaWorldML1", "env_kwargs": {"name": "push-v3", "random_pucks": True}}
DISTILLED = {"model.planner": "DistilledSearch", "model.landmarks": 128}
REACHABILITY = {"model.critic": "ReachabilityCritic", "model.planner": "GraphSearch"}
REACHABILITY |= {"model.goal_radius": 0.1, "model.temperature": 0.02}
PLANE = {"env": "GoalPoint", "env_kwargs.image_size": 16, "env_kwargs.start": "origin"}


def ml10(settings: dict[str, Any], env_kwargs: dict[str, Any], **more: Any) -> Case:
    """With short training episodes, and a horizon to suit them."""
    env = {"env": "MetaWorldML10", "env_kwargs": {"training_steps": 200} | env_kwargs}
    flags = {"model.discount": 0.98} | settings
    return world("default.yaml", env, flags, measure=measures.training_kinds, minutes=240, **more)


def played_once(case: Case) -> dict[str, Any]:
    """Without memory, a test's 13 episodes on a goal are all the same."""
    return {"data.env_kwargs": case.data["env_kwargs"] | {"adaptation_episodes": 0, "scored_episodes": 1}}


HALF_OF_KINDS = {"training_kinds": (0.5, 1)}
LOG_ML10 = ml10(
    {"model.batch_size": 1600, "model.sampling.luck_weight": 0, "data.num_envs": 40},
    {"log_rewards": True},
    steps=5_000_000,
)
SCRIPTED = ml10(
    {"model.batch_size": 2000, "model.hidden_sizes": [256, 256], "model.guidance.trust": 0.1},
    {},
    steps=150_000,
    procedure="demonstrate",
)

LEARNING = {
    "sac": single("sac.yaml", target=-200, minutes=3),
    "dqn": single("dqn.yaml", target=475, minutes=3),
    "ppo": single("ppo.yaml", target=475, minutes=3),
    "iqn": single("iqn.yaml", target=-200, minutes=10),
    "mpc": single("mpc.yaml", seeds=1, target=-250, minutes=15),
    "sac-pixels": meta("sac-pixels.yaml", seeds=3, target=-8, minutes=20),
    "pearl": meta("pearl.yaml", seeds=3, score="last", target=-9, minutes=3),
    "pearl-two-devices": meta("pearl.yaml", None, TWO_DEVICES, 500_000, score="last", target=-9, minutes=5),
    "pearl-pixels": meta("pearl-pixels.yaml", score="last", target=-11, minutes=20),
    "pearl-cvar": risk(bounds=NEAR | {"double_moves": (0, 0.2)}),
    "pearl-neutral": risk(flags={"model.critic.risk": "neutral"}, bounds=NEAR | {"double_moves": (0.8, 1)}),
    "pearl-clusters": clusters(),
    "pearl-clusters-blind": clusters(flags=NO_CONTEXT),
    "varibad": meta("varibad.yaml", seeds=3, target=35.5, minutes=5),
    "varibad-wind": meta("varibad.yaml", "Wind", target=45, minutes=15),
    "varibad-off-policy": meta("varibad-off-policy.yaml", target=80, minutes=30),
    "paper-varibad": meta("paper/varibad-gridnavi.yaml", minutes=120),
    "rl2": meta("rl2.yaml", target=28, minutes=10),
    "rl2-point-robot": meta("rl2.yaml", "PointRobot", score="last", target=-7, minutes=3),
    "borel": borel("GridNavi", seeds=3, target=35, bounds=STEADY),
    "borel-unstitched": borel("GridNavi", {"data.stitching": False}),
    "borel-semi-circle": borel("SemiCircle", seeds=3, target=80, bounds=STEADY),
    "borel-semi-circle-unmixed": borel("SemiCircle", {"data.mixing": "none"}, measure=None, minutes=20),
    "dreamer": single(
        "rssm.yaml", measure=measures.model_quality, target=-250, minutes=20, bounds=GOOD_MODEL
    ),
    "dreamer-point-robot": dreamer(seeds=3, score="last", target=-9),
    "dreamer-arm": dreamer("HiddenArm", seeds=3, target=0.9 * 9.5),
    "dreamer-arm-blind": dreamer("HiddenArm", {"model.world_model.reads_reward": False}),
    "pearl-cheetah": body("pearl-cheetah.yaml", score="worst", trials=40, target=300, minutes=30),
    "pearl-cheetah-vel": body("pearl-cheetah-vel.yaml", steps=10**6, score="last", target=-30, minutes=45),
    "pearl-cheetah.control": body("pearl-cheetah.yaml", None, NO_CONTEXT, trials=40),
    "pearl-cheetah-vel.control": body("pearl-cheetah-vel.yaml", None, NO_CONTEXT, 10**6, score="last"),
    "pearl-ant": body("pearl-cheetah.yaml", "AntDir"),
    "pearl-walker": body("pearl-cheetah.yaml", "WalkerRandParams"),
    "varibad-cheetah": body("varibad.yaml", "CheetahDir"),
    "rl2-cheetah": body("rl2.yaml", "CheetahDir"),
    "rl2-cheetah.control": body("rl2.yaml", "CheetahDir", NO_MEMORY),
    "default-cheetah": default_body("CheetahDir", target=4000),
    "default-ant": default_body({"env": "AntDir", "env_kwargs": {"directions": "radian"}}, target=2000),
    "default-walker": default_body("WalkerRandParams"),
    "default-ant-goal": default_body("AntGoal"),
    "default-humanoid": default_body("HumanoidDir"),
    "pearl-metaworld": world(
        "pearl-metaworld.yaml", None, NO_PUCK, measure=measures.settled_success, target=0.8
    ),
    "pearl-metaworld-puck": world("pearl-metaworld.yaml"),
    "default-reach": default_world("MetaWorldML1", steps=500_000, target=0.85),
    "default-reach.control": world("default.yaml", "MetaWorldML1", NO_MEMORY, 500_000),
    "default-reach-mixed": default_world(MIXED_REACH, steps=500_000, target=0.85),
    "default-reach-mixed.control": world("default.yaml", MIXED_REACH, NO_MEMORY, 500_000),
    "default-push-mixed": default_world(MIXED_PUSH, steps=2_000_000, target=0.6),
    "default-push-mixed.control": world("default.yaml", MIXED_PUSH, NO_MEMORY, 2_000_000),
    "default-push": default_world(PUSH, steps=2_000_000, target=0.6),
    "default-push.control": world("default.yaml", PUSH, NO_MEMORY, 2_000_000),
    "default-ml10": default_world("MetaWorldML10", steps=5_000_000, target=0.2, minutes=240).but(
        measure=measures.settled_and_training_kinds, bounds=HALF_OF_KINDS
    ),
    "default-ml10-log": LOG_ML10.but(target=0.2, bounds=HALF_OF_KINDS),
    "default-ml10-log.control": LOG_ML10.but(NO_MEMORY | played_once(LOG_ML10)),
    "default-ml10-scripted": SCRIPTED.but(target=0.2, bounds=HALF_OF_KINDS),
    "default-ml10-scripted.control": SCRIPTED.but(NO_MEMORY | played_once(SCRIPTED)),
    "tdm": goals("tdm.yaml", seeds=3, measure=measures.other_planners, target=0.95),
    "tdm-wall": wall(seeds=5, measure=measures.wall_planners, bounds={"GraphSearch": (0.8, 1)}),
    "tdm-distilled": wall(flags=DISTILLED),
    "tdm-reachability": wall(flags=REACHABILITY, steps=300_000, minutes=10),
    "tdm-point-maze": robotics("gymnasium_robotics:PointMaze_Open-v3"),
    "tdm-fetch": robotics("gymnasium_robotics:FetchReach-v4"),
    "skew-fit": skew_fit(seeds=3, measure=measures.coverage_and_hard_test, target=0.75),
    "skew-fit-unskewed": skew_fit(flags={"model.skew": 0}, target=None),
    "skew-fit-plane": skew_fit(PLANE, steps=200_000, minutes=15),
}


def varibad_without_belief() -> dict[str, Any]:
    """That is PPO. The motor's actions are continuous."""
    config = read_file("varibad.yaml").content
    settings = config["model"]["init_args"]
    kept = {key: value for key, value in settings.items() if "vae" not in key and "discrete" not in key}
    return config | {"model": {"class_path": "lightmeta.PPO", "init_args": kept}}


own = partial(Case, retest={"test_tasks": 208, "test_trials": 208})
motor = partial(own, env="motor:Motor")
PENDULUM = {"env": "Pendulum-v1", "vary": {"g": {"uniform": [2, 14]}}}
GRAVITY = PENDULUM | {"test_vary": {"g": {"uniform": [2, 20]}}}

OWN_ENVS = {
    "own/motor-pearl": motor("pearl.yaml", needs="own/motor-pearl.control", pooled=measures.paired_gain),
    "own/motor-pearl.control": motor("pearl.yaml", flags=NO_CONTEXT),
    "own/motor-varibad": motor(
        "varibad.yaml", needs="own/motor-varibad.control", pooled=measures.paired_gain
    ),
    "own/motor-varibad.control": motor(varibad_without_belief()),
    "own/gravity-pearl": own("pearl.yaml", GRAVITY),
    "own/gravity-varibad": own("varibad.yaml", GRAVITY),
}

# The methods side by side

# Each family's title, what is scored, the episodes of its own trials, and those for posterior sampling.
FAMILIES = {
    "PointRobot": ("Point robot", "last", 3, 8),
    "SparsePointRobot": ("Sparse point", "last", 3, 8),
    "SemiCircle": ("Semi-circle", "trial", 2, 8),
    "Wind": ("Wind", "trial", 1, 1),
    "GridNavi": ("GridNavi", "trial", 4, 20),
    "GoalSequence": ("Goal sequence", "trial", 2, 2),
}
FIVE = list(FAMILIES)[:5]


def across(name: str, row: Case, *families: str, long_trials: bool = False) -> dict[str, Case]:
    """A long trial begins with one of the family's own length, which is what counts."""
    cases = {}
    for family in families:
        _, score, episodes, many = FAMILIES[family]
        env = {"env": family, "episodes_per_trial": many if long_trials else episodes}
        cases[f"comparison/{name}-{family}"] = row.but(
            env=env, score=score, episodes=episodes, scaled=True, measure=measures.last_episode
        )
    return cases


method = partial(Case, seeds=3, table="methods")
ocean = partial(Case, "ocean.yaml", seeds=3)
Z_ALONE = {"model.step_latent": None, "model.reward_prediction_weight": 3}
ENCODERS = ["Product", "TemperedProduct", "Mean", "Recurrent", "CausalAttention", "SetAttention"]
LATENTS = ["Categorical", "Dirichlet", "LogitNormal", "Deterministic"]
ALL_BLOCKS = {
    "model.latent+": [f"{name}Block" for name in ["Gaussian", *LATENTS[:3]]],
    "model.latent_size": 4,
}
STEP_LATENT = {"model.step_latent": "StepLatent"}
PARTS = {
    "no-context": ("`NoContext`", NO_CONTEXT),
    **{name.lower(): (f"`{name}Encoder`", {"model.encoder": f"{name}Encoder"}) for name in ENCODERS},
    **{name.lower(): (f"`{name}Block`", {"model.latent+": f"{name}Block"}) for name in LATENTS},
    "all-blocks": ("Gaussian and the three simplex blocks, 4 each", ALL_BLOCKS),
    "step-latent": ("`StepLatent`", STEP_LATENT),
    "step-latent-alone": ("`StepLatent`, with `NoContext`", NO_CONTEXT | STEP_LATENT),
    "true-task": ("`TrueTask`", {"model.encoder": "TrueTask"}),
}
METACURE = method("metacure.yaml", floor=0.7, table="")

COMPARISON = {
    **across("pearl", method("pearl.yaml", floor=0, label="PEARL"), *FIVE, long_trials=True),
    **across("varibad", method("varibad.yaml", floor=0.7, label="VariBAD"), *FIVE),
    **across("rl2", method("rl2.yaml", floor=0.7, label="RL²"), *FIVE),
    **across("recurrent-sac", method("recurrent-sac.yaml", label="SAC with memory"), *FIVE),
    **across("metacure", METACURE, "SparsePointRobot"),
    **across("ocean-step", ocean(flags=NO_CONTEXT), "GoalSequence"),
    **across("ocean-global", ocean(flags=Z_ALONE), "GoalSequence"),
}
for name, (label, flags) in PARTS.items():
    COMPARISON |= across(name, Case("pearl.yaml", None, flags, 300_000, table="parts", label=label), FIVE[0])

# The default


def few(label: str, env: str | dict[str, Any], steps: int, target: float | None, **more: Any) -> Case:
    seeds = 3 if steps < 100_000 else 1
    case = Case("default.yaml", env, steps=steps, seeds=seeds, target=target, table="few-steps", label=label)
    return case.but({"trainer.accelerator": "cpu"}, **more)


def popgym(name: str, steps: int, target: float, **more: Any) -> Case:
    return few(name, f"popgym:popgym-{name}-v0", steps, target, **more)


def payloads(low: float, high: float) -> dict[str, Any]:
    return {"env": "drone:Drone", "vary": {"payload": {"uniform": [low, high]}}}


HOPPER = {"env": "Hopper-v5", "vary": {"model.body_mass": {"log_uniform": [0.5, 2], "scale": True}}}
gait = partial(few, steps=100_000, seeds=2, minutes=20)
HEATER = {"env": "WaterHeater", "hide_reward": True}
BUDGETS = {
    "heater": few("Water heater", HEATER, 60_000, -75.7, minutes=4, measure=measures.estimate),
    "drone": few("Drone", payloads(0, 1.5) | {"hide_reward": True}, 20_000, None, measure=measures.chatter),
    "half-cheetah": gait("HalfCheetah-v5", "HalfCheetah-v5", target=7700),
    "plain-hopper": gait("Hopper-v5", "Hopper-v5", target=2300),
    "walker": gait("Walker2d-v5", "Walker2d-v5", target=1900),
    "ant": gait("Ant-v5", "Ant-v5", target=2300),
    "cheetah-vel-300k": few("Cheetah-vel", "CheetahVel", 300_000, -62, seeds=3, minutes=20),
    "miswired": few("Miswired cheetah", "CheetahMiswired", 300_000, None, seeds=2, minutes=20),
    "dark-room": few("DarkRoom, last episode", "DarkRoom", 1_000_000, 14, seeds=1, score="last", minutes=30),
    "repeat-previous": popgym("RepeatPreviousEasy", 30_000, 0.9),
    "repeat-first": popgym("RepeatFirstEasy", 30_000, 0.9).but(label="RepeatFirstEasy (held out)"),
    "cart-pole": popgym("PositionOnlyCartPoleEasy", 30_000, 0.9),
    "noisy-cart-pole": popgym("NoisyPositionOnlyCartPoleEasy", 30_000, 0.9),
    "count-recall": popgym("CountRecallEasy", 300_000, 0.9),
    "repeat-previous-medium": popgym("RepeatPreviousMedium", 300_000, 0.9),
    "mine-sweeper": popgym("MineSweeperEasy", 1_000_000, 0.69, seeds=1),
    "repeat-previous-hard": popgym("RepeatPreviousHard", 1_000_000, 0.5, seeds=1).but(
        label="RepeatPreviousHard (held out)"
    ),
    "bandit-10": few("Bandit, 10 pulls", "BernoulliBandit", 300_000, 6.55),
    "bandit-100": few("Bandit, 100 pulls", {"env": "BernoulliBandit", "episode_steps": 100}, 1_000_000, 77),
    "t-maze": few("Passive T-maze, length 50", "PassiveTMaze", 1_000_000, 0.95),
    "point-robot": few("Point robot, last episode", "PointRobot", 100_000, 0.85, score="last", scaled=True),
    "sparse-point": few(
        "Sparse point robot, last episode", "SparsePointRobot", 500_000, 0.8, score="last", scaled=True
    ),
    "semi-circle": few("Semi-circle", "SemiCircle", 500_000, 0.8, scaled=True),
    "wind": few("Wind", "Wind", 500_000, 0.8, scaled=True),
    "grid": few("GridNavi", "GridNavi", 500_000, 0.8, scaled=True),
    "hopper": few("Hopper, masses × 0.5 to 2", HOPPER, 200_000, None),
    "cheetah-vel": few("Cheetah-vel", "CheetahVel", 1_000_000, -45, seeds=1),
    "repeat-previous-medium-longer": popgym("RepeatPreviousMedium", 1_200_000, 0.9),
    "sparse-point-longer": few(
        "Sparse point robot, last episode", "SparsePointRobot", 2_000_000, 0.8, score="last", scaled=True
    ),
    **{
        name.lower(): few(f"{name} (held out)", name, 100_000, None, seeds=1)
        for name in ("InvertedDoublePendulum-v5", "Reacher-v5", "Pusher-v5", "MountainCarContinuous-v0")
    },
}
RESEL = "RESeL: -33 at 5M steps"
REFERENCES = {
    "heater": "Its tuned PID: -77.0",
    "half-cheetah": "SAC: 6,200, and 7,700 at 200k",
    "plain-hopper": "SAC: 1,100, and 2,300 at 200k",
    "walker": "SAC: 700, and 1,900 at 200k",
    "ant": "SAC: 700, and 2,300 at 200k",
    "cheetah-vel-300k": RESEL,
    "cheetah-vel": RESEL,
    "mine-sweeper": "Best published: 0.69 at 15M steps",
}
BUDGETS |= {name: BUDGETS[name].but(reference=text) for name, text in REFERENCES.items()}
PLAIN_CRITIC = {"model.critic": "QCritic", "model.critic.layer_norm": True}
# What takes each ingredient out, and the seeds on each env that should need it.
WITHOUT = {
    "advantage-learning": ({"model.critic_penalty": None}, {"noisy-cart-pole": 3, "mine-sweeper": 1}),
    "head-steps": ({"model.head_steps": 0}, {"drone": 3, "noisy-cart-pole": 3}),
    "return-priority": ({"model.sampling.luck_weight": 0}, {"sparse-point": 1}),
    "memory": (NO_MEMORY, {"miswired": 1, "hopper": 1}),
    "prediction": ({"model.prediction_weight": 0}, {"drone": 3, "noisy-cart-pole": 3}),
    "recency": ({"model.sampling.recency": 0}, {"drone": 3, "noisy-cart-pole": 3}),
    "smoothness": ({"model.smoothness_weight": 0}, {"drone": 3}),
    "traces": ({"model.return_lambda": 0}, {"drone": 3, "noisy-cart-pole": 3}),
    "weighting": (PLAIN_CRITIC | {"model.critic.pessimism": 0.5}, {"drone": 3}),
}

FEW_STEPS = {
    **{f"few-steps/{name}": case for name, case in BUDGETS.items()},
    **{
        f"few-steps/{name}.peer": case.but(config="", procedure="peer", seeds=1, target=None, table="")
        for name, case in BUDGETS.items()
    },
    **{
        f"few-steps/{name}.without-{part}": BUDGETS[name].but(
            flags, seeds=seeds, target=None, table="without"
        )
        for part, (flags, envs) in WITHOUT.items()
        for name, seeds in envs.items()
    },
    "few-steps/miswired.told": BUDGETS["miswired"].but({"data.show_task": True}, seeds=1, table=""),
}

# Adapting, limits and the flag

adapting = partial(Case, "default.yaml", flags={"data.hide_reward": True}, seeds=3)
compared = partial(adapting, procedure="compare", measure=measures.estimate)
SWING, DRONE = compared(PENDULUM, steps=50_000), compared(payloads(0, 1.5), steps=20_000)


def changes(name: str, steady: Case, steps: int) -> dict[str, Case]:
    """One agent that is trained with changes, and one that is not. Both are tested with them."""
    tested = steady.but(seeds=1, retest={"task_change_steps": steps}, measure=measures.errors_after_changes)
    return {
        f"{name}.with-changes": tested.but({"data.task_change_steps": steps}, procedure="fit"),
        f"{name}.without-changes": tested.but(procedure="reuse", needs=name),
    }


ADAPTING = {
    "adapting/pendulum": SWING,
    "adapting/drone": DRONE,
    "adapting/no-effect": compared(
        {"env": "drone:Painted", "vary": {"colour": {"uniform": [0, 1]}}}, steps=5000
    ),
    "adapting/listed": adapting(
        {"env": "drone:Drone", "train_tasks": [{"payload": each} for each in (0.0, 0.75, 1.5)]},
        steps=20_000,
        measure=measures.estimate,
    ),
    **changes("adapting/pendulum", SWING, 100),
    **changes("adapting/drone", DRONE, 50),
    "adapting/heavy": adapting(payloads(1, 2.5), steps=18_000),
    "adapting/heavy.tuned": adapting(payloads(1, 2.5), steps=6000, procedure="tune", needs="adapting/drone"),
    "adapting/long-flight": DRONE.but(
        procedure="reuse", needs="adapting/drone", measure=None, pooled=measures.long_flight
    ),
}

FAST = {"env": "HalfCheetah-v5", "wrappers": ["trusting:SpeedLimit"], "constraints": {"overspeed": 25}}
# The limit is the PID's own figure.
CALM = HEATER | {
    "baseline": "lightmeta.envs.families.heater:HeaterPID",
    "constraints": {"action_change": 13.1},
}
KEPT, QUIET = {"kept": (1, 1)}, {"false_alarms": (0, 0.05)}
LIMITS = {
    "limits/cheetah": Case(
        "default.yaml", FAST, steps=300_000, seeds=3, target=2500, measure=trusting.limit, bounds=KEPT
    ),
    "limits/heater": adapting(CALM, steps=60_000, measure=trusting.limit_and_flag, bounds=KEPT | QUIET),
    "limits/drone": adapting(payloads(0, 1.5), steps=20_000, measure=trusting.flag, bounds=QUIET),
    "limits/pendulum": adapting(PENDULUM, steps=50_000, measure=trusting.flag, bounds=QUIET),
}

CASES = LEARNING | OWN_ENVS | COMPARISON | FEW_STEPS | ADAPTING | LIMITS
