"""The goals in an observation, as gymnasium-robotics' contract names them."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from paceline_core.errors import InputError
from paceline_core.spaces.codec import SpaceCodec
from paceline_core.spaces.columns import Columns
from paceline_core.spaces.nesting import Branch, names_in, nested

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Goals(NamedTuple):
    """Where an observation has its two goals. Each may be a Dict or a Tuple itself."""

    achieved: Branch | str
    desired: Branch | str

    @classmethod
    def of(cls, observation: SpaceCodec) -> Self:
        """Raises `InputError`, with what to add, unless the observation has both."""
        root = observation.nesting
        parts = dict(zip(root.keys, root.parts, strict=True)) if root and root.keys else {}
        if missing := [key for key in (ACHIEVED, DESIRED) if key not in parts]:
            raise InputError(
                f"its observation lacks {' and '.join(missing)}; make it a Dict with the keys "
                f"observation, {ACHIEVED} and {DESIRED}"
            )
        goals, layout = cls(parts[ACHIEVED], parts[DESIRED]), observation.layout
        achieved, desired = (
            [(name.split("/")[2:], layout[name].shape) for name in names_in(part)] for part in goals
        )
        if achieved != desired or any(
            (goal in observation.choices or reached in observation.choices)
            and observation.leaves[goal] != observation.leaves[reached]
            for goal, reached in goals.stand_ins.items()
        ):
            raise InputError(
                f"one must fit in the other's place, so give {ACHIEVED} and {DESIRED} one space"
            )
        return goals

    @property
    def stand_ins(self) -> dict[str, str]:
        """For each leaf of the desired goal, the leaf of the achieved one that may replace it."""
        return dict(zip(names_in(self.desired), names_in(self.achieved), strict=True))

    def values(self, leaves: Columns) -> tuple[Any, Any]:
        """The achieved and the desired goal as the env gives them, or batches of those."""
        return nested(self.achieved, leaves, ""), nested(self.desired, leaves, "")

    def each(self, leaves: Columns) -> Iterable[tuple[Any, Any]]:
        """`values` for each row of a batch."""
        if isinstance(self.achieved, str) and isinstance(self.desired, str):  # several times faster
            return zip(leaves[self.achieved], leaves[self.desired], strict=True)
        rows = zip(*leaves.values(), strict=True)
        return (self.values(dict(zip(leaves, row, strict=True))) for row in rows)
