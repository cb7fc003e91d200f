"""Plays whole games of a multi-agent env, at several tables side by side."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline_actors.envs.games import Game, Turn, outcome
from paceline_actors.envs.infos import EpisodeInfo
from paceline_actors.envs.source import EnvSource
from paceline_actors.evaluation.players import Move, Player, Players, policy_players, random_players
from paceline_actors.evaluation.runner import require_finite
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.agents import RANDOM
from paceline_core.settings.groups import UNLIMITED_ENV_STEP_CAP
from paceline_core.spaces.agents import Agents
from paceline_protos.v1.evaluator_pb2 import Episode

if TYPE_CHECKING:
    from paceline_core.policy.policy import Policy


class GameRunner:
    """The `Runner` of a PettingZoo env.

    If there are teams, the policies take each in turn, and a fixed opponent plays all the others.
    """

    def __init__(
        self,
        source: EnvSource,
        agents: Agents,
        count: int,
        worker_index: int,
        cap: int | None,
        heartbeat: Heartbeat | None = None,
        opponents: Mapping[str, Players] | None = None,
    ) -> None:
        """`opponents`, by kind, are played before the random player is. `cap` is in env steps."""
        self._agents = agents
        self._info_keys = source.info_keys
        self._heartbeat = heartbeat = heartbeat or Heartbeat()
        random = random_players(agents)
        self._opponents = {**(opponents or {}), RANDOM: random} if agents.teams else {"": {}}
        self._games: list[Game] = []
        with contextlib.ExitStack() as unless_all_are_made:
            for index in range(count):
                self._games.append(game := heartbeat.watched(source.make_game, worker_index, index))
                unless_all_are_made.callback(heartbeat.watched, game.close)
            self._closing = unless_all_are_made.pop_all()
        limited = getattr(self._games[0].env.unwrapped, "max_cycles", None)  # PettingZoo's custom
        self._cap = cap or (math.inf if limited else UNLIMITED_ENV_STEP_CAP)

    def schedule(self, seeds: Sequence[int]) -> list[Episode]:
        seats = len(self._agents.teams) or 1
        return [
            Episode(seed=seed, opponent=kind, seat=index % seats)
            for kind in self._opponents
            for index, seed in enumerate(seeds)
        ]

    def play(
        self,
        policies: Mapping[str, "Policy"],
        episodes: Sequence[Episode],
        stopped: Callable[[], bool] = lambda: False,
        draws: bool = False,
    ) -> None:
        own = policy_players(policies, self._agents.policies, len(self._games), draws)
        self.play_as(own, episodes, stopped)

    def play_as(
        self, own: Players, episodes: Sequence[Episode], stopped: Callable[[], bool] = lambda: False
    ) -> None:
        """As `play`, with these players in place of the policies."""
        waiting, watched = [*reversed(episodes)], self._heartbeat.watched
        tables: dict[int, _Table] = {}
        while (waiting or tables) and not stopped():
            for index, game in enumerate(self._games):
                if waiting and index not in tables:
                    tables[index] = table = self._seated(index, own, waiting.pop())
                    table.take(watched(game.reset, table.episode.seed))
            actions = self._choose(tables)
            for index, table in list(tables.items()):
                game, episode = self._games[index], table.episode
                if not game.over:
                    table.take(watched(game.step, actions[index]))
                    episode.length += 1
                if game.over or episode.length >= self._cap:
                    episode.capped = not game.over
                    tables.pop(index).score(self._agents)

    def close(self) -> None:
        self._closing.close()

    def _seated(self, index: int, own: Players, episode: Episode) -> "_Table":
        team = self._agents.teams[episode.seat] if episode.opponent else own
        own, others = {agent: own[agent] for agent in team}, self._opponents[episode.opponent]
        return _Table(index, self._games[index].env, episode, own, others, self._info_keys)

    def _choose(self, tables: Mapping[int, "_Table"]) -> dict[int, dict[str, Any]]:
        """The actions at each table. Each player is asked once, for all its moves."""
        asked: dict[Player, list[Move]] = defaultdict(list)
        for table in tables.values():
            for move in table.moves:
                asked[table.players[move.turn.agent]].append(move)
        actions: dict[int, dict[str, Any]] = defaultdict(dict)
        for player, moves in asked.items():
            self._heartbeat.enter_env()  # the user's encoder or opponent may hang as an env may
            for move, action in zip(moves, player.act(moves), strict=True):
                actions[move.table][move.turn.agent] = action
                self._heartbeat.enter_env()
        self._heartbeat.leave_env()
        return actions


class _Table:
    """One game under way. `own` are the players whose results count."""

    def __init__(
        self,
        index: int,
        env: Any,
        episode: Episode,
        own: Players,
        others: Players,
        info_keys: Sequence[str],
    ) -> None:
        self.episode = episode
        self.players = {**others, **own}
        self.moves: list[Move] = []
        self._index, self._env, self._own = index, env, own
        self._rngs = {
            is_own: np.random.default_rng(derive_seed(episode.seed, stream))
            for is_own, stream in [(True, Stream.ACTIONS), (False, Stream.OPPONENTS)]
        }
        self._returns: dict[str, float] = defaultdict(float)
        self._actions = Counter[str]()
        self._alive: set[str] = set()
        self._info = EpisodeInfo(info_keys)

    def take(self, turns: Sequence[Turn]) -> None:
        """Takes what the env gave at a reset, or for the last moves."""
        self._actions.update(move.turn.agent for move in self.moves)
        self.moves = []
        for turn in turns:
            agent, is_own = turn.agent, turn.agent in self._own
            require_finite(turn.reward, self.episode)
            self._returns[agent] += turn.reward
            if turn.ended:
                self._alive.discard(agent)
                if is_own:
                    self._info.note(turn.info)
            else:
                first = agent not in self._alive
                self.moves.append(Move(turn, first, self._index, self._env, self._rngs[is_own]))
                self._alive.add(agent)

    def score(self, agents: Agents) -> None:
        episode, returns = self.episode, dict(self._returns)
        counted = {agent: total for agent, total in returns.items() if agent in self._own}
        episode.total_reward = fmean(counted.values() or [0])
        episode.info.update({key: fmean(values) for key, values in self._info.take().items()})
        for name, spaces in agents.policies.items():
            if present := [agent for agent in spaces.agents if agent in counted]:
                share = episode.by_policy[name]
                share.total_reward = fmean(counted[agent] for agent in present)
                share.length = fmean(self._actions[agent] for agent in present)
        if episode.opponent:
            episode.outcome = outcome(returns, agents.teams[episode.seat], agents.teams)
