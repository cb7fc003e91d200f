"""The base classes of every algorithm's settings."""

import contextlib
import json
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from paceline_core.data.returns import RunningReturns
from paceline_core.policy.spec import BUILT_IN_ENCODERS, FLAT, Activation, PolicySpec, Recurrent
from paceline_core.settings.groups import Group, Keywords
from paceline_core.settings.values import (
    ANY_CASE,
    Auto,
    AutoRate,
    Count,
    Positive,
    Rate,
    Real,
    Schedule,
    Text,
    is_code_name,
    read_code,
)
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.images import image_of

_FILTERS = {"none": "NoFilter", "nofilter": "NoFilter", "meanstdfilter": "MeanStdFilter"}
_MOST_NESTING = 20

Layers = Annotated[tuple[Annotated[Count, Field(le=65_536)], ...], Field(max_length=100)]


def _read_switch(value: Any) -> Any:
    if isinstance(value, str) and value.isalpha():  # yes, off and so on, as any switch reads them
        with contextlib.suppress(ValidationError):
            value = TypeAdapter(bool).validate_python(value)
    return (1 if value else None) if isinstance(value, bool) else value


def _as_json_holds(value: Any, levels: int = _MOST_NESTING) -> Any:
    """A policy stores it as JSON, and every role must see the same."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if levels and isinstance(value, list | tuple):
        return [_as_json_holds(part, levels - 1) for part in value]
    if levels and isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_json_holds(part, levels - 1) for key, part in value.items()}
    if isinstance(value, str | int | float | None):
        return json.loads(json.dumps(value))  # an enum's member becomes its value
    raise ValueError(
        "may hold only numbers, text, lists and mappings with text keys, which a policy can "
        f"store, nested {_MOST_NESTING} deep at most; for a class, give a name that your encoder "
        "looks up"
    )


class Exploration(NamedTuple):
    """The epsilon or noise that workers add to a greedy policy."""

    key: str  # of its setting, under which the run reports it
    level: Schedule
    spread: float = 0.0  # as `exploration_spread`


class AlgorithmSettings(Group):
    """The settings that every algorithm has, and the two methods that each must write."""

    hidden_sizes: Layers = (256, 256)
    """The hidden layers of each network, after the encoder and any memory."""

    activation: Annotated[Activation, ANY_CASE] = "relu"
    """The function after each hidden layer, of critics too: `relu`, `tanh`, `elu` or `silu`. An
    encoder keeps its own."""

    layer_norm: bool = False
    """Puts a layer norm before the activation of each hidden layer, of critics too."""

    encoder: Text = "auto"
    """The network that reads images: `nature` (the same as `auto`), `small`, `impala`, or `flat`
    for none. Your own `module:Class` reads the whole observation."""

    encoder_config: Keywords = {}
    """Keyword arguments for your own `encoder`, which gets them after the space. The policy stores
    them."""

    frame_stack: Annotated[Count, Field(le=1000)] = 1
    """How many of the latest observations the policy sees. For Atari the default is 4."""

    clip_rewards: Annotated[Positive | None, BeforeValidator(_read_switch)] = None
    """Clips each reward to plus or minus this, for training only. True is 1, the default for Atari.
    False or null is no limit."""

    observation_filter: Annotated[
        Literal["NoFilter", "MeanStdFilter"],
        BeforeValidator(lambda name: _FILTERS.get(str(name).lower(), name)),
    ] = "NoFilter"
    """`MeanStdFilter` standardises Box observations, except images, by their running mean and
    standard deviation. Stored steps stay raw."""

    gamma: Annotated[Real, Field(ge=0, le=1)] = 0.99
    """The discount factor."""

    lr: Rate = Schedule.constant(3e-4)
    """Adam's learning rate. May be a schedule: `[[step, value], ...]`."""

    grad_clip: Positive | None = None
    """The largest gradient norm that an optimiser step may use. Null is no limit."""

    algorithm_config: Keywords = {}
    """Settings for your own `algorithm`, which finds them as `self.config`."""

    @field_validator("encoder", mode="before")
    @classmethod
    def _known_encoder(cls, value: Any) -> Any:
        if is_code_name(name := read_code(value)):
            return name
        if (name := str(name or "auto").lower()) not in ("auto", *BUILT_IN_ENCODERS):
            raise ValueError(f"must be auto, {', '.join(BUILT_IN_ENCODERS)} or module:Class")
        return name

    @field_validator("encoder_config")
    @classmethod
    def _for_an_own_encoder(cls, config: dict[str, Any], info: ValidationInfo) -> Any:
        if config and "encoder" in info.data and not is_code_name(info.data["encoder"]):
            raise ValueError("has no effect unless encoder is your own, given as module:Class")
        return _as_json_holds(config)

    @property
    def update_schedules(self) -> dict[str, Schedule]:
        """The settings that an update reads at the step that earned it."""
        return {"lr": self.lr}

    @property
    def exploration(self) -> Exploration | None:
        """None for a policy that explores by itself."""
        return None

    def running_returns(self) -> RunningReturns | None:
        """A new count of the discounted returns, if the algorithm has a `ReturnScale`."""
        return None

    def why_incompatible(self, spaces: Spaces) -> str | None:
        """Why the algorithm cannot train an env with these spaces, or None if it can."""
        raise NotImplementedError

    def why_unused(self, spaces: Spaces) -> str | None:
        """Which setting has no effect with these spaces, if one has none."""
        return None

    def policy_spec(self, spaces: Spaces, prioritized: bool) -> PolicySpec:
        """The policy that workers act with. Call `_common_spec` with the algorithm's head."""
        raise NotImplementedError

    def _common_spec(self, spaces: Spaces, **own: Any) -> PolicySpec:
        """A spec from the settings above, and the fields that the algorithm adds."""
        has_images = any(map(image_of, spaces.observation.leaves.values()))
        usual = "nature" if has_images else FLAT
        return PolicySpec(
            spaces=spaces,
            hidden_sizes=self.hidden_sizes,
            activation=self.activation,
            layer_norm=self.layer_norm,
            filtered=self.observation_filter == "MeanStdFilter",
            encoder=usual if self.encoder == "auto" else self.encoder,
            encoder_config=self.encoder_config,
            frame_stack=self.frame_stack,
            **own,
        )


