"""The plain arithmetic against `torch.distributions`, and what a worker keeps of each draw."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from torch.distributions import kl_divergence

from paceline_actors.acting import Actor
from paceline_core.policy.actions import Actions, masked
from paceline_core.policy.distributions import Categorical, Gaussian, distribution_of
from paceline_core.policy.policy import Policy
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from parts.references import torch_distribution
from space_envs import EVERY_ACTION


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


@pytest.mark.parametrize("with_mask", [False, True])
def test_mixed_ones_and_their_gradients_are_the_sums_of_torchs_for_each_part(with_mask):
    def parts_of(out):
        *logits, gaussian = out.split([*sizes, 6], dim=1)
        choices = zip(logits, allowed.split(sizes, dim=1), strict=True)
        barred = [each.masked_fill(~mask, -torch.inf) for each, mask in choices]
        return [torch_distribution(each, each is not gaussian) for each in (*barred, gaussian)]

    torch.manual_seed(0)
    sizes = [3, 2, 2, 2, 3, 4]
    old, new = 2 * torch.randn(2, 50, 22, dtype=torch.float64)
    allowed = torch.rand(50, 16) < (0.5 if with_mask else 2)
    allowed[:, [1, 3, 6, 7, 9, 15]] = True
    before, after = parts_of(old), parts_of(new.requires_grad_())
    draws = [part.sample() for part in before]
    wanted = [
        sum(map(kl_divergence, before, after)),
        sum(part.entropy() for part in after),
        sum(part.log_prob(draw) for part, draw in zip(after, draws, strict=True)),
    ]

    ours = distribution_of(Actions(Spaces.of(Discrete(1), EVERY_ACTION).action, "mixed"))
    obs, sample = {"action_mask": allowed} if with_mask else {}, torch.column_stack(draws)
    out = masked(new, obs)
    found = [ours.kl(masked(old, obs), out), ours.entropy(out), ours.log_prob(out, sample)]
    torch.testing.assert_close(found, wanted)
    gradients = [torch.autograd.grad(each.sum(), new, retain_graph=True) for each in found + wanted]
    assert all(gradient.isfinite().all() for (gradient,) in gradients[:3])
    checked = slice(2, 3) if with_mask else slice(3)  # torch's others are NaN at minus infinity
    torch.testing.assert_close(gradients[:3][checked], gradients[3:][checked])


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
    return chosen, next(iter(spaces.each_action(policy.act(obs))))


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


def test_a_mixed_draw_keeps_the_indices_and_then_the_point():
    chances = [0.2, 0.8, 0.1, 0.6, 0.3]
    space = Tuple([Box(0, 10, ()), Discrete(2, start=5), Box(-1, 1, (1,), np.int8)])
    chosen, greedy = explored(space, [*np.log(chances), 0.5])
    first, second, point = chosen["sample"].T
    shares = np.concatenate([np.bincount(each.astype(int)) for each in (first, second)]) / 20_000
    np.testing.assert_allclose(shares, chances, atol=0.01)
    assert (point.mean(), point.std()) == pytest.approx((0.5, 1), abs=0.03)
    np.testing.assert_allclose(chosen["action/0"], (5 + 5 * point).clip(0, 10), atol=1e-5)
    assert (chosen["action/1"] == first + 5).all()
    assert (chosen["action/2"][:, 0] == second - 1).all()
    assert [part.tolist() for part in greedy] == [7.5, 6, [0]]
