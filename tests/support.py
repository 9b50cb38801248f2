"""What several test files share."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.loggers.logger import DummyLogger

import lightmeta
from lightmeta import nn, planners
from lightmeta.agents.stepping import select_rows
from lightmeta.callbacks import StepBudget
from lightmeta.cli import main
from lightmeta.data.online import evaluation_of

SCALED = {"normalize_observations": True, "normalize_returns": True, "learning_rate_decay_steps": 500}
SMALL = {"hidden_sizes": [16], "max_grad_norm": 1.0, **SCALED}
REPLAY = {"warmup_steps": 30, "updates_per_step": 0.2, "replay_capacity": 100}
VAE = nn.BeliefVAE(latent_size=3, encoder=nn.GRUEncoder(size=8), belief_samples=4)
TASKS = {"tasks_per_batch": 4, "steps_per_task": 4, "context_size": 3}
BLOCKS = [nn.GaussianBlock(), nn.CategoricalBlock(), nn.DirichletBlock(), nn.LogitNormalBlock(size=3)]
STEP_LATENT = nn.StepLatent(encoder=nn.RecurrentEncoder(size=4), latent_size=2, refresh_steps=2)
OCEAN = {"latent": BLOCKS, "latent_size": 2, "step_latent": STEP_LATENT}
EXPLORING = {"tasks_per_batch": 4, "steps_per_task": 4, "explorer_steps": 3}
MEMORY = {"batch_size": 24, "learned_steps": 16}
JOINED = nn.JoinedEncoder(
    memories=[nn.FilterMemory(size=3, window=3), nn.MeanMemory(size=3)], hidden_sizes=[6]
)
BELIEF = {"vae": VAE, "vae_batch_size": 4, "batch_size": 16}
ENCODED = {"vae_updates_per_step": 0.05, "encoded_trials": 6, **BELIEF, **SMALL, **REPLAY}
OFFLINE = {name: value for name, value in ENCODED.items() if name != "warmup_steps"}
WARY = nn.QuantileCritic(fractions="iqn", quantiles=4, risk="wang", dropout=0.1, layer_norm=True)
TQC = nn.QuantileCritic(quantiles=5, truncation=1)
EYE = nn.ConvEncoder(channels=[4], size=3)
WORLD = {
    "memory_size": 6,
    "width": 8,
    "bins": 11,
    "symlog_limit": 3.0,
    "free_nats": 0.0,
    "image_encoder": EYE,
}
CATEGORICAL = nn.WorldModel(latent=nn.CategoricalLatent(variables=2, classes=3), **WORLD)
GAUSSIAN = nn.WorldModel(latent=nn.GaussianLatent(size=3), **WORLD)
DREAMS = {"batch_size": 4, "horizon": 3, "imagined_starts": 8, **SMALL, **REPLAY}
UNSCALED = {"learning_rate_decay_steps": 500, "batch_size": 8, **REPLAY}
GOALS = {
    "hidden_sizes": [16],
    "max_steps_left": 2,
    "landmarks": 6,
    "octaves": 1,
    "nearby_share": 0.1,
    **UNSCALED,
}
DISTILLED = planners.DistilledSearch(search=planners.GraphSearch(least_reach=0.0), hidden_sizes=[8])
FRAMES = {"latent_size": 2, "hidden_sizes": [4]}
SKEWED = {"weighted_frames": 8, "encoded_episodes": 4, "vae_batch_size": 4, "hidden_sizes": [8], **UNSCALED}

# Each method at a tiny size, with both kinds of action where it takes both.
CASES = {
    "sac": ("SAC", "toys:Wide", {"batch_size": 16, "policy_learning_rate": 2e-3, **SMALL, **REPLAY}),
    "sac-discrete": ("SAC", "toys:Chain", {"batch_size": 16, **SMALL, **REPLAY}),
    "dqn": ("DQN", "toys:Chain", {"batch_size": 16, "epsilon_decay_steps": 200, **SMALL, **REPLAY}),
    "ppo": ("PPO", "toys:Wide", {"batch_size": 16, "epochs": 2, **SMALL}),
    "pearl": ("PEARL", "toys:Wide", {"reward_prediction_weight": 1.0, **TASKS, **SMALL, **REPLAY}),
    "pearl-discrete": ("PEARL", "GridNavi", {"context": "transitions", **TASKS, **SMALL, **REPLAY}),
    "pearl-ocean": (
        "PEARL",
        "toys:Wide",
        {"encoder": nn.CausalAttentionEncoder(size=4), **OCEAN, **TASKS, **SMALL, **REPLAY},
    ),
    "metacure": ("MetaCURE", "toys:Wide", {**EXPLORING, **SMALL, **REPLAY}),
    "recurrent-sac": (
        "RecurrentSAC",
        "toys:Wide",
        {"encoder": nn.GRUEncoder(size=8), **MEMORY, **SMALL, **REPLAY},
    ),
    "predictive-sac": (
        "PredictiveSAC",
        "toys:Wide",
        {
            "encoder": JOINED,
            "head_steps": 1,
            "learning_rate": 1e-3,
            "target_rate": 0.005,
            "temperature": 1.0,
            "warmup_stickiness": 0.0,
            "window_steps": 4,
            "final_temperature": 0.1,
            "tune_temperature": False,
            "entropy_decay_steps": 300,
            **MEMORY,
            **SMALL,
            **REPLAY,
        },
    ),
    "predictive-dqn": (
        "PredictiveSAC",
        "toys:Chain",
        {"encoder": JOINED, "window_steps": 2, **MEMORY, **SMALL, **REPLAY},
    ),
    "rl2": (
        "RL2",
        "toys:Wide",
        {"encoder": nn.GRUEncoder(size=8), "clipped_gaussian": True, "batch_size": 16, "epochs": 2, **SMALL},
    ),
    "varibad": (
        "VariBAD",
        "GridNavi",
        {"vae_updates": 2, "epochs": 1, "replay_capacity": 100, **BELIEF, **SMALL},
    ),
    "varibad-sac": ("OffPolicyVariBAD", "toys:Wide", {"belief_reward_samples": 2, **ENCODED}),
    "varibad-dqn": ("OffPolicyVariBAD", "GridNavi", {"policy": nn.EpsilonGreedyPolicy(), **ENCODED}),
    "borel": (
        "BOReL",
        "logs",
        {"vae_steps": 64, "belief_reward_samples": 1, "critic_penalty": nn.CQL(weight=0.5), **OFFLINE},
    ),
    "vae": ("VariBADVAE", "toys:Wide", {"vae": VAE, "normalize_observations": True, **UNSCALED}),
    "iqn": (
        "IQN",
        "toys:Wide",
        {"critic": WARY, "policy": nn.MixturePolicy(components=3), "batch_size": 16, **SMALL, **REPLAY},
    ),
    "dqn-fqf": (
        "DQN",
        "toys:Chain",
        {"critic": nn.QuantileCritic(fractions="fqf", quantiles=4), **SMALL, **REPLAY},
    ),
    "pearl-pixels": (
        "PEARL",
        "toys:Camera",
        {"critic": TQC, "image_encoder": EYE, **TASKS, **SMALL, **REPLAY},
    ),
    "rssm": ("RSSM", "toys:Slide", {"world_model": CATEGORICAL, "window_steps": 3, **SCALED, **REPLAY}),
    "dreamer": ("Dreamer", "toys:Camera", {"world_model": GAUSSIAN, "actor_gradient": "dynamics", **DREAMS}),
    "dreamer-discrete": ("Dreamer", "toys:TwoArms", {"world_model": CATEGORICAL, **DREAMS}),
    "tdm": ("TDM", "UWall", GOALS),
    "tdm-distilled": ("TDM", "UWall", {"critic": nn.ReachabilityCritic(), "planner": DISTILLED, **GOALS}),
    "mpc": (
        "MPC",
        "toys:Slide",
        {"planner": planners.CEM(horizon=2, candidates=4, elites=2, iterations=1), **UNSCALED},
    ),
    "frame-vae": (
        "VAE",
        "toys:Camera",
        {"vae": nn.ContextVAE(decoder="learned", channels=[2], **FRAMES), "key": "image", **UNSCALED},
    ),
    "skew-fit": (
        "SkewFit",
        "UWall",
        {
            "vae": nn.RecurrentVAE(memory_size=4, window_steps=2, **FRAMES),
            "neighbour_radius": 0.5,
            "wander_steps": 1,
            "imitation_weight": 1,
            **SKEWED,
        },
    ),
    "clustering": (
        "TrajectoryClustering",
        "toys:Wide",
        {"clusters": 3, "labelled_trials": 8, "states_per_trial": 2, "hidden_sizes": [8], **UNSCALED},
    ),
}
ACTING = [name for name in CASES if name not in ("vae", "rssm", "frame-vae", "clustering")]
PLANNING = ["tdm-distilled", "mpc"]
# Variants whose method has another case. The dearer checks of them are slow tests.
VARIANTS = [
    "sac-discrete",
    "predictive-dqn",
    "pearl-discrete",
    "varibad-dqn",
    "dqn-fqf",
    "dreamer-discrete",
    "pearl-ocean",
    "rssm",
    "vae",
]
EACH_CASE = [pytest.param(case, marks=[pytest.mark.slow] * (case in VARIANTS)) for case in CASES]

TINY = """\
total_steps: 200
model:
  class_path: lightmeta.PEARL
  init_args:
    hidden_sizes: [8]
    warmup_steps: 40
    updates_per_step: 0.1
    learning_rate: 3e-4
