"""Checks the arrays of a file against the spaces, and names the first bad row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from paceline_core.data.fragment import finite_mask
from paceline_core.errors import InputError
from paceline_core.spaces.codec import ACTION, MASK, Spaces
from paceline_core.spaces.columns import Array, Columns, ColumnType
from paceline_core.spaces.leaves import Discrete, Leaf, inside


@dataclass(frozen=True)
class Checks:
    """Raises `InputError` in a source's own terms."""

    spaces: Spaces
    label: Callable[[str], str]  # what the source calls a column
    place: Callable[[int], str]  # where a row is, as in "in row 7"
    part: str = ""  # what these arrays are of the whole, as in " of episode 3"

    def conformed(self, name: str, given: Array, kind: ColumnType, rows: int) -> Array:
        """`given` in that type, which may cost it nothing but a float's precision."""
        wanted = (rows, *kind.shape)
        if {given.shape, wanted} == {(rows,), (rows, 1)}:
            given = given.reshape(wanted)
        if given.shape != wanted or given.dtype.kind not in "biuf":
            found = f"{self.label(name)}{self.part} is {given.dtype} {given.shape}"
            raise InputError(f"{found}, and must be numbers of {wanted}")
        with np.errstate(all="ignore"):
            column = given.astype(kind.dtype, copy=False)
        if column.dtype.kind == "f":
            self.require(finite_mask(column), name, "is not finite", given)
        elif column is not given:
            self.require(column == given, name, f"does not fit {kind.dtype}", given)
        return column

    def finish_observations(self, columns: Columns, prefix: str = "") -> None:
        """Checks the discrete leaves, and adds the flat form of a mask that is among the leaves."""
        codec = self.spaces.observation
        for name in codec.choices:
            self._require_inside(prefix + name, columns[prefix + name], codec.leaves[name])
        if self.spaces.mask_leaves:
            rows = len(columns[prefix + self.spaces.mask_leaves[0]])
            pieces = [
                np.hstack([columns[prefix + name].reshape(rows, -1) > 0 for name in names])
                if names
                else np.ones((rows, options), bool)
                for names, options in self.spaces.mask_pieces
            ]
            columns[prefix + MASK] = np.hstack(pieces)

    def check_actions(self, steps: Columns) -> None:
        """`steps` has the actions, and any mask under which each was taken."""
        leaves = self.spaces.action.leaves
        for name, leaf in leaves.items():
            self._require_inside(name, steps[name], leaf)
        if MASK in steps and isinstance(choice := leaves.get(ACTION), Discrete):
            chosen = steps[ACTION].astype(np.int64) - choice.start
            allowed = steps[MASK][np.arange(len(chosen)), chosen]
            self.require(allowed, ACTION, f"is one that {MASK} forbids", steps[ACTION])

    def require(self, valid: Array, name: str, problem: str, values: Array | None = None) -> None:
        """`valid` has an entry for each row, or for each number of `values`."""
        if not valid.all():
            first = int(valid.argmin())
            where = self.place(first // (valid.size // len(valid)))
            found = "" if values is None else f", which holds {values.flat[first]!s}"
            raise InputError(f"{self.label(name)} {problem} {where}{self.part}{found}")

    def _require_inside(self, name: str, column: Array, leaf: Leaf) -> None:
        self.require(inside(leaf, column), name, f"is outside {leaf}", column)
