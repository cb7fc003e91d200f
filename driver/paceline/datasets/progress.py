"""The bar that shows a dataset being loaded: on a terminal, and anywhere under `progress=True`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from rich.console import Console

OnProgress = Callable[[float], None]  # is given the share that is done

_WIDTH = 20
_LOG_INTERVAL_S = 10.0
_ERASE = "\r\x1b[K"

_asked_for = ContextVar("asked_for", default=False)


@contextlib.contextmanager
def showing_progress(asked_for: bool) -> Iterator[None]:
    """If `asked_for`, the bars within also go to a notebook or a log."""
    token = _asked_for.set(asked_for)
    try:
        yield
    finally:
        _asked_for.reset(token)


@contextlib.contextmanager
def progress_bar(task: str) -> Iterator[OnProgress]:
    """On a terminal it is gone afterwards. A log gets a new line now and then."""
    console = Console(stderr=True)
    on_terminal = console.is_interactive and not console.is_jupyter
    if not (on_terminal or _asked_for.get()):
        yield lambda _: None
        return
    full, empty = "#-" if console.options.ascii_only else "█░"
    shown, shown_at = -1, -_LOG_INTERVAL_S

    def write(text: str) -> None:
        with contextlib.suppress(OSError):  # a terminal that has gone must not end the work
            print(text, end="", file=console.file, flush=True)

    def show(share: float) -> None:
        nonlocal shown, shown_at
        if (percent := int(100 * share)) <= shown:
            return
        line = f"{percent:3}% {(full * (_WIDTH * percent // 100)).ljust(_WIDTH, empty)} {task}"
        if on_terminal:
            write(_ERASE + line[: console.width - 1])
        elif console.is_jupyter:
            write(f"\r{line}")
        elif percent == 100 or time.monotonic() >= shown_at + _LOG_INTERVAL_S:
            write(f"{line}\n")
            shown_at = time.monotonic()
        shown = percent

    try:
        show(0)
        yield show
        show(1)
    finally:
        write(_ERASE if on_terminal else "\n" * console.is_jupyter)
