"""`paceline.evaluate`: plays a saved policy, in the run's env or in one like it."""

import contextlib
import logging
import numbers
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.planning.code.location import CODE_DIR, preserving_cwd, using_code_of
from paceline.planning.probing import blaming_env, closing_env
from paceline.results.inference import saved_policies, warn_if_only_greedy
from paceline.results.lineup import SAVED, Opponent, agents_in_env
from paceline.results.video import VideoEnvSource, video_file
from paceline.runtime.background.evaluations import describe_episodes
from paceline.runtime.control import unused_worker_index
from paceline.storage.config import settings_from
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline_actors.envs.source import EnvSource, OptionsError
from paceline_actors.evaluation.games import GameRunner
from paceline_actors.evaluation.runner import Runner
from paceline_core.errors import InputError, RunError, cause_of, fault
from paceline_core.seeds import Stream, derive_seed, preserved_generators
from paceline_core.settings.agents import OPPONENT, RANDOM, SCRIPTED
from paceline_core.settings.entries import path_of
from paceline_core.settings.hints import aliases_of
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.agents import UNNAMED, Agents
from paceline_protos.v1.evaluator_pb2 import Episode

if TYPE_CHECKING:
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
    **dict.fromkeys([OPPONENT, "opponent"], "--opponent, or in Python opponent"),
}
_OPPONENTS = {RANDOM: "random player", SCRIPTED: "scripted opponent", SAVED: "other policy"}
MOST_EPISODES = 1_000_000


def evaluate(
    run: PathLike,
    *,
    episodes: int = 10,
    deterministic: bool = True,
    seed: int = 0,
    checkpoint: PathLike = "latest",
    opponent: Any = None,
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
        opponent: For a multi-agent run, who plays the other teams: `random`, a function or
            `module:function` from an observation to an action, or the path of another run or of a
            checkpoint. Under self-play the default is the run's `self_play_opponent`; otherwise
            the run's policies take every seat.
        video: An `.mp4` or `.gif` file to film them into.
        **settings: Changes to the env, such as `env_config`; or `encoder` or `code_dir`, if your
            code has moved.

    Returns:
        What `paceline evaluate --json` prints: `returns`, `return_mean`, `return_std`,
            `return_ci95`, `length_mean`, `episodes_capped`, and the means of any `info_keys`. For
            a multi-agent run also `by_policy`, and against an opponent `by_seat` and the rates of
            wins and losses.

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
    return evaluate_run(
        run, checkpoint, episodes, seed, deterministic, film, settings, faults, opponent
    )


def evaluate_run(
    run: PathLike,
    checkpoint: PathLike,
    episodes: int,
    seed: int,
    deterministic: bool = True,
    video: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    faults: Sequence[str] = (),
    opponent: Any = None,
) -> dict[str, Any]:
    """The work of `evaluate`. `faults` were found in its arguments, and are raised with its own."""
    directory, overrides = RunDirectory(run), dict(overrides or {})
    saved, places = directory.read_settings(), {k: overrides.pop(k, None) for k in _PLACES}
    settings = _with_overrides(saved, overrides, [*faults])
    if not settings.env.env or settings.env.is_external:
        source_of_steps = "by simulators" if settings.env.env else "from a dataset"
        raise InputError(
            f"{directory.path}: it was trained {source_of_steps}, with no env; name one to play "
            "in, as in env=Pendulum-v1"
        )
    env = settings.evaluation_env
    worker_index = unused_worker_index(saved) if directory.is_live else 0
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(video_file(video)) if video else None
        policies = saved_policies(run, checkpoint, places)
        if UNNAMED in policies and opponent is not None:
            raise InputError(fault("opponent", opponent, "has no effect, as the run has one agent"))
        rival = Opponent.of(opponent, settings)
        if not deterministic:
            warn_if_only_greedy(next(iter(policies.values())).spec)
        stack.enter_context(_one_thread())
        stack.enter_context(preserved_generators())  # which are seeded for the env
        stack.enter_context(preserving_cwd())
        is_own = rival and rival.name == settings.agents.self_play_opponent
        code = dict(env) | {OPPONENT: settings.agents.self_play_opponent if is_own else None}
        stack.enter_context(using_code_of(directory, code, {CODE_DIR: places[CODE_DIR]}))
        with blaming_env(env, "cannot be built"):
            source = VideoEnvSource(env, seed, writer, episodes) if writer else EnvSource(env, seed)
        runner, agents = _runner(source, settings, policies, rival, deterministic, worker_index)
        stack.enter_context(closing_env(runner))
        seeds = [derive_seed(seed, Stream.EVALUATION, episode) for episode in range(episodes)]
        try:
            _play(runner, policies, played := runner.schedule(seeds), deterministic)
        except OptionsError as error:
            raise InputError(fault("env_options", env.env_options, error.problem)) from error
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # the user's own code, which may do anything
            raise RunError(f"evaluation failed: {cause_of(error)}") from error
    return describe_episodes(played, env.info_keys, agents)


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
    if len(by_policy := result.get("by_policy", {})) > 1:
        for name, own in by_policy.items():
            mean = "it had no agent" if own["return_mean"] is None else f"{own['return_mean']:,.2f}"
            yield f"Mean return of policy {name}: {mean}"
    for kind in [key.removeprefix("win_rate_") for key in result if key.startswith("win_rate_")]:
        yield f"Against the {_OPPONENTS[kind]}: {_describe_rates(result, kind)}"
        for seat, own in result["by_seat"].items():
            if games := own["games"]:
                played = f"{games:,} game{'s' * (games > 1)}"
                yield f"  as {seat}, in {played}: {_describe_rates(own, kind)}"


def _describe_rates(rates: Mapping[str, Any], kind: str) -> str:
    won, lost = rates[f"win_rate_{kind}"], rates[f"loss_rate_{kind}"]
    return f"won {won:.1%}, drew {abs(1 - won - lost):.1%}, lost {lost:.1%}"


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


def _runner(
    source: EnvSource,
    settings: Settings,
    policies: Mapping[str, "Policy"],
    opponent: Opponent | None,
    deterministic: bool,
    worker_index: int,
) -> tuple[Runner, Agents | None]:
    from paceline_actors.evaluation.episodes import EpisodeRunner

    env, cap = settings.evaluation_env, settings.evaluation.evaluation_max_episode_steps
    if alone := policies.get(UNNAMED):
        with blaming_env(env, "cannot be built"):
            return EpisodeRunner(source, alone.spec.spaces, 1, worker_index, cap), None
    agents = agents_in_env(settings, policies, opponent is not None, worker_index)
    opponents = opponent.players(agents, not deterministic) if opponent else {}
    with blaming_env(env, "cannot be built"):
        return GameRunner(source, agents, 1, worker_index, cap, opponents=opponents), agents


def _play(
    runner: Runner,
    policies: Mapping[str, "Policy"],
    episodes: Sequence[Episode],
    deterministic: bool,
) -> None:
    """Warns at the first episode that reaches the step limit, since the rest may take long."""
    warned = False
    for episode in episodes:
        runner.play(policies, [episode], draws=not deterministic)
        if episode.capped and not warned:
            warned, steps = True, f"{episode.length:,} steps"
            logger.warning("An episode was cut at %s; see evaluation_max_episode_steps.", steps)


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
