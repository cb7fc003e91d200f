"""The class of which each Ray actor is an instance."""

import contextlib
import io
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Mapping
from typing import TextIO, cast

import ray

from paceline.launchers.host import RoleHost
from paceline.launchers.protocol import STOP_GRACE_S, Event
from paceline.roles import RoleSpec
from paceline_core.role import Peers

_NEWS_INTERVAL_S = 2.0
_MOST_UNSENT_WRITES = 100_000

News = tuple[list[Event], str]  # events, and what was written to the log


class RayHost:
    """Runs a role on a thread, so that the actor stays free to answer."""

    def __init__(self, spec: RoleSpec, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._log = _Log()
        # Only the driver touches disk, so all that the role and its envs print goes to it.
        sys.stdout = sys.stderr = log = cast(TextIO, self._log)
        self._host = RoleHost(spec, ray.util.get_node_ip_address(), log, self._events.put)
        self._thread = threading.Thread(target=self._host.live, name=spec.name, daemon=True)
        self._thread.start()

    def connect(self, peers: Peers) -> None:
        self._host.connect(peers)

    def news(self) -> News:
        """Returns at the next event, or after a while with the log alone."""
        event = None
        with contextlib.suppress(queue.Empty):
            event = self._events.get(timeout=_NEWS_INTERVAL_S)
        return [event] if event else [], self._log.drain()

    def stop(self) -> News:
        self._host.stop()
        self._thread.join(STOP_GRACE_S)
        self._events.put(None)  # ends the wait in `news`
        return [], self._log.drain()


class _Log(io.TextIOBase):
    def __init__(self) -> None:
        self._unsent: deque[str] = deque(maxlen=_MOST_UNSENT_WRITES)

    def write(self, text: str) -> int:
        self._unsent.append(text)
        return len(text)

    def drain(self) -> str:
        return "".join(self._unsent.popleft() for _ in range(len(self._unsent)))
