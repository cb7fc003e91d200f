"""Who can take a seat in an evaluation game: a policy, the random player, or a user's function."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from paceline_actors.envs.games import Turn
from paceline_actors.envs.source import describe_failure
from paceline_core.errors import BadValueError, InputError, RunError, as_fault_of, fault
from paceline_core.policy.history import History
from paceline_core.settings.agents import RANDOM, SCRIPTED
from paceline_core.spaces.agents import Agents
from paceline_core.spaces.codec import MASK, Spaces, observation_columns
from paceline_core.spaces.columns import Columns, allocate, put
from paceline_core.spaces.leaves import Box, inside
from paceline_core.user_code import find

if TYPE_CHECKING:
    from paceline_core.policy.policy import Policy

_OFFERED = ("agent", "info", "rng", "env")  # to a scripted player that declares them
_BY_NAME = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


class OpponentError(RunError):
    """A scripted opponent raised, or chose an action that is not legal."""


class Move(NamedTuple):
    """An agent that is to act."""

    turn: Turn
    first: bool  # whether its life has just begun
    table: int  # which of the games that are played side by side
    env: Any
    rng: np.random.Generator  # of its side, in this game


class Player(Protocol):
    def act(self, moves: Sequence[Move]) -> Iterable[Any]:
        """An action for each, ready for the env."""


Players = Mapping[str, Player]  # by agent


class PolicyPlayer:
    """One forward pass serves all moves. Each agent has frames and memory of its own."""

    def __init__(self, policy: "Policy", agents: Sequence[str], tables: int, draws: bool) -> None:
        self._policy = policy
        self._draws = draws
        self._places = {agent: place for place, agent in enumerate(agents)}
        self._history = History(policy.spec, tables * len(agents))

    def act(self, moves: Sequence[Move]) -> Iterable[Any]:
        spaces, places = self._policy.spec.spaces, self._places
        obs = allocate(spaces.observation_layout, len(moves))
        for row, move in enumerate(moves):
            put(obs, row, observation_columns(spaces, move.turn.obs, move.turn.info))
        spaces.observation.check_choices(obs)
        first = np.array([move.first for move in moves])
        rows = np.array([move.table * len(places) + places[move.turn.agent] for move in moves])
        decide = partial(self._policy.draw, rng=moves[0].rng) if self._draws else self._policy.act
        return spaces.each_action(self._history.choose_for(rows, decide, obs, first))


class RandomPlayer:
    """Takes every legal action with the same chance."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces

    def act(self, moves: Sequence[Move]) -> Iterable[Any]:
        for move in moves:
            spaces, action = self._spaces, {}
            choices = iter(_legal_options(spaces, move.turn))
            for name, leaf in spaces.action.leaves.items():
                if isinstance(leaf, Box):
                    values = _anywhere_in(leaf, move.rng)
                else:
                    values = np.array([low + move.rng.choice(next(choices)) for low in leaf.starts])
                action[name] = values
            yield _for_env(spaces, action)


class ScriptedPlayer:
    """The user's function from an observation to an action. Errors name it as `key=name`."""

    def __init__(self, key: str, name: str, spaces: Spaces) -> None:
        """Raises `InputError` if it cannot be found, or be called so."""
        with as_fault_of(key, name, "cannot be imported"):
            self._function = function = find(name)
        self._fault = partial(fault, key, name)
        self._spaces = spaces
        if (keywords := _keywords_of(function)) is None:
            others = f"{', '.join(_OFFERED[:-1])} and {_OFFERED[-1]}"
            problem = f"must be a function that takes an observation, and may declare {others}"
            raise InputError(self._fault(problem))
        self._keywords = keywords

    def act(self, moves: Sequence[Move]) -> Iterable[Any]:
        spaces = self._spaces
        for turn, _, _, env, rng in moves:
            legal = _legal_options(spaces, turn)  # first, since it may write into what it is given
            offered = dict(zip(_OFFERED, (turn.agent, turn.info, rng, env), strict=True))
            try:
                given = self._function(turn.obs, **{key: offered[key] for key in self._keywords})
            except (Exception, SystemExit) as error:  # the user's own code, which may do anything
                problem = f"for {turn.agent} it raised {describe_failure(error)}"
                raise OpponentError(self._fault(problem)) from error
            try:
                action = _checked(spaces, given, legal)
            except BadValueError as error:
                problem = f"for {turn.agent} it chose {given!r:.80}, which is not legal: {error}"
                raise OpponentError(self._fault(problem)) from None
            yield _for_env(spaces, action)


