"""The class of which each Ray actor is an instance.

The role runs in a process of the actor's, as under `local`. An actor's own main thread is Ray's,
and so is the way that it exits. Messages pass through unread, so the actor imports next to nothing.
"""

import os
import signal
import tempfile
import threading
from collections.abc import Mapping
from multiprocessing.connection import wait

import ray

from paceline.launchers.base import DROPPED, MOST_LOG_BYTES
from paceline.launchers.ray.sealing import Recipient
from paceline.system.forks import Exit, ForkServer

_LONGEST_WAIT_S = 2.0
_POLL_S = 0.5

Received = tuple[
    list[bytes], bytes, Exit | None
]  # events, what was printed, and how the role ended


class RayHost:
    """Forks one role, and relays messages between it and the `RayLauncher`."""

    def __init__(self, with_torch: bool, variables: Mapping[str, str]) -> None:
        # An env that uses Ray must find this one, and not start another.
        os.environ.update(variables, RAY_ADDRESS=ray.get_runtime_context().gcs_address)
        self._recipient = Recipient()
        self._output = _Output()
        self._fork_server = ForkServer(ray.util.get_node_ip_address())
        self._role = self._fork_server.fork(self._output.descriptor, with_torch)
        self._events: list[bytes] = []
        self._ending: Exit | None = None
        self._changed = threading.Condition()
        self._sending = threading.Lock()
        self._killing = threading.Event()
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._sending.acquire()  # until the spec is sent
        self._follower.start()

    def public_key(self) -> bytes:
        return self._recipient.public_key

    def begin(self, sealed_spec: bytes) -> Received:
        """Gives the role its spec, which holds the run's secrets. Returns as `receive`, at once."""
        self._role.send(self._recipient.unseal(sealed_spec))
        self._sending.release()
        return self.receive(block=False)

    def send(self, message: bytes) -> None:
        with self._sending:
            self._role.send(message)

    def receive(self, block: bool = True) -> Received:
        """Returns at the next event, or after a while with the log alone."""
        with self._changed:
            self._changed.wait_for(lambda: self._events or self._ending, block * _LONGEST_WAIT_S)
            events, self._events = self._events, []
            return events, self._output.take(), self._ending

    def kill(self) -> Received:
        self._killing.set()
        self._follower.join()
        return self.receive()

    def _follow(self) -> None:
        ending = None
        while not (ending or self._killing.is_set()):
            wait(self._role.waitables, _POLL_S)
            events, ending = self._role.receive()
            with self._changed:
                self._events += events
                self._output.collect()
                self._changed.notify_all()
        self._role.kill()
        self._fork_server.close()
        with self._changed:
            self._ending = ending or Exit(-signal.SIGKILL)
            self._changed.notify_all()


class _Output:
    """Catches all that the role prints, and holds the newest of it for the driver's log.

    It uses a nameless file. With a pipe, a role that outlives the actor could not print as it ends.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("ab+")  # noqa: SIM115 (it lasts as long as the actor)
        self.descriptor = self._file.fileno()
        self._read = 0
        self._held = bytearray()

    def collect(self) -> None:
        size = os.fstat(self.descriptor).st_size
        start = max(self._read, size - MOST_LOG_BYTES)
        self._held += os.pread(self.descriptor, max(0, size - start), start)
        self._read = size
        if size > MOST_LOG_BYTES:
            meanwhile = os.pread(self.descriptor, MOST_LOG_BYTES, size)
            os.ftruncate(self.descriptor, 0)
            self._held += meanwhile
            self._read = 0
        if len(self._held) >= MOST_LOG_BYTES:
            self._held[: -MOST_LOG_BYTES // 2] = DROPPED

    def take(self) -> bytes:
        self.collect()
        data, self._held = bytes(self._held), bytearray()
        return data
