"""Another library's settings, which remember what has been read, so that none is lost unsaid."""

import math
from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction
from typing import Any

from paceline_core.errors import InputError, as_given

_MOST = 10**18


class Entry:
    """Flat settings with dotted keys, over that library's defaults. Null is a value like any other.

    `renamed` gives today's name for each older one. Messages show the name that was typed.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        renamed: Mapping[str, str] = {},
    ) -> None:
        self.notes: list[str] = []
        self._defaults = defaults
        self._given: dict[str, tuple[str, Any]] = {}
        self._read: set[str] = set()
        for typed, value in given.items():
            if (key := renamed.get(typed, typed)) in self._given:
                self.note(key, f"left out, since {typed} is another name for it")
            self._given[key] = typed, value
        self._read.clear()

    def __contains__(self, key: str) -> bool:
        """Whether the file gives it."""
        return key in self._given

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self._given[key][1] if key in self else self._defaults.get(key)

    def given(self, key: str) -> Any:
        """The file's own value, or None."""
        return self[key] if key in self._given else None

    def copied(self, **names: str) -> dict[str, Any]:
        """For each `ours=theirs` that has a value or a default, that value as it is."""
        known = self._given.keys() | self._defaults.keys()
        return {ours: plain(self[theirs]) for ours, theirs in names.items() if theirs in known}

    def number(self, key: str) -> float:
        value = self[key]
        try:
            if not isinstance(value, bool) and abs(number := float(value)) <= _MOST:
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.fault(key, "must be a number")

    def count(self, key: str, least: int = 1) -> int:
        if (number := self.number(key)) < least or not number.is_integer():
            raise self.fault(key, f"must be a whole number, {least} or more")
        return int(number)

    def switch(self, key: str) -> bool:
        if (value := self[key]) not in (True, False, None):
            raise self.fault(key, "must be true or false")
        return bool(value)

    def sizes(self, key: str) -> list[Any]:
        if not isinstance(value := self[key], list | None):
            raise self.fault(key, "must be a list, like [64, 64]")
        return value or []

    def mapping(self, key: str) -> dict[Any, Any]:
        if not isinstance(value := self[key], dict | None):
            raise self.fault(key, "must be a mapping")
        return dict(value or {})

    def multiply(self, key: str, factor: int, why: str) -> None:
        """From now on it has that multiple of its value or default, which is a count."""
        self.note(key, why)
        self._given[key] = self._given.get(key, (key,))[0], self.count(key) * factor

    def note(self, key: str, difference: str) -> None:
        self.notes.append(f"{self._shown(key)}: {difference}")

    def expect(self, key: str, same: Collection[Any], difference: str) -> None:
        """Notes the difference, unless the value or the default is one that Paceline matches."""
        if (key in self or key in self._defaults) and self[key] not in list(same):
            self.note(key, difference)

    def fault(self, key: str, problem: str) -> InputError:
        missing = key not in self and key not in self._defaults
        return InputError(f"{key}: missing" if missing else f"{self._shown(key)}: {problem}")

    def note_the_rest(self, same: Mapping[str, Any], reasons: Mapping[str, str]) -> None:
        """Lists every key that was not read, unless it has the value that Paceline matches."""
        for key, (_, value) in self._given.items():
            if key not in self._read and (key not in same or value != same[key]):
                self.note(key, f"left out; {reasons.get(key, 'it has no equal here')}")

    def _shown(self, key: str) -> str:
        if key not in self:
            return f"{as_given(key, self[key])} (the default there)"
        return as_given(self._given[key][0], self[key])


def flattened(
    given: Mapping[Any, Any], parents: Collection[str], prefix: str = ""
) -> Iterator[Any]:
    """Pairs of key and value, with the entries of each of `parents` under dotted keys."""
    for name, value in given.items():
        if (key := f"{prefix}{name}") in parents and isinstance(value, dict | None):
            yield from flattened(value or {}, parents, f"{key}.")
        else:
            yield key, value


def plain(value: Any) -> Any:
    """A number as someone would type it: 1000000 for 1e6, 1/3, and no rounding error's digits."""
    if isinstance(value, Fraction):
        return value.numerator if value.denominator == 1 else str(value)
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) <= _MOST else float(f"{value:.15g}")
    return value
