"""How a setting's fault is worded: its key, its value, and the problem."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

from paceline_core.errors import InputError

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxlevel = 2


def as_given(key: object, value: object) -> str:
    return f"{key}={_SHORT.repr(value)}"


def fault(key: object, value: object, problem: str) -> str:
    """One line of an `InputError`."""
    return f"{as_given(key, value)}: {problem}"


@contextmanager
def blaming(key: str, value: object, failure: str) -> Iterator[None]:
    """Makes a fault of whatever the user's code or file causes, which may be anything.

    `failure` goes before an error that is not Paceline's own.
    """
    try:
        yield
    except InputError as error:
        raise InputError(fault(key, value, str(error))) from error
    except (Exception, SystemExit) as error:
        problem = f"{failure}: {type(error).__name__}: {error}"
        raise InputError(fault(key, value, problem)) from error
