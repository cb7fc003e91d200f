"""The types of settings' values, which accept them as people write them."""

import math
import os
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)

from paceline_core.user_code import name_of

_RATIO = re.compile(r"\s*(\d{1,18})\s*/\s*([1-9]\d{0,17})\s*")
_MOST_POINTS = 10_000

T = TypeVar("T")


def _read_number(value: Any) -> Any:
    """Reads text such as "1e6", and refuses booleans, which would pass for 0 and 1."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    if not isinstance(value, str):
        return value
    try:
        return int(value) if value.isdecimal() else float(value)
    except ValueError:
        null = "; YAML's word for None is null" if value.lower() == "none" else ""
        raise ValueError(f"must be a number, written like 1000, 0.5 or 1e-3{null}") from None


def _read_intensity(value: Any) -> Fraction | Literal["natural", "free"]:
    word = value.strip().lower() if isinstance(value, str) else None
    if value is None or word == "natural":
        return "natural"
    if word == "free":
        return "free"
    try:
        if isinstance(value, Fraction):
            exact = value
        elif word and (ratio := _RATIO.fullmatch(word)):
            exact = Fraction(int(ratio[1]), int(ratio[2]))
        else:
            # The shortest decimal that names the float is what was typed: 0.3 becomes 3/10.
            exact = Fraction(repr(float(str(_read_number(value)))))
        if exact > 0 and math.isfinite(exact):
            return exact
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("must be a positive number, a fraction such as 1/3, natural or free")


def _write_intensity(value: Fraction | str) -> int | float | str:
    if isinstance(value, str):
        return value
    if value.denominator == 1:
        return value.numerator
    return float(value) if Fraction(repr(float(value))) == value else str(value)


def read_mapping(value: Any) -> Any:
    """Null is an empty mapping."""
    return {} if value is None else value


def read_code(value: Any) -> Any:
    """From Python, a class or a function may stand for its name."""
    return name_of(value) if callable(value) else value


def read_list(value: Any) -> Any:
    """Null is an empty list, and a single entry needs no brackets."""
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def is_code_name(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[\w.]+:[\w.<>]+", value))


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.lower() == "auto"


def or_auto(number: Any) -> PlainValidator:
    """For a number that may be the word `auto` instead. A union would report a fault for each."""
    adapter = TypeAdapter[int](number, config={"defer_build": True})

    def read(value: Any) -> int | str:
        if isinstance(value, str) and value.isalpha() and not _is_auto(value):
            raise ValueError("must be a number, or auto")
        return "auto" if _is_auto(value) else adapter.validate_python(value)

    return PlainValidator(read)


def _read_path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("must be a path")
    return os.fspath(value)


Text = Annotated[str, Field(min_length=1, max_length=1000)]
Whole = Annotated[int, BeforeValidator(_read_number), Field(ge=0, le=10**18)]
Count = Annotated[int, BeforeValidator(_read_number), Field(ge=1, le=10**18)]
Real = Annotated[float, BeforeValidator(_read_number), Field(allow_inf_nan=False)]
Positive = Annotated[Real, Field(gt=0)]
PathText = Annotated[Text, BeforeValidator(_read_path)]
Intensity = Annotated[
    Fraction | Literal["natural", "free"],
    PlainValidator(_read_intensity),
    PlainSerializer(_write_intensity),
]

ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
# A value that may also be `auto`, which is None in code.
Auto = Annotated[
    T | None,
    BeforeValidator(lambda value: None if _is_auto(value) else value),
    PlainSerializer(lambda value: "auto" if value is None else value),
]

_NUMBER: TypeAdapter[float] = TypeAdapter(Real)
_POINTS = TypeAdapter(list[tuple[Whole, Real]])


@dataclass(frozen=True)
class Schedule:
    """A value by env step: linear between its points, and constant before and after them."""

    steps: tuple[int, ...]
    values: tuple[float, ...]

    @classmethod
    def constant(cls, value: float) -> "Schedule":
        return cls((0,), (value,))

    def at(self, step: int) -> float:
        after = bisect_right(self.steps, step)
        if after in (0, len(self.steps)):
            return self.values[max(0, after - 1)]
        start, end = self.steps[after - 1 : after + 1]
        first, last = self.values[after - 1 : after + 1]
        return first + (last - first) * (step - start) / (end - start)


def _read_schedule(
    value: Any, allowed: Callable[[tuple[float, ...]], bool], number: str
) -> Schedule:
    wanted = f"must be {number}, or a schedule of them like [[0, 0.1], [10000, 0.01]]"
    try:
        if isinstance(value, list | tuple) and 0 < len(value) <= _MOST_POINTS:
            steps, values = zip(*_POINTS.validate_python(value), strict=True)
            schedule = Schedule(steps, values)
        else:
            schedule = Schedule.constant(_NUMBER.validate_python(value))
    except ValidationError:
        raise ValueError(wanted) from None
    if any(later <= earlier for earlier, later in pairwise(schedule.steps)):
        raise ValueError("the steps of a schedule must rise; each point is [step, value]")
    if not allowed(schedule.values):
        raise ValueError(wanted)
    return schedule


def _rate(value: Any) -> Schedule:
    # It may pass through 0, but one that stays there would train nothing.
    return _read_schedule(
        value, lambda values: min(values) >= 0 and any(values), "a number greater than 0"
    )


def _share(value: Any) -> Schedule:
    return _read_schedule(
        value, lambda values: 0 <= min(values) <= max(values) <= 1, "a number from 0 to 1"
    )


def _coefficient(value: Any) -> Schedule:
    return _read_schedule(value, lambda values: min(values) >= 0, "a number, 0 or greater")


def _write_schedule(schedule: Schedule | None, unset: str | None = None) -> Any:
    if schedule is None:
        return unset
    if schedule.steps == (0,):
        return schedule.values[0]
    return [list(point) for point in zip(schedule.steps, schedule.values, strict=True)]


_WRITE = PlainSerializer(_write_schedule)
_WRITE_OR_AUTO = PlainSerializer(lambda schedule: _write_schedule(schedule, unset="auto"))

# Settings that take a number or a schedule.
Rate = Annotated[Schedule, PlainValidator(_rate), _WRITE]
OptionalRate = Annotated[
    Schedule | None, PlainValidator(lambda value: None if value is None else _rate(value)), _WRITE
]
AutoRate = Annotated[
    Schedule | None,
    PlainValidator(lambda value: None if value is None or _is_auto(value) else _rate(value)),
    _WRITE_OR_AUTO,
]
Coefficient = Annotated[Schedule, PlainValidator(_coefficient), _WRITE]
Share = Annotated[Schedule, PlainValidator(_share), _WRITE]
AutoShare = Annotated[
    Schedule | None,
    PlainValidator(lambda value: None if value is None or _is_auto(value) else _share(value)),
    _WRITE_OR_AUTO,
]
