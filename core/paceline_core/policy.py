"""The policy: one module from raw observation to env-ready action.

Workers, the learner, `evaluate` and `load_policy` all run this module, so they cannot disagree.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from paceline_core.columns import Columns
from paceline_core.networks import ActionBounds, Features, Mlp
from paceline_core.policy_spec import PolicySpec
from paceline_core.spaces import ACTION, Box

_LOG_STD_RANGE = (-20.0, 2.0)


class Policy(nn.Module):
    """A Gaussian, squashed by tanh and stretched to the bounds of each action axis."""

    def __init__(self, spec: PolicySpec, generator: torch.Generator | None = None) -> None:
        super().__init__()
        action = spec.spaces.action.leaves[ACTION]
        if not isinstance(action, Box):
            raise ValueError(f"a {spec.head} head needs Box actions")
        self.spec = spec
        self.features = Features(spec.spaces.observation)
        self.network = Mlp([self.features.size, *spec.hidden_sizes, 2 * action.size], generator)
        self.bounds = ActionBounds(action)

    def gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[B, F] -> mean and log standard deviation before squashing, [B, A] each."""
        mean, log_std = self.network(features).chunk(2, dim=1)
        return mean, log_std.clamp(*_LOG_STD_RANGE)

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        """Raw observations [B, ...] -> greedy, env-ready actions [B, ...]."""
        mean, _ = self.gaussian(self.features(obs))
        return self.bounds.to_env(mean.tanh())

    @torch.inference_mode()
    def act(self, obs: Columns) -> Columns:
        """`forward`, from columns to columns."""
        return {ACTION: self(_as_tensors(obs)).numpy()}

    @torch.inference_mode()
    def explore(self, obs: Columns, generator: torch.Generator) -> Columns:
        """As `act`, but each action is drawn from the policy's distribution."""
        mean, log_std = self.gaussian(self.features(_as_tensors(obs)))
        noise = torch.randn(mean.shape, generator=generator)
        unit = torch.addcmul(mean, log_std.exp(), noise).tanh()
        return {ACTION: self.bounds.to_env(unit).numpy()}


def _as_tensors(columns: Columns) -> dict[str, Tensor]:
    return {name: torch.from_numpy(column) for name, column in columns.items()}
