"""The private parts of torch that Paceline uses, under plain names. Read this to upgrade torch.

The one other such file is the learner's `capture/aot.py`. All of it is about torch's compiler,
which takes seconds to import, so only a build process may load it. Nothing here imports that.
"""

import array
import contextlib
import ctypes
import itertools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _aoti
from torch.utils._python_dispatch import TorchDispatchMode

BatchNorm = torch.nn.modules.batchnorm._BatchNorm  # the base class of every kind

# Each is one call for a whole list of tensors. `aot.py` names the first four too, to replace them.
fused_adam_ = torch._fused_adam_
foreach_add_ = torch._foreach_add_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm
foreach_copy_ = torch._foreach_copy_

_PLAIN_OP_NAMES = {"_to_copy": "to", "_unsafe_view": "view"}

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_new_handles = _aoti.unsafe_alloc_void_ptrs_from_tensors
_take_handles = _aoti.alloc_tensors_by_stealing_from_void_ptrs


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if it is a view."""
    return tensor._base


def op_name(op: Any) -> str:
    """The name of an operation that a `Tracer` is given, such as "add" for `aten.add_.Tensor`."""
    name: str = op.overloadpacket.__name__.removesuffix("_")
    return _PLAIN_OP_NAMES.get(name, name)


class Tracer(TorchDispatchMode):
    """Calls `trace` after each torch operation within its `with` block, backward passes too."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def trace(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError

    def __torch_dispatch__(
        self, op: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        self.trace(op, args, kwargs or {}, result)
        return result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds


def gloo_group(store: Any, rank: int, size: int, timeout: timedelta, host: str) -> Any:
    """It listens on `host`. By default it would look the machine's name up, and listen there."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host, lazy_init=False)]
    options._timeout, options._threads = timeout, 1
    return gloo(store, rank, size, options)


def nccl_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


class Callback:
    """Makes one operation, `paceline.call_back`, of a function that changes a tensor in place.

    A `Tracer` sees only that, and a compiled library calls back for it. The operation claims to
    change the callback's ticket too, so that no compiler drops or reorders its calls.
    """

    _by_ticket: ClassVar["weakref.WeakValueDictionary[int, Callback]"] = (
        weakref.WeakValueDictionary()
    )
    _tickets = itertools.count()

    def __init__(self, function: Callable[[Tensor], None]) -> None:
        self._function = function
        self._ticket = torch.tensor(number := next(self._tickets))
        self._by_ticket[number] = self

    def __call__(self, values: Tensor) -> None:
        call_back(values, self._ticket)

    @classmethod
    def answer(cls, values: Tensor, ticket: Tensor) -> None:
        cls._by_ticket[int(ticket)]._function(values)


_operations = torch.library.Library("paceline", "DEF")
_operations.define("call_back(Tensor(a!) values, Tensor(b!) ticket) -> ()")
_operations.impl("call_back", Callback.answer, "CompositeExplicitAutograd")
_operations.impl("call_back", lambda *_: None, "Meta")
call_back = torch.ops.paceline.call_back.default
CALL_BACK_POINTER = "aoti_torch_cpu_call_back"  # which a library that calls back has

_running: ContextVar["CompiledLibrary"] = ContextVar("library")


class CompiledLibrary:
    """A library that AOTInductor built. Each call passes it the inputs, and then `state`.

    It is called through its C interface, since torch's own runner holds the GIL and stalls gRPC.
    """

    def __init__(self, path: Path, state: list[Tensor], outputs: int) -> None:
        self._library, self._model = ctypes.CDLL(str(path)), ctypes.c_void_p()
        self._state, self._outputs = state, (ctypes.c_void_p * outputs)()
        self._error: BaseException | None = None  # of a callback; it cannot pass through C
        with contextlib.suppress(ValueError):  # if it never calls back
            pointer = ctypes.c_void_p.in_dll(self._library, CALL_BACK_POINTER)
            pointer.value = ctypes.cast(_ANSWER, ctypes.c_void_p).value
        _check(self._library.AOTInductorModelCreate(ctypes.byref(self._model), None))
        weakref.finalize(self, self._library.AOTInductorModelDelete, self._model).atexit = False
        # Freeing a tensor's last handle takes the GIL, so the library never holds the last.
        weakref.finalize(self, _take_handles, _new_handles(state)).atexit = False

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        held, capsules = _new_handles(inputs), _new_handles(inputs + self._state)
        handles = array.array("Q", map(_pointer_in, capsules, itertools.repeat(None)))
        first = ctypes.c_void_p(handles.buffer_info()[0])  # the library frees them all
        _running.set(self)
        status = self._library.AOTInductorModelRun(self._model, first, self._outputs)
        _take_handles(held)
        if self._error:
            raise self._error
        _check(status)
        return _take_handles([_capsule_of(handle, None, None) for handle in self._outputs])

    @staticmethod
    def answer(values: int, ticket: int, _results: None) -> int:
        """A `Callback`'s call from the library that this thread runs, which lends its handles."""
        self, handles = _running.get(), [ctypes.c_void_p(), ctypes.c_void_p()]
        try:
            for lent, own in zip((values, ticket), handles, strict=True):
                self._library.aoti_torch_new_tensor_handle(ctypes.c_void_p(lent), ctypes.byref(own))
            Callback.answer(*_take_handles([_capsule_of(own, None, None) for own in handles]))
        except BaseException as error:
            self._error = error
            return 1
        return 0


_ANSWER = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)(CompiledLibrary.answer)


def _check(status: int) -> None:
    if status:
        raise RuntimeError("the compiled update has failed; the learner's log says why")
