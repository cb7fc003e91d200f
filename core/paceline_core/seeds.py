"""Independent random streams, all derived from the run's one seed."""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

# Simulators take a signed 32-bit int, and a vector env adds each env's index to its seed.
_ENV_SEEDS = (1 << 31) - (1 << 20)
TORCH_GENERATOR = threading.RLock()  # held while torch's global generator is seeded or borrowed


class Stream(IntEnum):
    """What random numbers are for. Each use has a stream of its own."""

    ENVS = 0
    ACTIONS = 1
    SHARD = 2
    SHARD_SPLIT = 3
    LEARNER = 4
    EVALUATION = 5
    SELECTION = 6  # the episodes that choose the best policy, so that `evaluate` plays fresh ones
    MINIBATCHES = 7
    GLOBALS = 8
    POLICIES = 9  # of a multi-agent run, each of which draws its own streams from that
    OPPONENTS = 10


def derive_seed(seed: int, stream: Stream, *place: int) -> int:
    """A 32-bit seed for one place in a stream, such as (worker, generation, env).

    Adding an index to `seed` would make neighbouring workers, and neighbouring runs, overlap.
    """
    drawn = int(np.random.SeedSequence(seed, spawn_key=(stream, *place)).generate_state(1)[0])
    for_envs = stream in (Stream.ENVS, Stream.EVALUATION, Stream.SELECTION)
    return drawn % _ENV_SEEDS if for_envs else drawn


def seed_globals(seed: int, *place: int) -> None:
    """Seeds `random`, numpy and torch, each differently, or two would give the same bits."""
    seeds = np.random.SeedSequence(seed, spawn_key=(Stream.GLOBALS, *place)).generate_state(3)
    random.seed(int(seeds[0]))
    np.random.seed(seeds[1])
    if torch := sys.modules.get("torch"):
        with TORCH_GENERATOR:
            torch.default_generator.manual_seed(int(seeds[2]))


@contextlib.contextmanager
def preserved_generators() -> Iterator[None]:
    """Restores the global generators afterwards, for a run in the user's own process."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
