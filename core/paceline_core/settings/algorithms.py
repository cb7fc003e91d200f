"""Each algorithm's own settings. They live here so that reading them imports no torch."""

from typing import Annotated

from pydantic import Field

from paceline_core.settings.groups import Group
from paceline_core.settings.values import READ_AUTO, WRITE_AUTO, Count, Positive, Real
from paceline_core.spaces import ACTION, Box, Spaces


class AlgorithmSettings(Group):
    hidden_sizes: Annotated[
        tuple[Annotated[Count, Field(le=65_536)], ...], Field(max_length=100)
    ] = (256, 256)
    """The hidden layers of each network."""

    gamma: Annotated[Real, Field(ge=0, le=1)] = 0.99
    """The discount."""

    lr: Positive = 3e-4
    """Adam's learning rate, for every network."""

    grad_clip: Positive | None = None
    """The largest gradient norm that an optimiser step may use. Null is no limit."""

    def misfit(self, spaces: Spaces) -> str | None:
        """Why the algorithm cannot train an env with these spaces, if it cannot."""
        raise NotImplementedError


class SacSettings(AlgorithmSettings):
    tau: Annotated[Positive, Field(le=1)] = 0.005
    """How far the target critics move towards the critics after each update."""

    initial_alpha: Positive = 1.0
    """The entropy temperature at the start. It is learned from there."""

    target_entropy: Annotated[Real | None, READ_AUTO, WRITE_AUTO] = None
    """The entropy that the temperature steers for, with each action axis scaled to [-1, 1].
    `auto` is minus the number of axes."""

    def misfit(self, spaces: Spaces) -> str | None:
        action = spaces.action.leaves[ACTION]
        if not isinstance(action, Box) or not action.dtype.startswith("float"):
            found = f"a Box of {action.dtype}" if isinstance(action, Box) else "Discrete"
            return f"it needs continuous actions, a Box of floats, and the env's are {found}"
        if not all(abs(bound) < float("inf") for bound in action.low + action.high):
            return "the env's action Box is unbounded; give each axis a finite low and high"
        return None


ALGORITHMS: dict[str, type[AlgorithmSettings]] = {"sac": SacSettings}
