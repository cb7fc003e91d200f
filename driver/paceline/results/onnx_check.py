"""Plays made-up episodes through an exported file and through the live policy, side by side."""

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from paceline.results.onnx_distribution import parameters_in
from paceline.results.onnx_graph import STATE_IN, STATE_OUT, Signature
from paceline_core.errors import RunError
from paceline_core.policy.actions import ByChoice, Part
from paceline_core.policy.history import History
from paceline_core.policy.policy import Policy
from paceline_core.spaces.codec import MASK, Spaces
from paceline_core.spaces.columns import Array, Columns, allocate
from paceline_core.spaces.leaves import Box, Leaf

_STEPS = 8
_BATCHES = (1, 31)
_TOLERANCE = 1e-3  # of an axis scaled to [-1, 1], or of a choice's score
_WIDEST = 1e4  # a bound beyond this stands for none


def check_against(policy: Policy, signature: Signature, data: bytes) -> int:
    """Returns how many observations it tried. Raises `RunError` if an action differs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    rng, steps = np.random.default_rng(0), _STEPS + policy.spec.frame_stack
    try:
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
        agreed = all(_agrees(policy, signature, session, rng, rows, steps) for rows in _BATCHES)
    except Exception as error:  # onnxruntime's share no base class
        raise RunError(f"onnxruntime cannot run the exported policy: {error}") from error
    if not agreed:
        advice = "if it has your own encoder, that must not draw random numbers or keep state"
        raise RunError(f"the exported policy acts differently, so it was not written; {advice}")
    return steps * sum(_BATCHES)


def _agrees(
    policy: Policy,
    signature: Signature,
    session: onnxruntime.InferenceSession,
    rng: np.random.Generator,
    rows: int,
    steps: int,
) -> bool:
    history, feed = History(policy.spec, rows), allocate(signature.inputs, rows)
    seen: Columns = {}

    def act(stacked: Columns) -> Columns:
        seen.update(stacked)
        return policy.act(stacked)

    for step in range(steps):
        obs, first = _observations(policy, rng, rows), (rng.random(rows) < 1 / steps) | (step == 0)
        wanted = history.choose(act, obs, first)
        feed |= {name: obs[leaf] for leaf, name in signature.leaf_inputs.items()}
        if policy.spec.spaces.mask_source == "info":
            feed[MASK][:] = obs[MASK]
        if signature.state:
            feed[STATE_IN][first] = 0
        out = dict(zip(signature.outputs, session.run(None, feed), strict=True))
        if signature.state:
            feed[STATE_IN] = out[STATE_OUT]
        if not _acts_alike(policy, signature, seen, out, wanted):
            return False
    return True


@torch.inference_mode()
def _acts_alike(
    policy: Policy, signature: Signature, obs: Columns, found: Columns, wanted: Columns
) -> bool:
    out, _ = policy.outputs({name: torch.tensor(column) for name, column in obs.items()})
    for name, values in (parameters_in(policy, out) if signature.parameters else {}).items():
        if not np.allclose(found[name], values.numpy(), _TOLERANCE, _TOLERANCE):
            return False
    return all(
        _near(part, out, found[name], wanted[name]) for name, part in policy.actions.parts.items()
    )


def _near(part: Part, out: Tensor, found: Array, wanted: Array) -> bool:
    """Rounding may decide between two choices whose scores are all but equal."""
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return False
    found = found.view(wanted.dtype)  # onnxruntime's uint64 is a twin that torch does not know
    ours, theirs = (part.mapping.from_env(torch.tensor(each)) for each in (wanted, found))
    if not isinstance(part.leaf, Box):
        scores = ByChoice(part.leaf.sizes)(out[:, part.outputs])
        ours, theirs = (scores.gather(-1, each.view(len(out), -1, 1)) for each in (ours, theirs))
        return torch.allclose(theirs, ours, rtol=_TOLERANCE / 100, atol=_TOLERANCE / 100)
    near = torch.isclose(theirs, ours, rtol=_TOLERANCE, atol=_TOLERANCE).numpy()
    neighbours = np.nextafter(wanted, found) == found  # in a dtype that is coarser than that
    return bool(np.isfinite(found).all() and (near.ravel() | neighbours.ravel()).all())


def _observations(policy: Policy, rng: np.random.Generator, rows: int) -> Columns:
    """Members of the space; but where there is a filter, spread as in training."""
    spaces, standardiser = policy.spec.spaces, policy.features.filter
    obs = {name: _sample_leaf(leaf, rng, rows) for name, leaf in spaces.observation.leaves.items()}
    if standardiser is not None:
        mean, std = standardiser.mean.numpy(), standardiser.std.numpy()
        sizes, drawn = policy.spec.filtered_leaves, rng.normal(mean, std, (rows, len(mean)))
        parts = np.split(drawn, np.cumsum([*sizes.values()]), axis=1)
        for name, part in zip(sizes, parts, strict=False):
            if obs[name].dtype.kind == "f":
                obs[name][:] = part.reshape(obs[name].shape)
    return _with_masks(spaces, obs, rng, rows) if spaces.mask_source else obs


def _sample_leaf(leaf: Leaf, rng: np.random.Generator, rows: int) -> Array:
    if not isinstance(leaf, Box):
        drawn = rng.integers(leaf.sizes, size=(rows, len(leaf.sizes))) + leaf.starts
        return drawn.astype(leaf.dtype).reshape(rows, *leaf.shape)
    low, high = leaf.bounds()
    middle = np.clip(0, low, high)
    low = np.where(low < middle - _WIDEST, middle - 3, low)
    high = np.where(high > middle + _WIDEST, middle + 3, high)
    values = rng.uniform(low, high, (rows, leaf.size))
    values = values if leaf.dtype.startswith("float") else values.round()
    return values.astype(leaf.dtype).reshape(rows, *leaf.shape)


def _with_masks(spaces: Spaces, obs: Columns, rng: np.random.Generator, rows: int) -> Columns:
    """Random ones, which leave each choice an option."""
    sizes = spaces.action.choice_sizes
    masks = rng.random((rows, sum(sizes))) < 0.5
    kept = np.cumsum([0, *sizes[:-1]]) + rng.integers(sizes, size=(rows, len(sizes)))
    np.put_along_axis(masks, kept, True, axis=1)
    start = 0
    for leaves, options in spaces.mask_pieces if spaces.mask_source == "obs" else []:
        if not leaves:
            masks[:, start : (start := start + options)] = True
        for name in leaves:
            part = masks[:, start : (start := start + obs[name][0].size)]
            obs[name][:] = part.reshape(obs[name].shape)
    return obs | {MASK: masks}
