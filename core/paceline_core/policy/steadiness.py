"""Checks that an encoder gives the same features in training as in acting, as on-policy needs."""

import contextlib

import numpy as np
import torch
from torch import Tensor

from paceline_core.policy.networks.features import Features
from paceline_core.policy.spec import PolicySpec
from paceline_core.spaces.leaves import Box, Leaf
from paceline_core.torch_internals import BatchNorm

_ROWS = 8
_TOLERANCE = 0.01  # of the largest feature; far above what rounding does
_INSTEAD_OF_BATCHES = "use LayerNorm or GroupNorm, or observation_filter=MeanStdFilter"


def why_unsteady(features: Features, spec: PolicySpec) -> str | None:
    """Why the features would differ, and what to use instead; or None.

    `features` must be new and have no memory. The check changes them, so do not use them again.
    """
    for name, part in features.encoder.named_modules():
        # By its class, since a layer that starts at zero may hide it until training has begun.
        if isinstance(part, BatchNorm) and (part.training or not part.track_running_stats):
            where = name.removeprefix("module").removeprefix(".")
            what = f"{type(part).__name__} {where}".rstrip()
            return f"its {what} depends on the batch; {_INSTEAD_OF_BATCHES}"
    rng, leading = np.random.default_rng(0), (_ROWS, spec.frame_stack)[: 1 + (spec.frame_stack > 1)]
    obs = {
        name: _random_values(leaf, leading, rng)
        for name, leaf in spec.spaces.observation.leaves.items()
    }
    # An encoder may well fail on observations that its env would never give.
    with torch.no_grad(), torch.random.fork_rng(devices=[]), contextlib.suppress(Exception):
        before, trained_on = torch.get_rng_state(), features(obs)
        if not torch.equal(before, torch.get_rng_state()):
            return "it draws random numbers, as dropout does; leave that out, or use LayerNorm"
        acted_on = features.eval()({name: leaf[:2] for name, leaf in obs.items()})
        if (trained_on[:2] - acted_on).abs().max() > _TOLERANCE * acted_on.abs().max():
            cause = "its features depend on the batch, on chance or on `self.training`"
            return f"{cause}; {_INSTEAD_OF_BATCHES}"
    return None


def _random_values(leaf: Leaf, leading: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    """Within the leaf's bounds, and of a moderate size."""
    low, high = leaf.bounds()
    low, high = np.clip(-255, low, high), np.clip(255, low, high)
    whole = not (isinstance(leaf, Box) and leaf.dtype.startswith("float"))
    values = rng.uniform(low, high, (*leading, len(low)))
    values = (values.round() if whole else values).astype(leaf.dtype)
    return torch.from_numpy(values.reshape(*leading, *leaf.shape))
