"""`paceline evaluate`: plays a saved policy, in the run's env or in one like it."""

import contextlib
import logging
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.config import parse_overrides, settings_from
from paceline.evaluations import describe_episodes
from paceline.inference import saved_policy
from paceline.planning import option_faults, read_spaces
from paceline.run_directory import PathLike, RunDirectory
from paceline.video import filmed
from paceline_actors.envs import EnvSource
from paceline_core.errors import InputError, RunError, cause_of
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.faults import fault
from paceline_core.settings.groups import EnvSettings
from paceline_core.settings.hints import aliases_of
from paceline_core.settings.resolved import Settings

if TYPE_CHECKING:
    from paceline_actors.evaluation import Arena, Episode
    from paceline_core.policy import Policy

logger = logging.getLogger("paceline")

_TAKEN = (
    *EnvSettings.model_fields,
    *("evaluation_env_config", "evaluation_env_options", "evaluation_max_episode_steps"),
)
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
    directory = RunDirectory(run)
    settings = _with_overrides(directory.read_settings(), arguments)
    env, cap = settings.evaluation_env, settings.evaluation.evaluation_max_episode_steps
    spaces = read_spaces(env)
    if faults := list(option_faults(settings)):
        raise InputError(*faults)
    with filmed(env, video) if video else contextlib.nullcontext(EnvSource(env)) as source:
        policy = saved_policy(directory, checkpoint)
        if change := spaces.misfit(policy.spec.spaces):
            problem = f"its spaces are not those of the policy: {change}"
            raise InputError(fault("env", env.env, problem))

        from paceline_actors.evaluation import Arena

        seeds = [derive_seed(seed, Stream.EVALUATION, episode) for episode in range(episodes)]
        try:
            with contextlib.closing(Arena(source, spaces, 1, 0, cap)) as arena:
                played = list(_play(arena, policy, seeds))
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # the user's own code, which may do anything
            raise RunError(f"evaluation failed: {cause_of(error)}") from error
    returns, lengths = [each.total_reward for each in played], [each.length for each in played]
    described = describe_episodes(returns, lengths, sum(each.capped for each in played))
    for key in env.info_keys:
        values = [each.info[key] for each in played if key in each.info]
        described[f"info_{key}_mean"] = statistics.fmean(values) if values else None
    return described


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


def _play(arena: "Arena", policy: "Policy", seeds: Sequence[int]) -> Iterator["Episode"]:
    """Says so at the first episode that does not end, since the rest may take long."""
    warned = False
    for seed in seeds:
        (episode,) = arena.play(policy, [seed])
        if episode.capped and not warned:
            warned, steps = True, f"{episode.length:,}"
            logger.warning(
                "An episode was cut at %s steps; see evaluation_max_episode_steps.", steps
            )
        yield episode


def _with_overrides(saved: Settings, arguments: Sequence[str]) -> Settings:
    overrides, faults = parse_overrides(arguments)
    flat, aliases = saved.flat(), aliases_of(saved.algorithm)
    for key in [key for key in overrides if key not in _TAKEN]:
        if key in _FLAGS:
            faults.append(fault(key, overrides.pop(key), f"use {_FLAGS[key]}"))
        elif aliases.get(key, key) in flat:
            problem = f"has no effect on a saved policy; evaluate takes {', '.join(_TAKEN)}"
            faults.append(fault(key, overrides.pop(key), problem))
    for key in ("env_config", "env_options"):  # what is typed now wins over the run's overlay
        overlay = f"evaluation_{key}"
        if isinstance(typed := overrides.get(key), dict):
            flat[overlay] = {k: v for k, v in flat[overlay].items() if k not in typed}
        if isinstance(typed := overrides.get(overlay), dict) and typed:
            overrides[overlay] = flat[overlay] | typed
    return settings_from(flat, overrides, faults=faults)
