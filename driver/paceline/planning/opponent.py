"""Tries the user's `self_play_opponent` before a run, whose evaluator would meet it only later."""

import sys
from functools import partial
from pathlib import Path

from paceline.planning.code.packed import PackedCode
from paceline.planning.plan import Plan
from paceline.planning.probing import Probe, blaming_env, closing_env
from paceline.system.isolation import run_isolated
from paceline_actors.envs.source import EnvSource
from paceline_actors.evaluation.games import GameRunner
from paceline_actors.evaluation.players import OpponentError, scripted_opponents
from paceline_core.errors import InputError, fault
from paceline_core.settings.agents import OPPONENT, RANDOM
from paceline_core.settings.env import EnvSettings
from paceline_core.spaces.agents import Agents

_STEPS = 20  # in each seat


def opponent_faults(plan: Plan, probe: Probe) -> list[str]:
    """Lets it begin a game in each seat, against the random player."""
    name, env = plan.settings.agents.self_play_opponent, plan.settings.evaluation_env
    if name == RANDOM or not plan.agents:
        return []
    paths = [str(Path(path).absolute()) for path in sys.path]
    trial = partial(_faults, name, env, plan.agents, plan.packed_code, paths)
    try:
        return run_isolated(trial, probe.timeout_s) if probe.apart else trial()
    except TimeoutError:
        problem = f"it did not make its first moves within env_timeout_s={probe.timeout_s:g}"
    except ChildProcessError as error:
        problem = f"it ended the process that tried it: {error}"
    return [fault(OPPONENT, name, problem)]


def _faults(
    name: str, env: EnvSettings, agents: Agents, packed_code: PackedCode, paths: list[str]
) -> list[str]:
    sys.path.extend(path for path in paths if path not in sys.path)
    try:
        packed_code.unpack("env", OPPONENT)
        (players,) = scripted_opponents(OPPONENT, name, agents).values()
        with blaming_env(env, "its first steps fail", "evaluation_env_options"):
            runner = GameRunner(EnvSource(env), agents, 1, 0, _STEPS)
            try:
                with closing_env(runner, quietly=True):
                    runner.play_as(players, runner.schedule(range(len(agents.teams))))
            except OpponentError as error:
                return [str(error)]
    except InputError as error:
        return [*error.faults]
    return []
