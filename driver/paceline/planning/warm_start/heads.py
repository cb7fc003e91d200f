"""Fits a policy's last layer to another algorithm's head, with the same greedy actions."""

import math

import numpy as np

from paceline_core.policy.spec import HeadName, PolicySpec
from paceline_core.spaces.columns import Array, Columns

_LOG_STD = math.log(0.1)  # TD3's usual noise, and near the spread that SAC's temperature aims for

_SQUASHED: tuple[HeadName, ...] = ("deterministic", "squashed_gaussian")
_OF_SQUASHED = "sac, td3, ddpg, apex_ddpg, iql, td3_bc and bc"
_OF_GAUSSIAN = "ppo, a2c, appo, impala, and bc with squash_actions=false"
# For each head: those that it can become, and the algorithms that have them.
_SUCCESSORS: dict[HeadName, tuple[tuple[HeadName, ...], str]] = {
    "deterministic": (_SQUASHED, _OF_SQUASHED),
    "squashed_gaussian": (_SQUASHED, _OF_SQUASHED),
    "gaussian": (("gaussian",), _OF_GAUSSIAN),
    "categorical": (("categorical", "q_values"), "all algorithms that take its actions"),
    # Action values are often so close that, as logits, they would draw almost at random.
    "q_values": (("q_values",), "dqn, apex_dqn and pqn"),
    "mixed": (("mixed",), "ppo, a2c, appo and impala"),
}


def why_head_differs(earlier: HeadName, wanted: HeadName) -> str | None:
    """Why the one cannot become the other, and what would work."""
    heads, algorithms = _SUCCESSORS[earlier]
    if wanted in heads:
        return None
    why = f"its algorithm has a {earlier} head, and this one a {wanted} one; it suits {algorithms}"
    if wanted == "gaussian":
        why += "; this one can start from bc with squash_actions=false"
    return why


def with_head(weights: Columns, earlier: PolicySpec, wanted: PolicySpec) -> Columns:
    """The weights of a policy for `earlier`, as those of one for `wanted`."""
    if earlier.head == wanted.head:
        return weights
    last = len(earlier.hidden_sizes)
    weight, bias = f"network.weights.{last}", f"network.biases.{last}"
    return weights | {
        weight: _outputs_for(wanted, weights[weight], log_std=0),
        bias: _outputs_for(wanted, weights[bias], log_std=_LOG_STD),
    }


def _outputs_for(wanted: PolicySpec, layer: Array, log_std: float) -> Array:
    """A weight or a bias, [inputs or 1, outputs], with the outputs that `wanted` reads."""
    preferences = layer[:, : wanted.spaces.action.size]  # means or logits
    if wanted.head == "squashed_gaussian":
        return np.hstack([preferences, np.full_like(preferences, log_std)])
    state_value = np.zeros_like(layer[:, : int(wanted.dueling)])
    return np.hstack([state_value, preferences]).repeat(wanted.num_quantiles, axis=1)
