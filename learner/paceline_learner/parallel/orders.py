"""How the first learner makes the others, its followers, do as it does. `follower.py` obeys.

Orders go out under the lock around updates. So all learners meet in the same collectives in the
same order, however many policies they train.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from paceline_core.data.state import State, pack
from paceline_core.rpc.transport import Connection, Credentials, pieces
from paceline_core.spaces.columns import Array
from paceline_learner.parallel.group import Group, LostLearnerError
from paceline_learner.parallel.rendezvous import Store
from paceline_protos.v1 import follower_pb2 as pb
from paceline_protos.v1.follower_pb2_grpc import FollowerServiceStub

ROWS_DTYPE = "<i8"


class _Link:
    """The first learner's connection to one follower."""

    def __init__(self, address: str, credentials: Credentials, on_end: Callable[[], None]) -> None:
        self.orders: SimpleQueue[Any] = SimpleQueue()
        self._connection = connection = Connection(address, credentials)
        self._stub = stub = FollowerServiceStub(connection.channel)
        self._call = stub.Follow.future(iter(self.orders.get, None), None, connection.metadata)
        self._call.add_done_callback(lambda _: on_end())

    def begin_fetch(self, request: pb.FetchRequest) -> Callable[[], object]:
        """It has no deadline, since the follower may have to wait for a shard to be rebuilt."""
        return self._stub.Fetch.future(request, None, self._connection.metadata).result

    def close(self) -> None:
        self.orders.put(None)
        self._connection.close()


class Followers:
    """All learners after the first, as that one meets them."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.links: list[_Link] = []
        self.is_encrypted = False  # what calls are, and collectives never
        self._store: Store | None = None

    def connect(self, addresses: Sequence[str], credentials: Credentials, host: str) -> None:
        self.is_encrypted = credentials.tls is not None
        for rank, address in enumerate(addresses, 1):
            on_end = partial(self.group.leave, f"learner-{rank} no longer follows")
            self.links.append(_Link(address, credentials, on_end))
        if addresses:
            self._store = Store(addresses[0], credentials)
            self.group.join(self._store, host)

    def close(self) -> None:
        self.group.close()
        for link in self.links:
            link.close()
        if self._store:
            self._store.close()


class Orders:
    """One policy's orders, each given just before the first learner does the same.

    They cost a lone learner nothing.
    """

    def __init__(self, followers: Followers, policy: int) -> None:
        self._followers, self._links = followers, followers.links
        self._policy = policy

    def take_state(self, state: Callable[[], State]) -> None:
        if self._links:
            data = torch.frombuffer(bytearray(pack(state())), dtype=torch.uint8)
            self._give(state_bytes=len(data))
            self._send(data)

    def adopt_statistics(self, statistics: Callable[[], State]) -> None:
        if self._links:
            self._give(statistics=pack(statistics()))

    def take_round(self, tensors: State) -> None:
        """`tensors` is nested dicts of them."""
        if self._links:
            leaves: list[Tensor] = []
            self._give(round_layout=pack(_layout_of(tensors, leaves)))
            for leaf in leaves:
                self._send(leaf)

    def make_targets(self) -> None:
        if self._links:
            self._give(targets=True)

    def update(self, step: int, compiles: bool, rows: Array | None) -> None:
        if self._links:
            self._followers.group.check_results()  # as no replay of a CUDA graph would
            data = b"" if rows is None else rows.astype(ROWS_DTYPE).tobytes()
            self._give(update=pb.UpdateOrder(step=step, compiles=compiles, rows=data))

    def finish_round(self, step: int) -> None:
        if self._links:
            self._give(finished_round=step)

    @contextmanager
    def fetching(self, request: pb.FetchRequest, in_turn: bool) -> Iterator[None]:
        """Ends once the followers have their batches too, so that no update waits for one.

        With `in_turn` they draw one after another, and timing decides nothing.
        """
        request.policy = self._policy
        begun = (link.begin_fetch(request) for link in self._links)
        waits = begun if in_turn else list(begun)
        yield
        for wait in waits:
            wait()

    def _send(self, tensor: Tensor) -> None:
        """A broadcast is far faster, but would show weights and observations to the network."""
        data, group = _as_bytes(tensor.contiguous()), self._followers.group
        if self._followers.is_encrypted:
            for piece in pieces(data.cpu().numpy().tobytes()):
                self._give(piece=piece)
        elif len(data):
            group.broadcast_(data.to(group.device))

    def _give(self, **order: Any) -> None:
        request = pb.FollowRequest(policy=self._policy, threads=torch.get_num_threads(), **order)
        for link in self._links:
            link.orders.put(request)


def _layout_of(tree: Any, leaves: list[Tensor]) -> Any:
    if isinstance(tree, dict):
        return {key: _layout_of(part, leaves) for key, part in tree.items()}
    leaves.append(tree)
    return str(tree.dtype).removeprefix("torch."), list(tree.shape)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def received(layout: Any, group: Group, orders: Iterator[pb.FollowRequest] | None) -> Any:
    """A follower's copy of the tensors that an order announces. Give `orders` if encrypted."""
    if isinstance(layout, dict):
        return {key: received(part, group, orders) for key, part in layout.items()}
    dtype, shape = layout
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=group.device)
    rest = _as_bytes(tensor)
    if orders is None and len(rest):
        group.broadcast_(rest)
    while orders is not None and len(rest):
        if (order := next(orders, None)) is None:
            raise LostLearnerError("the first learner has gone")
        piece = torch.frombuffer(bytearray(order.piece), dtype=torch.uint8)
        rest[: len(piece)].copy_(piece)
        rest = rest[len(piece) :]
    return tensor
