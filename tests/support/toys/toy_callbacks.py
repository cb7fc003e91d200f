"""Callbacks that write what they get into the current directory."""

import json
import os
import threading
from pathlib import Path

import numpy as np


class Witness:
    def on_sample_end(self, steps):
        np.savez(f"steps-{steps['worker'][0]}-{steps['unroll_id'][0]:06}.npz", **steps)

    def on_episode_end(self, episode):
        self._write("episodes.jsonl", episode | {"pid": os.getpid()})

    def on_report(self, report):
        self._write("reports.jsonl", report)

    def _write(self, name, line):
        with Path(name).open("a") as file:
            print(json.dumps(line), file=file)


class Vandal:
    """Spoils all that it is given, which must change nothing for anyone else."""

    def on_sample_end(self, steps):
        for column in steps.values():
            column[...] = 1

    def on_episode_end(self, episode):
        episode.clear()

    def on_report(self, report):
        report.clear()


class Raising:
    """Raises in the hook that RAISE_IN names."""

    def __init__(self):
        self._maybe("__init__")

    def on_sample_end(self, steps):
        self._maybe("on_sample_end")

    def on_episode_end(self, episode):
        self._maybe("on_episode_end")

    def on_report(self, report):
        self._maybe("on_report")

    def _maybe(self, hook):
        if os.environ["RAISE_IN"] == hook:
            raise KeyError("the callback broke")


class Misspelt:
    def on_episode_step(self, episode):
        pass


class Stuck:
    def on_episode_end(self, episode):
        threading.Event().wait()


class RllibStyle:
    def on_episode_end(self, *, episode, **others):
        pass


class Awaited:
    async def on_report(self, report):
        pass


class Demanding(Stuck):
    def __init__(self, path):
        pass
