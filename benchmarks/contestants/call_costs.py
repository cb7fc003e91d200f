"""The CPU time that a fragment costs each role, from a flood of them that earns no update."""

import time

import psutil
from reporting import Reporter, given_settings
from swarm import swarming

from paceline.planning.plan import Plan
from paceline.planning.planner import make_plan
from paceline_core.settings.resolve import resolve


def microseconds(plan: Plan, window_s: float, always_stale: bool) -> dict[str, float]:
    """By role, for each fragment."""
    with swarming(plan, always_stale) as swarm:

        def used() -> dict[str, float]:
            return {n: sum(psutil.Process(pid).cpu_times()[:2]) for n, pid in swarm.pids.items()}

        first = swarm.status_once(lambda status: all(status.worker_steps))
        before = used()
        time.sleep(window_s)
        fragments, after = swarm.learner.status().fragments - first.fragments, used()
    return {name: 1e6 * (after[name] - before[name]) / fragments for name in after}


def main() -> None:
    settings = given_settings()
    window_s, plan = settings.pop("window_s"), make_plan(resolve(settings))
    plain, stale = (microseconds(plan, window_s / 2, each) for each in (False, True))
    # The shard's work is the same both times, so it shows how the machine's speed has drifted.
    weights = stale["learner"] * plain["shard-0"] / stale["shard-0"] - plain["learner"]
    Reporter().report(learner_us=plain["learner"], shard_us=plain["shard-0"], weights_us=weights)


if __name__ == "__main__":
    main()
