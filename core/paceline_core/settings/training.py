"""The settings that every algorithm's own start from. Reading them imports no torch."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from paceline_core.policy_spec import PolicySpec
from paceline_core.settings.groups import Group
from paceline_core.settings.schedules import Rate, Schedule
from paceline_core.settings.values import Count, Positive, Real
from paceline_core.spaces import Box, Spaces

_FILTERS = {"none": "NoFilter", "nofilter": "NoFilter", "meanstdfilter": "MeanStdFilter"}


class AlgorithmSettings(Group):
    hidden_sizes: Annotated[
        tuple[Annotated[Count, Field(le=65_536)], ...], Field(max_length=100)
    ] = (256, 256)
    """The hidden layers of each network."""

    observation_filter: Annotated[
        Literal["NoFilter", "MeanStdFilter"],
        BeforeValidator(lambda name: _FILTERS.get(str(name).lower(), name)),
    ] = "NoFilter"
    """`MeanStdFilter` standardises Box observations inside the policy, with one set of statistics
    for the whole run. Stored steps stay raw."""

    gamma: Annotated[Real, Field(ge=0, le=1)] = 0.99
    """The discount."""

    lr: Rate = Schedule.constant(3e-4)
    """Adam's learning rate, for every network. May be a schedule: `[[step, value], ...]`."""

    grad_clip: Positive | None = None
    """The largest gradient norm that an optimiser step may use. Null is no limit."""

    @property
    def update_schedules(self) -> dict[str, Schedule]:
        """The settings that an update reads at the step that earned it."""
        return {"lr": self.lr}

    def misfit(self, spaces: Spaces) -> str | None:
        """Why the algorithm cannot train an env with these spaces, if it cannot."""
        raise NotImplementedError

    def policy_spec(self, spaces: Spaces, prioritized: bool) -> PolicySpec:
        raise NotImplementedError

    def _spec(self, spaces: Spaces, **own: Any) -> PolicySpec:
        filtered = self.observation_filter == "MeanStdFilter"
        return PolicySpec(spaces=spaces, hidden_sizes=self.hidden_sizes, filtered=filtered, **own)


def not_floats(action: Box) -> str | None:
    if action.dtype.startswith("float"):
        return None
    return f"it needs a Box of floats for actions, and the env's are a Box of {action.dtype}"
