"""A central critic reads the global state, and nothing else does. `test_on_policy` has its sums."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import paceline
from paceline_core.data.stacks import stacked_without_context
from paceline_core.policy.weights import dump_policy
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.algorithms.ppo import Ppo
from paceline_learner.on_policy.trajectories import RewardScale, make_trajectories
from paceline_learner.training.saving import inherit, networks_among, state_of
from parts.collecting import as_experience
from running import least, tiny

CPU = torch.device("cpu")
LENGTHS, STEPS, ROWS = [5, 3], 8, 10
FILTERED = {"observation_filter": "MeanStdFilter"}


class OwnEncoder(nn.Linear):
    def __init__(self, space):
        super().__init__(3, 6)


class OwnLoss(Ppo):
    def vf_loss(self, value, old_value, target):
        self.log("state_size", self.batch.obs["state"][0].numel())
        return super().vf_loss(value, old_value, target) + self.outputs(self.batch.obs).mean()


def make(state_size=4, seed=0, **own):
    settings = resolve(least("ppo", hidden_sizes=[8]), own)
    spaces = Spaces.of(Box(-5, 5, (3,)), Discrete(2)).model_copy(update={"state_size": state_size})
    return build_algorithm(settings.training, settings.policy_spec(spaces), CPU, seed)


def round_with(state, spec):
    """The same steps every time, in these states."""
    steps = {"reward": np.ones(STEPS), "sample": np.zeros(STEPS, int)}
    steps["behaviour"] = np.zeros((STEPS, 2), np.float32)
    if spec.recurrent:
        steps["memory"] = np.zeros((STEPS, spec.memory_size), np.float32)
    obs = np.random.default_rng(0).random((ROWS, 3), np.float32)
    experience = as_experience(LENGTHS, [1, 0], obs, **steps)
    experience.observations["state"] = state.astype(np.float32)
    stacked = stacked_without_context(experience, spec.frame_stack)
    return make_trajectories([stacked], 0.9, RewardScale(1, 0.9), False, CPU, max_seq_len=4)


@pytest.mark.parametrize(
    "own",
    [
        {},
        FILTERED,
        {"vf_share_layers": True},
        {"frame_stack": 3},
        {"recurrent": "gru", "recurrent_size": 5},
        {"encoder": f"{__name__}:OwnEncoder"},
    ],
    ids=str,
)
def test_a_state_changes_the_value_of_its_own_row_and_no_action(own):
    algorithm, state = make(**own), np.zeros((ROWS, 4))
    out, value = algorithm.networks(round_with(state, algorithm.policy.spec).obs)
    state[2] = 3
    changed = round_with(state, algorithm.policy.spec)
    changed_out, changed_value = algorithm.networks(changed.obs)
    assert torch.equal(changed_out, out)
    assert (changed_value != value).nonzero().tolist() == [[2]]
    assert algorithm.update(algorithm.targets(changed), 0).kept


def test_the_policys_weights_are_those_of_a_run_without_a_state():
    central, plain = (make(size, **FILTERED).policy.state_dict() for size in (4, 0))
    torch.testing.assert_close(central, plain, atol=0, rtol=0)


def test_a_number_of_the_state_that_never_varies_becomes_zero():
    algorithm, rng = make(**FILTERED), np.random.default_rng(0)
    for _ in range(20):
        state = rng.normal(1e4, [0, 0.01, 1, 100], (ROWS, 4))
        algorithm.finish_round(made := round_with(state, algorithm.policy.spec), 0)
    standard = algorithm.networks.critic.filter(made.obs["state"].double())
    assert standard[:, 0].abs().max() == 0
    assert standard[:, 1:].std(0).tolist() == pytest.approx([1, 1, 1], abs=0.5)


@pytest.mark.parametrize(("state_size", "left_new"), [(4, []), (5, ["critic"]), (0, ["critic"])])
def test_a_warm_start_takes_a_critic_that_fits_with_its_statistics(state_size, left_new):
    earlier, later = make(**FILTERED), make(state_size, seed=1, **FILTERED)
    made = round_with(np.arange(ROWS * 4).reshape(ROWS, 4), earlier.policy.spec)
    earlier.finish_round(made, 0)
    others = networks_among(state_of(earlier), later)
    assert inherit(later, dump_policy(earlier.policy), others) == left_new
    if not left_new:
        assert torch.equal(later.networks(made.obs)[1], earlier.networks(made.obs)[1])


def test_a_run_with_stacks_memory_and_its_own_loss_counts_each_state_once(tmp_path, built):
    own = {"env": "agent_envs:CuesWithState", "central_critic": True, "frame_stack": 2}
    own |= {"recurrent": "gru", "algorithm": f"{__name__}:OwnLoss", "num_workers": 0}
    paceline.train(tiny("ppo", total_steps=40) | FILTERED | own, tmp_path)
    summary = paceline.resume(tmp_path, total_steps=80).summary
    assert summary["custom_state_size"] == 3
    assert built[-1].networks.critic.filter.count == summary["steps_sampled"] >= 80
