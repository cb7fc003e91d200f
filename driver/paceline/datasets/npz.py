"""Reads an .npz file with one row for each step, under Paceline's names or D4RL's."""

import io
from collections.abc import Collection
from pathlib import Path

import numpy as np

from paceline.datasets.checks import Checks
from paceline.datasets.episodes import Episodes, endings
from paceline.datasets.inference import DECLARATIONS, infer_spaces
from paceline.datasets.progress import OnProgress
from paceline.datasets.request import Request
from paceline_core.data.fragment import LIFE_LOST, NEXT, REWARD, Schema
from paceline_core.errors import InputError
from paceline_core.spaces.codec import ACTION, MASK, OBS, Spaces
from paceline_core.spaces.columns import Array, Columns, ColumnType, Layout, take

_TERMINATED, _TRUNCATED, _EPISODE, _T = "terminated", "truncated", "episode_id", "t"
_ALIASES = {
    "observations": OBS,
    "next_observations": NEXT + OBS,
    "actions": ACTION,
    "rewards": REWARD,
    "terminals": _TERMINATED,
    "terminations": _TERMINATED,
    "terminateds": _TERMINATED,
    "timeouts": _TRUNCATED,
    "truncations": _TRUNCATED,
    "truncateds": _TRUNCATED,
    "new_obs": NEXT + OBS,
    "eps_id": _EPISODE,
}
_OPTIONAL = {_TRUNCATED: "bool", _EPISODE: "int64", _T: "int64"}
_NEVER_USED = ("worker", "unroll_id")  # which `read_transitions` gives
_MOST_NAMED = 12


class _Arrays:
    """The arrays of a file, by Paceline's names. Each is read once, when it is first wanted."""

    def __init__(self, file: np.lib.npyio.NpzFile) -> None:
        self._file = file
        self._kept: Columns = {}
        self.labels: dict[str, str] = {}  # what the file calls each
        roots = {label.partition("/")[0] for label in file.files}
        aliases = {alias: own for alias, own in _ALIASES.items() if own not in roots}
        for label in file.files:
            root, slash, part = label.partition("/")
            name = aliases.get(root, root) + slash + part
            if self.labels.setdefault(name, label) != label:
                raise InputError(f"it has both {self.labels[name]} and {label}; keep one")

    def peek(self, name: str) -> Array:
        if name not in self._kept:
            try:
                self._kept[name] = np.asarray(self._file[self.labels[name]])
            except ValueError as error:
                if "pickle" not in str(error):
                    raise
                advice = "save arrays of numbers, and name the parts of a dict like obs/camera"
                problem = f"{self.labels[name]} holds pickled objects; {advice}"
                raise InputError(problem) from None
        return self._kept[name]

    def pop(self, name: str) -> Array:
        self.peek(name)
        return self._kept.pop(name)

    def require(self, names: Collection[str], advice: str = "") -> None:
        if missing := [name for name in names if name not in self.labels]:
            held = _listed(self.labels.values()) or "none"
            raise InputError(f"it lacks the arrays {_listed(missing)}{advice}; it has {held}")


class _WatchedFile(io.BufferedReader):
    """Tells what share of the file has been read."""

    def __init__(self, path: Path, on_progress: OnProgress) -> None:
        super().__init__(io.FileIO(path))
        self._on_progress, self._size, self._read = on_progress, path.stat().st_size or 1, 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._read += len(data := super().read(size))
        self._on_progress(min(1, self._read / self._size))
        return data


def read_npz(path: Path, request: Request) -> Episodes:
    with (
        _WatchedFile(path, request.on_progress) as file,
        np.lib.npyio.NpzFile(file, allow_pickle=False) as archive,
    ):
        arrays, notes = _Arrays(archive), list[str]()
        roots = {name.partition("/")[0] for name in arrays.labels}
        needed = [*(name for name in (OBS, ACTION) if name not in roots), REWARD, _TERMINATED]
        has_dones = _TERMINATED not in roots and roots & {"done", "dones"}
        arrays.require(needed, ", which is dones but for the time limits" * bool(has_dones))
        request.admit(rows := len(np.atleast_1d(arrays.peek(REWARD))))
        if not (spaces := request.spaces):
            spaces, note = infer_spaces(arrays.labels, arrays.peek, rows)
            notes.append(note)
        elif MASK not in arrays.labels:
            spaces = request.without_masks(spaces)
        steps = _checked(arrays, _layout(arrays, spaces), spaces, rows)
    if request.reads_last_obs and steps[_TERMINATED].any() and not _has_next(steps, spaces):
        raise InputError(f"hindsight needs its {NEXT + OBS}, for the goals that episodes end in")
    known = {*steps, *_NEVER_USED, *DECLARATIONS}
    if unused := [label for name, label in arrays.labels.items() if name not in known]:
        notes.append(f"These arrays are not used: {_listed(unused)}.")
    if _EPISODE in steps:
        _sort(steps)
    return _episodes(steps, spaces, notes)


