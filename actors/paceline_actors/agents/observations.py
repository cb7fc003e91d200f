"""Checks what an agent is shown, and copies it into a row of columns."""

from typing import Any, NamedTuple

import numpy as np

from paceline_actors.envs.games import Turn, of_agent
from paceline_core.errors import BadValueError
from paceline_core.spaces.codec import MASK, OBS, Spaces, observation_columns
from paceline_core.spaces.columns import Columns, put


class _Box(NamedTuple):
    key: Any  # in a Dict observation; None for the whole
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class ObservationWriter:
    """The codec can cost more than a board game does, so the usual forms take a short cut.

    Those are a Box or a Dict of them, exactly as declared, with at most one flat mask.
    """

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._choices = spaces.observation.choices
        self._boxes = _boxes_of(spaces)
        self._mask_source = spaces.mask_source
        self._mask_shape = (spaces.action.options,)

    def write(self, columns: Columns, row: int, turn: Turn) -> None:
        """Nothing is learnt from a terminated agent's mask, so one in its info is not read."""
        info = {} if turn.terminated else turn.info
        if self._boxes and self._wrote_usual(columns, row, turn, info):
            return
        try:
            shown = observation_columns(self._spaces, turn.obs, info, final=turn.ended)
            for name in self._choices:
                self._spaces.observation.check_choice(name, shown[name])
        except BadValueError as error:
            raise BadValueError(of_agent(turn.agent, error)) from None
        put(columns, row, shown)

    def _wrote_usual(self, columns: Columns, row: int, turn: Turn, info: Any) -> bool:
        obs = turn.obs
        for key, name, dtype, shape in self._boxes:
            part = obs if key is None else type(obs) is dict and obs.get(key)
            if type(part) is not np.ndarray or part.dtype is not dtype or part.shape != shape:
                return False
            columns[name][row] = part
        if self._mask_source is None:
            return MASK not in info
        mask = (obs if self._mask_source == "obs" else info).get(MASK)
        if not (type(mask) is np.ndarray and mask.shape == self._mask_shape):
            return False
        columns[MASK][row] = allowed = mask > 0
        return bool(np.count_nonzero(allowed)) or turn.ended


def _boxes_of(spaces: Spaces) -> list[_Box]:
    """Empty unless the short cut can serve these spaces."""
    codec = spaces.observation
    if codec.choices or (spaces.mask_source and len(spaces.action.choice_sizes) > 1):
        return []
    keys: tuple[Any, ...] | None = (None,)
    names: tuple[Any, ...] = (OBS,)
    if codec.nesting:
        keys, names = codec.nesting.keys, codec.nesting.parts
    if keys is None or not all(isinstance(name, str) for name in names):
        return []
    return [
        _Box(key, name, np.dtype(codec.leaves[name].dtype), codec.leaves[name].shape)
        for key, name in zip(keys, names, strict=True)
    ]
