"""Holds code to CUDA's rules on a CPU. A tensor is "on the GPU" if its storage is marked so.

It raises where devices are mixed, where numpy is given a GPU's memory, and where an update or a
status poll would wait for the device. Its graphs replay operations on fixed memory, as CUDA's do.
"""

import contextlib
import os
import threading
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from paceline_core.rpc.transport import LOOPBACK
from paceline_core.torch_internals import Tracer, call_back, gloo_group
from paceline_learner.algorithms import CLASSES
from paceline_learner.learner import Learner

GPU = torch.device("cuda", 0)
WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}
WAITS |= {"masked_select", "unique", "one_hot", "multinomial"}
CROSSINGS = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
_here = threading.local()


class BrokenRuleError(AssertionError):
    pass


def is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_gpu")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _marked(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().on_gpu = True
    return result


def _wait(what):
    if place := getattr(_here, "must_not_wait", None):
        raise BrokenRuleError(f"{what} waits for the GPU, in {place}")


class Rules(TorchFunctionMode):
    def __torch_function__(self, func, _types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "_parse_to":
            return func(*args, **kwargs)
        if func is call_back:  # whose ticket is on the CPU, and stays the same
            if not is_on_gpu(args[0]):
                raise BrokenRuleError("NCCL is given a tensor of the CPU")
            return func(*args)
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu"):
            return self._moved(args[0], *(["cpu"] if name == "cpu" else args[1:]), **kwargs)
        given = _tensors((args, kwargs))
        there = [each for each in given if is_on_gpu(each)]
        if (device := kwargs.get("device")) is not None:
            if torch.device(device).type != "cuda":
                return func(*args, **kwargs)
            if name in ("tensor", "as_tensor"):
                _wait("a copy from Python")
            return _marked(func(*args, **kwargs | {"device": "cpu"}))
        if not there:
            return func(*args, **kwargs)
        if func == Tensor.device.__get__:
            return GPU
        if name in ("numpy", "__array__"):
            raise BrokenRuleError("numpy is given a tensor on the GPU")
        is_mask = any(each.dtype == torch.bool for each in given[1:])
        if name in WAITS or (name == "__getitem__" and is_mask):
            _wait(name)
        # A scalar on the CPU may join in, but a graph would keep its first value for ever.
        strict = getattr(_here, "must_not_wait", None)
        here = [each for each in given if not is_on_gpu(each) and (each.ndim or strict)]
        if here and (strict or name not in CROSSINGS):
            raise BrokenRuleError(f"{name} mixes tensors of the CPU and the GPU")
        result = func(*args, **kwargs)
        return result if name == "copy_" else _marked(result)

    def _moved(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        if (crosses := to_gpu != is_on_gpu(tensor)) and not non_blocking:
            _wait("a blocking copy")
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        return _marked(result) if to_gpu else result


class Graph(Tracer):
    """Its capture leaves every tensor as it was."""

    replays = 0

    def __init__(self):
        super().__init__()
        self._calls, self._undo = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for value, formal in zip(args, op._schema.arguments, strict=False):
            if formal.alias_info and formal.alias_info.is_write:
                self._undo += [(each, each.clone()) for each in _tensors(value)]
        return super().__torch_dispatch__(op, types, args, kwargs)

    def __exit__(self, *error):
        super().__exit__(*error)
        with torch._C.DisableTorchFunction():
            for tensor, before in reversed(self._undo):
                tensor.data.copy_(before)

    def trace(self, op, args, kwargs, result):
        if not op.is_view:
            self._calls.append((op, args, kwargs, _tensors(result)))

    def replay(self):
        Graph.replays += 1
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for op, args, kwargs, results in self._calls:
                # A CPU's LSTM keeps what its gradients need only while they are enabled.
                with torch.set_grad_enabled("rnn_layer." in str(op) and len(results) == 4):
                    found = _tensors(op(*args, **kwargs))
                for result, again in zip(results, found, strict=True):
                    result.data.copy_(again)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.given = torch.device(device)
        return made

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self.given


class Nccl:
    """gloo, which finishes each collective at once."""

    def __init__(self, *arguments):
        self._gloo = gloo_group(*arguments, LOOPBACK)

    def allreduce(self, tensors):
        return self._gloo.allreduce(tensors)

    def broadcast(self, tensors):
        if not all(map(is_on_gpu, tensors)):
            raise BrokenRuleError("NCCL is given a tensor of the CPU")
        return self._gloo.broadcast(tensors)

    def abort(self):
        pass


def _stream(*_):
    """Its work is never done until someone waits for it."""
    event = SimpleNamespace(query=lambda: False, synchronize=lambda: _wait("an event"))
    return mock.Mock(record_event=lambda: event)


def _never_waiting(method):
    def call(*arguments):
        _here.must_not_wait = method.__qualname__
        try:
            return method(*arguments)
        finally:
            _here.must_not_wait = None

    return call


@contextlib.contextmanager
def pretend_gpu(count=1):
    """For this thread and those that start within it, and so for a run under `num_workers: 0`."""
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "set_device": lambda _: None,
        "memory_reserved": lambda _: 1,
        "current_stream": _stream,
        "Stream": _stream,
        "stream": contextlib.nullcontext,
        "CUDAGraph": Graph,
        "graph": lambda graph, **_: graph,
    }

    def run(thread, run=threading.Thread.run):
        with Rules():
            run(thread)

    watched = [(each, "update") for each in CLASSES.values()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.object(torch, "Generator", Generator))
        stack.enter_context(mock.patch.object(threading.Thread, "run", run))
        for owner, name in [*watched, (Learner, "_status")]:
            stack.enter_context(
                mock.patch.object(owner, name, _never_waiting(getattr(owner, name)))
            )
        stack.enter_context(mock.patch.object(Tensor, "record_stream"))
        stack.enter_context(mock.patch("paceline_learner.parallel.group.nccl_group", Nccl))
        stack.enter_context(mock.patch.dict(os.environ))  # of which NCCL takes its settings
        stack.enter_context(Rules())
        stack.callback(setattr, torch.backends.cuda.matmul, "allow_tf32", False)
        yield
