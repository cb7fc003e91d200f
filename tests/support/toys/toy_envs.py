"""Small envs whose every step can be predicted."""

import ctypes
import itertools
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import grpc
import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Text
from gymnasium.vector import AutoresetMode, SyncVectorEnv


def add_byte(path):
    with Path(path).open("ab") as file:
        file.write(b".")


def counted_pendulum(step_file):
    """Pendulum-v1, adding a byte to a file at each step."""
    env = gymnasium.make("Pendulum-v1")
    return gymnasium.wrappers.TransformReward(env, lambda reward: add_byte(step_file) or reward)


class Counter(gymnasium.Env):
    """Observes [env, episode, step], in one array that it changes in place.

    Episodes take the given lengths in turn. Odd ones are truncated, and even ones terminate.
    """

    observation_space = Box(0, np.inf, (3,), np.float32)
    action_space = Box(-1, 1, (1,), np.float32)

    def __init__(self, lengths=(3, 5), env_index=0, step_file=None, sleep_s=0):
        self.lengths, self.step_file, self.sleep_s = lengths, step_file, sleep_s
        self.obs = np.array([env_index, -1, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        self.obs[1:] = self.obs[1] + 1, 0
        return self.obs, {}

    def step(self, action):
        time.sleep(self.sleep_s)
        if self.step_file:
            add_byte(self.step_file)
        action[:] = 99  # which must not reach the record
        self.obs[2] += 1
        env, episode, step = map(int, self.obs)
        ended = step == self.lengths[(env + episode) % len(self.lengths)]
        return self.obs, step / 10, ended and episode % 2 == 0, ended and episode % 2 == 1, {}


class Dice(gymnasium.Env):
    """Draws from the global generators of Python, numpy and torch, as careless envs do."""

    observation_space = action_space = gymnasium.spaces.Box(0, 1, (3,))

    def reset(self, *, seed=None, options=None):
        import torch

        return np.float32([random.random(), np.random.rand(), torch.rand(())]), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


class OwnVectorEnv(SyncVectorEnv):
    """Unlike its base, it is stepped in the mode that it declares, as a batched simulator is."""


def vector_form(env_class, mode=AutoresetMode.NEXT_STEP):
    def make(num_envs, **config):
        makers = [lambda i=i: env_class(env_index=i, **config) for i in range(num_envs)]
        return OwnVectorEnv(makers, autoreset_mode=mode)

    return make


class KnownValues(gymnasium.Env):
    """One-step episodes from a random state, whatever the action.

    10 pays 1 and terminates, showing 10. 11 pays 0 and is truncated, showing 10. 12 pays -1 and
    terminates, showing 10. So the values are 1, gamma and -1.
    """

    observation_space = Discrete(3, start=10)
    action_space = Box(-1, 1, (1,), np.float32)

    def __init__(self, env_index=0):
        self.state = 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(10, 13))
        return self.state, {}

    def step(self, action):
        return 10, 11.0 - self.state, self.state != 11, self.state == 11, {}


class Aim(gymnasium.Env):
    """Pays for hitting a point in a lopsided Box, and raises on any action outside it."""

    observation_space = Discrete(19, start=2)
    action_space = Box(np.array([0, -100, 3.0]), np.array([10, -99, 3.0]), dtype=np.float64)
    target = np.array([7.0, -99.75, 3.0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return int(self.np_random.integers(2, 21)), {}

    def step(self, action):
        assert action.dtype == np.float64
        assert self.action_space.contains(action), action
        print("an env that prints")
        return 2, -float(np.abs((action - self.target) / [10, 1, 1]).sum()), True, False, {}


class Faulty(Counter):
    """Starts a process of its own, like a simulator, and goes wrong at step `at`."""

    def __init__(self, fault, at=30):
        super().__init__()
        self.fault, self.at, self.steps = fault, at, itertools.count(1)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if next(self.steps) == self.at:
            if self.fault == "nan":
                return obs, float("nan"), *rest
            if self.fault == "sys.exit":
                sys.exit(0)
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            if self.fault == "raise":
                raise ZeroDivisionError("the simulator broke")
            if self.fault == "exit":
                os._exit(7)
            if self.fault == "hang":
                os.write(1, b"hanging, as C code would print it")
                time.sleep(600)
        return obs, reward, *rest


class Flaky(Counter):
    """Worker 0's envs go wrong at their third reset or `at`-th step, in their first `lives`.

    Each life notes its seed in the file `seeds`.
    """

    def __init__(self, fault, at=10, lives=1, worker_index=0):
        super().__init__()
        self.fault, self.at, self.lives = fault, at, lives if worker_index == 0 else 0
        self.steps, self.resets = itertools.count(1), itertools.count(1)

    def reset(self, *, seed=None, options=None):
        if self.lives and seed is not None:
            with Path("seeds").open("a") as file:
                print(seed, file=file)
            if len(Path("seeds").read_text().split()) > self.lives:
                self.lives = 0
        obs, info = super().reset()
        if self.lives and next(self.resets) == 3:
            if self.fault == "reset raises":
                raise ZeroDivisionError("the simulator broke")
            if self.fault == "reset blocks":
                threading.Event().wait()
            if self.fault == "reset holds the GIL":
                ctypes.PyDLL(None).sleep(600)
            if self.fault == "nan reset":
                return obs * np.nan, info
        return obs, info

    def step(self, action):
        assert self.action_space.contains(action), action
        obs, reward, *rest = super().step(action)
        if self.lives and next(self.steps) == self.at:
            if self.fault == "grpc":
                raise grpc.RpcError("the simulator's own server")
            if self.fault == "exit":
                os._exit(7)
            if self.fault == "nan obs":
                return obs * np.nan, reward, *rest
            if self.fault == "infinite reward":
                return obs, np.inf, *rest
            if self.fault == "huge reward":
                return obs, 1e300, *rest
        return obs, reward, *rest


def jittery(env_id, seed, worker_index=0):
    """Some steps are slow, at random: one worker's far more often than the others'."""
    chance = random.Random(seed + worker_index)
    share = 0.3 if worker_index == seed % 3 else 0.02
    return gymnasium.wrappers.TransformReward(
        gymnasium.make(env_id), lambda pay: (chance.random() < share and time.sleep(0.01)) or pay
    )


class Offsets(gymnasium.Env):
    """Observes 2 to 20, and takes the actions -1, 0 and 1, which it pays back as rewards."""

    observation_space = Discrete(19, start=2)
    action_space = Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        return 2, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return 20, np.array([action]), False, False, {}


class Diary(gymnasium.Wrapper):
    """Writes each step of Pendulum to a file of its own, as the bytes of float64 numbers:
    obs, action, reward, next_obs, terminated, truncated.

    Its first step ends only once `together` workers have taken theirs.
    """

    def __init__(self, directory, together=1, worker_index=0, env_index=0, **config):
        super().__init__(gymnasium.make("Pendulum-v1", disable_env_checker=True, **config))
        self.together = together if env_index == 0 else 0
        self.path = Path(directory, f"env-{worker_index}-{env_index}")

    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        self.before = np.array(obs)
        return obs, info

    def step(self, action):
        given = np.array(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        with self.path.open("ab") as file:
            row = np.hstack([self.before, given, reward, obs, terminated, truncated], dtype=float)
            file.write(row.tobytes())
        while self.together and len(list(self.path.parent.glob("env-*-0"))) < self.together:
            time.sleep(0.05)
        self.before, self.together = np.array(obs), 0
        return obs, reward, terminated, truncated, info


class Chain(gymnasium.Env):
    """Three steps, whatever the action. The last pays 1 and terminates."""

    observation_space = Discrete(4)

    def __init__(self, discrete):
        self.action_space = Discrete(2, start=5) if discrete else Counter.action_space

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return self.state, {}

    def step(self, action):
        self.state += 1
        return self.state, float(self.state == 3), self.state == 3, False, {}


class Match(gymnasium.Env):
    """Pays 1 for the action -1, 0 or 1 that is nearest to (obs - 100) x 100."""

    observation_space = Box(99, 101, (1,))
    action_space = Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = int(self.np_random.integers(-1, 2))
        return np.float32([100 + self.wanted / 100]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return np.float32([100]), float(action == self.wanted), True, False, {}


class Lean(gymnasium.Env):
    """One-step episodes that pay the action, times `side`."""

    observation_space = Discrete(1)
    action_space = Counter.action_space

    def __init__(self, side=1):
        self.side = side

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.side * float(action[0]), True, False, {}


class ShortOrLong(gymnasium.Env):
    """Episodes last 10 or `long` steps with equal chance, and each step pays `pay`."""

    observation_space = Discrete(1)
    action_space = Discrete(2)

    def __init__(self, long=1000, pay=1.0):
        self.long, self.pay = long, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.choice([10, self.long])
        return 0, {}

    def step(self, action):
        self.left -= 1
        return 0, self.pay, self.left == 0, False, {}


class Levels(Counter):
    """Pays the level that its episode was reset with, and takes away what it is given."""

    def reset(self, *, seed=None, options=None):
        self.level = float(options.pop("level")) if options else 0.0
        return super().reset()

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.level, *rest


def with_spaces(kind):
    env = Counter()
    if kind == "text":
        env.observation_space = Dict({"a": Text(5)})
    elif kind == "unbounded":
        env.action_space = Box(-np.inf, np.inf, (1,))
    elif kind == "integer":
        env.action_space = Box(0, 5, (1,), np.int64)
    elif kind == "misdeclared":
        env.observation_space = Box(0, 1, (2, 3))
    elif kind == "scalar steps":
        env.step = lambda action: (1.0, 0.0, False, False, {})
    elif kind == "old gym":
        env.step = lambda action: (env.obs, 0.0, False, {})
    elif kind == "fractions as bytes":
        env.observation_space = Box(0, 255, (3,), np.uint8)
        env.step = lambda action: (env.obs + 0.5, 0.0, False, False, {})
    elif kind == "exits":
        sys.exit(0)
    elif kind == "prints in C":
        ctypes.CDLL(None).puts(b"simulator 1.0")
    return env


gymnasium.register("Counter-v0", Counter)
gymnasium.register("NativeCounter-v0", Counter, vector_entry_point=vector_form(Counter))
gymnasium.register("OnlyNativeCounter-v0", vector_entry_point=vector_form(Counter))
gymnasium.register(
    "SameStepCounter-v0", Counter, vector_entry_point=vector_form(Counter, AutoresetMode.SAME_STEP)
)
gymnasium.register("OtherSpacesCounter-v0", Counter, vector_entry_point=vector_form(KnownValues))
gymnasium.register("NativeKnownValues-v0", KnownValues, vector_entry_point=vector_form(KnownValues))
gymnasium.register("LimitedShortOrLong-v0", ShortOrLong, max_episode_steps=10_500)
gymnasium.register("Chain-v0", Chain)
gymnasium.register("NativeLevels-v0", Levels, vector_entry_point=vector_form(Levels))
