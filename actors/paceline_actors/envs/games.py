"""Gives PettingZoo's two kinds of env, parallel and turn-based (AEC), one form."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from paceline_core.errors import EnvError, InputError, RunError
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.columns import Array

Reset = Callable[[Any, int | None], Any]  # calls an env's `reset`, with this seed

_RESET_RULE = "a parallel env's reset must return two dicts by agent, (observations, infos)"
_STEP_RULE = (
    "a parallel env's step must return five dicts by agent, "
    "(observations, rewards, terminations, truncations, infos)"
)


class Turn(NamedTuple):
    """What one agent is shown. Its arrays may be the env's own, valid until the next call."""

    agent: str
    obs: Any  # may be None if it has terminated
    info: Mapping[str, Any]
    reward: float  # since its last action
    terminated: bool
    truncated: bool

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


class Game(ABC):
    """One PettingZoo env. An agent goes by `str` of its id."""

    turn_based: bool

    def __init__(self, env: Any, reset: Reset) -> None:
        if not (possible := list(getattr(env, "possible_agents", ()))):
            raise InputError("it must list every agent that may take part in possible_agents")
        self.env = env
        self.over = True
        self.keeps_last_state = False  # set it if `state` will be asked for once a game is over
        self._reset = reset
        self._ids = {str(each): each for each in possible}
        self._names = {each: name for name, each in self._ids.items()}
        self.agents = tuple(self._ids)
        if len(self.agents) < len(possible) or "" in self._ids:
            raise InputError(f"its possible_agents need names of their own: {possible!r:.80}")

    def spaces_of(self, agent: str) -> Spaces:
        """As the env declares them."""
        own = self._ids[agent]
        try:
            return Spaces.of(self.env.observation_space(own), self.env.action_space(own))
        except InputError as error:
            raise InputError(of_agent(agent, error)) from error

    @abstractmethod
    def reset(self, seed: int | None = None) -> list[Turn]: ...

    @abstractmethod
    def step(self, actions: Mapping[str, Any]) -> list[Turn]:
        """Takes an action for each of the last turns that did not end its agent's life."""

    def state(self) -> Array | None:
        """The env's global view, if it has one."""
        try:
            state = self.env.state()
        except NotImplementedError:
            return None
        return None if state is None else np.asarray(state)

    def close(self) -> None:
        self.env.close()

    def _name(self, agent: Any) -> str:
        if (name := self._names.get(agent)) is None:
            raise RunError(f"the agent {agent!r} takes part, and is not in possible_agents")
        return name


class _ParallelGame(Game):
    turn_based = False

    def reset(self, seed: int | None = None) -> list[Turn]:
        obs, infos = _dicts(self._reset(self.env, seed), 2, _RESET_RULE)
        self._acting: dict[Any, None] = {}
        return self._turns(obs, {}, {}, {}, infos)

    def step(self, actions: Mapping[str, Any]) -> list[Turn]:
        returned = self.env.step({own: actions[self._names[own]] for own in self._acting})
        return self._turns(*_dicts(returned, 5, _STEP_RULE))

    def _turns(self, *by_agent: Mapping[Any, Any]) -> list[Turn]:
        """Of those that acted, and of newcomers. The dicts may hold others, such as the dead."""
        observations, rewards, terminations, truncations, infos = by_agent
        acted, present = self._acting, dict.fromkeys(self.env.agents)
        self._acting, turns = {}, []
        for own in acted | present:
            terminated, truncated = bool(terminations.get(own)), bool(truncations.get(own))
            name, obs = self._name(own), observations.get(own)
            if own not in acted and (terminated or truncated or (acted and obs is None)):
                continue  # some envs go on listing their dead
            if not (terminated or truncated):
                if own not in present:
                    raise EnvError(of_agent(name, "it left without being terminated or truncated"))
                self._acting[own] = None
            info, reward = infos.get(own), rewards.get(own, 0.0)
            turns.append(_turn(name, obs, info, reward, terminated, truncated))
        if self._acting and (terminations.get("__all__") or truncations.get("__all__")):
            raise EnvError("__all__ is RLlib's; a PettingZoo env ends each agent by its own flag")
        self.over = not self._acting
        return turns


