"""The learner role: serve the ledgers, and run the updates that they allow."""

import json
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from paceline_core.data.state import (
    LEARNER_FILE,
    POLICY_FILE,
    REPLAY_FILE,
    join_states,
    pack,
    split_states,
    unpack,
)
from paceline_core.errors import DivergedError, RunError
from paceline_core.policy.files import join_policies
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.roles.role import Peers, Role
from paceline_core.rpc.async_server import AsyncServer, running_future
from paceline_core.rpc.transport import Credentials
from paceline_core.settings.resolved import Settings, with_live_values
from paceline_core.spaces.agents import UNNAMED
from paceline_core.spaces.codec import Spaces
from paceline_learner.follower import Follower
from paceline_learner.off_policy.sampling import GoalEnv
from paceline_learner.pacing.pacer import Pacer
from paceline_learner.pacing.totals import total_status
from paceline_learner.parallel.group import Group, LostLearnerError
from paceline_learner.parallel.orders import Followers
from paceline_learner.policy_learner import PolicyLearner, Shared
from paceline_learner.serving.relays import WorkerConfig
from paceline_learner.serving.service import LearnerService, exploration_for
from paceline_learner.snapshots import Pool, Snapshot, Snapshots
from paceline_learner.trainer import UpdateLock
from paceline_learner.training.devices import device_of_rank, prepare
from paceline_protos.v1.learner_pb2 import JoinResponse, Status
from paceline_replay.client.shards import Shards


def learner_of_rank(
    rank: int,
    settings: Settings,
    policies: Mapping[str, Spaces],
    cores: int,
    host: str,
    credentials: Credentials,
    heartbeat: Heartbeat,
    goal_env: GoalEnv | None = None,
) -> Role:
    arguments = settings, policies, cores, host, credentials, heartbeat, goal_env
    return Follower(rank, *arguments) if rank else Learner(*arguments)


