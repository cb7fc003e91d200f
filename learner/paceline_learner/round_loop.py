"""On-policy training: take a round's fragments, and spend what they earned in minibatches."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from paceline_core.fragment import Fragment
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.on_policy import OnPolicySettings, VtraceSettings
from paceline_core.settings.resolve import Settings
from paceline_learner.algorithms.protocol import RoundAlgorithm
from paceline_learner.pacer import Pacer
from paceline_learner.reward_scale import RewardScale
from paceline_learner.trainee import Trainee
from paceline_learner.trajectories import Trajectories, make_trajectories
from paceline_protos.v1.learner_pb2 import PolicyLag, Status
from paceline_replay.client.shards import Shards


class RoundLoop:
    def __init__(
        self,
        algorithm: RoundAlgorithm,
        trainee: Trainee,
        pacer: Pacer,
        settings: Settings,
        device: torch.device,
    ) -> None:
        training = settings.training
        assert isinstance(training, OnPolicySettings)
        self._algorithm = algorithm
        self._trainee = trainee
        self._pacer = pacer
        self._device = device
        self._gamma = training.gamma
        self._scale = RewardScale(training.reward_scale, training.gamma)
        self._drop_last = isinstance(training, VtraceSettings) and training.vtrace_drop_last_ts
        self._batch_rows = settings.pacing.update_rows
        self._rng = np.random.default_rng(derive_seed(settings.compute.seed, Stream.MINIBATCHES))
        self._lag: PolicyLag | None = None  # replaced whole, for other threads

    def run(self, shards: Shards) -> None:
        pacer, schema = self._pacer, self._algorithm.policy.spec.fragment_schema
        fetcher = ThreadPoolExecutor(1, "fetch")
        try:
            while (begun := pacer.wait_for_round()) is not None:
                coming = fetcher.submit(shards.take, begun.serials_by_shard, schema)
                if (fragments := pacer.wait_unless_ended(coming)) is None:
                    return
                pacer.round_fetched()
                self._measure_lag(fragments)
                self._trainee.snapshot_before(begun.last_step)
                self._train(self._trajectories(fragments), begun.last_step)
                # Only now, so that the loss saw the statistics that the workers acted with.
                self._trainee.refresh_filter()
                pacer.finish_round()
        finally:
            fetcher.shutdown(wait=False)

    def describe(self, status: Status) -> None:
        """Adds what only this loop knows."""
        if self._lag is not None:
            status.policy_lag.CopyFrom(self._lag)

    def _measure_lag(self, fragments: Sequence[Fragment]) -> None:
        """From the versions that the workers say they held, and not from the ledger's books."""
        lags = [self._pacer.weights_version - fragment.weights_version for fragment in fragments]
        mean = np.average(lags, weights=[fragment.experience.num_steps for fragment in fragments])
        self._lag = PolicyLag(mean=mean, max=max(*lags, self._lag.max if self._lag else 0))

    def _trajectories(self, fragments: Sequence[Fragment]) -> Trajectories:
        parts = [fragment.experience for fragment in fragments]
        return make_trajectories(parts, self._gamma, self._scale, self._drop_last, self._device)

    def _train(self, trajectories: Trajectories, last_step: int) -> None:
        algorithm, pacer = self._algorithm, self._pacer
        batches = minibatches(len(trajectories), self._batch_rows, self._rng)
        rows, latest, skipping = None, 0, not len(trajectories)
        while (step := pacer.begin_update()) is not None:
            if not skipping:
                index, begins_pass = next(batches)
                if rows is None or (begins_pass and algorithm.targets_each_pass):
                    rows = algorithm.targets(trajectories)
                figures = algorithm.update(rows.take(index.to(self._device)), step)
                skipping, latest = figures is None, step
                self._trainee.note(step, figures or {})
            pacer.finish_update(skipped=skipping)
        if rows is not None:
            self._trainee.note(latest, algorithm.finish_round(rows, last_step))


def minibatches(steps: int, size: int, rng: np.random.Generator) -> Iterator[tuple[Tensor, bool]]:
    """Indices [size] from one shuffled pass after another, and whether a pass begins among them.

    So wherever the round stops, no step has been used twice more than another.
    """
    order = np.zeros(0, np.int64)
    while True:
        if begins_pass := len(order) < size:
            passes = -(-(size - len(order)) // steps)
            order = np.concatenate([order, *(rng.permutation(steps) for _ in range(passes))])
        yield torch.from_numpy(order[:size]), begins_pass
        order = order[size:]
