"""The ledger's on-policy part: which counted fragments each training round takes, and when.

A fragment's lag is the rounds that finish between its permit and the round that takes it. It is at
most ceil(lead / round_steps), since a round waits for all permits of that age, and takes them all.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from fractions import Fraction

from paceline_core.data.state import State

Exact = Fraction | int  # whole numbers stay ints, whose sums cost a small update far less

_QUEUED_KEYS = ("serial", "shard", "steps", "earned", "round")  # in a checkpoint; in field order


@dataclass(frozen=True)
class Queued:
    """A counted fragment that waits in a shard."""

    serial: int
    shard: int
    steps: int
    earned: Exact  # the rows that become credit when a round takes it
    round: int  # the rounds that had finished when it was permitted

    def state(self) -> State:
        return dict(zip(_QUEUED_KEYS, astuple(self), strict=True))

    @classmethod
    def from_state(cls, state: State) -> "Queued":
        return cls(*(state[key] for key in _QUEUED_KEYS))


@dataclass(frozen=True)
class Round:
    """The fragments that one training round takes."""

    fragments: list[Queued]  # oldest first
    last_step: int  # the steps of all rounds so far, this one included


def serials_by_shard(fragments: Iterable[Queued]) -> dict[int, list[int]]:
    serials: dict[int, list[int]] = {}
    for fragment in fragments:
        serials.setdefault(fragment.shard, []).append(fragment.serial)
    return serials


class Rounds:
    """The queue of counted fragments, and the round in progress."""

    def __init__(self, round_steps: int, lead_steps: int) -> None:
        self.lead_steps = lead_steps
        self.finished = 0
        self.current: Round | None = None
        self.steps_taken = 0  # by all rounds that have begun
        self.waiting_steps: Counter[int] = Counter()  # by shard
        self.waiting_credit: Exact = 0
        self._round_steps = round_steps
        self.waiting: list[Queued] = []
        self._untrained_steps = 0  # those that wait, and those of the current round
        self._half_trained = False  # restored within a round, whose first weights are gone

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.current)

    @property
    def lag_bound(self) -> int:
        return -(-self.lead_steps // self._round_steps)

    def has_room(self, permitted_steps: int) -> bool:
        # A short last round leaves room if the total is then raised.
        if self.current and (self._half_trained or not self.lead_steps):
            return False
        return self._untrained_steps + permitted_steps < self._round_steps + self.lead_steps

    def add(self, fragment: Queued) -> None:
        self.waiting.append(fragment)
        self._untrained_steps += fragment.steps
        self.waiting_steps[fragment.shard] += fragment.steps
        self.waiting_credit += fragment.earned

    def is_due(self, oldest_open: int | None, sampling_ended: bool) -> bool:
        """`oldest_open` is the `round` of the oldest permit that is still out, if any is."""
        if self.current or not self.waiting:
            return False
        if oldest_open is not None and self._is_at_bound(oldest_open):
            return False
        return self._untrained_steps >= self._round_steps or sampling_ended

    def begin(self) -> Round:
        self.waiting.sort(key=lambda fragment: fragment.serial)
        count = steps = 0
        for fragment in self.waiting:
            if steps >= self._round_steps and not self._is_at_bound(fragment.round):
                break
            count, steps = count + 1, steps + fragment.steps
            self.waiting_steps[fragment.shard] -= fragment.steps
            self.waiting_credit -= fragment.earned
        self.steps_taken += steps
        self.current = Round(self.waiting[:count], self.steps_taken)
        del self.waiting[:count]
        return self.current

    def finish(self) -> None:
        self.current, self._half_trained = None, False
        self.finished += 1
        self._untrained_steps = self.waiting_steps.total()

    def state(self) -> State:
        return {
            "finished": self.finished,
            "steps_taken": self.steps_taken,
            "waiting": list(map(Queued.state, self.waiting)),
            "current": self.current and list(map(Queued.state, self.current.fragments)),
        }

    def restore(self, state: State) -> None:
        """The learner holds these fragments, and no shard does. They are booked to the first."""
        self.finished, self.steps_taken = state["finished"], state["steps_taken"]
        for saved in state["waiting"]:
            self.add(replace(Queued.from_state(saved), shard=0))
        if state["current"]:
            self.current = Round(list(map(Queued.from_state, state["current"])), self.steps_taken)
            self._untrained_steps += sum(fragment.steps for fragment in self.current.fragments)
            self._half_trained = True

    def _is_at_bound(self, permitted_in: int) -> bool:
        return self.finished - permitted_in >= self.lag_bound
