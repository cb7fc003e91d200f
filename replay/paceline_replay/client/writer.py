"""A worker's way into replay."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from paceline_core.access import Access
from paceline_core.fragment import Fragment
from paceline_core.meters import Meter, Meters
from paceline_replay.client.protocol import ShardClient


class ReplayWriter:
    """Sends one worker's fragments in the background: one at a time, so they stay in order."""

    def __init__(
        self,
        addresses: Sequence[str],
        access: Access,
        on_error: Callable[[], None],
        on_delivery: Callable[[], None] = lambda: None,
        meters: Meters | None = None,
    ) -> None:
        self._meters = meters or Meters()
        self._shards = [ShardClient(address, access) for address in addresses]
        self._sender = ThreadPoolExecutor(1, "replay-writer")
        self._sending: Future[None] | None = None
        self._on_error = on_error
        self._on_delivery = on_delivery

    def send(self, fragment: Fragment) -> None:
        """Waits for the fragment before to be acknowledged, then starts on this one."""
        self.flush()
        # Each worker visits the shards in turn, so they fill evenly whatever the workers' speeds.
        shard = self._shards[(fragment.worker + fragment.unroll_id) % len(self._shards)]
        self._sending = self._sender.submit(self._deliver, shard, fragment)
        self._sending.add_done_callback(self._tell_if_failed)

    def flush(self) -> None:
        """Waits for the last acknowledgement. Raises if that fragment could not be delivered."""
        if self._sending is not None:
            self._sending.result()

    def close(self) -> None:
        for shard in self._shards:
            shard.close()
        self._sender.shutdown(wait=False)

    def _deliver(self, shard: ShardClient, fragment: Fragment) -> None:
        with self._meters.timing(Meter.RPC_S, "Insert"):
            shard.insert(fragment)
        self._on_delivery()

    def _tell_if_failed(self, sent: Future[None]) -> None:
        if sent.exception() is not None:
            self._on_error()
