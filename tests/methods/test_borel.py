"""Mixing, CQL, and BOReL's two stages."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn.utils import parameters_to_vector

import lightmeta
from lightmeta import SAC, ConfigError, OfflineDataModule, nn
from lightmeta.agents.base import RandomAgent
from lightmeta.cli import main
from lightmeta.settings import checks
from lightmeta.spec import Steps, Transitions
from support import (
    COLLECT,
    VAE,
    SaveAt,
    contents,
    fit,
    make,
    refusal,
    result,
    same_weights,
    small_data,
    steps_of,
    stored_logs,
    trainer,
)


def sampled(**settings):
    return OfflineDataModule(stored_logs(), **settings).sample_trials(300, np.random.default_rng(0))


def logged_episodes(folder):
    return {tuple(episode) for episode in np.load(folder / "next_obs.npy")[:, :2].reshape(-1, 8).tolist()}


@pytest.mark.parametrize("mixing", ["relabelling", "replaying"])
def test_mixed_episodes_come_from_other_agents_and_have_this_tasks_rewards(mixing):
    plain, mixed = sampled(), sampled(mixing=mixing)
    assert torch.equal(mixed["reward"] == 1, (mixed["next_observation"] == mixed["task"]).all(-1))
    assert torch.equal(mixed["observation"][:, 8:], plain["observation"][:, 8:])
    folders = sorted(Path("logs").glob("seed*"))
    found = {
        tuple(episode)
        for episode in mixed["next_observation"][mixed["task_id"][:, 0] == 0, :4].flatten(1).tolist()
    }
    sources = folders if mixing == "relabelling" else [folders[0] / "replayed"]
    assert found <= set().union(*map(logged_episodes, sources))
    assert all(found & logged_episodes(source) for source in sources)


def test_a_step_before_a_jump_bootstraps_from_where_it_led():
    data = OfflineDataModule(stored_logs())
    trials = Steps.from_trials(data.sample_trials(8, np.random.default_rng(0)))
    trials.next_observation.add_(0.5)
    model = lightmeta.BOReL(data.spec)
    arrivals = model.belief_transitions(trials, model.trunk.stored_summaries(trials)).next_features[..., :2]
    assert torch.equal(arrivals[:, :3], trials.next_observation[:, :3])
    assert torch.equal(arrivals[:, 3], trials.observation[:, 4])


@pytest.mark.parametrize(("most", "expected"), [(None, 128), (50, 48), (1, 16)])
def test_a_batch_of_logged_trials_holds_about_as_many_steps_as_allowed(most, expected):
    data = OfflineDataModule(stored_logs(), num_envs=8, steps_per_batch=most)
    fit(model := SAC(data.spec), data, 1)
    assert model.env_steps == expected


def test_the_choice_of_mixing():
    assert OfflineDataModule(stored_logs(), mixing="auto").mixing == "relabelling"
    Path("logs/dataset.json").unlink()
    assert OfflineDataModule("logs", mixing="auto").mixing == "replaying"
    for folder in Path("logs").glob("seed*"):
        shutil.rmtree(folder / "replayed")
        (folder / "task.json").unlink()
    assert OfflineDataModule("logs", mixing="auto").mixing == "none"
    assert OfflineDataModule("logs", mixing="auto", env="GridNavi").mixing == "relabelling"
    with pytest.raises(ConfigError, match="no replayed folder"):
        OfflineDataModule("logs", mixing="replaying")
    with pytest.raises(ConfigError, match=r"rewards in .*goal_0_2 differ from the env's"):
        OfflineDataModule("logs", mixing="auto", env="GridNavi", env_kwargs={"step_reward": 0})


@pytest.mark.parametrize("env", ["SemiCircle", "PointRobot", "AntSemiCircle"])
def test_relabelling_is_the_envs_own_reward(env):
    data = small_data(env, test_tasks=[{"goal": [0.0, 0.1]}], episode_steps=20)
    trial = data.evaluation_trials(RandomAgent(data.spec))[0]
    steps = [trial[name].numpy() for name in ("observation", "action", "next_observation")]
    assert data.family.can_relabel and len(trial["reward"].unique()) > 1
    assert data.family.relabel(*steps, {"goal": [0.0, 0.1]}) == pytest.approx(
        trial["reward"].numpy(), abs=1e-5
    )


def test_ones_own_env_relabels_and_is_needed_with_its_tasks():
    main([*COLLECT, "--data.env=toys:Arrays", "--data.train_tasks=3", "--out=own"])
    found = OfflineDataModule("own", env="toys:Arrays", mixing="relabelling").sample_trials(
        20, np.random.default_rng(0)
    )
    torch.testing.assert_close(found["reward"], found["task"].sum(-1))
    with pytest.raises(ConfigError, match="has one task, but the logs have several"):
        OfflineDataModule("own", env="toys:Constant")


class Linear(nn.Critic):
    """Two members: Q = slope·Σa + offset, and 0."""

    def __init__(self, slope, offset):
        super().__init__()
        self.slope, self.offset = slope, offset

    def build(self, *_):
        pass

    def means(self, features, actions):
        q = self.slope * actions.sum(-1) + self.offset
        return torch.stack([q, 0 * q])


def cql_loss(model, batch):
    return model.penalties.losses(model.critic, model.policy, batch)["cql_loss"]


@pytest.mark.parametrize("policy", [nn.TanhGaussianPolicy(), nn.MixturePolicy(components=3, std=1.0)])
@pytest.mark.parametrize("offset", [-1000, 1000])
def test_cql_estimates_the_integral(offset, policy):
    spec = small_data("PointRobot").spec
    model = SAC(spec, critic=Linear(2, offset), policy=policy, critic_penalty=nn.CQL(weight=3, samples=4000))
    zeros = torch.zeros(8)
    loss = cql_loss(model, Transitions(torch.zeros(8, 2), torch.full((8, 2), 0.25), zeros, None, zeros))
    # ∫ exp(2a) da over [-1, 1] is sinh 2, and the flat member's integral is the volume.
    assert loss.item() == pytest.approx(3 * (2 * math.log(math.sinh(2)) - 1 + math.log(4)), abs=0.15)
    assert not loss.requires_grad


@pytest.mark.parametrize("critic", [nn.QCritic(members=1), nn.QuantileCritic(members=1)])
def test_discrete_cql_is_a_cross_entropy(critic):
    model = lightmeta.DQN(small_data("GridNavi").spec, critic=critic, critic_penalty=nn.CQL(weight=2))
    features, actions = torch.randn(6, 2), torch.arange(6) % 5
    loss = cql_loss(model, Transitions(features, torch.eye(5)[actions], None, None, None))
    torch.testing.assert_close(
        loss, 2 * torch.nn.functional.cross_entropy(model.critic.value(features, None), actions)
    )


def test_cql_keeps_to_the_logged_action():
    """Only action 0 was ever tried, at a cost, so the untried one looks better to a plain critic."""
    Path("logs").mkdir()
    arrays = {
        "obs": np.zeros(50),
        "next_obs": np.zeros(50),
        "rewards": -np.ones(50),
        "terminals": np.ones(50),
    }
    for name, array in (arrays | {"actions": np.eye(2)[[0] * 50]}).items():
        np.save(f"logs/{name}.npy", array)
    chosen = []
    for penalty in (None, nn.CQL()):
        data = OfflineDataModule("logs", episode_steps=1)
        settings = {"warmup_steps": 0, "learning_rate": 0.01, "hidden_sizes": [], "batch_size": 8}
        fit(model := lightmeta.DQN(data.spec, critic_penalty=penalty, **settings), data, 400)
        chosen.append(model.critic.value(torch.zeros(1), None).argmax().item())
    assert chosen == [1, 0]


def part(model, prefixes):
    return {name: value.clone() for name, value in model.state_dict().items() if name.startswith(prefixes)}


def equal(first, second):
    return first and all(torch.equal(first[name], second[name]) for name in first)


BELIEF = ("vae.encoder", "vae.head", "vae.decoders", "normalizer.observations", "normalizer.rewards")


def test_each_stage_trains_only_its_own_part():
    fresh, first = make("borel")[0], make("borel")
    fit(*first, 64)
    assert equal(part(first[0], ("critic",)), fresh.state_dict()) and not equal(
        part(first[0], BELIEF), fresh.state_dict()
    )
    fit(*(both := make("borel")), 200)
    assert equal(part(both[0], BELIEF), first[0].state_dict()) and not equal(
        part(both[0], ("critic",)), fresh.state_dict()
    )


@pytest.mark.parametrize(("by_stage", "expected"), [(False, [0.1, 0.2, 0.6, 1]), (True, [0.5, 1, 0.5, 1])])
def test_the_rates_can_decay_in_each_stage(by_stage, expected, monkeypatch):
    model, found = make("borel", vae_steps=200, decays_by_stage=by_stage)[0], []
    for steps in (100, 200, 600, 1000):
        monkeypatch.setattr(lightmeta.BOReL, "env_steps", steps)
        found.append(model.decay_progress(1000))
    assert found == expected


def averaging(seed=0, **settings):
    return make("borel", seed=seed, policy=nn.CategoricalPolicy(), averaged_share=0.5, **settings)


@pytest.mark.parametrize("capture", [False, True])
def test_the_trained_agent_has_the_policys_running_average(capture, monkeypatch):
    monkeypatch.setattr("lightmeta.training.updater.MAX_UPDATES_PER_STEP", 1)
    (model, data), history = averaging(capture=capture), []

    def note(*_):
        if not model.trains_vae:
            updates = (model.env_steps - 64) * model.updates_per_step
            history.append((updates, parameters_to_vector(model.policy.parameters()).detach()))

    fit(model, data, 320, callbacks=[LambdaCallback(on_train_batch_end=note)])
    expected = parameters_to_vector(averaging()[0].policy.parameters()).detach()
    for updates, weights in history:
        expected = expected.lerp(weights, min(1, 2 / updates))
    torch.testing.assert_close(parameters_to_vector(model.agent().policy.parameters()), expected)
    assert not torch.allclose(expected, history[-1][1]) and model.exploring_agent().policy is model.policy


def test_the_average_is_resumed_and_loaded(monkeypatch):
    monkeypatch.setattr("lightmeta.training.updater.MAX_UPDATES_PER_STEP", 1)
    whole, resumed = averaging(), averaging(seed=1)
    fit(*whole, 200, callbacks=[SaveAt(13)]).save_checkpoint("last.ckpt")
    trainer(200, limit_val_batches=0).fit(*resumed, ckpt_path="middle.ckpt")
    assert same_weights(whole[0], resumed[0])
    assert same_weights(whole[0], lightmeta.Method.load_from_checkpoint("last.ckpt"))


def test_a_greedy_policy_has_no_average():
    with checks.tolerating(lambda _: True):
        shipped = make("borel", averaged_share=0.5)[0]
    assert shipped.state_dict().keys() == make("borel")[0].state_dict().keys()


@pytest.mark.parametrize("updates", [1, 3, 9])
def test_it_resumes_exactly_from_either_stage(updates, monkeypatch):
    monkeypatch.setattr("lightmeta.training.updater.MAX_UPDATES_PER_STEP", 1)
    whole, resumed = make("borel"), make("borel", seed=1)
    fit(*whole, 200, callbacks=[SaveAt(updates)])
    trainer(200, limit_val_batches=0).fit(*resumed, ckpt_path="middle.ckpt")
    assert same_weights(whole[0], resumed[0])


def test_reaching_the_goal_keeps_the_belief_and_is_terminal_only_if_asked():
    trials = steps_of((1, 3), 2, 5, reward=[[0, 1, 1]], episode_start=[[1, 0, 0]])
    for setting, terminated in [(None, [0, 0, 0]), (1, [0, 1, 1])]:
        model, _ = make("borel", terminal_reward=setting, belief_reward_samples=0)
        found = model.belief_transitions(trials, model.trunk.summaries(trials))
        assert found.terminated[0].tolist() == terminated
        assert torch.equal(found.next_features[:, :-1], found.features[:, 1:])
        assert len(found.features[0, :, -6:].unique(dim=0)) == 3


def test_a_supervised_vae_is_reused_and_outlives_its_file():
    data = make("borel")[1]
    vae = nn.BeliefVAE(latent_size=2, decoders=[nn.TaskDecoder()])
    source = lightmeta.VariBADVAE(data.spec, vae=vae, warmup_steps=0, updates_per_step=0.1)
    fit(source, data, 64).save_checkpoint("vae.ckpt", weights_only=True)
    model, data = make("borel", vae_checkpoint="vae.ckpt", belief_reward_samples=0)
    fit(model, data, 64).save_checkpoint("agent.ckpt", weights_only=True)
    assert model.updates == 12 and equal(part(source, BELIEF), model.state_dict())
    Path("vae.ckpt").unlink()
    assert same_weights(lightmeta.Method.load_from_checkpoint("agent.ckpt"), model)
    fit(*make("sac"), 40).save_checkpoint("sac.ckpt")
    with pytest.raises(ConfigError, match="holds a SAC, which has no VAE"):
        make("borel", vae_checkpoint="sac.ckpt")


@pytest.mark.parametrize("config", ["borel", "pearl", "sac", "dqn"])
def test_shipped_configs_train_from_logs_without_an_env(config, capsys):
    before, run = contents(stored_logs()), Path(f"runs/{config}/seed-0")
    start = "--model.vae_steps=0" if config == "borel" else "--model.warmup_steps=0"
    main(["fit", f"--config={config}.yaml", "--data.path=logs", start, "--trainer.max_steps=2"])
    assert (result(run)["updates"], result(run)["returns_by_episode"]) == (2, []) and contents(
        "logs"
    ) == before
    assert "288 logged steps of 3 task(s)" in capsys.readouterr().out
    main(["report", "runs"])
    shutil.rmtree("logs")
    main(["test", f"--ckpt_path={run}/checkpoints/last.ckpt", "--data.env=GridNavi", "--out=scored"])
    assert len(result(Path("scored"))["returns_by_episode"]) == 4


def test_an_on_policy_method_is_refused(capsys):
    assert "only from its own trials" in refusal(
        capsys, "fit", "--config=rl2.yaml", f"--data.path={stored_logs()}"
    )


def test_it_learns_to_try_an_arm_only_if_the_ambiguity_is_broken():
    """Each expert always pulls its own arm, so unmixed logs say that whichever arm is pulled pays."""
    for sign in (-1, 1):
        for folder, arm in [(f"logs/goal_{sign}", sign), (f"logs/goal_{sign}/replayed", None)]:
            Path(folder).mkdir(parents=True)
            arms = np.full(400, sign) if arm else np.random.default_rng(0).choice([-1, 1], 400)
            arrays = {"obs": np.zeros(400), "next_obs": np.zeros(400), "terminals": np.zeros(400)}
            for name, array in (arrays | {"actions": arms > 0, "rewards": arms == sign}).items():
                np.save(f"{folder}/{name}.npy", array)
    returns = {}
    for mixing in ("replaying", "none"):
        data = OfflineDataModule(
            "logs", env="toys:TwoArms", mixing=mixing, mixed_share=1, num_envs=16, test_trials=2
        )
        settings = {"vae": VAE, "vae_steps": 6000, "vae_updates_per_step": 0.02, "updates_per_step": 0.1}
        settings |= {"discount": 0.5, "learning_rate": 0.01, "hidden_sizes": [16], "encoded_trials": 32}
        fit(model := lightmeta.BOReL(data.spec, batch_size=64, **settings), data, 8000).test(
            model, data, verbose=False
        )
        returns[mixing] = model.scores["test"].returns.mean(0).tolist()
    assert sum(returns["replaying"]) >= 7 and sum(returns["none"]) <= 5
