"""Builds a library from a recorded function, with AOTInductor and the machine's C++ compiler.

Only a build process (`libraries.py`) imports this, since it takes many seconds and much memory.
It is the one file beside `paceline_core/torch_internals.py` that uses torch's private names. Keep
all of the builder here: the cache's key holds a hash of this file, and of no other.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor
from torch._higher_order_ops.scan import scan_op
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from paceline_core.torch_internals import CALL_BACK_POINTER, call_back

Tensors = Sequence[Tensor]

_NARROW = 4  # BLAS is up to ten times slower than a plain loop on an axis this short
_LEAST_NUMBERS_FOR_THREADS = 1 << 16
# Each shortens the build, and costs functions this small no speed.
_OPTIONS = {
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.enable_line_tables": False,
    "compile_threads": 1,
    "pattern_matcher": False,
    "reorder_for_peak_memory": False,
    "size_asserts": False,
}
# Where the compiler expects a function's declaration, this defines a pointer that the loader sets.
_CALL_BACK = (
    f'__attribute__((visibility("default"))) AOTITorchError (*{CALL_BACK_POINTER})'
    "(AtenTensorHandle, AtenTensorHandle, void*) = nullptr"
)


def build(program: dict[str, Any], most_threads: int, library: Path) -> None:
    """`program` is a `Recording`'s. The library takes its inputs, and then its state."""
    examples = tuple(
        torch.empty_strided(shape, strides, dtype=getattr(torch, dtype["torch"]))
        for _, dtype, shape, strides in program["sources"]
    )
    graph = make_fx(lambda *sources: replay(program, sources), tracing_mode="fake")(*examples)
    torch.set_num_threads(most_threads)  # with one to a core, loops take the learner's own number
    options = {
        "aot_inductor.output_path": str(library),
        "aot_inductor.custom_ops_to_c_shims": {call_back: [_CALL_BACK]},
        "cpp.min_chunk_size": _LEAST_NUMBERS_FOR_THREADS // most_threads,
    }
    torch._inductor.aot_compile(graph, examples, options=_OPTIONS | options)


def replay(program: dict[str, Any], sources: Tensors) -> tuple[Tensor, ...]:
    """Makes the recorded calls again, in the forms that compile best."""
    tensors = {number: each for (number, *_), each in zip(program["sources"], sources, strict=True)}

    def real(value: Any) -> Any:
        match value:
            case {"tensor": number}:
                return tensors[number]
            case {"torch": name}:
                return getattr(torch, name)
            case list():
                return [real(each) for each in value]
        return value

    for name, args, kwargs, numbers in program["calls"]:
        op = _PLAIN_FORMS.get(name) or operator.attrgetter(name)(torch.ops)
        result = op(*real(args), **{key: real(value) for key, value in kwargs.items()})
        results = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        # An LSTM gives what its gradients need only if there are to be any.
        tensors.update(zip(numbers, results, strict=op is not _lstm))
    return tuple(real(program["outputs"]))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """[..., M, K] and [..., K, N] -> [..., M, N]. Narrow ones fuse with their neighbours."""
    if (inner := left.shape[-1]) <= _NARROW:
        rows = _laid_out(right).split(1, dim=-2)
        terms = (left[..., k : k + 1] * rows[k] for k in range(inner))
        total: Tensor = functools.reduce(torch.add, terms)
        return total.contiguous()
    if right.shape[-1] > _NARROW:
        return left @ right
    if left.stride(-1) == 1:
        columns = _laid_out(right.mT).split(1, dim=-2)
        return torch.stack([(left * column).sum(dim=-1) for column in columns], dim=-1)
    return (right.mT.contiguous() @ left.mT).mT.contiguous()


def _laid_out(matrix: Tensor) -> Tensor:
    """Row by row in memory. The compiler would see through `contiguous`, and not vectorise."""
    return matrix if matrix.is_contiguous() else torch.stack(matrix.unbind(dim=-2), dim=-2)


def _adam(
    weights: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    _largest_squares: Tensors,
    steps: Tensors,
    *,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    found_inf: Tensor,
    grad_scale: Tensor | None = None,
    **_unused: Any,
) -> None:
    """On the wholes that the moments are views of. All have had the same number of steps."""
    mean, square = _whole(means), _whole(squares)
    kept, step = 1 - found_inf, _whole(steps)[0].clamp(min=1)
    first, second = (-(step * math.log(beta)).expm1() for beta in (beta1, beta2))
    scale = kept if grad_scale is None else 1 / grad_scale
    # Stacked, these are worked out once. Otherwise that would be done for every weight.
    numbers = torch.stack([kept, scale, kept * lr / first, second.rsqrt()])
    kept, scale, rate, correction = numbers.unbind()
    gradient = (scale * torch.cat([each.flatten() for each in gradients])).where(kept > 0, 0)
    mean.add_((1 - beta1) * kept * (gradient - mean))
    square.add_((1 - beta2) * kept * (gradient * gradient - square))
    change = rate * mean / (square.sqrt() * correction + eps)
    for weight, own in zip(weights, change.split([w.numel() for w in weights]), strict=True):
        weight.sub_(own.view_as(weight))


def _count_steps(steps: Tensors, counted: Tensors) -> None:
    _whole(steps).add_(counted[0])


