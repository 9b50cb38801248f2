"""Small Gymnasium envs whose right answers are known. Like a user's, they do not import lightmeta."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces


class Toy(gymnasium.Env):
    observation_space = spaces.Box(-100, 100, (1,))
    action_space = spaces.Box(-1, 1, (1,))
    episode_steps = 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        return np.zeros(1, dtype=np.float32)

    def step(self, action):
        self.time += 1
        reward, terminated, info = self.apply(action)
        return self.observe(), reward, terminated, False, info


class HasTasks:
    def set_task(self, task):
        self.task = task


class Counter(HasTasks, Toy):
    """Observes (time, task), is paid the time, and terminates after the task's length."""

    observation_space = spaces.Box(0, 100, (2,))
    episode_steps = 5

    def sample_task(self, rng):
        return {"length": int(rng.integers(1, 8))}

    def observe(self):
        return np.array([self.time, self.task["length"]], dtype=np.float32)

    def apply(self, action):
        return float(self.time), self.time == self.task["length"], {}


class Flagged(HasTasks, Toy):
    """Only the task 0 succeeds, and only on steps 3 to 5."""

    episode_steps = 10

    def sample_task(self, rng):
        return {"id": int(rng.integers(20))}

    def apply(self, action):
        return 0.0, False, {"success": self.task["id"] == 0 and 3 <= self.time <= 5}


class Constant(Toy):
    """Always pays 1."""

    def __init__(self, terminates=False, reward=1.0):
        self.terminates, self.reward = terminates, reward

    def apply(self, action):
        return self.reward, self.terminates, {}


class Peak(Toy):
    """One step, paid -(a - 3)² within lopsided bounds."""

    action_space = spaces.Box(1, 4, (1,))

    def apply(self, action):
        assert self.action_space.contains(action)
        return -float((action[0] - 3) ** 2), True, {}


class Chain(Toy):
    """Action 6 moves on and action 5 gives up. The third move pays 1."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2, start=5)

    def observe(self):
        return self.time

    def apply(self, action):
        return float(action == 6 and self.time == 3), action == 5 or self.time == 3, {}


class TwoSides(HasTasks, Toy):
    """Each step pays the action times a hidden sign."""

    all_tasks = ({"sign": 1}, {"sign": -1})
    dynamics_vary = False

    def sample_task(self, rng):
        return {"sign": int(rng.choice([1, -1]))}

    def apply(self, action):
        return float(self.task["sign"] * action[0]), False, {}


class TwoArms(TwoSides):
    """A hidden arm pays 1 and the other 0. With two episodes of 4 pulls, the best returns are 3.5 and 4."""

    action_space = spaces.Discrete(2)

    def apply(self, action):
        return float(2 * action - 1 == self.task["sign"]), False, {}


class Ledge(TwoSides):
    """Each step pays 1, or 1.5 for the jump that ends the episode. The best return is 4.5."""

    action_space = spaces.Discrete(2)

    def apply(self, action):
        return 1 + action / 2, bool(action), {}


class Signpost(TwoSides):
    """One step. In a task's first episode, action 2 costs 0.5 and shows the sign. Later, an arm pays ±1."""

    observation_space, action_space, dynamics_vary = spaces.Box(-1, 1, (2,)), spaces.Discrete(3), True

    def set_task(self, task):
        self.task, self.steps = task, 0

    def reset(self, **kwargs):
        self.shown = 0
        return super().reset(**kwargs)

    def observe(self):
        return np.array([min(self.steps, 1), self.shown], dtype=np.float32)

    def apply(self, action):
        self.steps += 1
        if self.steps > 1:
            return [-1, 1, 0][action] * self.task["sign"], True, {}
        self.shown = self.task["sign"] * (action == 2)
        return -0.5 * (action == 2), True, {}


class Reversed(TwoSides):
    """The hidden sign flips the motor. The only reward, the position, comes too late to be the clue."""

    dynamics_vary, rewards_vary = True, False

    def reset(self, **kwargs):
        self.position = 0.0
        return super().reset(**kwargs)

    def observe(self):
        return np.array([self.position], dtype=np.float32)

    def apply(self, action):
        reward = self.position
        self.position += self.task["sign"] * float(action[0])
        return reward, False, {}


