"""One update whose loss is not finite is skipped. A run that skips most is not training."""

from collections import deque

from paceline_core.errors import DivergedError
from paceline_core.state import State

_WINDOW = 1000  # updates
_ENOUGH = 100  # skips, to judge by while the run goes on
_ENOUGH_AT_THE_END = 10


class Skips:
    """It does not hear of updates that are left out on purpose."""

    def __init__(self) -> None:
        self.total = 0
        self._tried = 0
        self._in_a_row = 0
        self._latest: deque[int] = deque()  # those within the window, by their number

    def note_kept(self) -> None:
        self._tried += 1
        self._in_a_row = 0

    def note_not_finite(self) -> None:
        """Raises `DivergedError` if that is one too many."""
        self._tried += 1
        self._in_a_row += 1
        self.total += 1
        self._latest.append(self._tried)
        while self._latest[0] <= self._tried - _WINDOW:
            self._latest.popleft()
        if self._in_a_row >= _ENOUGH:
            raise DivergedError(f"the loss of {self._in_a_row} updates in a row was not finite")
        _judge(len(self._latest), min(self._tried, _WINDOW), _ENOUGH)

    def judge_the_run(self) -> None:
        """For one that ends before there is enough to judge by."""
        _judge(self.total, self._tried, _ENOUGH_AT_THE_END)

    def state(self) -> State:
        return {"total": self.total, "tried": self._tried, "latest": list(self._latest)}

    def restore(self, state: State | None) -> None:
        if state:
            self.total, self._tried = state["total"], state["tried"]
            self._latest = deque(state["latest"])


def _judge(skipped: int, tried: int, enough: int) -> None:
    if skipped >= enough and 2 * skipped >= tried:
        raise DivergedError(
            f"{skipped:,} of the last {tried:,} updates were skipped, since their loss or gradient "
            "was not finite; look for huge observations or rewards"
        )
