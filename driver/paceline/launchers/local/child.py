"""What runs in a process that the fork server has forked: a role, or an isolated task."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from paceline.launchers.host import RoleHost
from paceline.launchers.protocol import Event, Failed
from paceline.launchers.roles import RoleSpec
from paceline.system.exiting import handle_signals, orderly_exit
from paceline.system.forks import JOB_SIGNALS
from paceline.system.isolation import Task

_SIGNAL_GRACE_S = 25
_WATCHDOG_S = 5
_TICK_S = 0.5


def main(pipe_descriptor: int, address: str) -> None:
    """A role serves on `address`."""
    pipe = Connection(pipe_descriptor)
    os.set_inheritable(pipe_descriptor, False)
    watchdog = _start_watchdog()
    with orderly_exit():
        try:
            order = pipe.recv()
        except EOFError:  # the driver has gone
            return
        if isinstance(order, Task):
            order.run(pipe)
        elif order is not None:
            _RoleProcess(order, pipe, address, watchdog).run()


def _start_watchdog() -> "subprocess.Popen[bytes]":
    """Ends this process group once the driver's end of standard input has closed.

    No thread could: the process may be frozen, or an env may hang while it holds the GIL. Each
    SIGURG puts that off for a while.
    """
    script = (
        "trap '' HUP INT TERM; read _; trap alive=1 URG; "
        f'while alive=; sleep {_WATCHDOG_S}; [ "$alive" ]; do :; done; kill -9 0'
    )
    watchdog = subprocess.Popen(["/bin/sh", "-c", script])
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return watchdog


class _RoleProcess:
    """Joins a `RoleHost` to the driver's pipe, to signals and to the watchdog."""

    def __init__(
        self, spec: RoleSpec, pipe: Connection, address: str, watchdog: "subprocess.Popen[bytes]"
    ) -> None:
        self._spec = spec
        self._pipe = pipe
        self._watchdog = watchdog
        self._sending = threading.Lock()
        self._stops: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # a signal, or the driver
        self._interrupting = False
        self._host = RoleHost(spec, address, sys.stderr, self._send_event, own_process=True)

    def run(self) -> None:
        handle_signals(JOB_SIGNALS, self._on_signal)
        threading.Thread(target=self._listen, name="driver", daemon=True).start()
        threading.Thread(target=self._shut_down, name="ending", daemon=True).start()
        self._host.run()  # on the main thread, which some simulators insist on

    def _send_event(self, event: Event) -> None:
        # If the driver has gone, `_listen` finds that.
        with self._sending, contextlib.suppress(OSError):
            self._pipe.send(event)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while peers := self._pipe.recv():
                self._host.connect(peers)
        self._stops.put(None)

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._interrupting and self._host.is_working:
            self._interrupting = False
            raise KeyboardInterrupt
        self._stops.put(number)

    def _shut_down(self) -> None:
        """Stops the role when told to, and holds the watchdog off while it makes progress."""
        if number := self._wait_for_stop():
            self._send_event(
                Failed(self._spec.name, f"its process got {signal.Signals(number).name}")
            )
        self._host.stop()
        most_s = self._spec.grace_period_s(in_full=False)
        interrupt_at = time.monotonic() + most_s / 2
        time.sleep(_WATCHDOG_S / 2)  # a quick exit need not put the watchdog off
        while True:
            if self._host.is_working and time.monotonic() > interrupt_at:
                # As Ctrl-C would in a script, so that its envs can still be closed.
                self._interrupting, interrupt_at = True, float("inf")
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            if time.monotonic() < self._host.moved_at + most_s:
                self._watchdog.send_signal(signal.SIGURG)
            time.sleep(_TICK_S)

    def _wait_for_stop(self) -> int | None:
        """Waits for a signal, which it returns, or for the driver's word.

        Schedulers signal all of a job's processes at once. The learner and shards then stay up for
        a while, since the driver needs them for its checkpoint.
        """
        if (number := self._stops.get()) and not self._spec.has_envs:
            deadline = time.monotonic() + _SIGNAL_GRACE_S
            with contextlib.suppress(queue.Empty):
                while number:
                    number = self._stops.get(timeout=max(0, deadline - time.monotonic()))
        return number
