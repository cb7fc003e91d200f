"""The process that roles are forked from. Its arguments are a socket's fd, and their address.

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

from paceline.launchers.local import child
from paceline.system.forks import JOB_SIGNALS, RECEIVED, WITH_TORCH


def main() -> None:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's threads block some
    requests = socket.socket(fileno=int(sys.argv[1]))
    exits, on_exit = socket.socketpair()
    on_exit.setblocking(False)
    signal.set_wakeup_fd(on_exit.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    statuses: dict[int, Connection] = {}  # by pid
    while True:
        if exits in wait([requests, exits]):
            exits.recv(4096)
            _report_exits(statuses)
            continue
        kind, descriptors = _next_request(requests)
        if kind == WITH_TORCH:
            _import_roles()
        gc.freeze()  # or a search for garbage would write to, and so copy, every shared page
        status, others = Connection(descriptors[0]), descriptors[1:]
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            for inherited in (requests, exits, on_exit):
                inherited.close()
            for other in statuses.values():
                other.close()
            _become_role(status, *others)
        statuses[pid] = status
        for descriptor in others:
            os.close(descriptor)


def _next_request(requests: socket.socket) -> tuple[bytes, list[int]]:
    with contextlib.suppress(ConnectionError):
        kind, descriptors, *_ = socket.recv_fds(requests, 1, 4)
        if kind:
            requests.send(RECEIVED)
            return kind, descriptors
    os._exit(0)  # the driver has gone, and so each role's watchdog is at work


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
        for number in (*JOB_SIGNALS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        for descriptor, standard in ((lifeline, 0), (log, 1), (log, 2)):
            os.dup2(descriptor, standard)
        os.close(lifeline)
        os.close(log)
        with status:
            status.send(("pid", os.getpid()))
        _reseed()
        gc.enable()
        child.main(pipe, address=sys.argv[2])
    except SystemExit as ending:  # of a process that an env has forked
        os._exit(ending.code if isinstance(ending.code, int) else ending.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reseed() -> None:
    """Envs that use these global generators would otherwise be the same in every worker."""
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
