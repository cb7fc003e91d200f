"""`paceline.evaluate`: plays a saved policy, in the run's env or in one like it."""

import contextlib
import logging
import numbers
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.planning.code_location import CODE_DIR, preserving_cwd, using_code_of
from paceline.planning.probing import blaming_env, closing_env
from paceline.results.inference import saved_policy, warn_if_only_greedy
from paceline.results.video import VideoEnvSource, video_file
from paceline.runtime.control import unused_worker_index
from paceline.runtime.evaluations import describe_episodes
from paceline.storage.config import settings_from
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline_actors.envs.source import EnvSource, OptionsError
from paceline_core.errors import InputError, RunError, cause_of, fault
from paceline_core.seeds import Stream, derive_seed, preserved_generators
from paceline_core.settings.entries import path_of
from paceline_core.settings.hints import aliases_of
from paceline_core.settings.resolved import Settings

if TYPE_CHECKING:
    from paceline_actors.evaluator import Episode, EpisodeRunner
    from paceline_core.policy.policy import Policy

logger = logging.getLogger("paceline")

_TAKEN = (
    *("env", "env_config", "env_wrappers", "env_options", "info_keys"),
    *("evaluation_env_config", "evaluation_env_options", "evaluation_max_episode_steps"),
)
_PLACES = ("encoder", CODE_DIR)  # of code that has moved
_FLAGS = {
    **dict.fromkeys(
        ["evaluation_episodes", "n_eval_episodes", "episodes"], "--episodes, or in Python episodes"
    ),
    **dict.fromkeys(["deterministic", "stochastic"], "--stochastic, or in Python deterministic"),
    "seed": "--seed",
}
MOST_EPISODES = 1_000_000


