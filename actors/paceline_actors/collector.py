"""Steps envs onto a tape. The two batch modes are two rules for where a fragment ends."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from paceline_actors.env_batch import EnvBatch, Outcome
from paceline_actors.tape import Tape
from paceline_core.columns import Array, Columns, concatenate, take
from paceline_core.errors import DivergedError, EnvError, RunError
from paceline_core.finite import find_not_finite, is_finite
from paceline_core.fragment import Experience, Schema, Slices
from paceline_core.rpc import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES

_HUGE_OBS = 1e15  # its square is near the end of float32, so sound weights may overflow on it

# From observations, and whether each begins an episode, to actions and what is kept with them.
Choose = Callable[[Columns, Array], Columns]


class Collector(Protocol):
    def collect(self, choose: Choose, stopped: Callable[[], bool]) -> Experience | None:
        """One fragment's experience, with at least one step; or None once `stopped`."""


class FixedLength:
    """A fragment is one full tape."""

    def __init__(self, envs: EnvBatch, tape: Tape) -> None:
        self._envs = envs
        self._tape = tape

    def collect(self, choose: Choose, stopped: Callable[[], bool]) -> Experience | None:
        while not stopped():
            _step(self._envs, self._tape, choose, paused=None)
            # A short tape of a native vector env may hold nothing but resets.
            if self._tape.full and (experience := self._tape.cut()).num_steps:
                return experience
        return None


class WholeEpisodes:
    """Each env pauses at its first episode end at or past `quota` steps.

    The tape is cut whenever it fills, so that envs which pause take no memory meanwhile.
    """

    def __init__(self, envs: EnvBatch, tape: Tape, quota: int, sent: Schema) -> None:
        """`sent` is the columns that a fragment will have on the wire."""
        self._envs = envs
        self._tape = tape
        self._quota = quota
        self._sent = sent

    def collect(self, choose: Choose, stopped: Callable[[], bool]) -> Experience | None:
        pieces: list[Experience] = []
        paused: Array | None = None
        ticks = steps = episodes = 0
        while not stopped():
            outcome = _step(self._envs, self._tape, choose, paused)
            if (ticks := ticks + 1) >= self._quota:
                paused = outcome.between_episodes
            done = paused is not None and paused.all()
            if done or self._tape.full:
                pieces.append(piece := self._tape.cut())
                steps += piece.num_steps
                episodes += int(np.count_nonzero(piece.slices.ending))
                self._check_size(steps, episodes)
            if done:
                return _joined(pieces)
        return None

    def _check_size(self, steps: int, episodes: int) -> None:
        if self._sent.experience_bytes(steps, episodes) > MAX_PAYLOAD_BYTES:
            raise RunError(
                "under batch_mode=complete_episodes, a fragment has outgrown the "
                f"{MAX_MESSAGE_BYTES >> 20:,} MiB that a message holds; use truncate_episodes, "
                "a lower num_envs_per_worker, or a time limit on the env"
            )


def refuse_not_finite(experience: Experience) -> None:
    if found := find_not_finite(experience):
        raise EnvError(str(found[0]))


def _step(envs: EnvBatch, tape: Tape, choose: Choose, paused: Array | None) -> Outcome:
    # Checked at once, so that neither the policy nor the env is blamed for the other's numbers.
    if not all(map(is_finite, (obs := tape.obs).values())):
        refuse_not_finite(tape.cut())
        raise EnvError(f"obs is not finite at step 0 of episode {tape.next_episode_id}")
    if not all(map(is_finite, (actions := choose(obs, tape.first)).values())):
        if (
            largest := max(float(np.abs(each).max(initial=0)) for each in obs.values())
        ) > _HUGE_OBS:
            raise EnvError(f"an obs of {largest:g} overflows in the policy")
        raise DivergedError("the policy's actions are no longer finite")
    tape.record_actions(actions)
    tape.record_outcome(outcome := envs.step(actions, paused))
    return outcome


def _joined(pieces: Sequence[Experience]) -> Experience:
    """One slice for each episode, from consecutive cuts that hold all of it and no context."""
    parts = Slices(**concatenate([vars(piece.slices) for piece in pieces]))
    step_order = np.argsort(np.repeat(parts.episode_id, parts.length), kind="stable")
    # Where an episode goes on, a part's closing observation is the next part's first.
    repeats = (np.cumsum(parts.length + 1) - 1)[parts.ending == 0]
    observation_order = np.argsort(np.repeat(parts.episode_id, parts.length + 1), kind="stable")
    observation_order = observation_order[~np.isin(observation_order, repeats)]

    finals = np.flatnonzero(parts.ending)
    last = Slices(**take(vars(parts), finals[np.argsort(parts.episode_id[finals])]))
    return Experience(
        replace(last, first_step=0 * last.first_step, length=last.first_step + last.length),
        take(concatenate([piece.observations for piece in pieces]), observation_order),
        take(concatenate([piece.steps for piece in pieces]), step_order),
    )
