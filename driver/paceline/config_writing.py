"""Writes settings so that they read back the same, as a run's own and as a user's input."""

import io
import json
import math
from collections.abc import Mapping
from types import NoneType
from typing import Any

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from paceline.config_reading import other_meaning

LARGE = "# A large config, as Paceline wrote it. With this first line, it may have any size."

_MOST_SMALL_BYTES = 16 << 10


def to_yaml(mapping: Mapping[str, Any]) -> str:
    """A large one is in JSON if it can be, which is YAML too and is read a hundred times faster."""
    if _is_json(mapping):
        entries = (json.dumps({k: v}, default=np.generic.item)[1:-1] for k, v in mapping.items())
        if len(lines := ",\n".join(entries)) > _MOST_SMALL_BYTES:
            return f"{LARGE}\n{{\n{lines}\n}}\n"
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = 1 << 30  # a folded line may come back with other spaces
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(mapping, stream)
    text = stream.getvalue()
    return f"{LARGE}\n{text}" if len(text) > _MOST_SMALL_BYTES else text


def _is_json(value: Any) -> bool:
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is dict:
        return all(type(key) is str and _is_json(entry) for key, entry in value.items())
    if type(value) in (list, tuple):
        return all(map(_is_json, value))
    return (
        math.isfinite(value) if type(value) is float else type(value) in (str, int, bool, NoneType)
    )


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        quoted = other_meaning(text) or not text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if quoted else None)

    def represent_number(self, number: np.generic) -> Any:
        return self.represent_data(number.item())


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_multi_representer(np.generic, _Representer.represent_number)
