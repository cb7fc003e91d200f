"""The user's own numbers, which join the reports as `custom_KEY`."""

import math
import reprlib
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

from paceline_core.errors import RunError

PREFIX = "custom_"
MAX_KEYS = 100  # each is a series in Prometheus, and a field of every report

_MAX_KEY_LENGTH = 100


def check_keys(keys: Collection[object]) -> None:
    """Raises `RunError` unless these, which are all that one source has given, can name numbers."""
    for key in keys:
        if not (isinstance(key, str) and 0 < len(key) <= _MAX_KEY_LENGTH and key.isprintable()):
            rule = f"printable text of 1 to {_MAX_KEY_LENGTH} characters"
            raise RunError(f"the key {reprlib.repr(key)} cannot name a number; use {rule}")
    if len(keys) > MAX_KEYS:
        raise RunError(
            f"at most {MAX_KEYS} keys can be reported; keep steps and ids out of their names"
        )


def as_number(key: str, value: Any) -> float:
    """Takes a number, or an array or a tensor that holds one. None becomes NaN."""
    if value is None:
        return math.nan
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise RunError(f"{key!r} must be one number, and is {reprlib.repr(value)}")


class RecentMeans:
    """For each key, the mean of its latest finite values. Keys past `MAX_KEYS` are left out."""

    def __init__(self, window: int) -> None:
        self.values: dict[str, deque[float]] = {}
        self.has_overflowed = False
        self._window = window

    def add(self, numbers: Mapping[str, float]) -> None:
        for key, value in numbers.items():
            if key not in self.values and len(self.values) == MAX_KEYS:
                self.has_overflowed = True
                continue
            recent = self.values.setdefault(key, deque(maxlen=self._window))
            if math.isfinite(value):
                recent.append(value)

    def means(self) -> dict[str, float]:
        """NaN for a key that has had no finite value."""
        return {key: sum(own) / len(own) if own else math.nan for key, own in self.values.items()}
