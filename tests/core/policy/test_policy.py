import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium.spaces import Box, Discrete
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from paceline_actors.acting import Actor
from paceline_core.data.moments import Moments
from paceline_core.errors import InputError, RunError
from paceline_core.policy.actions import ActionBounds
from paceline_core.policy.distributions import mean_and_log_std, squashed_gaussian
from paceline_core.policy.networks.layers import Mlp
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.policy.weights import dump_policy, read_policy
from paceline_core.spaces.codec import SpaceCodec, Spaces

WIDEST = np.finfo(np.float32).max
ACTION_BOXES = [
    Box(np.float32([0, -100]), np.float32([10, -99])),
    Box(np.float64([0.1, 3]), np.float64([0.7, 3]), dtype=np.float64),
    Box(-0.3, 0.9, (2, 2), np.float16),
    Box(-WIDEST, WIDEST, (1,)),
    Box(1, 2, ()),
]


def make_policy(action, observation=None, head="squashed_gaussian", **others):
    spaces = Spaces.of(observation or Box(-np.inf, np.inf, (2, 3), np.float64), action)
    spec = PolicySpec(spaces=spaces, hidden_sizes=(5,), head=head, **others)
    return Policy(spec, torch.Generator().manual_seed(0))


def test_squashed_gaussian_equals_torch_distributions():
    mean, log_std, noise = torch.randn(
        3, 50, 4, generator=torch.Generator().manual_seed(0)
    ).double()
    action, log_prob = squashed_gaussian(mean, log_std / 4, noise)
    slow = TransformedDistribution(Normal(mean, (log_std / 4).exp()), TanhTransform())
    torch.testing.assert_close(log_prob, slow.log_prob(action).sum(dim=1))


def test_log_density_is_finite_where_tanh_saturates():
    action, log_prob = squashed_gaussian(torch.tensor([[-80.0, 80.0]]), *torch.zeros(2, 1, 2))
    assert action.tolist() == [[-1, 1]]
    assert log_prob.isfinite().all()


@pytest.mark.parametrize("copies", [None, 2])
@pytest.mark.parametrize("outputs", [1, 2])
def test_values_and_gradients_equal_those_of_separate_plain_networks(outputs, copies):
    generator = torch.Generator().manual_seed(0)
    network = Mlp([3, 16, outputs], generator, copies)
    x = torch.randn(5, 3, generator=generator, requires_grad=True)
    inputs = [x, *network.parameters()]

    def plain(w1, w2, b1, b2):
        return (x @ w1 + b1).relu() @ w2 + b2

    layers = [*network.weights, *network.biases]
    if copies is None:
        expected = plain(*layers)
    else:
        expected = torch.stack([plain(*copy) for copy in zip(*layers, strict=True)])
        assert not torch.equal(*expected)
    found, upstream = network(x), torch.randn(expected.shape, generator=generator)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream),
    )


def test_discrete_observations_lose_their_offset():
    features = make_policy(ACTION_BOXES[0], Discrete(19, start=2)).features
    assert torch.equal(features({"obs": torch.arange(2, 21)}), torch.eye(19))


def test_each_axis_has_its_own_bounds():
    bounds = ActionBounds(SpaceCodec.of(ACTION_BOXES[0], "action").leaves["action"])
    unit = torch.tensor([[-1.0, 1.0], [0.5, 0.0]])
    assert bounds.to_env(unit).tolist() == [[0, -99], [7.5, -99.5]]
    assert torch.equal(bounds.from_env(bounds.to_env(unit)), unit)


@pytest.mark.parametrize("head", ["squashed_gaussian", "deterministic"])
@pytest.mark.parametrize("box", ACTION_BOXES)
def test_every_action_is_a_member_of_its_space(box, head):
    policy, rng = make_policy(box, head=head), np.random.default_rng(0)
    obs = {"obs": rng.normal(size=(200, 2, 3)) * np.logspace(-1, 3, 200)[:, None, None]}
    for actions in (
        policy.act(obs),
        Actor(policy).explore(obs, np.ones(200, np.float32), rng),
        {"action": policy.spec.spaces.action_leaf.uniform(rng, 200)},
    ):
        assert actions["action"].dtype == box.dtype
        assert all(box.contains(np.asarray(action)) for action in actions["action"])
        unit = policy.actions.from_env(torch.from_numpy(actions["action"]))
        assert 0.9 < unit.abs().max() < 1.001


