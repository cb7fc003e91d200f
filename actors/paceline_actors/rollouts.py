"""What a worker's loop asks of its envs, and how those of a single agent answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from paceline_actors.acting import Actor, levels_of
from paceline_actors.collector import (
    FixedLengthCollector,
    RolloutBuffer,
    WholeEpisodeCollector,
    refuse_not_finite,
)
from paceline_actors.envs.batch import open_envs
from paceline_actors.envs.source import EnvSource
from paceline_core.data.fragment import Experience, Schema
from paceline_core.policy.history import History
from paceline_core.policy.spec import PolicySpec
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.groups import MAX_WORKERS
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.codec import Spaces
from paceline_protos.v1.learner_pb2 import AcquirePermitResponse, WorkerId

# Each worker, and each replacement of one, numbers its episodes in a range of its own.
_EPISODE_IDS_PER_GENERATION = 10**11
_BUFFER_LENGTH_FOR_EPISODES = 64


class Part(NamedTuple):
    """One policy's share of a fragment. The fields are those of `Fragment`."""

    experience: Experience
    episode_info: Mapping[str, Sequence[float]]
    policy: int = 0
    agents: Sequence[str] = ()
    outcomes: Sequence[int] = ()


class Rollouts(Protocol):
    """A worker's envs, which are open from the start, and the episodes under way in them."""

    def begin(self, actors: Sequence[Actor], context_steps: int) -> None:
        """Takes an actor for each policy, whose weights the worker keeps up to date."""

    def wants_permit(self, wait_s: float = 0.0) -> bool:
        """Waits that long at most for there to be anything to collect."""
        return True

    def collect(self, permit: AcquirePermitResponse, stopped: Callable[[], bool]) -> list[Part]:
        """A part for each policy that has steps; or none, as once `stopped`."""

    def finish(self, end_reason: Callable[[], str]) -> None:
        """There will be no more permits. `end_reason` asks the learner why."""
        return

    def close(self) -> None: ...


@dataclass(frozen=True)
class Place:
    """A worker's place in its run."""

    worker: WorkerId
    settings: Settings
    heartbeat: Heartbeat

    def seed(self, stream: Stream, *place: int) -> int:
        seed, worker = self.settings.compute.seed, self.worker
        return derive_seed(seed, stream, worker.index, worker.generation, *place)

    def rng(self, stream: Stream) -> np.random.Generator:
        return np.random.default_rng(self.seed(stream))

    @property
    def envs(self) -> range:
        return range(self.settings.rollout.num_envs_per_worker)

    @property
    def first_episode_id(self) -> int:
        generation = self.worker.generation
        id_range = MAX_WORKERS + generation if generation else self.worker.index
        return id_range * _EPISODE_IDS_PER_GENERATION


class EnvRollouts(Rollouts):
    """The `Rollouts` of gymnasium envs."""

    def __init__(self, place: Place, source: EnvSource, spaces: Spaces) -> None:
        self._place = place
        self._rng = place.rng(Stream.ACTIONS)
        native = not place.settings.rollout.whole_episodes  # only plain envs can pause
        self._envs = open_envs(
            source, spaces, place.envs, place.worker.index, native, place.heartbeat
        )

    def begin(self, actors: Sequence[Actor], context_steps: int) -> None:
        (self._actor,) = actors
        self._collector = self._collector_for(self._actor.spec, context_steps)
        self._history = History(self._actor.spec, len(self._place.envs))

    def collect(self, permit: AcquirePermitResponse, stopped: Callable[[], bool]) -> list[Part]:
        levels = levels_of(permit.policies[0].exploration, len(self._place.envs))
        act = self._actor.exploring(levels, self._rng)
        choose = partial(self._place.heartbeat.watched, self._history.choose, act)
        if (experience := self._collector.collect(choose, stopped)) is None:
            return []
        refuse_not_finite(experience)
        return [Part(experience, self._envs.episode_info.take())]

    def close(self) -> None:
        self._envs.close()

    def _collector_for(
        self, spec: PolicySpec, context_steps: int
    ) -> FixedLengthCollector | WholeEpisodeCollector:
        place, rollout = self._place, self._place.settings.rollout
        length, whole = rollout.rollout_fragment_length, rollout.whole_episodes
        buffer = RolloutBuffer(
            acted_schema(spec),
            self._envs.reset([place.seed(Stream.ENVS, env) for env in place.envs]),
            _BUFFER_LENGTH_FOR_EPISODES if whole else length,
            context_steps,
            place.first_episode_id,
        )
        if not whole:
            return FixedLengthCollector(self._envs, buffer)
        return WholeEpisodeCollector(self._envs, buffer, length, spec.fragment_schema)


def acted_schema(spec: PolicySpec) -> Schema:
    """The columns that are filled while acting. Estimates of values are added to a whole part."""
    return Schema.of(spec.spaces, False, spec.records_behaviour, spec.memory_size)
