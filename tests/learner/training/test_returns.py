"""From slices to advantages and value targets, against the papers' sums."""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from paceline_core.data.fragment import Ending
from paceline_learner.on_policy.loop import next_minibatch
from paceline_learner.on_policy.trajectories import RewardScale, make_trajectories
from paceline_learner.training.returns import gae, vtrace
from parts.collecting import as_experience, collect, layouts
from parts.references import lambda_returns, slow_gae, slow_vtrace

CUT, TERMINATED, TRUNCATED, BOTH = range(4)
SHAPES = st.lists(st.tuples(st.integers(1, 12), st.integers(CUT, BOTH)), min_size=1, max_size=6)
SHARES = st.sampled_from([0, 0.5, 0.875, 1])  # exact in float32


class Slice(NamedTuple):
    rewards: np.ndarray
    values: np.ndarray  # one more
    ratios: np.ndarray
    ending: int

    @property
    def facts(self):
        return self.rewards, self.values, bool(self.ending & Ending.TERMINATED)

    def without_last_step(self):
        return Slice(self.rewards[:-1], self.values[:-1], self.ratios[:-1], CUT)


def random_slices(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Slice(rng.integers(-9, 9, n) / 4, rng.normal(size=n + 1), rng.lognormal(size=n), ending)
        for n, ending in shapes
    ]


def steps_of(slices, gamma, drop_last=False):
    """Through the learner's own path, in two fragments. The observation is its own value."""
    parts = []
    for own in filter(None, (slices[:2], slices[2:])):
        rewards, values, ratios, endings = zip(*own, strict=True)
        reward, obs, ratio = map(np.concatenate, (rewards, values, ratios))
        lengths = list(map(len, rewards))
        parts.append(
            as_experience(lengths, endings, obs, reward=reward, sample=ratio, behaviour=ratio)
        )
    made = make_trajectories(parts, gamma, RewardScale(1, gamma), drop_last, torch.device("cpu"))
    values = made.obs["obs"]
    steps = made.as_round(values[made.acted_on + 1]).with_values(values[made.acted_on])
    return steps._replace(discount=steps.discount.double()), made.sample


def joined(lists):
    return pytest.approx(list(itertools.chain(*lists)), abs=1e-9)


@settings(max_examples=150)
@given(SHAPES, SHARES, SHARES)
@example([(65, CUT)], 1, 1)
def test_gae_equals_the_papers_sum(shapes, gamma, lam):
    slices = random_slices(shapes)
    steps, _ = steps_of(slices, gamma)
    assert gae(steps, lam).tolist() == joined(slow_gae(*s.facts, gamma, lam) for s in slices)


@settings(max_examples=200)
@given(SHAPES, SHARES, SHARES, st.sampled_from([1, 2.5]), st.booleans())
@example([(1, CUT)], 1, 1, 1, True)
def test_vtrace_equals_the_papers_sum(shapes, gamma, lam, rho_clip, drop_last):
    slices = random_slices(shapes)
    targets, advantages = vtrace(*steps_of(slices, gamma, drop_last), lam, rho_clip)
    kept = [s.without_last_step() if drop_last and s.ending == CUT else s for s in slices]
    slow = [slow_vtrace(*s.facts, gamma, lam, s.ratios, rho_clip) for s in kept]
    assert targets.tolist() == joined(each[0] for each in slow)
    assert advantages.tolist() == joined(each[1] for each in slow)


@settings(max_examples=100)
@given(SHAPES, SHARES, SHARES)
def test_on_policy_both_give_the_lambda_return(shapes, gamma, lam):
    slices = random_slices(shapes)
    steps, ratios = steps_of(slices, gamma)
    expected = joined(lambda_returns(*s.facts, gamma, lam) for s in slices)
    assert vtrace(steps, torch.ones_like(ratios), lam, 1)[0].tolist() == expected
    assert (steps.value + gae(steps, lam)).tolist() == expected
    assert (steps.value + vtrace(steps, torch.ones_like(ratios), lam, 1)[1]).tolist() == expected


@settings(max_examples=100)
@given(SHAPES, st.integers(0, 5))
@example([(3, TRUNCATED), (4, CUT)], 1)
def test_changing_one_episode_changes_no_target_in_another(shapes, pick):
    def targets(slices):
        steps, ratios = steps_of(slices, 0.875)
        table = torch.stack([gae(steps, 0.5), *vtrace(steps, ratios, 1, 1)], dim=1)
        return table.split([len(each.rewards) for each in slices])

    slices, pick = random_slices(shapes), pick % len(shapes)
    before = targets(slices)
    (other,) = random_slices([(shapes[pick][0] + 2, (shapes[pick][1] + 1) % 4)], seed=1)
    slices[pick] = other._replace(rewards=other.rewards + 1e30, values=other.values * 1e30)
    same = list(map(torch.equal, before, targets(slices)))
    assert same == [index != pick for index in range(len(slices))]


def test_the_chain_by_hand():
    """Three steps, of which the last pays 1 and terminates. The value after that is ignored."""
    chain = Slice(np.array([0, 0, 1.0]), np.array([0.1, 0.2, 0.4, 99]), np.ones(3), TERMINATED)
    steps, _ = steps_of([chain], gamma=0.5)
    assert (steps.value + gae(steps, 0)).tolist() == pytest.approx([0.1, 0.2, 1])
    assert (steps.value + gae(steps, 1)).tolist() == pytest.approx([0.25, 0.5, 1])


@layouts
def test_auto_divides_rewards_by_the_spread_of_the_return_so_far(env, envs, length, lengths, data):
    """`Counter` pays t / 10 for its t-th step, so each step's return follows from its place."""
    fragments = collect(env, envs, length, lengths=lengths)
    scale, returns = RewardScale(None, gamma=0.9), []
    for count in data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=4)):
        parts, rewards = list(itertools.islice(fragments, count)), []
        for part in parts:
            part.steps["sample"] = part.steps["behaviour"] = part.steps["action"]
            for first, steps in zip(part.slices.first_step, part.slices.length, strict=True):
                for t in range(first + 1, first + steps + 1):
                    rewards.append(t / 10)
                    returns.append(sum(0.9 ** (t - k) * k / 10 for k in range(1, t + 1)))
        made = make_trajectories(parts, 0.9, scale, False, torch.device("cpu"))
        expected = np.minimum(10, np.divide(rewards, np.std(returns) + 1e-8))
        np.testing.assert_allclose(made.reward, expected, rtol=1e-5)
        assert np.concatenate([part.steps["reward"] for part in parts]).tolist() == rewards


@pytest.mark.parametrize(("steps", "size"), [(12, 4), (10, 4), (7, 7), (3, 8), (1, 1)])
def test_minibatches_use_every_step_equally_often(steps, size):
    used, drawn = Counter(dict.fromkeys(range(steps), 0)), []
    order, rng = np.zeros(0, int), np.random.default_rng(0)
    for _ in range(20):
        index, order = next_minibatch(order, steps, size, rng)
        assert len(index) == size
        drawn += index.tolist()
        used.update(index.tolist())
        assert max(used.values()) - min(used.values()) <= 1
    assert steps == 1 or drawn[:-steps] != drawn[steps:]  # each pass has an order of its own
