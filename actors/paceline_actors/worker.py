"""The worker role: take a permit, collect a fragment, send it to a shard, and again."""

import contextlib
import threading
from collections.abc import Callable

import numpy as np
import torch

from paceline_actors.checks import check_finite
from paceline_actors.env_batch import open_envs
from paceline_actors.envs import EnvSource
from paceline_actors.tape import Tape
from paceline_core.columns import Columns
from paceline_core.fragment import Fragment, Schema
from paceline_core.learner_client import LearnerClient
from paceline_core.policy import Policy
from paceline_core.policy_spec import PolicySpec
from paceline_core.role import Peers
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.groups import MAX_WORKERS, EnvSettings, RolloutSettings
from paceline_core.spaces import Spaces
from paceline_core.weights import load_weights
from paceline_protos.v1.learner_pb2 import WorkerId
from paceline_replay.client import ReplayWriter

# Each life of each worker numbers its episodes in a range of its own.
_EPISODE_IDS_PER_LIFE = 10**11


class Worker:
    """Knows no algorithm: the learner says which policy to build, and how to explore."""

    address = None

    def __init__(
        self,
        identity: WorkerId,
        env: EnvSettings,
        rollout: RolloutSettings,
        spaces: Spaces,
        seed: int,
        token: str,
    ) -> None:
        self._identity = identity
        self._rollout = rollout
        self._spaces = spaces
        self._token = token
        life = (identity.index, identity.generation)
        count = rollout.num_envs_per_worker
        self._env_seeds = [derive_seed(seed, Stream.ENVS, *life, env) for env in range(count)]
        self._action_seed = derive_seed(seed, Stream.ACTIONS, *life)
        self._envs = open_envs(EnvSource(env), spaces, count, identity.index)
        self._stopped = threading.Event()
        self._connections: list[LearnerClient | ReplayWriter] = []

    def run(self, peers: Peers) -> None:
        learner = LearnerClient(peers.learner, self._token)
        # A lost fragment leaves its permit open, so the wait for the next one might never end.
        replay = ReplayWriter(peers.shards, self._token, on_error=learner.close)
        self._connections = [learner, replay]
        try:
            if not self._stopped.is_set():
                self._work(learner, replay)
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

    def _work(self, learner: LearnerClient, replay: ReplayWriter) -> None:
        identity, count = self._identity, self._rollout.num_envs_per_worker
        welcome = learner.join(identity)
        policy = Policy(PolicySpec.model_validate_json(welcome.policy_spec))
        rng = np.random.default_rng(self._action_seed)
        generator = torch.Generator().manual_seed(self._action_seed)
        life = identity.generation * MAX_WORKERS + identity.index
        tape = Tape(
            Schema.of(self._spaces),
            self._envs.reset(self._env_seeds),
            self._rollout.rollout_fragment_length,
            welcome.context_steps,
            first_episode_id=life * _EPISODE_IDS_PER_LIFE,
        )

        version = 0
        while not (permit := learner.acquire_permit(identity, version)).training_ended:
            if permit.weights_version != version:
                load_weights(policy, permit.weights)
                version = permit.weights_version
            if permit.exploration.uniform:
                self._fill(tape, lambda _: self._spaces.action.uniform(rng, count))
            else:
                self._fill(tape, lambda obs: policy.explore(obs, generator))
            if self._stopped.is_set():
                return
            experience = tape.cut()
            check_finite(experience)
            replay.send(
                Fragment(identity.index, permit.unroll_id, permit.serial, version, experience)
            )

    def _fill(self, tape: Tape, choose: Callable[[Columns], Columns]) -> None:
        while not (tape.full or self._stopped.is_set()):
            actions = choose(tape.obs)
            tape.record_actions(actions)
            tape.record_outcome(self._envs.step(actions))
