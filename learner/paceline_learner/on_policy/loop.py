"""On-policy training: take a round's fragments, and spend what they earned in minibatches."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from paceline_core.data.fragment import Fragment
from paceline_core.data.stacks import stacked_without_context
from paceline_core.data.state import State
from paceline_core.data.wire import decode_fragment, encode_fragment
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.algorithms.on_policy import OnPolicySettings, VtraceSettings
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.columns import Array
from paceline_learner.algorithms.protocol import RoundAlgorithm
from paceline_learner.on_policy.trajectories import RewardScale, make_trajectories
from paceline_learner.pacing.pacer import PacerState
from paceline_learner.pacing.policy_pacer import PolicyPacer
from paceline_learner.pacing.rounds import Queued, Round, serials_by_shard
from paceline_learner.parallel.share import Share
from paceline_learner.trainer import Trainer
from paceline_learner.training.batches import Rows, Trajectories, WholeRound
from paceline_learner.training.devices import to_device
from paceline_learner.training.saving import as_arrays, as_tensors
from paceline_protos.v1 import fragment_pb2
from paceline_protos.v1.learner_pb2 import PolicyLag, Status
from paceline_replay.client.shards import Shards

# The keys in a checkpoint, in the order of the classes' fields.
_TRAJECTORIES_KEYS = ("obs", "acted_on", "sample", "behaviour", "reward", "discount", "last")
_ROWS_KEYS = (
    "obs",
    "sample",
    "behaviour",
    "old_log_prob",
    "old_value",
    "advantage",
    "value_target",
)


class RoundLoop:
    """Trains an on-policy algorithm, round by round, until the pacer ends the run."""

    def __init__(
        self,
        algorithm: RoundAlgorithm,
        trainer: Trainer,
        pacer: PolicyPacer,
        settings: Settings,
        device: torch.device,
    ) -> None:
        training = settings.training
        assert isinstance(training, OnPolicySettings)
        self._algorithm = algorithm
        self._trainer = trainer
        self._pacer = pacer
        self._device = device
        self._training = training
        self._scale = RewardScale(training.reward_scale, training.gamma, training.clip_rewards)
        self._drop_last = isinstance(training, VtraceSettings) and training.vtrace_drop_last_ts
        self._batch_rows = settings.pacing.update_rows
        self._rng = np.random.default_rng(derive_seed(settings.compute.seed, Stream.MINIBATCHES))
        self._lag: PolicyLag | None = None  # replaced whole, for other threads
        self._schema = algorithm.policy.spec.fragment_schema
        # Whether each round is one batch, and may use `bootstrapped`. Memory, or the user's batch
        # norm, rules that out: they need more rows than those that close the slices. So do
        # several learners, whose targets are those of the whole round.
        self._rounds_are_batches = not settings.why_not_capturable and trainer.share.is_whole
        self._work: RoundWork | None = None
        self._in_hand: dict[int, Fragment] = {}  # by serial; out of the shards, and not yet in work
        self._fetcher = ThreadPoolExecutor(1, "fetch")  # one, so no fragment is asked for twice

    def run(self, shards: Shards) -> None:
        pacer, trainer = self._pacer, self._trainer
        if self._work:  # from a checkpoint
            with trainer.updating():
                trainer.orders.take_round(self._work.tensors())
        while (begun := pacer.wait_for_round()) is not None:
            if self._work is None:
                coming = self._fetcher.submit(self._fetch, shards, begun.fragments)
                if pacer.wait_unless_ended(coming) is None:
                    return
                with trainer.updating():
                    self._work = self._prepare(begun)
                    trainer.orders.take_round(self._work.tensors())
            pacer.round_fetched()
            while self._train(self._work):
                pass
            if pacer.updates_due(1):  # the end of the run has cut the round short
                return
            with trainer.updating():
                if (work := self._work).trained:
                    trainer.orders.finish_round(begun.last_step)
                    finished = self._algorithm.finish_round(work.trajectories, begun.last_step)
                    trainer.record_figures(finished)
                self._work = None
                # Only now, so that the loss saw the statistics that the workers acted with.
                trainer.refresh_statistics()
                pacer.finish_round()

    def describe(self, status: Status, run_steps: int) -> None:
        """Adds to `status` what only this loop knows."""
        if self._lag is not None:
            status.policy_lag.CopyFrom(self._lag)

    def state(self, shards: Shards, pacing: PacerState) -> State:
        """For a checkpoint. It holds all untrained fragments, which this takes from the shards."""
        untrained = pacing.waiting if self._work else [*pacing.in_round, *pacing.waiting]
        fragments = self._fetcher.submit(self._fetch, shards, untrained).result()
        return {
            "fragments": [encode_fragment(each).SerializeToString() for each in fragments],
            "work": self._work and self._work.state(),
            "reward_scale": self._scale.state(),
            "random": self._rng.bit_generator.state,
            "lag": None if self._lag is None else {"mean": self._lag.mean, "max": self._lag.max},
        }

    def restore(self, state: State) -> None:
        for data in state["fragments"]:
            fragment = decode_fragment(fragment_pb2.Fragment.FromString(data), self._schema)
            self._in_hand[fragment.serial] = fragment
        self._work = state["work"] and RoundWork.from_state(state["work"], self._device)
        self._scale.restore(state["reward_scale"])
        self._rng.bit_generator.state = state["random"]
        self._lag = state["lag"] and PolicyLag(**state["lag"])

    def _fetch(self, shards: Shards, wanted: Sequence[Queued]) -> list[Fragment]:
        missing = serials_by_shard(each for each in wanted if each.serial not in self._in_hand)
        if missing:
            self._in_hand |= {each.serial: each for each in shards.take(missing, self._schema)}
        return [self._in_hand[each.serial] for each in wanted]

    def _prepare(self, begun: Round) -> "RoundWork":
        fragments = [self._in_hand.pop(each.serial) for each in begun.fragments]
        self._measure_lag(fragments)
        self._trainer.snapshot_before(begun.last_step)
        training = self._training
        parts = [
            stacked_without_context(each.experience, training.frame_stack) for each in fragments
        ]
        made = make_trajectories(
            parts, training.gamma, self._scale, self._drop_last, self._device, training.max_seq_len
        )
        return RoundWork(made, skipping=not len(made))

    def _measure_lag(self, fragments: Sequence[Fragment]) -> None:
        """Measures policy lag by the versions that the workers say they held, not by the ledger."""
        lags = [self._pacer.weights_version - fragment.weights_version for fragment in fragments]
        mean = np.average(lags, weights=[fragment.experience.num_steps for fragment in fragments])
        self._lag = PolicyLag(mean=mean, max=max(*lags, self._lag.max if self._lag else 0))

    def _train(self, work: "RoundWork") -> bool:
        """Makes or skips one update, and pays for it. Returns False if none is due."""
        trainer, pacer = self._trainer, self._pacer
        with trainer.updating():
            if (step := pacer.begin_update()) is None:
                return False
            if not (skipped := work.skipping):
                (batch, index), began = self._next_batch(work), time.perf_counter()
                trainer.begin_update(step, index)
                update = self._algorithm.update(batch, step)
                trainer.record_update(update, step, time.perf_counter() - began, work.skip_the_rest)
                work.trained = True
            pacer.finish_update(skipped)
            trainer.collect_results()
            return True

    def _next_batch(self, work: "RoundWork") -> tuple[Rows | WholeRound, Array | None]:
        """This learner's batch, and the rows of the round that those of all learners have."""
        # Once off it stays off, or a form that few rounds take would have to be compiled too.
        self._rounds_are_batches = (
            self._rounds_are_batches
            and len(work.trajectories) == self._batch_rows
            and work.rows is None
            and self._pacer.updates_due(2) == 1
        )
        if self._rounds_are_batches:
            return self._algorithm.bootstrapped(work.trajectories), None
        begins_pass = len(work.order) < self._batch_rows
        if work.rows is None or (begins_pass and self._algorithm.targets_each_pass):
            self._trainer.orders.make_targets()
            work.rows = self._algorithm.targets(work.trajectories)
        steps = len(work.trajectories)
        starts = work.trajectories.sequence_starts() if begins_pass else None
        index, work.order = next_minibatch(work.order, steps, self._batch_rows, self._rng, starts)
        return work.minibatch(index, self._trainer.share), index


