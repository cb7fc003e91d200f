"""Where the learner computes, and copies to and from there that hold no update up."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from paceline_core.errors import InputError, fault
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.columns import Array


def device_of_rank(settings: Settings, rank: int, notify: Callable[[str], None]) -> torch.device:
    """Ray shows each learner only its own GPU. Otherwise they take one after another."""
    compute, placed = settings.compute, settings.launch.launcher == "ray"
    return choose_device(compute.device, notify, *(() if placed else (compute.num_learners, rank)))


def choose_device(
    name: str, notify: Callable[[str], None] = lambda _: None, learners: int = 1, rank: int = 0
) -> torch.device:
    """The device for a value of the `device` setting, for one of this machine's `learners`."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    last = (device.index or 0) + learners - 1
    if learners > 1:
        device = torch.device("cuda", (device.index or 0) + rank)
    if (problem := _problem_with(device, last, learners)) is None:
        return device
    if name != "auto":
        raise InputError(fault("device", name, f"{problem}; use auto or cpu"))
    notify(f"The learner does not use the GPU, since {problem}.")
    return torch.device("cpu")


def prepare(device: torch.device) -> None:
    """Selects the GPU, and allows TF32. Call this before building the algorithm."""
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.backends.cuda.matmul.allow_tf32 = True  # convolutions have it already


def is_asynchronous(device: torch.device) -> bool:
    """Whether the device queues its work, so that reading a result waits for all of it."""
    return device.type != "cpu"


def to_device(columns: Mapping[str, Array], device: torch.device) -> dict[str, Tensor]:
    """Tensors in the columns' own dtypes. Any thread may call this, and use the result at once."""
    tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
    if device.type != "cuda":
        return tensors
    with _on_side_stream(device) as training:
        moved = {name: t.pin_memory().to(device, non_blocking=True) for name, t in tensors.items()}
    for tensor in moved.values():
        tensor.record_stream(training)  # or its memory could be reused while updates still read it
    return moved


class HostCopy:
    """Tensors on their way to the CPU, as the updates so far leave them. A CPU's are not copied."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._tensors, self._event = tensors, None
        if is_asynchronous(device):
            self._tensors = {
                name: tensor.detach().to("cpu", non_blocking=True, copy=True)
                for name, tensor in tensors.items()
            }
            self._event = _event_after_work_on(device)

    @property
    def is_ready(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> Mapping[str, Tensor]:
        if self._event is not None:
            self._event.synchronize()
        return self._tensors


def _problem_with(gpu: torch.device, last: int, learners: int) -> str | None:
    """torch lists a GPU also if it has no kernels for it, or if another process has filled it."""
    if last >= (found := torch.cuda.device_count()):
        need = f", and each of num_learners={learners} needs its own" if learners > 1 else ""
        return f"torch finds {found} CUDA devices{need}"
    try:
        ones = torch.ones(2, 2, device=gpu)
        (ones @ ones).sum().item()
    except Exception as error:
        return "a first product on it failed: " + str(error).partition("\n")[0]
    return None


def _event_after_work_on(device: torch.device) -> torch.cuda.Event:
    event: torch.cuda.Event = torch.cuda.current_stream(device).record_event()
    return event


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
