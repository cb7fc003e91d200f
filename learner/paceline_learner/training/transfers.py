"""Copies to and from the learner's device that hold no update up. On a CPU nothing is copied."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from paceline_core.columns import Array, Columns


def to_device(columns: Mapping[str, Array], device: torch.device) -> dict[str, Tensor]:
    """In their own dtypes. Any thread may call this, and use the result at once."""
    tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
    if device.type != "cuda":
        return tensors
    with _on_side_stream(device) as training:
        moved = {name: t.pin_memory().to(device, non_blocking=True) for name, t in tensors.items()}
    for tensor in moved.values():
        tensor.record_stream(training)  # or its memory could be reused while updates still read it
    return moved


class Arriving:
    """Copies of tensors, as the updates so far leave them, on their way to the CPU."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._copies = {
            name: tensor.detach().to("cpu", non_blocking=True, copy=True)
            for name, tensor in tensors.items()
        }
        device = next(iter(tensors.values())).device
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.current_stream(device).record_event()

    @property
    def is_here(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> Columns:
        if self._event is not None:
            self._event.synchronize()
        return {name: tensor.numpy() for name, tensor in self._copies.items()}


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """Yields the stream of the updates. Only this thread waits for the copies."""
    training, side = torch.cuda.current_stream(device), _side_stream(device)
    with torch.cuda.stream(side):
        yield training
    side.synchronize()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
