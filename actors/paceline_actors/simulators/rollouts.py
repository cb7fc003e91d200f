"""Acts for the simulators that are connected to a worker, and makes fragments of their steps.

Nothing here waits long for any one simulator, since a permit that stays open holds up the run.
"""

import contextlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import numpy as np
from grpc import StatusCode

from paceline_actors.acting import Actor, levels_of
from paceline_actors.collector import refuse_diverged_actions
from paceline_actors.envs.infos import EpisodeInfo
from paceline_actors.rollouts import Part, Place, Rollouts, acted_schema
from paceline_actors.simulators.episodes import Episode, experience_of, stacked
from paceline_actors.simulators.patience import AnswerTime, PermitTime
from paceline_actors.simulators.server import (
    MOST_SIMULATORS,
    Endpoint,
    Shown,
    SimulatorServer,
    Stream,
    StreamEndError,
)
from paceline_core.data.fragment import Ending
from paceline_core.policy.history import History
from paceline_core.roles.heartbeat import Meter
from paceline_core.seeds import Stream as Seeds
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.columns import Columns, take
from paceline_protos.v1.learner_pb2 import AcquirePermitResponse

_POLL_S = 0.1
_MOST_HELD_BYTES = 512 << 20  # of the episodes under way, under `complete_episodes`
_STEP_OVERHEAD_BYTES = 1500  # Python's objects
_STARVED_AFTER = 20  # steps that are left out in a row

logger = logging.getLogger("paceline")


@dataclass(eq=False)
class _Simulator:
    stream: Stream
    slot: int  # its row in the history
    episode: Episode | None = None
    asked_at: float | None = None  # while an action is under way
    answer_s: float = 0.0  # how long it has taken lately
    version: int = 0  # of the weights that chose its last action
    late_steps: int = 0  # its latest, in a row
    is_dismissed: bool = False


