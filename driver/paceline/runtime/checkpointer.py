"""Makes checkpoints, restores the learner and the shards from them, and rebuilds a lost shard.

`Attempt` asks for a checkpoint every `checkpoint_interval_s`, and when the run ends.
`Checkpointer._save` fetches its contents from the learner. `Checkpoints.write`, in
storage/checkpoints.py, then writes them to `checkpoints/step-N/` in the run directory.
"""

import contextlib
import logging
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, pairwise

from google.protobuf.json_format import MessageToDict

from paceline.planning.initial_replay import InitialReplay
from paceline.planning.plan import Plan
from paceline.planning.warm_start.earlier_run import read_warm_start
from paceline.runtime.background.tasks import BackgroundTasks
from paceline.runtime.failures import Failures
from paceline.runtime.progress import Progress
from paceline.storage.checkpoints import BEST_FILE, CheckpointInfo
from paceline.storage.fragment_log import LogWriter, drop_all_but, read_numbered
from paceline.storage.rewind import ResumePoint
from paceline.storage.run_directory import RunDirectory
from paceline_core.data.state import REPLAY_FILE, State, join_states, pack
from paceline_core.roles.role import Peers
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Credentials
from paceline_core.spaces.columns import equal_shares
from paceline_protos.v1.replay_pb2 import RebuildRequest
from paceline_replay.client.connection import ShardClient
from paceline_replay.client.refill import (
    Inventory,
    first_requests,
    fragments_needed,
    listed_inventories,
    rebuild_requests,
    refill_requests,
)
from paceline_replay.client.shards import Shards

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class _Cut:
    """What the shards held once that many fragments were counted. The log has all since."""

    fragments: int
    inventories: Sequence[Sequence[bytes]]  # by policy and shard; none if the shards were empty


