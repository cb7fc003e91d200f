"""Reads a recorded run as a dataset."""

from array import array

import numpy as np

from paceline.datasets.episodes import Episodes
from paceline.datasets.request import Request
from paceline.storage.recording import Recording
from paceline.storage.run_directory import RunDirectory
from paceline_core.data.fragment import Schema
from paceline_core.spaces.columns import Array, allocate

_PLACES = ("episode_id", "first_step", "length", "ending")
_WAY = "a dataset has one set, so make an .npz file from read_transitions, with policy as one of"


def read_recording(directory: RunDirectory, request: Request) -> Episodes:
    """Its episodes, by id. The log is read once to find where each slice goes, and then again.

    The shards have checked every value already. Of a multi-agent run, each life is an episode.
    """
    recording = Recording(directory, None, _WAY)
    declared = recording.spaces.model_copy(update={"agents": (), "state_size": 0})
    spaces = request.spaces_given(declared)
    slices = _slice_table(recording, request)
    recording.require_whole()
    request.admit(total := int(slices["length"].sum()))
    first_rows, closes, length, ending = _arranged(slices)
    del slices

    schema = Schema.of(spaces)
    steps = allocate({**schema.observations, **schema.steps}, total)
    finals, done = allocate(schema.observations, len(length)), 0
    for fragment in recording.fragments(lambda share: request.on_progress((1 + share) / 2)):
        if done == len(first_rows):  # a live run has gone on since
            break
        experience, table = fragment.experience, fragment.experience.slices
        here = slice(done, done := done + len(table.length))
        rows = np.repeat(first_rows[here], table.length) + table.places()
        own, last = table.own_steps(), closes[here] >= 0
        acted_on, closing = table.observation_rows()[own], np.cumsum(table.step_rows + 1) - 1
        for name in schema.observations:
            steps[name][rows] = experience.observations[name][acted_on]
            finals[name][closes[here][last]] = experience.observations[name][closing[last]]
        for name in schema.steps.keys() & experience.steps.keys():
            steps[name][rows] = experience.steps[name][own]
    notes = ["Each agent's life is an episode of its own."] if recording.spaces.agents else []
    return Episodes(spaces, steps, finals, length, ending, notes)


def _slice_table(recording: Recording, request: Request) -> dict[str, Array]:
    columns = {name: array("q") for name in _PLACES}  # a list would hold an object for each
    for fragment in recording.fragments(lambda share: request.on_progress(share / 2)):
        for name, column in columns.items():
            column.extend(getattr(fragment.experience.slices, name).tolist())
    return {name: np.frombuffer(column, np.int64) for name, column in columns.items()}


def _arranged(slices: dict[str, Array]) -> tuple[Array, Array, Array, Array]:
    """Each slice's first row, and the episode that it closes or -1; then lengths and endings."""
    order = np.lexsort([slices["first_step"], slices["episode_id"]])
    length = slices["length"][order]
    joined = np.diff(slices["episode_id"][order]) == 0
    joined &= np.diff(slices["first_step"][order]) == length[:-1]
    lasts, stops = np.flatnonzero(np.append(~joined, True)), np.cumsum(length)
    first_rows, closes = np.empty_like(order), np.full_like(order, -1)
    first_rows[order], closes[order[lasts]] = stops - length, np.arange(len(lasts))
    ending = slices["ending"][order[lasts]].astype(np.uint8)
    return first_rows, closes, np.diff(stops[lasts], prepend=0), ending
