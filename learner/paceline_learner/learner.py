"""The learner role: serve the ledger, and run the updates that it allows."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from torch import Tensor

from paceline_core.columns import row_bytes
from paceline_core.errors import RunError
from paceline_core.fragment import Schema
from paceline_core.moments import Moments
from paceline_core.role import Peers
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.algorithms import GreedySettings
from paceline_core.settings.resolve import Settings
from paceline_core.spaces import Spaces
from paceline_core.weights import dump_policy
from paceline_learner.algorithms import build_algorithm
from paceline_learner.batch import Batch, make_batches
from paceline_learner.devices import choose_device
from paceline_learner.exploration import exploration_for
from paceline_learner.ledger import Ledger, Terms
from paceline_learner.pacer import Due, Pacer
from paceline_learner.prefetch import train_on_prefetched
from paceline_learner.service import Briefing, LearnerService, Server
from paceline_learner.snapshots import Snapshot, Snapshots
from paceline_learner.sources import Source, open_source
from paceline_learner.tally import Tally
from paceline_protos.v1.learner_pb2 import JoinResponse, Status
from paceline_replay.client.readers import Shards

_MOST_BYTES_PER_CALL = 16 << 20


class Learner:
    def __init__(self, settings: Settings, spaces: Spaces, host: str, token: str) -> None:
        self._settings = settings
        self._spaces = spaces
        self._token = token
        self._device = choose_device(settings.compute.device)
        seed, spec = (
            derive_seed(settings.compute.seed, Stream.LEARNER),
            settings.policy_spec(spaces),
        )
        self._algorithm = build_algorithm(settings.training, spec, self._device, seed)
        self._dump_policy = partial(dump_policy, self._algorithm.policy)
        self._tally = _tally(settings)
        self._pacer = Pacer(
            Ledger(_terms(settings)), self._tally, self._dump_policy, settings.stop.stop_return
        )
        self._snapshots = Snapshots(settings.evaluation.evaluation_interval_steps)
        self._source: Source | None = None
        self._moments: Moments | None = None  # those that the policy's filter holds
        self._latest: tuple[int, dict[str, Tensor]] | None = None  # an update's step and figures
        self._final_policy: Future[bytes] = Future()
        self._final_policy.set_running_or_notify_cancel()
        self._stopped = threading.Event()
        briefing = Briefing(
            JoinResponse(policy_spec=spec.model_dump_json(), context_steps=settings.context_steps),
            partial(exploration_for, settings.training, settings.rollout),
        )
        service = LearnerService(
            self._pacer, briefing, self._status, self._snapshots, self._final_policy
        )
        self._server = Server(service, host, token)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        try:
            with contextlib.closing(Shards(peers.shards, self._token)) as shards:
                self._train(shards)
        finally:
            # Also when a shard is lost: what was learned until then is still worth having.
            self._pacer.halt()
            self._hand_over_policy()
        self._stopped.wait()

    def stop(self) -> None:
        self._pacer.halt()
        self._stopped.set()

    def close(self) -> None:
        self._snapshots.close(final=None)
        self._server.close()

    def _train(self, shards: Shards) -> None:
        schema, batch_rows = Schema.of(self._spaces), self._settings.pacing.train_batch_size
        self._source = source = open_source(self._settings, schema, shards)

        def fetch(due: Due, errors: Sequence[Tensor]) -> list[Batch]:
            return make_batches(source.draw(due, errors), batch_rows, self._spaces, self._device)

        fitting = _MOST_BYTES_PER_CALL // (batch_rows * row_bytes(schema.transitions))
        per_call = max(1, min(source.most_batches, fitting))
        train_on_prefetched(self._pacer, fetch, per_call, self._update)

    def _update(self, batch: Batch) -> Tensor | None:
        if (step := self._pacer.begin_update()) is None:
            return None
        self._snapshots.before_update(step, self._dump_policy)
        self._refresh_filter()
        errors, figures = self._algorithm.update(batch, step)
        self._latest = step, figures
        self._pacer.finish_update()
        return errors

    def _refresh_filter(self) -> None:
        """Only between updates, so that all of one update sees the same statistics."""
        moments, standardiser = self._tally.moments, self._algorithm.policy.features.filter
        if standardiser is not None and moments is not None and moments is not self._moments:
            standardiser.adopt(moments)
            self._moments = moments

    def _hand_over_policy(self) -> None:
        try:
            self._refresh_filter()
            policy = self._dump_policy()
        except Exception as error:
            self._final_policy.set_exception(RunError(str(error)))
            raise
        self._snapshots.close(Snapshot(step=self._pacer.status().steps_sampled, policy=policy))
        self._final_policy.set_result(policy)

    def _status(self) -> Status:
        status = self._pacer.status()
        status.evaluations_skipped = self._snapshots.skipped
        status.priorities_refused = self._source.priorities_refused if self._source else 0
        status.losses.update(_scheduled(self._settings, status.steps_sampled))
        if self._latest is not None:
            step, figures = self._latest
            # Read on demand, so that no update waits for the device.
            status.losses.update({name: value.item() for name, value in figures.items()})
            status.losses["lr"] = self._settings.training.lr.at(step)
        return status


def _scheduled(settings: Settings, steps_sampled: int) -> dict[str, float]:
    """The present values of the settings that follow sampling."""
    schedules = []
    if isinstance(settings.training, GreedySettings):
        schedules.append(settings.training.exploration)
    if settings.priorities.prioritized_replay:
        beta = settings.priorities.beta(settings.stop.total_steps)
        schedules.append(("prioritized_replay_beta", beta))
    return {key: schedule.at(steps_sampled) for key, schedule in schedules}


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