class Checkpointer:
    """Saves and restores on a thread of its own, so that the driver can still answer signals."""

    def __init__(
        self, peers: Peers, credentials: Credentials, directory: RunDirectory, plan: Plan
    ) -> None:
        self._learner = LearnerClient(peers.learner, credentials)
        numbers = range(len(plan.policies))
        self._shards = [Shards(peers.shards, credentials, policy=number) for number in numbers]
        self._directory = directory
        self._plan, self._settings = plan, plan.settings
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._credentials = credentials
        self._rebuilder = ThreadPoolExecutor(1, "rebuilds")  # a checkpoint may be waiting for one
        self._replacements: dict[int, ShardClient] = {}  # by shard, the latest
        self._cut = _Cut(0, ())  # the newest
        self._log_in_use = threading.Lock()  # while it is held, the log keeps what `_cut` needs

    def save(
        self, background: BackgroundTasks, failures: Failures, progress: Progress
    ) -> Future[None]:
        """Begins to make a checkpoint. Training pauses only while the learner copies its state."""
        return self._thread.submit(self._save, background, failures, progress)

    def set_up(self, resume_point: ResumePoint | None) -> Future[None] | None:
        """Begins to give the roles a checkpoint or a warm start. None if there is neither."""
        if resume_point:
            return self._thread.submit(self._restore, resume_point)
        if not self._settings.has_warm_start:
            return None
        return self._thread.submit(copy_context().run, self._warm_start)  # for `showing_progress`

    @property
    def can_rebuild(self) -> bool:
        """Not without a log of replay, nor where the seed must decide a shard's draws."""
        settings = self._settings
        return settings.on_policy or (settings.saves_replay and not settings.must_repeat)

    def rebuild(
        self, background: BackgroundTasks, shard: int, address: str, patience_s: float
    ) -> Future[None]:
        """Begins to give a lost shard's replacement all that the log has of it."""
        if earlier := self._replacements.get(shard):
            earlier.close()
        self._replacements[shard] = client = ShardClient(address, self._credentials)
        return self._rebuilder.submit(self._rebuild, background, shard, client, patience_s)

    def close(self) -> None:
        """Cancels the calls under way. A checkpoint that is being written is completed."""
        self._learner.close()
        for shards in self._shards:
            shards.close()
        for client in self._replacements.values():
            client.close()
        self._rebuilder.shutdown(cancel_futures=True)
        self._thread.shutdown(cancel_futures=True)

    def _save(self, background: BackgroundTasks, failures: Failures, progress: Progress) -> None:
        directory = self._directory
        results = background.results  # first, so that its policy is no newer than the checkpoint
        status, files = self._learner.checkpoint()
        status.restarts, wall_s = failures.restarts, progress.wall_s
        listed: list[list[bytes]] = []
        if REPLAY_FILE in files:  # which lists replay's rows; their data is in the fragment log
            listed = listed_inventories(b"".join(files[REPLAY_FILE]))
        needed = fragments_needed([*map(Inventory.from_bytes, chain(*listed))])
        if results.best_policy:
            files = files | {BEST_FILE: [results.best_policy]}
        info = CheckpointInfo(
            learner_status=MessageToDict(status, preserving_proto_field_name=True),
            spaces=self._plan.spaces.model_dump_json(),
            wall_s=wall_s,
            generation=failures.generation,
            scores=results.scores,
            oldest_fragment=needed[0].start if needed else status.fragments + 1,
            gaps=tuple((before.stop, after.start) for before, after in pairwise(needed)),
            dataset_episodes=self._plan.dataset_episodes,
            agents=self._plan.agents.model_dump_json() if self._plan.agents else None,
        )
        # All that the checkpoint refers to must be on disk before it is.
        background.sync_log(status.fragments)
        directory.sync_lines()
        directory.checkpoints.write(info, files)
        directory.note_checkpoint()
        needed = directory.checkpoints.prune(self._settings.recovery.keep_checkpoints)
        with self._log_in_use:
            self._cut = _Cut(status.fragments, listed)
            if not self._settings.observers.record_transitions:
                drop_all_but(directory.fragments, needed)

    def _rebuild(
        self, background: BackgroundTasks, shard: int, client: ShardClient, patience_s: float
    ) -> None:
        """Brings back the rows of the newest cut, and then the fragments that came after it."""
        if self._settings.on_policy:  # the workers have all that it held
            client.rebuild(RebuildRequest(patience_s=patience_s))
            return
        with self._log_in_use:
            held = [Inventory.from_bytes(own[shard]) for own in self._cut.inventories]
            for requests in refill_requests(held, self._fragments_of(held), len(held)):
                for policy, request in requests.items():
                    request.policy = policy
                    client.refill(request)
            logged, place = background.logged_of(shard)
            later = read_numbered(
                self._directory.fragments, range(self._cut.fragments + 1, logged + 1)
            )
            overwritten = [each.overwritten for each in held] or [0] * len(self._shards)
            common = RebuildRequest(
                rows_overwritten=overwritten, place=place, patience_s=patience_s
            )
            for more in rebuild_requests(later, shard, len(self._shards[0]), common):
                client.rebuild(more)

    def _fragments_of(self, inventories: Sequence[Inventory]) -> Iterator[tuple[int, bytes]]:
        read = partial(read_numbered, self._directory.fragments)
        return chain.from_iterable(map(read, fragments_needed(inventories)))

    def _note_start(self, fragments: int) -> None:
        """Takes the shards as they were set up for the first cut."""
        if self._settings.saves_replay:
            listed = [shards.inventories([0] * len(shards)) for shards in self._shards]
            self._cut = _Cut(fragments, listed)

    def _restore(self, resume_point: ResumePoint) -> None:
        checkpoint, inventories = resume_point.checkpoint, resume_point.inventories
        policies, count = len(self._shards), len(self._shards[0])
        for requests in refill_requests(inventories, self._fragments_of(inventories), policies):
            for policy, shards in enumerate(self._shards):
                shards.refill(
                    {at % count: r for at, r in requests.items() if at // count == policy}
                )
        rows = [len(each.origins) for each in inventories] or [0] * (policies * count)
        self._learner.restore(checkpoint.learner_state, rows, checkpoint.info.scores.evaluations)
        self._note_start(checkpoint.info.status.fragments)

    def _warm_start(self) -> None:
        """Gives the learner the networks of `init_from`, and the shards any initial replay."""
        states, rows = {}, list[int]()
        for (name, plan), shards in zip(self._plan.policies.items(), self._shards, strict=True):
            states[name], own_rows = self._warm_start_of(plan, shards)
            rows += own_rows
        self._learner.give_warm_start(pack(join_states(states)), rows)
        self._note_start(max(state["fragments"] for state in states.values()))

    def _warm_start_of(self, plan: Plan, shards: Shards) -> tuple[State, list[int]]:
        """What one policy starts with, and its rows in each shard."""
        warm_start = read_warm_start(plan)
        networks, replay = warm_start.networks, warm_start.replay
        if networks:
            lacking = " and ".join(networks.lacking)
            but = lacking and f", but for the {lacking}, which it lacks or which would not fit"
            source = self._settings.origin.init_from
            starting = f"Starting policy {plan.policy}" if plan.policy else "Starting"
            logger.warning("%s from the networks of %s%s.", starting, source, but)
            if networks.sets_alpha:
                logger.warning("Its temperature is not taken, since initial_alpha is set.")
        rows = equal_shares(replay.rows, len(shards))
        if replay.rows:
            self._fill(shards, replay, rows)
        state = {
            "fragments": replay.fragments_made,
            "policy": networks and networks.policy,
            "others": networks and networks.others,
            "returns": replay.returns and asdict(replay.returns),
            "moments": replay.moments and asdict(replay.moments),
        }
        return state, rows

    def _fill(self, shards: Shards, replay: InitialReplay, rows: list[int]) -> None:
        """Streams its fragments to the log and the shards, which end up with that many rows."""
        for source in replay.sources:
            for note in source.notes:
                logger.warning("%s: %s", source.name, note)
        prioritized = self._settings.priorities.prioritized_replay
        with contextlib.closing(self._logged(replay)) as fragments:
            for requests in first_requests(fragments, rows, prioritized):
                shards.refill(requests)
        if not self._plan.dataset:
            logger.warning("Replay starts with %s demonstrated steps.", f"{replay.rows:,}")

    def _logged(self, replay: InitialReplay) -> Generator[tuple[bytes, int], None, None]:
        if not self._settings.logs_fragments:
            yield from replay.fragments()
            return
        log = LogWriter(self._directory.fragments, self._plan.policy_specs)
        with contextlib.closing(log):
            for fragment, rows in replay.fragments():
                log.append(fragment)
                yield fragment, rows
            log.sync(end_segment=False)
