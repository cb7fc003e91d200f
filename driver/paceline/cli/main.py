"""The entry point of the `paceline` command."""

import contextlib
import sys

from paceline.system.forks import prestarted_fork_server


def main() -> None:
    """Starts the fork server first, so that its slow imports overlap with the command's own."""
    trains = sys.argv[1:2] in (["train"], ["resume"])
    with prestarted_fork_server() if trains else contextlib.nullcontext():
        from paceline.cli import commands

        commands.main()
