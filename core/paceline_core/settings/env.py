"""The settings that say which env to make, and how."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Annotated, Any

import gymnasium
from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from paceline_core.settings.groups import Group, Keywords
from paceline_core.settings.values import (
    ANY_CASE,
    Auto,
    Text,
    Whole,
    is_code_name,
    read_code,
    read_list,
    read_mapping,
)
from paceline_core.spaces.images import ChannelsSetting

WrapperEntry = str | dict[str, dict[str, Any]]  # a name, alone or with its keywords

EXTERNAL = "external"  # the `env` of a run that simulators connect to

_MOST_WRAPPERS = 100


def wrapper_parts(entry: WrapperEntry) -> tuple[str, dict[str, Any]]:
    """An entry's `module:Class`, and its keywords."""
    return (entry, {}) if isinstance(entry, str) else next(iter(entry.items()))


def read_wrappers(value: Any) -> list[WrapperEntry]:
    """`env_wrappers` as it is stored. Raises `ValueError` if it has another form."""
    if len(entries := read_list(value)) > _MOST_WRAPPERS:
        raise ValueError(f"may have {_MOST_WRAPPERS} entries at most")
    return [_read_wrapper(entry, place) for place, entry in enumerate(entries, 1)]


def _read_wrapper(entry: Any, place: int) -> WrapperEntry:
    has_keywords = isinstance(entry, Mapping) and len(entry) == 1
    code, keywords = next(iter(entry.items())) if has_keywords else (entry, None)
    name, keywords = read_code(code), read_mapping(keywords)
    are_keywords = isinstance(keywords, Mapping) and all(isinstance(key, str) for key in keywords)
    if is_code_name(name) and are_keywords:
        return {name: dict(keywords)} if keywords else name
    problem = f"entry {place} must be module:Class or {{module:Class: {{keyword: value}}}}"
    if isinstance(name, str) and is_code_name(meant := ":".join(name.rsplit(".", 1))):
        problem += f"; write {meant}"
    elif isinstance(name, str) and hasattr(gymnasium.wrappers, name):
        problem += f"; write gymnasium.wrappers:{name}"
    raise ValueError(problem)


class EnvSettings(Group):
    env: Text
    """A gymnasium id, `module:Id-v0` or `module:ClassOrFactory`, which may make a PettingZoo env.
    The module may be in the current directory. From Python, also a class or a function. With
    `external`, simulators connect to the run."""

    env_config: Keywords = {}
    """Keyword arguments for the env. An env that takes a `config` gets them as one dict."""

    env_wrappers: Annotated[list[WrapperEntry], PlainValidator(read_wrappers)] = []
    """Wrappers for the env, innermost first: each `module:Class`, or `{module:Class: {keyword:
    value}}`. From Python, also classes and functions that take the env."""

    env_options: Keywords = {}
    """The `options` of every `reset`. A vector env that resets by itself is then not used whole."""

    info_keys: Annotated[tuple[Text, ...], BeforeValidator(read_list), Field(max_length=100)] = ()
    """Keys of an episode's last `info`, such as `is_success` or the path `episode.r`, whose recent
    means are reported as `info_KEY_mean`."""

    image_channels: Annotated[ChannelsSetting, ANY_CASE] = "auto"
    """Whether images have their channels `first` or `last`; or that for each, as in `{obs/map:
    last}`. `auto` is last if that axis is the shortest of the three, or if only the other two are
    equal."""

    external_host: Text = "127.0.0.1"
    """The address on which workers listen for simulators. `0.0.0.0` lets other machines connect."""

    external_port: Annotated[Whole, Field(le=65535)] = 0
    """The port on which the first worker listens for simulators; each further one has the next. 0
    takes free ones, which `run.json` names."""

    external_tls: Auto[bool] = None
    """Encrypts the simulators' streams, with `tls_certificate` or else a certificate that is drawn
    for the run. `auto` does so with a `tls_certificate`, or if `external_host` is not loopback."""

    @property
    def is_external(self) -> bool:
        return self.env == EXTERNAL

    @property
    def code_names(self) -> list[str]:
        """The env's name, and its wrappers'."""
        return [self.env, *(wrapper_parts(entry)[0] for entry in self.env_wrappers)]

    @field_validator("image_channels", mode="wrap")
    @classmethod
    def _one_fault(cls, value: Any, read: ValidatorFunctionWrapHandler) -> Any:
        try:
            return read(value or "auto")
        except ValidationError:
            raise ValueError("must be auto, first, last, or like {obs/map: last}") from None

    @field_validator("env", mode="before")
    @classmethod
    def _as_name(cls, value: Any) -> Any:
        is_pettingzoos = any(k.__module__.startswith("pettingzoo.") for k in type(value).__mro__)
        if is_pettingzoos or isinstance(value, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise ValueError("each worker makes its own envs, so give a function that makes one")
        if isinstance(value, ModuleType):
            raise ValueError("is a module; give its function that makes an env, as parallel_env")
        return read_code(value)

    @field_validator("external_host", check_fields=False)
    @classmethod
    def _bare(cls, host: str) -> str:
        return host.removeprefix("[").removesuffix("]")

    @field_validator("info_keys")
    @classmethod
    def _each_once(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(keys))


def are_same_wrappers(
    old: EnvSettings, new: EnvSettings, is_same: Callable[[str, str], bool]
) -> bool:
    """Whether they have the same keywords, and names that `is_same` takes for the same code."""
    pairs = zip(
        map(wrapper_parts, old.env_wrappers), map(wrapper_parts, new.env_wrappers), strict=True
    )
    return len(old.env_wrappers) == len(new.env_wrappers) and all(
        keywords == new_keywords and is_same(name, new_name)
        for (name, keywords), (new_name, new_keywords) in pairs
    )
