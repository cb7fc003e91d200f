"""The worker role: take a permit, collect a fragment, send it to a shard, and repeat."""

import contextlib
import json
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from paceline_actors.acting import Actor
from paceline_actors.agents.rollouts import GameRollouts
from paceline_actors.envs.source import EnvSource
from paceline_actors.rollouts import EnvRollouts, Place, Rollouts
from paceline_actors.simulators.rollouts import SimulatorRollouts
from paceline_actors.simulators.server import Endpoint
from paceline_core.data.fragment import Fragment
from paceline_core.data.transitions import steps_of
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.roles.callbacks import ON_SAMPLE_END, Callbacks
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.roles.role import Peers
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Credentials
from paceline_core.seeds import Stream
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.agents import Agents
from paceline_core.spaces.codec import Spaces
from paceline_protos.v1.learner_pb2 import WorkerId
from paceline_replay.client.shards import ReplayWriter

_IDLE_POLL_S = 0.1
_SOUND_AFTER_POLLS = 100  # a worker that idles this long is not failing over and over


class Worker:
    """A rollout worker. The learner tells it which policies to build, and how to explore."""

    address = None  # a worker serves no other role

    def __init__(
        self,
        identity: WorkerId,
        settings: Settings,
        callbacks: Sequence[str],
        spaces: Spaces,
        agents: Agents | None,
        credentials: Credentials,
        heartbeat: Heartbeat,
        endpoint: Endpoint | None = None,
    ) -> None:
        """With an `endpoint`, simulators connect to it in place of envs."""
        self._heartbeat = heartbeat
        self._identity = identity
        # A fragment that may be unlike what was permitted is counted before the next is asked for.
        lockstep = settings.must_repeat and not settings.compute.reproducible
        self._awaits_count = settings.rollout.whole_episodes or bool(agents and lockstep)
        self._callbacks = callbacks
        self._credentials = credentials
        place = Place(identity, settings, heartbeat)
        self._source: EnvSource | None = None
        if endpoint:
            self._rollouts: Rollouts = SimulatorRollouts(place, spaces, endpoint)
        else:
            self._source = envs = EnvSource(settings.env, place.seed(Stream.GLOBALS))
            self._rollouts = (
                GameRollouts(place, envs, agents) if agents else EnvRollouts(place, envs, spaces)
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
        with contextlib.closing(self._rollouts):
            self.stop()

    def _rollout_loop(self, learner: LearnerClient, replay: ReplayWriter) -> None:
        identity, watched = self._identity, self._heartbeat.watched
        callbacks = watched(Callbacks, self._callbacks)
        joined = learner.join(identity)
        policies = [Policy(PolicySpec.model_validate_json(spec)) for spec in joined.policy_specs]
        actors = [*map(Actor, policies)]
        self._rollouts.begin(actors, joined.context_steps)

        permit, options = None, ""
        while self._await_envs(replay):
            if (permit := learner.acquire_permit(identity, permit)).training_ended:
                self._rollouts.finish(lambda: learner.status().end_reason)
                return
            for actor, acting in zip(actors, permit.policies, strict=True):
                if weights := acting.weights:
                    actor.load(weights)
            if permit.env_options != options and self._source:
                self._source.options = json.loads(options := permit.env_options)

            if not (parts := self._rollouts.collect(permit, self._stopped.is_set)):
                if self._stopped.is_set():
                    return
                learner.return_permit(permit.serial)
                continue
            fragments = []
            for part in parts:
                version = permit.policies[part.policy].weights_version
                fragment = Fragment(
                    identity.index, permit.unroll_id, permit.serial, version, **part._asdict()
                )
                fragments.append(self._completed(fragment, policies[part.policy], callbacks))
            replay.send(*fragments)
            if self._awaits_count:
                replay.flush()

    def _await_envs(self, replay: ReplayWriter) -> bool:
        """Waits, with no permit, while no simulator is ready. False once it is stopped."""
        polls = 0
        while not self._rollouts.wants_permit(_IDLE_POLL_S if polls else 0):
            replay.flush()  # the permit of a fragment that was lost would stay open meanwhile
            if self._stopped.is_set():
                return False
            if (polls := polls + 1) == _SOUND_AFTER_POLLS:
                self._heartbeat.delivered()
        return True

    def _completed(self, fragment: Fragment, policy: Policy, callbacks: Callbacks) -> Fragment:
        """With what `on_sample_end` makes of it, and with the policy's estimates."""
        watched = self._heartbeat.watched
        steps = partial(steps_of, fragment, policy.spec.spaces)
        if custom := watched(callbacks.call, ON_SAMPLE_END, steps):
            fragment = replace(fragment, custom=custom)
        if policy.spec.estimates_values:
            return replace(fragment, experience=watched(policy.with_values, fragment.experience))
        return fragment
