"""A run's settings as TensorBoard and the trackers get them: flat, and without secrets."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from paceline.system.printable import printable
from paceline_core.settings.groups import TlsSettings
from paceline_core.settings.resolved import Settings
from paceline_core.settings.values import is_code_name

Hyperparameters = dict[str, bool | int | float | str | None]

HIDDEN = "(hidden)"

_LEFT_OUT = {*TlsSettings.model_fields, "ray_address", "ray_runtime_env", "metrics_host"}
_SECRET = re.compile(
    r"secret|passw|passphrase|credential|api.?key|cookie|bearer|authoriz|licen[cs]e|login"
    r"|(key|token|auth|pwd)(?![a-z])|(?<![a-z])(pass|pw|pin)(?![a-z])",
    re.IGNORECASE,
)
_SHORT_WORD = re.compile(r"[\w.+-]{0,15}")  # too short for a generated key, and no URL
_LONGEST_TEXT = 500
_LARGEST_NUMBER = 2**63


def hyperparameters(settings: Settings) -> Hyperparameters:
    """Entries of mappings get dotted names, such as `env_config.g`, and lists become text."""
    shown = {
        key: value if key == "policies" else _cleaned(value)  # which holds only names of agents
        for key, value in settings.flat().items()
        if key not in _LEFT_OUT
    }
    return dict(_flattened(shown))


def _cleaned(value: Any, is_free: bool = False) -> Any:
    """What is in a mapping `is_free`: it goes to the user's code, and may be anything."""
    if isinstance(value, Mapping):
        return {
            str(key): HIDDEN if _is_secret(key) else _cleaned(each, is_free=True)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        if is_free and any(isinstance(each, str) and _is_secret(each) for each in value):
            return HIDDEN  # as in [--password, abc]
        return [_cleaned(each, is_free) for each in value]
    if value is None or isinstance(value, int | float):
        return value
    return HIDDEN if is_free and not _SHORT_WORD.fullmatch(str(value)) else str(value)


def _is_secret(name: Any) -> bool:
    is_class = is_code_name(name) and str(name).rpartition(":")[2][:1].isupper()  # a wrapper
    return not is_class and bool(_SECRET.search(re.sub(r"([a-z])([A-Z])", r"\1_\2", str(name))))


def _flattened(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        name = printable(prefix + key)
        if isinstance(value, dict):
            yield from _flattened(value, f"{name}.")
        elif value is None or (isinstance(value, int | float) and abs(value) < _LARGEST_NUMBER):
            yield name, value
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield name, printable(text)[:_LONGEST_TEXT]
