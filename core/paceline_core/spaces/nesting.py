"""How Dicts and Tuples arrange the leaves of a space."""

from collections.abc import Iterator, Mapping
from typing import Any

from paceline_core.errors import BadValueError
from paceline_core.spaces.leaves import PlainData


class Branch(PlainData):
    """A Dict or a Tuple. A part that is text is a leaf's name."""

    keys: tuple[str | int, ...] | None  # None for a Tuple
    parts: tuple["Branch | str", ...]


def leaves_of(branch: Branch, value: Any) -> Iterator[tuple[str, Any]]:
    for key, part in zip(branch.keys or range(len(branch.parts)), branch.parts, strict=True):
        try:
            inner = value[key]
        except (LookupError, TypeError):
            raise BadValueError(f"the obs lacks the part {key!r} that the env declares") from None
        yield from leaves_of(part, inner) if isinstance(part, Branch) else [(part, inner)]


def nested(part: Branch | str, leaves: Mapping[str, Any], prefix: str) -> Any:
    if isinstance(part, str):
        return leaves[prefix + part]
    inner = tuple(nested(each, leaves, prefix) for each in part.parts)
    return inner if part.keys is None else dict(zip(part.keys, inner, strict=True))


def names_in(part: Branch | str) -> list[str]:
    return [part] if isinstance(part, str) else [n for each in part.parts for n in names_in(each)]
