"""Envs with odd spaces, masks, pixels and hidden state, whose right answers are known."""

import copy

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from toy_envs import vector_form

# Its choices have 3, 2 + 2, 2 + 3 and 4 options, and lie between its three axes.
EVERY_ACTION = Dict(
    arm=Tuple([Box(0, 10, (2, 1)), Discrete(3, start=-1), MultiBinary(2)]),
    dials=MultiDiscrete([2, 3], np.int8, start=[5, -1]),
    force=Box(-np.inf, np.inf, (), np.float64),
    shares=Dict(count=Box(2, 5, (), np.int16)),
)


def leaves_in(space, value):
    """Each leaf's space and value, in the space's own order."""
    if isinstance(space, Dict | Tuple):
        assert isinstance(value, dict if isinstance(space, Dict) else tuple)
        places = space.keys() if isinstance(space, Dict) else range(len(space))
        return [leaf for place in places for leaf in leaves_in(space[place], value[place])]
    return [(space, value)]


def sampler(observation_space, action_space, diary):
    """An env class that shows samples of its space. Step n pays n, and is entry n of the diary."""

    class Sampler(gymnasium.Env):
        def __init__(self):
            self.observation_space = copy.deepcopy(observation_space)
            self.action_space = action_space

        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.observation_space.seed(seed % 2**31)
            self.obs, self.t = self.observation_space.sample(), 0
            return self.obs, {}

        def step(self, action):
            assert action_space.contains(action), action
            assert all(part.dtype == leaf.dtype for leaf, part in leaves_in(action_space, action))
            before, self.obs, self.t = self.obs, self.observation_space.sample(), self.t + 1
            diary.append((before, action, self.obs))
            return self.obs, len(diary) - 1, False, self.t == 3, {}

    return Sampler


class Doors(gymnasium.Env):
    """Three times, two of four doors are open. Each pays its number, and a shut one raises.

    With masks in `info` it shows nothing, so the best that it can learn is to prefer high doors.
    """

    action_space = Discrete(4, start=1)

    def __init__(self, mask_in="info", env_index=0):
        self.mask_in = mask_in
        masked = Dict({"action_mask": Box(0, 1, (4,), np.int8), "room": Discrete(1)})
        self.observation_space = masked if mask_in == "obs" else Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._show(self.np_random.permutation(np.int8([0, 0, 1, 1])))

    def step(self, action):
        assert self.mask[action - 1], f"door {action} is shut"
        self.t += 1
        best = action == np.flatnonzero(self.mask)[-1] + 1
        obs, info = self._show(self.np_random.permutation(self.mask) * np.int8(self.t < 3))
        return obs, float(action), self.t == 3, False, info | {"best": best}

    def _show(self, mask):
        self.mask = mask
        if self.mask_in == "obs":
            return {"action_mask": mask, "room": 0}, {}
        return 0, {"action_mask": mask}


class Cue(gymnasium.Env):
    """Shows one of two cues, and then nothing. Repeating it three steps later pays 1.

    The cue is loud, to last in an untrained memory: no gradient reaches it across a border.
    """

    observation_space = Box(-5, 5, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(2))
        return np.float32([5 if self.cue else -5]), {}

    def step(self, action):
        self.t += 1
        ended = self.t == 4
        return np.float32([0]), float(ended and action == self.cue), ended, False, {}


class LastStepPays(gymnasium.Env):
    """Five steps, of which the last shows a cue and pays 1 for repeating it. No other pays.

    So a learner that lost the last step of an episode would learn nothing.
    """

    observation_space = Discrete(7)
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(3))
        return 0, {}

    def step(self, action):
        self.t += 1
        ended = self.t == 5
        obs = self.t if self.t < 4 else 4 + self.cue
        return obs, float(ended and action == self.cue), ended, False, {}


class Drift(gymnasium.Env):
    """A bar moves left or right, round the screen. Naming its direction at step two pays 1.

    Where it is says nothing about that, so the answer needs two frames.
    """

    action_space = Discrete(2)

    def __init__(self, shape=(6, 6, 1)):
        self.observation_space = Box(0, 255, tuple(shape), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, (self.x, self.right) = 0, self.np_random.integers([6, 2])
        return self._frame(), {}

    def step(self, action):
        self.t, self.x = self.t + 1, (self.x + 2 * self.right - 1) % 6
        return self._frame(), float(self.t == 2 and action == self.right), self.t == 2, False, {}

    def _frame(self):
        screen = np.zeros((6, 6), np.uint8)
        screen[:, self.x] = 255
        return screen.reshape(self.observation_space.shape)


class Noise(gymnasium.Env):
    """Frames that no compressor can shrink."""

    action_space = Discrete(2)

    def __init__(self, shape=(84, 84), length=100):
        self.observation_space, self.length = Box(0, 255, tuple(shape), np.uint8), length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._frame(), {}

    def step(self, action):
        self.t += 1
        return self._frame(), 0.0, False, self.t == self.length, {}

    def _frame(self):
        return self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)


class Lock(gymnasium.Env):
    """Pays a quarter for each right dial. No dial may stand on the position that is jammed."""

    observation_space = Discrete(1)
    action_space = MultiDiscrete([[2, 3], [4, 3]], dtype=np.int8, start=[[0, -1], [5, 1]])
    code = np.array([[1, -1], [7, 2]])
    mask = ((np.ones(2), np.ones(3)), (np.array([1, 0, 1, 1]), np.ones(3)))

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": self.mask}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action[1, 0] != 6
        return 0, (action == self.code).mean(), True, False, {}


def split_pendulum(nesting):
    env = gymnasium.make("Pendulum-v1")
    angle, speed = Box(-1, 1, (2,)), Box(-8, 8, (1,))
    if nesting == "dict":
        space = Dict({"angle": angle, "speed": speed})
        split = lambda obs: {"angle": obs[:2], "speed": obs[2:]}  # noqa: E731
    else:
        space, split = Tuple([angle, speed]), lambda obs: (obs[:2], obs[2:])
    return gymnasium.wrappers.TransformObservation(env, split, space)


class CountsInPlace(gymnasium.Env):
    """Returns one Dict again and again, whose one array it increments. It pays the action."""

    observation_space = Dict({"count": Box(0, 99, (1,), np.int64)})
    action_space = Discrete(50)

    def reset(self, *, seed=None, options=None):
        self.obs = {"count": np.zeros(1, np.int64)}
        return self.obs, {}

    def step(self, action):
        self.obs["count"] += 1
        return self.obs, float(action), False, False, {}


gymnasium.register("NativeDoors-v0", Doors, vector_entry_point=vector_form(Doors))
