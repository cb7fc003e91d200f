"""Steps envs onto a tape. The two batch modes are two rules for when to cut it."""

from collections.abc import Callable

import numpy as np

from paceline_actors.env_batch import EnvBatch, Outcome
from paceline_actors.tape import Tape
from paceline_core.columns import Array, Columns
from paceline_core.errors import RunError
from paceline_core.fragment import Experience, Schema
from paceline_core.rpc import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES

Choose = Callable[[Columns], Columns]  # from observations to actions


class Collector:
    def __init__(
        self,
        envs: EnvBatch,
        tape: Tape,
        sent: Schema,
        whole_episodes: bool,
        stopped: Callable[[], bool],
    ) -> None:
        """`sent` is the columns that a fragment will have on the wire."""
        self._envs = envs
        self._tape = tape
        self._step_bytes = sent.experience_bytes(steps=1, slices=0)
        self._slice_bytes = sent.experience_bytes(steps=0, slices=1)
        self._fill = self._fill_with_episodes if whole_episodes else self._fill_to_length
        self._stopped = stopped

    def collect(self, choose: Choose) -> Experience | None:
        """One fragment's experience, with at least one step; or None if told to stop."""
        while True:
            self._fill(choose)
            if self._stopped():
                return None
            # A short tape of a native vector env may hold nothing but resets.
            if (experience := self._tape.cut()).num_steps:
                return experience

    def _fill_to_length(self, choose: Choose) -> None:
        while not (self._tape.full or self._stopped()):
            self._step(choose, None)

    def _fill_with_episodes(self, choose: Choose) -> None:
        """Each env pauses at its first episode end once the tape is full."""
        paused: Array | None = None
        size = 0
        while not self._stopped():
            outcome = self._step(choose, paused)
            ended = (outcome.terminated | outcome.truncated) & outcome.real
            size += self._step_bytes * int(np.count_nonzero(outcome.real))
            size += self._slice_bytes * int(np.count_nonzero(ended))
            if size > MAX_PAYLOAD_BYTES:
                raise RunError(
                    "under batch_mode=complete_episodes, a fragment has outgrown the "
                    f"{MAX_MESSAGE_BYTES >> 20:,} MiB that a message holds; use truncate_episodes, "
                    "a lower num_envs_per_worker, or a time limit on the env"
                )
            if self._tape.full and (paused := ended | ~outcome.real).all():
                return

    def _step(self, choose: Choose, paused: Array | None) -> Outcome:
        actions = choose(self._tape.obs)
        self._tape.record_actions(actions)
        self._tape.record_outcome(outcome := self._envs.step(actions, paused))
        return outcome
