"""The commands that use what a run has stored."""

import json
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.arguments import (
    AsJson,
    Checkpoint,
    RunPath,
    TakesSettings,
    key_values,
    say,
    stdout_reserved,
)
from paceline.results.curves import plot as plot_runs
from paceline.results.evaluate import MOST_EPISODES, describe_score, evaluate_run
from paceline.results.export import export_run
from paceline.results.export_minari import export_minari as write_dataset
from paceline.storage.config import parse_overrides

app = typer.Typer()


@app.command(cls=TakesSettings)
def evaluate(
    run: RunPath,
    arguments: Annotated[list[str] | None, key_values("Other settings for the env.")] = None,
    episodes: Annotated[int, typer.Option(min=1, max=MOST_EPISODES, help="Episodes to play.")] = 10,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the episodes, and any draws.")] = 0,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Draw the actions.")] = False,
    checkpoint: Checkpoint = "latest",
    opponent: Annotated[
        str | None,
        typer.Option(
            help="For a game: random, module:function, or another run or checkpoint. "
            "Default: the run's self_play_opponent."
        ),
    ] = None,
    video: Annotated[Path | None, typer.Option(help="Film them, into an .mp4 or .gif.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play episodes with a run's policy, greedily unless told to draw."""
    typed = parse_overrides(arguments or [])
    with stdout_reserved():
        result = evaluate_run(
            run, checkpoint, episodes, seed, not stochastic, video, *typed, opponent
        )
    lines = [*describe_score(result), *([f"Wrote {video}"] if video else [])]
    say(json.dumps(result) if as_json else "\n".join(lines))


@app.command()
def export(
    run: RunPath,
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    arguments: Annotated[
        list[str] | None, key_values("encoder or code_dir, if yours has moved.")
    ] = None,
    checkpoint: Checkpoint = "latest",
    policy: Annotated[
        str | None, typer.Option(help="Of a multi-agent run: a policy's name, or an agent's.")
    ] = None,
    distribution: Annotated[
        bool, typer.Option("--distribution", help="Also output the distribution's parameters.")
    ] = False,
) -> None:
    """Write a policy as one ONNX file, from raw observation to env-ready action."""
    typed = parse_overrides(arguments or [])
    say("\n".join(export_run(run, checkpoint, out, distribution, *typed, policy)))


@app.command()
def export_minari(
    run: RunPath,
    dataset_id: Annotated[str, typer.Argument(metavar="ID", help="Such as pendulum/mixed-v0.")],
    finished_only: Annotated[
        bool, typer.Option("--finished-only", help="Leave out episodes that had not ended.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a dataset that has this id.")
    ] = False,
    description: Annotated[str | None, typer.Option(help="For the metadata.")] = None,
    author: Annotated[str | None, typer.Option(help="For the metadata.")] = None,
    author_email: Annotated[str | None, typer.Option(help="For the metadata.")] = None,
) -> None:
    """Write a run's recording as a local Minari dataset."""
    path = write_dataset(
        run,
        dataset_id,
        finished_only=finished_only,
        overwrite=overwrite,
        description=description,
        author=author,
        author_email=author_email,
    )
    say(f"Wrote {path}")


@app.command()
def plot(
    paths: Annotated[
        list[Path], typer.Argument(metavar="DIR ...", help="Runs, or directories of runs.")
    ],
    out: Annotated[Path, typer.Option(help="A .png, .svg or .pdf file.")],
    x: Annotated[
        str | None,
        typer.Option(help="A field of the reports. Default: steps_sampled; offline, updates."),
    ] = None,
    y: Annotated[
        str | None,
        typer.Option(
            help="Default: episode_return_mean; under self-play, the rate of wins; offline, "
            "evaluation_return_mean."
        ),
    ] = None,
) -> None:
    """Draw learning curves. The seeds of one setting become a band."""
    plot_runs(paths, out, x=x, y=y)
    say(f"Wrote {out}")
