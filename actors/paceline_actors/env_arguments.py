"""How an env's class or factory is called: with keywords, or with one dict as in RLlib."""

import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

_CONFIG_NAME = re.compile(r"(env_)?(config|conf|cfg|context|ctx)|_")


class EnvContext(dict[str, Any]):
    """`env_config`, with the env's place in the run as attributes."""

    worker_index: int
    env_index: int
    vector_index: int  # RLlib's name for `env_index`


def arguments_for(
    factory: Callable[..., Any],
    config: dict[str, Any],
    worker_index: int,
    env_index: int,
    registered: Collection[str] = (),
) -> dict[str, Any]:
    """Its keyword arguments, beside those that it was `registered` with."""
    declared = inspect.signature(factory).parameters
    place = {"worker_index": worker_index, "env_index": env_index}
    wanted = {key: index for key, index in place.items() if key in declared}
    first = next((name for name in declared if name not in place), "")
    takes_a_dict = _CONFIG_NAME.fullmatch(first) and not _is_variadic(declared[first])
    if not takes_a_dict or first in registered:
        return wanted | config
    needs_it = declared[first].default is inspect.Parameter.empty and first not in config
    if config and config.keys() <= declared.keys() and not needs_it:
        return wanted | config
    context = EnvContext(config)
    vars(context).update(place, vector_index=env_index)
    return wanted | {first: context}


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
