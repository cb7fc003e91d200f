"""Where settings come from: presets, YAML and JSON files, mappings, and `key=value` arguments."""

import contextlib
import io
import json
import os
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from paceline_core.errors import InputError
from paceline_core.settings.faults import fault
from paceline_core.settings.groups import Group
from paceline_core.settings.resolve import SettingsError, resolve
from paceline_core.settings.resolved import Settings

MAX_FILE_BYTES = 256 << 10

_MAX_OPTIONS_BYTES = 16 << 10
_PRESETS = Path(__file__).parent / "presets"
# Besides YAMLError, the loader lets these out: for a date such as 2026-13-01, a mapping used as a
# key, and brackets nested thousands deep.
_PARSE_ERRORS = (YAMLError, ValueError, TypeError, RecursionError)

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
    """The settings of a mapping, a preset or a file. Raises `InputError`, with `faults` among its.

    `seed` stands in for one that would otherwise be drawn.
    """
    if not isinstance(config, Mapping):
        path = _find(config)
        loaded, duplicates = _load(path)
        config, faults = {"name": path.stem, **loaded}, [*duplicates, *faults]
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
    overrides, faults = {}, []
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key.strip():
            faults.append(f"{argument}: expected key=value")
            continue
        if not text.strip():  # as from a shell variable that is not set
            faults.append(f"{argument}: has no value; write null for none")
            continue
        try:
            # A name or a path is text whatever it looks like: 007, 1.10 or "run #2".
            path = key.strip() in ("init_from", "demonstrations") and not text.startswith("[")
            literal = (path or key.strip() == "name") and text != "null"
            overrides[key.strip()] = text if literal else _yaml().load(text)
        except _PARSE_ERRORS as error:
            faults.append(fault(key, text, f"not a YAML value: {_describe(error)}"))
    return overrides, faults


def read_file(path: Path) -> dict[str, Any]:
    loaded, duplicates = _load(path)
    if duplicates:
        raise InputError(*duplicates)
    return loaded


def _find(config: str | os.PathLike[str]) -> Path:
    path = presets().get(config) if isinstance(config, str) else None
    if path is None and not Path(config).exists():
        raise InputError(f"{config}: no such file or preset; presets: {', '.join(presets())}")
    path = path or Path(config)
    if path.is_dir():
        raise InputError(f"{path}: is a directory; name its config.yaml, or use `paceline resume`")
    return path


def _load(path: Path) -> tuple[dict[str, Any], list[str]]:
    """A file's mapping, and a fault for each key that it repeats."""
    repeated: list[str] = []

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        counts = Counter(key for key, _ in pairs)
        repeated.extend(f'found duplicate key "{key}"' for key in counts if counts[key] > 1)
        return dict(pairs)

    class Noting(SafeConstructor):
        def check_mapping_key(
            self, node: Any, key_node: Any, mapping: Any, key: Any, value: Any
        ) -> bool:
            if key in mapping:
                repeated.append(f'line {key_node.start_mark.line + 1}: found duplicate key "{key}"')
            return True

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"a config may have at most {MAX_FILE_BYTES >> 10} KiB")
        if path.suffix.lower() == ".json":
            loaded = json.loads(data, object_pairs_hook=as_dict)
        else:
            yaml = _yaml()
            yaml.Constructor = Noting
            loaded = yaml.load(data)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except _PARSE_ERRORS as error:
        raise InputError(f"{path}: {_describe(error)}") from error
    if not isinstance(loaded, dict | None):
        raise InputError(f"{path}: expected settings, one `key: value` to a line")
    return loaded or {}, [f"{path}: {line}; keep one of them" for line in repeated]


def to_yaml(mapping: Mapping[str, Any]) -> str:
    text = io.StringIO()
    _yaml().dump(mapping, text)
    return text.getvalue()


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2, in which 1e-3 is a number and `no` is not false
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.add_multi_representer(
        np.generic, lambda representer, number: representer.represent_data(number.item())
    )
    return yaml


def _with_plain_env_configs(settings: Settings) -> Settings:
    """Gives the envs just what `config.yaml` will hold, so that the file repeats the run."""
    return replace(
        settings,
        env=_with_plain(settings.env, "env_config", "env_options"),
        evaluation=_with_plain(
            settings.evaluation, "evaluation_env_config", "evaluation_env_options"
        ),
        launch=_with_plain(settings.launch, "ray_runtime_env"),
    )


def _with_plain(group: G, *keys: str) -> G:
    for key in keys:
        given = getattr(group, key)
        try:
            group = group.model_copy(update={key: (plain := _yaml().load(to_yaml(given)))})
        except _PARSE_ERRORS as error:
            problem = "may hold only numbers, text, lists and mappings, which config.yaml can store"
            raise InputError(fault(key, given, problem)) from error
        if key == "env_options" and not _fits_a_permit(plain):
            problem = f"must fit {_MAX_OPTIONS_BYTES >> 10} KiB of JSON: text keys, finite numbers"
            raise InputError(fault(key, given, problem))
    return group


def _fits_a_permit(options: Any) -> bool:
    text = ""
    with contextlib.suppress(*_PARSE_ERRORS):
        # Piece by piece, since YAML's aliases can stand for far more than they take.
        for piece in json.JSONEncoder(allow_nan=False).iterencode(options):
            if len(text := text + piece) > _MAX_OPTIONS_BYTES:
                return False
        return bool(json.loads(text) == options)
    return False


def _describe(error: Exception) -> str:
    if isinstance(error, MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return " ".join(str(error).split())
