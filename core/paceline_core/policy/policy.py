"""The policy: one module from raw observation to env-ready action.

Workers, the learner, `evaluate`, `load_policy` and export all run this one module.
Its `obs` has the leaves, stacked; the mask, if the env gives one; and the memory, if it has any.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from paceline_core.data.fragment import ACTION_VALUE, MEMORY, VALUE, Experience
from paceline_core.data.stacks import stacked_observations
from paceline_core.policy.actions import Actions, masked
from paceline_core.policy.distributions import draw
from paceline_core.policy.networks.features import Features
from paceline_core.policy.networks.layers import (
    DuelingMlp,
    GaussianMlp,
    Mlp,
    QuantileMlp,
    critic_values,
    pick,
    rows_of,
)
from paceline_core.policy.networks.residual import ResidualActor
from paceline_core.policy.spec import PolicySpec
from paceline_core.spaces.codec import ACTION
from paceline_core.spaces.columns import Columns


class Policy(nn.Module):
    """Features, a network, a head, and the way back to the env's action space."""

    def __init__(self, spec: PolicySpec, generator: torch.Generator | None = None) -> None:
        """With a generator it is to be trained; without, to be given weights and act."""
        super().__init__()
        self.spec = spec
        self.spec_json = spec.model_dump_json()  # goes out with every set of weights
        self.features = Features(spec, generator)
        self.network = _network(spec, spec.layer_sizes(self.features.size), generator)
        self.actions = Actions(spec.spaces.action, spec.head)
        self.critics = self.new_critics(spec.critics, generator) if spec.critics else None
        if generator is None:
            self.eval()

    def new_critics(self, copies: int, generator: torch.Generator | None) -> Mlp:
        """Critics of continuous actions that read its features, for `critic_values`."""
        sizes = self.spec.critic_sizes(self.features.size)
        return Mlp(sizes, generator, copies, **self.spec.mlp_options)

    def forward(self, obs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Raw observations [B, ...] -> greedy, env-ready actions, and the memory after them."""
        out, memory = self.outputs(obs)
        return self.actions.to_env(self.actions.greedy(out)) | memory

    @torch.inference_mode()
    def act(self, obs: Columns) -> Columns:
        """`forward`, from columns to columns."""
        return {name: out.numpy() for name, out in self.forward(_as_tensors(obs)).items()}

    @torch.inference_mode()
    def draw(self, obs: Columns, rng: np.random.Generator) -> Columns:
        """As `act`, but it draws as a worker does, less any epsilon or noise that a worker adds."""
        out, memory = self.outputs(_as_tensors(obs))
        by_head = {head: part.numpy() for head, part in self.actions.by_head(out).items()}
        sample = draw(self.actions.heads, by_head, np.zeros(len(out), np.float32), rng)
        chosen = self.actions.to_env(torch.from_numpy(sample)) | memory
        return {name: column.numpy() for name, column in chosen.items()}

    @torch.inference_mode()
    def with_values(self, experience: Experience) -> Experience:
        """Adds the greedy value of each observation, and the value of each action taken."""
        obs = _as_tensors(stacked_observations(experience, self.spec.frame_stack))
        acted_on = torch.from_numpy(experience.slices.observation_rows())
        if self.spec.recurrent:
            obs[MEMORY] = self._memory_before(obs, experience)
        features, _ = self.features.step(obs)
        taken = self.actions.from_env(torch.from_numpy(experience.steps[ACTION]))
        out = self.network(features)
        if self.critics is None:
            value, action_value = pick(out, masked(out, obs).argmax(1)), pick(out[acted_on], taken)
        else:
            value = critic_values(self.critics, features, self.actions.greedy(out)).amin(dim=0)
            action_value = critic_values(self.critics, features[acted_on], taken).mean(dim=0)
        return Experience(
            experience.slices,
            experience.observations | {VALUE: value.numpy()},
            experience.steps | {ACTION_VALUE: action_value.numpy()},
        )

    def _memory_before(self, obs: Mapping[str, Tensor], experience: Experience) -> Tensor:
        """For each observation. No step holds it for a slice's last, so that one is worked out."""
        stored, ends = experience.steps[MEMORY], experience.slices.step_rows.cumsum()
        last_acted_on = torch.from_numpy(experience.slices.observation_rows()[ends - 1])
        last = {name: rows_of(leaf, last_acted_on) for name, leaf in obs.items()}
        _, after = self.features.step(last | {MEMORY: torch.from_numpy(stored[ends - 1])})
        assert after is not None
        return torch.from_numpy(np.insert(stored, ends, after.numpy(), axis=0))

    def outputs(self, obs: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """What the head is given, [B, outputs], and the column of the memory after it, if any."""
        features, memory = self.features.step(obs)
        out = masked(self.network.forward(features), obs)
        return out, ({} if memory is None else {MEMORY: memory})


def _network(
    spec: PolicySpec, sizes: list[int], generator: torch.Generator | None
) -> Mlp | ResidualActor:
    if spec.residual:
        return ResidualActor(sizes, spec.activation, generator)
    if spec.log_stds:
        return GaussianMlp(sizes, generator, spec.log_stds, **spec.mlp_options)
    if spec.num_quantiles > 1:
        return QuantileMlp(sizes, generator, spec.num_quantiles, spec.dueling, **spec.mlp_options)
    return (DuelingMlp if spec.dueling else Mlp)(sizes, generator, **spec.mlp_options)


def _as_tensors(columns: Columns) -> dict[str, Tensor]:
    return {name: torch.from_numpy(column) for name, column in columns.items()}
