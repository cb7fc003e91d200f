"""The ways to get figures out of one run of a contestant."""

import math
import statistics
import subprocess
from collections.abc import Callable

from harness.contestant import EndedError, Report, Running

Figures = dict[str, float]
Measure = Callable[[Running, float], Figures]  # given the seconds over which to take a rate


def reported(*names: str) -> Measure:
    """For contestants that time themselves."""

    def measure(run: Running, window_s: float) -> Figures:
        report = run.wait_for(bool)
        return {name: report[name] for name in names}

    return measure


def sampling_rate(run: Running, window_s: float) -> Figures:
    """In one long window, since slow envs deliver their steps in rare lumps."""
    began = run.wait_for(lambda report: report["updates"])
    first = run.wait_for(lambda report: report["steps_trained"] > began["steps_trained"])
    last = run.wait_for(lambda report: report["wall_s"] >= first["wall_s"] + window_s)
    steps = last["steps_sampled"] - first["steps_sampled"]
    return {"steps_sampled_per_s": steps / (last["wall_s"] - first["wall_s"])}


def gpu_share(run: Running, window_s: float) -> Figures:
    """The percentage of time in which the first GPU runs a kernel, as its driver counts it."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    first, shares = run.wait_for(lambda report: report["updates"] > 100), []
    while run.wait_for(bool)["wall_s"] < first["wall_s"] + window_s:
        shares.append(float(subprocess.check_output(query)))
    return {"busy": statistics.fmean(shares)}


def first_update(run: Running, window_s: float) -> Figures:
    """And its memory some seconds later."""
    first = run.wait_for(lambda report: report["updates"])
    seconds = run.age_s
    run.wait_for(lambda report: report["wall_s"] >= first["wall_s"] + window_s / 2)
    return {"seconds": seconds, "pss_mb": run.pss_bytes() / 1e6}


def until_compiled(run: Running, window_s: float) -> Figures:
    """From the first update."""
    first = run.wait_for(lambda report: report["updates"])
    return {"seconds": run.wait_for(lambda report: report["compiled"])["wall_s"] - first["wall_s"]}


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
