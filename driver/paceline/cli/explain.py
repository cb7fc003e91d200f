"""Settings in plain words."""

import json
from collections.abc import Iterator

from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_core.settings.hints import aliases_of
from paceline_core.settings.resolved import groups_of


def describe_settings(algorithm: str) -> Iterator[tuple[str, str, str]]:
    """The key, default and meaning of each setting that an algorithm takes."""
    aliases = aliases_of(algorithm)
    yield "algorithm", "required", "The algorithm, in any letter case; or your own `module:Class`."
    yield "base_algorithm", "null", "For your own class: the algorithm whose settings it takes."
    for group in groups_of(algorithm).values():
        defaults = group.model_construct().model_dump(mode="json")
        defaults |= ALGORITHMS[algorithm].defaults
        for key, field in group.model_fields.items():
            meaning = " ".join((field.description or "").split())
            if others := [f"`{alias}`" for alias, meant in aliases.items() if meant == key]:
                meaning += f" Also accepted: {', '.join(others)}."
            default = None if field.default_factory else defaults.get(key, "required")
            yield key, default if isinstance(default, str) else json.dumps(default), meaning
