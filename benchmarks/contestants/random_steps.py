"""Real fragments of Paceline's, made without a run."""

import numpy as np

from paceline.plan import Plan
from paceline_actors.env_batch import open_envs
from paceline_actors.envs import EnvSource
from paceline_actors.tape import Tape
from paceline_core.fragment import Experience, Schema


def random_steps(plan: Plan, envs: int, length: int) -> Experience:
    spaces, rng = plan.spaces, np.random.default_rng(0)
    batch = open_envs(EnvSource(plan.settings.env), spaces, range(envs))
    tape = Tape(Schema.of(spaces), batch.reset(range(envs)), length, context=0, first_episode_id=0)
    while not tape.full:
        tape.record_actions(actions := {"action": spaces.action_leaf.uniform(rng, envs)})
        tape.record_outcome(batch.step(actions))
    return tape.cut()
