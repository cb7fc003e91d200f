"""The main module of a process that the `local` launcher starts: `child NAME PIPE_FD`."""

import contextlib
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from paceline.launchers.host import RoleHost
from paceline.launchers.protocol import STOP_GRACE_S, Event
from paceline_core.rpc import LOOPBACK


def main() -> None:
    pipe = Connection(int(sys.argv[2]))
    os.set_inheritable(pipe.fileno(), False)

    def tell(event: Event) -> None:
        with contextlib.suppress(OSError):  # the driver has gone, which `_listen` deals with
            pipe.send(event)

    host = RoleHost(pipe.recv(), LOOPBACK, sys.stderr, tell)
    threading.Thread(target=_listen, args=(pipe, host), name="driver", daemon=True).start()
    host.live()  # on the main thread, which some simulators insist on
    _end_process_group()


def _listen(pipe: Connection, host: RoleHost) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            host.connect(pipe.recv())
    host.stop()
    time.sleep(STOP_GRACE_S)
    _end_process_group()  # the role is stuck, and there may be no driver left to kill it


def _end_process_group() -> None:
    """Ends this process and any that its envs left running."""
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
