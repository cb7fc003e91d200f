"""Every algorithm, with random batches for it."""

import functools
import json

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.off_policy.sequences import make_sequence_batches
from paceline_learner.training.batches import Batch, Trajectories
from paceline_learner.training.capture import aot
from parts.drawn_sequences import drawn_sequences
from running import least

CPU = torch.device("cpu")
ROWS, UPDATES, STATE_SIZE, SEQUENCE_STEPS = 16, 60, 5, 3
NOT_FINITE = {20: torch.nan, 21: torch.inf}  # by update, a reward in its batch

VECTOR, AXES, CHOICE = Box(-5, 5, (3,)), Box(-2, 3, (2,)), Discrete(6, start=-1)
MIXED = Dict(place=Box(-5, 5, (7,), np.float64), room=Discrete(3), dials=MultiDiscrete([2, 3]))
MASKED = Dict(place=VECTOR, action_mask=Box(0, 1, (6,), np.int8))
IMAGE = Dict(place=VECTOR, screen=Box(0, 255, (6, 6, 1), np.uint8))
FALLING = [[0, 0.3], [UPDATES, 0.05]]
TARGETS = {"target_network_update_freq": 7}
NETWORKS = {"layer_norm": True, "critic_hidden_sizes": [12], "critic_lr": [[0, 0.01], [UPDATES, 0]]}
CHOICE_AND_AXES = Dict(axes=AXES, choice=CHOICE)
# The algorithm, its spaces and its settings. On-policy, "whole" has rounds of one update.
CASES = {
    "sac": ("sac", VECTOR, AXES, {}),
    "sac-masked": ("sac", MASKED, CHOICE, {"grad_clip": 0.1}),
    "flash_sac": ("flash_sac", MIXED, AXES, {"hidden_sizes": [8], "num_atoms": 11}),
    "td3": ("td3", MIXED, AXES, {"policy_delay": 3}),
    "ddpg": ("ddpg", VECTOR, AXES, {"grad_clip": 0.1}),
    "apex_ddpg": ("apex_ddpg", VECTOR, AXES, {}),
    "dqn": ("dqn", MASKED, CHOICE, TARGETS),
    "apex_dqn": ("apex_dqn", IMAGE, CHOICE, TARGETS | {"lr": [[0, 1e-5], [UPDATES, 1e-6]]}),
    "dqn-quantiles": ("dqn", MASKED, CHOICE, TARGETS | {"num_quantiles": 5}),
    "dqn-lstm": ("dqn", MASKED, CHOICE, TARGETS | {"recurrent": "lstm", "recurrent_size": 6}),
    "sac-gru": ("sac", VECTOR, AXES, {"recurrent": "gru", "recurrent_size": 6}),
    "ppo": ("ppo", VECTOR, AXES, {"clip_param": FALLING, "kl_stop": 0.7, "vf_clip_param": 0.1}),
    "a2c-whole": ("a2c", MIXED, MultiDiscrete([2, 3]), {"entropy_coeff": FALLING}),
    "ppo-mixed": ("ppo", MASKED, CHOICE_AND_AXES, {}),
    "ppo-central": ("ppo", VECTOR, AXES, {"central_critic": True}),
    "impala": ("impala", MASKED, CHOICE, {"entropy_coeff": FALLING, "vf_share_layers": True}),
    "impala-whole": ("impala", VECTOR, Discrete(2), {}),
    "ppo-networks": ("ppo", VECTOR, AXES, NETWORKS | {"activation": "silu"}),
    "apex_ddpg-networks": ("apex_ddpg", VECTOR, AXES, NETWORKS | {"activation": "elu"}),
    "appo": ("appo", VECTOR, AXES, TARGETS | {"clip_param": FALLING}),
    "pqn": ("pqn", MASKED, CHOICE, {}),
    "pqn-whole": ("pqn", MASKED, CHOICE, {}),
    "iql-masked": ("iql", MASKED, CHOICE, NETWORKS | {"grad_clip": 0.1}),
}


def plain_case(name):
    """An algorithm with its defaults, on the first kind of action that it takes."""
    settings = resolve(least(name)).training
    return name, VECTOR, CHOICE if settings.why_incompatible(Spaces.of(VECTOR, AXES)) else AXES, {}


