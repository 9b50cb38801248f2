"""What a task or an argument sets must show in the simulation."""

import inspect

import gymnasium
import mujoco
import numpy as np
import pytest

from lightmeta import ConfigError
from lightmeta.envs.adapters.parameters import Parameter, Parameterized, constructor_arguments

BALL = """<mujoco><worldbody><geom type="plane" size="9 9 .1"/>
<body pos="0 0 {height}"><joint name="x" type="slide" axis="1 0 0"/><joint type="slide"/>
<inertial pos="0 0 0" mass="{mass}" diaginertia="1 1 1"/>
<geom type="{kind}" size="{size}" pos="0 0 {lift}" contype="{touch}" conaffinity="{touch}"/></body>
</worldbody><actuator><motor joint="x"/></actuator></mujoco>"""


class Ball(gymnasium.Env):
    """It is pushed and dropped. Its model is nested, as in Gymnasium-Robotics' mazes."""

    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (2,))

    def __init__(self, **changes):
        usual = {"height": 1.5, "mass": 1, "kind": "sphere", "size": ".1 .1 .1", "lift": 0, "touch": 1}
        self.inner = {"model": mujoco.MjModel.from_xml_string(BALL.format(**usual | changes))}

    def landing(self):
        model = self.inner["model"]
        data = mujoco.MjData(model)
        data.ctrl[:] = 1
        mujoco.mj_step(model, data, 400)
        return data.qpos


def with_task(make, task, scales=False):
    env = Parameterized(make, {}, {name: Parameter(value, scales) for name, value in task.items()})
    env.require_settable()
    env.set_task(env.sample_task(np.random.default_rng(1)) | task)
    return env.unwrapped


@pytest.mark.parametrize(
    ("start", "name", "value", "compiled"),
    [
        ({}, "body_mass[1]", 5, {"mass": 5}),
        ({}, "geom_pos[1, 2]", -0.5, {"lift": -0.5}),
        ({}, "geom_size[1, 0]", 1, {"size": "1"}),
        ({"kind": "capsule"}, "geom_size[1, 1]", 1, {"size": ".1 1"}),
        ({"kind": "cylinder"}, "geom_size[1, 1]", 1, {"size": ".1 1"}),
        ({"kind": "box"}, "geom_size[1, 2]", 1, {"size": ".1 .1 1"}),
        ({"kind": "ellipsoid"}, "geom_size[1, 2]", 1, {"size": ".1 .1 1"}),
        ({"touch": 0}, "geom_contype[1]", 1, {"touch": 1}),
    ],
)
def test_a_changed_model_behaves_as_one_compiled_that_way(start, name, value, compiled):
    changed = with_task(lambda: Ball(**start), {f"inner.model.{name}": value}).landing()
    assert changed == pytest.approx(Ball(**start | compiled).landing(), abs=1e-6)
    assert changed != pytest.approx(Ball(**start).landing(), abs=0.05)


@pytest.mark.parametrize(
    ("name", "cause"), [("body_subtreemass[1]", "derives it"), ("body_ipos[1, 0]", "body 1 as simple")]
)
def test_a_change_that_mujoco_would_ignore_is_refused(name, cause):
    with pytest.raises(ConfigError, match=cause):
        with_task(Ball, {f"inner.model.{name}": 3.0})


def test_cartpole_follows_its_masses_and_length():
    env = with_task(lambda: gymnasium.make("CartPole-v1"), {"masscart": 3.0, "length": 2.0})
    assert (env.total_mass, env.polemass_length) == pytest.approx((3.1, 0.2))
    env = with_task(lambda: gymnasium.make("CartPole-v1"), {"masspole": 1.0, "total_mass": 7.0})
    assert (env.total_mass, env.polemass_length) == (7, 0.5)


def test_a_factor_multiplies_what_the_envs_own_task_set():
    def make():
        return gymnasium.make("lightmeta/HopperRandParams-v0")

    doubled = with_task(make, {"model.body_mass": 2}, scales=True)
    assert doubled.model.body_mass == pytest.approx(2 * with_task(make, {}).model.body_mass)


def test_tasks_never_hold_two_copies_at_once():
    class Rig(Ball):
        copies = 0

        def __init__(self, mass=1):
            assert Rig.copies == 0
            Rig.copies, self.gain = 1, 1
            super().__init__(mass=mass)

        def close(self):
            Rig.copies = 0

    env = Parameterized(Rig, constructor_arguments(Rig), {"mass": Parameter(2), "gain": Parameter(2)})
    env.require_settable()
    env.set_task({"mass": 4, "gain": 3})
    assert (env.unwrapped.inner["model"].body_mass[1], env.unwrapped.gain) == (4, 3)


def outcomes(name, **kwargs):
    env = gymnasium.make(f"lightmeta/{name}-v0", disable_env_checker=True, **kwargs).unwrapped
    env.reset(seed=0)
    env.action_space.seed(0)
    return np.concatenate([np.hstack(env.step(env.action_space.sample())[:3]) for _ in range(20)])


@pytest.mark.parametrize(
    "name",
    [
        *("CheetahVel", "AntDir", "HopperRandParams"),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("CheetahDir", "AntGoal", "AntSemiCircle", "HumanoidDir", "WalkerRandParams")
        ),
    ],
)
def test_each_of_gymnasiums_arguments_has_an_effect_or_is_refused(name):
    family = type(gymnasium.make(f"lightmeta/{name}-v0").unwrapped)
    theirs = next(base for base in family.__mro__ if base.__module__.endswith("_v5"))
    usual = outcomes(name)
    for key, parameter in inspect.signature(theirs).parameters.items():
        if not isinstance(default := parameter.default, int | float | tuple):
            continue
        value = (5, 6) if isinstance(default, tuple) else not default if default is True else default + 1
        # Only an unhealthy body can show whether that ends its episode.
        given = {"healthy_z_range": (5, 6)} if key.startswith("terminate") and key in family.inherited else {}
        if key in (*family.weights, *family.inherited, "frame_skip", "reset_noise_scale"):
            before = outcomes(name, **given) if given else usual
            assert not np.array_equal(outcomes(name, **given, **{key: value}), before), key
        else:
            with pytest.raises(ConfigError, match=f"{name} has no use for the argument {key}"):
                outcomes(name, **{key: value})
