"""Passes counted fragments on to the recording, and their episodes to the callbacks."""

import time
from collections.abc import Sequence

from paceline.fragment_log import LogWriter
from paceline_core.callbacks import ON_EPISODE_END, Callbacks
from paceline_core.transitions import episodes_ended_in
from paceline_core.wire import decode_slices
from paceline_protos.v1 import fragment_pb2
from paceline_replay.client.feed import Feed

_LONGEST_TURN_S = 1.0  # so that slow callbacks do not hold up reports, or Ctrl-C


class Observers:
    def __init__(
        self, shards: Sequence[str], token: str, log: LogWriter | None, callbacks: Callbacks
    ) -> None:
        self._feed = Feed(shards, token)
        self._log = log
        self._callbacks = callbacks

    def caught_up(self, fragments_counted: int) -> bool:
        """Deals with what has arrived. Whether that many fragments have been dealt with."""
        deadline = time.monotonic() + _LONGEST_TURN_S
        for data in self._feed.arrivals():
            if self._log is not None:
                self._log.append(data)
            if self._callbacks.have(ON_EPISODE_END):
                message = fragment_pb2.Fragment.FromString(data)
                for episode in episodes_ended_in(decode_slices(message.slices), message.worker):
                    self._callbacks.call(ON_EPISODE_END, episode.copy)
            if time.monotonic() > deadline:
                break
        return self._feed.delivered >= fragments_counted

    def close(self) -> None:
        self._feed.close()
        if self._log is not None:
            self._log.close()
