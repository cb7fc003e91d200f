"""Reads the infos of envs: `info_keys`, and one env's part of a vector env's info."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paceline_core.errors import RunError


class EpisodeInfo:
    """Gathers the values that envs give under `info_keys` when an episode ends."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._values: dict[str, list[float]] = {}
        # The keys of an info itself under which those values may lie.
        self.outer_keys = {*keys, *(head for key in keys for head, _ in _splits(key))}

    def note(self, info: Mapping[str, Any]) -> None:
        """Takes an episode's last info. A key that is missing, None or NaN is not counted."""
        for key in self._keys:
            if (given := _value_at(info, key)) is None:
                continue
            if (array := np.asarray(given)).size != 1 or array.dtype.kind not in "biuf":
                problem = f"info_keys: the env's info[{key!r}] is not a number: {given!r:.80}"
                if isinstance(given, Mapping) and given:
                    problem += f"; name an entry of it, as in {key}.{next(iter(given))}"
                raise RunError(problem)
            if math.isfinite(value := float(array.item())):
                self._values.setdefault(key, []).append(value)

    def take(self) -> dict[str, list[float]]:
        """The values since the last call."""
        values, self._values = self._values, {}
        return values


def info_of_one(
    info: Mapping[Any, Any], index: int, keys: Iterable[Any] | None = None
) -> dict[Any, Any]:
    """One env's part of a vector env's info, in which `_key` says which envs gave `key`."""
    if keys is None:
        flags = {f"_{key}" for key in info}
        keys = [key for key in info if key not in flags]
    own = {}
    for key in keys:
        if key in info and (f"_{key}" not in info or info[f"_{key}"][index]):
            own[key] = _part_of(info[key], index)
    return own


def _part_of(value: Any, index: int) -> Any:
    if isinstance(value, Mapping):
        return info_of_one(value, index)
    is_batch = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return value[index] if is_batch and index < len(value) else value  # or it stands for all envs


def _value_at(info: Mapping[str, Any], path: str) -> Any:
    """The value at a path such as `episode.r`, or None. A key may have dots of its own."""
    if (value := info.get(path)) is not None:
        return value
    for head, rest in _splits(path):
        inner = info.get(head)
        if isinstance(inner, Mapping) and (value := _value_at(inner, rest)) is not None:
            return value
    return None


def _splits(path: str) -> Iterator[tuple[str, str]]:
    return ((path[:at], path[at + 1 :]) for at, sign in enumerate(path) if sign == ".")
