"""Writes checkpoints and restores them, on a thread that no signal has to wait for."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from google.protobuf.json_format import MessageToDict

from paceline.planning.plan import Plan
from paceline.planning.warm_start import read_warm_start
from paceline.runtime.failures import Failures
from paceline.runtime.followers import Followers
from paceline.storage.checkpoints import BEST_FILE, CheckpointInfo
from paceline.storage.fragment_log import drop_before, read_numbered, write_log
from paceline.storage.rewind import ResumePoint
from paceline.storage.run_directory import RunDirectory
from paceline_core.data.state import LEARNER_FILE, REPLAY_FILE, pack, unpack
from paceline_core.roles.role import Peers
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Credentials
from paceline_replay.client.refill import Inventory, fragments_needed, refill_requests
from paceline_replay.client.shards import Shards

logger = logging.getLogger("paceline")


class Checkpointer:
    def __init__(
        self, peers: Peers, credentials: Credentials, directory: RunDirectory, plan: Plan
    ) -> None:
        self._learner = LearnerClient(peers.learner, credentials)
        self._shards = Shards(peers.shards, credentials)
        self._directory = directory
        self._plan, self._settings = plan, plan.settings
        self._thread = ThreadPoolExecutor(1, "checkpoints")

    def set_up(self, resume_point: ResumePoint | None) -> Future[None] | None:
        """Gives the roles what they go on from, or begin with. None if there is nothing to give."""
        if resume_point:
            return self._thread.submit(self._restore, resume_point)
        return self._thread.submit(self._begin) if self._settings.has_warm_start else None

    def save(
        self, followers: Followers, failures: Failures, clock: Callable[[], float]
    ) -> Future[None]:
        return self._thread.submit(self._save, followers, failures, clock)

    def close(self) -> None:
        """Cancels the calls under way. A checkpoint that is being written is completed."""
        self._learner.close()
        self._shards.close()
        self._thread.shutdown(cancel_futures=True)

    def _restore(self, resume_point: ResumePoint) -> None:
        checkpoint, inventories = resume_point.checkpoint, resume_point.inventories
        log = read_numbered(self._directory.fragments, fragments_needed(inventories))
        rows, evaluations = self._refill(inventories, log), checkpoint.cut.scores.evaluations
        self._learner.restore(checkpoint.files[LEARNER_FILE], rows, evaluations)

    def _begin(self) -> None:
        warm_start = read_warm_start(self._plan)
        networks, preload = warm_start.networks, warm_start.preload
        if networks:
            lacking = " and ".join(networks.lacking)
            but = (
                f", but for the {lacking}, which it lacks or which would not fit" if lacking else ""
            )
            logger.warning(
                "Starting from the networks of %s%s.", self._settings.origin.init_from, but
            )
            if networks.sets_alpha:
                logger.warning("Its temperature is not taken, since initial_alpha is not 1.")
        if preload.fragments and self._settings.logs_fragments:
            write_log(self._directory.fragments, self._plan.policy_spec, preload.fragments)
        inventories = preload.inventories if preload.fragments else []
        rows = self._refill(inventories, enumerate(preload.fragments, start=1))
        if preload.fragments:
            logger.warning("Replay starts with %s demonstrated steps.", f"{sum(rows):,}")
        state = {
            "fragments": len(preload.fragments),
            "policy": networks and networks.policy,
            "others": networks and networks.others,
        }
        self._learner.give_warm_start(pack(state), rows)

    def _refill(
        self, inventories: Sequence[Inventory], log: Iterable[tuple[int, bytes]]
    ) -> list[int]:
        """The rows that each shard then has."""
        for requests in refill_requests(inventories, log):
            self._shards.refill(requests)
        return [len(each.origins) for each in inventories] or [0] * len(self._shards)

    def _save(self, followers: Followers, failures: Failures, clock: Callable[[], float]) -> None:
        record = followers.record  # first, so that it has no policy from after the cut
        status, files = self._learner.checkpoint()
        status.restarts, wall_s = failures.restarts, clock()
        needed = range(0)
        if REPLAY_FILE in files:
            saved = unpack(b"".join(files[REPLAY_FILE]))["shards"]
            needed = fragments_needed(list(map(Inventory.from_bytes, saved)))
        cut = CheckpointInfo(
            learner_status=MessageToDict(status, preserving_proto_field_name=True),
            spaces=self._plan.spaces.model_dump_json(),
            wall_s=wall_s,
            generation=failures.generation,
            scores=record.scores,
            oldest_fragment=needed.start if needed else status.fragments + 1,
        )
        followers.sync_log(status.fragments)
        self._directory.sync_lines()
        checkpoints = self._directory.checkpoints
        checkpoints.write(cut, files | ({BEST_FILE: [record.best]} if record.best else {}))
        self._directory.note_checkpoint()
        oldest = checkpoints.prune(self._settings.recovery.keep_checkpoints)
        if not self._settings.observers.record_transitions:
            drop_before(self._directory.fragments, oldest)
