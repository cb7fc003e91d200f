"""The errors that Paceline raises, and how a faulty setting is worded."""

import re
import reprlib
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_PLUMBING = re.compile(r"(paceline(_\w+)?|importlib|contextlib|gymnasium\.envs\.registration)\b")

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxlevel = 2


class InputError(ValueError):
    """A setting, file or argument is wrong. Nothing was started. One fault to a line."""

    def __init__(self, *faults: str) -> None:
        super().__init__("\n".join(faults))
        self.faults = faults

    def _render_traceback_(self) -> list[str]:
        """What IPython and Jupyter show: the faults, and of all frames only the user's own."""
        where = where_raised(self.__cause__)
        return [f"InputError: {self}{'' if where in str(self) else where}"]


class RunError(RuntimeError):
    """The run started, and then failed."""


class Stop(Exception):  # noqa: N818  (it is no error)
    """Finishes the run if `on_report`, `on_episode_end` or `on_evaluation` raises it.

    The run makes a checkpoint, and its summary has `stopped_by` "callback".
    """


class EnvError(RunError):
    """An env gave an invalid value. Unlike other run errors, a fresh env may mend it."""


class BadValueError(EnvError, ValueError):
    """An observation or a mask is not what its space can hold."""


class DivergedError(RunError):
    """Training produced numbers that are not finite, so its present state is not saved."""

    def __init__(self, sign: str) -> None:
        super().__init__(f"training diverged: {sign}; try a lower lr")


def cause_of(error: BaseException) -> str:
    """The message of one of Paceline's own errors, or the traceback of any other."""
    if isinstance(error, InputError | RunError):
        return str(error)
    if isinstance(error, Stop):
        hooks = "on_report, on_episode_end or on_evaluation"
        return f"paceline.Stop finishes a run only from a callback's {hooks}{where_raised(error)}"
    return "\n" + "".join(traceback.format_exception(error)).rstrip()


def where_raised(error: BaseException | None) -> str:
    """Lines to add to a message: the frames of the user's code that it, or its cause, came from."""
    while error is not None:
        own = [
            (frame, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not _PLUMBING.match(str(frame.f_globals.get("__name__")))
        ]
        if own:
            return "\n" + "".join(traceback.StackSummary.extract(iter(own)).format()).rstrip()
        error = error.__cause__ or error.__context__
    return ""


def as_given(key: object, value: object) -> str:
    return f"{key}={_SHORT.repr(value)}"


def fault(key: object, value: object, problem: str) -> str:
    """One line of an `InputError`: a setting, its value, and the problem with it."""
    return f"{as_given(key, value)}: {problem}"


@contextmanager
def as_fault_of(key: str, value: object, failure: str) -> Iterator[None]:
    """Turns any error of the user's code or file into an `InputError` about this setting.

    `failure` is put before the message of an error that is not Paceline's own.
    """
    try:
        yield
    except InputError as error:
        raise InputError(fault(key, value, str(error))) from error
    except (Exception, SystemExit) as error:
        problem = f"{failure}: {type(error).__name__}: {error}"
        raise InputError(fault(key, value, problem)) from error