class Wide(HasTasks, Toy):
    """A Dict observation of 7 numbers, 4 actions, a task of 3 numbers, and episodes of unequal length."""

    observation_space = spaces.Dict(body=spaces.Box(-9, 9, (2, 2), np.float64), mode=spaces.Discrete(3))
    action_space = spaces.Box(-2, 6, (4,))

    def sample_task(self, rng):
        return {"bias": rng.normal(size=3).tolist()}

    def observe(self):
        return {"body": self.np_random.uniform(size=(2, 2)), "mode": self.time % 3}

    def apply(self, action):
        return float(action[:3] @ self.task["bias"] > 0), self.np_random.random() < 0.3, {}


class Camera(TwoSides):
    """A small colour image, whose key sorts before that of the numbers."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (6, 8, 3), np.uint8), joints=spaces.Box(-9, 9, (2,))
    )

    def observe(self):
        image = self.np_random.integers(256, size=(6, 8, 3), dtype=np.uint8)
        return {"image": image, "joints": np.float32([self.time, -1])}


class Lamp(Toy):
    """One step. A grey image is lit on the side to which the action should go."""

    observation_space = spaces.Box(0, 255, (8, 12), np.uint8)

    def __init__(self, visible=True):
        self.visible = visible

    def observe(self):
        if self.time == 0:
            self.side = self.np_random.choice([-1, 1])
        return np.tile(np.uint8(255) * (self.visible * self.side * (np.arange(12) - 5.5) > 0), (8, 1))

    def apply(self, action):
        return float(self.side * action[0]), True, {}


class Gamble(Toy):
    """One step. Action 0 pays 1, and action 1 pays N(2, 3²)."""

    action_space = spaces.Discrete(2)

    def apply(self, action):
        return self.np_random.normal(2, 3) if action else 1.0, True, {}


class TwoPeaks(Toy):
    """One step, paid for being near -0.6 or 0.6."""

    def apply(self, action):
        return -20 * float(abs(action[0]) - 0.6) ** 2, True, {}


class Slide(Toy):
    """A point on a line, from a random start, paid for being near 0."""

    episode_steps = 20

    def reset(self, **kwargs):
        self.position = None
        return super().reset(**kwargs)

    def observe(self):
        if self.position is None:
            self.position = self.np_random.uniform(-1, 1)
        return np.float32([self.position])

    def apply(self, action):
        self.position += 0.3 * float(action[0])
        return -abs(self.position), False, {}


class Cue(Toy):
    """A cue shows in the first observation only, and says whether acting 10 steps later pays 3 or -1."""

    action_space = spaces.Discrete(2)
    episode_steps = 11

    def observe(self):
        if self.time == 0:
            self.cue = int(self.np_random.integers(2))
        return np.float32([(2 * self.cue - 1) * (self.time == 0)])

    def apply(self, action):
        return float(self.time == 11) * action * (4 * self.cue - 1), self.time == 11, {}


class ManyButtons(Toy):
    action_space = spaces.MultiDiscrete([2, 2])


class Spring(Toy):
    """Observes what its constructor derived, an attribute, an array's entry and a nested setting."""

    observation_space = spaces.Box(-100, 100, (4,), np.float64)

    def __init__(self, stiffness=1.0):
        self.force, self.mass, self.unused = 2 * stiffness, 1.0, 0.0
        self.lengths, self.settings = np.array([1.0, 2.0]), {"drag": 0.0}

    def observe(self):
        return np.array([self.force, self.mass, self.lengths[1], self.settings["drag"]])

    def apply(self, action):
        return 0.0, False, {}


class WrappedSpring(gymnasium.Wrapper):
    """A user's wrapper, with the time limit inside, a required argument and an attribute of its own."""

    def __init__(self, stiffness):
        super().__init__(gymnasium.wrappers.TimeLimit(Spring(stiffness), 3))
        self.bonus = 0.0

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.bonus, *rest