def evaluate(
    run: PathLike,
    *,
    episodes: int = 10,
    deterministic: bool = True,
    seed: int = 0,
    checkpoint: PathLike = "latest",
    video: PathLike | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Plays episodes with a run's policy, in this process. The run may still be training.

    Args:
        run: The run directory.
        episodes: How many to play.
        deterministic: True takes greedy actions, and False draws them as `TrainedPolicy.act` does.
        seed: Chooses the episodes, and any draws.
        checkpoint: `latest`, `best`, or the path of a checkpoint.
        video: An `.mp4` or `.gif` file to film them into.
        **settings: Changes to the env, such as `env_config`; or `encoder` or `code_dir`, if your
            code has moved.

    Returns:
        What `paceline evaluate --json` prints: `returns`, `return_mean`, `return_std`,
            `return_ci95`, `length_mean`, `episodes_capped`, and the means of any `info_keys`.

    Raises:
        InputError: If there is no such policy, an argument is wrong, or the env does not fit.
        RunError: If the env fails.
    """
    faults = []
    if not (_is_whole(episodes) and 1 <= episodes <= MOST_EPISODES):
        problem = f"must be a whole number from 1 to {MOST_EPISODES:,}"
        faults.append(fault("episodes", episodes, problem))
    if not (_is_whole(seed) and seed >= 0):
        faults.append(fault("seed", seed, "must be a whole number, 0 or greater"))
    film = None if video is None else Path(video)
    return evaluate_run(run, checkpoint, episodes, seed, deterministic, film, settings, faults)


def evaluate_run(
    run: PathLike,
    checkpoint: PathLike,
    episodes: int,
    seed: int,
    deterministic: bool = True,
    video: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    faults: Sequence[str] = (),
) -> dict[str, Any]:
    """The work of `evaluate`. `faults` were found in its arguments, and are raised with its own."""
    directory, overrides = RunDirectory(run), dict(overrides or {})
    saved, places = directory.read_settings(), {k: overrides.pop(k, None) for k in _PLACES}
    settings = _with_overrides(saved, overrides, [*faults])
    if not settings.env.env:
        raise InputError(
            f"{directory.path}: it was trained from a dataset, with no env; name one to play in, "
            "as in env=Pendulum-v1"
        )
    env, cap = settings.evaluation_env, settings.evaluation.evaluation_max_episode_steps
    worker_index = unused_worker_index(saved) if directory.is_live else 0
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(video_file(video)) if video else None
        policy = saved_policy(run, checkpoint, places)
        if not deterministic:
            warn_if_only_greedy(policy.spec)
        stack.enter_context(_one_thread())
        stack.enter_context(preserved_generators())  # which are seeded for the env
        stack.enter_context(preserving_cwd())
        stack.enter_context(using_code_of(directory, dict(env), {CODE_DIR: places[CODE_DIR]}))
        from paceline_actors.evaluator import EpisodeRunner

        with blaming_env(env, "cannot be built"):
            source = VideoEnvSource(env, seed, writer) if writer else EnvSource(env, seed)
            runner = EpisodeRunner(source, policy.spec.spaces, 1, worker_index, cap)
        stack.enter_context(closing_env(runner))
        seeds = [derive_seed(seed, Stream.EVALUATION, episode) for episode in range(episodes)]
        try:
            played = list(_play(runner, policy, seeds, deterministic))
        except OptionsError as error:
            raise InputError(fault("env_options", env.env_options, error.problem)) from error
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # the user's own code, which may do anything
            raise RunError(f"evaluation failed: {cause_of(error)}") from error
    returns, lengths = [each.total_reward for each in played], [each.length for each in played]
    capped, infos = sum(each.capped for each in played), [each.info for each in played]
    score = describe_episodes(returns, lengths, capped, infos, env.info_keys)
    return score | {"return_ci95": score["return_ci95"] and [*score["return_ci95"]]}  # as in JSON


def describe_score(result: dict[str, Any]) -> Iterator[str]:
    count, mean, std = len(result["returns"]), result["return_mean"], result["return_std"]
    if count == 1:
        yield f"Return of 1 episode: {mean:,.2f}"
    else:
        yield f"Return over {count:,} episodes: mean {mean:,.2f}, standard deviation {std:,.2f}"
        low, high = result["return_ci95"]
        yield f"95% confidence interval of the mean: {low:,.2f} to {high:,.2f}"
    for field, value in result.items():
        if field.startswith("info_"):
            yield f"{field}: {'no episode gave it' if value is None else format(value, ',.4g')}"
    if capped := result["episodes_capped"]:
        yield f"Cut short by evaluation_max_episode_steps: {capped:,}"


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """As workers act. On a busy machine, threads wait for each other at every step."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _play(
    runner: "EpisodeRunner", policy: "Policy", seeds: Sequence[int], deterministic: bool
) -> Iterator["Episode"]:
    """Warns at the first episode that reaches the step limit, since the rest may take long."""
    warned = False
    for seed in seeds:
        rng = None if deterministic else np.random.default_rng(derive_seed(seed, Stream.ACTIONS))
        (episode,) = runner.play(policy, [seed], rng=rng)
        if episode.capped and not warned:
            warned, steps = True, f"{episode.length:,} steps"
            logger.warning("An episode was cut at %s; see evaluation_max_episode_steps.", steps)
        yield episode


def _with_overrides(saved: Settings, overrides: dict[str, Any], faults: list[str]) -> Settings:
    flat, aliases = saved.flat(), aliases_of(saved.algorithm)
    for key in [key for key in overrides if key.partition(".")[0] not in _TAKEN]:
        if key in _FLAGS:
            faults.append(fault(key, overrides.pop(key), f"use {_FLAGS[key]}"))
        elif aliases.get(key, key).partition(".")[0] in flat:
            taken = ", ".join([*filter(flat.__contains__, _TAKEN), *_PLACES])
            problem = f"has no effect on a saved policy; evaluate takes {taken}"
            faults.append(fault(key, overrides.pop(key), problem))
    for key in ("env_config", "env_options"):  # what is typed now wins over the run's overlay
        if (overlay := f"evaluation_{key}") not in flat:
            continue
        entries = {path[1] for path in map(path_of, overrides) if path[:1] == [key]}
        if isinstance(typed := overrides.get(key), dict):
            entries |= typed.keys()
        flat[overlay] = {k: v for k, v in flat[overlay].items() if k not in entries}
        if isinstance(typed := overrides.get(overlay), dict) and typed:
            overrides[overlay] = flat[overlay] | typed
    return settings_from(flat, overrides, faults=faults)
