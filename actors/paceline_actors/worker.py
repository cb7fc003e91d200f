"""The worker role: take a permit, collect a fragment, send it to a shard, and repeat."""

import contextlib
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from paceline_actors.acting import Actor
from paceline_actors.collector import (
    FixedLengthCollector,
    RolloutBuffer,
    WholeEpisodeCollector,
    refuse_not_finite,
)
from paceline_actors.envs.batch import open_envs
from paceline_actors.envs.source import EnvSource
from paceline_core.data.fragment import Fragment, Schema
from paceline_core.data.transitions import steps_of
from paceline_core.policy.history import History
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.roles.callbacks import ON_SAMPLE_END, Callbacks
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.roles.role import Peers
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Credentials
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.groups import MAX_WORKERS
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.agents import Agents
from paceline_core.spaces.codec import ACTION, MASK, Spaces
from paceline_core.spaces.columns import Columns
from paceline_core.spaces.leaves import Box, Discrete
from paceline_protos.v1.learner_pb2 import Exploration, WorkerId
from paceline_replay.client.shards import ReplayWriter

# Each worker, and each replacement of one, numbers its episodes in a range of its own.
_EPISODE_IDS_PER_GENERATION = 10**11
_BUFFER_LENGTH_FOR_EPISODES = 64


class Worker:
    """A rollout worker. The learner tells it which policy to build, and how to explore."""

    address = None  # a worker serves no calls

    def __init__(
        self,
        identity: WorkerId,
        settings: Settings,
        callbacks: Sequence[str],
        spaces: Spaces,
        agents: Agents | None,
        credentials: Credentials,
        heartbeat: Heartbeat,
    ) -> None:
        env, rollout, seed = settings.env, settings.rollout, settings.compute.seed
        self._heartbeat = heartbeat
        self._identity = identity
        self._rollout = rollout
        self._callbacks = callbacks
        self._spaces = spaces
        self._credentials = credentials
        place = (identity.index, identity.generation)
        count = rollout.num_envs_per_worker
        self._env_seeds = [derive_seed(seed, Stream.ENVS, *place, env) for env in range(count)]
        self._rng = np.random.default_rng(derive_seed(seed, Stream.ACTIONS, *place))
        native = not rollout.whole_episodes  # only plain envs can pause
        self._source = EnvSource(env, derive_seed(seed, Stream.GLOBALS, *place))
        self._envs = open_envs(
            self._source, spaces, range(count), identity.index, native, heartbeat
        )
        self._stopped = threading.Event()
        self._connections: list[LearnerClient | ReplayWriter] = []

    def run(self, peers: Peers) -> None:
        learner = LearnerClient(peers.learner, self._credentials)
        # A failed send ends the wait for a permit, which the lost fragment might block for ever.
        replay = ReplayWriter(
            peers.shards,
            self._credentials,
            on_error=learner.close,
            on_delivery=self._heartbeat.delivered,
            meters=self._heartbeat.meters,
        )
        self._connections = [learner, replay]
        try:
            if not self._stopped.is_set():
                self._rollout_loop(learner, replay)
        except Exception:
            if not self._stopped.is_set():  # stopping cancels the calls under way
                replay.flush()  # if a send failed, that is the cause to report
                raise
        self._stopped.wait()

    def stop(self) -> None:
        self._stopped.set()
        for connection in self._connections:
            connection.close()

    def close(self) -> None:
        with contextlib.closing(self._envs):
            self.stop()

    def _rollout_loop(self, learner: LearnerClient, replay: ReplayWriter) -> None:
        identity, watched = self._identity, self._heartbeat.watched
        callbacks = watched(Callbacks, self._callbacks)
        joined = learner.join(identity)
        policy = Policy(PolicySpec.model_validate_json(joined.policy_specs[0]))
        collector = self._collector(policy.spec, joined.context_steps)
        actor = Actor(policy)
        history = History(policy.spec, self._rollout.num_envs_per_worker)

        permit, options = None, ""
        while not (permit := learner.acquire_permit(identity, permit)).training_ended:
            (acting,) = permit.policies
            if weights := acting.weights:
                actor.load(weights)
            version = acting.weights_version
            if permit.env_options != options:
                self._source.options = json.loads(options := permit.env_options)

            act = self._exploring_policy(actor, acting.exploration)
            choose = partial(watched, history.choose, act)
            if (experience := collector.collect(choose, self._stopped.is_set)) is None:
                return
            refuse_not_finite(experience)

            info = self._envs.episode_info.take()
            fragment = Fragment(
                identity.index, permit.unroll_id, permit.serial, version, experience, info
            )
            steps = partial(steps_of, fragment, self._spaces)
            if custom := watched(callbacks.call, ON_SAMPLE_END, steps):
                fragment = replace(fragment, custom=custom)
            if policy.spec.estimates_values:
                fragment = replace(fragment, experience=watched(policy.with_values, experience))
            replay.send(fragment)
            if self._rollout.whole_episodes:
                replay.flush()  # it may be far longer than permitted, so the ledger counts it first

    def _collector(
        self, spec: PolicySpec, context_steps: int
    ) -> FixedLengthCollector | WholeEpisodeCollector:
        length, whole = self._rollout.rollout_fragment_length, self._rollout.whole_episodes
        generation = self._identity.generation
        id_range = MAX_WORKERS + generation if generation else self._identity.index
        buffer = RolloutBuffer(
            Schema.of(self._spaces, False, spec.records_behaviour, spec.memory_size),
            self._envs.reset(self._env_seeds),
            _BUFFER_LENGTH_FOR_EPISODES if whole else length,
            context_steps,
            first_episode_id=id_range * _EPISODE_IDS_PER_GENERATION,
        )
        if not whole:
            return FixedLengthCollector(self._envs, buffer)
        return WholeEpisodeCollector(self._envs, buffer, length, spec.fragment_schema)

    def _exploring_policy(
        self, actor: Actor, exploration: Exploration
    ) -> Callable[[Columns], Columns]:
        count = self._rollout.num_envs_per_worker
        if exploration.uniform:
            if not actor.has_memory:
                return self._random_actions
            # The memory follows the episode, for replay and for when the warm-up ends.
            return lambda obs: actor.act(obs) | self._random_actions(obs)
        exponents = np.linspace(exploration.first_exponent, exploration.last_exponent, count)
        levels = (exploration.level**exponents).astype(np.float32)
        return partial(actor.explore, levels=levels, rng=self._rng)

    def _random_actions(self, obs: Columns) -> Columns:
        action, count = self._spaces.action_leaf, self._rollout.num_envs_per_worker
        if isinstance(action, Discrete):
            return {ACTION: action.uniform(self._rng, count, obs.get(MASK))}
        assert isinstance(action, Box), "the algorithms that warm up take no other"
        return {ACTION: action.uniform(self._rng, count)}
