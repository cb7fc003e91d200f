"""The process that the `local` launcher's roles are forked from. Its argument is a socket's fd.

Roles thus share one import of torch, in time and in memory. Forking is safe here, since this
process never opens a gRPC channel, computes with torch, touches a GPU or runs the user's code.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection, wait
from typing import NoReturn

import numpy as np

from paceline.launchers import child
from paceline.launchers.forks import WITH_TORCH

_POLL_S = 0.02


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers signal all of a job's processes
    requests = socket.socket(fileno=int(sys.argv[1]))
    statuses: dict[int, Connection] = {}  # by pid
    while True:
        _report_exits(statuses)
        if not wait([requests], _POLL_S):
            continue
        kind, descriptors, *_ = socket.recv_fds(requests, 1, 4)
        if not kind:
            os._exit(0)  # the driver has gone, and so each role's watchdog is at work
        if kind == WITH_TORCH:
            _import_roles()
        gc.freeze()  # or a search for garbage would write to, and so copy, every shared page
        status, others = Connection(descriptors[0]), descriptors[1:]
        if (pid := os.fork()) == 0:
            requests.close()
            for inherited in statuses.values():
                inherited.close()
            _become_role(status, *others)
        statuses[pid] = status
        for descriptor in others:
            os.close(descriptor)


def _import_roles() -> None:
    with contextlib.suppress(Exception):  # the role will meet it again, and report it
        import paceline_actors.evaluator
        import paceline_actors.worker  # noqa: F401
        import paceline_learner.learner  # noqa: F401


def _report_exits(statuses: dict[int, Connection]) -> None:
    while statuses and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        pid, how = ended
        if (status := statuses.pop(pid, None)) is not None:
            with status, contextlib.suppress(OSError):
                status.send(("exit_code", os.waitstatus_to_exitcode(how)))


def _become_role(status: Connection, pipe: int, lifeline: int, log: int) -> NoReturn:
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for descriptor, standard in ((lifeline, 0), (log, 1), (log, 2)):
            os.dup2(descriptor, standard)
        os.close(lifeline)
        os.close(log)
        with status:
            status.send(("pid", os.getpid()))
        _reseed()
        child.main(pipe)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reseed() -> None:
    """Envs that use these global generators would otherwise be the same in every worker."""
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
