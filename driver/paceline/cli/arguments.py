"""The arguments that several commands take, and how commands print."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer
from typer.core import TyperCommand

from paceline.system.printable import printable
from paceline_core.errors import InputError
from paceline_core.settings.resolve import is_setting


def key_values(meaning: str) -> Any:
    return typer.Argument(metavar="[key=value ...]", help=meaning)


Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PRESET or FILE] [key=value ...]",
        help="A preset, or a YAML or JSON file; then settings that override it, read as YAML.",
    ),
]
RunPath = Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")]
Checkpoint = Annotated[str, typer.Option(help="latest, best, or a checkpoint's path.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def say(text: str, file: TextIO | None = None) -> None:
    print(printable(text), file=file)


class TakesSettings(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Explains a setting that is typed as a flag."""
        own, faults = {flag for option in self.params for flag in option.opts}, []
        for flag, _, value in (word.partition("=") for word in args if word.startswith("--")):
            if flag not in own and is_setting(key := flag[2:].replace("-", "_")):
                faults.append(f"{flag}: a setting is not a flag; write {key}={value or 'VALUE'}")
        if faults:
            raise InputError(*faults)
        return super().parse_args(ctx, args)


@contextlib.contextmanager
def stdout_reserved() -> Iterator[None]:
    """Sends whatever an env prints, in Python or in C, to standard error."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)  # C holds its output back until a flush
        os.dup2(stdout, 1)
        os.close(stdout)
