"""The `paceline` command."""

import contextlib
import ctypes
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from paceline import config
from paceline.display import Display, PlainConsole
from paceline.explain import describe_settings, explain_plan
from paceline.inference import evaluate_run
from paceline.machine import memory_shortage
from paceline.mailbox import ask_driver
from paceline.plan import plan_from
from paceline.run_directory import RunDirectory
from paceline.status import describe_status, read_status
from paceline.training import Outcome, carry_on, start
from paceline.trial import trial_faults
from paceline_core.errors import InputError, RunError
from paceline_core.settings.resolve import algorithm_named

app = typer.Typer(
    help="Actor-learner reinforcement learning at an exact training intensity.",
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PRESET or FILE] [key=value ...]",
        help="A preset, or a YAML or JSON file; then settings that override it, read as YAML.",
    ),
]
RunPath = Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def main() -> None:
    try:
        app()
    except InputError as error:
        for line in error.faults:
            print(f"error: {line}", file=sys.stderr)
        sys.exit(2)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)


@app.command()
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
    _watch(partial(start, read, out, resume))


@app.command()
def resume(
    run: RunPath,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", help="Settings to change.")
    ] = None,
) -> None:
    """Carry a run on from its newest whole checkpoint."""
    overrides, faults = config.parse_overrides(arguments or [])
    _watch(lambda display: carry_on(run, overrides, display, faults))


@app.command()
def status(run: RunPath, as_json: AsJson = False) -> None:
    """Say how a live, ended or killed run is doing, and what limits it."""
    found = read_status(run)
    print(json.dumps(found) if as_json else "\n".join(describe_status(found)))


@app.command("set")
def set_(
    run: RunPath,
    arguments: Annotated[
        list[str], typer.Argument(metavar="key=value ...", help="Values are read as YAML.")
    ],
) -> None:
    """Change training_intensity, num_workers, total_steps or env_options of a live run."""
    print(
        "\n".join(ask_driver(RunDirectory(run), arguments)) or "The run already has these values."
    )


@app.command()
def plan(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Say what the settings mean, without starting a run."""
    with _stdout_reserved():
        planned = plan_from(
            lambda: config.settings_from_arguments(arguments or []),
            lambda _, planned: trial_faults(planned),
        )
    print(json.dumps(planned.figures()) if as_json else "\n".join(explain_plan(planned)))
    if shortage := memory_shortage(planned, planned.settings.shards.num_replay_shards):
        print(f"warning: {shortage}", file=sys.stderr)


@app.command()
def presets() -> None:
    """List the presets."""
    width = max(map(len, config.presets()))
    for name, path in config.presets().items():
        print(f"{name:{width}}  {path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")


@app.command()
def settings(algorithm: str) -> None:
    """List an algorithm's settings, with their defaults and meanings."""
    rows = list(describe_settings(algorithm_named(algorithm)))
    table = Table(box=None, pad_edge=False)
    table.add_column("key", style="cyan", no_wrap=True)
    table.add_column("default", no_wrap=True)
    table.add_column("meaning", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = PlainConsole()
    if not console.is_terminal:
        console.width = 400  # a line to a setting, for grep
    console.print(table)


@app.command()
def evaluate(
    run: RunPath,
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000, help="Episodes to play.")] = 10,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the episodes.")] = 0,
    checkpoint: Annotated[
        str, typer.Option(help="latest, best, or a checkpoint's path.")
    ] = "latest",
    as_json: AsJson = False,
) -> None:
    """Play episodes with a run's greedy policy."""
    with _stdout_reserved():
        result = evaluate_run(run, checkpoint, episodes, seed)
    mean, std = result["return_mean"], result["return_std"]
    words = f"Return over {episodes} episodes: mean {mean:,.2f}, standard deviation {std:,.2f}"
    if capped := result["episodes_capped"]:
        words += f". {capped} of them reached evaluation_max_episode_steps and were cut short."
    print(json.dumps(result) if as_json else words)


def _watch(work: Callable[[Display], Outcome]) -> None:
    with contextlib.closing(Display(PlainConsole())) as display:
        result, interrupt = work(display)
    path = shlex.quote(str(result.path))
    if interrupt and result.summary["status"] == "interrupted":
        display.say(f"Interrupted. {result.summary.get('error', '')}".strip())
        display.say(f"Carry on: paceline resume {path}")
        raise typer.Exit(128 + interrupt)
    display.say(f"Finished: reached {result.summary['stopped_by']}.")
    best = " --checkpoint best" if result.summary.get("evaluations") else ""
    display.say(f"Try it: paceline evaluate {path}{best}")


@contextlib.contextmanager
def _stdout_reserved() -> Iterator[None]:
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