def _layout(arrays: _Arrays, spaces: Spaces) -> Layout:
    """The columns to read. Raises `InputError` if the file lacks one that it needs."""
    given, schema = arrays.labels, Schema.of(spaces)
    observations = dict(schema.observations)
    if spaces.mask_leaves:
        del observations[MASK]
    layout = {**observations, **schema.steps, _TERMINATED: ColumnType("bool")}
    layout |= {name: ColumnType(dtype) for name, dtype in _OPTIONAL.items() if name in given}
    if LIFE_LOST not in given:
        layout.pop(LIFE_LOST, None)
    if any(name.partition("/")[0] == NEXT + OBS for name in given):
        layout |= {NEXT + name: kind for name, kind in observations.items()}
    elif not layout.keys() & _OPTIONAL.keys():
        advice = ", one of which must show where episodes end, even if no row is truncated"
        arrays.require([NEXT + OBS, _TRUNCATED], advice)
    arrays.require(layout)
    return layout


def _checked(arrays: _Arrays, layout: Layout, spaces: Spaces, rows: int) -> Columns:
    checks = Checks(spaces, lambda name: arrays.labels.get(name, name), "in row {}".format)
    steps = {
        name: checks.conformed(name, arrays.pop(name), kind, rows) for name, kind in layout.items()
    }
    steps.setdefault(_TRUNCATED, np.zeros(rows, bool))
    checks.finish_observations(steps)
    checks.check_actions(steps)
    if _has_next(steps, spaces):
        checks.finish_observations(steps, NEXT)
    if NEXT + MASK in steps:
        ends = steps[_TERMINATED] | steps[_TRUNCATED]
        checks.require(ends | steps[NEXT + MASK].any(axis=1), NEXT + MASK, "allows no action")
    return steps


def _sort(steps: Columns) -> None:
    order = np.lexsort([steps[name] for name in (_T, _EPISODE) if name in steps])
    if _T in steps:
        # Two logs that are joined may share ids, and sorting by step would mix their episodes.
        is_repeat = (np.diff(steps[_EPISODE][order]) == 0) & (np.diff(steps[_T][order]) == 0)
        if is_repeat.any():
            order = steps[_EPISODE].argsort(kind="stable")
    if (order[1:] < order[:-1]).any():
        _keep(steps, order)


def _keep(steps: Columns, rows: Array) -> None:
    """Replaces one column at a time, so that there are never two of all."""
    for name in steps:
        steps[name] = steps[name][rows]


def _episodes(steps: Columns, spaces: Spaces, notes: list[str]) -> Episodes:
    schema, has_next = Schema.of(spaces), _has_next(steps, spaces)
    linked = _linked(steps, schema.observations if has_next else ())
    lasts = np.flatnonzero(np.append(~linked, True))
    terminated, truncated = steps[_TERMINATED][lasts], steps[_TRUNCATED][lasts]
    length, ending = np.diff(lasts, prepend=-1), endings(terminated, truncated)
    finals = {name: steps[NEXT * has_next + name][lasts] for name in schema.observations}
    for name in steps.keys() - {*schema.observations, *schema.steps}:
        del steps[name]
    if breaks := np.count_nonzero(ending[:-1] == 0):
        notes.append(f"Episodes that break off with no flag, and count as truncated: {breaks:,}.")
    if not has_next:  # so an episode that did not terminate ends in the observation of its last row
        _keep(steps, np.delete(np.arange(len(linked) + 1), lasts[~terminated]))
        length -= ~terminated
        finals, ending, length = take(finals, length > 0), ending[length > 0], length[length > 0]
        if not len(length):
            raise InputError(f"without {NEXT + OBS}, no step of it has a next observation")
        notes.append(
            f"It has no {NEXT + OBS}, so each row leads to the next. Rows that serve only as a "
            f"final observation: {np.count_nonzero(~terminated):,}. Terminated episodes, which "
            f"end in a repeat of their last observation: {np.count_nonzero(terminated):,}."
        )
    return Episodes(spaces, steps, finals, length, ending, notes)


def _linked(steps: Columns, observations: Collection[str]) -> Array:
    """For each row but the last, whether the next row is the next step of its episode."""
    linked: Array = ~(steps[_TERMINATED] | steps[_TRUNCATED])[:-1]
    for name in observations:
        same = steps[NEXT + name][:-1] == steps[name][1:]
        linked &= same.all(axis=tuple(range(1, same.ndim)))
    for name, gap in ((_EPISODE, 0), (_T, 1)):
        if name in steps:
            linked &= np.diff(steps[name]) == gap
    return linked


def _has_next(steps: Columns, spaces: Spaces) -> bool:
    return NEXT + next(iter(spaces.observation.leaves)) in steps


def _listed(names: Collection[str]) -> str:
    return ", ".join([*names][:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
