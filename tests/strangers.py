"""Envs with spaces, masks, episodes and batching as outsiders write them. They do not import lightmeta."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv


class Quiz(gymnasium.Env):
    """Shows a bit, and pays 1 for repeating it. It ends its own episodes, after 4 steps: chance earns 2."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def show(self):
        return self.bit

    def pay(self, action):
        return float(action == self.bit)

    def info(self):
        return {}

    def ask(self):
        self.bit = int(self.np_random.integers(2))
        return self.show()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.ask(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        reward = self.pay(action)
        return self.ask(), reward, self.time == 4, False, self.info()


class Console(Quiz):
    """Nested spaces. The bit is the parity of a category, and four controls each earn a quarter."""

    observation_space = spaces.Dict(
        panel=spaces.Tuple([spaces.MultiDiscrete([4, 2], start=[-2, 7]), spaces.MultiBinary(2)]),
        note=spaces.Text(9),
        heat=spaces.Box(0, 1, (2,)),
    )
    action_space = spaces.Dict(
        dials=spaces.MultiDiscrete([2, 3]),
        hand=spaces.Tuple([spaces.MultiBinary(1), spaces.Box(2, 4, ()), spaces.Box(0, 99, (1,), np.uint8)]),
    )

    def __init__(self, blind=False):
        self.blind = blind

    def show(self):
        code = -2 + 2 * self.np_random.integers(2) + self.bit * (not self.blind)
        return {"panel": (np.array([code, 7]), np.int8([0, 1])), "note": "hi", "heat": np.float32([0, 1])}

    def pay(self, action):
        switch, lever, count = action["hand"]
        answers = [action["dials"][1] == 2, switch[0], lever > 3, count[0] > 49]
        return np.mean([answer == self.bit for answer in answers])


class Doors(Quiz):
    """Door 2 would pay most, but is always locked, as is one of the other two. The open one pays 1."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def show(self):
        return np.zeros(1, np.float32)

    def allowed(self):
        return np.int8([1 - self.bit, self.bit, 0] if self.time < 4 else [0, 0, 0])

    def info(self):
        return {"action_mask": self.allowed()}

    def pay(self, action):
        assert self.allowed()[action] or (self.time == 4 and action == self.bit), "That door is locked."
        return 1.0


class Locks(Quiz):
    """Several choices beside a number, in tasks, with ``action_masks``. One value of the first is locked."""

    action_space = spaces.Tuple([spaces.MultiDiscrete([3, 2]), spaces.Box(-1, 1, (1,))])

    def sample_task(self, rng):
        return {"side": int(rng.integers(2))}

    def set_task(self, task):
        self.side = task["side"]

    def action_masks(self):
        return [self.bit != 0, self.bit != 1, True, True, True]

    def pay(self, action):
        assert action[0][0] != self.bit, "That value is locked."
        return float(action[0][1] == self.side)


class Signal(Quiz):
    """The bit is the lit side of an image."""

    observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def __init__(self, brightness=255):
        self.brightness = brightness

    def show(self):
        image = np.zeros((8, 8, 3), np.uint8)
        image[:, 4 * self.bit : 4 * self.bit + 4] = self.brightness
        return image


class Codes(Quiz):
    """A MultiDiscrete and a board of bytes, which format 1 read as numbers and as pixels."""

    observation_space = spaces.Dict(
        code=spaces.MultiDiscrete([4, 3]), board=spaces.Box(0, 1, (3, 3), np.uint8)
    )
    episode_steps = 4

    def show(self):
        return {
            "code": np.array([3 * self.bit, self.time % 3]),
            "board": np.eye(3, dtype=np.uint8) * self.bit,
        }


class Lasting(gymnasium.Env):
    """Pays 1 a step, and ends after ``steps``, or one of them."""

    observation_space, action_space = spaces.Box(0, 1e6, (1,)), spaces.Discrete(2)

    def __init__(self, steps):
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.end = 0, self.np_random.choice(np.ravel(self.steps))
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 1.0, self.time == self.end, False, {}


class Rig(Quiz):
    """Only one may be open at a time. Its seed is a C int, its step uses autograd, and it returns arrays."""

    open = 0

    def __init__(self):
        if Rig.open:
            raise OSError("The port is busy.")
        Rig.open += 1

    def reset(self, *, seed=None, options=None):
        assert seed is None or 0 <= seed < 2**31
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        gain = torch.ones(1, requires_grad=True)
        (reward * gain).sum().backward()
        flags = np.array([terminated]), torch.tensor([truncated])
        return np.array([observation]), gain.grad, *flags, {"success": np.array([True])}

    def close(self):
        Rig.open -= 1


class Shared(Lasting):
    """All copies move one simulator."""

    time = property(lambda self: Shared.clock, lambda self, value: setattr(Shared, "clock", value))


def make_quiz(blind=False):
    return Console(blind)


class Walker(gymnasium.Env):
    """Observes (time, task), is paid the time, and ends at the task's length, terminating if that is odd."""

    observation_space, action_space = spaces.Box(0, 99, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0, self.length]), {"action_mask": np.int8([1, 0])}

    def step(self, action):
        assert action == self.time % 2
        self.time += 1
        over, odd = self.time == self.length, bool(self.length % 2)
        info = {"success": over, "action_mask": np.int8([1 - self.time % 2, self.time % 2])}
        return np.float32([self.time, self.length]), self.time, over and odd, over and not odd, info


class Walkers(SyncVectorEnv):
    def __init__(self, num_envs, mode):
        super().__init__([Walker] * num_envs, copy=False, autoreset_mode=AutoresetMode(mode))

    def sample_task(self, rng):
        return {"length": int(rng.integers(1, 6))}

    def set_tasks(self, tasks):
        self.set_attr("length", [task["length"] for task in tasks])


class TorchWalkers(VectorEnv):
    """The same in torch, in one buffer that it writes to again."""

    single_observation_space, single_action_space = Walker.observation_space, Walker.action_space
    sample_task = Walkers.sample_task

    def __init__(self, num_envs, mode, keeps_arrivals=True):
        self.num_envs, self.mode, self.keeps_arrivals = num_envs, mode, keeps_arrivals
        self.metadata, self.state = {"autoreset_mode": AutoresetMode(mode)}, torch.zeros(num_envs, 2)
        self.over = torch.zeros(num_envs, dtype=torch.bool)

    def set_tasks(self, tasks):
        self.state[:, 1] = torch.tensor([task["length"] for task in tasks])

    def info(self):
        return {"action_mask": torch.nn.functional.one_hot(self.state[:, 0].long() % 2, 2)}

    def reset(self, *, seed=None, options=None):
        rows = (options or {}).get("reset_mask", slice(None))
        self.state[rows, 0], self.over[rows] = 0, False
        return self.state, self.info()

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and not (self.mode == "Disabled" and self.over.any())
        self.state[:, 0] = (self.state[:, 0] + 1) * ~self.over
        time, length = self.state.clone().T
        over, odd = time == length, length % 2 == 1
        info = self.info() | {"success": over}
        if self.mode == "SameStep":
            final = {"final_obs": self.state.clone(), "final_info": info} if self.keeps_arrivals else {}
            self.state[over, 0] = 0
            info = info | self.info() | final
        else:
            self.over = over.clone()
        return self.state, time, over & odd, over & ~odd, info


class Board(Quiz):
    """A row and a column. One cell pays for each bit, and its row and its column are else the worst."""

    action_space = spaces.MultiDiscrete([3, 4])

    def pay(self, action):
        return [0.0, -1.0, 1.0][int((action == self.bit).sum())]
