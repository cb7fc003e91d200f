"""The life of a process that the `local` launcher has asked for."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from paceline.launchers.apart import Errand
from paceline.launchers.exiting import orderly_exit
from paceline.launchers.host import RoleHost
from paceline.launchers.protocol import STOP_GRACE_S, Event
from paceline.roles import RoleSpec
from paceline_core.rpc import LOOPBACK

_SIGTERM_GRACE_S = 25


def main(pipe_descriptor: int) -> None:
    pipe = Connection(pipe_descriptor)
    os.set_inheritable(pipe_descriptor, False)
    _start_watchdog()
    with orderly_exit():
        try:
            order = pipe.recv()
        except EOFError:  # the driver has gone, or has thought better of it
            return
        if isinstance(order, Errand):
            order.run(pipe)
        else:
            _live(order, pipe)


def _live(spec: RoleSpec, pipe: Connection) -> None:
    sending = threading.Lock()

    def tell(event: Event) -> None:
        with sending, contextlib.suppress(OSError):  # the driver has gone, as `_listen` will find
            pipe.send(event)

    if not spec.has_envs:
        # Schedulers signal all of a job's processes, and the driver's checkpoint needs this one.
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_SIGTERM_GRACE_S))
    host = RoleHost(spec, LOOPBACK, sys.stderr, tell, own_process=True)
    threading.Thread(target=_listen, args=(pipe, host), name="driver", daemon=True).start()
    host.live()  # on the main thread, which some simulators insist on


def _start_watchdog() -> None:
    """Ends this process group a while after the driver's end of standard input has closed.

    No thread could: the process may be frozen, or an env may hang while it holds the GIL.
    """
    script = f"trap '' TERM; read _; sleep {STOP_GRACE_S:.0f}; kill -9 0"
    subprocess.Popen(["/bin/sh", "-c", script])
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)


def _listen(pipe: Connection, host: RoleHost) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            host.connect(pipe.recv())
    host.stop()
