"""How a role's own thread shows whoever watches it that it is getting somewhere."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from paceline_core.meters import Meters

T = TypeVar("T")


class Pulse:
    def __init__(self, on_first_delivery: Callable[[], None] = lambda: None) -> None:
        self.meters = Meters()
        self.in_env = False  # stays set if the env raises
        self.env_index = 0  # set in place of a call to `enter_env`, by a loop over envs
        self.updating_thread = 0  # the identity of the one that is in an update, if any is
        self.has_updated = False
        self.most_looks_before = 0  # that any update before the present one has lasted
        self._updates = self._updates_seen = self._looks = 0
        self._env_calls = 0
        self._seen = 0, 0
        self._delivered = False
        self._on_first_delivery = on_first_delivery

    def enter_env(self) -> None:
        """Call this before each call to an env, so that many slow calls are no hung one."""
        self._env_calls += 1
        self.in_env = True

    def leave_env(self) -> None:
        self.in_env = False

    def watched(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls what may be the user's own code, which may hang as an env may."""
        self.enter_env()
        result = function(*arguments)
        self.leave_env()
        return result

    def enter_update(self) -> None:
        """Call this before any work of the learner's that waits for no other role."""
        self._updates += 1
        self.updating_thread = threading.get_ident()

    def leave_update(self) -> None:
        self.updating_thread = 0

    def delivered(self) -> None:
        """The role has finished a piece of work, which ends a series of failures."""
        if not self._delivered:
            self._delivered = True
            self._on_first_delivery()

    def has_moved(self) -> bool:
        """False while the role is in the same call to an env as when this was last asked."""
        return self.has_called_env() or not self.in_env

    def has_called_env(self) -> bool:
        """Since this, or `has_moved`, was last asked."""
        seen, self._seen = self._seen, (self._env_calls, self.env_index)
        return seen != self._seen

    def looks_in_update(self) -> int:
        """How often this has been asked before, during the update under way."""
        seen, self._updates_seen = self._updates_seen, self._updates
        if self.updating_thread and seen == self._updates_seen:
            self._looks += 1
        else:
            self.most_looks_before, self._looks = max(self.most_looks_before, self._looks), 0
        return self._looks
