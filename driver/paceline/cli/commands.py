"""The subcommands of `paceline`, and their arguments."""

import contextlib
import ctypes
import errno
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer
from rich.table import Table
from typer.core import TyperCommand

from paceline.cli.display import Display, PlainConsole
from paceline.cli.explain import describe_settings, explain_plan
from paceline.cli.status import describe_status, read_status
from paceline.cli.sweep.sweep import sweep as run_sweep
from paceline.planning.own_code import build_faults
from paceline.planning.plan import memory_shortage
from paceline.planning.planner import plan_from
from paceline.planning.preflight import new_run_faults
from paceline.results.curves import RETURN, STEPS, find_runs, plot_runs
from paceline.results.evaluate import describe_score, evaluate_run
from paceline.results.export import export_run
from paceline.runtime.training import Outcome, resume_run, start
from paceline.storage import config
from paceline.storage.changes import ask_driver
from paceline.storage.run_directory import RunDirectory
from paceline.system.printable import printable, printable_logs
from paceline_core.errors import InputError, RunError
from paceline_core.settings.resolve import algorithm_named, is_setting

app = typer.Typer(
    help="Actor-learner reinforcement learning at an exact training intensity.",
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _key_values(meaning: str) -> Any:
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


def main() -> None:
    try:
        with printable_logs():
            app()
    except InputError as error:
        for line in error.faults:
            _say(f"error: {line}", sys.stderr)
        sys.exit(2)
    except RunError as error:
        _say(f"error: {error}", sys.stderr)
        sys.exit(1)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        _say(f"error: {error.filename}: {error.strerror}", sys.stderr)
        sys.exit(2)


def _say(text: str, file: TextIO | None = None) -> None:
    print(printable(text), file=file)


class _TakesSettings(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Explains a setting that is typed as a flag."""
        own, faults = {flag for option in self.params for flag in option.opts}, []
        for flag, _, value in (word.partition("=") for word in args if word.startswith("--")):
            if flag not in own and is_setting(key := flag[2:].replace("-", "_")):
                faults.append(f"{flag}: a setting is not a flag; write {key}={value or 'VALUE'}")
        if faults:
            raise InputError(*faults)
        return super().parse_args(ctx, args)


@app.command(cls=_TakesSettings)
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


@app.command(cls=_TakesSettings)
def resume(
    run: RunPath,
    arguments: Annotated[list[str] | None, _key_values("Settings to change.")] = None,
) -> None:
    """Carry a run on from its newest whole checkpoint."""
    overrides, faults = config.parse_overrides(arguments or [])
    _watch(lambda display: resume_run(run, overrides, display, faults))


@app.command()
def status(run: RunPath, as_json: AsJson = False) -> None:
    """Say how a live, ended or killed run is doing, and what limits it."""
    found = read_status(run)
    _say(json.dumps(found) if as_json else "\n".join(describe_status(found)))


@app.command("set", cls=_TakesSettings)
def set_(
    run: RunPath,
    arguments: Annotated[
        list[str], typer.Argument(metavar="key=value ...", help="Values are read as YAML.")
    ],
) -> None:
    """Change training_intensity, num_workers, total_steps or env_options of a live run."""
    _say("\n".join(ask_driver(RunDirectory(run), arguments)) or "The run already has these values.")


@app.command(cls=_TakesSettings)
def plan(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Say what the settings mean, without starting a run."""
    with _stdout_reserved():
        planned = plan_from(
            lambda: config.settings_from_arguments(arguments or []),
            lambda _, planned: build_faults(planned) + new_run_faults(planned),
            steps=True,
        )
    _say(json.dumps(planned.figures()) if as_json else "\n".join(explain_plan(planned)))
    if shortage := memory_shortage(planned, planned.settings.shards.num_replay_shards):
        _say(f"warning: {shortage}", sys.stderr)


@app.command()
def presets() -> None:
    """List the presets."""
    width = max(map(len, config.presets()))
    for name, path in config.presets().items():
        _say(f"{name:{width}}  {path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")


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


@app.command(cls=_TakesSettings)
def evaluate(
    run: RunPath,
    arguments: Annotated[list[str] | None, _key_values("Other settings for the env.")] = None,
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000, help="Episodes to play.")] = 10,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the episodes.")] = 0,
    checkpoint: Checkpoint = "latest",
    video: Annotated[Path | None, typer.Option(help="Film them, into an .mp4 or .gif.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play episodes with a run's greedy policy."""
    with _stdout_reserved():
        result = evaluate_run(run, checkpoint, episodes, seed, arguments or [], video)
    lines = [*describe_score(result), *([f"Wrote {video}"] if video else [])]
    _say(json.dumps(result) if as_json else "\n".join(lines))


@app.command()
def export(
    run: RunPath,
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    arguments: Annotated[
        list[str] | None, _key_values("encoder or code_dir, if yours has moved.")
    ] = None,
    checkpoint: Checkpoint = "latest",
) -> None:
    """Write a policy as one ONNX file, from raw observation to env-ready action."""
    _say("\n".join(export_run(run, checkpoint, out, arguments or [])))


@app.command()
def plot(
    paths: Annotated[
        list[Path], typer.Argument(metavar="DIR ...", help="Runs, or directories of runs.")
    ],
    out: Annotated[Path, typer.Option(help="A .png, .svg or .pdf file.")],
    x: Annotated[str, typer.Option(help="A field of the reports, such as wall_s.")] = STEPS,
    y: Annotated[str, typer.Option(help="Likewise, such as evaluation_return_mean.")] = RETURN,
) -> None:
    """Draw learning curves. The seeds of one setting become a band."""
    for path in plot_runs(find_runs(paths), out, x, y):
        _say(f"warning: {path} has no {y} yet, and is left out", sys.stderr)
    _say(f"Wrote {out}")


class _SweepCommand(_TakesSettings):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Lets one --grid take several axes."""
        spelt_out, after_grid = list[str](), False
        for word in args:
            if word.startswith("-"):
                after_grid = word.partition("=")[0] == "--grid"
            elif after_grid and re.match(r"(?!name=)\w+=", word) and spelt_out[-1] != "--grid":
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


def _watch(work: Callable[[Display], Outcome]) -> None:
    """Shows a run's progress while it trains, and then says how it ended."""
    with contextlib.closing(Display(PlainConsole())) as display:
        result, interrupt = work(display)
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
    display.say(f"Finished: reached {summary['stopped_by']}.")
    if not summary["episodes"]:
        display.say("No episode has ended. If the env's never do, give it a time limit.")
    best = " --checkpoint best" if summary["evaluations"] else ""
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
