"""Workers act in numpy, on a trace of the policy. It must give what the policy gives."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space

from paceline_actors.acting import Actor, NoiseHold
from paceline_core.data.moments import Moments
from paceline_core.policy.policy import Policy
from paceline_core.policy.weights import dump_policy
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from space_envs import EVERY_ACTION

VECTOR = Box(-5, 5, (3,))
MIXED = Dict(a=Box(0, 9, (2, 2), np.uint16), b=Discrete(3, start=2), c=MultiDiscrete([2, 3]))
MASKED = Dict(action_mask=Box(1, 1, (4,), np.int8), rest=Tuple([VECTOR, MultiBinary(2)]))
FILTERED = {"observation_filter": "MeanStdFilter"}


def observe(spaces, space, rows, seed):
    (batch := batch_space(space, rows)).seed(seed)
    obs = spaces.observation.flatten(batch.sample())
    obs = {name: obs[name].astype(kind.dtype) for name, kind in spaces.observation.layout.items()}
    allowed = np.random.default_rng(seed).permuted(np.tile(np.arange(4) < 2, (rows, 1)), axis=1)
    return obs | ({"action_mask": allowed} if spaces.mask_source else {})


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    ("algorithm", "space", "actions", "own"),
    [
        ("ppo", VECTOR, Box(-np.inf, 0.01, (2,)), FILTERED),
        ("ppo", MIXED, MultiDiscrete([[2, 3], [4, 2]], np.int8, start=[[0, -1], [5, 1]]), FILTERED),
        ("ppo", VECTOR, EVERY_ACTION, {}),
        ("ppo", MASKED, Tuple([VECTOR, Discrete(4)]), {}),
        ("sac", MIXED, Box(-2, 7, (2, 1), np.float64), {"hidden_sizes": [128, 128]}),
        ("sac", MASKED, Discrete(4), {}),
        ("flash_sac", MIXED, VECTOR, {"hidden_sizes": [4, 4]}),
        ("flash_sac", VECTOR, VECTOR, {"hidden_sizes": [64], "activation": "elu"}),
        ("td3", Box(-1, 1, ()), Box(-1, 1, (), np.float16), {"hidden_sizes": []}),
        ("dqn", MASKED, Discrete(4, start=-1), FILTERED),
        ("dqn", MASKED, Discrete(4), {"num_quantiles": 3}),
        ("ppo", VECTOR, VECTOR, {"activation": "tanh", "layer_norm": True}),
        ("sac", VECTOR, VECTOR, {"activation": "elu", "hidden_sizes": [8, 5]}),
        ("td3", VECTOR, VECTOR, {"activation": "silu", "layer_norm": True, "hidden_sizes": [8, 5]}),
    ],
)
def test_it_acts_as_the_policy_does_with_each_new_set_of_weights(
    algorithm, space, actions, own, rows
):
    spaces = Spaces.of(space, actions)
    spec = resolve({"algorithm": algorithm, "env": "any", "hidden_sizes": [8]}, own).policy_spec(
        spaces
    )
    actor, in_torch, kept = Actor(Policy(spec)), Actor(policy := Policy(spec)), []
    in_torch._outputs.usable = in_torch._to_env.usable = False
    for seed in range(4):
        trained = Policy(spec, torch.Generator().manual_seed(seed))
        for name, part in trained.network.state_dict().items():
            if "norm" in name:  # which would all be 0 or 1
                part.uniform_(0.5, 2, generator=torch.Generator().manual_seed(seed))
        if standardiser := trained.features.filter:
            size = len(standardiser.mean)
            standardiser.adopt(Moments(1, np.full(size, seed), np.full(size, 0.1)))
        policy.load_state_dict(trained.state_dict())
        actor.load(dump_policy(trained))
        obs, levels = observe(spaces, space, rows + (seed == 2), seed), np.float32([0.3])
        with torch.inference_mode():
            kept.append((actor.act(obs), trained.act(obs)))
        kept.append(
            [a.explore(obs, levels, np.random.default_rng(seed)) for a in (actor, in_torch)]
        )
    for found, wanted in kept:  # only now, since a later call must not change them
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-3)
    assert all(each.usable for each in (actor.act, actor._outputs, actor._to_env))


def test_noise_is_held_for_k_steps_with_a_chance_that_goes_as_one_over_k_squared():
    hold, rng = NoiseHold(4), np.random.default_rng(0)
    noise = [hold.source(rng).standard_normal() for _ in range(8000)]
    lengths = np.unique(noise, return_counts=True)[1]
    chances = np.array([0, 1, 1 / 4, 1 / 9, 1 / 16])
    assert np.bincount(lengths) / len(lengths) == pytest.approx(chances / chances.sum(), abs=0.015)
    assert (np.mean(noise), np.std(noise)) == pytest.approx((0, 1), abs=0.05)


@pytest.mark.parametrize(("most", "repeats"), [(1, False), (16, True)])
def test_a_workers_envs_hold_their_own_noise_for_the_same_steps(most, repeats):
    own = {"algorithm": "flash_sac", "env": "any", "hidden_sizes": [4], "max_noise_hold": most}
    actor = Actor(Policy(resolve(own).policy_spec(Spaces.of(VECTOR, VECTOR))))
    obs, rng = {"obs": np.zeros((2, 3), np.float32)}, np.random.default_rng(0)
    actions = np.stack([actor.explore(obs, None, rng)["action"] for _ in range(50)])
    held = (np.diff(actions, axis=0) == 0).reshape(49, -1)
    assert (held.any(), held.all()) == (repeats, False)
    assert (held == held[:, :1]).all()
    assert (actions[:, 0] != actions[:, 1]).all()
