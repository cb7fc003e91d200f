"""Finds the updates that a GPU left out, some updates later, so that none has to wait for it."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch

from paceline_learner.training.optimiser import Optimiser
from paceline_learner.training.transfers import Arriving

_MOST_UNDER_WAY = 8  # which also keeps the reported updates close to those that are really done


class LateSkips:
    def __init__(self, optimisers: Sequence[Optimiser]) -> None:
        self._optimisers = optimisers
        self._under_way: deque[Arriving] = deque()

    def note_update(self) -> None:
        flags = [flag for each in self._optimisers for flag in each.take_left_out()]
        if flags:
            self._under_way.append(Arriving({"left_out": torch.stack(flags)}))

    def known(self, everything: bool = False) -> Iterator[bool]:
        """For each update that the device has finished since, whether any of it was left out."""
        waiting, most = self._under_way, 0 if everything else _MOST_UNDER_WAY
        while waiting and (len(waiting) > most or waiting[0].is_here):
            yield bool(waiting.popleft().wait()["left_out"].any())
