"""Another library's hidden layers, which may differ in more ways than Paceline's can."""

import re
from typing import Any, NamedTuple

from paceline.cli.importing.entry import Entry

_ACTIVATIONS = {"relu": "relu", "tanh": "tanh", "elu": "elu", "silu": "silu", "swish": "silu"}


class Layers(NamedTuple):
    sizes: list[Any]
    activation_key: str  # of the entry


def network_settings(
    entry: Entry, actor: list[Layers], critic: list[Layers] | None = None
) -> dict[str, Any]:
    """One activation serves all layers here, and it is that of the first."""
    sizes = [size for part in actor for size in part.sizes]
    config: dict[str, Any] = {"hidden_sizes": sizes}
    if critic and (own := [size for part in critic for size in part.sizes]) != sizes:
        config["critic_hidden_sizes"] = own
    keys = [part.activation_key for part in actor + (critic or []) if part.sizes]
    for key in dict.fromkeys(keys):
        named = _ACTIVATIONS.get(re.sub(r"^(th\.|torch\.)?nn\.", "", str(entry[key])).lower())
        chosen = config.setdefault("activation", named or "relu")
        if not named:
            entry.note(key, f"it has no equal here, and {chosen} stands in")
        elif named != chosen:
            entry.note(key, f"all hidden layers are {chosen} here")
    return config
