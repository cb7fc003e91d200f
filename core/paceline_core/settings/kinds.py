"""Which settings hold text, so that a YAML reader does not turn `007` or `1.10` into a number."""

import functools
from enum import Enum, auto
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_core.settings.resolved import groups_of


class Kind(Enum):
    TEXT = auto()  # whatever it looks like: 007, 1.10 or true
    TEXTS = auto()  # a list of those, or a single one
    KEYWORDS = auto()  # a mapping for the user's code, whose types Paceline cannot know
    TYPED = auto()  # any other: its own validation reads it


def kind_of(key: object) -> Kind:
    return _kinds().get(key, Kind.TYPED)


@functools.cache
def _kinds() -> dict[object, Kind]:
    groups = {group for name in ALGORITHMS for group in groups_of(name).values()}
    return {key: _kind(info.annotation) for g in groups for key, info in g.model_fields.items()}


def _kind(annotation: Any) -> Kind:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return _kind(arguments[0])
    if origin is tuple and _kind(arguments[0]) is Kind.TEXT:
        return Kind.TEXTS
    if origin is dict and arguments[1] is Any:
        return Kind.KEYWORDS
    return Kind.TEXT if annotation is str else Kind.TYPED
