"""Opens whatever `dataset` or `demonstrations` names."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from paceline.datasets.episodes import Episodes
from paceline.datasets.minari_reader import PREFIX, is_minari_dataset, read_minari
from paceline.datasets.npz import read_npz
from paceline.datasets.progress import progress_bar
from paceline.datasets.recorded import read_recording
from paceline.datasets.request import Request
from paceline.storage.run_directory import RunDirectory
from paceline_core.errors import InputError, as_fault_of
from paceline_core.spaces.codec import Spaces


class Dataset:
    """A dataset that has been read and checked. It holds its steps only until they are taken."""

    def __init__(self, key: str, name: str, request: Request) -> None:
        self.name, self._key, self._request = name, key, request
        self._as_fault = partial(as_fault_of, key, name, "cannot be read")
        with self._as_fault():
            self._reader = _reader_of(name)
            episodes = self._read()
        self.spaces, self.notes = episodes.spaces, episodes.notes
        self.num_steps, self.num_episodes = episodes.num_steps, len(episodes.length)
        self._held: Episodes | None = episodes

    def take(self) -> Episodes:
        """Its steps. They are read anew from the second time on, as when a run starts over."""
        episodes, self._held = self._held, None
        if episodes is None:
            with self._as_fault():
                episodes = self._read()
                if (episodes.spaces, episodes.num_steps) != (self.spaces, self.num_steps):
                    raise InputError("it has changed since the run began")
        return episodes

    def _read(self) -> Episodes:
        with progress_bar(f"Reading the {self._key}") as show:
            episodes = self._reader(replace(self._request, on_progress=show))
        spaces = self._request.spaces
        return episodes.allowing_all(spaces) if spaces and spaces != episodes.spaces else episodes


def open_dataset(
    name: str,
    spaces: Spaces | None = None,
    key: str = "dataset",
    room: int | None = None,
    hindsight: bool = False,
) -> Dataset:
    """Reads a recorded run, an .npz file or `minari:ID`. Raises `InputError` about setting `key`.

    `spaces` are the env's, which the data must fit. `room` is the most steps that it may have.
    """
    # Off-policy targets take the best allowed action, while offline ones look only at those taken.
    return Dataset(key, name, Request(spaces, room, hindsight, needs_masks=key != "dataset"))


def _reader_of(name: str) -> Callable[[Request], Episodes]:
    if name.startswith(PREFIX):
        return partial(read_minari, name.removeprefix(PREFIX).strip())
    path = Path(name).expanduser().absolute()
    if is_minari_dataset(path):
        raise InputError(f"name a Minari dataset as {PREFIX}ID, and not by its path")
    if path.is_dir():
        return partial(read_recording, RunDirectory(path))
    if not path.exists() or path.suffix.lower() != ".npz":
        raise InputError(f"must be a run directory or an .npz file that exists, or {PREFIX}ID")
    return partial(read_npz, path)
