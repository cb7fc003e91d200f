"""Calls Paceline's SAC `update` on batches that are already in memory, and does nothing else."""

import itertools

import numpy as np
import torch
from random_steps import random_steps
from reporting import Reporter, given_settings

from paceline.planning import make_plan
from paceline.roles import _learner_threads
from paceline.tuning import keep_freed_memory
from paceline_core.fragment import Schema
from paceline_core.settings.resolve import resolve
from paceline_learner.algorithms import build_algorithm
from paceline_learner.off_policy.batch import make_batches
from paceline_replay.store import Store
from paceline_replay.windows import Horizon

STEPS = 2000
BATCHES = 500


def main() -> None:
    plan, reporter = make_plan(resolve(given_settings())), Reporter()
    settings = plan.settings
    torch.set_num_threads(_learner_threads(settings))  # as many as the run's learner gets
    torch.set_flush_denormal(True)
    keep_freed_memory()

    experience, horizon = random_steps(plan, 1, STEPS), Horizon(1, settings.training.gamma)
    store = Store(Schema.of(plan.spaces), STEPS, 2 * STEPS, horizon)
    store.add(experience, horizon.windows(experience.slices))

    size, device = settings.pacing.train_batch_size, torch.device(settings.compute.device)
    rows = store.transitions(np.random.default_rng(0).integers(len(store), size=BATCHES * size))
    batches = make_batches(rows, size, plan.spaces, device)
    algorithm = build_algorithm(settings.training, plan.policy_spec, device, settings.compute.seed)
    for updates, batch in enumerate(itertools.cycle(batches), 1):
        algorithm.update(batch, step=updates)
        if reporter.is_due:
            reporter.report(updates=updates)


if __name__ == "__main__":
    main()
