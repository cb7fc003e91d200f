"""Chooses an entry of another library's file, and the algorithm to translate it for."""

import difflib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paceline.cli.importing import rllib, zoo
from paceline.cli.importing.rllib_keys import RUNS
from paceline.storage.config import read_foreign, settings_from
from paceline.storage.foreign import Library, library_of, library_of_file
from paceline_core.errors import InputError, fault
from paceline_core.settings.algorithms.variants import is_atari

_FOR_MANY_ENVS = ("atari", "default")  # of the Zoo's entries
_MOST_NAMES = 60


class Translation(NamedTuple):
    config: dict[str, Any]
    notes: list[str]  # what has no equal, or only a near one


def import_file(path: Path, entry: str | None, algorithm: str | None) -> Translation:
    if path.suffix.lower() == ".py":
        layout = "RLlib's env, run, stop and config, or as an RL Zoo entry"
        raise InputError(
            f"{path}: is Python, which import does not run; write it in YAML as {layout}"
        )
    loaded, notes = read_foreign(path)
    if not (library := library_of_file(loaded)):
        signs = "RLlib experiment (with run and env) and no RL Zoo entry (with policy)"
        raise InputError(f"{path}: holds no {signs}; `paceline plan` checks Paceline's own configs")
    try:
        if library is Library.RLLIB:
            config, more = _from_rllib(loaded, entry, algorithm)
        else:
            config, more = _from_zoo(loaded, entry, algorithm, path.stem)
    except InputError as error:
        raise InputError(*(f"{path}: {line}" for line in error.faults)) from error
    return Translation(config, [*notes, *more, *_refusals(config)])


def _from_rllib(loaded: Mapping[Any, Any], name: str | None, algorithm: str | None) -> Translation:
    if library_of(loaded):
        given = loaded
    else:
        name, given = _chosen(loaded, name)
    notes: list[str] = []
    given = _first_of_grids(given, "", notes)
    run = given.pop("run", None)
    chosen = _algorithm(algorithm, "run", run, RUNS)
    if RUNS.get(str(run).lower()) != RUNS[chosen]:
        notes.append(
            fault("run", run, f"read as RLlib's {chosen.upper()}, with that one's defaults")
        )
    config, more = rllib.translate(given, RUNS[chosen])
    return Translation(config | ({"name": name} if name else {}), notes + more)


def _from_zoo(
    loaded: Mapping[Any, Any], env: str | None, algorithm: str | None, stem: str
) -> Translation:
    chosen, notes = _algorithm(algorithm, "the file's name", stem, zoo.DEFAULTS), []
    shared = "atari" if is_atari(env) and "atari" in loaded else "default"
    if library_of(loaded):
        given = loaded
    elif env and env not in loaded and shared in loaded:  # as the Zoo does
        given = _chosen(loaded, shared)[1]
        close = difflib.get_close_matches(env[:200], map(str, loaded), 1, 0.8)
        hint = f"; did you mean {close[0]}?" if close else ""
        notes.append(fault("--entry", env, f"has no entry of its own, so {shared} is used{hint}"))
    else:
        env, given = _chosen(loaded, env)
    config, more = zoo.translate(given, chosen, None if env in _FOR_MANY_ENVS else env)
    return Translation(config, notes + more)


def _chosen(loaded: Mapping[Any, Any], name: str | None) -> tuple[str, Mapping[Any, Any]]:
    entries = {str(key): value for key, value in loaded.items() if isinstance(value, dict)}
    if stray := [str(key) for key in loaded if str(key) not in entries]:
        raise InputError(f"{stray[0]}: is not an entry; indent it under the one that it belongs to")
    if name is None and len(entries) == 1:
        (name,) = entries
    if name is None or name not in entries:
        problem = "has several entries" if name is None else f"has no entry {name!r}"
        names = ", ".join(list(entries)[:_MOST_NAMES]) + ", ..." * (len(entries) > _MOST_NAMES)
        raise InputError(f"{problem}; give --entry, with one of: {names}")
    return name, entries[name]


def _algorithm(flag: str | None, source: str, named: object, choices: Collection[str]) -> str:
    if (name := str(flag or named).lower()) in choices:
        return name
    listed = ", ".join(choices)
    if flag:
        raise InputError(fault("--algorithm", flag, f"for this file, choose from: {listed}"))
    problem = f"is no algorithm that Paceline has; give --algorithm, with one of: {listed}"
    raise InputError(f"{source}, {named!r}, {problem}")


def _first_of_grids(value: Any, key: str, notes: list[str]) -> Any:
    """Takes the first value of each of Tune's `grid_search`es, at any depth."""
    match value:
        case {"grid_search": [first, *_] as values} if key and len(value) == 1:
            how = "the first is taken; `paceline sweep --grid` tries several"
            notes.append(fault(re.sub(r"^\.(config\.)?", "", key), values, how))
            return _first_of_grids(first, key, notes)
        case dict():
            return {k: _first_of_grids(each, f"{key}.{k}", notes) for k, each in value.items()}
        case list():
            return [_first_of_grids(each, key, notes) for each in value]
    return value


def _refusals(config: Mapping[str, Any]) -> list[str]:
    """Values that the other library takes and Paceline does not. This imports and makes nothing."""
    try:
        settings_from({"env": "any", **config})
    except InputError as error:
        return [f"change this before you train: {line}" for line in error.faults]
    return []
