"""Workers act in numpy, on a trace of the policy. It must give what the policy gives."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space

from paceline_actors.acting import Actor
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
        for gain_or_bias in trained.network.norms.parameters():
            torch.nn.init.normal_(gain_or_bias, generator=torch.Generator().manual_seed(seed))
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
