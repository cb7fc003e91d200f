"""Batches for a policy with memory: ordinary rows, with the sequences that they lie in.

In shapes, a fetch has K batches of B rows. Each comes from S draws of L rows, and each draw has C
cells and b steps of burn-in. `Features` says what it needs of them.
"""

import numpy as np
import torch
from torch import Tensor

from paceline_core.data.fragment import DISCOUNT, MEMORY, REWARD, WEIGHT
from paceline_core.policy.networks.features import BURN_IN, BURNS_IN, CELLS, LANES, PLACE
from paceline_core.policy.networks.layers import rows_of
from paceline_core.spaces.codec import ACTION, Spaces
from paceline_core.spaces.columns import Array, Columns
from paceline_learner.training.batches import Batch
from paceline_learner.training.devices import to_device
from paceline_replay.client import sequences as drawn

_SHARE_OF_LARGEST = 0.9  # in a sequence's error, as in R2D2


def make_sequence_batches(
    columns: Columns, batch_rows: int, spaces: Spaces, device: torch.device
) -> list[Batch]:
    """Moves what `SequenceSampler` has drawn to the device in one go, and splits it there."""
    draws = -(-batch_rows // columns[REWARD].shape[1])
    cells = columns[next(iter(spaces.observation_layout))].shape[1]
    grouped = {
        name: column.reshape(len(column) // draws, draws, *column.shape[1:])
        for name, column in columns.items()
    }
    rows = to_device(_rows(grouped, cells, batch_rows), device)
    sequences = to_device(_sequences(grouped, cells, spaces), device)

    def obs(batch: int, cell: str) -> dict[str, Tensor]:
        shared = {name: column[batch] for name, column in sequences.items()}
        index = rows[cell][batch]
        own = {name: rows_of(shared[CELLS + name], index) for name in spaces.observation_layout}
        return own | shared | {PLACE: rows[PLACE + cell][batch]}

    return [
        Batch(
            obs=obs(batch, drawn.CELL),
            action=rows[ACTION][batch],
            reward=rows[REWARD][batch],
            discount=rows[DISCOUNT][batch],
            next_obs=obs(batch, drawn.NEXT_CELL),
            weight=rows[WEIGHT][batch],
        )
        for batch in range(len(grouped[REWARD]))
    ]


def sequence_errors(errors: Tensor, length: int) -> Tensor:
    """The rows' errors [K, B] -> those of their draws, [K, S]. The last draw may have fewer."""
    rows = errors.shape[1]
    by_draw = torch.nn.functional.pad(errors, (0, -rows % length)).unflatten(1, (-1, length))
    counts = torch.arange(rows, 0, -length, device=errors.device).clamp(max=length)
    return torch.lerp(by_draw.sum(dim=2) / counts, by_draw.amax(dim=2), _SHARE_OF_LARGEST)


def _rows(grouped: Columns, cells: int, batch_rows: int) -> Columns:
    """[K, S, ...] -> what each trained row has, [K, B, ...]."""
    reward, restart = grouped[REWARD], grouped[drawn.RESTART][:, :, None]
    draws = reward.shape[1]
    draw = np.arange(draws)[:, None]
    weight = grouped[WEIGHT][:, :, None] if WEIGHT in grouped else 1  # uniform replay sends none
    rows = {
        ACTION: grouped[ACTION],
        REWARD: reward.astype(np.float32),
        DISCOUNT: grouped[DISCOUNT].astype(np.float32),
        WEIGHT: np.full(reward.shape, weight, np.float32),
    }
    for name in (drawn.CELL, drawn.NEXT_CELL):
        second = (cell := grouped[name]) >= restart
        step, lane = cell - second * restart, draw + second * draws
        rows |= {name: draw * cells + cell, PLACE + name: step * 2 * draws + lane}
    return {
        name: np.ascontiguousarray(_joined(each)[:, :batch_rows]) for name, each in rows.items()
    }


def _sequences(grouped: Columns, cells: int, spaces: Spaces) -> Columns:
    """[K, S, ...] -> for each batch, the keys that its `obs` and `next_obs` share."""
    restart, (_, draws, length) = grouped[drawn.RESTART], grouped[REWARD].shape
    steps = np.arange((length + cells) // 2)[:, None]  # L + n, the most cells of one sequence
    first = np.concatenate([0 * restart, restart], axis=1)[:, None]
    lanes = np.minimum(first + steps, cells - 1) + np.tile(np.arange(draws) * cells, 2)

    shared = {CELLS + name: _joined(grouped[name]) for name in spaces.observation_layout}
    for name in spaces.observation.leaves:
        if burn_in := (before := grouped[drawn.BURN_IN + name]).shape[2]:
            shared[BURN_IN + name] = np.ascontiguousarray(_joined(before.swapaxes(1, 2)))
            shared[BURNS_IN] = np.arange(burn_in)[:, None] < grouped[drawn.BURN_IN_STEPS][:, None]
    return shared | {LANES: lanes, MEMORY: grouped[MEMORY]}


def _joined(column: Array) -> Array:
    """[K, X, Y, ...] -> [K, X x Y, ...]."""
    batches, outer, inner, *rest = column.shape
    return column.reshape(batches, outer * inner, *rest)
