"""Long trials reach the default a stretch at a time."""

import gymnasium
import lightning
import numpy as np
import pytest
import torch

import lightmeta
from support import SaveAt, fit, same_weights, trainer


class Drift(gymnasium.Env):
    """It never ends, and shows its age."""

    observation_space, action_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,)), gymnasium.spaces.Box(-1, 1)

    def __init__(self, repeats=True):
        self.repeats = repeats

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rng = self.np_random if self.repeats else np.random.default_rng()
        self.state = np.zeros(2, np.float32)
        return self.state, {}

    def step(self, action):
        self.state = np.float32([self.state[0] + 1, 0.9 * self.state[1] + action[0] + self.rng.normal()])
        return self.state, -abs(self.state[1]), False, False, {}


def built(episode_steps=700, steps_per_batch=100, **env_kwargs):
    lightning.seed_everything(0, verbose=False)
    sizes = {"episode_steps": episode_steps, "steps_per_batch": steps_per_batch, "batches_per_epoch": 2}
    data = lightmeta.TaskDataModule(Drift, env_kwargs=env_kwargs, num_envs=1, val_trials=1, **sizes)
    small = {"hidden_sizes": [8], "learned_steps": 8, "head_steps": 1, "capture": False}
    return lightmeta.PredictiveSAC(data.spec, warmup_steps=0, updates_per_step=0.008, **small), data


def ages(model):
    """The time in its episode of each step in the replay."""
    return model.replay.state_dict()["rows"][:, 0].tolist()


@pytest.mark.parametrize(("steps_per_batch", "steps"), [(100, 512), (None, 1024)])
def test_a_budget_is_kept_and_learned_from_within_one_episode(steps_per_batch, steps):
    model, data = built(None, steps_per_batch)
    fit(model, data, 500)
    assert (model.env_steps, model.updates, ages(model)) == (steps, steps // 128, [*range(steps)])
    assert model.normalizer.observations.count == steps


def test_neither_a_validation_nor_a_resume_changes_a_paused_trial():
    (plain, data), (validated, its_data) = built(), built()
    torch.manual_seed(1)
    fit(plain, data, 900, callbacks=[SaveAt(3)])
    assert ages(plain) == [*range(700), *range(256)]
    torch.manual_seed(1)
    trainer(900, check_val_every_n_epoch=1).fit(validated, its_data)
    resumed, data = built()
    trainer(900, limit_val_batches=0).fit(resumed, data, ckpt_path="middle.ckpt")
    assert same_weights(plain, validated) and same_weights(plain, resumed)


@pytest.mark.parametrize("validates", [False, True])
def test_an_env_that_does_not_repeat_itself_begins_anew_only_after_a_validation(validates):
    model, data = built(repeats=False)
    trainer(600, limit_val_batches=float(validates)).fit(model, data)
    assert ages(model) == ([*range(512), *range(256)] if validates else [*range(700)])