def _whole(views: Tensors) -> Tensor:
    whole = views[0]._base
    if not all(each.is_contiguous() for each in views):
        raise ValueError("some of an optimiser's parameters are not contiguous")
    if whole is None or whole.numel() != sum(each.numel() for each in views):
        raise ValueError("some of an optimiser's parameters have no gradient")
    return whole


def _batch_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """torch's own form does not say that it changes the running statistics, and is slow."""
    shape, axes = [-1] + [1] * (x.ndim - 2), [0, *range(2, x.ndim)]
    if not training or scale is None or shift is None:
        arguments = x, scale, shift, running_mean, running_variance, training, momentum, eps
        return torch.native_batch_norm(*arguments)
    mean, count = x.mean(axes), x.numel() // x.shape[1]
    variance = (centred := x - mean.view(shape)).square().mean(axes)
    if running_mean is not None and running_variance is not None:
        running_mean.add_(momentum * (mean - running_mean))
        running_variance.add_(momentum * (variance * count / (count - 1) - running_variance))
    inverse_std = (variance + eps).rsqrt()
    return centred * (inverse_std * scale).view(shape) + shift.view(shape), mean, inverse_std


def _batch_norm_gradients(*arguments: Any) -> list[Tensor]:
    """Only those that the last argument asks for. Traced, torch would give one more."""
    gradients = torch.ops.aten.native_batch_norm_backward(*arguments)
    return list(itertools.compress(gradients, arguments[-1]))


def _lstm(
    x: Tensor, w_x: Tensor, w_h: Tensor, b_x: Tensor, b_h: Tensor, h: Tensor, c: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    """`x` is [T, B, inputs]. The compiler has no backward pass for torch's own form.

    The steps stay a loop, since unrolled they would take minutes to build.
    """

    def step(h: Tensor, c: Tensor, given: Tensor, w_h: Tensor) -> list[Tensor]:
        enter, stay, value, leave = (given + h @ w_h).chunk(4, dim=1)
        enter, stay, value, leave = enter.sigmoid(), stay.sigmoid(), value.tanh(), leave.sigmoid()
        after = stay * c + enter * value
        out = leave * (shown := after.tanh())
        # How each gate's input moves the cell, or for the last the output; and the cell's two ways.
        slopes = value * enter * (1 - enter), c * stay * (1 - stay), enter * (1 - value * value)
        ways = out * (1 - leave), stay, leave * (1 - shown * shown)
        return [out, after, out.clone(), torch.stack([*slopes, *ways], dim=1)]

    given = (_product(x.flatten(0, 1), w_x.T) + (b_x + b_h)).unflatten(0, x.shape[:2])
    h, c, out, slopes = scan_op(step, [h.clone(), c.clone()], [given], (w_h.T.contiguous(),))
    return out, h, c, slopes


def _lstm_gradients(x: Tensor, w_x: Tensor, w_h: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """Of a loss that depends on the outputs alone, and not on the last state."""
    _, _, h, c, out, _, _, d_out, *_, slopes = others

    def step(d_h: Tensor, d_c: Tensor, d_out: Tensor, slopes: Tensor, w_h: Tensor) -> list[Tensor]:
        enter, stay, value, leave, to_next, to_out = slopes.unbind(dim=1)
        d_h = d_h + d_out
        d_c = d_c + d_h * to_out
        d_gates = torch.cat([d_c * enter, d_c * stay, d_c * value, d_h * leave], dim=1)
        return [d_gates @ w_h, d_c * to_next, d_gates]

    last = [torch.zeros_like(h), torch.zeros_like(c)]
    d_h, d_c, d_gates = scan_op(step, last, [d_out.flip(0), slopes.flip(0)], (w_h,))
    d_gates, before = d_gates.flip(0).flatten(0, 1), torch.cat([h[None], out[:-1]])
    d_x, d_bias = _product(d_gates, w_x).view_as(x), d_gates.sum(dim=0)
    d_w_x, d_w_h = (_product(d_gates.T, each.flatten(0, 1)) for each in (x, before))
    return d_x, d_w_x, d_w_h, d_bias, d_bias, d_h, d_c


def _lerp_each(tensors: Tensors, ends: Tensors, shares: Tensors) -> None:
    for tensor, end, share in zip(tensors, ends, shares, strict=True):
        tensor.add_(share * (end - tensor))


_PLAIN_FORMS: dict[str, Callable[..., Any]] = {
    # Traced, a convolution may lay its result out otherwise than the real one did.
    "aten.view.default": torch.reshape,
    "aten._unsafe_view.default": torch.reshape,
    "aten.mm.default": _product,
    "aten.bmm.default": _product,
    "aten.native_batch_norm.default": _batch_norm,
    "aten.native_batch_norm_backward.default": _batch_norm_gradients,
    "aten.mkldnn_rnn_layer.default": _lstm,
    "aten.mkldnn_rnn_layer_backward.default": _lstm_gradients,
    "aten._fused_adam_.tensor_lr": _adam,
    "aten._foreach_add_.List": _count_steps,
    "aten._foreach_lerp_.List": _lerp_each,
    "aten._foreach_norm.Scalar": lambda tensors: [each.norm() for each in tensors],
}
