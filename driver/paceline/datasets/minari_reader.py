"""Reads a local Minari dataset, through Minari's library."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from paceline.datasets.checks import Checks
from paceline.datasets.episodes import Episodes, endings
from paceline.datasets.request import Request
from paceline.system.machine import require
from paceline_core.data.fragment import LIFE_LOST, REWARD, Schema
from paceline_core.errors import InputError
from paceline_core.spaces.codec import ACTION, MASK, OBS, Spaces
from paceline_core.spaces.columns import Array, Columns, ColumnType, allocate, put

PREFIX = "minari:"
_EPISODES_PER_OPENING = 256  # HDF5 keeps tens of kB for each until its file is closed
_FLAGS = ("terminations", "truncations")
_LABELS = {OBS: "observations", ACTION: "actions", REWARD: "rewards"}


def is_minari_dataset(path: Path) -> bool:
    return (path / "data/metadata.json").is_file()


def check_id(dataset_id: str) -> None:
    from minari.dataset.minari_dataset import parse_dataset_id

    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):  # the latter, for an id without a version
        form = "name-v0 or namespace/name-v0, where a namespace has two characters or more"
        raise InputError(f"a Minari id looks like {form}") from None


def read_minari(dataset_id: str, request: Request) -> Episodes:
    require("minari", "reading it")
    dataset = _load(dataset_id)
    request.admit(total := dataset.total_steps)
    episodes = _episodes_of(dataset)
    infos = (first := next(episodes)).infos or {}
    try:
        declared = Spaces.of(dataset.observation_space, dataset.action_space).given(infos)
    except InputError as error:  # whose advice is for an env
        problem = str(error).partition(";")[0]
        raise InputError(f"{problem}; save the parts to train on as an .npz file") from error
    spaces = request.spaces_given(
        declared.model_copy(update={"marks_lost_lives": LIFE_LOST in infos})
    )
    schema = Schema.of(spaces)
    steps, row = allocate({**schema.observations, **schema.steps}, total), 0
    # Lists of arrays would cost hundreds of bytes for each episode.
    finals = {name: bytearray() for name in schema.observations}
    stops, ending = bytearray(), bytearray()
    for episode in itertools.chain([first], episodes):
        if not (count := len(episode.rewards)):
            continue
        if row + count > total:
            raise InputError(f"it holds more than the {total:,} steps that its metadata counts")
        observations, own = _checked(episode, spaces, schema)
        terminated, truncated = (own.pop(name) for name in _FLAGS)
        put(steps, slice(row, row + count), own)
        # Some datasets go on after a flag.
        lasts = np.flatnonzero(np.append((terminated | truncated)[:-1], True))
        for name, column in observations.items():
            finals[name] += column[lasts + 1].tobytes()
        stops += (row + lasts + 1).tobytes()
        ending += endings(terminated[lasts], truncated[lasts]).tobytes()
        request.on_progress((row := row + count) / total)
    if row < total:
        raise InputError(f"it holds {row:,} steps, and its metadata counts {total:,}")
    length = np.diff(np.frombuffer(stops, np.int64), prepend=0)
    closing = {
        name: np.frombuffer(finals[name], kind.dtype).reshape(len(length), *kind.shape)
        for name, kind in schema.observations.items()
    }
    return Episodes(spaces, steps, closing, length, np.frombuffer(ending, np.uint8))


def _load(dataset_id: str) -> Any:
    import minari
    from minari.storage import get_dataset_path

    check_id(dataset_id)
    try:
        return minari.load_dataset(dataset_id, download=False)
    except FileNotFoundError:
        raise InputError(
            f"it is not in {get_dataset_path()}; fetch it with `minari download {dataset_id}`, "
            "or set MINARI_DATASETS_PATH to where it is"
        ) from None


def _episodes_of(dataset: Any) -> Iterator[Any]:
    for start in range(0, dataset.total_episodes, _EPISODES_PER_OPENING):
        indices = dataset.episode_indices[start : start + _EPISODES_PER_OPENING]
        yield from dataset.iterate_episodes(indices)


def _checked(episode: Any, spaces: Spaces, schema: Schema) -> tuple[Columns, Columns]:
    """An episode's T + 1 observations; and its T steps, with their observations and flags."""
    checks = Checks(spaces, _label, "at step {}".format, f" of episode {episode.id}")
    count, infos = len(episode.rewards), episode.infos or {}
    seen = spaces.observation.flatten(episode.observations)
    if spaces.mask_source == "info":
        seen[MASK] = np.asarray(infos.get(MASK, ())) > 0
    given = spaces.action.flatten(episode.actions) | {REWARD: episode.rewards}
    given |= {name: getattr(episode, name) for name in _FLAGS}
    if spaces.marks_lost_lives and LIFE_LOST in infos:
        given[LIFE_LOST] = infos[LIFE_LOST][1:]  # the first info is that of the reset
    layout = {**schema.observations, **schema.steps, **dict.fromkeys(_FLAGS, ColumnType("bool"))}

    def conformed(arrays: dict[str, Array], rows: int) -> Columns:
        return {n: checks.conformed(n, np.asarray(a), layout[n], rows) for n, a in arrays.items()}

    checks.finish_observations(observations := conformed(seen, count + 1))
    steps = conformed(given, count) | {name: each[:-1] for name, each in observations.items()}
    checks.check_actions(steps)
    return observations, steps


def _label(name: str) -> str:
    root, slash, part = name.partition("/")
    return _LABELS.get(root, root) + slash + part