class Learner:
    """Wires the policies, the pacer and the service together, and saves their state."""

    def __init__(
        self,
        settings: Settings,
        policies: Mapping[str, Spaces],
        cores: int,
        host: str,
        credentials: Credentials,
        heartbeat: Heartbeat,
        goal_env: GoalEnv | None = None,
    ) -> None:
        self._goal_env = goal_env
        self._settings = settings
        self._meters = heartbeat.meters
        self._notices: list[str] = []
        self._device = device = device_of_rank(settings, 0, self._notices.append)
        prepare(device)
        self._names = list(policies)
        self._agents = [len(spaces.agents) for spaces in policies.values()]
        self._lock = lock = UpdateLock(heartbeat)
        self._snapshots = Snapshots(settings.evaluation_interval)
        agents, notify = sum(self._agents), self._notices.append
        self._group = Group(0, settings.compute.num_learners, device, heartbeat)
        self._followers = followers = Followers(self._group)
        snapshot = self._snapshot_before
        shared = Shared(device, cores, agents, lock, snapshot, notify, goal_env, [], followers)
        self._policies = each = [
            PolicyLearner(settings, number, spaces, shared)
            for number, spaces in enumerate(policies.values())
        ]
        self._pacer = pacer = Pacer([policy.account for policy in each], settings.stop.stop_return)
        for policy in each:
            policy.connect(pacer)
        self._pool = Pool(settings.agents, self._dump)
        self._host, self._credentials = host, credentials
        self._shards: Future[list[Shards]] = Future()  # the driver's call may overtake `run`
        self._final_policy: Future[bytes] = running_future()
        self._stopped = threading.Event()
        specs = [policy.algorithm.policy.spec_json for policy in each]
        self._worker_config = worker_config = WorkerConfig(
            JoinResponse(policy_specs=specs, context_steps=settings.context_steps),
            lambda number, permit: exploration_for(each[number].settings, permit),
            self._pool.newer_than,
            json.dumps(settings.env.env_options),
        )
        service = LearnerService(
            pacer, worker_config, self._status, self._snapshots, self._final_policy, self
        )
        self._server = AsyncServer(host, credentials, service.register)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        """Each further policy waits for its batches on a thread of its own."""
        numbers, (first, *others) = range(len(self._policies)), self._policies
        shards = [Shards(peers.shards, self._credentials, self._meters, at) for at in numbers]
        self._shards.set_result(shards)
        ends: list[Future[None]] = []
        try:
            self._meet_followers(peers.followers)
            ends += map(self._train_aside, others, shards[1:])
            first.train(shards[0])
            for end in ends:
                end.result()
        except LostLearnerError:
            if not self._stopped.is_set():
                raise
        finally:
            wait(ends)
            # Also when a shard is lost: what was learned until then is still worth having.
            for policy in self._policies:
                policy.compiler.close()
            self._hand_over_policy()
        self._stopped.wait()

    def stop(self) -> None:
        self._pacer.halt()
        self._lock.is_stopped = True
        self._stopped.set()
        self._group.leave("the learner was stopped")

    def close(self) -> None:
        self._snapshots.close(final=None)
        for shards in () if self._shards.cancel() else self._shards.result():
            shards.close()
        self._followers.close()
        self._server.close()
        if self._goal_env:
            self._goal_env.close()

    def change(self, values: Mapping[str, Any]) -> int | None:
        settings = with_live_values(self._settings, values)
        terms = [policy.terms(settings) for policy in self._policies]
        if (step := self._pacer.change(terms)) is not None:
            self._settings = settings
            self._worker_config.env_options = json.dumps(settings.env.env_options)
            for policy in self._policies:
                policy.follow(settings)
        return step

    def policy(self) -> bytes:
        with self._paused():
            return self._dump()

    def checkpoint(self) -> tuple[Status, dict[str, bytes]]:
        """Makes a checkpoint's files, for the driver to write. Training waits only for the copy."""
        shards, states, replay = self._shards.result(), {}, {}
        with self._paused(), self._pacer.paused() as pacing:
            each = zip(self._names, self._policies, shards, pacing, strict=True)
            for name, policy, own_shards, own in each:
                states[name] = policy.state(own_shards, own)
                if self._settings.saves_replay:
                    replay[name] = {"shards": own_shards.inventories(own.rows_counted)}
            copies = {"snapshots": self._snapshots.state(), "pool": self._pool.state()}
            files = {POLICY_FILE: self._dump()}
            status = self._described([own.status for own in pacing])
        if replay:
            files[REPLAY_FILE] = pack(join_states(replay))
        return status, files | {LEARNER_FILE: pack(join_states(states) | copies)}

    def restore(self, data: bytes, shard_rows: Sequence[int], evaluations: int) -> None:
        states = list(split_states(state := unpack(data)).values())
        for policy, own in zip(self._policies, states, strict=True):
            policy.restore(own)
        trained = max(policy.trainer.last_step for policy in self._policies)
        self._snapshots.restore(state["snapshots"], evaluations, trained)
        self._pool.restore(state.get("pool"))
        self._pacer.restore([own["books"] for own in states], self._by_policy(shard_rows))

    def take_warm_start(self, data: bytes, shard_rows: Sequence[int]) -> None:
        states, rows = split_states(unpack(data)).values(), self._by_policy(shard_rows)
        for policy, state, own_rows in zip(self._policies, states, rows, strict=True):
            policy.take_warm_start(state, own_rows)
        self._pool.restore(None)

    def _meet_followers(self, addresses: Sequence[str]) -> None:
        hosts = Counter(address.rpartition(":")[0] for address in (self.address, *addresses))
        for policy in self._policies:
            policy.threads.share_cores(max(hosts.values()))
        self._followers.connect(addresses, self._credentials, self._host)

    def _train_aside(self, policy: PolicyLearner, shards: Shards) -> Future[None]:
        """On a daemon, since Python would wait at its exit for an executor's update that hangs."""
        end: Future[None] = Future()

        def train() -> None:
            try:
                prepare(self._device)
                policy.train(shards)
            except BaseException as error:
                end.set_exception(error)
            else:
                end.set_result(None)

        threading.Thread(target=train, name="policy", daemon=True).start()
        return end

    @contextmanager
    def _paused(self) -> Iterator[None]:
        def collect_results() -> None:
            for policy in self._policies:
                policy.trainer.collect_results(wait=True)
            self._group.check_results()

        with self._lock.paused(collect_results):
            yield

    def _by_policy(self, shard_rows: Sequence[int]) -> list[list[int]]:
        return [own.tolist() for own in np.split(np.array(shard_rows), len(self._policies))]

    def _dump(self) -> bytes:
        files = (policy.trainer.dump() for policy in self._policies)
        return join_policies(dict(zip(self._names, files, strict=True)))

    def _snapshot_before(self, step: int) -> None:
        self._snapshots.before_update(step, self._dump)
        self._pool.before_update(step)

    def _hand_over_policy(self) -> None:
        if isinstance(failure := self._lock.failure, DivergedError):
            self._final_policy.set_exception(failure)
            return
        try:
            policy = self._dump()
        except Exception as error:
            self._final_policy.set_exception(RunError(str(error)))
            raise
        self._snapshots.close(Snapshot(step=self._pacer.position, policy=policy))
        self._final_policy.set_result(policy)

    def _status(self) -> Status:
        statuses = self._pacer.statuses()
        notices = [*self._notices, *(notice for own in statuses for notice in own.notices)]
        status = self._described(statuses)
        status.notices[:] = dict.fromkeys(notices)
        return status

    def _described(self, statuses: Sequence[Status]) -> Status:
        """The run's status, from the pacer's of each policy."""
        steps = sum(own.steps_sampled for own in statuses)
        each = zip(self._policies, statuses, strict=True)
        named = dict(zip(self._names, [p.describe(own, steps) for p, own in each], strict=True))
        status = named[UNNAMED] if UNNAMED in named else total_status(named, self._agents)
        status.evaluations_skipped, status.device = self._snapshots.skipped, str(self._device)
        if self._device.type == "cuda":
            status.gpu_memory_bytes = torch.cuda.memory_reserved(self._device)
        return status
