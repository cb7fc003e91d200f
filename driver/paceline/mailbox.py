"""How `paceline set` reaches a live driver: by files in the run directory.

So whoever may write there may change the run, and no token or port is needed.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from paceline.files import write_whole
from paceline.held import Place
from paceline.run_directory import RunDirectory
from paceline_core.errors import InputError, RunError

_PREFIX = ".set-"
_POLL_S = 0.05
_DEADLINE_S = 120.0


@dataclass(frozen=True)
class Request:
    path: Place
    arguments: list[str]

    def answer(self, done: Sequence[str] = (), faults: Sequence[str] = ()) -> None:
        text = json.dumps({"done": done, "faults": faults})
        write_whole(self.path.with_suffix(".answer"), text.encode())


def take_request(directory: RunDirectory) -> Request | None:
    """The oldest. Whichever side removes its file decides whether it is taken or withdrawn."""
    paths: Iterable[Place] = directory.root.glob(f"{_PREFIX}*.request")
    for path in sorted(paths, key=str):
        with contextlib.suppress(OSError, ValueError):
            data, age_s = path.read_bytes(), time.time() - path.stat().st_mtime
            path.unlink()
            request = Request(path, json.loads(data))
            if age_s < 2 * _DEADLINE_S:
                return request
            request.answer(faults=["the request is too old"])  # its sender was probably killed
    return None


def ask_driver(directory: RunDirectory, arguments: Sequence[str]) -> list[str]:
    """What was changed, in words."""
    directory.read_config()
    with directory.held():
        return _ask(directory, arguments)


def _ask(directory: RunDirectory, arguments: Sequence[str]) -> list[str]:
    if not directory.is_live:
        raise InputError(f"{directory.path}: the run is not live; give these to `paceline resume`")
    request = directory.root / f"{_PREFIX}{time.time_ns()}-{os.getpid()}.request"
    answer = request.with_suffix(".answer")
    try:
        write_whole(request, json.dumps(arguments).encode())
    except OSError as error:
        raise InputError(f"{directory.path}: cannot be written to: {error.strerror}") from error
    deadline = time.monotonic() + _DEADLINE_S
    try:
        while directory.is_live and not answer.exists():
            if time.monotonic() > deadline and _withdrawn(request):
                raise RunError(f"the run did not train for {_DEADLINE_S:g} s; nothing is changed")
            time.sleep(_POLL_S)
        if not answer.exists():
            raise RunError("the run ended before it answered; config.yaml has its last settings")
        answered = json.loads(answer.read_bytes())
    finally:
        _withdrawn(request)
        answer.unlink(missing_ok=True)
    if answered["faults"]:
        raise InputError(*answered["faults"])
    return list(answered["done"])


def _withdrawn(request: Place) -> bool:
    with contextlib.suppress(FileNotFoundError):
        request.unlink()
        return True
    return False
