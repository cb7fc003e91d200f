"""Tells RLlib's experiment files and RL Zoo's hyperparameters from Paceline's own configs."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from paceline_core.settings.resolve import is_setting


class Library(StrEnum):
    RLLIB = "RLlib"
    ZOO = "RL Zoo"


def library_of(entry: Any) -> Library | None:
    """Whose entry this is: an experiment without its name, or the hyperparameters of one env."""
    if not isinstance(entry, Mapping):
        return None
    if "run" in entry and entry.keys() & {"config", "stop"}:
        return Library.RLLIB
    if "run" in entry and "env" in entry and "algorithm" not in entry:
        return Library.RLLIB
    if "policy" in entry and "n_timesteps" in entry:
        return Library.ZOO
    if str(entry.get("policy")).endswith("Policy") and not entry.keys() & {"algorithm", "env"}:
        return Library.ZOO
    return None


def library_of_file(loaded: Mapping[Any, Any]) -> Library | None:
    """Whose file this is, whether it holds one bare entry or several by name."""
    named = (value for key, value in loaded.items() if not is_setting(str(key)))
    return library_of(loaded) or next(filter(None, map(library_of, named)), None)
