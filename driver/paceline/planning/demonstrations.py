"""`demonstrations`: reads recorded steps, checks them, and cuts them into fragments."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from paceline.planning.plan import Plan
from paceline.storage.recording import recorded_columns
from paceline.storage.run_directory import RunDirectory
from paceline_core.data.fragment import (
    DEMONSTRATION_SERIAL,
    LIFE_LOST,
    NEXT,
    REWARD,
    Ending,
    Experience,
    Fragment,
    Schema,
    Slices,
    finite_mask,
)
from paceline_core.data.returns import ReturnSizes, by_slice
from paceline_core.data.wire import encode_fragment
from paceline_core.errors import InputError, as_fault_of
from paceline_core.spaces.codec import ACTION, MASK, Spaces
from paceline_core.spaces.columns import Array, Columns, ColumnType, allocate, row_bytes, take
from paceline_core.spaces.leaves import Discrete, Leaf, inside
from paceline_replay.client.refill import ORIGINS_PER_FRAGMENT, Inventory, first_inventories

_ORDER_COLUMNS = ("episode_id", "t")  # optional
_FRAGMENT_BYTES = 4 << 20


@dataclass(frozen=True)
class InitialReplay:
    """What the shards hold before the run's first step."""

    fragments: list[bytes]  # the run's first, by number
    inventories: list[Inventory]  # by shard
    returns: ReturnSizes | None  # if the algorithm scales rewards by them


def read_demonstrations(plan: Plan) -> list[Columns]:
    """The steps of each recorded run or .npz file, sorted by episode. Raises `InputError`."""
    sources, room = [], plan.settings.replay.replay_capacity
    for name in plan.settings.replay.demonstrations:
        with as_fault_of("demonstrations", name, "cannot be read"):
            sources.append(steps := _read(Path(name).expanduser(), plan.spaces, room))
        room -= len(steps[REWARD])
    return sources


def _read(path: Path, spaces: Spaces, room: int) -> Columns:
    if path.is_dir():
        steps, recorded = recorded_columns(RunDirectory(path))
        if change := spaces.why_incompatible(recorded):
            raise InputError(f"its env has other spaces: {change}")
        return _checked(steps, spaces, room)
    if not path.exists() or path.suffix.lower() != ".npz":
        raise InputError("must be a run directory or an .npz file that exists")
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        return _checked(arrays, spaces, room)


def _checked(given: Mapping[str, Array], spaces: Spaces, room: int) -> Columns:
    layout = dict(Schema.of(spaces).steps_with_observations)
    layout |= dict.fromkeys(["terminated", "truncated"], ColumnType("bool"))
    layout |= {name: ColumnType("int64") for name in _ORDER_COLUMNS if name in given}
    if spaces.mask_leaves:
        del layout[MASK], layout[NEXT + MASK]
    if LIFE_LOST not in given:
        layout.pop(LIFE_LOST, None)
    if missing := [name for name in layout if name not in given]:
        raise InputError(f"it lacks the arrays {', '.join(missing)}")
    if not (rows := given[REWARD].size):
        raise InputError("it holds no step")
    if rows > room:
        raise InputError(f"its {rows:,} steps do not fit; raise replay_capacity by {rows - room:,}")

    steps = {name: _conformed(name, given[name], kind, rows) for name, kind in layout.items()}
    for prefix in ("", NEXT):
        for name in spaces.observation.choices:
            _require_in_space(prefix + name, steps[prefix + name], spaces.observation.leaves[name])
        if parts := [steps[prefix + name].reshape(rows, -1) for name in spaces.mask_leaves]:
            steps[prefix + MASK] = np.concatenate(parts, axis=1) > 0
    _require_in_space(ACTION, steps[ACTION], action := spaces.action_leaf)
    if MASK in steps and isinstance(action, Discrete):
        allowed = steps[MASK][np.arange(rows), steps[ACTION].astype(np.int64) - action.start]
        _require(allowed, f"{ACTION} is one that {MASK} forbids")
        ends = steps["terminated"] | steps["truncated"]
        _require(ends | steps[NEXT + MASK].any(axis=1), f"{NEXT + MASK} allows no action")
    if "episode_id" not in steps:
        return steps
    order = np.lexsort([steps[name] for name in reversed(_ORDER_COLUMNS) if name in steps])
    return take(steps, order)


