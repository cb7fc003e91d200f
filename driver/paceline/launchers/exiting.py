"""Ends a forked process as Python ends a script, but for what it took over from the nursery.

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
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any, NoReturn

_STRAGGLERS_S = 2.0  # for threads, and again for processes, that Python would wait for without end
_CODE_AND_CONSTANTS = (type, ModuleType, FunctionType, str, int, float, type(None))
_C_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_LIBC = ctypes.PyDLL(None)  # which keeps the GIL, so no thread runs Python while C cleans up
_GLIBC = platform.libc_ver()[0] == "glibc"
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


@contextlib.contextmanager
def orderly_exit() -> Iterator[None]:
    """The process ends with the block, unless that raises. Enter it before the user's code runs."""
    inherited = set(sys.modules)
    # Each list of exit handlers is run from last to first.
    atexit.register(_end_child_processes)
    if _GLIBC:
        _LIBC.on_exit(_LIBC._exit, None)  # the destructors of the nursery's libraries are left out
        _LIBC["__cxa_atexit"](_LIBC.fflush, None, None)
    yield
    _await_threads()
    atexit._run_exitfuncs()
    threading.excepthook = lambda _: None  # a thread that is left may miss what is dropped
    _drop_globals(inherited)
    gc.collect()
    _close_files()
    _exit()


def handle_signals(numbers: Collection[int], handler: Callable[[int, Any], object]) -> None:
    """In this process alone. One that an env forks must still end when it is told to."""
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


def _await_threads() -> None:
    def give_up(*_: object) -> NoReturn:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_REAL, _STRAGGLERS_S)
        threading._shutdown()  # type: ignore[attr-defined]  # as multiprocessing calls it
        signal.setitimer(signal.ITIMER_REAL, 0)
    except TimeoutError:
        others = set(threading.enumerate()) - {threading.current_thread()}
        names = ", ".join(sorted(thread.name for thread in others if not thread.daemon))
        print(f"Not waiting for threads that are still running: {names}", file=sys.stderr)


def _end_child_processes() -> None:
    """multiprocessing's own handler comes next. It ends daemons, and waits for the others."""
    deadline = time.monotonic() + _STRAGGLERS_S
    for process in multiprocessing.active_children():
        if not process.daemon:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()


def _drop_globals(inherited: Collection[str]) -> None:
    """Of the user's modules, the newest first, so that their finalisers run."""
    for name, module in reversed(list(sys.modules.items())):
        names = vars(module) if name not in inherited and type(module) is ModuleType else {}
        if (path := names.get("__file__")) and not path.startswith(_LIBRARIES):
            for key in reversed(list(names)):
                kept = issubclass(type(names.get(key)), _CODE_AND_CONSTANTS) or key[:2] == "__"
                if not kept:
                    del names[key]


def _close_files() -> None:
    """Those that something still refers to: text, then the likes of gzip, then what is beneath."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    files = [each for each in objects if type(each) in kinds and type(each) is not io.FileIO]
    files.sort(key=lambda file: (type(file) in _C_BUFFERS) - isinstance(file, io.TextIOBase))
    for file in files:
        with contextlib.suppress(Exception):
            if file.writable():  # to close one that a thread is reading would wait for that
                file.close()


def _exit() -> NoReturn:
    if _GLIBC:
        _LIBC.exit(0)
    _LIBC.fflush(None)
    os._exit(0)