class MemorySettings(AlgorithmSettings):
    """A further base, for algorithms that can train a recurrent policy."""

    recurrent: Annotated[Recurrent | None, ANY_CASE] = None
    """Gives the policy memory, `lstm` or `gru`, which lasts until the episode ends. Under dqn it
    raises the defaults of `train_batch_size` and `training_intensity`."""

    recurrent_size: Annotated[Count, Field(le=65_536)] = 64
    """The units of the `recurrent` layer."""

    max_seq_len: Count = 20
    """The most steps that a gradient flows back through memory. Each sequence starts from the
    worker's state. Off-policy it may be `train_batch_size` at most, and the default gives way to a
    smaller one."""

    def _common_spec(self, spaces: Spaces, **own: Any) -> PolicySpec:
        if self.recurrent:
            own |= {"recurrent": self.recurrent, "recurrent_size": self.recurrent_size}
        return super()._common_spec(spaces, **own)


class CriticSettings(AlgorithmSettings):
    """A further base, for algorithms whose critic is a network of its own."""

    critic_hidden_sizes: Auto[Layers] = None
    """The hidden layers of each critic. `auto` is `hidden_sizes`."""

    critic_lr: AutoRate = None
    """The critics' learning rate, which may be a schedule. `auto` is `lr`. Off-policy it is the
    rate of all that the critics' loss trains, an encoder and your own layers too, and SAC's
    temperature keeps `lr`. On-policy it is the rate of the value network's own layers alone."""

    @property
    def update_schedules(self) -> dict[str, Schedule]:
        own = {"critic_lr": self.critic_lr} if self.critic_lr else {}
        return super().update_schedules | own

    def _common_spec(self, spaces: Spaces, **own: Any) -> PolicySpec:
        return super()._common_spec(spaces, critic_hidden_sizes=self.critic_hidden_sizes, **own)
