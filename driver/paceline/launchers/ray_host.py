"""The class of which each Ray actor is an instance."""

import contextlib
import os
import queue
import sys
import tempfile
import threading
from collections.abc import Mapping

import ray

from paceline.launchers.host import RoleHost
from paceline.launchers.protocol import Event
from paceline.roles import RoleSpec
from paceline_core.role import Peers

_NEWS_INTERVAL_S = 2.0
_MOST_LOG_BYTES_PER_CALL = 16 << 20

News = tuple[list[Event], bytes]  # events, and what was written to the log


class RayHost:
    """Runs a role on a thread, so that the actor stays free to answer."""

    def __init__(self, spec: RoleSpec, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._log = _Output()
        address = ray.util.get_node_ip_address()
        self._host = RoleHost(spec, address, sys.stderr, self._events.put, own_process=True)
        self._thread = threading.Thread(target=self._host.live, name=spec.name, daemon=True)
        self._thread.start()

    def connect(self, peers: Peers) -> None:
        self._host.connect(peers)

    def news(self) -> News:
        """Returns at the next event, or after a while with the log alone."""
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=_NEWS_INTERVAL_S))
            while True:
                events.append(self._events.get_nowait())
        return [event for event in events if event], self._log.drain()

    def stop(self, grace_s: float) -> News:
        self._host.stop()
        self._thread.join(grace_s)
        self._events.put(None)  # ends the wait in `news`
        return [], self._log.drain()


class _Output:
    """Catches all that this process prints, in Python or in C, for the driver to put in the log.

    It uses a nameless file: a full pipe would block a simulator that prints while it holds the GIL.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("ab+")  # noqa: SIM115 (it lasts as long as the actor)
        self._sent = 0
        self._lock = threading.Lock()
        for descriptor in (1, 2):
            os.dup2(self._file.fileno(), descriptor)

    def drain(self) -> bytes:
        with self._lock:
            unsent = os.fstat(self._file.fileno()).st_size - self._sent
            data = os.pread(self._file.fileno(), min(unsent, _MOST_LOG_BYTES_PER_CALL), self._sent)
            self._sent += len(data)
            return data
