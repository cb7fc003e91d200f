"""The replay case on cpprb, in this process: what it costs with no network in between."""

import numpy as np
from cpprb import PrioritizedReplayBuffer
from replay_phases import random_rows, run_phases
from reporting import given_settings


def main() -> None:
    settings = given_settings()
    rows, rng = random_rows(settings), np.random.default_rng(settings["seed"])
    layout = {name: {"shape": column.shape[1:]} for name, column in rows.items()}
    buffer = PrioritizedReplayBuffer(settings["capacity"], layout, alpha=settings["alpha"])
    count = settings["batch_size"] * settings["batches_per_call"]

    def insert() -> int:
        buffer.add(**rows)
        return len(rows["obs"])

    def sample() -> int:
        drawn = buffer.sample(count, beta=settings["beta"])
        buffer.update_priorities(drawn["indexes"], rng.random(count))
        return count

    run_phases(settings, insert, sample)


if __name__ == "__main__":
    main()
