"""Which rows the shards hold, and how they come back from the fragment log when one is set up."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from paceline_core.data.state import State, pack, split_states, unpack
from paceline_core.data.wire import parts_of
from paceline_core.rpc.transport import PIECE_BYTES
from paceline_core.spaces.columns import Array, equal_shares
from paceline_protos.v1.fragment_pb2 import Fragment
from paceline_protos.v1.replay_pb2 import CountedFragment, Piece, RebuildRequest, RefillRequest
from paceline_replay.client.connection import shard_of

# A row's origin is its fragment's number times this, plus its place among that fragment's rows.
# No message holds as many steps.
ORIGINS_PER_FRAGMENT = 1 << 28

_ROWS_PER_TURN = 1024
_LEAST_GAP = 100  # fragments between two stretches, so that there are few

_Addressed = tuple[int, Piece, bytes]  # a shard, a piece for it, and the priorities of its rows


@dataclass(frozen=True)
class Inventory:
    """The rows that one shard holds, each named by where the fragment log has it."""

    origins: Array  # int64, rising
    priorities: Array | None  # float64, one for each row
    extras: State  # random state and the like
    overwritten: int = 0  # the rows that the shard had been given before these

    def to_bytes(self) -> bytes:
        starts, lengths = _runs(self.origins)
        rows = {"first_origins": self.origins[starts], "lengths": lengths}
        others = {"priorities": self.priorities, "extras": self.extras}
        return pack({**rows, **others, "overwritten": self.overwritten})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        state = unpack(data)
        firsts, lengths = state["first_origins"], state["lengths"]
        # The sum of the gaps between rows, so that there is only ever one array of that size.
        gaps = np.ones(lengths.sum(), np.int64)
        gaps[np.cumsum(lengths) - lengths] = firsts - np.append(0, firsts + lengths - 1)[:-1]
        origins = np.cumsum(gaps, out=gaps)
        return cls(origins, state["priorities"], state["extras"], state.get("overwritten", 0))


def read_inventories(replay_file: bytes) -> list[list[Inventory]]:
    """Those of a checkpoint, by policy and shard."""
    return [list(map(Inventory.from_bytes, own)) for own in listed_inventories(replay_file)]


def listed_inventories(replay_file: bytes) -> list[list[bytes]]:
    """As `read_inventories`, but still packed, which takes far less memory."""
    return [state["shards"] for state in split_states(unpack(replay_file)).values()]


def deal(saved: Sequence[Inventory], capacities: Sequence[int]) -> list[Inventory]:
    """Deals the newest saved rows out to shards. Each gets its own back, if that loses none."""
    sizes = [len(each.origins) for each in saved]
    if len(saved) == len(capacities) and all(np.less_equal(sizes, capacities)):
        return list(saved)
    origins = np.concatenate([each.origins for each in saved])
    newest = np.argsort(origins, kind="stable")[-sum(capacities) :]
    masses = [each.priorities for each in saved if each.priorities is not None]
    priorities = np.concatenate(masses) if masses else None
    owners, dealt = _owners(len(newest), len(capacities)), []
    for shard in range(len(capacities)):
        own = newest[owners == shard]
        own_priorities = None if priorities is None else priorities[own]
        dealt.append(Inventory(origins[own], own_priorities, _extras(saved, shard)))
    return dealt


def fragments_needed(inventories: Sequence[Inventory]) -> list[range]:
    """Rising stretches of numbers, which hold every fragment that has a row here.

    There is only one, unless a policy holds rows that are far older than the others'.
    """
    held = [each.origins[_runs(each.origins)[0]] // ORIGINS_PER_FRAGMENT for each in inventories]
    numbers = np.unique(np.concatenate([np.zeros(0, np.int64), *held]))
    stretches = np.split(numbers, np.flatnonzero(np.diff(numbers) > _LEAST_GAP) + 1)
    return [range(int(each[0]), int(each[-1]) + 1) for each in stretches if len(each)]


def refill_requests(
    inventories: Sequence[Inventory], log: Iterable[tuple[int, bytes]], policies: int = 1
) -> Iterator[dict[int, RefillRequest]]:
    """Rounds of requests, keyed by shard. `log` gives each fragment with its number.

    The shards of several policies are numbered on, for one policy after another.
    """
    yield {shard: RefillRequest(extras=pack(each.extras)) for shard, each in enumerate(inventories)}
    yield from _in_rounds(_saved_pieces(inventories, log, policies))


def first_requests(
    fragments: Iterable[tuple[bytes, int]], shares: Sequence[int], prioritized: bool
) -> Iterator[dict[int, RefillRequest]]:
    """As `refill_requests`, for a run's first fragments, each with the number of its rows.

    Each shard gets its share of the rows, at the priority of a run's first.
    """
    return _in_rounds(_first_pieces(fragments, list(shares), prioritized))


def rebuild_requests(
    later: Iterable[tuple[int, bytes]], shard: int, shards: int, common: RebuildRequest
) -> Iterator[RebuildRequest]:
    """One or more, which bring that shard's among the `later` fragments of the log."""
    request, size = copy.deepcopy(common), 0
    for number, fragment in later:
        if shard_of(parts_of(Fragment.FromString(fragment))[0], shards) == shard:
            if (size := size + len(fragment)) > PIECE_BYTES and request.fragments:
                yield request
                request, size = copy.deepcopy(common), len(fragment)
            request.fragments.append(CountedFragment(number=number, fragment=fragment))
    yield request


