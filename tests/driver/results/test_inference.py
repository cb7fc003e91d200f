"""`paceline.load_policy`, and how its policy acts."""

import random
import shutil

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space, iterate

import paceline
from paceline_core.policy.policy import Policy
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces

VECTOR = Box(-1, 1, (3,))
NESTED = Dict(arm=Tuple([VECTOR, Discrete(3, start=1)]), speed=Box(-1, 1, ()))


def untrained(algorithm, observation, action, masked=False, bias=None, **settings):
    """With `bias`, the network gives just that, whatever it sees."""
    spaces = Spaces.of(observation, action).given({"action_mask": 1} if masked else {})
    spec = resolve({"algorithm": algorithm, "env": "any", **settings}).policy_spec(spaces)
    policy = Policy(spec, None if bias else torch.Generator().manual_seed(0))
    if bias:
        policy.network.biases[-1].data[:] = torch.tensor(bias)
    policy = paceline.TrainedPolicy(policy)
    policy.reset(seed=0)
    return policy


def samples(space, rows, seed=0):
    """As a vector env gives them, and one by one."""
    (batched := batch_space(space, rows)).seed(seed)
    return (batch := batched.sample()), list(iterate(batched, batch))


def test_load_policy_takes_a_checkpoint_or_a_file(run, tmp_path):
    checkpoint = max(run.glob("checkpoints/step-*"))
    alone = shutil.copy(checkpoint / "policy.safetensors", tmp_path / "alone.safetensors")
    observations = np.random.default_rng(0).normal(size=(20, 4))
    wanted = [*map(paceline.load_policy(run).act, observations)]
    for path in (checkpoint, checkpoint / "policy.safetensors", alone):
        assert [*map(paceline.load_policy(path).act, observations)] == wanted


def test_a_policy_refuses_an_observation_of_another_shape(run):
    with pytest.raises(ValueError, match=r"shape \(1, 4\)"):
        paceline.load_policy(run).act(np.zeros((1, 4)))


@pytest.mark.parametrize("space", [VECTOR, NESTED, Discrete(5)], ids=["box", "nested", "discrete"])
@pytest.mark.parametrize(
    ("algorithm", "action"),
    [("sac", Box(0, 9, (2, 1))), ("dqn", Discrete(9, start=2)), ("ppo", MultiDiscrete([3, 4]))],
)
def test_a_batch_gets_the_actions_of_its_rows(algorithm, action, space):
    policy = untrained(algorithm, space, action)
    batch, rows = samples(space, 7)
    wanted = np.array([policy.act(row) for row in rows])
    for given in (batch, rows):
        np.testing.assert_allclose(policy.act_batch(given), wanted, atol=1e-5, strict=True)
    assert policy.act_batch([]).shape == (0, *action.shape)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_choices_are_drawn_by_their_chances_among_those_allowed(algorithm):
    logits = np.log([0.1, 0.5, 0.3, 0.1]).tolist()
    policy = untrained(algorithm, Discrete(1), Discrete(4), masked=True, bias=logits)
    masks = np.tile([[1, 0, 1, 1], [0, 0, 0, 1]], (2000, 1))
    drawn = policy.act_batch(np.zeros(4000, int), masks, deterministic=False)
    np.testing.assert_allclose(np.bincount(drawn[::2]) / 2000, [0.2, 0, 0.6, 0.2], atol=0.04)
    assert set(drawn[1::2]) == {3}
    assert {policy.act(0, masks[0], deterministic=False) for _ in range(60)} == {0, 2, 3}
    assert policy.act_batch([0, 0], tuple(masks[:2])).tolist() == [2, 3]


def test_continuous_draws_have_the_policys_spread_in_the_envs_units():
    obs, box = np.zeros(20_000, int), Box(0, 10, (1,))
    sac = untrained("sac", Discrete(1), box, bias=[0.3, -1.0])
    unsquashed = np.arctanh(sac.act_batch(obs, deterministic=False) / 5 - 1)
    assert (unsquashed.mean(), unsquashed.std()) == pytest.approx((0.3, np.exp(-1)), abs=0.01)
    drawn = untrained("ppo", Discrete(1), box, bias=[1.0]).act_batch(obs, deterministic=False)
    shares = (drawn == 10).mean(), (drawn < 5).mean()  # above the mean, and a deviation below it
    assert shares == pytest.approx((0.5, 0.159), abs=0.015)


@pytest.mark.parametrize(("algorithm", "action"), [("dqn", Discrete(9)), ("td3", VECTOR)])
def test_a_policy_without_a_distribution_stays_greedy_and_says_so_once(caplog, algorithm, action):
    policy, (batch, _) = untrained(algorithm, VECTOR, action), samples(VECTOR, 50)
    for _ in range(2):
        drawn = policy.act_batch(batch, deterministic=False)
        np.testing.assert_allclose(drawn, policy.act_batch(batch), atol=1e-6)
    assert caplog.text.count("no distribution") == 1


def test_a_seed_repeats_the_draws_and_no_global_generator_is_used():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def drawn(seed):
        policy.reset(seed)
        return [policy.act(0, deterministic=False) for _ in range(20)]

    policy = untrained("ppo", Discrete(1), Discrete(50))
    before = states()
    assert drawn(1) != drawn(2) == drawn(2) != drawn(None)
    assert states() == before


@pytest.mark.parametrize("own", [{"recurrent": "lstm"}, {"frame_stack": 3}])
def test_each_row_of_a_batch_has_its_own_past(own):
    together, *apart = (untrained("ppo", NESTED, VECTOR, **own) for _ in range(4))
    for step in range(6):
        (batch, rows), starts = samples(NESTED, 3, step), np.arange(3) == step - 3
        for row in np.flatnonzero(starts):
            apart[row].reset()
        wanted = [policy.act(row) for policy, row in zip(apart, rows, strict=True)]
        found = together.act_batch(batch, episode_starts=starts)
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    with pytest.raises(ValueError, match=r"batch of 3; call reset\(\) before a batch of 2"):
        together.act_batch(rows[:2])
    together.reset()
    assert np.abs(together.act_batch(rows[:2]) - found[:2]).max() > 1e-4


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e300])
def test_an_observation_that_is_not_finite_is_refused_and_not_remembered(bad):
    policy, fresh = (untrained("ppo", NESTED, VECTOR, recurrent="gru") for _ in range(2))
    batch, rows = samples(NESTED, 3)
    with pytest.raises(ValueError, match="obs/speed is not finite"):
        policy.act(rows[0] | {"speed": bad})
    with pytest.raises(ValueError, match=r"obs/speed is not finite.*in row 1"):
        policy.act_batch(batch | {"speed": np.array([0, bad, 0])}, deterministic=False)
    np.testing.assert_array_equal(policy.act(rows[0]), fresh.act(rows[0]))


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"observations": np.zeros(3)}, "needs an axis in front"),
        ({"observations": np.zeros((2, 4))}, r"shape \(2, 4\)"),
        ({"action_mask": None}, "needs the second argument"),
        ({"action_mask": np.ones((3, 2))}, "a mask for each of the 2 observations"),
        ({"action_mask": [[1, 1], [0, 0]]}, "allows no action.*in row 1"),
        ({"episode_starts": [True]}, r"episode_starts has shape \(1,\)"),
    ],
)
def test_a_batch_that_does_not_fit_says_why(arguments, why):
    sound = {"observations": np.zeros((2, 3)), "action_mask": np.ones((2, 2))}
    with pytest.raises(ValueError, match=why):
        untrained("ppo", VECTOR, Discrete(2), masked=True).act_batch(**sound | arguments)
