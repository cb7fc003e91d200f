"""Off-policy training: one batch from replay for each update that the ledger allows.

Two threads share the work. One fetches: it draws rows from the shards and makes them into batches.
Meanwhile the other trains on the batches of the fetch before.
"""

import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline_core.data.fragment import DISCOUNT, NEXT, REWARD, WEIGHT
from paceline_core.data.stacks import NEW_FRAMES
from paceline_core.data.state import State
from paceline_core.policy.networks.layers import rows_of
from paceline_core.policy.spec import PolicySpec
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.codec import ACTION, MASK, Spaces
from paceline_core.spaces.columns import Columns
from paceline_learner.algorithms.protocol import Algorithm, Update
from paceline_learner.off_policy.priorities import PriorityFeedback
from paceline_learner.off_policy.sampling import GoalEnv, sampler_for
from paceline_learner.off_policy.sequences import make_sequence_batches
from paceline_learner.pacing.pacer import PacerState
from paceline_learner.pacing.policy_pacer import DueUpdates, PolicyPacer
from paceline_learner.parallel.share import Share
from paceline_learner.trainer import Trainer
from paceline_learner.training.batches import Batch
from paceline_learner.training.devices import to_device
from paceline_protos.v1.follower_pb2 import FetchRequest
from paceline_protos.v1.learner_pb2 import Status
from paceline_replay.client.shards import ROW_ID, PrioritizedReader, Shards, UniformReader

# The limits of one fetch.
_MOST_BYTES = 16 << 20
_MOST_BATCHES = 32
_MOST_PRIORITIZED_BATCHES = 8  # fewer, since they are all drawn by the same priorities


