"""One policy's agents in all of a worker's envs: what they are shown, and what they do."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from paceline_actors.acting import Actor
from paceline_actors.agents.lives import Life, TurnTable
from paceline_actors.agents.observations import ObservationWriter
from paceline_actors.collector import refuse_diverged_actions
from paceline_actors.envs.games import Turn, of_agent
from paceline_actors.envs.infos import EpisodeInfo
from paceline_actors.rollouts import Part, acted_schema
from paceline_core.data.fragment import NotFinite, find_not_finite, finite_mask, is_finite
from paceline_core.errors import EnvError
from paceline_core.policy.history import History
from paceline_core.spaces.columns import Array, Columns, put, take


class Seats:
    """There is one for each agent of the policy in each env, whoever plays it."""

    def __init__(
        self, number: int, actor: Actor, envs: int, context: int, info_keys: Sequence[str]
    ) -> None:
        self.number = number
        self.actor = actor
        self.spaces = spaces = actor.spec.spaces
        self.count = envs * len(spaces.agents)
        self.table = TurnTable(acted_schema(actor.spec), context)
        self.levels: Array | None = None  # of exploration, by slot
        self.outcomes: list[int] = []  # they wait for a part to travel with
        self._schema = actor.spec.fragment_schema
        self._history = History(actor.spec, self.count)
        self._episode_info = EpisodeInfo(info_keys)
        self._shown = [*spaces.observation_layout]
        self._writer = ObservationWriter(spaces)

    @property
    def nbytes(self) -> int:
        """No less than those of a part that is cut now, if it has no context."""
        return self._schema.experience_bytes(self.table.closed_steps, len(self.table.lives))

    def show(self, life: Life, turn: Turn) -> None:
        row, columns = self.table.add(life, turn), self.table.obs
        if turn.obs is not None:
            self._writer.write(columns, row, turn)
        elif life.trained:  # it has terminated, so any obs will do
            put(columns, row, take(columns, life.rows[-2]))
        if life.ending and life.trained:
            self._episode_info.note(turn.info)

    def act(self, actor: Actor, lives: Sequence[Life], rng: np.random.Generator) -> Iterable[Any]:
        """An action for each, from one forward pass."""
        rows = np.array([life.rows[-1] for life in lives])
        slots = np.array([life.slot for life in lives])
        first = np.array([not life.steps for life in lives])
        obs = {name: self.table.obs[name].take(rows, 0) for name in self._shown}
        if not all(map(is_finite, obs.values())):  # so that the policy is not blamed
            _refuse_not_finite(obs, lives)
        decide = actor.exploring(None if self.levels is None else self.levels[slots], rng)
        actions = self._history.choose_for(slots, decide, obs, first)
        refuse_diverged_actions(actions, obs)
        put(self.table.steps, rows, actions)
        return self.spaces.each_action(actions)

    def cut(self) -> Part | None:
        experience, agents = self.table.cut()
        if not agents:
            return None
        if found := find_not_finite(experience):
            place = experience.slices.episode_id.tolist().index(found[0].episode_id)
            raise EnvError(of_agent(agents[place], found[0]))
        outcomes, self.outcomes = self.outcomes, []
        return Part(experience, self._episode_info.take(), self.number, agents, outcomes)


def _refuse_not_finite(obs: Columns, lives: Sequence[Life]) -> None:
    name, column = next(each for each in obs.items() if not is_finite(each[1]))
    place = tuple(np.argwhere(~finite_mask(column))[0])
    life = lives[place[0]]
    found = NotFinite(name, life.steps, life.episode_id, float(column[place]))
    raise EnvError(of_agent(life.agent, found))
