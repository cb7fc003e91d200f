"""Real fragments, made without a run."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.planning.probing import Probe
from paceline_actors.collector import FixedLengthCollector, RolloutBuffer, WholeEpisodeCollector
from paceline_actors.envs.batch import open_envs
from paceline_actors.envs.source import EnvSource
from paceline_core.data.fragment import Experience, Schema, Slices
from paceline_core.settings.env import EnvSettings
from paceline_core.spaces.codec import Spaces
from toy_envs import Counter

COUNTER_SPACES = Spaces.of(Counter.observation_space, Counter.action_space)
COUNTER_SCHEMA = Schema.of(COUNTER_SPACES)


def action_for(obs):
    """An action from which the observation that it was chosen for can be told."""
    return np.sin(obs @ [[1], [0.1], [0.01]]).astype(np.float32)


def spaces_for(env, **config):
    return Probe(apart=False).properties_of(EnvSettings(env=env, env_config=config)).spaces


def collect(
    env="toy_envs:Counter", envs=1, length=4, context=0, choose=action_for, whole=False, **config
):
    """Yields the experience of one fragment after another."""
    source = EnvSource(EnvSettings(env=env, env_config=config))
    spaces = spaces_for(env, **config)
    batch, schema = open_envs(source, spaces, range(envs)), Schema.of(spaces)
    rows = 3 if whole else length  # so that episodes outlast the rollout buffer
    buffer = RolloutBuffer(schema, batch.reset(range(envs)), rows, context, first_episode_id=100)
    collector = (
        WholeEpisodeCollector(batch, buffer, length, schema)
        if whole
        else FixedLengthCollector(batch, buffer)
    )
    while True:
        yield collector.collect(
            lambda obs, _: {"action": choose(obs.get("obs", obs))}, lambda: False
        )


def layouts(test):
    """Runs a test on many ways in which episodes can fall into fragments."""
    return settings(max_examples=150)(
        given(
            env=st.sampled_from(["toy_envs:Counter", "toy_envs:NativeCounter-v0"]),
            envs=st.integers(1, 3),
            length=st.integers(1, 7),
            lengths=st.lists(st.integers(1, 9), min_size=1, max_size=3),
            data=st.data(),
        )(test)
    )


def as_experience(lengths, endings, obs, **steps):
    """Slices of these lengths and endings, each of an episode of its own, around given columns."""
    zeros = np.zeros(len(lengths), int)
    ids, endings = np.arange(len(lengths)), np.array(endings, np.uint8)
    return Experience(
        Slices(ids, zeros, np.array(lengths), zeros, endings, zeros), {"obs": obs}, steps
    )
