"""Changes to a live run's settings: how `paceline set` asks for them, and their record.

The request and its answer are files in the run directory. So whoever may write there may change
the run, and no token or port is needed.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.storage.files import write_atomically
from paceline.storage.run_directory import RunDirectory
from paceline.system.directory import AnyPath
from paceline_core.errors import InputError, RunError
from paceline_core.settings.axis import Axis
from paceline_core.settings.groups import RolloutSettings
from paceline_core.settings.resolved import Settings, live_values, with_live_values

Change = dict[str, Any]

SET, RESUME = "set", "resume"

_PREFIX = ".set-"
_POLL_S = 0.05
_DEADLINE_S = 120.0


def changes_between(old: Settings, new: Settings, step: int, by: str) -> list[Change]:
    """Lines for changes.jsonl. `by` is the command that made the changes."""
    before, after = live_values(old), live_values(new)
    if old.intensity == new.intensity:
        after.pop("training_intensity", None)  # `natural` may have become its number
    when = {"step": step, "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), "by": by}
    return [
        when | {"key": key, "from": before[key], "to": value}
        for key, value in after.items()
        if value != before[key]
    ]


def with_live_changes(command: Settings, saved: Settings, last: Mapping[str, Any]) -> Settings:
    """For `train --resume`: a change stays, unless that value differs from the `last` command's."""
    given, held = live_values(command), live_values(saved)
    kept = {key: held[key] for key in last if given[key] == last[key]}
    if (given | kept).get("num_workers") != "auto" and "max_workers" in given:
        kept["max_workers"] = RolloutSettings().max_workers  # any other would be refused
    return with_live_values(command, kept)


def describe_change(change: Mapping[str, Any], axis: Axis) -> str:
    old, new = (as_typed(change[side]) for side in ("from", "to"))
    return f"{change['key']}: {old} -> {new}, from {axis.unit} {change['step']:,}"


def as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


@dataclass(frozen=True)
class Request:
    """One `paceline set` command, as the driver sees it."""

    path: AnyPath
    arguments: list[str]

    def answer(self, done: Sequence[str] = (), faults: Sequence[str] = ()) -> None:
        text = json.dumps({"done": done, "faults": faults})
        write_atomically(self.path.with_suffix(".answer"), text.encode())


def take_request(directory: RunDirectory) -> Request | None:
    """The oldest request. The side that removes its file first takes it, or withdraws it."""
    paths: Iterable[AnyPath] = directory.root.glob(f"{_PREFIX}*.request")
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
    """Sends `key=value` arguments to a live run, and waits. Returns what it changed, in words."""
    directory.read_config()
    with directory.held():
        if not directory.is_live:
            problem = "the run is not live; give these to `paceline resume`"
            raise InputError(f"{directory.path}: {problem}")
        answer = _exchange(directory, arguments)
    if answer["faults"]:
        raise InputError(*answer["faults"])
    return answer["done"]


def _exchange(directory: RunDirectory, arguments: Sequence[str]) -> dict[str, list[str]]:
    request = directory.root / f"{_PREFIX}{time.time_ns()}-{os.getpid()}.request"
    answer = request.with_suffix(".answer")
    try:
        write_atomically(request, json.dumps(arguments).encode())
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
        return dict(json.loads(answer.read_bytes()))
    finally:
        _withdrawn(request)
        answer.unlink(missing_ok=True)


def _withdrawn(request: AnyPath) -> bool:
    with contextlib.suppress(FileNotFoundError):
        request.unlink()
        return True
    return False
