"""What QR-DQN learns, and who trains it. test_off_policy.py checks its update row by row."""

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import paceline
from paceline.algorithms import Dqn, QrDqn
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.training.batches import Batch
from running import saved_weights, tiny
from space_envs import sampler

QUANTILES = {"env": "CartPole-v1", "num_quantiles": 4}


def build(**own):
    settings = resolve({"algorithm": "dqn", "hidden_sizes": []}, QUANTILES, own)
    spec = settings.policy_spec(Spaces.of(Box(0, 1, (1,)), Discrete(2)))
    return build_algorithm(settings.training, spec, torch.device("cpu"), seed=0)


def test_it_finds_the_quantiles_of_a_return_and_acts_on_their_mean():
    """One action pays 0 to 100 evenly. The other pays 240 one time in four, and else nothing."""
    algorithm, rows = build(lr=[[0, 3], [300, 0]], dueling=False), torch.arange(200)
    reward = torch.cat([torch.linspace(0.5, 99.5, 100), 240.0 * (rows[:100] < 25)])
    obs, zeros = {"obs": torch.ones(200, 1)}, torch.zeros(200)
    for step in range(300):
        algorithm.update(Batch(obs, rows // 100, reward, zeros, obs, zeros + 1), step)
    found = algorithm.network.quantiles(obs["obs"])[0]
    wanted = torch.tensor([[12.5, 37.5, 62.5, 87.5], [0, 0, 0, 240]])
    torch.testing.assert_close(found, wanted, atol=1, rtol=0)
    assert algorithm.policy(obs)["action"][0] == 1


@pytest.mark.parametrize("double_q", [False, True])
def test_a_target_bootstraps_from_the_best_action_that_is_allowed(double_q):
    algorithm = build(double_q=double_q)
    obs = {"obs": torch.ones(2, 1), "action_mask": torch.eye(2, dtype=torch.bool)}
    batch = Batch(obs, torch.arange(2), torch.ones(2), torch.full((2,), 0.5), obs, torch.ones(2))
    later = algorithm.target_network.quantiles(obs["obs"])[0]
    torch.testing.assert_close(algorithm.target(batch), 1 + 0.5 * later)


def test_ape_x_trains_on_images_in_a_dict_and_goes_on_from_its_checkpoint(tmp_path):
    shown = Dict(screen=Box(0, 255, (6, 6, 1), "uint8"), speed=Box(-1, 1, (2,)))
    settings = tiny("apex_dqn", env=sampler(shown, Discrete(3), []), num_quantiles=4)
    paceline.train(settings, tmp_path)
    before = saved_weights(tmp_path)["network.weights.1"]
    assert before.shape == (8, (1 + 3) * 4)
    with pytest.raises(paceline.InputError, match="num_quantiles=5: cannot change"):
        paceline.resume(tmp_path, total_steps=48, num_quantiles=5)
    paceline.resume(tmp_path, total_steps=48)
    assert (saved_weights(tmp_path)["network.weights.1"] != before).any()


class OwnDqn(Dqn):
    def q_loss(self, q, target, weight):
        return (q - target).square().mean()


class OwnQrDqn(QrDqn):
    def q_loss(self, q, target, weight):
        self.log("quantiles", q.shape[1])
        return super().q_loss(q, target, weight)


def test_a_subclass_must_be_of_the_class_that_num_quantiles_chooses(tmp_path):
    settings = tiny("dqn", **QUANTILES)
    with pytest.raises(paceline.InputError, match=r"num_quantiles=4 needs .*algorithms\.QrDqn"):
        paceline.train(settings | {"algorithm": OwnDqn}, tmp_path)
    with pytest.raises(paceline.InputError, match="QrDqn needs num_quantiles above 1"):
        paceline.train(settings | {"algorithm": OwnQrDqn, "num_quantiles": 1}, tmp_path)
    summary = paceline.train(settings | {"algorithm": OwnQrDqn}, tmp_path).summary
    assert summary["custom_quantiles"] == 4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num_quantiles": 1000, "train_batch_size": 512}, "512,000,000 pairs of quantiles"),
        ({"algorithm": "QR-DQN"}, "dqn or apex_dqn with a num_quantiles"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_advice(given, message):
    with pytest.raises(paceline.InputError, match=message):
        paceline.plan({"algorithm": "dqn", "env": "CartPole-v1", "num_workers": 0} | given)