def test_exploration_draws_from_the_distribution_that_is_trained():
    policy, obs = make_policy(ACTION_BOXES[0]), np.ones((7, 2, 3))
    explored = Actor(policy).explore({"obs": obs}, np.ones(7), np.random.default_rng(1))["action"]
    noise = torch.tensor(np.random.default_rng(1).standard_normal((7, 2), np.float32))
    trained, _ = squashed_gaussian(*mean_and_log_std(policy.network(torch.ones(7, 6))), noise)
    torch.testing.assert_close(torch.tensor(explored), policy.actions.to_env(trained)["action"])


def explored(policy, levels):
    """For one observation: 20,000 actions at each level, and the greedy one."""
    obs = {"obs": np.ones((20_000 * len(levels), 2, 3))}
    each = np.float32(levels).repeat(20_000)
    actions = Actor(policy).explore(obs, each, np.random.default_rng(0))["action"]
    return np.split(actions, len(levels)), policy.act(obs)["action"][0]


def test_each_env_is_epsilon_greedy_at_its_own_level():
    space, levels = Discrete(4, start=-1, dtype=np.int8), [0.0, 0.2, 1.0]
    drawn, greedy = explored(make_policy(space, head="q_values"), levels)
    assert greedy.dtype == np.int8
    for actions, epsilon in zip(drawn, levels, strict=True):
        expected = [epsilon / 4 + (1 - epsilon) * (action == greedy) for action in range(-1, 3)]
        assert np.bincount(actions + 1, minlength=4) / 20_000 == pytest.approx(expected, abs=0.01)


def test_each_env_has_noise_of_its_own_scale():
    drawn, greedy = explored(make_policy(ACTION_BOXES[0], head="deterministic"), [0.0, 0.1])
    np.testing.assert_allclose(drawn[0] - greedy, 0, atol=1e-5)
    np.testing.assert_allclose((drawn[1] - greedy).mean(0), 0, atol=0.01)
    np.testing.assert_allclose((drawn[1] - greedy).std(0), [0.5, 0.05], rtol=0.03)


def test_a_categorical_policy_draws_by_its_softmax():
    policy = make_policy(Discrete(3), head="categorical")
    policy.network.biases[-1].data += torch.tensor([1.0, -1.0, 0.0])
    (actions,), greedy = explored(policy, [0.0])
    expected = policy.network(torch.ones(1, 6))[0].softmax(0).tolist()
    assert np.bincount(actions) / 20_000 == pytest.approx(expected, abs=0.01)
    assert greedy == np.argmax(expected)


def test_the_filter_standardises_values_that_float32_could_not_tell_apart():
    rows = np.random.default_rng(0).normal([1e9, 0, 5], [1, 1e-4, 0], (1000, 3))
    moments = Moments.of(rows[:1])
    for piece in np.split(rows[1:], [1, 7, 500]):
        moments = moments.merged(Moments.from_bytes(len(piece), Moments.of(piece).to_bytes()))
    np.testing.assert_allclose(moments.variance, rows.var(0), rtol=1e-6)

    wide = Box(-np.inf, np.inf, (3,), np.float64)
    features = make_policy(ACTION_BOXES[0], wide, filtered=True).features
    features.filter.adopt(moments)
    standard = features({"obs": torch.tensor(rows)}).numpy()
    np.testing.assert_allclose([standard.mean(0), standard.std(0)], [[0] * 3, [1, 1, 0]], atol=1e-3)
    assert features({"obs": torch.tensor([[0, 1, 5.0]])}).tolist() == [[-10, 10, 0]]


def test_a_policy_file_gives_the_same_policy(tmp_path):
    policy, obs = (
        make_policy(ACTION_BOXES[1], filtered=True),
        {"obs": np.arange(6.0).reshape(1, 2, 3)},
    )
    policy.features.filter.adopt(Moments(9, np.full(6, 2.0), np.full(6, 4.0)))
    (tmp_path / "policy").write_bytes(dump_policy(policy))
    loaded = read_policy(tmp_path / "policy")
    assert loaded.spec == policy.spec
    np.testing.assert_equal(loaded.act(obs), policy.act(obs))


@pytest.mark.parametrize(
    "data",
    [
        b"",
        dump_policy(make_policy(ACTION_BOXES[0]))[:-1],
        safetensors.numpy.save({"x": np.zeros(1)}, {"paceline_policy_format": "999"}),
    ],
    ids=["empty", "cut short", "newer"],
)
def test_an_unreadable_policy_file_is_named(tmp_path, data):
    (tmp_path / "broken").write_bytes(data)
    with pytest.raises(InputError, match="broken: not a readable Paceline policy"):
        read_policy(tmp_path / "broken")


def test_non_finite_weights_are_never_sent_or_saved():
    policy = make_policy(ACTION_BOXES[0])
    policy.network.biases[0].data[0, 1] = float("nan")
    with pytest.raises(RunError, match="diverged"):
        dump_policy(policy)
