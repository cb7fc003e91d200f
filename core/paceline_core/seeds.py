"""Independent random streams, all derived from the run's one seed."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    ENVS = 0
    ACTIONS = 1
    SHARD = 2
    SHARD_SPLIT = 3
    LEARNER = 4
    EVALUATION = 5
    SELECTION = 6  # the episodes that choose the best policy, so that `evaluate` plays fresh ones
    MINIBATCHES = 7


def derive_seed(seed: int, stream: Stream, *place: int) -> int:
    """A 32-bit seed for one place in a stream, such as (worker, generation, env).

    Adding an index to `seed` would make neighbouring workers, and neighbouring runs, overlap.
    """
    return int(np.random.SeedSequence(seed, spawn_key=(stream, *place)).generate_state(1)[0])