def _conformed(name: str, given: Array, kind: ColumnType, rows: int) -> Array:
    if given.shape != (wanted := (rows, *kind.shape)) or given.dtype.kind not in "biuf":
        raise InputError(f"{name} is {given.dtype} {given.shape}, and must be numbers of {wanted}")
    with np.errstate(all="ignore"):
        column = given.astype(kind.dtype, copy=False)
    if column.dtype.kind == "f":
        _require(finite_mask(column), f"{name} is not finite")
    elif column is not given:
        _require(column == given, f"{name} does not fit {kind.dtype}")
    return column


def _require_in_space(name: str, column: Array, leaf: Leaf) -> None:
    _require(inside(leaf, column), f"{name} is outside the env's space")


def _require(valid: Array, problem: str) -> None:
    if not valid.all():
        raise InputError(f"{problem} in row {np.argwhere(~valid)[0][0]}")


def initial_replay(sources: Sequence[Columns], plan: Plan) -> InitialReplay:
    """Turns demonstrations into the fragments that a worker would have sent."""
    settings, horizon, schema = plan.settings, plan.horizon, plan.policy_spec.fragment_schema
    reach = (horizon.n_step - 1) + (horizon.frame_stack - 1)
    fragments, origins = [], [np.zeros(0, np.int64)]
    discounted = settings.training.running_returns()
    for steps in sources:
        for experience in _cut(steps, schema, reach):
            if discounted:
                reward = experience.steps[REWARD][experience.slices.own_steps()]
                discounted.add(by_slice(reward, experience.slices))
            fragment = Fragment(0, 0, DEMONSTRATION_SERIAL, 0, experience)
            fragments.append(encode_fragment(fragment).SerializeToString())
            rows = horizon.starts(experience.slices)[1].sum()
            origins.append(len(fragments) * ORIGINS_PER_FRAGMENT + np.arange(rows))
    shards, prioritized = settings.shards.num_replay_shards, settings.priorities.prioritized_replay
    inventories = first_inventories(np.concatenate(origins), shards, prioritized)
    return InitialReplay(fragments, inventories, discounted.sizes if discounted else None)


def _cut(steps: Columns, schema: Schema, reach: int) -> Iterator[Experience]:
    """Steps that break off count as truncated there, so that every step makes one row."""
    count = len(steps[REWARD])
    continues = _continues(steps, [name for name in schema.observations if name in steps])
    begins = np.flatnonzero(np.append(True, ~continues[:-1]))
    chain = np.searchsorted(begins, np.arange(count), side="right") - 1
    place = np.arange(count) - begins[chain]
    ending = np.where(steps["terminated"], Ending.TERMINATED, Ending.TRUNCATED * ~continues)
    returns = np.cumsum(steps[REWARD])
    returns -= (returns - steps[REWARD])[begins][chain]

    most = max(1, _FRAGMENT_BYTES // row_bytes(schema.steps_with_observations))
    for start in range(0, count, most):
        stop = min(start + most, count)
        firsts = np.union1d([start], start + np.flatnonzero(place[start:stop] == 0))
        lasts, context = np.append(firsts[1:], stop) - 1, np.minimum(place[firsts], reach)
        slices = Slices(
            episode_id=chain[firsts],
            first_step=place[firsts],
            length=lasts - firsts + 1,
            context=context,
            ending=ending[lasts].astype(np.uint8),
            episode_return=returns[lasts],
        )
        yield _experience(steps, schema, slices, slice(start - context[0], stop), lasts)


def _experience(
    steps: Columns, schema: Schema, slices: Slices, rows: slice, lasts: Array
) -> Experience:
    """The columns that only workers can fill are zeros."""
    count, ends = rows.stop - rows.start, lasts + 1 - rows.start
    observations = allocate(schema.observations, count + len(lasts))
    for name in observations.keys() & steps.keys():
        observations[name] = np.insert(steps[name][rows], ends, steps[NEXT + name][lasts], axis=0)
    own = {name: steps[name][rows] for name in schema.steps if name in steps}
    return Experience(slices, observations, allocate(schema.steps, count) | own)


def _continues(steps: Columns, observations: Sequence[str]) -> Array:
    """For each step, whether the next row is the next step of its episode."""
    linked: Array = ~(steps["terminated"] | steps["truncated"])[:-1]
    for name in observations:
        same = steps[NEXT + name][:-1] == steps[name][1:]
        linked &= same.all(axis=tuple(range(1, same.ndim)))
    for name, gap in (("episode_id", 0), ("t", 1)):
        if name in steps:
            linked &= np.diff(steps[name]) == gap
    return np.append(linked, False)
