"""Where a run's shards listen now. Clients follow this, so no role need know of a replacement."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

from paceline_core.roles.role import Peers

VACANT = ""  # in place of the address of a shard that is being rebuilt


class ShardAddresses(Sequence[str]):
    """The `shards` and `patience_s` of the newest `Peers`. Thread-safe."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self.patience_s = 0.0
        self._addresses = tuple(addresses)
        self._revision = -1
        self._listeners: list[Callable[[int, str, float], None]] = []
        self._lock = threading.Lock()

    @classmethod
    def of(cls, addresses: Sequence[str]) -> Self:
        """Plain addresses never change."""
        return addresses if isinstance(addresses, cls) else cls(addresses)

    def __len__(self) -> int:
        return len(self._addresses)

    def __getitem__(self, index: Any) -> Any:
        return self._addresses[index]

    def follow(self, peers: Peers) -> None:
        with self._lock:
            if peers.revision > self._revision:  # under Ray, one message can overtake another
                self._revision = peers.revision
                self._addresses, self.patience_s = tuple(peers.shards), peers.patience_s
                for listener in self._listeners:
                    self._tell(listener)

    def listen(self, listener: Callable[[int, str, float], None]) -> None:
        """It is told each shard's index, address and patience, now and after every change."""
        with self._lock:
            self._listeners.append(listener)
            self._tell(listener)

    def _tell(self, listener: Callable[[int, str, float], None]) -> None:
        for shard, address in enumerate(self._addresses):
            listener(shard, address, self.patience_s)
