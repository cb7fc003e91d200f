"""The commands that explain settings, and start no run."""

import json
import sys

import typer
from rich.table import Table

from paceline.cli.arguments import Arguments, AsJson, TakesSettings, say, stdout_reserved
from paceline.cli.display import PlainConsole
from paceline.cli.explain import describe_settings, explain_plan
from paceline.planning.own_code import build_faults
from paceline.planning.plan import memory_shortage
from paceline.planning.planner import plan_from
from paceline.planning.preflight import new_run_faults
from paceline.storage import config
from paceline_core.settings.resolve import algorithm_named

app = typer.Typer()


@app.command(cls=TakesSettings)
def plan(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Say what the settings mean, without starting a run."""
    with stdout_reserved():
        planned = plan_from(
            lambda: config.settings_from_arguments(arguments or []),
            lambda _, planned: build_faults(planned) + new_run_faults(planned),
            steps=True,
        )
    say(json.dumps(planned.figures()) if as_json else "\n".join(explain_plan(planned)))
    if shortage := memory_shortage(planned, planned.settings.shards.num_replay_shards):
        say(f"warning: {shortage}", sys.stderr)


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