@dataclass
class RoundWork:
    """One round in progress: its steps, their targets, and the minibatches still to come."""

    trajectories: Trajectories
    skipping: bool  # whether all updates that are left are skipped
    trained: bool = False  # whether any update has been tried
    rows: Rows | None = None
    order: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # the rest of this pass

    def minibatch(self, index: Array, share: Share) -> Rows:
        """One learner's share of the rows `index`."""
        assert self.rows is not None
        own = share.choose(index, self.trajectories.sequence_starts)
        return self.rows.take(**to_device({"index": own}, self.rows.advantage.device))

    def tensors(self) -> State:
        """All that another learner needs of it."""
        rows = {"rows": self.rows._asdict()} if self.rows else {}
        return {"trajectories": vars(self.trajectories)} | rows

    @classmethod
    def of(cls, tensors: State) -> Self:
        rows = Rows(**tensors["rows"]) if "rows" in tensors else None
        return cls(Trajectories(**tensors["trajectories"]), skipping=False, rows=rows)

    def skip_the_rest(self) -> None:
        self.skipping = True

    def state(self) -> State:
        trajectories = zip(_TRAJECTORIES_KEYS, vars(self.trajectories).values(), strict=True)
        return {
            "trajectories": as_arrays(dict(trajectories)),
            "skipping": self.skipping,
            "trained": self.trained,
            "rows": self.rows and as_arrays(dict(zip(_ROWS_KEYS, self.rows, strict=True))),
            "order": self.order,
        }

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        def fields(saved: State, keys: Sequence[str]) -> list[Any]:
            return [as_tensors(saved[key], device) for key in keys]

        trajectories = Trajectories(*fields(state["trajectories"], _TRAJECTORIES_KEYS))
        rows = state["rows"] and Rows(*fields(state["rows"], _ROWS_KEYS))
        trained = state.get("trained", bool(rows))  # the first release did not save it
        return cls(trajectories, state["skipping"], trained, rows, state["order"].copy())


def next_minibatch(
    order: Array, steps: int, size: int, rng: np.random.Generator, starts: Array | None = None
) -> tuple[Array, Array]:
    """The first `size` of `order` and the rest, with more shuffled passes behind it if need be.

    So wherever the round stops, no step has been used twice more than another. With `starts`,
    the sequences that begin at those steps are shuffled, and each keeps its own order.
    """
    if (passes := -(-(size - len(order)) // steps)) > 0:
        order = np.concatenate([order, *(_shuffled(steps, starts, rng) for _ in range(passes))])
    return order[:size], order[size:]


def _shuffled(steps: int, starts: Array | None, rng: np.random.Generator) -> Array:
    if starts is None:
        return rng.permutation(steps)
    rank = np.repeat(rng.permutation(len(starts)), np.diff(starts, append=steps))
    return rank.argsort(kind="stable")
