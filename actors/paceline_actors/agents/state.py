"""The global state that a central critic reads."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from paceline_actors.envs.games import Game
from paceline_core.errors import BadValueError
from paceline_core.spaces.codec import SpaceCodec
from paceline_core.spaces.columns import Array, Columns
from paceline_core.spaces.leaves import Box


class GlobalState(Protocol):
    """That of one game."""

    def note(self, agent: str, obs: Columns, row: int) -> None:
        """The agent was shown this row."""

    def forget(self, agent: str) -> None:
        """Its life has ended."""

    def read(self) -> Array:
        """[state_size], valid until the next call."""


class OwnState:
    """What the env's `state` gives."""

    def __init__(self, game: Game, size: int) -> None:
        game.keeps_last_state = True
        self._game = game
        self._size = size

    def note(self, agent: str, obs: Columns, row: int) -> None:
        pass

    def forget(self, agent: str) -> None:
        pass

    def read(self) -> Array:
        state = self._game.state()
        if state is None or state.size != self._size or state.dtype.kind not in "biuf":
            wanted = f"state() gave {self._size} numbers at first, so it must always"
            raise BadValueError(f"the env's {wanted}, and it gives {state!r:.80}")
        return state.ravel()


class JoinedObservations:
    """The latest observation of each agent, with choices one-hot; and zeros for the absent."""

    def __init__(self, codecs: Mapping[str, SpaceCodec]) -> None:
        """`codecs` is by agent, in the order to join them in."""
        ends = np.cumsum([codec.size for codec in codecs.values()])
        self._state = np.zeros(ends[-1], np.float32)
        self._by_agent = dict(zip(codecs, np.split(self._state, ends[:-1]), strict=True))
        self._leaves = {
            agent: _sections(codec, self._by_agent[agent]) for agent, codec in codecs.items()
        }

    def note(self, agent: str, obs: Columns, row: int) -> None:
        for name, section, offsets in self._leaves[agent]:
            values = obs[name][row].ravel()
            if offsets is None:
                section[:] = values
            else:
                section[:] = 0
                section[values.astype(np.int64) + offsets] = 1

    def forget(self, agent: str) -> None:
        self._by_agent[agent][:] = 0

    def read(self) -> Array:
        return self._state


def _sections(codec: SpaceCodec, numbers: Array) -> list[tuple[str, Array, Array | None]]:
    """For each leaf, its name, its view of `numbers`, and what makes its choices places in that."""
    sections = []
    for name, leaf in codec.leaves.items():
        section, numbers = numbers[: leaf.size], numbers[leaf.size :]
        offsets = None
        if not isinstance(leaf, Box):
            offsets = np.cumsum(leaf.sizes) - leaf.sizes - np.array(leaf.starts)
        sections.append((name, section, offsets))
    return sections
