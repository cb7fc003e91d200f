"""The driver's view of replay: every counted fragment, once, in the order of the ledger."""

from collections.abc import Iterator, Sequence

from paceline_core.access import Access
from paceline_replay.client.protocol import ShardClient


class Feed:
    def __init__(self, addresses: Sequence[str], access: Access, delivered: int = 0) -> None:
        """`delivered` is how many had been counted before the shards started."""
        self._shards = [ShardClient(address, access) for address in addresses]
        self._calls = [shard.begin_drain() for shard in self._shards]
        self._early: dict[int, bytes] = {}  # by number
        self._delivered = delivered

    def arrivals(self) -> Iterator[bytes]:
        """The serialised fragments that are next in order and have arrived. Never waits."""
        for index, call in enumerate(self._calls):
            if call.done():
                self._early |= {each.number: each.fragment for each in call.result().fragments}
                self._calls[index] = self._shards[index].begin_drain()
        while self._delivered + 1 in self._early:
            self._delivered += 1
            yield self._early.pop(self._delivered)

    def close(self) -> None:
        for shard in self._shards:
            shard.close()
