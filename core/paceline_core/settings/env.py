"""The settings that say which env to make, and how."""

from typing import Annotated, Any

import gymnasium
from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from paceline_core.settings.groups import Group, Keywords
from paceline_core.settings.values import ANY_CASE, Text, read_code, read_list
from paceline_core.spaces.images import ChannelsSetting


class EnvSettings(Group):
    env: Text
    """A gymnasium id, `module:Id-v0` or `module:ClassOrFactory`. The module may be in the current
    directory. From Python, also a class or a function."""

    env_config: Keywords = {}
    """Keyword arguments for the env. An env that takes a `config` gets them as one dict."""

    env_options: Keywords = {}
    """The `options` of every `reset`. If any are given, the env's vector form is not used."""

    info_keys: Annotated[tuple[Text, ...], BeforeValidator(read_list), Field(max_length=100)] = ()
    """Keys of an episode's last `info`, such as `is_success`, whose recent means are reported as
    `info_KEY_mean`."""

    image_channels: Annotated[ChannelsSetting, ANY_CASE] = "auto"
    """Whether images have their channels `first` or `last`; or that for each, as in `{obs/map:
    last}`. `auto` is last if that axis is the shortest of the three, or if only the other two are
    equal."""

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
        if isinstance(value, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise ValueError("each worker makes its own envs, so give a function that makes one")
        return read_code(value)

    @field_validator("info_keys")
    @classmethod
    def _each_once(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(keys))
