"""Ends a forked process as Python ends a script, but leaves the fork server's modules alone.

The interpreter's own finalisation would take torch apart, and so copy the pages that roles share:
a quarter of a second and 130 MB in each. It would also wait for ever for a thread that an env left.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any, NoReturn

LEFT_WORK_RUNNING = 75  # the exit status if threads or processes had to be given up on
_LEFTOVERS_TIMEOUT_S = (
    10.0  # for all that Python would wait for without end, or would leave to finish
)
_CODE_AND_CONSTANTS = (type, ModuleType, FunctionType, str, int, float, type(None))
_C_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_LIBC = ctypes.PyDLL(None)  # which keeps the GIL, so no thread runs Python while C cleans up
_GLIBC = platform.libc_ver()[0] == "glibc"
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


@contextlib.contextmanager
def orderly_exit() -> Iterator[None]:
    """The process ends with the block, unless that raises. Enter it before the user's code runs."""
    inherited = set(sys.modules)
    leftovers = _LeftoverWork()
    # Each list of exit handlers is run from last to first.
    atexit.register(leftovers.await_processes)
    if _GLIBC:
        _LIBC.on_exit(_LIBC._exit, None)  # skips the destructors of the fork server's libraries
        _LIBC["__cxa_atexit"](_LIBC.fflush, None, None)
    yield
    leftovers.await_threads()
    atexit._run_exitfuncs()
    threading.excepthook = lambda _: None  # a thread that is left may miss what is dropped
    _drop_globals(inherited)
    gc.collect()
    objects = gc.get_objects()
    _close_files(objects)
    leftovers.await_readers(objects)
    _exit(LEFT_WORK_RUNNING if leftovers.were_left else 0)


def handle_signals(numbers: Collection[int], handler: Callable[[int, Any], object]) -> None:
    """Sets a handler that forks do not inherit: an env's own processes must still end."""
    masks = threading.local()

    def hold() -> None:
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def forget() -> None:
        for number in numbers:
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)
        release()

    for number in numbers:
        signal.signal(number, handler)
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=forget)


class _LeftoverWork:
    """Work that the user's code has left running. All of it shares one timeout."""

    def __init__(self) -> None:
        self.were_left = False
        self._deadline = 0.0

    def await_threads(self) -> None:
        def give_up(*_: object) -> NoReturn:
            raise TimeoutError

        self._deadline = time.monotonic() + _LEFTOVERS_TIMEOUT_S
        signal.signal(signal.SIGALRM, give_up)
        try:
            signal.setitimer(signal.ITIMER_REAL, _LEFTOVERS_TIMEOUT_S)
            threading._shutdown()  # type: ignore[attr-defined]  # as multiprocessing calls it
            signal.setitimer(signal.ITIMER_REAL, 0)
        except TimeoutError:
            for thread in set(threading.enumerate()) - {threading.current_thread()}:
                if not thread.daemon:
                    self._leave(f"the thread {thread.name}")

    def await_processes(self) -> None:
        """multiprocessing's own handler comes next. It ends daemons, and waits for the others."""
        for process in multiprocessing.active_children():
            if not process.daemon:
                process.join(self._left_s)
                if process.is_alive():
                    self._leave(f"the process {process.name}")
                    process.kill()

    def await_readers(self, objects: list[Any]) -> None:
        """Programs that were fed through a pipe, such as gzip or ffmpeg, finish once it closes."""
        for process in objects:
            if type(process) is subprocess.Popen and getattr(process, "stdin", None):
                try:
                    process.wait(self._left_s)
                except subprocess.TimeoutExpired:
                    self._leave(f"the program {process.args!r}")

    @property
    def _left_s(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def _leave(self, what: str) -> None:
        self.were_left = True
        with contextlib.suppress(OSError):
            os.write(2, f"Not waiting any longer for {what}.\n".encode(errors="replace"))


def _drop_globals(inherited: Collection[str]) -> None:
    """Deletes the user's module and class variables, newest first, so that finalisers run."""
    for name, module in reversed(list(sys.modules.items())):
        names = vars(module) if name not in inherited and type(module) is ModuleType else {}
        if (path := names.get("__file__")) and not path.startswith(_LIBRARIES):
            classes = [
                c for c in names.values() if issubclass(type(c), type) and c.__module__ == name
            ]
            for owner in (module, *classes):
                for key, value in reversed(list(vars(owner).items())):
                    is_code = owner is not module and hasattr(type(value), "__get__")
                    if not (
                        issubclass(type(value), _CODE_AND_CONSTANTS) or is_code or key[:2] == "__"
                    ):
                        # A finaliser may have dropped it, and a class written in C is immutable.
                        with contextlib.suppress(AttributeError, TypeError):
                            delattr(owner, key)


def _close_files(objects: list[Any]) -> None:
    """Closes open files from the outside in: text, then the likes of gzip, then buffers."""
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    files = [each for each in objects if type(each) in kinds and type(each) is not io.FileIO]
    files.sort(key=lambda file: (type(file) in _C_BUFFERS) - isinstance(file, io.TextIOBase))
    for file in files:
        with contextlib.suppress(Exception):
            if file.writable():  # to close one that a thread is reading would wait for that
                file.close()


def _exit(status: int) -> NoReturn:
    if _GLIBC:
        _LIBC.exit(status)
    _LIBC.fflush(None)
    os._exit(status)
