"""The commands that explain settings, and start no run."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from paceline.cli.arguments import Arguments, AsJson, TakesSettings, say, stdout_reserved
from paceline.cli.display import PlainConsole
from paceline.cli.explain import describe_settings
from paceline.cli.importing.files import import_file
from paceline.scripting.explanation import explained
from paceline.storage import config
from paceline.storage.config_text import to_yaml
from paceline_core.settings.resolve import algorithm_named

app = typer.Typer()


@app.command(cls=TakesSettings)
def plan(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Say what the settings mean, without starting a run."""
    with stdout_reserved():
        planned = explained(lambda: config.settings_from_arguments(arguments or []))
    say(json.dumps(planned) if as_json else "\n".join(planned.paragraphs))
    for warning in planned.warnings:
        say(f"warning: {warning}", sys.stderr)


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="RLlib's experiments or RL Zoo's entries, in YAML.")],
    entry: Annotated[
        str | None, typer.Option(metavar="NAME", help="The experiment, or for the Zoo the env.")
    ] = None,
    algorithm: Annotated[
        str | None,
        typer.Option(metavar="A", help="Default: RLlib's run, or the name of the Zoo's file."),
    ] = None,
) -> None:
    """Print the config for an RLlib experiment or an RL Zoo entry, and list what has no equal."""
    translation = import_file(file, entry, algorithm)
    say(to_yaml(translation.config, compact=True).rstrip("\n"))
    for note in translation.notes:
        say(f"note: {note}", sys.stderr)


@app.command()
def presets() -> None:
    """List the presets."""
    width = max(map(len, config.presets()))
    for name, path in config.presets().items():
        say(f"{name:{width}}  {path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")


@app.command()
def settings(algorithm: str) -> None:
    """List an algorithm's settings, with their defaults and meanings."""
    table = Table(box=None, pad_edge=False)
    table.add_column("key", style="cyan", no_wrap=True)
    table.add_column("default", no_wrap=True)
    table.add_column("meaning", overflow="fold")
    for row in describe_settings(algorithm_named(algorithm)):
        table.add_row(*row)
    PlainConsole().show(table)
