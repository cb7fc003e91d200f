"""The ledger: one ratio of training to sampling for the whole run, in exact fractions.

It has no threads, clock or I/O. With `earned` the sum of the intensity over counted steps past
warm-up, it keeps

    steps_trained <= earned                 at every instant, and
    updates == floor(earned / batch_rows)   once it has finished,

and it can always go on until then. docs/architecture.md gives the rules and their reasons.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from enum import Enum, auto
from fractions import Fraction
from typing import NamedTuple

from paceline_core.data.state import State
from paceline_learner.pacing.parts import Part, Parts
from paceline_learner.pacing.rounds import Exact, Queued, Round, Rounds
from paceline_learner.pacing.waits import WAITS_KEYS, RecentWaits, Waits


@dataclass(frozen=True)
class Terms:
    """The settings that the ledger paces a run by."""

    intensity: Exact | None  # rows earned per step; None is `free`
    batch_rows: int
    fragment_steps: int  # what a permit reserves; the fragment may come out shorter or longer
    warmup_steps: int = 0
    lead_steps: int = 0
    total_steps: int | None = None
    round_steps: int | None = None  # on-policy, the fewest steps in a training round
    workers_in_turn: int | None = None  # how many, if no order may depend on timing
    total_updates: int | None = None  # for an `OfflineLedger`
    fragment_steps_of_others: int = 0  # what a permit reserves for the run's other policies
    lead_steps_per_worker: int | None = None  # off-policy, if the lead follows those that are up


class Permit(NamedTuple):
    """Allows a worker to sample one fragment."""

    serial: int
    worker: int
    unroll_id: int
    first_step: int  # the run's steps that were counted or permitted before it
    warming_up: bool
    round: int  # the training rounds that had finished before it


class Receipt(NamedTuple):
    """A shard's report that a permit's fragment has arrived."""

    serial: int
    steps: int
    rows: int  # how many rows can be drawn from the fragment
    shard: int = 0


class Verdict(Enum):
    """The ledger's answer to a receipt."""

    COUNTED = auto()
    REFUSED = auto()  # it names no open permit
    EARLY = auto()  # it is not its turn, as when an earlier one of its worker is still out


class ReplacedError(Exception):
    """The caller is not the newest worker with its index."""


class _Period(NamedTuple):
    """A period of one intensity, by the counts at its end. Checkpoints hold it in this order."""

    steps_sampled: int
    earned: Exact
    intensity: Exact