def _saved_pieces(
    inventories: Sequence[Inventory], log: Iterable[tuple[int, bytes]], policies: int
) -> Iterator[_Addressed]:
    wanted = [_pieces(each.origins) for each in inventories]
    upcoming, sent = [next(each, None) for each in wanted], [0] * len(inventories)
    for number, fragment in log:
        parts = _by_policy(fragment) if policies > 1 else {0: fragment}
        for shard, masses in enumerate(each.priorities for each in inventories):
            while (piece := upcoming[shard]) and piece.number == number:
                piece.fragment = parts[shard * policies // len(inventories)]
                first, sent[shard] = sent[shard], sent[shard] + piece.rows
                yield shard, piece, b"" if masses is None else masses[first : sent[shard]].tobytes()
                upcoming[shard] = next(wanted[shard], None)


def _by_policy(fragment: bytes) -> dict[int, bytes]:
    parts = parts_of(Fragment.FromString(fragment))
    return {part.policy: part.SerializeToString() for part in parts}


def _first_pieces(
    fragments: Iterable[tuple[bytes, int]], room: list[int], prioritized: bool
) -> Iterator[_Addressed]:
    """A fragment goes whole to the shard with the most room, unless that has too little."""
    for number, (fragment, rows) in enumerate(fragments, start=1):
        first = 0
        while first < rows:
            shard = room.index(max(room))
            if not (count := min(rows - first, room[shard])):
                raise ValueError("the fragments have more rows than the shares")
            piece = Piece(number=number, first_row=first, rows=count, fragment=fragment)
            yield shard, piece, np.ones(count * prioritized).tobytes()
            first, room[shard] = first + count, room[shard] - count


def _in_rounds(pieces: Iterable[_Addressed]) -> Iterator[dict[int, RefillRequest]]:
    held: dict[int, tuple[list[Piece], list[bytes]]] = {}
    size = 0

    def requests() -> dict[int, RefillRequest]:
        return {
            shard: RefillRequest(pieces=own, priorities=b"".join(masses))
            for shard, (own, masses) in held.items()
        }

    for shard, piece, priorities in pieces:
        if (size := size + (own_size := piece.ByteSize())) > PIECE_BYTES and held:
            yield requests()
            held, size = {}, own_size
        own, masses = held.setdefault(shard, ([], []))
        own.append(piece)
        masses.append(priorities)
    if held:
        yield requests()


def _runs(origins: Array) -> tuple[Array, Array]:
    """Where each stretch of one fragment's consecutive rows starts, and how long it is."""
    starts = np.flatnonzero(np.diff(origins, prepend=-2) != 1)
    return starts, np.diff(starts, append=len(origins))


def _pieces(origins: Array) -> Iterator[Piece]:
    for start, rows in zip(*_runs(origins), strict=True):
        number, first_row = divmod(int(origins[start]), ORIGINS_PER_FRAGMENT)
        yield Piece(number=number, first_row=first_row, rows=int(rows))


def _owners(rows: int, shards: int) -> Array:
    """Shards take stretches in turn, so each gets rows of all ages. The first get any spare."""
    in_turns = rows - rows % (_ROWS_PER_TURN * shards)
    rest = np.repeat(np.arange(shards), equal_shares(rows - in_turns, shards))
    return np.concatenate([np.arange(in_turns) // _ROWS_PER_TURN % shards, rest])


def _extras(saved: Sequence[Inventory], shard: int) -> State:
    extras = {"random": saved[shard].extras["random"]} if shard < len(saved) else {}
    if saved[0].priorities is not None:
        extras["highest"] = max(each.extras["highest"] for each in saved)
        extras["refused"] = 0 if shard else sum(each.extras["refused"] for each in saved)
    return extras
