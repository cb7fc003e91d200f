"""Where settings come from: presets, YAML and JSON files, mappings, and `key=value` arguments."""

import copy
import functools
import json
import os
import shlex
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from paceline.storage.config_text import (
    LARGE,
    PARSE_ERRORS,
    Reading,
    describe,
    read_json,
    read_older_yaml,
    read_value,
    read_yaml,
    to_yaml,
)
from paceline.storage.foreign import library_of_file
from paceline_core.errors import InputError, fault
from paceline_core.settings.groups import Group
from paceline_core.settings.resolve import SettingsError, resolve
from paceline_core.settings.resolved import Settings

MAX_FILE_BYTES = 256 << 10  # of a file that Paceline did not write

_MAX_OPTIONS_BYTES = 16 << 10
_MAX_NESTING = 200  # pydantic gives up soon after
_LISTS_OF_NAMES = ("callbacks", "info_keys", "demonstrations", "env_wrappers")
_PRESETS = Path(__file__).parents[1] / "presets"

Config = Mapping[str, Any] | str | os.PathLike[str]
G = TypeVar("G", bound=Group)


def presets() -> dict[str, Path]:
    """Each preset's file, by name. Its first line is a comment that describes it."""
    return {path.stem: path for path in sorted(_PRESETS.glob("*.yaml"))}


def settings_from(
    config: Config,
    *overrides: Mapping[str, Any],
    seed: int | None = None,
    faults: Sequence[str] = (),
) -> Settings:
    """The settings of a mapping, a preset or a file. `seed` is used if they name none.

    Raises one `InputError` with their faults and with `faults`, which the caller found earlier.
    """
    if isinstance(config, Mapping):
        _refuse_foreign(config)
    else:
        path = _find(config)
        loaded, own_faults = _load(path, stored=False)
        _refuse_foreign(loaded, path)
        config, faults = {"name": path.stem, **loaded}, [*own_faults, *faults]
    sources = [config, *overrides]
    if seed is not None and ChainMap(*map(dict, reversed(sources))).get("seed") is None:
        sources.append({"seed": seed})
    try:
        settings = resolve(*sources)
    except SettingsError as error:
        raise SettingsError(*faults, *error.faults, rest=error.rest, env=error.env) from None
    if faults:
        raise SettingsError(*faults, rest=settings)
    return _with_plain_env_configs(settings)


def settings_from_arguments(arguments: Sequence[str], seed: int | None = None) -> Settings:
    """The settings of `[PRESET or FILE] [key=value ...]`."""
    config, overrides, faults = split_arguments(arguments)
    return settings_from(config, overrides, seed=seed, faults=faults)


def split_arguments(arguments: Sequence[str]) -> tuple[Config, dict[str, Any], list[str]]:
    """The preset or file, if one comes first; then what `parse_overrides` makes of the rest."""
    config: Config = {}
    if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])):  # noqa: PTH113
        config, *arguments = arguments
    return config, *parse_overrides(arguments)


