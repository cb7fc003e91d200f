"""The ways in which Paceline says no."""

import traceback


class InputError(ValueError):
    """A setting, file or argument is wrong. Nothing was started. One fault to a line."""

    def __init__(self, *faults: str) -> None:
        super().__init__("\n".join(faults))
        self.faults = faults


class RunError(RuntimeError):
    """The run started, and then failed."""


class EnvError(RunError):
    """An env gave what it must not. Unlike after other run errors, a fresh one may do better."""


class DivergedError(RunError):
    """Training has left the finite numbers, so its present state is not worth keeping."""

    def __init__(self, sign: str) -> None:
        super().__init__(f"training diverged: {sign}; try a lower lr")


def cause_of(error: BaseException) -> str:
    """Paceline's own errors say all there is to say. For any other, where it arose matters."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return "\n" + "".join(traceback.format_exception(error)).rstrip()
