"""How a role's own thread shows whoever watches it that it is getting somewhere."""

from collections.abc import Callable

from paceline_core.meters import Meters


class Pulse:
    def __init__(self, on_first_delivery: Callable[[], None] = lambda: None) -> None:
        self.meters = Meters()
        self.in_env = False  # stays set if the env raises
        self.env_index = 0  # set in place of a call to `enter_env`, by a loop over envs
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

    def delivered(self) -> None:
        """The role has finished a piece of work, which ends a series of failures."""
        if not self._delivered:
            self._delivered = True
            self._on_first_delivery()

    def has_moved(self) -> bool:
        """False while the role is in the same call to an env as when this was last asked."""
        seen, self._seen = self._seen, (self._env_calls, self.env_index)
        return not self.in_env or seen != self._seen
