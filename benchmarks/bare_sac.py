"""Calls Paceline's SAC `update`, and nothing else, until it is killed.

Usage: bare_sac.py CASE_JSON. Prints the count of updates and the time, as JSON lines.
"""

import itertools
import json
import sys
import time

import numpy as np
import torch

from paceline_actors.env_batch import open_envs
from paceline_actors.envs import EnvSource
from paceline_actors.tape import Tape
from paceline_core.fragment import Schema
from paceline_core.settings.resolve import resolve
from paceline_learner.algorithms import build_algorithm
from paceline_learner.batch import make_batches
from paceline_replay.store import Store
from paceline_replay.windows import Horizon

STEPS = 2000
BATCHES = 500


def main() -> None:
    settings = resolve(json.loads(sys.argv[1]))
    torch.set_num_threads(settings.compute.num_threads)
    torch.set_flush_denormal(True)

    source, rng = EnvSource(settings.env), np.random.default_rng(0)
    spaces = source.spaces()
    envs, schema = open_envs(source, spaces, range(1)), Schema.of(spaces)
    tape = Tape(schema, envs.reset([0]), STEPS, context=0, first_episode_id=0)
    while not tape.full:
        tape.record_actions(actions := {"action": spaces.action_leaf.uniform(rng, 1)})
        tape.record_outcome(envs.step(actions))
    experience, horizon = tape.cut(), Horizon(1, settings.training.gamma)
    store = Store(schema, STEPS, 2 * STEPS, horizon)
    store.add(experience, horizon.windows(experience.slices))

    size, device = settings.pacing.train_batch_size, torch.device(settings.compute.device)
    rows = store.transitions(rng.integers(len(store), size=BATCHES * size))
    batches = make_batches(rows, size, spaces, device)
    spec = settings.policy_spec(spaces)
    algorithm = build_algorithm(settings.training, spec, device, settings.compute.seed)
    for updates, batch in enumerate(itertools.cycle(batches)):
        if updates % 25 == 0:
            print(json.dumps({"updates": updates, "wall_s": time.monotonic()}), flush=True)
        algorithm.update(batch, step=updates)


if __name__ == "__main__":
    main()
