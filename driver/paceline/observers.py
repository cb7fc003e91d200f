"""Passes counted fragments on to the log, and their episodes to the callbacks."""

import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from paceline.callback_thread import CallbackThread
from paceline.fragment_log import LogWriter
from paceline_core.access import Access
from paceline_core.callbacks import ON_EPISODE_END
from paceline_core.errors import RunError
from paceline_core.transitions import episodes_ended_in
from paceline_core.wire import decode_slices
from paceline_protos.v1 import fragment_pb2
from paceline_replay.client.feed import Feed

_POLL_S = 0.01


class Observers:
    """Works on a thread of its own. Its first failure ends it, so the log never has a gap."""

    def __init__(
        self,
        shards: Sequence[str],
        access: Access,
        log: LogWriter | None,
        callbacks: CallbackThread | None,
        fragments: int,
    ) -> None:
        """`fragments` had been counted before the shards started."""
        self._feed = Feed(shards, access, fragments)
        self._log = log
        self._callbacks = callbacks
        self._passed_on = fragments
        self._hurried = False
        self._closed = threading.Event()
        self._thread = ThreadPoolExecutor(1, "observers")
        self._work = self._thread.submit(self._follow)

    def caught_up(self, fragments_counted: int) -> bool:
        """Whether that many fragments have been passed on. Raises if they never will be."""
        if self._passed_on < fragments_counted and self._work.done():
            self._work.result()
            raise RunError("the run has ended without its last fragments")
        return self._passed_on >= fragments_counted

    def sync_log(self, fragments_counted: int, end_segment: bool) -> None:
        """Waits until the disk has that many, or `close` is called."""
        if self._log is not None:
            while not self.caught_up(fragments_counted):
                time.sleep(_POLL_S)
            self._log.sync(end_segment)

    def hurry(self) -> None:
        """Stops waiting for the callbacks, so that the recording is completed whatever they do."""
        self._hurried = True

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown()
        self._feed.close()

    def _follow(self) -> None:
        with contextlib.closing(self._log) if self._log else contextlib.nullcontext():
            while not self._closed.wait(_POLL_S):
                if self._hurried or not (self._callbacks and self._callbacks.busy):
                    for data in self._feed.arrivals():
                        self._pass_on(data)

    def _pass_on(self, data: bytes) -> None:
        if self._log is not None:
            self._log.append(data)
        if self._callbacks is not None:
            message = fragment_pb2.Fragment.FromString(data)
            for episode in episodes_ended_in(decode_slices(message.slices), message.worker):
                self._callbacks.submit(ON_EPISODE_END, episode)
        self._passed_on += 1