def policy_players(
    policies: Mapping[str, "Policy"], seats: Mapping[str, Spaces], tables: int, draws: bool
) -> Players:
    """`seats` says which agents each policy serves."""
    return _by_agent(
        seats, lambda name, own: PolicyPlayer(policies[name], own.agents, tables, draws)
    )


def random_players(agents: Agents) -> Players:
    return _by_agent(agents.policies, lambda _, own: RandomPlayer(own))


def scripted_opponents(key: str, name: str, agents: Agents) -> dict[str, Players]:
    """By kind, as `GameRunner` takes them: none for `random`, which it always plays."""
    if name == RANDOM:
        return {}
    return {SCRIPTED: _by_agent(agents.policies, lambda _, own: ScriptedPlayer(key, name, own))}


def _by_agent(seats: Mapping[str, Spaces], make: Callable[[str, Spaces], Player]) -> Players:
    made = {name: make(name, own) for name, own in seats.items()}
    return {agent: made[name] for name, own in seats.items() for agent in own.agents}


def _keywords_of(function: Callable[..., Any]) -> list[str] | None:
    """What it asks for beside the observation. None if that is not enough to call it."""
    try:
        signature = inspect.signature(function)
        later = [*signature.parameters.values()][1:]
        wanted = [each.name for each in later if each.name in _OFFERED and each.kind in _BY_NAME]
        signature.bind(None, **dict.fromkeys(wanted))
    except (TypeError, ValueError):
        return None
    return None if inspect.isclass(function) else wanted


def _legal_options(spaces: Spaces, turn: Turn) -> list[Any]:
    """For each choice of the action, the places of the options that are allowed."""
    mask = observation_columns(spaces, turn.obs, turn.info).get(MASK)
    allowed = np.ones(spaces.action.options, bool) if mask is None else mask
    return [*map(np.flatnonzero, np.split(allowed, np.cumsum(spaces.action.choice_sizes)))]


def _anywhere_in(leaf: Box, rng: np.random.Generator) -> Any:
    """Uniform between bounds. An axis that lacks one gets a standard normal, within the other."""
    low, high = leaf.bounds()
    bounded = np.isfinite(low) & np.isfinite(high)
    share = rng.random(leaf.size)  # `uniform` overflows between the widest bounds
    uniform = (1 - share) * np.where(bounded, low, 0) + share * np.where(bounded, high, 0)
    return np.where(bounded, uniform, np.clip(rng.standard_normal(leaf.size), low, high))


def _checked(spaces: Spaces, given: Any, legal: list[Any]) -> Columns:
    action, choices = spaces.action.arrays(given), iter(legal)
    for name, leaf in spaces.action.leaves.items():
        values = action[name].astype(leaf.dtype)
        if not (inside(leaf, values).all() and np.isfinite(values).all()):
            raise BadValueError(f"the env declares a {leaf} as its {name}")
        if not isinstance(leaf, Box):
            for value, start in zip(values.flat, leaf.starts, strict=True):
                if int(value) - start not in next(choices):
                    raise BadValueError(f"the {MASK} rules it out")
    return action


def _for_env(spaces: Spaces, action: Columns) -> Any:
    leaves = spaces.action.leaves.items()
    row = {name: action[name].astype(leaf.dtype).reshape(1, *leaf.shape) for name, leaf in leaves}
    return next(iter(spaces.each_action(row)))
