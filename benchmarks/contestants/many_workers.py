"""A whole run with simulated workers. Fails unless the ratio is exact and every worker is fed."""

import time

import numpy as np
from reporting import Reporter, given_settings
from swarm import swarming

from paceline.planning.planner import make_plan
from paceline_core.settings.resolve import resolve


def main() -> None:
    plan = make_plan(resolve(given_settings()))
    total = plan.settings.stop.total_steps
    with swarming(plan) as swarm:
        # Timed after the first rush for permits, and only while fragments still arrive.
        first = swarm.status_once(lambda status: status.steps_sampled > total / 2)
        began, before = time.monotonic(), swarm.cpu_seconds()
        last = swarm.status_once(lambda status: status.steps_sampled >= total)
        rate = (last.updates - first.updates) / (time.monotonic() - began)
        after = swarm.cpu_seconds()
        final = swarm.status_once(lambda status: status.end_reason)
    if final.updates != plan.total_updates:
        raise SystemExit(f"{final.updates} updates were made, and {plan.total_updates} were due")
    gained = np.subtract(last.worker_steps, first.worker_steps)
    least_share = gained.min() / gained.mean()
    if least_share < 0.5:
        raise SystemExit(f"one worker got only {least_share:.0%} of an even share")
    spent_s, fragments = {n: after[n] - before[n] for n in after}, last.fragments - first.fragments
    learner_s = spent_s.pop("learner")
    Reporter().report(
        updates_per_s=rate,
        least_share_percent=100 * least_share,
        fragments_per_learner_s=fragments / learner_s,
        fragments_per_shard_s=fragments / sum(spent_s.values()),
    )


if __name__ == "__main__":
    main()
