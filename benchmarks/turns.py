"""Measures programs in short turns, with all the others suspended.

A shared machine's speed drifts by a third within minutes. Turns of a few seconds give every
program the same mix of fast and slow spells, which one long run after another does not.
"""

import contextlib
import json
import subprocess
import time
from pathlib import Path

import psutil

UNTIMED_UPDATES = 100
DEADLINE_S = 300


class Contender:
    """A command that trains for ever, and appends `updates` and `wall_s` to a JSON lines file."""

    def __init__(self, command: list[str], progress: Path, stdout: Path) -> None:
        self._progress = progress
        with stdout.open("w") as file:
            self._process = subprocess.Popen(command, stdout=file)
        self._family = [psutil.Process(self._process.pid)]

    def warm_up(self) -> None:
        self._wait_for(lambda reports: reports and reports[-1]["updates"] >= UNTIMED_UPDATES)
        self._family += self._family[0].children(recursive=True)
        self._suspend()

    def take_turn(self, seconds: float) -> float:
        """Updates per second, between two reports that were both made within the turn."""
        seen = len(self._reports())
        self._resume()
        first = self._wait_for(lambda reports: len(reports) >= seen + 2)
        last = self._wait_for(lambda reports: reports[-1]["wall_s"] >= first["wall_s"] + seconds)
        self._suspend()
        return (last["updates"] - first["updates"]) / (last["wall_s"] - first["wall_s"])

    def close(self) -> None:
        self._resume()
        self._process.terminate()
        self._process.wait()

    def _reports(self) -> list[dict]:
        text = self._progress.read_text() if self._progress.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def _wait_for(self, condition) -> dict:
        deadline = time.monotonic() + DEADLINE_S
        while not condition(reports := self._reports()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"no progress from {self._process.args}")
            time.sleep(0.5)
        return reports[-1]

    def _suspend(self) -> None:
        for process in self._family:
            process.suspend()

    def _resume(self) -> None:
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
