"""Traces one call of a torch function, and repeats its operations in numpy."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline_core.spaces.columns import Array, Columns, take
from paceline_core.torch_internals import Tracer, op_name

Function = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
Step = Callable[[], object]

# numpy's BLAS would take all cores for a product that is larger.
_MOST_PRODUCTS, _MOST_WEIGHTS = 1 << 18, 1 << 13


class TracedInNumpy(Tracer):
    """Runs a function of tensors as numpy calls on fixed buffers: a third of the cost, if small.

    The function must do the same at every call. It may read weights that change only in place.
    It must treat each row by itself, since a batch of another size than the first is padded.
    torch runs it instead if an operation is not in `_STEPS`.
    """

    def __init__(self, function: Function, usable: bool = True) -> None:
        super().__init__()
        self.usable = usable
        self._function = function
        self._inputs: Columns = {}
        self._outputs: Columns = {}
        self._steps: list[Step] = []
        self._by_size: dict[int, TracedInNumpy] = {}  # by their rows, a power of two

    def __call__(self, columns: Columns) -> Columns:
        if self.usable and not self._inputs:
            self._record({name: column.copy() for name, column in columns.items()})
        if not self.usable:
            return {name: _array(each) for name, each in self._in_torch(columns).items()}
        if not self._take(columns):
            return self._padded(columns)
        if self._steps:
            _run(self._steps)
        return {name: buffer.copy() for name, buffer in self._outputs.items()}

    def trace(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = op_name(op)
        if op.is_view or name in ("scalar_tensor", "view"):
            return  # the result lies in a buffer, or is a constant
        if name in _STEPS and not kwargs.keys() - {"dtype", "memory_format"}:
            self._steps += _STEPS[name](_array(result), *map(_array, args))
        else:
            self.usable = False

    def _record(self, inputs: Columns) -> None:
        self._inputs = inputs
        with self:
            outputs = self._in_torch(inputs)
        self._outputs = {name: _array(tensor) for name, tensor in outputs.items()}

    def _padded(self, columns: Columns) -> Columns:
        """Agents come and go, so batches have many sizes. A few traces serve them all."""
        rows = len(next(iter(columns.values())))
        size = 1 << max(3, (rows - 1).bit_length())
        if (other := self._by_size.get(size)) is None:
            other = self._by_size[size] = TracedInNumpy(self._function)
            other._record(take(columns, np.arange(size) % rows))
        if not other.usable:
            return other(columns)
        for name, buffer in other._inputs.items():
            buffer[:rows] = columns[name]
        _run(other._steps)
        return {name: buffer[:rows].copy() for name, buffer in other._outputs.items()}

    def _take(self, columns: Columns) -> bool:
        for name, buffer in self._inputs.items():
            if buffer.shape != columns[name].shape:
                return False
            buffer[...] = columns[name]
        return True

    @torch.inference_mode(False)  # in which a copy may pass for a view
    @torch.no_grad()
    def _in_torch(self, columns: Columns) -> Mapping[str, Tensor]:
        return self._function({name: torch.from_numpy(each) for name, each in columns.items()})


@np.errstate(all="ignore")  # as torch is
def _run(steps: list[Step]) -> None:
    for step in steps:
        step()


def _array(value: Any) -> Any:
    """A tensor as an array that shares its memory and keeps it alive. Other values pass."""
    if isinstance(value, list | tuple):
        return [_array(each) for each in value]
    return value.detach().numpy() if isinstance(value, Tensor) else value


def _ufunc(function: np.ufunc) -> Callable[..., list[Step]]:
    return lambda out, *args: [partial(function, *args, out)]


def _copy(out: Array, source: Array) -> list[Step]:
    return [partial(np.copyto, out, source, "unsafe")]


def _product(out: Array, left: Array, right: Array) -> list[Step]:
    if right.size <= _MOST_WEIGHTS and len(left) * right.size <= _MOST_PRODUCTS:
        return [partial(np.dot, left, right, out)]
    return [partial(torch.mm, *map(torch.from_numpy, (left, right)), out=torch.from_numpy(out))]


def _products(out: Array, left: Array, right: Array) -> list[Step]:
    """Of stacks of matrices. Residual networks, which alone have any, put the weights first."""
    if left[0].size <= _MOST_WEIGHTS and left.size * right.shape[-1] <= _MOST_PRODUCTS:
        return [partial(np.matmul, left, right, out)]
    return [partial(torch.bmm, *map(torch.from_numpy, (left, right)), out=torch.from_numpy(out))]


def _clamp(out: Array, values: Array, low: Any, high: Any) -> list[Step]:
    return [partial(np.maximum, values, low, out=out), partial(np.minimum, out, high, out=out)]


def _addcmul(out: Array, term: Array, left: Array, right: Array) -> list[Step]:
    return [partial(np.multiply, left, right, out), partial(np.add, out, term, out)]


def _where(out: Array, condition: Array, values: Array, others: Array) -> list[Step]:
    return [*_copy(out, others), partial(np.copyto, out, values, where=condition)]


def _mean(out: Array, values: Array, axes: list[int], keep: bool = False) -> list[Step]:
    return [partial(values.mean, tuple(axes), None, out, keep)]


def _elu(out: Array, values: Array) -> list[Step]:
    zero, below = np.zeros_like(out), np.empty_like(out)
    return [
        partial(np.minimum, values, zero, out=below),
        partial(np.expm1, below, below),
        partial(np.maximum, values, below, out=out),  # since exp(x) - 1 is never less than x
    ]


def _silu(out: Array, values: Array) -> list[Step]:
    one, divisor = np.ones_like(out), np.empty_like(out)
    return [
        partial(np.negative, values, divisor),
        partial(np.exp, divisor, divisor),
        partial(np.add, divisor, one, divisor),
        partial(np.divide, values, divisor, out),
    ]


def _layer_norm(
    results: list[Array], values: Array, _shape: object, gain: Array, bias: Array, eps: float
) -> list[Step]:
    """Of [B, size]. A product takes a mean in a third of the time that `np.mean` does."""
    out, mean, std = results
    average, squares = np.full((len(gain), 1), 1 / len(gain), out.dtype), np.empty_like(out)
    return [
        *_product(mean, values, average),
        partial(np.subtract, values, mean, out),
        partial(np.square, out, squares),
        *_product(std, squares, average),
        partial(np.add, std, np.full_like(std, eps), std),
        partial(np.sqrt, std, std),
        partial(np.divide, out, std, out),
        *_addcmul(out, bias, out, gain),
    ]


# By torch's name, the calls that fill `out` from an operation's arguments.
_STEPS: dict[str, Callable[..., list[Step]]] = {
    "add": _ufunc(np.add),
    "sub": _ufunc(np.subtract),
    "mul": _ufunc(np.multiply),
    "sqrt": _ufunc(np.sqrt),
    "div": _ufunc(np.divide),
    "eq": _ufunc(np.equal),
    "tanh": _ufunc(np.tanh),
    "to": _copy,
    "clone": _copy,
    "mm": _product,
    "bmm": _products,
    "clamp": _clamp,
    "addcmul": _addcmul,
    "where": _where,
    "elu": _elu,
    "silu": _silu,
    "native_layer_norm": _layer_norm,
    "relu": lambda out, values: [partial(np.maximum, values, np.zeros_like(out), out=out)],
    "cat": lambda out, parts, axis=0: [partial(np.concatenate, parts, axis, out)],
    "mean": _mean,
    "argmax": lambda out, values, axis: [partial(values.argmax, axis, out)],
    "index_select": lambda out, values, axis, index: [partial(values.take, index, axis, out)],
}
