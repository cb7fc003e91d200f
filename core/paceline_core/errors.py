"""The two ways in which Paceline says no."""


class InputError(ValueError):
    """A setting, file or argument is wrong. Nothing was started. One fault to a line."""

    def __init__(self, *faults: str) -> None:
        super().__init__("\n".join(faults))
        self.faults = faults


class RunError(RuntimeError):
    """The run started, and then failed."""
