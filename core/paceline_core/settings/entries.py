"""Dotted keys, such as `env_config.g`, which set one entry of a mapping and keep the others."""

from collections.abc import Mapping, Sequence
from typing import Any

from paceline_core.errors import fault
from paceline_core.settings.kinds import Kind, kind_of

_MOST_LEVELS = 100


def path_of(key: object) -> list[str]:
    """A mapping's setting and the keys that lead to the entry. Empty for any other key."""
    setting, dot, rest = str(key).partition(".")
    if dot and kind_of(setting) is Kind.KEYWORDS:
        return [setting, *rest.split(".")]
    # These are flat, and a name such as node:10.0.0.1 has dots of its own.
    return [setting, rest] if dot and setting.endswith("_resources") else []


def with_whole_mappings(
    sources: Sequence[Mapping[str, Any]],
) -> tuple[list[dict[str, Any]], list[str]]:
    """The sources, each with the mappings that its dotted keys stand for; and any faults."""
    whole, faults, latest = [], [], dict[str, Any]()
    for source in sources:
        own = {key: value for key, value in source.items() if not path_of(key)}
        latest |= own
        for key in filter(path_of, source):
            path = path_of(key)
            try:
                if "" in path or len(path) > _MOST_LEVELS:
                    raise ValueError(f"expected a key like {path[0]}.NAME")
                latest = _with_entry(latest, path, source[key])
                own[path[0]] = latest[path[0]]
            except ValueError as error:
                faults.append(fault(key, source[key], str(error)))
        whole.append(own)
    return whole, faults


def _with_entry(mapping: Mapping[Any, Any], path: Sequence[str], value: Any) -> dict[Any, Any]:
    """A copy. A key that is there already is found by its text, also if it is 1 or "a.b"."""
    keys = {str(key): key for key in mapping}
    length = next((n for n in range(len(path), 1, -1) if ".".join(path[:n]) in keys), 1)
    name = ".".join(path[:length])
    key = keys.get(name, name)
    if rest := path[length:]:
        if not isinstance(inner := mapping.get(key), Mapping | None):
            raise ValueError(f"{name} is not a mapping, so it has no entry {rest[0]}")
        value = _with_entry(inner or {}, rest, value)
    return {**mapping, key: value}
