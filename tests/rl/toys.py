"""Tiny environments and experts, named in tests as `tests.rl.toys:NAME`."""

import os
import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv


class Counter(gym.Env):
    """Shows the step number and pays 1. The third step ends it, in the way asked for."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, ending="truncated", fault="", after=0):
        self.ending, self.fault, self.after, self.age = ending, fault, after, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        self.age += 1
        seen, reward = np.float32([self.count]), 1.0
        match self.fault if self.age > self.after else "":
            case "raise":
                raise KeyError("a loose wire")
            case "exit":
                os._exit(7)
            case "hang":
                time.sleep(600)
            case "nan reward":
                reward = np.nan
            case "nan observation":
                seen[0] = np.nan
            case "noise":
                seen += np.random.default_rng().random()
        flags = (self.count == 3 and self.ending in (one, "both") for one in ENDINGS)
        return seen, reward, *flags, {"weather": "fine", "count": self.count}


ENDINGS = ("terminated", "truncated")


class Counters(SyncVectorEnv):
    def __init__(self, num_envs, mode, ending="truncated"):
        super().__init__([lambda: Counter(ending)] * num_envs, autoreset_mode=AutoresetMode(mode))


class Sign(gym.Env):
    """One step: the right action is shown by one kind of observation. Action 2 is forbidden."""

    metadata: ClassVar = {"render_modes": []}
    action_space = spaces.Discrete(3, start=5)

    def __init__(self, kind="vector"):
        self.kind = kind
        space = {
            "vector": spaces.Box(0, 2000, (1,)),
            "code": spaces.Discrete(2, start=-1),
            "text": spaces.Text(40),
            "pixels": spaces.Box(0, 255, (3, 20, 24), np.uint8),
            "graph": spaces.Graph(spaces.Discrete(2), None),
        }[kind]
        self.observation_space = spaces.Dict({"a.b": spaces.Tuple([space])})

    def _see(self):
        sign = {
            "vector": np.float32([1000 + self.answer]),
            "code": self.answer - 1,
            "text": ["put the key by the box", "put the box by the key"][self.answer],
            "pixels": np.full((3, 20, 24), 200 * self.answer, np.uint8),
        }.get(self.kind)
        return {"a.b": (sign,)}, {"action_mask": np.int8([1, 1, 0])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        return self._see()

    def step(self, action):
        assert action in (5, 6), "a forbidden action"
        seen, info = self._see()
        return seen, float(action - 5 == self.answer), True, False, info


class Recall(gym.Env):
    """A cue shows at the start only, and the fourth action must repeat it."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(0, 1, (1, 1)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.count = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.answer - 1]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        is_right = self.count == 4 and np.round(action).item() == self.answer
        return np.zeros(1, np.float32), float(is_right), self.count == 4, False, {}


class Speech(Counter):
    action_space = spaces.Text(3)


def answer(env, observation):
    return env.unwrapped.answer


def answer_last(env, observation):
    """Labels only the step that counts."""
    return env.answer if env.count == 3 else None


def silent(env, observation):
    return None


def make_recall():
    return Recall()


if "Recall-v0" not in gym.registry:
    gym.register("Recall-v0", Recall)


class Shaped(gym.Env):
    """Has the spaces that a test sets, shows `shown` if that is set, and checks each action."""

    observation_space, action_space, shown = spaces.Box(0, 1, (2,)), spaces.Discrete(2), None

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample() if self.shown is None else self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 1.0, False, False, {}


class Console(gym.Env):
    """Pays only if every control matches its own sign. The dial's last option is forbidden."""

    observation_space = spaces.MultiBinary(2)

    def __init__(self, kind="dict"):
        self.kind = kind
        self.action_space = {
            "multi_discrete": spaces.MultiDiscrete([3, 2], start=[5, 0], dtype=np.int32),
            "multi_binary": spaces.MultiBinary(2),
            "tuple": spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(0, 1, (1,))]),
            "dict": spaces.Dict(
                dial=spaces.Discrete(3, start=5), rest=spaces.Tuple([spaces.MultiBinary(1)])
            ),
        }[kind]

    def _see(self):
        dial = np.int8([1, 1, 0])
        mask = {
            "multi_discrete": np.int8([*dial, 1, 1]),
            "multi_binary": np.ones((2, 2)),
            "tuple": (dial, None),
            "dict": {"dial": dial, "rest": (np.ones(2),)},
        }[self.kind]
        return self.signs, {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs = self.np_random.integers(2, size=2, dtype=np.int8)
        first, second = self.signs.tolist()
        self.answer = {
            "multi_discrete": [5 + first, second],
            "multi_binary": [first, second],
            "tuple": (5 + first, [second]),
            "dict": {"dial": 5 + first, "rest": ([second],)},
        }[self.kind]
        return self._see()

    def step(self, action):
        assert self.action_space.contains(action)
        first, second = action.values() if self.kind == "dict" else action
        assert first != 7, "a forbidden option"
        is_right = [first % 5, np.round(second).item()] == self.signs.tolist()
        seen, info = self._see()
        return seen, float(is_right), True, False, info


class Consoles(SyncVectorEnv):
    def __init__(self, num_envs, kind="dict"):
        super().__init__([lambda: Console(kind)] * num_envs)


class Bandit(gym.Env):
    """Shows nothing. Only the first pull's reward tells which arm pays at the second."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.count = int(self.np_random.integers(2)), 0
        return 0, {}

    def step(self, action):
        self.count += 1
        is_right = action == self.answer
        return 0, float(is_right), self.count == 2, False, {"success": is_right}
