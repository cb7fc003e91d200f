"""Kills a run's only shard once it is full, and times the wait until the run goes on."""

import json
import time
from pathlib import Path

import psutil
from reporting import Reporter, given_settings

import paceline


def shard() -> psutil.Process:
    roles = json.loads(Path("trained/run.json").read_text())["roles"]
    return next(psutil.Process(role["pid"]) for role in roles if role["role"] == "shard")


def main() -> None:
    settings = given_settings()
    with paceline.start(settings, "trained") as run:
        reports = iter(run)
        next(report for report in reports if report["replay_size"] == settings["replay_capacity"])
        shard().kill()
        began = time.monotonic()
        lost = next(report for report in reports if report["restarts"])
        # Two fragments, since the receipt of one may have been on its way.
        past = (
            lost["steps_sampled"]
            + settings["num_envs_per_worker"] * settings["rollout_fragment_length"]
        )
        last = next(report for report in reports if report["steps_sampled"] > past)
        waited_s, spent = time.monotonic() - began, shard().cpu_times()
        run.stop()
    if (last["restarts"], last["replay_size"]) != (1, settings["replay_capacity"]):
        raise SystemExit("the shard was not rebuilt")
    Reporter().report(waited_s=waited_s, shard_cpu_s=spent.user + spent.system)


if __name__ == "__main__":
    main()
