"""The ways to get figures out of one run of a contestant."""

import math
from collections.abc import Callable

from harness.contestant import EndedError, Report, Running

Figures = dict[str, float]
Measure = Callable[[Running, float], Figures]  # given the seconds over which to take a rate

_WARM_UP_S = 2.0


def steady_rate(count: str) -> Measure:
    """How fast a report's field grows, by the contestant's own clock; and its memory after that."""

    def measure(run: Running, window_s: float) -> Figures:
        def seconds_after(earlier: Report, seconds: float) -> Report:
            """One that shows progress, or a contestant that trains in bursts could score 0."""
            due_s, done = earlier["wall_s"] + seconds, earlier[count]
            return run.wait_for(lambda report: report["wall_s"] >= due_s and report[count] > done)

        first = seconds_after(run.wait_for(lambda report: report[count]), _WARM_UP_S)
        last = seconds_after(first, window_s)
        rate = (last[count] - first[count]) / (last["wall_s"] - first["wall_s"])
        return {f"{count}_per_s": rate, "pss_mb": run.pss_bytes() / 1e6}

    return measure


def reported(*names: str) -> Measure:
    """For contestants that time themselves."""

    def measure(run: Running, window_s: float) -> Figures:
        report = run.wait_for(bool)
        return {name: report[name] for name in names}

    return measure


def busy_share(run: Running, window_s: float) -> Figures:
    """In percent. A report's waits are those of the last half minute, so it outwaits warm-up."""
    first = run.wait_for(lambda report: report["updates"])
    last = run.wait_for(lambda report: report["wall_s"] >= first["wall_s"] + max(window_s, 31))
    return {"busy": 100 * (1 - last["waited_for_workers"] - last["waited_for_replay"])}


def first_update(run: Running, window_s: float) -> Figures:
    run.wait_for(lambda report: report["updates"])
    return {"seconds": run.age_s}


def solved(stop_return: float, episodes: int) -> Measure:
    """Seconds from the command until that many training episodes in a row have this mean return.

    A run that uses up its steps first takes for ever, so it counts against the median.
    """

    def is_solved(report: Report) -> bool:
        enough = report.get("episodes", 0) >= episodes
        return enough and report["episode_return_mean"] >= stop_return

    def measure(run: Running, window_s: float) -> Figures:
        try:
            report = run.wait_for(is_solved)
        except EndedError:
            return {"seconds": math.inf}
        return {"seconds": run.age_s, "steps": report["steps_sampled"]}

    return measure