class Ledger:
    """Decides when a worker may sample, which fragments count, and how many updates are due."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.steps_sampled = 0
        self.steps_of_others = 0  # of the run's other policies, which count toward its total
        self.earned: Exact = 0
        self.credit: Exact = 0  # rows earned and not yet spent; on-policy, of rounds that began
        self.rounds = Rounds(terms.round_steps, terms.lead_steps) if terms.round_steps else None
        self.updates = 0
        self.updates_skipped = 0
        self.steps_trained = 0  # not always updates x rows: a resume may change the rows
        self.waits = Waits()
        self.open_permits: dict[int, Permit] = {}  # by serial
        self.queue: deque[int] = deque()  # workers that wait for a permit, first come first
        self._earlier: list[_Period] = []  # the last, and those whose updates are still owed
        self._parts = Parts()
        self._recent = RecentWaits(self.waits)
        self._generations: dict[int, int] = {}
        self._absent: set[int] = set()  # dismissed, and not yet succeeded
        self._permitted: Counter[int] = Counter()  # by worker, the next unroll_id to give out
        self._counted: Counter[int] = Counter()  # by worker, the next unroll_id to count
        self._last_serial = 0
        self._rows_missing = 1  # before any can be drawn
        self._turn = 0  # the worker whose permit is next, where they take turns
        self._settling = False  # whether some, but not all, of their open permits have been settled
        self._has_begun = False
        self._updating = False
        self._round_fetched = False

    def change(self, terms: Terms) -> None:
        """Takes a new intensity, lead, total or number of workers. What was earned stays owed."""
        if terms.intensity != self.terms.intensity:
            spent = self.earned - self.unspent_rows
            self._earlier = [*(s for s in self._earlier if s.earned > spent), self._present_period]
        self.terms = terms
        self._turn %= terms.workers_in_turn or 1
        self._recent = RecentWaits(self.waits)
        if self.rounds:
            self.rounds.lead_steps = terms.lead_steps

    # Sampling

    def join(self, worker: int, generation: int) -> None:
        """Admits a worker. The requests and permits of any that it replaces become void."""
        if generation <= (current := self._generations.get(worker, -1)):
            raise ReplacedError(f"worker {worker} has reached generation {current}")
        self.dismiss(worker, generation)
        self._generations[worker] = generation
        self._absent.remove(worker)

    def dismiss(self, worker: int, successor: int) -> bool:
        """Waits no more for a worker, unless the generation `successor` has already joined."""
        if successor <= self._generations.get(worker, -1):
            return False
        self._generations[worker] = successor - 1
        self._absent.add(worker)
        self.queue = deque(waiting for waiting in self.queue if waiting != worker)
        self.open_permits = {s: p for s, p in self.open_permits.items() if p.worker != worker}
        self._permitted[worker] = self._counted[worker]
        self._settling &= bool(self.open_permits)
        return True

    def serves(self, worker: int, generation: int) -> bool:
        return self._generations.get(worker) == generation and worker not in self._absent

    def ask(self, worker: int, generation: int) -> None:
        """Queues a request for one permit."""
        if not self.serves(worker, generation):
            raise ReplacedError(f"worker {worker} is not at generation {generation}")
        self.queue.append(worker)
        self._has_begun = True

    @property
    def may_permit(self) -> bool:
        terms = self.terms
        if terms.workers_in_turn and not self._next_may_take_turn:
            return False
        # Credit cannot be spent before a row can be drawn, so holding sampling back would deadlock.
        starved = self._reserved_steps < self._rows_missing and self.credit >= terms.batch_rows
        if self.total_is_permitted:
            return starved and not self.open_permits
        if starved:
            return True
        if self.rounds:
            return self.rounds.has_room(self._reserved_steps)
        if terms.intensity is None:
            return True
        warmup_missing = max(0, terms.warmup_steps - self.steps_sampled)
        each = terms.lead_steps_per_worker
        lead = min(terms.lead_steps, each * self.workers) if each else terms.lead_steps
        ahead = self._reserved_steps - lead - warmup_missing
        rows, steps = terms.intensity.as_integer_ratio()  # a Fraction's arithmetic is slow
        return rows * ahead < (terms.batch_rows - self.credit) * steps

    @property
    def total_is_permitted(self) -> bool:
        return self._reaches_total(self._run_steps_permitted)

    def give(self) -> Permit | None:
        """A permit for the worker that has waited longest, or whose turn it is, if that waits."""
        worker = self.queue[0]
        if workers := self.terms.workers_in_turn:
            if (worker := self._next_in_turn) not in self.queue:
                return None
            self._turn = (worker + 1) % workers
        self.queue.remove(worker)
        first_step = self._run_steps_permitted
        warming_up = self.steps_sampled + self._reserved_steps < self.terms.warmup_steps
        self._last_serial += 1
        unroll_id, rounds = self._permitted[worker], self.rounds.finished if self.rounds else 0
        permit = Permit(self._last_serial, worker, unroll_id, first_step, warming_up, rounds)
        self._permitted[worker] += 1
        self.open_permits[permit.serial] = permit
        return permit

    def take_back(self, serial: int) -> None:
        """Closes a worker's newest permit unused, unless it is void already."""
        if permit := self.open_permits.pop(serial, None):
            self._permitted[permit.worker] = permit.unroll_id
            self._settling &= bool(self.open_permits)

    def verdict(self, serial: int, may_permit: Callable[[], bool]) -> Verdict:
        """Whether to `count` this permit's fragment now."""
        permit = self.open_permits.get(serial)
        if permit is None:
            return Verdict.REFUSED
        if permit.unroll_id != self._counted[permit.worker]:
            return Verdict.EARLY
        in_turn = self.terms.workers_in_turn
        if in_turn and (permit.serial != next(iter(self.open_permits)) or may_permit()):
            return Verdict.EARLY
        return Verdict.COUNTED

    def count(self, receipt: Receipt, steps_of_others: int = 0) -> None:
        """Counts a fragment's real steps, and closes its whole permit."""
        permit = self.open_permits.pop(receipt.serial)
        self._settling = bool(self.open_permits)
        self._counted[permit.worker] += 1
        before = self.steps_past_warmup
        self.steps_sampled += receipt.steps
        self.steps_of_others += steps_of_others
        if receipt.steps and self.terms.fragment_steps_of_others:
            whole = receipt.steps + steps_of_others
            self._parts.held.append(Part(self.steps_sampled, self.run_steps, receipt.steps, whole))
        rows = _times(self.terms.intensity or 0, self.steps_past_warmup - before)
        self.earned += rows
        if not self.rounds:
            self.credit += rows
            self._recent.mark(self.waits)
        elif receipt.steps:
            self.rounds.add(Queued(permit.serial, receipt.shard, receipt.steps, rows, permit.round))
        last_rows = receipt.rows and self._reaches_total(self.run_steps)
        self._rows_missing = 0 if last_rows else max(0, self._rows_missing - receipt.rows)

    # Training

    def updates_due(self, most: int) -> int:
        """How many updates may follow, `most` at the most. One under way is among them."""
        if self._rows_missing or self._turns_are_open:
            return 0
        if self.terms.intensity is None:
            warm = self.steps_sampled >= self.terms.warmup_steps
            return most if warm and not self._reaches_total(self.run_steps) else 0
        return min(most, self._updates_owed)

    @property
    def has_work(self) -> bool:
        return self._in_round or bool(self.updates_due(1))

    @property
    def earning_step(self) -> int:
        """The env step whose credit completes the next update, however far sampling is ahead."""
        if self.terms.intensity is None:
            return self.steps_sampled
        needed, period = (
            self.earned - self.unspent_rows + self.terms.batch_rows,
            self._present_period,
        )
        if self._earlier and self._earlier[-1].earned >= needed:
            period = next(each for each in self._earlier if each.earned >= needed)
        return period.steps_sampled - (period.earned - needed) // period.intensity

    def begin_update(self) -> bool:
        """Starts an update, if one is due."""
        self._updating = self.updates_due(1) == 1
        if self._updating and self._parts.held:
            self._parts.forget_before(self.earning_step)
        return self._updating

    def finish_update(self, skipped: bool = False) -> None:
        """Pays for the update that was begun, also if it was left out on purpose."""
        assert self._updating
        self._updating = False
        self.updates += 1
        self.steps_trained += self.terms.batch_rows
        self.updates_skipped += skipped
        if self.terms.intensity is not None:
            self.credit -= self.terms.batch_rows

    # On-policy, updates happen within training rounds

    @property
    def round_is_due(self) -> bool:
        if self.rounds is None or self._turns_are_open:
            return False
        oldest = next((permit.round for permit in self.open_permits.values()), None)
        return self.rounds.is_due(oldest, self._all_sampled)

    def begin_round(self) -> Round | None:
        """Starts a round, if one is due. What its steps earned can then be spent."""
        if not (self.rounds and self.round_is_due):
            return None
        begun = self.rounds.begin()
        self.credit += sum(fragment.earned for fragment in begun.fragments)
        return begun

    def round_fetched(self) -> None:
        """Ends the wait for the shards. The rest of the round is the learner's own time."""
        self._round_fetched = True

    def finish_round(self) -> None:
        """Only what is left of one update carries over."""
        assert self.rounds
        assert self.credit < self.terms.batch_rows
        self.rounds.finish()
        self._round_fetched = False
        self._recent.mark(self.waits)

    # Accounts

    @property
    def position(self) -> int:
        """How far the run is, in what its total and its schedules count."""
        return self.run_steps

    @property
    def run_steps(self) -> int:
        return self.steps_sampled + self.steps_of_others

    def in_run_steps(self, step: int) -> int:
        """Where the run was at one of this policy's steps, from the last update's on."""
        return self._parts.in_run_steps(step)

    @property
    def end_reason(self) -> str:
        """The setting that has ended the run, once it is `finished`."""
        return "total_steps"

    @property
    def finished(self) -> bool:
        if not self._all_sampled:
            return False
        in_rounds = self.rounds is not None and not self.rounds.idle
        return not (self._updating or in_rounds or self._updates_owed)

    @property
    def unspent_rows(self) -> Exact:
        return self.credit + (self.rounds.waiting_credit if self.rounds else 0)

    @property
    def updates_left(self) -> float | None:
        """The updates still to come. None without a total, and under `free`."""
        terms = self.terms
        if terms.total_steps is None or terms.intensity is None:
            return None
        share = terms.fragment_steps / (terms.fragment_steps + terms.fragment_steps_of_others)
        last = self.steps_sampled + share * (terms.total_steps - self.run_steps)
        steps = max(0, last - max(self.steps_sampled, terms.warmup_steps))
        return (float(self.unspent_rows) + float(terms.intensity) * steps) / terms.batch_rows

    @property
    def workers(self) -> int:
        return len(self._generations) - len(self._absent)

    @property
    def most_at_work(self) -> int:
        """About how many workers can deliver a fragment at any moment, past warm-up."""
        terms = self.terms
        if terms.workers_in_turn:
            return 1
        if terms.intensity is None:
            return self.workers
        rows, per_steps = terms.intensity.as_integer_ratio()
        steps = terms.lead_steps + (terms.round_steps or terms.batch_rows * per_steps // rows)
        return min(self.workers, steps // terms.fragment_steps)

    @property
    def steps_past_warmup(self) -> int:
        return max(0, self.steps_sampled - self.terms.warmup_steps)

    @property
    def achieved_intensity(self) -> float | None:
        """Rows trained per step, since warm-up and since the latest change of intensity."""
        began, owed_before, _ = self._earlier[-1] if self._earlier else (0, 0, None)
        steps = self.steps_sampled - max(began, self.terms.warmup_steps)
        return float(max(0, self.steps_trained - owed_before) / steps) if steps > 0 else None

    @property
    def recent_waits(self) -> Waits:
        """The waits of the last half minute or so, but none from before a change or a restore."""
        return self._recent.until(self.waits)

    @property
    def bottleneck(self) -> str | None:
        """None under `free`, where no side is held back."""
        return None if self.terms.intensity is None else self.recent_waits.bottleneck

    def elapse(self, seconds: float, others: Sequence["Ledger"] = ()) -> None:
        """Books time that was spent in the present state, of it and of the other policies' ledgers.

        Call it before each change.
        """
        if not self._has_begun:
            return  # still starting up
        updating = due = owed = False
        for each in (self, *others):
            in_round = each._in_round
            updating = updating or each._updating or each._round_fetched
            due = updating or due or in_round or bool(each.updates_due(1))
            owed = owed or in_round or bool(each._updates_owed)
        if updating:
            self.waits.learner_updating_s += seconds
        elif due:
            self.waits.learner_for_replay_s += seconds
        else:
            self.waits.learner_for_workers_s += seconds
        # With no update due, a queued worker waits for other workers and not for the learner.
        if self.queue and owed:
            self.waits.workers_for_learner_s += seconds * len(self.queue) / self.workers

    # Checkpoints

    def state(self) -> State:
        """Call this between updates. Open permits are left out, and will be sampled again."""
        return {
            "steps_sampled": self.steps_sampled,
            "earned": self.earned,
            "credit": self.credit,
            "updates": self.updates,
            "updates_skipped": self.updates_skipped,
            "steps_trained": self.steps_trained,
            "unroll_ids": sorted(self._counted.items()),
            "last_serial": self._last_serial,
            "rows_missing": self._rows_missing,
            "turn": self._turn,
            "waits": dict(zip(WAITS_KEYS, astuple(self.waits), strict=True)),
            "rounds": self.rounds and self.rounds.state(),
            "parts": list(self._parts.held),
            "stretches": [*self._earlier, self._present_period] if self.terms.intensity else [],
        }

    def restore(self, state: State) -> None:
        """Call this before any join. Terms may differ as in `change`, and in any size."""
        self.steps_sampled = state["steps_sampled"]
        self.earned, self.credit = state["earned"], state["credit"]
        self.updates, self.updates_skipped = state["updates"], state["updates_skipped"]
        self.steps_trained = state["steps_trained"]
        self._counted = Counter(dict(state["unroll_ids"]))
        self._permitted = self._counted.copy()
        self._last_serial = state["last_serial"]
        self._rows_missing = state["rows_missing"]
        self._turn = state["turn"] % (self.terms.workers_in_turn or 1)
        self.waits = Waits(*(state["waits"][key] for key in WAITS_KEYS))
        self._recent = RecentWaits(self.waits)
        self._parts = Parts(state.get("parts", ()))
        self._earlier = [_Period(*saved) for saved in state["stretches"]]
        if self._earlier and self._earlier[-1].intensity == self.terms.intensity:
            self._earlier.pop()  # it goes on
        if self.rounds:
            self.rounds.restore(state["rounds"])

    def await_rows(self, rows: int) -> None:
        """No update is due until replay has gained that many. Steps earn as ever meanwhile."""
        self._rows_missing = max(self._rows_missing, rows)

    @property
    def _updates_owed(self) -> int:
        """What a round left waits for the next, also if a resume has made updates smaller."""
        if self.rounds and not self.rounds.current:
            return 0
        return self.credit // self.terms.batch_rows

    @property
    def _present_period(self) -> _Period:
        assert self.terms.intensity is not None
        return _Period(self.steps_sampled, self.earned, self.terms.intensity)

    @property
    def _next_in_turn(self) -> int:
        workers = self.terms.workers_in_turn or 1
        turns = ((self._turn + later) % workers for later in range(workers))
        return next((worker for worker in turns if worker not in self._absent), self._turn)

    @property
    def _in_round(self) -> bool:
        return bool(self.rounds and self.rounds.current) or self.round_is_due

    @property
    def _turns_are_open(self) -> bool:
        return bool(self.terms.workers_in_turn and self.open_permits)

    @property
    def _next_may_take_turn(self) -> bool:
        """Permits go out, then all are settled in order, then all that is due is trained."""
        if self._settling or self.has_work:
            return False
        return self._next_in_turn not in (each.worker for each in self.open_permits.values())

    @property
    def _reserved_steps(self) -> int:
        return len(self.open_permits) * self.terms.fragment_steps

    @property
    def _run_steps_permitted(self) -> int:
        of_others = len(self.open_permits) * self.terms.fragment_steps_of_others
        return self.run_steps + self._reserved_steps + of_others

    @property
    def _all_sampled(self) -> bool:
        return self._reaches_total(self.run_steps) and not self.open_permits

    def _reaches_total(self, steps: int) -> bool:
        return self.terms.total_steps is not None and steps >= self.terms.total_steps


def _times(intensity: Exact, steps: int) -> Exact:
    """An int wherever it is whole, since sums of those are ten times as fast."""
    rows, per_steps = intensity.as_integer_ratio()
    whole, rest = divmod(rows * steps, per_steps)
    return Fraction(rows * steps, per_steps) if rest else whole
