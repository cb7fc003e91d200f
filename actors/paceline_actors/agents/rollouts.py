"""Plays PettingZoo games for a worker. Each agent's life becomes an episode of its policy."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from paceline_actors.acting import Actor, levels_of
from paceline_actors.agents.lives import Life
from paceline_actors.agents.seats import Seats
from paceline_actors.agents.self_play import Match, Matchmaker
from paceline_actors.agents.state import GlobalState, JoinedObservations, OwnState
from paceline_actors.collector import refuse_oversized
from paceline_actors.envs.games import Game, Turn, of_agent, outcome
from paceline_actors.envs.source import EnvSource
from paceline_actors.rollouts import Part, Place, Rollouts
from paceline_core.data.fragment import STATE
from paceline_core.errors import RunError
from paceline_core.seeds import Stream
from paceline_core.spaces.agents import Agents
from paceline_protos.v1.learner_pb2 import AcquirePermitResponse

_MOST_IDLE_STEPS = 100_000  # of every env, in which no trained agent finishes a step


@dataclass(slots=True)
class _Board:
    """One env, and the game under way in it."""

    index: int
    game: Game
    seed: int | None  # for its first reset
    state: GlobalState | None
    match: Match = field(default_factory=Match)
    lives: dict[str, Life] = field(default_factory=dict)
    returns: dict[str, float] = field(default_factory=dict)  # over all of each agent's lives
    actions: dict[str, Any] = field(default_factory=dict)  # for its next step


class GameRollouts(Rollouts):
    """The `Rollouts` of PettingZoo envs."""

    def __init__(self, place: Place, source: EnvSource, agents: Agents) -> None:
        self._place = place
        self._heartbeat = place.heartbeat
        self._agents = agents
        self._info_keys = source.info_keys
        self._rng = place.rng(Stream.ACTIONS)
        self._matchmaker = Matchmaker(
            place.settings.agents, agents.teams, place.rng(Stream.OPPONENTS)
        )
        self._episode_ids = itertools.count(place.first_episode_id)
        self._due: dict[tuple[Seats, Actor], list[Life]] = {}  # those that act next, by who acts
        self._boards: list[_Board] = []
        with ExitStack() as closing:
            for index in place.envs:
                self._heartbeat.enter_env()
                game = source.make_game(place.worker.index, index)
                closing.callback(game.close)
                closing.callback(self._heartbeat.enter_env)  # each close gets its own time-out
                _check_agents(game, agents)
                seed = place.seed(Stream.ENVS, index)
                self._boards.append(_Board(index, game, seed, _state_of(game, agents)))
            self._closing = closing.pop_all()
        self._heartbeat.leave_env()

    def begin(self, actors: Sequence[Actor], context_steps: int) -> None:
        self._policies = [
            Seats(number, actor, len(self._boards), context_steps, self._info_keys)
            for number, actor in enumerate(actors)
        ]
        self._seats_of = {agent: seats for seats in self._policies for agent in seats.spaces.agents}

    def collect(self, permit: AcquirePermitResponse, stopped: Callable[[], bool]) -> list[Part]:
        """Under `complete_episodes`, no game begins once there are enough steps."""
        self._matchmaker.add(permit.new_opponents)
        for seats, acting in zip(self._policies, permit.policies, strict=True):
            seats.levels = levels_of(acting.exploration, seats.count)
        rollout = self._place.settings.rollout
        enough = rollout.rollout_fragment_length * sum(seats.count for seats in self._policies)
        steps = idle = 0
        while steps < enough or (rollout.whole_episodes and self._due):
            if stopped():
                return []
            self._advance(begin_games=steps < enough)
            before, steps = steps, sum(seats.table.closed_steps for seats in self._policies)
            if (idle := 0 if steps > before else idle + 1) > _MOST_IDLE_STEPS:
                raise RunError(
                    f"no agent that is trained has finished a step in {_MOST_IDLE_STEPS:,} steps "
                    "of the env; a step lasts from an agent's action until its next turn"
                )
            if rollout.whole_episodes:
                refuse_oversized(sum(seats.nbytes for seats in self._policies))
        return [part for seats in self._policies if (part := seats.cut())]

    def close(self) -> None:
        self._closing.close()

    def _advance(self, begin_games: bool) -> None:
        """Takes one step in each env."""
        heartbeat, boards = self._heartbeat, self._boards
        for board in boards if begin_games else ():
            if board.game.over:
                heartbeat.enter_env()
                board.match, board.returns = self._matchmaker.draw(), {}
                seed, board.seed = board.seed, None
                self._take(board, board.game.reset(seed))

        due, self._due = self._due, {}
        for (seats, actor), lives in due.items():
            heartbeat.enter_env()  # an encoder may be the user's own
            for life, action in zip(lives, seats.act(actor, lives, self._rng), strict=True):
                boards[life.env].actions[life.agent] = action

        for board in boards:
            if actions := board.actions:
                heartbeat.enter_env()
                board.actions = {}
                self._take(board, board.game.step(actions))
        heartbeat.leave_env()

    def _take(self, board: _Board, turns: Sequence[Turn]) -> None:
        """Records what an env has shown, and notes who must act."""
        frozen, shown = board.match.frozen, []
        for turn in turns:
            agent = turn.agent
            if frozen:
                board.returns[agent] = board.returns.get(agent, 0.0) + turn.reward
            seats = self._seats_of[agent]
            if (life := board.lives.get(agent)) is None:
                if turn.ended:
                    continue  # before it has ever acted
                slot = board.index * len(seats.spaces.agents) + seats.spaces.agents.index(agent)
                life = Life(agent, board.index, slot, next(self._episode_ids), agent not in frozen)
                board.lives[agent] = life
            seats.show(life, turn)
            shown.append(life)
            if life.ending:
                del board.lives[agent]
            else:
                actor = seats.actor if life.trained else frozen[agent].actors[seats.number]
                self._due.setdefault((seats, actor), []).append(life)
        if board.state:
            self._record_state(board.state, shown)
        if frozen and board.game.over:
            team = board.match.team
            result = outcome(board.returns, team, self._agents.teams)
            self._seats_of[team[0]].outcomes.append(result)

    def _record_state(self, state: GlobalState, shown: Sequence[Life]) -> None:
        """Those that end now are in their own last state, which may be bootstrapped from."""
        for life in shown:
            state.note(life.agent, self._seats_of[life.agent].table.obs, life.rows[-1])
        ended = [life for life in shown if life.ending]
        for lives in (ended, [life for life in shown if not life.ending]) if ended else (shown,):
            if trained := [life for life in lives if life.trained]:
                numbers = state.read()
                for life in trained:
                    self._seats_of[life.agent].table.obs[STATE][life.rows[-1]] = numbers
            if lives is ended:
                for life in ended:
                    state.forget(life.agent)


def _check_agents(game: Game, agents: Agents) -> None:
    policy_of = agents.policy_of
    if differing := policy_of.keys() ^ set(game.agents):
        problem = "it is among the possible_agents of some of the run's envs, and not of all"
        raise RunError(of_agent(min(differing), problem))
    for agent in game.agents:
        if change := game.spaces_of(agent).declared_difference(agents.policies[policy_of[agent]]):
            raise RunError(of_agent(agent, f"its spaces are not those of the policy: {change}"))


def _state_of(game: Game, agents: Agents) -> GlobalState | None:
    policies, policy_of = agents.policies, agents.policy_of
    if not (size := next(iter(policies.values())).state_size):
        return None
    if agents.has_state:
        return OwnState(game, size)
    # By name, since a saved critic outlives the order that the env or the groups give them in.
    return JoinedObservations({a: policies[policy_of[a]].observation for a in sorted(policy_of)})
