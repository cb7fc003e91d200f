"""Settings that change as steps are sampled."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, TypeAdapter, ValidationError

from paceline_core.settings.values import Real, Whole

_MOST_POINTS = 10_000
_NUMBER: TypeAdapter[float] = TypeAdapter(Real)
_POINTS = TypeAdapter(list[tuple[Whole, Real]])


@dataclass(frozen=True)
class Schedule:
    """Linear between its points, and level before the first and after the last."""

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


def _read(value: Any, allowed: Callable[[tuple[float, ...]], bool], number: str) -> Schedule:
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
    return _read(value, lambda values: min(values) >= 0 and any(values), "a number greater than 0")


def _share(value: Any) -> Schedule:
    return _read(value, lambda values: 0 <= min(values) <= max(values) <= 1, "a number from 0 to 1")


def _rate_or_none(value: Any) -> Schedule | None:
    return None if value is None else _rate(value)


def _coefficient(value: Any) -> Schedule:
    return _read(value, lambda values: min(values) >= 0, "a number, 0 or greater")


def _auto_share(value: Any) -> Schedule | None:
    auto = value is None or (isinstance(value, str) and value.lower() == "auto")
    return None if auto else _share(value)


def _write(schedule: Schedule | None, unset: str | None = None) -> Any:
    if schedule is None:
        return unset
    if schedule.steps == (0,):
        return schedule.values[0]
    return [list(point) for point in zip(schedule.steps, schedule.values, strict=True)]


_WRITE = PlainSerializer(_write)
_WRITE_AUTO = PlainSerializer(lambda schedule: _write(schedule, unset="auto"))

Rate = Annotated[Schedule, PlainValidator(_rate), _WRITE]
OptionalRate = Annotated[Schedule | None, PlainValidator(_rate_or_none), _WRITE]
Coefficient = Annotated[Schedule, PlainValidator(_coefficient), _WRITE]
Share = Annotated[Schedule, PlainValidator(_share), _WRITE]
AutoShare = Annotated[Schedule | None, PlainValidator(_auto_share), _WRITE_AUTO]
