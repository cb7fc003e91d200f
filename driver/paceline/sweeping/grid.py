"""From `--grid key=a,b` to combinations of values, each with a name for its directory."""

import itertools
import math
import re
import reprlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from paceline.changes import as_typed
from paceline.config_reading import PARSE_ERRORS, describe, read_values
from paceline_core.errors import InputError

MAX_RUNS = 1000

_LONGEST_NAME = 120

Point = dict[str, Any]


def read_grid(axes: Sequence[str]) -> list[Point]:
    """The first axis changes slowest, but seeds slower still: an unfinished sweep has all else."""
    values: dict[str, list[Any]] = {}
    faults = []
    for axis in axes:
        key, _, text = (part.strip() for part in axis.partition("="))
        try:
            own, problems = read_values(key, text)
        except PARSE_ERRORS as error:
            own, problems = [], [f"expected key=a,b,...: {describe(error)}"]
        if key == "name":
            problems = ["each run is named for its values"]
        elif not (problems or (key and own)):
            problems = ["expected key=a,b,..."]
        if problems:
            faults += [f"--grid {reprlib.repr(axis)}: {why}" for why in problems]
        elif key in values:
            faults.append(f"--grid {key}: is given twice; list all its values once")
        else:
            values[key] = own
    if faults:
        raise InputError(*faults)
    if (count := math.prod(map(len, values.values()))) > MAX_RUNS:
        raise InputError(f"--grid: makes {count:,} runs, and a sweep has {MAX_RUNS:,} at most")
    order = sorted(values, key=lambda key: key != "seed")
    combinations = itertools.product(*(values[key] for key in order))
    points = (dict(zip(order, each, strict=True)) for each in combinations)
    return [{key: point[key] for key in values} for point in points]


def label_of(point: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={as_text(value)}" for key, value in point.items())


def as_text(value: Any) -> str:
    """The same for 1000, 1000.0 and 1e3."""
    whole = isinstance(value, float) and value.is_integer()
    return as_typed(int(value) if whole else value)


def directory_name(point: Mapping[str, Any]) -> str:
    """Whatever the order of the axes. A checksum stands in for what a name cannot hold."""
    label = label_of(dict(sorted(point.items())))
    safe = re.sub(r"[^\w.,=+-]+", "_", label, flags=re.ASCII)[:_LONGEST_NAME]
    return safe if safe == label else f"{safe}-{zlib.crc32(ascii(label).encode()):08x}"
