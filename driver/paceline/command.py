"""The `paceline` command's first moment."""

import contextlib
import sys

from paceline.launchers.forks import nursery_ahead


def main() -> None:
    """The nursery's imports take as long as the command's own, so they go side by side."""
    trains = sys.argv[1:2] in (["train"], ["resume"])
    with nursery_ahead() if trains else contextlib.nullcontext():
        from paceline import cli

        cli.main()
