"""`paceline evaluate`: plays a saved policy, in the run's env or in one like it."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.planning.code_location import CODE_DIR, preserving_cwd, using_code_of
from paceline.planning.probing import blaming_env, closing_env
from paceline.results.inference import saved_policy
from paceline.results.video import VideoEnvSource, video_file
from paceline.runtime.control import unused_worker_index
from paceline.runtime.evaluations import describe_episodes
from paceline.storage.config import parse_overrides, settings_from
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline_actors.envs.source import EnvSource, OptionsError
from paceline_core.errors import InputError, RunError, cause_of, fault
from paceline_core.seeds import Stream, derive_seed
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
_FLAGS = {"evaluation_episodes": "--episodes", "episodes": "--episodes", "seed": "--seed"}


def evaluate_run(
    run: PathLike,
    checkpoint: PathLike,
    episodes: int,
    seed: int,
    arguments: Sequence[str] = (),
    video: Path | None = None,
) -> dict[str, Any]:
    """What `--json` prints. `arguments` are `key=value` overrides."""
    directory, (overrides, faults) = RunDirectory(run), parse_overrides(arguments)
    saved, places = directory.read_settings(), {k: overrides.pop(k, None) for k in _PLACES}
    settings = _with_overrides(saved, overrides, faults)
    env, cap = settings.evaluation_env, settings.evaluation.evaluation_max_episode_steps
    worker_index = unused_worker_index(saved) if directory.is_live else 0
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(video_file(video)) if video else None
        policy = saved_policy(run, checkpoint, places)
        stack.enter_context(preserving_cwd())
        stack.enter_context(using_code_of(directory, dict(env), {CODE_DIR: places[CODE_DIR]}))
        from paceline_actors.evaluator import EpisodeRunner

        with blaming_env(env, "cannot be built"):
            source = VideoEnvSource(env, seed, writer) if writer else EnvSource(env, seed)
            runner = EpisodeRunner(source, policy.spec.spaces, 1, worker_index, cap)
        stack.enter_context(closing_env(runner))
        seeds = [derive_seed(seed, Stream.EVALUATION, episode) for episode in range(episodes)]
        try:
            played = list(_play(runner, policy, seeds))
        except OptionsError as error:
            raise InputError(fault("env_options", env.env_options, error.problem)) from error
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # the user's own code, which may do anything
            raise RunError(f"evaluation failed: {cause_of(error)}") from error
    returns, lengths = [each.total_reward for each in played], [each.length for each in played]
    capped, infos = sum(each.capped for each in played), [each.info for each in played]
    return describe_episodes(returns, lengths, capped, infos, env.info_keys)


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


def _play(runner: "EpisodeRunner", policy: "Policy", seeds: Sequence[int]) -> Iterator["Episode"]:
    """Warns at the first episode that reaches the step limit, since the rest may take long."""
    warned = False
    for seed in seeds:
        (episode,) = runner.play(policy, [seed])
        if episode.capped and not warned:
            warned, steps = True, f"{episode.length:,} steps"
            logger.warning("An episode was cut at %s; see evaluation_max_episode_steps.", steps)
        yield episode


def _with_overrides(saved: Settings, overrides: dict[str, Any], faults: list[str]) -> Settings:
    flat, aliases = saved.flat(), aliases_of(saved.algorithm)
    for key in [key for key in overrides if key not in _TAKEN]:
        if key in _FLAGS:
            faults.append(fault(key, overrides.pop(key), f"use {_FLAGS[key]}"))
        elif aliases.get(key, key) in flat:
            taken = ", ".join(_TAKEN + _PLACES)
            problem = f"has no effect on a saved policy; evaluate takes {taken}"
            faults.append(fault(key, overrides.pop(key), problem))
    for key in ("env_config", "env_options"):  # what is typed now wins over the run's overlay
        overlay = f"evaluation_{key}"
        if isinstance(typed := overrides.get(key), dict):
            flat[overlay] = {k: v for k, v in flat[overlay].items() if k not in typed}
        if isinstance(typed := overrides.get(overlay), dict) and typed:
            overrides[overlay] = flat[overlay] | typed
    return settings_from(flat, overrides, faults=faults)
