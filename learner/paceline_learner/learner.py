"""The learner role: serve the ledger, and run the updates that it allows."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from torch import Tensor

from paceline_core.columns import row_bytes
from paceline_core.errors import RunError
from paceline_core.fragment import Schema
from paceline_core.role import Peers
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.resolve import Settings
from paceline_core.spaces import Spaces
from paceline_core.weights import dump_policy
from paceline_learner.algorithms import build_algorithm
from paceline_learner.batch import Batch, make_batches
from paceline_learner.devices import choose_device
from paceline_learner.ledger import Ledger, Terms
from paceline_learner.pacer import Pacer
from paceline_learner.prefetch import prefetched
from paceline_learner.service import LearnerService, Server
from paceline_learner.tally import Tally
from paceline_protos.v1.learner_pb2 import JoinResponse
from paceline_replay.client import ReplayReader


class Learner:
    def __init__(self, settings: Settings, spaces: Spaces, host: str, token: str) -> None:
        self._settings = settings
        self._spaces = spaces
        self._token = token
        self._device = choose_device(settings.compute.device)
        seed = derive_seed(settings.compute.seed, Stream.LEARNER)
        self._algorithm = build_algorithm(settings.training, spaces, self._device, seed)
        policy = self._algorithm.policy
        self._pacer = Pacer(
            Ledger(_terms(settings)),
            _tally(settings),
            lambda: dump_policy(policy),
            settings.stop.stop_return,
        )
        self._losses: dict[str, Tensor] = {}
        self._final_policy: Future[bytes] = Future()
        self._final_policy.set_running_or_notify_cancel()
        self._stopped = threading.Event()
        welcome = JoinResponse(policy_spec=policy.spec.model_dump_json())
        service = LearnerService(self._pacer, welcome, self._read_losses, self._final_policy)
        self._server = Server(service, host, token)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        try:
            self._train(peers.shards)
        finally:
            # Also when a shard is lost: what was learned until then is still worth having.
            self._pacer.halt()
            self._hand_over_policy()
        self._stopped.wait()

    def stop(self) -> None:
        self._pacer.halt()
        self._stopped.set()

    def close(self) -> None:
        self._server.close()

    def _train(self, shards: Sequence[str]) -> None:
        settings, schema = self._settings, Schema.of(self._spaces)
        batch_rows, gamma = settings.pacing.train_batch_size, settings.training.gamma
        seed = derive_seed(settings.compute.seed, Stream.SHARD_SPLIT)
        replay = ReplayReader(shards, self._token, schema, settings.replay.shard_capacities, seed)

        def fetch(batches: int, rows_counted: Sequence[int]) -> list[Batch]:
            rows = replay.draw(batches * batch_rows, rows_counted)
            return make_batches(rows, batch_rows, self._spaces, gamma, self._device)

        with contextlib.closing(replay):
            for batch in prefetched(self._pacer, fetch, batch_rows * row_bytes(schema.transitions)):
                if self._pacer.begin_update():
                    self._losses = self._algorithm.update(batch)
                    self._pacer.finish_update()

    def _hand_over_policy(self) -> None:
        try:
            self._final_policy.set_result(dump_policy(self._algorithm.policy))
        except Exception as error:
            self._final_policy.set_exception(RunError(str(error)))
            raise

    def _read_losses(self) -> dict[str, float]:
        # Read on demand, so that no update waits for the device.
        return {name: value.item() for name, value in self._losses.items()}


def _terms(settings: Settings) -> Terms:
    return Terms(
        intensity=settings.intensity,
        batch_rows=settings.pacing.train_batch_size,
        fragment_steps=settings.rollout.steps_per_fragment,
        warmup_steps=settings.pacing.num_steps_sampled_before_learning_starts,
        lead_steps=settings.lead_steps,
        total_steps=settings.stop.total_steps,
    )


def _tally(settings: Settings) -> Tally:
    window = settings.stop.metrics_num_episodes_for_smoothing
    return Tally(settings.rollout.worker_count, settings.replay.shard_capacities, window)
