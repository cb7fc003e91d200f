"""A sweep's own directory: its runs, their logs and the results."""

from paceline.files import write_whole
from paceline.run_directory import RunDirectory
from paceline_core.errors import InputError

OWN = ".sweep"


class SweepHome(RunDirectory):
    _LOCK_FILE = f"{OWN}/.lock"
    _WORK = "sweep"
    _WAY_ON = "give its new place as --out"

    def write(self, name: str, data: bytes) -> None:
        self.check_in_place()  # so the runs, which are read by name, were its own
        try:
            write_whole(self.root / name, data)
        except OSError as error:
            raise InputError(f"{self.path / name}: cannot be written: {error.strerror}") from error
