"""Draws who plays each game: the live policies alone, or one team against a snapshot."""

from collections import deque
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from paceline_actors.acting import Actor
from paceline_core.policy.files import spec_json_of, split_policies
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.agents import AgentSettings

Team = tuple[str, ...]


class Snapshot:
    """An entry of the pool. It is built when it first plays."""

    def __init__(self, file: bytes) -> None:
        self._file = file

    @cached_property
    def actors(self) -> list[Actor]:
        """By the number of their policy."""
        actors = []
        for weights in split_policies(self._file).values():
            actors.append(Actor(Policy(PolicySpec.model_validate_json(spec_json_of(weights)))))
            actors[-1].load(weights)
        return actors


class Match(NamedTuple):
    """Who plays one game, from its reset to its end."""

    team: Team = ()  # the one that is live, in a game against the pool
    frozen: Mapping[str, Snapshot] = {}  # by agent


class Matchmaker:
    """Holds a worker's copy of the pool, which stays empty without self-play."""

    def __init__(
        self, settings: AgentSettings, teams: tuple[Team, ...], rng: np.random.Generator
    ) -> None:
        self._pool: deque[Snapshot] = deque(maxlen=settings.self_play_pool_size)
        self._latest_ratio = settings.self_play_latest_ratio
        self._teams = teams
        self._rng = rng

    def add(self, files: Iterable[bytes]) -> None:
        self._pool.extend(map(Snapshot, files))

    def draw(self) -> Match:
        if not self._pool or self._rng.random() < self._latest_ratio:
            return Match()
        live = self._teams[self._rng.integers(len(self._teams))]
        others = [agent for team in self._teams if team != live for agent in team]
        return Match(live, dict.fromkeys(others, self._pool[self._rng.integers(len(self._pool))]))