class BatchSource:
    """Draws one learner's share of each batch from the shards."""

    shards: Shards  # set by `open`
    _uniform: UniformReader  # likewise, unless replay is prioritized

    def __init__(
        self,
        settings: Settings,
        spec: PolicySpec,
        share: Share,
        device: torch.device,
        gpu_lock: AbstractContextManager[Any],
        goal_env: GoalEnv | None,
    ) -> None:
        self.rng = np.random.default_rng(derive_seed(settings.compute.seed, Stream.SHARD_SPLIT))
        self.feedback: PriorityFeedback | None = None
        self._settings = settings
        self._spaces = spec.spaces
        self._device, self._gpu_lock = device, gpu_lock
        self._goal_env = goal_env
        self._sampler = sampler_for(settings, spec, goal_env, self.rng)
        self._batch_rows = share.rows_in(settings.pacing.update_rows)
        self._batch_draws = -(-self._batch_rows // self._sampler.steps_per_draw)
        self._make_batches = make_sequence_batches if settings.sequences else make_batches

    @property
    def batches_per_fetch(self) -> int:
        most = _MOST_PRIORITIZED_BATCHES if self.feedback else _MOST_BATCHES
        return max(1, min(most, _MOST_BYTES // (self._batch_draws * self._sampler.bytes_per_draw)))

    def open(self, shards: Shards) -> None:
        settings, layout, self.shards = self._settings, self._sampler.layout, shards
        if settings.priorities.prioritized_replay:
            reader = PrioritizedReader(shards, layout, self.rng)
            self.feedback = PriorityFeedback(reader, self._sampler.steps_per_draw)
        else:
            self._uniform = UniformReader(shards, layout, settings.shard_capacities, self.rng)

    def seed(self, seed: int) -> None:
        self.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state

    def draw(self, due: FetchRequest, finished: Sequence[Update]) -> list[Batch]:
        """Draws the batches that are due. Prioritized replay also gets the errors of `finished`."""
        count, counted = due.updates * self._batch_draws, list(due.rows_counted)
        if feedback := self.feedback:
            with self._gpu_lock:
                feedback.report(finished)
            draw = partial(feedback.reader.draw, count, counted, due.beta)
        else:
            draw = partial(self._uniform.draw, count, counted)
        if self._goal_env:
            self._goal_env.use_options(json.loads(due.env_options))
        rows = self._sampler.sample(draw, partial(self.shards.look_up, rows_counted=counted))
        if feedback:
            feedback.expect(rows[ROW_ID])
        with self._gpu_lock:
            return self._make_batches(rows, self._batch_rows, self._spaces, self._device)


class ReplayLoop:
    """Trains an off-policy algorithm until the pacer ends the run."""

    def __init__(
        self,
        algorithm: Algorithm,
        trainer: Trainer,
        pacer: PolicyPacer,
        settings: Callable[[], Settings],
        device: torch.device,
        goal_env: GoalEnv | None = None,
    ) -> None:
        """`settings` is a function, since they may change during the run."""
        self._algorithm = algorithm
        self._trainer = trainer
        self._pacer = pacer
        self._settings = settings
        self._source = BatchSource(
            settings(), algorithm.policy.spec, trainer.share, device, trainer.gpu_lock, goal_env
        )

    def run(self, shards: Shards) -> None:
        self._source.open(shards)
        train_on_prefetched(self._pacer, self._fetch, self._source.batches_per_fetch, self._train)
        with self._trainer.updating():
            self._trainer.refresh_statistics()

    def _fetch(self, due: DueUpdates, finished: Sequence[Update]) -> list[Batch]:
        settings = self._settings()
        request = FetchRequest(updates=due.updates, rows_counted=due.rows_counted)
        if self._source.feedback:
            request.beta, request.finished = self._beta(due.steps_sampled), len(finished)
        if settings.replay.hindsight:
            request.env_options = json.dumps(settings.env.env_options)
        with self._trainer.orders.fetching(request, in_turn=settings.must_repeat):
            return self._source.draw(request, finished)

    def _train(self, batch: Batch) -> Update | None:
        """Makes one update and pays for it. Once the run has ended, it only returns None."""
        trainer, pacer = self._trainer, self._pacer
        with trainer.updating():
            if (step := pacer.begin_update()) is None:
                return None
            trainer.snapshot_before(step)
            trainer.refresh_statistics()  # only here, so that all of one update sees the same

            began = time.perf_counter()
            trainer.begin_update(step)
            update = self._algorithm.update(batch, step)

            trainer.record_update(update, step, time.perf_counter() - began)
            pacer.finish_update()
            trainer.collect_results()
            return update

    def _beta(self, steps: int) -> float:
        """The exponent of prioritized replay's importance weights, after that many env steps."""
        settings = self._settings()
        return settings.priorities.beta(settings.stop.total_steps).at(steps)

    def describe(self, status: Status, run_steps: int) -> None:
        """Adds to `status` what only this loop knows, such as the settings that follow sampling."""
        feedback = self._source.feedback
        status.priorities_refused = feedback.reader.refused if feedback else 0
        if self._settings().priorities.prioritized_replay:
            status.losses["prioritized_replay_beta"] = self._beta(run_steps)

    def state(self, shards: Shards, pacing: PacerState) -> State:
        """For a checkpoint. Only the on-policy loop needs the arguments."""
        return {"random": self._source.rng.bit_generator.state}

    def restore(self, state: State) -> None:
        self._source.rng.bit_generator.state = state["random"]


def train_on_prefetched(
    pacer: PolicyPacer,
    fetch: Callable[[DueUpdates, Sequence[Update]], list[Batch]],
    per_fetch: int,
    train: Callable[[Batch], Update | None],
) -> None:
    """Gives `train` one batch for each update, while another thread fetches the next batches.

    Only batches that are already earned are drawn, so each can hold the steps that earned it.
    At most two fetches are in memory: the one being trained on, and the next. The results of one
    fetch's updates are passed to the fetch after the next, whatever the timing.
    """

    def next_batches(fetched: int, finished: Sequence[Update]) -> list[Batch]:
        due = pacer.wait_for_updates(fetched, per_fetch)
        return fetch(due, finished) if due.updates else []

    fetcher = ThreadPoolExecutor(1, "prefetch")
    try:
        fetched = pacer.updates
        finished: list[Update] = []
        coming = fetcher.submit(next_batches, fetched, finished)
        while batches := pacer.wait_unless_ended(coming):
            fetched += len(batches)
            coming = fetcher.submit(next_batches, fetched, finished)
            finished = [update for update in map(train, batches) if update is not None]
    finally:
        fetcher.shutdown(wait=False)  # its thread ends once the pacer has


def make_batches(
    rows: Columns, batch_rows: int, spaces: Spaces, device: torch.device
) -> list[Batch]:
    """Moves the rows of several batches to the device in one go, and splits them there."""

    def split_leaves(leaves: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        parts = zip(*(leaf.split(batch_rows) for leaf in leaves.values()), strict=True)
        return [dict(zip(leaves, part, strict=True)) for part in parts]

    numbers = {WEIGHT: np.ones(len(rows[REWARD]))} | rows  # uniform replay sends no weights
    floats = {name: numbers[name].astype(np.float32) for name in (REWARD, DISCOUNT, WEIGHT)}
    moved = to_device(rows | floats, device)

    obs = {name: moved[name] for name in spaces.observation_layout}
    next_obs = {name: moved[NEXT + name] for name in obs}
    if NEW_FRAMES in rows:  # a row then holds only those frames of `next_obs` that `obs` lacks
        count = moved[NEW_FRAMES]
        next_obs |= {n: _next_stack(obs[n], next_obs[n], count) for n in obs if n != MASK}

    action, reward, discount, weight = (moved[name].split(batch_rows) for name in (ACTION, *floats))
    return list(
        map(Batch, split_leaves(obs), action, reward, discount, split_leaves(next_obs), weight)
    )


def _next_stack(stack: Tensor, new: Tensor, count: Tensor) -> Tensor:
    """The frame stacks [B, K, ...] once the first `count` [B] of the `new` frames have come in."""
    frames = torch.cat([stack, new], dim=1)
    rows, room = frames.shape[:2]
    firsts = torch.arange(rows, device=count.device) * room + count
    index = firsts[:, None] + torch.arange(stack.shape[1], device=count.device)
    return rows_of(frames.flatten(0, 1), index.flatten()).view(stack.shape)
