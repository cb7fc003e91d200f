"""What a policy keeps between the steps of an episode: its last frames, and its memory."""

import copy
from collections.abc import Callable

import numpy as np

from paceline_core.data.fragment import MEMORY
from paceline_core.policy.spec import PolicySpec
from paceline_core.spaces.columns import Array, Columns, allocate, put, take


class History:
    """The frame stacks and recurrent states of N envs, or of N agents."""

    def __init__(self, spec: PolicySpec, envs: int) -> None:
        self.envs = envs
        stacked = spec.spaces.observation.layout if spec.frame_stack > 1 else {}
        self._frames = allocate(stacked, envs, spec.frame_stack)
        self._memory = np.zeros((envs, spec.memory_size), np.float32) if spec.recurrent else None

    def choose(self, decide: Callable[[Columns], Columns], obs: Columns, first: Array) -> Columns:
        """What `decide` makes of each env's newest observation and of those before it.

        `first` [N] is True where that begins an episode. The memory that is given back with the
        actions is the one that they were chosen with.
        """
        for name, frames in self._frames.items():
            frames[:, :-1] = frames[:, 1:]
            frames[:, -1] = obs[name]
            frames[first] = obs[name][first, None]
        if self._memory is None:
            return decide(obs | self._frames)
        before = np.where(first[:, None], 0, self._memory)
        chosen = decide(obs | self._frames | {MEMORY: before})
        self._memory = chosen[MEMORY]
        return chosen | {MEMORY: before}

    def choose_for(
        self, rows: Array, decide: Callable[[Columns], Columns], obs: Columns, first: Array
    ) -> Columns:
        """As `choose`, where only the agents in `rows` act. The others' histories stand still."""
        if not self._frames and self._memory is None:
            return decide(obs)
        theirs = copy.copy(self)
        theirs._frames = take(self._frames, rows)
        theirs._memory = None if self._memory is None else self._memory[rows]
        chosen = theirs.choose(decide, obs, first)
        put(self._frames, rows, theirs._frames)
        if self._memory is not None:
            self._memory[rows] = theirs._memory
        return chosen
