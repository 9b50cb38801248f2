"""An early end costs as much in a trial's first episode as in its last."""

import pytest
import torch

import lightmeta
from lightmeta import nn
from lightmeta.nn.models.world_model import Arrivals
from support import VAE, returns_after, small_data, steps_of

COMMON = {"discount": 0.7, "learning_rate": 0.01, "hidden_sizes": [32], "normalize_observations": True}
REPLAY = {"warmup_steps": 300, "updates_per_step": 0.25, "target_rate": 0.1}
GREEDY = {"policy": nn.EpsilonGreedyPolicy(final_epsilon=0.2, decay_steps=500), **REPLAY}
METHODS = {
    "RL2": (6000, {"encoder": nn.GRUEncoder(size=8), "batch_size": 64}),
    "VariBAD": (6000, {"vae": VAE, "batch_size": 64}),
    "PredictiveSAC": (1500, {"batch_size": 128, "learned_steps": 64, **REPLAY}),
    "RecurrentSAC": (1500, {"temperature": 0.05, "tune_temperature": False, **REPLAY}),
    "OffPolicyVariBAD": (1500, {"vae": VAE, **GREEDY}),
}


def first_return(name):
    steps, settings = METHODS[name]
    data = {"episodes_per_trial": 3}
    return returns_after(getattr(lightmeta, name), "toys:Ledge", steps, data, **COMMON, **settings)[1][0]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "PredictiveSAC")) for name in METHODS]
)
def test_it_stays_on_the_ledge_in_the_first_episode(name):
    assert first_return(name) >= 4


@pytest.mark.slow
def test_it_jumps_at_once_if_the_next_episode_follows_for_free(monkeypatch):
    monkeypatch.setattr(lightmeta.Steps, "ending", lambda self, *_: self.trial_terminated)
    assert first_return("PredictiveSAC") == 1.5


@pytest.mark.parametrize(("longest", "first"), [(None, 0.5), (4, 0.875)])
def test_a_world_model_learns_the_same_endings(longest, first):
    trials = steps_of((1, 4), terminated=[[1, 0, 1, 0]], episode_start=[[1, 1, 0, 0]], valid=[[1, 1, 1, 0]])
    assert Arrivals.along(trials, 0.5, longest).terminated.tolist() == [[0, first, 0, 1, 0]]


def early_ends(spec):
    """A trial whose episodes terminate after 1, 3 and 1 steps."""
    flags = {"terminated": [[1, 0, 0, 1, 1]], "episode_start": [[1, 1, 0, 0, 1]], "valid": [[1] * 5]}
    return steps_of((1, 5), spec.observation_size, spec.action_size, spec.task_size, **flags)


@pytest.mark.parametrize("name", METHODS)
def test_a_methods_trunk_charges_at_its_discount(name):
    spec = small_data("toys:Ledge", episodes_per_trial=3).spec
    trunk, trials = getattr(lightmeta, name)(spec, discount=0.5).trunk, early_ends(spec)
    assert trunk.transitions(trials, trunk.summaries(trials)).terminated.tolist() == [[0.75, 0, 0, 0, 1]]


def test_an_explorer_pays_for_an_early_end_too(monkeypatch):
    spec = small_data("toys:Ledge", episodes_per_trial=3).spec
    model, batches = lightmeta.MetaCURE(spec, discount=0.5, explorer_steps=4), []
    monkeypatch.setattr(model.explorer, "soft_losses", lambda batch: batches.append(batch) or ({}, {}))
    trials, explored = early_ends(spec), torch.tensor([[1.0, 1, 1, 1, 0]])
    model.explorer_losses(trials, explored, model.encoder.prefixes(model.context_features(trials), explored))
    assert batches[0].terminated.tolist() == [[0.75, 0, 0, 1]]
