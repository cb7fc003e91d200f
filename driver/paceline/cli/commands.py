"""The `paceline` command, and those of its subcommands that train."""

import contextlib
import errno
import json
import re
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.cli import config_commands, result_commands
from paceline.cli.arguments import Arguments, AsJson, RunPath, TakesSettings, key_values, say
from paceline.cli.display import Display, PlainConsole, rows_of_agents, why_finished
from paceline.cli.status import describe_status, read_status
from paceline.cli.sweep.sweep import sweep as run_sweep
from paceline.runtime.starting import Prepared, prepare, prepared_resume
from paceline.scripting.training import in_foreground
from paceline.storage import config
from paceline.storage.changes import ask_driver
from paceline.storage.reports import axis_of
from paceline.storage.run_directory import RunDirectory
from paceline.system.printable import printable_logs
from paceline_core.errors import InputError, RunError
from paceline_core.settings.axis import UPDATES
from paceline_core.settings.env import EXTERNAL

app = typer.Typer(
    help="Actor-learner reinforcement learning at an exact training intensity.",
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(config_commands.app)
app.add_typer(result_commands.app)


def main() -> None:
    try:
        with printable_logs():
            app()
    except InputError as error:
        for line in error.faults:
            say(f"error: {line}", sys.stderr)
        sys.exit(2)
    except RunError as error:
        say(f"error: {error}", sys.stderr)
        sys.exit(1)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        say(f"error: {error.filename}: {error.strerror}", sys.stderr)
        sys.exit(2)


@app.command(cls=TakesSettings)
def train(
    arguments: Arguments = None,
    out: Annotated[
        Path | None, typer.Option(help="The run directory. Default: a new one under runs/.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="If --out holds this run, carry it on. For schedulers.")
    ] = False,
) -> None:
    """Train a policy."""
    read = partial(config.settings_from_arguments, arguments or [])
    _watch(prepare(read, out, resume))


@app.command(cls=TakesSettings)
def resume(
    run: RunPath,
    arguments: Annotated[list[str] | None, key_values("Settings to change.")] = None,
) -> None:
    """Carry a run on from its newest whole checkpoint."""
    overrides, faults = config.parse_overrides(arguments or [])
    with prepared_resume(run, overrides, faults) as prepared:
        _watch(prepared)


@app.command()
def status(run: RunPath, as_json: AsJson = False) -> None:
    """Say how a live, ended or killed run is doing, and what limits it."""
    found = read_status(run)
    say(json.dumps(found) if as_json else "\n".join(describe_status(found)))


@app.command("set", cls=TakesSettings)
def set_(
    run: RunPath,
    arguments: Annotated[
        list[str], typer.Argument(metavar="key=value ...", help="Values are read as YAML.")
    ],
) -> None:
    """Change training_intensity, num_workers, max_workers, the total or env_options live."""
    say("\n".join(ask_driver(RunDirectory(run), arguments)) or "The run already has these values.")


class _SweepCommand(TakesSettings):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Lets one --grid take several axes."""
        spelt_out, after_grid = list[str](), False
        for word in args:
            if word.startswith("-"):
                after_grid = word.partition("=")[0] == "--grid"
            elif (
                after_grid
                and re.match(r"(?!name=)\w+(\.[^=]+)?=", word)
                and spelt_out[-1] != "--grid"
            ):
                spelt_out.append("--grid")
            spelt_out.append(word)
        return super().parse_args(ctx, spelt_out)


@app.command(cls=_SweepCommand)
def sweep(
    grid: Annotated[list[str], typer.Option(metavar="key=a,b ...", help="The values to try.")],
    out: Annotated[Path, typer.Option(help="The directory for its runs and results.")],
    arguments: Arguments = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, help="Runs at once. Default: as many as have cores.")
    ] = None,
) -> None:
    """Train every combination of values, and compare them. Run it again to carry on."""
    console = PlainConsole()
    if interrupt := run_sweep(arguments or [], grid, out, parallel, console):
        console.say("Interrupted. The same command carries on.")
        raise typer.Exit(128 + interrupt)


def _watch(prepared: Prepared) -> None:
    """Shows a run's progress while it trains, and then says how it ended."""
    with contextlib.closing(Display(PlainConsole())) as display, in_foreground(prepared) as run:
        if prepared.run:
            display.begin(prepared.run.plan, run.path, prepared.run.metrics_url)
        for report in run:
            display.show(report)
    result, interrupt = run.result, prepared.interrupts.first
    path, summary = shlex.quote(str(result.path)), result.summary
    if skipped := summary["updates_skipped"]:
        display.say(
            f"{skipped:,} of {summary['updates']:,} updates were skipped, "
            "by kl_stop or for a loss or gradient that was not finite."
        )
    if interrupt and summary["status"] == "interrupted":
        display.say(f"Interrupted. {summary.get('error', '')}".strip())
        if RunDirectory(result.path).read_summary() == summary:  # another run may be there now
            display.say(f"Carry on: paceline resume {path}")
        raise typer.Exit(128 + interrupt)
    display.say(f"Finished: {why_finished(summary)}.")
    for label, value in rows_of_agents(summary).items():
        display.say(f"  {label}: {value}")
    offline = axis_of(summary) is UPDATES
    if not (summary["episodes"] or offline):
        display.say("No episode has ended. If the env's never do, give it a time limit.")
    best = " --checkpoint best" if summary["evaluations"] else ""
    lacks_env = prepared.run and prepared.run.plan.settings.env.env in ("", EXTERNAL)
    env = " env=YOUR_ENV" if lacks_env else ""
    display.say(f"Try it: paceline evaluate {path}{env}{best}")
