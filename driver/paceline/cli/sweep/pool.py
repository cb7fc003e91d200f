"""Runs a sweep's trials as `paceline train` commands, each on cores and a port of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from paceline.cli.sweep.trials import Trial
from paceline.scripting.progress_bar import main_win_rate
from paceline.storage.config_text import to_yaml
from paceline.storage.reports import is_of_self_play
from paceline.system.interrupts import caught_interrupts
from paceline.system.machine import memory_bytes, usable_cores

_POLL_S = 0.05
_LAST_PORT = 65535
# A run that has only just started dies of the signal.
_INTERRUPTED = {
    status
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    for status in (128 + number, -number)
}


def default_parallel(trials: Sequence[Trial]) -> int:
    """How many runs fit at once, with a core for each learner and worker, and memory for replay."""
    cores, most = len(usable_cores()), len(trials)
    for plan in (trial.plan for trial in trials if trial.plan):
        settings, rollout = plan.settings, plan.settings.rollout
        workers = 0 if rollout.in_one_process else rollout.worker_count  # under auto, the most
        needed = workers + (settings.compute.num_threads or 1)
        most = min(most, cores // needed, memory_bytes() // 2 // max(1, plan.replay_bytes))
    return max(1, most)


def cores_of(slot: int, slots: int, cores: Sequence[int]) -> Sequence[int]:
    """Even shares, so that wall times can be compared. Too many slots take single cores in turn."""
    share = max(1, len(cores) // slots)
    return cores[(first := slot * share % len(cores)) : first + share]


def run_all(
    trials: Sequence[Trial], slots: int, say: Callable[[str], None]
) -> tuple[int | None, int]:
    """Returns the signal that came, if any, and how many runs failed. A failure stops no other."""
    waiting, ended, signals_sent = deque(trials), 0, 0
    running: dict[int, tuple[Trial, subprocess.Popen[bytes]]] = {}  # by slot
    awaited: Trial | None = None
    stopping = False
    with caught_interrupts() as interrupts, tempfile.TemporaryDirectory() as scratch:
        while running or (waiting and not stopping):
            stopping = stopping or bool(interrupts.first or trials[0].home.loss)
            free = sorted(set(range(slots)) - running.keys())
            if free and waiting and not stopping:
                if not waiting[0].directory.is_live:
                    trial = waiting.popleft()
                    running[free[0]] = trial, _start(trial, free[0], slots, Path(scratch))
                    say(f"Started {trial.label}")
                elif awaited is not waiting[0]:  # it has outlived a sweep that was killed
                    say(f"Waiting for {(awaited := waiting[0]).label}, which is still running")
            if signals_sent < (signals := stopping + interrupts.repeated):
                signals_sent = signals
                for _, process in running.values():
                    process.send_signal(signal.SIGTERM)
            for slot, (trial, process) in list(running.items()):
                if process.poll() is not None:
                    del running[slot]
                    if trial.home.loss is None:
                        trial.unfinished = _why_unfinished(trial, process.returncode)
                        ended += 1
                        say(f"[{ended}/{len(trials)}] {trial.label}: {_ending(trial)}")
            time.sleep(_POLL_S)
    for trial in waiting:
        trial.unfinished = "running" if trial.directory.is_live else "pending"
    return interrupts.first, sum(trial.unfinished == "failed" for trial in trials)


def _start(trial: Trial, slot: int, slots: int, scratch: Path) -> subprocess.Popen[bytes]:
    assert trial.plan is not None
    flat, config = trial.plan.settings.flat(), scratch / f"{slot}.yaml"
    if flat["metrics_port"]:
        flat["metrics_port"] = min(flat["metrics_port"] + slot, _LAST_PORT)
    config.write_text(to_yaml(flat), "utf-8")
    command = ["-m", "paceline", "train", str(config), f"--out={trial.directory.path}", "--resume"]
    with trial.log.open("ab") as log, _pinned_to(cores_of(slot, slots, usable_cores())):
        return subprocess.Popen(
            [sys.executable, "-P", *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


@contextlib.contextmanager
def _pinned_to(cores: Sequence[int]) -> Iterator[None]:
    """A process that starts meanwhile stays on these cores, and so do its children."""
    if sys.platform != "linux":
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _why_unfinished(trial: Trial, exit_status: int) -> str | None:
    if exit_status not in _INTERRUPTED:
        return "failed" if exit_status else None
    assert trial.plan is not None
    if trial.has_finished and trial.directory.read_settings().stop == trial.plan.settings.stop:
        return None  # just before the signal
    return "interrupted"


def _ending(trial: Trial) -> str:
    if trial.unfinished:
        return f"failed; see {trial.log}" if trial.unfinished == "failed" else trial.unfinished
    mean = (summary := trial.summary)["episode_return_mean"]
    reached = "" if mean is None else f", with a return of {mean:,.2f}"
    if mean is None and (best := summary["best_return_mean"]) is not None:
        reached = f", with a best greedy return of {best:,.2f}"
    if is_of_self_play(summary):
        reached = f", and {wins}" if (wins := main_win_rate(summary)) else ""
    untrained = "" if summary["updates"] else ", but made no update"
    return f"finished in {summary['wall_s']:,.0f} s{reached}{untrained}"