class SimulatorRollouts(Rollouts):
    """The `Rollouts` of `env: external`. Only `admit` and `show` run on the streams' threads."""

    def __init__(self, place: Place, spaces: Spaces, endpoint: Endpoint) -> None:
        self._place, self._spaces = place, spaces
        settings = place.settings
        self._on_policy, self._whole = settings.on_policy, settings.rollout.whole_episodes
        self._most_lag = settings.lag_bound
        self._enough = settings.rollout.steps_per_fragment
        self._rng = place.rng(Seeds.ACTIONS)
        self._episode_ids = itertools.count(place.first_episode_id)
        self._info = EpisodeInfo(settings.env.info_keys)
        self._inbox: SimpleQueue[tuple[Stream, Shown | None]] = SimpleQueue()
        self._free_slots = list(reversed(range(MOST_SIMULATORS)))
        self._simulators: dict[Stream, _Simulator] = {}
        self._episodes: list[Episode] = []  # under way, or with steps to send
        self._due: deque[_Simulator] = deque()  # those that wait for an action
        self._answer_time, self._permit_time = AnswerTime(), PermitTime()
        self._version = 0
        meters = place.heartbeat.meters
        index, timeout_s = place.worker.index, settings.env_timeout_s
        self._server = SimulatorServer(endpoint, index, self, timeout_s, meters)

    def admit(self, stream: Stream, spaces: Spaces) -> Spaces:
        if change := spaces.why_incompatible(self._spaces) or _other_dtype(spaces, self._spaces):
            problem = f"its spaces are not those of the run: {change}"
            raise StreamEndError(StatusCode.FAILED_PRECONDITION, problem)
        try:
            self._simulators[stream] = _Simulator(stream, self._free_slots.pop())
        except IndexError:
            problem = f"this worker has its {MOST_SIMULATORS} simulators; raise num_workers"
            raise StreamEndError(StatusCode.RESOURCE_EXHAUSTED, problem) from None
        return self._spaces

    def show(self, stream: Stream, shown: Shown | None) -> None:
        self._inbox.put((stream, shown))

    def begin(self, actors: Sequence[Actor], context_steps: int) -> None:
        (self._actor,) = actors
        spec = self._actor.spec
        self._schema = acted_schema(spec)
        self._history = History(spec, MOST_SIMULATORS)
        # Even a whole episode may lack its first steps, if those were stale.
        self._context = max(context_steps, spec.frame_stack - 1)
        step_bytes = spec.fragment_schema.experience_bytes(1, 0) + _STEP_OVERHEAD_BYTES
        self._most_held = _MOST_HELD_BYTES // step_bytes

    def wants_permit(self, wait_s: float = 0.0) -> bool:
        self._receive(0 if self._due else wait_s)
        return bool(self._due or any(map(self._sendable, self._episodes)))

    def collect(self, permit: AcquirePermitResponse, stopped: Callable[[], bool]) -> list[Part]:
        """The fragment is short, or there is none, if the simulators are slow or have gone."""
        acting = permit.policies[0]
        self._version = acting.weights_version
        levels = levels_of(acting.exploration, len(self._place.envs))
        workers = self._place.settings.rollout.worker_count
        wait_s = 0.0
        with self._permit_time.holding(permit.serial, workers) as deadline:
            while not stopped():
                self._receive(wait_s)
                self._leave_out_stale_steps()
                if self._whole:
                    self._limit_held_steps()
                now = time.monotonic()
                awaited = self._awaited(now)
                if acting_now := self._next_to_act(len(awaited)):
                    slots = np.array([each.slot for each in acting_now])
                    own = None if levels is None else levels[slots % len(levels)]
                    self._act(acting_now, self._actor.exploring(own, self._rng))
                    awaited = self._awaited(now)
                is_full = sum(map(self._sendable, self._episodes)) >= self._enough
                if now > deadline or (is_full and not awaited) or not self._simulators:
                    return self._cut()
                wait_s = min([deadline, now + _POLL_S, *awaited]) - now
        return []

    def finish(self, end_reason: Callable[[], str]) -> None:
        # The driver also halts a run that is interrupted, whose simulators should await its resume.
        if end_reason() != "halted":
            self._server.end_streams(StreamEndError(StatusCode.OK, "training has finished"))

    def close(self) -> None:
        self._server.close("the worker is stopping")

    def _receive(self, wait_s: float) -> None:
        """Takes in all that the streams have shown. No stream can add much without an action."""
        with contextlib.suppress(Empty):
            self._take(*self._inbox.get(timeout=max(0, wait_s)))
            for _ in range(self._inbox.qsize()):
                self._take(*self._inbox.get_nowait())

    def _take(self, stream: Stream, shown: Shown | None) -> None:
        simulator = self._simulators[stream]
        if shown is None:
            self._truncate(simulator)
            self._free_slots.append(self._simulators.pop(stream).slot)
            return
        if simulator.is_dismissed:
            return
        if (episode := simulator.episode) is None:
            simulator.episode = Episode(next(self._episode_ids), [shown.obs])
            self._episodes.append(simulator.episode)
        else:
            assert simulator.asked_at is not None
            took_s, simulator.asked_at = shown.at - simulator.asked_at, None
            simulator.answer_s = self._answer_time.note(simulator.answer_s, took_s)
            episode.observations.append(shown.obs)
            episode.rewards.append(shown.reward)
            if shown.ending:
                episode.ending, episode.info, simulator.episode = shown.ending, shown.info, None
                return
        self._due.append(simulator)

    def _truncate(self, simulator: _Simulator) -> None:
        """Ends its episode at the last observation, from which the learner bootstraps."""
        if episode := simulator.episode:
            episode.ending = Ending.TRUNCATED
            if not episode.unsent:
                self._episodes.remove(episode)
        simulator.episode = simulator.asked_at = None
        if simulator in self._due:
            self._due.remove(simulator)

    def _leave_out_stale_steps(self) -> None:
        if self._most_lag is None:
            return
        oldest = self._version - self._most_lag
        if stale := sum(episode.leave_out(oldest) for episode in self._episodes):
            self._place.heartbeat.meters.observe(Meter.STALE_STEPS, "", stale)

    def _note_lateness(self, simulator: _Simulator) -> None:
        """Of the step that it has answered, as its next action is chosen."""
        is_late = self._most_lag is not None and simulator.version < self._version - self._most_lag
        simulator.late_steps = simulator.late_steps + 1 if is_late else 0
        if simulator.late_steps == _STARVED_AFTER:
            logger.warning(
                "A simulator's steps outlast the weights that choose them, so %d steps in a row "
                "were left out. Raise train_batch_size, or use an off-policy algorithm.",
                _STARVED_AFTER,
            )

    def _sendable(self, episode: Episode) -> int:
        """Off-policy the newest step stays, to carry the truncation if its simulator drops."""
        if episode.ending:
            return episode.unsent
        return 0 if self._whole else max(0, episode.unsent - (not self._on_policy))

    def _awaited(self, now: float) -> list[float]:
        """For each action under way that this fragment waits for, when it will give that up.

        Only on-policy, where the step would be stale if the weights changed before the next permit.
        """
        if not self._on_policy:
            return []
        times = (
            self._answer_time.awaited_until(each.asked_at, each.answer_s)
            for each in list(self._simulators.values())
            if each.asked_at is not None
        )
        return [until for until in times if until > now]

    def _next_to_act(self, awaited: int) -> list[_Simulator]:
        """Those that wait, longest first, for as far as the fragment has room for their steps."""
        room = self._enough - sum(map(self._sendable, self._episodes))
        if self._on_policy and self._whole:  # episodes go on, and new ones begin while steps lack
            chosen = [s for s in self._due if room > 0 or (s.episode and s.episode.closed)]
            self._due = deque(each for each in self._due if each not in chosen)
            return chosen
        count = room - awaited if self._on_policy else len(self._due) * (room > 0)
        return [self._due.popleft() for _ in range(min(count, len(self._due)))]

    def _act(self, simulators: list[_Simulator], decide: Callable[[Columns], Columns]) -> None:
        """One forward pass for all."""
        episodes = [each.episode for each in simulators if each.episode]
        obs = stacked([each.observations[-1] for each in episodes], self._schema.observations)
        slots = np.array([each.slot for each in simulators])
        first = np.array([not each.closed for each in episodes])
        actions = self._place.heartbeat.watched(self._history.choose_for, slots, decide, obs, first)
        refuse_diverged_actions(actions, obs)
        actions = {name: actions[name].copy() for name in actions.keys() & self._schema.steps}
        now = time.monotonic()
        for row, (simulator, episode) in enumerate(zip(simulators, episodes, strict=True)):
            if episode.closed:
                self._note_lateness(simulator)
            episode.actions.append(action := take(actions, row))
            episode.versions.append(self._version)
            simulator.asked_at, simulator.version = now, self._version
            simulator.stream.answers.put(action)

    def _limit_held_steps(self) -> None:
        playing = [each for each in list(self._simulators.values()) if each.episode]
        held = [each.episode.unsent for each in playing if each.episode]
        if sum(held) > self._most_held:
            self._truncate(longest := playing[held.index(max(held))])
            longest.is_dismissed = True
            problem = (
                f"under batch_mode=complete_episodes, a worker holds at most {self._most_held:,} "
                "steps of episodes under way; end them sooner, or use truncate_episodes"
            )
            longest.stream.answers.put(StreamEndError(StatusCode.RESOURCE_EXHAUSTED, problem))

    def _cut(self) -> list[Part]:
        slices, room = [], self._enough
        for episode in self._episodes:
            length = self._sendable(episode)
            if length := length if self._whole else min(length, room):
                slices.append(episode.take(length, self._context))
                room -= length
                if episode.ending and not episode.unsent:
                    self._info.note(episode.info)
            episode.forget(self._context)
        self._episodes = [each for each in self._episodes if each.unsent or not each.ending]
        return [Part(experience_of(slices, self._schema), self._info.take())] if slices else []


def _other_dtype(declared: Spaces, own: Spaces) -> str | None:
    """A policy could read it, but raw bytes would be misread."""
    for name, leaf in declared.observation.leaves.items():
        if leaf.dtype != (was := own.observation.leaves[name]).dtype:
            return f"{name} was {was}, and is now {leaf}"
    return None
