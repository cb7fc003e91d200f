"""The plain arithmetic against `torch.distributions`, and what a worker keeps of each draw."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.distributions import kl_divergence

from paceline_actors.acting import Actor
from paceline_core.policy.distributions import Categorical, Gaussian
from paceline_core.policy.policy import Policy
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from references import torch_distribution


@pytest.mark.parametrize("spread", [1e-3, 1, 5])
@pytest.mark.parametrize(("ours", "discrete"), [(Categorical(), True), (Gaussian(), False)])
def test_kl_entropy_and_log_prob_equal_torchs(ours, discrete, spread):
    torch.manual_seed(0)
    old = 2 * torch.randn(50, 6, dtype=torch.float64)
    new = old + spread * torch.randn_like(old)
    before, after = (torch_distribution(out, discrete) for out in (old, new))
    sample = before.sample()
    exactly = {"rtol": 1e-7, "atol": 1e-13}
    torch.testing.assert_close(ours.kl(old, new), kl_divergence(before, after), **exactly)
    torch.testing.assert_close(ours.entropy(new), after.entropy(), **exactly)
    torch.testing.assert_close(ours.log_prob(new, sample), after.log_prob(sample), **exactly)


def explored(action_space, bias, rows=20_000):
    spaces = Spaces.of(Discrete(1), action_space)
    spec = resolve({"algorithm": "ppo", "env": "any"}).policy_spec(spaces)
    policy = Policy(spec)
    policy.network.biases[-1].data[:] = torch.tensor(bias)
    obs = {"obs": np.zeros(rows, int)}
    chosen = Actor(policy).explore(obs, np.ones(rows), np.random.default_rng(0))
    for name, column in chosen.items():
        kind = spec.fragment_schema.steps[name]
        assert (column.dtype, column.shape[1:]) == (kind.dtype, kind.shape)
    return chosen, policy.act(obs)["action"][0]


def test_a_gaussian_keeps_its_draw_and_clips_only_the_action():
    """Bounded axes are scaled. The others keep their scale, from 0 or from their one bound."""
    low, high = np.float32([0, -np.inf, 5, -np.inf, 3]), np.float32([10, np.inf, np.inf, 0.5, 3])
    mean = [0.5, 7, 0.25, 1, 0]
    chosen, greedy = explored(Box(low, high), mean)
    assert (chosen["behaviour"] == mean + [0] * 5).all()
    np.testing.assert_allclose(chosen["sample"].mean(0), mean, atol=0.03)
    np.testing.assert_allclose(chosen["sample"].std(0), 1, atol=0.03)
    scaled = chosen["sample"] * [5, 1, 1, 1, 0] + [5, 0, 5, 0, 3]
    np.testing.assert_allclose(chosen["action"], scaled.clip(low, high), atol=1e-5)
    assert greedy.tolist() == [7.5, 7, 5.25, 0.5, 3]


def test_a_categorical_keeps_its_logits_and_the_index():
    chances = [0.1, 0.6, 0.3]
    chosen, greedy = explored(Discrete(3, start=-1), np.log(chances))
    np.testing.assert_allclose(np.exp(chosen["behaviour"][-1]), chances, rtol=1e-5)
    np.testing.assert_allclose(np.bincount(chosen["sample"]) / 20_000, chances, atol=0.01)
    assert (chosen["action"] == chosen["sample"] - 1).all()
    assert greedy == 0