class _TurnBasedGame(Game):
    turn_based = True
    _last_state: Array | None = None

    def reset(self, seed: int | None = None) -> list[Turn]:
        self._reset(self.env, seed)
        self._alive: set[str] = set()
        return self._turns()

    def step(self, actions: Mapping[str, Any]) -> list[Turn]:
        self.env.step(actions[self._acting])
        return self._turns()

    def state(self) -> Array | None:
        return self._last_state if self.over and self._last_state is not None else super().state()

    def _turns(self) -> list[Turn]:
        """The last turn of each agent that has ended, up to the turn of one that acts."""
        env = self.env
        turns: list[Turn] = []
        while env.agents:
            name = self._name(env.agent_selection)
            obs, reward, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                self._acting, self.over = name, False
                self._alive.add(name)
                return [*turns, _turn(name, obs, info, reward, False, False)]
            if any(name == turn.agent for turn in turns):
                problem = "it has ended, so step(None) must remove it, as _was_dead_step does"
                raise EnvError(of_agent(name, problem))
            if self.keeps_last_state and not turns:  # it may be made of the agents that are left
                self._last_state = _copied(super().state())
            obs, info = _copied(obs), _copied(info)  # the next turn may write over them
            turns.append(_turn(name, obs, info, reward, bool(terminated), bool(truncated)))
            self._alive.discard(name)
            env.step(None)
        if self._alive:
            problem = "it left without a last turn in which it is terminated or truncated"
            raise EnvError(of_agent(min(self._alive), problem))
        self.over = True
        return turns


def is_pettingzoo(env: object) -> bool:
    """No env can be one unless the user's code has imported that package."""
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.AECEnv | zoo.ParallelEnv)


def game_of(env: Any, reset: Reset) -> Game:
    turn_based = isinstance(env, sys.modules["pettingzoo"].AECEnv)
    return (_TurnBasedGame if turn_based else _ParallelGame)(env, reset)


def outcome(
    returns: Mapping[str, float], team: Sequence[str], teams: Sequence[Sequence[str]]
) -> int:
    """1 if the team's mean return is above every other's, 0 if it ties for the top, or else -1."""
    means = {tuple(each): fmean(returns.get(agent, 0.0) for agent in each) for each in teams}
    own = means.pop(tuple(team))
    best = max(means.values())
    return (own > best) - (own < best)


def of_agent(agent: str, problem: object) -> str:
    return f"agent {agent!r}: {problem}"


def _turn(agent: str, obs: Any, info: Any, reward: Any, terminated: bool, truncated: bool) -> Turn:
    if obs is None and not terminated:
        raise EnvError(of_agent(agent, "it has no obs, which only a terminated agent may lack"))
    try:
        number = float(reward.item() if type(reward) is np.ndarray else reward)
    except (TypeError, ValueError):
        raise EnvError(of_agent(agent, f"its reward is not a number: {reward!r:.80}")) from None
    return Turn(agent, obs, info or {}, number, terminated, truncated)


def _dicts(returned: Any, count: int, rule: str) -> list[Mapping[Any, Any]]:
    """The last of them, which is the infos, may be None."""
    if isinstance(returned, tuple | list) and len(returned) == count:
        dicts = [*returned[:-1], returned[-1] or {}]
        if all(type(each) is dict or isinstance(each, Mapping) for each in dicts):
            return dicts
    raise RunError(f"{rule}, and it returns {returned!r:.80}")


def _copied(value: Any) -> Any:
    """With arrays of its own. An info may hold what `deepcopy` cannot take."""
    if isinstance(value, dict):
        return {key: _copied(part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value
