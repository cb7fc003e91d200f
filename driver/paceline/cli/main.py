"""The `paceline` command's first moment."""

import contextlib
import sys

from paceline.system.forks import fork_server_ahead


def main() -> None:
    """The fork server's imports take as long as the command's own, so they go side by side."""
    trains = sys.argv[1:2] in (["train"], ["resume"])
    with fork_server_ahead() if trains else contextlib.nullcontext():
        from paceline.cli import commands as cli

        cli.main()