class Pump(HasTasks, Toy):
    """Raw units and float64: hold a hidden flow of up to 5,000. It reuses its observation's array."""

    observation_space = spaces.Box(0, 1e6, (1,), np.float64)
    action_space = spaces.Box(0.7, 5000.3, (1,), np.float64)

    def __init__(self):
        self.pressure = np.zeros(1)

    def sample_task(self, rng):
        return {"flow": rng.uniform(1000, 4000)}

    def observe(self):
        self.pressure[0] = 1e5 + 1e3 * self.time
        return self.pressure

    def apply(self, action):
        assert self.action_space.contains(action) and action.dtype == np.float64
        return -abs(action - self.task["flow"]), False, {}


class Faulty(HasTasks, Toy):
    """Has the named fault, for tasks above ``limit``."""

    def __init__(self, fault, limit=-1.0):
        self.fault, self.limit = fault, limit

    def sample_task(self, rng):
        return {"size": np.random.rand() if self.fault == "own tasks" else rng.uniform()}

    def apply(self, action):
        fault = self.fault if self.task["size"] > self.limit else None
        if fault == "crash" or (fault == "broken" and os.path.exists("broken")):  # noqa: PTH110
            raise ValueError("the gearbox broke")
        if fault == "die":
            os._exit(9)
        rewards = {"nan": np.nan, "noise": np.random.rand(), "alike": 0.0}
        return rewards.get(fault, self.task["size"]), False, {}


class Protocol(HasTasks, Toy):
    """A test trial adapts for 2 episodes and scores 3. The flag is up in the episodes that the task lists."""

    test_protocol, episode_steps = (2, 3), 2

    def sample_task(self, rng):
        return {"episodes": [0, 0]}

    def set_task(self, task):
        self.task, self.episode = task, 0

    def apply(self, action):
        self.episode += self.time == 1
        return float(action[0]), False, {"success": self.episode in self.task["episodes"]}


class Geared(Toy):
    """Pays a gain that sits in a dict, times a mass that follows from the size."""

    def __init__(self, settings={"gain": 1}, size=1, reach=1):  # noqa: B006
        self.settings, self.mass = settings, size**3
        self.action_space = spaces.Box(-reach, reach, (1,))

    def apply(self, action):
        return self.settings["gain"] * self.mass, False, {}


class Gossip(Geared):
    """Keeps its task in a dict that all instances share."""

    def __init__(self, settings={"gain": 1}):  # noqa: B006
        super().__init__(settings)

    def sample_task(self, rng):
        return {"gain": rng.uniform()}

    def set_task(self, task):
        self.settings.update(task)


class Arrays(HasTasks, Toy):
    """Its task is an array, and it can relabel."""

    dynamics_vary = False

    def sample_task(self, rng):
        return {"goal": rng.normal(size=2)}

    def apply(self, action):
        return self.task["goal"].sum(), False, {}

    def relabel(self, observation, action, next_observation, task):
        return np.full(len(action), task["goal"].sum())


class Cart(Toy):
    """A push moves it by gain / mass, so only that ratio shows. Its colour has no effect."""

    def __init__(self, gain=1.0, mass=1.0, colour=0.0):
        self.reach, self.place = gain / mass, 0.0

    def reset(self, **kwargs):
        self.place = 0.0
        return super().reset(**kwargs)

    def observe(self):
        return np.float32([self.place])

    def apply(self, action):
        self.place += self.reach * float(action[0])
        info = {"place": self.place, "motor": {"hot": self.time == 2}, "note": "text", "path": np.zeros(3)}
        return -abs(self.place - 1), False, info | ({"late": 7} if self.time == 4 else {})


class Body(Cart):
    action_space = spaces.Box(-1, 1, (4,))


class Sealed(Cart):
    """Its gain lies where nothing can set it."""

    def __init__(self, gain=1.0, mass=1.0):
        super().__init__(mass=mass)
        self.push = lambda action: gain * action

    def apply(self, action):
        return super().apply(self.push(action))


class Latched(TwoSides):
    """It reads its task only when it is reset."""

    def reset(self, **kwargs):
        self.sign = self.task["sign"]
        return super().reset(**kwargs)

    def apply(self, action):
        return float(self.sign * action[0]), False, {}
