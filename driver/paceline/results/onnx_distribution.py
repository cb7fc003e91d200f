"""The outputs that hold a distribution's parameters, one set for each leaf of the action."""

import numpy as np
import torch
from torch import Tensor

from paceline_core.errors import InputError
from paceline_core.policy.actions import ActionBounds
from paceline_core.policy.distributions import mean_and_log_std
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.spaces.codec import ACTION
from paceline_core.spaces.columns import ColumnType
from paceline_core.spaces.leaves import Box


def parameter_layout(spec: PolicySpec) -> dict[str, ColumnType]:
    if spec.head == "deterministic":
        raise InputError("a policy of td3 or ddpg has no distribution; its action is all there is")
    layout: dict[str, ColumnType] = {}
    for name, leaf in spec.spaces.action.leaves.items():
        kind = ColumnType("float32", (leaf.size,))
        if isinstance(leaf, Box):
            kind = ColumnType(str(np.promote_types(leaf.dtype, np.float32)), leaf.shape)
        layout |= dict.fromkeys(_names(spec, name), kind)
    return layout


def parameters_in(policy: Policy, out: Tensor) -> dict[str, Tensor]:
    """The network's output [B, outputs] -> the columns of `parameter_layout`."""
    parameters: dict[str, Tensor] = {}
    for name, (leaf, mapping, places, _) in policy.actions.parts.items():
        values = [out[:, places]]
        if isinstance(mapping, ActionBounds):
            if policy.spec.head == "squashed_gaussian":
                mean, log_std = mean_and_log_std(out)
                values = [mean, log_std.exp()]
            else:  # in the env's units
                std = out[:, policy.actions.axes :][:, places].exp()
                mean = torch.addcmul(mapping.centre, mapping.radius, out[:, places])
                values = [mean, mapping.radius * std]
            values = [each.to(mapping.centre.dtype).reshape(-1, *leaf.shape) for each in values]
        parameters |= zip(_names(policy.spec, name), values, strict=True)
    return parameters


def _names(spec: PolicySpec, leaf: str) -> list[str]:
    """Such as `logits` for `action`, and `logits/gear` for `action/gear`."""
    if not isinstance(spec.spaces.action.leaves[leaf], Box):
        stems = ["q_values" if spec.head == "q_values" else "logits"]
    elif spec.head == "squashed_gaussian":
        stems = ["pre_tanh_mean", "pre_tanh_std"]
    else:
        stems = ["mean", "std"]
    return [stem + leaf.removeprefix(ACTION) for stem in stems]
