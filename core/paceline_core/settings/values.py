"""The kinds of value that settings take, read as people write them."""

import math
import os
import re
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from paceline_core.user_code import name_of

_RATIO = re.compile(r"\s*(\d{1,18})\s*/\s*([1-9]\d{0,17})\s*")


def read_number(value: Any) -> Any:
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


def _intensity(value: Any) -> Fraction | Literal["natural", "free"]:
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
            exact = Fraction(repr(float(str(read_number(value)))))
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
    """Null is an empty one."""
    return {} if value is None else value


def read_code(value: Any) -> Any:
    """From Python, a class or a function may stand for its name."""
    return name_of(value) if callable(value) else value


def read_list(value: Any) -> Any:
    """Null is an empty one, and a single entry needs no brackets."""
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def is_code_name(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[\w.]+:[\w.<>]+", value))


def _auto_as_none(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() == "auto" else value


def _read_path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("must be a path")
    return os.fspath(value)


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(read_number), Field(ge=0, le=10**18)]
Count = Annotated[int, BeforeValidator(read_number), Field(ge=1, le=10**18)]
Real = Annotated[float, BeforeValidator(read_number), Field(allow_inf_nan=False)]
Positive = Annotated[Real, Field(gt=0)]
Text = Annotated[str, Field(min_length=1, max_length=1000)]
PathText = Annotated[Text, BeforeValidator(_read_path)]
Intensity = Annotated[
    Fraction | Literal["natural", "free"],
    PlainValidator(_intensity),
    PlainSerializer(_write_intensity),
]

# Marks for `Annotated`. `auto` is None in code.
READ_AUTO = BeforeValidator(_auto_as_none)
WRITE_AUTO = PlainSerializer(lambda value: "auto" if value is None else value)
ANY_CASE = BeforeValidator(_lower)
