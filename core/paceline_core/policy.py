"""The policy: one module from raw observation to env-ready action.

Workers, the learner, `evaluate` and `load_policy` all run this module, so they cannot disagree.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from paceline_core.actions import ActionBounds, ActionIndex
from paceline_core.columns import Columns
from paceline_core.fragment import ACTION_VALUE, BEHAVIOUR, SAMPLE, VALUE, Experience
from paceline_core.heads import HEADS
from paceline_core.networks import DuelingMlp, Features, GaussianMlp, Mlp, critic_values, pick
from paceline_core.policy_spec import PolicySpec
from paceline_core.spaces import ACTION, Box


class Policy(nn.Module):
    """Features, a network, a head, and the way back to the env's action space."""

    def __init__(self, spec: PolicySpec, generator: torch.Generator | None = None) -> None:
        super().__init__()
        action = spec.spaces.action.leaves[ACTION]
        self.spec = spec
        self.spec_json = spec.model_dump_json()  # goes out with every set of weights
        self.features = Features(spec.spaces.observation, spec.filtered)
        kind = GaussianMlp if spec.head == "gaussian" else DuelingMlp if spec.dueling else Mlp
        self.network: Mlp = kind(spec.layer_sizes, generator)
        self.actions = ActionBounds(action) if isinstance(action, Box) else ActionIndex(action)
        self.critics = Mlp(spec.critic_sizes, generator, spec.critics) if spec.critics else None
        self._head = HEADS[spec.head]

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        """Raw observations [B, ...] -> greedy, env-ready actions [B, ...]."""
        return self.actions.to_env(self._head.greedy(self.network(self.features(obs))))

    @torch.inference_mode()
    def act(self, obs: Columns) -> Columns:
        """`forward`, from columns to columns."""
        return {ACTION: self(_as_tensors(obs)).numpy()}

    @torch.inference_mode()
    def explore(self, obs: Columns, levels: Tensor, generator: torch.Generator) -> Columns:
        """As `act`, but with the head's randomness. `levels` [B] is each env's epsilon or noise."""
        out = self.network(self.features(_as_tensors(obs)))
        sample = self._head.explore(out, levels, generator)
        chosen = {ACTION: self.actions.to_env(sample).numpy()}
        if self.spec.records_behaviour:
            chosen |= {BEHAVIOUR: out.numpy(), SAMPLE: sample.numpy()}
        return chosen

    @torch.inference_mode()
    def with_values(self, experience: Experience) -> Experience:
        """Adds the greedy value of each observation, and the value of each action taken."""
        features = self.features(_as_tensors(experience.observations))
        acted_on = torch.from_numpy(experience.slices.observation_rows())
        taken = self.actions.from_env(torch.from_numpy(experience.steps[ACTION]))
        out = self.network(features)
        if self.critics is None:
            value, action_value = out.amax(dim=1), pick(out[acted_on], taken)
        else:
            value = critic_values(self.critics, features, self._head.greedy(out)).amin(dim=0)
            action_value = critic_values(self.critics, features[acted_on], taken).mean(dim=0)
        return Experience(
            experience.slices,
            experience.observations | {VALUE: value.numpy()},
            experience.steps | {ACTION_VALUE: action_value.numpy()},
        )


def _as_tensors(columns: Columns) -> dict[str, Tensor]:
    return {name: torch.from_numpy(column) for name, column in columns.items()}
