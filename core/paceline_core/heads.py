"""How a network's output [B, outputs] becomes a greedy action: [B, A], or an index [B].

Several choices at once come as [B, D, options], and give [B, D].
The bounds of a Box lie at -1 and 1. Only `gaussian` goes past them, to be clipped for the env.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from paceline_core.policy_spec import HeadName
from paceline_core.spaces import MASK

# Its exponential is exactly 0. Unlike minus infinity, it gives no NaN when multiplied by that.
MASKED = -1e30


def masked(out: Tensor, obs: Mapping[str, Tensor]) -> Tensor:
    """Logits or values [B, options], with `MASKED` for those that `obs` does not allow."""
    return out.where(obs[MASK], MASKED) if MASK in obs else out


def _mean(out: Tensor) -> Tensor:
    return out.chunk(2, dim=1)[0]


def _squashed_mean(out: Tensor) -> Tensor:
    return _mean(out).tanh()


def _highest(out: Tensor) -> Tensor:
    return out.argmax(dim=-1)


GREEDY: dict[HeadName, Callable[[Tensor], Tensor]] = {
    "gaussian": _mean,
    "squashed_gaussian": _squashed_mean,
    "deterministic": torch.tanh,
    "categorical": _highest,
    "q_values": _highest,
}