data:
  env: toys:TwoSides
  num_envs: 4
  batches_per_epoch: 2
  test_trials: 4
"""
RUN = Path("runs/tiny/seed-0")
TESTS = Path(__file__).resolve().parent
RELEASED = TESTS / "released"
COLLECT = [
    "collect",
    "--config=collect.yaml",
    "--steps_per_task=96",
    "--trials_at_once=2",
    "--replayed_trials=4",
]
COLLECT += ["--agent.warmup_steps=32", "--data.episode_steps=4"]
COLLECT += ["--data.train_tasks=[{goal: [0, 2]}, {goal: [2, 0]}, {goal: [2, 2]}]"]


def stored_logs():
    """The dataset that ``COLLECT`` once wrote, in the working folder."""
    if not Path("logs").exists():
        shutil.copytree(RELEASED / "dataset-1", "logs")
    return "logs"


def small_data(env, **settings):
    defaults = {"num_envs": 4, "episode_steps": 4, "batches_per_epoch": 5, "val_trials": 4, "test_trials": 4}
    return lightmeta.TaskDataModule(env, **defaults | settings)


def make(case, seed=0, overlap=False, **overrides):
    """A fresh model and DataModule for one of ``CASES``."""
    name, env, settings = CASES[case]
    lightning.seed_everything(seed, verbose=False)
    offline = {"env": "GridNavi", "mixing": "auto", "num_envs": 2, "batches_per_epoch": 5, "test_trials": 4}
    # From the usual start, four steps seldom reach a goal, and rewards would never vary.
    anywhere = {"env_kwargs": {"start": "random"}} if env == "GridNavi" else {}
    data = (
        lightmeta.OfflineDataModule(stored_logs(), stitching=True, **offline)
        if env == "logs"
        else small_data(env, overlap=overlap, **anywhere)
    )
    return getattr(lightmeta, name)(data.spec, **settings | overrides), data


def trainer(steps=None, callbacks=(), **settings):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    defaults = {
        "accelerator": "cpu",
        "max_epochs": -1,
        "num_sanity_val_steps": 0,
        **dict.fromkeys(quiet, False),
    }
    budget = [StepBudget(steps)] if steps else []
    return lightning.Trainer(callbacks=[*budget, *callbacks], **defaults | settings)


class Rows(DummyLogger):
    """A logger that keeps what it is given."""

    def __init__(self):
        super().__init__()
        self.rows, self.images = [], {}

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def log_image(self, key, images, step=None):
        self.images[key] = images


class SaveAt(lightning.Callback):
    def __init__(self, updates):
        self.updates = updates

    def on_train_batch_end(self, trainer, model, *_):
        if model.updates >= self.updates:
            trainer.save_checkpoint("middle.ckpt")
            self.updates = float("inf")


def fit(model, data, steps, **settings):
    (fitted := trainer(steps, limit_val_batches=0, **settings)).fit(model, data)
    return fitted


def returns_after(method, env, steps, data=None, precision="32-true", **settings):
    """Train, and give the model and its mean test return in each episode."""
    data = lightmeta.TaskDataModule(env, **{"num_envs": 16} | (data or {}))
    model = method(data.spec, **settings)
    fit(model, data, steps, precision=precision).test(model, data, verbose=False)
    return model, model.scores["test"].returns.mean(0).tolist()


def some_trials(model, data):
    return lightmeta.Steps.from_trials(evaluation_of(data).evaluation_trials(model.agent()))


def started(agent, state, step):
    """``state``, with an episode begun in the rows where ``step`` begins one."""
    noise = torch.randn(len(step.valid), agent.noise_size)
    return select_rows(step.episode_start.bool(), agent.start_episode(state, noise), state)


def steps_of(shape, observation_size=1, action_size=1, task_size=0, **columns):
    """Valid steps that are zero but for ``columns``."""
    sizes = {"observation": observation_size, "next_observation": observation_size}
    sizes |= {"action": action_size, "task": task_size}
    blank = {name: torch.zeros(*shape, size) for name, size in sizes.items()}
    scalars = ["reward", "terminated", "truncated", "episode_start", "dense_reward"]
    blank |= {name: torch.zeros(shape) for name in scalars}
    given = {name: torch.as_tensor(value, dtype=torch.float32) for name, value in columns.items()}
    return lightmeta.Steps(**blank | {"valid": torch.ones(shape)} | given)


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def python(*arguments, timeout=400):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def contents(folder):
    files = [file for file in sorted(Path(folder).rglob("*")) if file.is_file() and file.suffix != ".lock"]
    return {file.relative_to(folder): file.read_bytes() for file in files}


def result(folder=RUN):
    return json.loads((folder / "result.json").read_text())


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def model_in(folder):
    return lightmeta.Method.load_from_checkpoint(Path(folder, "checkpoints/last.ckpt"))


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    message = capsys.readouterr().err
    assert stop.value.code in (1, 2) and message.count("\n") == 1 and len(message) < 400, message
    return message
