"""Runs a function of tensors alone: eagerly, compiled ahead of time for a CPU, or as a CUDA graph.

Either fast form replays the operations of one call, and no Python. So such a function

- takes and returns tensors of fixed shapes, alone or in tuples and dicts;
- may read any other tensor and change it in place, so long as nothing replaces that tensor;
- has no branch on a value, no `.item()`, no generator, and no Python number that changes.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from paceline_core.errors import RunError
from paceline_core.torch_internals import CompiledLibrary, Tracer, base_of, foreach_copy_

Result = TypeVar("Result")
Flat = Callable[[list[Tensor]], list[Tensor]]

_LISTS = tuple, list
_WARM_UP_CALLS = 3  # in which libraries allocate and tune, as no graph may
_MOST_OPERATIONS = 5000  # more would take many minutes and gigabytes to build
_UNREPEATABLE = {
    torch.Tag.data_dependent_output: "reads a tensor's value",
    torch.Tag.dynamic_output_shape: "gives a shape that depends on values",
    torch.Tag.nondeterministic_seeded: "draws random numbers",
}


class Captured(Generic[Result]):
    """A function that runs eagerly until it is given a fast form.

    Every call takes effect once, also one that is recorded or that warms a graph up.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self.recording: Recording | None = None
        self.is_fast = False
        self.is_held_back = False  # from its fast form
        self.fast_calls = 0
        self._function = self._run = function

    def __call__(self, *inputs: Any) -> Result:
        return self._run(*inputs)

    def record_next_call(self) -> None:
        def record(*inputs: Any) -> Result:
            self._run, recording = self._function, Recording(_leaves(inputs))
            with recording:
                result = self._function(*inputs)
            self.recording = recording.finished(result)
            return result

        self._run = record

    def use_library(self, path: Path) -> None:
        """Switches to the library that `aot` has built from the recording."""
        recording = self.recording
        assert recording is not None
        library = CompiledLibrary(path, recording.state, outputs=len(_leaves(recording.result)))
        self._use(library.run, recording.layouts, recording.result)

    def use_cuda_graph(self, gpu_lock: AbstractContextManager[Any]) -> None:
        """Switches to a graph after a few calls. `gpu_lock` is held during the capture."""
        calls, side = iter(range(_WARM_UP_CALLS)), torch.cuda.Stream()

        def warm_up(*inputs: Any) -> Result:
            if next(calls, None) is None:
                with gpu_lock:
                    replay, result = _as_cuda_graph(self._function, inputs, side)
                self._use(replay, _layouts(_leaves(inputs)), result)
                return self._run(*inputs)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                result = self._function(*inputs)
            side.synchronize()
            return result

        self._run = warm_up

    def _use(self, fast: Flat, layouts: list[object], example: Result) -> None:
        def run(*inputs: Any) -> Result:
            tensors = _leaves(inputs)
            if self.is_held_back or _layouts(tensors) != layouts:  # a fast form checks nothing
                return self._function(*inputs)
            self.fast_calls += 1
            result: Result = _filled(example, iter(fast(tensors)))
            return result

        self._run, self.is_fast = run, True


class Recording(Tracer):
    """The operations of one call. Tensors are numbered as they appear."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.layouts = _layouts(inputs)
        self.state: list[Tensor] = []  # what the function reads or changes besides its inputs
        self.result: Any = None
        self.program = ""  # JSON, and all that a compiler needs
        self.obstacle: str | None = None  # why the call cannot stand for others
        self._inputs = inputs
        self._counter = itertools.count(len(inputs))
        self._numbers = WeakIdKeyDictionary()  # so that the call can free what it is done with
        self._numbers.update(zip(inputs, itertools.count(), strict=False))
        self._calls: list[Any] = []

    def trace(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        for tag in _UNREPEATABLE.keys() & op.tags:
            self.obstacle = self.obstacle or f"{op} {_UNREPEATABLE[tag]}"
        arguments = self._as_json(args), {key: self._as_json(v) for key, v in kwargs.items()}
        self._calls.append([str(op), *arguments, [self._number(each) for each in _leaves(result)]])

    @property
    def operations(self) -> int:
        return len(self._calls)

    def finished(self, result: Any) -> "Recording":
        outputs = [self._as_json(each) for each in _leaves(result)]
        sources = [
            [self._number(each), self._as_json(each.dtype), each.shape, each.stride()]
            for each in self._inputs + self.state
        ]
        if len({each.untyped_storage().data_ptr() for each in self.state}) < len(self.state):
            self.obstacle = self.obstacle or "two of its tensors share memory"
        if self.operations > _MOST_OPERATIONS:
            self.obstacle = self.obstacle or (
                f"its update has {self.operations:,} operations, and a build takes "
                f"{_MOST_OPERATIONS:,} at most; memory adds some for each step of burn_in, and a "
                "GRU for each of max_seq_len"
            )
        self.program = json.dumps({"sources": sources, "calls": self._calls, "outputs": outputs})
        self.result, self._inputs = result, []
        return self

    def _number(self, tensor: Tensor) -> int:
        number: int = self._numbers.setdefault(tensor, next(self._counter))
        return number

    def _add_state(self, tensor: Tensor) -> None:
        """Notes a tensor that the call neither got nor made. A compiler must know of views."""
        if (base := base_of(tensor)) is None:
            self.state.append(tensor)
        else:
            view = base, tensor.shape, tensor.stride(), tensor.storage_offset()
            arguments = self._as_json(view)
            self._calls.append(["aten.as_strided.default", arguments, {}, [self._number(tensor)]])

    def _as_json(self, value: Any) -> Any:
        match value:
            case Tensor():
                if value not in self._numbers:
                    self._add_state(value)
                return {"tensor": self._number(value)}
            case list() | tuple():
                return [self._as_json(each) for each in value]
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(value).removeprefix("torch.")}
        return value if isinstance(value, int | float | None) else str(value)


def captured_in(algorithm: object) -> list[Captured[Any]]:
    """Finds only those that are attributes of the algorithm itself."""
    return [part for part in vars(algorithm).values() if isinstance(part, Captured)]


def _as_cuda_graph(
    function: Callable[..., Result], example: tuple[Any, ...], stream: torch.cuda.Stream
) -> tuple[Flat, Result]:
    """Capturing runs nothing. A graph has fixed addresses, so tensors are copied in and out."""
    slots, graph = [tensor.clone() for tensor in _leaves(example)], torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = function(*_filled(example, iter(slots)))
    except RuntimeError as error:
        raise RunError(f"compile=true, but no CUDA graph can be captured: {error}") from error
    outputs = _leaves(result)

    def replay(inputs: list[Tensor]) -> list[Tensor]:
        foreach_copy_(slots, inputs)
        graph.replay()
        return [each.clone() for each in outputs]

    return replay, result


def _layouts(tensors: list[Tensor]) -> list[object]:
    return [(each.dtype, each.shape, each.stride()) for each in tensors]


# These two stand in for torch's pytrees, which would take a tenth of a small update's time.


def _leaves(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    leaves: list[Tensor] = []
    for part in tree.values() if type(tree) is dict else tree if isinstance(tree, _LISTS) else ():
        leaves += [part] if type(part) is Tensor else _leaves(part)
    return leaves


def _filled(tree: Any, leaves: Iterator[Tensor]) -> Any:
    """`tree`, with other tensors in the places of its own."""
    if type(tree) is dict:
        return {key: _filled(part, leaves) for key, part in tree.items()}
    if isinstance(tree, _LISTS):
        return getattr(tree, "_make", tuple)([_filled(part, leaves) for part in tree])
    return tree if tree is None else next(leaves)
