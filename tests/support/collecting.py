"""Real fragments, made without a run."""

import numpy as np

from paceline_actors.env_batch import open_envs
from paceline_actors.envs import EnvSource
from paceline_actors.tape import Tape
from paceline_core.fragment import Schema
from paceline_core.settings.groups import EnvSettings
from paceline_core.spaces import Spaces
from toy_envs import Counter

COUNTER_SPACES = Spaces.of(Counter.observation_space, Counter.action_space)
COUNTER_SCHEMA = Schema.of(COUNTER_SPACES)


def action_for(obs):
    """An action from which the observation that it was chosen for can be told."""
    return np.sin(obs @ [[1], [0.1], [0.01]]).astype(np.float32)


def collect(env="toy_envs:Counter", envs=1, length=4, context=0, choose=action_for, **config):
    """Yields the experience of one fragment after another."""
    source = EnvSource(EnvSettings(env=env, env_config=config))
    spaces = source.spaces()
    batch = open_envs(source, spaces, envs)
    tape = Tape(Schema.of(spaces), batch.reset(range(envs)), length, context, first_episode_id=100)
    while True:
        while not tape.full:
            actions = {"action": choose(tape.obs["obs"])}
            tape.record_actions(actions)
            tape.record_outcome(batch.step(actions))
        yield tape.cut()
