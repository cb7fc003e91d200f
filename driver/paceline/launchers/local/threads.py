"""`num_workers: 0`: every role is a thread of this process, where breakpoints work."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO

from paceline.launchers.base import Launcher
from paceline.launchers.host import RoleHost
from paceline.launchers.protocol import Event, Gone
from paceline.launchers.roles import RoleSpec
from paceline.system.directory import AnyPath
from paceline_core.roles.role import Peers
from paceline_core.rpc.transport import LOOPBACK
from paceline_core.seeds import preserved_generators


class ThreadLauncher(Launcher):
    """Runs each role on a thread, and restores the process-wide settings that roles change."""

    _HOW_ENDED = "abandoned"

    def __init__(self, log_path: Callable[[str], AnyPath]) -> None:
        super().__init__(log_path)
        self._queue: queue.SimpleQueue[tuple[RoleSpec, Event]] = queue.SimpleQueue()
        self._hosts: dict[str, RoleHost] = {}
        self._restoring = contextlib.ExitStack()
        self._restoring.enter_context(_process.kept())

    def connect(self, name: str, peers: Peers) -> None:
        if host := self._hosts.get(name):
            host.connect(peers)

    def close(self) -> None:
        with self._restoring:
            super().close()

    def _start(self, specs: Sequence[RoleSpec]) -> None:
        for spec in specs:
            log = self._logs[spec.name].open("a", encoding="utf-8", errors="backslashreplace")
            host = RoleHost(spec, LOOPBACK, log, partial(self._send_event, spec), own_process=False)
            self._hosts[spec.name] = host
            # A daemon, since nothing can end a thread whose env never returns.
            threading.Thread(None, self._run, spec.name, (spec, host, log), daemon=True).start()

    def _events(self, timeout_s: float) -> list[Event]:
        queued = []
        with contextlib.suppress(queue.Empty):
            queued.append(self._queue.get(timeout=timeout_s))
            while True:
                queued.append(self._queue.get_nowait())
        return [event for spec, event in queued if self._specs.get(spec.name) is spec]

    def _stop(self, name: str) -> None:
        if host := self._hosts.get(name):
            host.stop()
        else:  # its start has failed
            self.kill([name])

    def _release(self, names: Sequence[str]) -> None:
        for name in names:
            if host := self._hosts.pop(name, None):
                host.abandon()

    def _run(self, spec: RoleSpec, host: RoleHost, log: IO[str]) -> None:
        with contextlib.suppress(OSError), log:
            host.run()
        self._send_event(spec, Gone(spec.name))

    def _send_event(self, spec: RoleSpec, event: Event) -> None:
        self._queue.put((spec, event))


class _ProcessState:
    """What roles change for the whole process. Of runs that overlap, the last one restores it."""

    def __init__(self) -> None:
        self._runs = 0
        self._restoring = contextlib.ExitStack()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        with self._lock:
            if not self._runs:
                # This imports torch too. Two threads that do so at once can deadlock.
                self._restoring.enter_context(_torch_settings_kept())
                self._restoring.enter_context(preserved_generators())
            self._runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._runs -= 1
                if not self._runs:
                    self._restoring.close()


_process = _ProcessState()


@contextlib.contextmanager
def _torch_settings_kept() -> Iterator[None]:
    """Undoes what a learner sets for the process. Its device and denormals are its thread's own."""
    import torch

    matmul = torch.backends.cuda.matmul
    threads, precision = torch.get_num_threads(), matmul.fp32_precision
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if matmul.fp32_precision != precision:
            matmul.allow_tf32 = False  # torch keeps the older flag apart, and wants both to agree
            matmul.fp32_precision = precision
