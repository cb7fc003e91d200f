"""The commands that explain settings, and start no run."""

import json
import sys

import typer
from rich.table import Table

from paceline.cli.arguments import Arguments, AsJson, TakesSettings, say, stdout_reserved
from paceline.cli.display import PlainConsole
from paceline.cli.explain import describe_settings
from paceline.scripting.explanation import explained
from paceline.storage import config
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