def parse_overrides(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The values of the sound `key=value` arguments, and the faults of the others."""
    overrides, faults = dict[str, Any](), list[str]()
    for argument in arguments:
        key, equals, text = (part.strip() for part in argument.partition("="))
        if not equals or not key:
            faults.append(f"{argument}: expected key=value")
            continue
        if not text:  # as from a shell variable that is not set
            faults.append(f"{argument}: has no value; write null for none")
            continue
        value, problems = read_value(key, text)
        faults += [fault(key, text, problem) for problem in problems]
        # A later value wins. But whoever repeats one that has entries may mean to add to it.
        if key in overrides and (isinstance(overrides[key], dict) or key in _LISTS_OF_NAMES):
            faults.append(f"{key}: is given twice; put all its entries in one")
        if not problems:
            overrides[key] = value
    return overrides, faults


def read_file(path: Path) -> dict[str, Any]:
    """A YAML or JSON file that Paceline stored. It has no size limit and no ambiguous words."""
    loaded, faults = _load(path, stored=True)
    if faults:
        raise InputError(*faults)
    return loaded


def read_foreign(path: Path) -> tuple[dict[Any, Any], list[str]]:
    """A file of RLlib's or RL Zoo's, as they would read it; and which keys it repeats."""
    return _read(path, read_older_yaml)


def _refuse_foreign(loaded: Mapping[str, Any], path: Path | None = None) -> None:
    if library := library_of_file(loaded):
        # The new name is never the file's own, which the shell would empty.
        source, target = (path, f"{path.stem}-paceline.yaml") if path else ("FILE", "NEW_FILE")
        command = f"paceline import {shlex.quote(str(source))} > {shlex.quote(target)}"
        problem = f"these settings are {library}'s, and several mean something else here"
        how = f"run `{command}`" if path else f"save them as YAML, and run `{command}`"
        raise InputError(f"{path or 'config'}: {problem}; {how}")


def _find(config: str | os.PathLike[str]) -> Path:
    if isinstance(config, str) and config in presets():
        return presets()[config]
    if not (path := Path(config)).exists():
        raise InputError(f"{config}: no such file or preset; presets: {', '.join(presets())}")
    if path.is_dir():
        raise InputError(f"{path}: is a directory; name its config.yaml, or use `paceline resume`")
    if path.suffix.lower() == ".py":
        other = "`paceline import` translates RLlib's and RL Zoo's YAML"
        raise InputError(f"{path}: is Python, and a config is YAML or JSON; {other}")
    return path


def _load(path: Path, stored: bool) -> tuple[dict[str, Any], list[str]]:
    """A file's mapping, and the faults that do not keep it from being read."""
    return _read(path, lambda data: _parse(data, path.suffix.lower(), stored), any_size=stored)


def _read(
    path: Path, parse: Callable[[bytes], Reading], any_size: bool = False
) -> tuple[dict[str, Any], list[str]]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
            if any_size or data.startswith(LARGE.encode()):
                data += file.read()
            elif len(data) > MAX_FILE_BYTES:
                raise ValueError(f"a config may have at most {MAX_FILE_BYTES >> 10} KiB")
        loaded, problems = copy.deepcopy(parse(data))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except PARSE_ERRORS as error:
        raise InputError(f"{path}: {describe(error)}") from error
    if not isinstance(loaded, dict | None):
        raise InputError(f"{path}: expected settings, one `key: value` to a line")
    return loaded or {}, [f"{path}: {problem}" for problem in problems]


@functools.lru_cache(maxsize=8)  # a command reads one file several times, and YAML is slow
def _parse(data: bytes, suffix: str = ".yaml", stored: bool = True) -> Reading:
    body = data.removeprefix(LARGE.encode())
    in_json = suffix == ".json" or (body != data and body.lstrip().startswith(b"{"))
    return read_json(body) if in_json else read_yaml(body, stored)


def _with_plain_env_configs(settings: Settings) -> Settings:
    """Gives the envs just what `config.yaml` will hold, so that the file repeats the run."""
    return replace(
        settings,
        env=_with_plain(settings.env, "env_config", "env_options", "env_wrappers"),
        evaluation=_with_plain(
            settings.evaluation, "evaluation_env_config", "evaluation_env_options"
        ),
        training=_with_plain(settings.training, "algorithm_config"),
        launch=_with_plain(settings.launch, "ray_runtime_env"),
    )


def _with_plain(group: G, *keys: str) -> G:
    for key in filter(functools.partial(getattr, group), keys):
        given = getattr(group, key)
        if _nests_deeper(given, _MAX_NESTING):
            raise InputError(fault(key, given, f"may be nested {_MAX_NESTING} deep at most"))
        try:
            plain = copy.deepcopy(_parse(to_yaml({key: given}).encode()).value[key])
        except PARSE_ERRORS as error:
            problem = "may hold only numbers, text, lists and mappings, which config.yaml can store"
            if key == "env_wrappers":
                problem += "; for other values give a function, as in lambda env: Wrapper(env, f)"
            raise InputError(fault(key, given, problem)) from error
        if key == "env_options" and not _fits_a_permit(plain):
            size = f"{_MAX_OPTIONS_BYTES >> 10} KiB"
            problem = f"must fit {size} of JSON: text keys, finite numbers, dates in quotes"
            raise InputError(fault(key, given, problem))
        group = group.model_copy(update={key: plain})
    return group


def _nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return not levels or any(_nests_deeper(part, levels - 1) for part in parts)


def _fits_a_permit(options: Any) -> bool:
    try:
        text = json.dumps(options, allow_nan=False)
    except PARSE_ERRORS:
        return False
    return len(text) <= _MAX_OPTIONS_BYTES and json.loads(text) == options
