"""Gathers what envs say under `info_keys` when an episode ends."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline_core.errors import RunError


class EpisodeInfo:
    def __init__(self, keys: Sequence[str] = ()) -> None:
        self._keys = keys
        self._values: dict[str, list[float]] = {}

    def note(self, info: Mapping[str, Any]) -> None:
        """An episode's last info. A key that it lacks, or leaves at None or NaN, is not counted."""
        for key in self._keys:
            if (given := info.get(key)) is None:
                continue
            if (array := np.asarray(given)).size != 1 or array.dtype.kind not in "biuf":
                raise RunError(f"info_keys: the env's info[{key!r}] is not a number: {given!r:.80}")
            if math.isfinite(value := float(array.item())):
                self._values.setdefault(key, []).append(value)

    def take(self) -> dict[str, list[float]]:
        """The values since the last call."""
        values, self._values = self._values, {}
        return values
