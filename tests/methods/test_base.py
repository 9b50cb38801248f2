"""What every method gets from the base class."""

import copy

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

import lightmeta
from lightmeta import CheckpointError, LightmetaError, TrainingError
from lightmeta.data.online import evaluation_of
from support import ACTING, CASES, EACH_CASE, SaveAt, fit, make, same_weights, trainer
from toys import Wide


@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("16-mixed", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_mixed_precision_trains_every_network(case, precision):
    model, data = make(case)
    before = copy.deepcopy(dict(model.named_parameters()))
    # Lightning would swap fp16 for bf16 on a CPU, and so never use the scaler.
    scaler = torch.amp.GradScaler("cpu", init_scale=128) if precision == "16-mixed" else None
    trainer(150, plugins=[MixedPrecision(precision, "cpu", scaler)]).fit(model, data)
    for name, weight in model.named_parameters():
        assert weight.dtype == torch.float32 and weight.isfinite().all()
        assert not (weight.requires_grad and torch.equal(weight, before[name])), name


@pytest.mark.parametrize("case", EACH_CASE)
def test_a_resumed_run_equals_an_undisturbed_one(case, monkeypatch):
    # So that the checkpoint falls between two updates on one batch of trials.
    monkeypatch.setattr("lightmeta.training.updater.MAX_UPDATES_PER_STEP", 1)
    whole, data = make(case)
    trainer(200, [SaveAt(7)], check_val_every_n_epoch=4).fit(whole, data)
    resumed, data = make(case, seed=1)
    trainer(200, check_val_every_n_epoch=4).fit(resumed, data, ckpt_path="middle.ckpt", weights_only=True)
    assert (resumed.env_steps, resumed.updates) == (whole.env_steps, whole.updates)
    assert same_weights(resumed, whole)


@pytest.mark.parametrize("case", ["sac", "varibad", "varibad-sac"])
def test_max_steps_counts_updates(case):
    model, data = make(case)
    assert fit(model, data, None, max_steps=23).global_step == model.updates == 23


@pytest.mark.parametrize("case", [case for case in ACTING if case != "mpc"])
def test_the_loaded_agent_acts_as_in_evaluation(case):
    # Without noise in z, every method but a sampling planner is deterministic.
    certain = {"latent": [lightmeta.nn.DeterministicBlock()]}
    settings = certain if CASES[case][0] in ("PEARL", "MetaCURE") else {}
    if "step_latent" in CASES[case][2]:
        settings = certain | {"step_latent": lightmeta.nn.StepLatent(**certain)}
    model, data = make(case, **settings)
    fit(model, data, 100).save_checkpoint("agent.ckpt", weights_only=True)
    agent, spec, data = lightmeta.load("agent.ckpt"), data.spec, evaluation_of(data)

    def raw(flat):
        parts = dict(
            zip(
                spec.observation_fields,
                flat.split([field.size for field in spec.observation_fields]),
                strict=True,
            )
        )
        values = {f.name: p.argmax() if f.kind == "discrete" else p.view(f.shape) for f, p in parts.items()}
        return values.get(None, values)

    for trial in data.evaluation_trials(model.agent())[:3]:
        agent.reset()
        for step in trial[trial["valid"]]:
            action = agent.act(raw(step["observation"]))
            assert data.family.action_space.contains(action)
            np.testing.assert_allclose(
                action, spec.to_env_actions(step["action"][None].numpy())[0], atol=1e-4
            )
            agent.observe(
                step["reward"], raw(step["next_observation"]), step["terminated"], step["truncated"]
            )


def saved(case):
    model, data = make(case)
    fit(model, data, 60).save_checkpoint("agent.ckpt", weights_only=True)
    return "agent.ckpt"


def play(agent, episodes):
    env, actions = Wide(), []
    env.set_task({"bias": [1, -1, 0]})
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        for time in range(4):
            actions.append(agent.act(observation))
            observation, reward, *_ = env.step(actions[-1])
            agent.observe(reward, observation, False, time == 3)
    return np.array(actions)


@pytest.mark.parametrize("case", ["pearl", "pearl-ocean", "metacure", "rl2", "recurrent-sac", "varibad-sac"])
def test_memory_outlasts_episodes_until_reset(case):
    agent = lightmeta.load(saved(case), seed=3)
    empty = agent.belief
    actions = play(agent, 9)
    assert np.isfinite(actions).all()
    assert all(not np.array_equal(agent.belief[name], empty[name]) for name in empty) and empty
    agent.reset()
    np.testing.assert_equal(agent.belief, empty)
    np.testing.assert_equal(play(lightmeta.load("agent.ckpt", seed=3), 9), actions)


def test_pearl_samples_a_task_even_when_deterministic():
    first, second = (play(lightmeta.load(saved("pearl"), seed=seed), 1) for seed in (1, 2))
    assert not np.array_equal(first, second)


def test_a_batch_of_envs_resets_by_row():
    agent = lightmeta.load(saved("varibad"), num_envs=3)
    empty = agent.belief["mean"]
    assert agent.act(np.zeros((3, 2))).shape == (3,)
    agent.observe([1, 1, 1], np.ones((3, 2)), [False] * 3, [False] * 3)
    agent.reset([False, True, False])
    assert (agent.belief["mean"] == empty).all(1).tolist() == [False, True, False]


def test_misuse_of_an_agent_is_explained():
    agent = lightmeta.load(saved("varibad"))
    with pytest.raises(LightmetaError, match="call act"):
        agent.observe(0, [0, 0], False, False)
    with pytest.raises(LightmetaError, match=r"must have shape \(2,\)"):
        agent.act([0, 0, 0])


def test_lightnings_own_loading_arguments_are_accepted():
    assert lightmeta.SAC.load_from_checkpoint(saved("sac"), strict=False, weights_only=True).batch_size == 16


def test_a_model_that_does_not_act_is_loaded_as_a_module():
    with pytest.raises(CheckpointError, match=r"VariBADVAE\.load_from_checkpoint"):
        lightmeta.load(saved("vae"))
    assert lightmeta.VariBADVAE.load_from_checkpoint("agent.ckpt").vae.latent_size == 3


class Planted:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_bad_checkpoints_are_explained(tmp_path):
    good = torch.load(saved("sac"), weights_only=True)
    torch.save(good | {"lightmeta": good["lightmeta"] | {"format": 99}}, "newer")
    torch.save({"state_dict": {}}, "foreign")
    torch.save(good | {"extra": Planted()}, "pickled")
    (tmp_path / "cut").write_bytes((tmp_path / "agent.ckpt").read_bytes()[:2000])
    causes = {"newer": "Upgrade", "foreign": "not written by", "pickled": "pickled", "cut": "cut short"}
    for name, cause in (causes | {"absent": "not a file"}).items():
        with pytest.raises(CheckpointError, match=f"{name}.*{cause}"):
            lightmeta.load(name)
    assert not (tmp_path / "unpickled").exists()


def test_a_loss_that_is_not_finite_stops_training():
    model, data = make("sac")
    model.critic_loss = lambda batch: torch.nan * lightmeta.SAC.critic_loss(model, batch)
    with pytest.raises(TrainingError, match=r"critic_loss.*NaN"):
        fit(model, data, 100)
