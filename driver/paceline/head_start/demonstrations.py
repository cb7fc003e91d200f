"""`demonstrations`: reads steps from recorded runs and .npz files, and checks every one."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from paceline.plan import Plan
from paceline.recording import recorded_columns
from paceline.run_directory import RunDirectory
from paceline_core.columns import Array, Columns, ColumnType, take
from paceline_core.errors import InputError
from paceline_core.finite import finite_places
from paceline_core.fragment import NEXT, REWARD, Schema
from paceline_core.leaves import Discrete, Leaf, inside
from paceline_core.settings.faults import blaming
from paceline_core.spaces import ACTION, MASK, Spaces

_PLACES = ("episode_id", "t")  # optional


def read_demonstrations(plan: Plan) -> list[Columns]:
    """For each source, its steps with each episode's together. Raises `InputError`."""
    sources, room = [], plan.settings.replay.replay_capacity
    for name in plan.settings.replay.demonstrations:
        with blaming("demonstrations", name, "cannot be read"):
            sources.append(steps := _read(Path(name).expanduser(), plan.spaces, room))
        room -= len(steps[REWARD])
    return sources


def _read(path: Path, spaces: Spaces, room: int) -> Columns:
    if path.is_dir():
        steps, recorded = recorded_columns(RunDirectory(path))
        if change := spaces.misfit(recorded):
            raise InputError(f"its env has other spaces: {change}")
        return _checked(steps, spaces, room)
    if not path.exists() or path.suffix.lower() != ".npz":
        raise InputError("must be a run directory or an .npz file that exists")
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        return _checked(arrays, spaces, room)


def _checked(given: Mapping[str, Array], spaces: Spaces, room: int) -> Columns:
    layout = dict(Schema.of(spaces).steps_with_observations)
    layout |= dict.fromkeys(["terminated", "truncated"], ColumnType("bool"))
    layout |= {name: ColumnType("int64") for name in _PLACES if name in given}
    if spaces.mask_leaves:
        del layout[MASK], layout[NEXT + MASK]
    if missing := [name for name in layout if name not in given]:
        raise InputError(f"it lacks the arrays {', '.join(missing)}")
    if not (rows := given[REWARD].size):
        raise InputError("it holds no step")
    if rows > room:
        raise InputError(f"its {rows:,} steps do not fit; raise replay_capacity by {rows - room:,}")

    steps = {name: _conformed(name, given[name], kind, rows) for name, kind in layout.items()}
    for prefix in ("", NEXT):
        for name in spaces.observation.choices:
            _refuse_strangers(prefix + name, steps[prefix + name], spaces.observation.leaves[name])
        if parts := [steps[prefix + name].reshape(rows, -1) for name in spaces.mask_leaves]:
            steps[prefix + MASK] = np.concatenate(parts, axis=1) > 0
    _refuse_strangers(ACTION, steps[ACTION], action := spaces.action_leaf)
    if MASK in steps and isinstance(action, Discrete):
        allowed = steps[MASK][np.arange(rows), steps[ACTION].astype(np.int64) - action.start]
        _refuse_unless(allowed, f"{ACTION} is one that {MASK} forbids")
        ends = steps["terminated"] | steps["truncated"]
        _refuse_unless(ends | steps[NEXT + MASK].any(axis=1), f"{NEXT + MASK} allows no action")
    if "episode_id" not in steps:
        return steps
    return take(steps, np.lexsort([steps[name] for name in reversed(_PLACES) if name in steps]))


def _conformed(name: str, given: Array, kind: ColumnType, rows: int) -> Array:
    if given.shape != (wanted := (rows, *kind.shape)) or given.dtype.kind not in "biuf":
        raise InputError(f"{name} is {given.dtype} {given.shape}, and must be numbers of {wanted}")
    with np.errstate(all="ignore"):
        column = given.astype(kind.dtype, copy=False)
    if column.dtype.kind == "f":
        _refuse_unless(finite_places(column), f"{name} is not finite")
    elif column is not given:
        _refuse_unless(column == given, f"{name} does not fit {kind.dtype}")
    return column


def _refuse_strangers(name: str, column: Array, leaf: Leaf) -> None:
    _refuse_unless(inside(leaf, column), f"{name} is outside the env's space")


def _refuse_unless(sound: Array, problem: str) -> None:
    if not sound.all():
        raise InputError(f"{problem} in row {np.argwhere(~sound)[0][0]}")
