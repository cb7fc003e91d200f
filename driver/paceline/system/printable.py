"""Escapes control characters, so that no name, path or env's error can steer a terminal."""

import contextlib
import logging
import re
from collections.abc import Iterator

# Controls but for tab and newline, those that reorder a line, and a path's undecodable bytes.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

logger = logging.getLogger("paceline")


def printable(text: str) -> str:
    """The text, with its control characters escaped as in a Python string."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)


def on_one_line(text: str) -> str:
    """As `printable`, for a name in a row or a label, which a tab or a newline would break."""
    return printable(text).replace("\t", "\\t").replace("\n", "\\n")


@contextlib.contextmanager
def printable_logs() -> Iterator[None]:
    """Escapes log messages. It filters the logger, since an env's module may add a handler."""

    def spell_out(record: logging.LogRecord) -> bool:
        record.msg, record.args = printable(record.getMessage()), ()
        return True

    logger.addFilter(spell_out)
    try:
        yield
    finally:
        logger.removeFilter(spell_out)