CASES |= {name: plain_case(name) for name in ALGORITHMS if name not in CASES}


class Replayed:
    """In place of a library: all of the build but the compiler."""

    def __init__(self, program, state, outputs):
        self._program, self._state = json.loads(program), state

    @torch.no_grad()
    def run(self, inputs):
        return aot.replay(self._program, inputs + self._state)


def observations(space, rows):
    drawn = [space.sample() for _ in range(rows)]
    if isinstance(space, Box):
        return {"obs": torch.tensor(np.stack(drawn))}
    obs = {f"obs/{key}": torch.tensor(np.stack([each[key] for each in drawn])) for key in space}
    if "action_mask" in space.spaces:  # the first action, which is the one taken, is allowed
        obs["action_mask"] = (obs["obs/action_mask"] > 0) | (torch.arange(6) == 0)
    return obs


@functools.cache
def sequences_for(case, update):
    drawn = drawn_sequences(build(case)[2], 6, SEQUENCE_STEPS, burn_in=2, n_step=1, seed=update)
    drawn["reward"][1, 0] = NOT_FINITE.get(update, 0)
    return drawn


@functools.cache  # no update changes its batch
def batch_for(case, update):
    name, space, actions, own = CASES[case]
    if "recurrent" in own:
        return make_sequence_batches(sequences_for(case, update), ROWS, build(case)[2].spaces, CPU)[
            0
        ]
    actions = CHOICE if (is_mixed := actions is CHOICE_AND_AXES) else actions
    torch.manual_seed(update)
    space.seed(update)
    actions.seed(update)
    reward, discount = torch.randn(ROWS), 0.9 * (torch.rand(ROWS) > 0.2)
    reward[3] = NOT_FINITE.get(update, 0)
    action = torch.tensor(np.stack([actions.sample() for _ in range(ROWS)]))
    if not ALGORITHMS[name].on_policy:
        action = torch.full_like(action, -1) if space is MASKED else action
        obs, next_obs = observations(space, ROWS), observations(space, ROWS)
        return Batch(obs, action, reward, discount, next_obs, torch.rand(ROWS))
    steps, outputs = torch.arange(ROWS), 4 if actions is AXES else int(np.sum(_options(actions)))
    behaviour = (0.6 if update % 10 == 4 else 0.1) * torch.randn(ROWS, outputs) - 0.3
    sample = (
        0 * action if space is MASKED else torch.randn(ROWS, 2) / 2 if actions is AXES else action
    )
    obs, last = observations(space, ROWS + 2), steps % 8 == 7
    if "central_critic" in own:
        obs["state"] = torch.randn(ROWS + 2, STATE_SIZE) + update / 10
    if space is MASKED:
        behaviour = behaviour.where(obs["action_mask"][steps + steps // 8], -1e30)
    if is_mixed:
        behaviour = torch.cat([behaviour, 0.1 * torch.randn(ROWS, 4)], dim=1)
        sample = torch.column_stack([sample, torch.randn(ROWS, 2) / 2])
    return Trajectories(obs, steps + steps // 8, sample, behaviour, reward, discount, last)


def _options(actions):
    return actions.n if isinstance(actions, Discrete) else actions.nvec


def configured(case, **changes):
    """The case's settings and spaces."""
    name, space, actions, own = CASES[case]
    base = least(name, hidden_sizes=[8, 8], compile=True)
    base |= {"observation_filter": "MeanStdFilter", "lr": [[0, 0.003], [UPDATES, 0.0001]]}
    state = {"state_size": STATE_SIZE} if "central_critic" in own else {}
    return resolve(base, own | changes), Spaces.of(space, actions).model_copy(update=state)


def build(case, seed=0):
    settings, spaces = configured(case)
    spec = settings.policy_spec(spaces)
    return build_algorithm(settings.training, spec, CPU, seed), settings, spec


def assert_alike(one, other):
    if isinstance(one, np.ndarray | float):
        np.testing.assert_allclose(one, other, atol=2e-5, rtol=1e-4)
    else:
        assert one == other
