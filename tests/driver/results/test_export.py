"""onnxruntime alone gives the actions of `load_policy`, on the env's raw observations."""

import builtins
import os
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import paceline
from paceline.results import onnx_graph as graph
from paceline_core.settings.algorithms.variants import ALGORITHMS
from running import SUPPORT, slow, tiny, tiny_on
from space_envs import EVERY_ACTION, sampler

OUT = "--out=policy.onnx"
FILTERED = {"observation_filter": "MeanStdFilter"}
LOPSIDED = Box(np.array([[0, -100.0]]), np.array([[10, -99.0]]), dtype=np.float64)
DIALS = MultiDiscrete([[2, 3], [4, 3]], dtype=np.int8, start=[[0, -1], [5, 1]])
EVERYTHING = Dict(
    {
        "far": Box(1e9, 1e9 + 1, (2,), np.float64),
        "camera": Box(0, 255, (6, 6, 3), np.uint8),
        "arm": Tuple([Discrete(4, start=-2), DIALS, MultiBinary(2), Box(3, 9, (), np.uint16)]),
        "half": Box(-1, 1, (1,), np.float16),
    }
)
EVERY_INPUT = ["far", "camera", "arm/0", "arm/1", "arm/2", "arm/3", "half"]


def showing(observation, action):
    return {"env": sampler(observation, action, [])}


class Encoder(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.LayerNorm(8))

    def forward(self, obs):
        return self.layers(obs)


class Branching(Encoder):
    def forward(self, obs):
        return self.layers(obs) if obs.sum() > 0 else -self.layers(obs)


# Each algorithm's settings, and the names of the inputs.
CASES = {
    "sac": (FILTERED | showing(EVERYTHING, LOPSIDED) | {"recurrent": "gru"}, EVERY_INPUT),
    "flash_sac": (
        showing(Dict(dials=DIALS, screen=Box(0, 255, (8, 8), np.uint8)), LOPSIDED)
        | {"frame_stack": 2},
        ["dials", "screen"],
    ),
    "td3": (FILTERED | {"env": "Pendulum-v1", "encoder": Encoder}, ["obs"]),
    "ddpg": (showing(Tuple([Discrete(19, start=2), DIALS]), Box(0, 10, ())), ["obs/0", "obs/1"]),
    "apex_ddpg": (
        showing(Dict(action=Box(-1, 1, (2,)), speed=Box(-1, 1, (1,))), Box(-2, 2, (1,))),
        ["obs/action", "obs/speed"],
    ),
    "dqn": ({"env": "space_envs:Doors", "recurrent": "lstm"}, ["obs", "action_mask"]),
    "apex_dqn": (
        {"env": "space_envs:Doors", "env_config": {"mask_in": "obs"}, "frame_stack": 2}
        | {"num_quantiles": 3, "activation": "silu", "layer_norm": True},
        ["action_mask", "room"],
    ),
    "ppo": (
        FILTERED | showing(EVERYTHING, DIALS) | {"recurrent": "lstm", "frame_stack": 2},
        EVERY_INPUT,
    ),
    "a2c": (
        showing(Box(-9, 9, (3,)), MultiDiscrete([2, 3, 4], "u8")) | {"recurrent": "gru"},
        ["obs"],
    ),
    "impala": (
        showing(Box(0, 255, (8, 8), np.uint8), Box(-np.inf, np.inf, (2,), np.float16))
        | {"frame_stack": 3, "encoder": "impala"},
        ["obs"],
    ),
    "appo": (FILTERED | {"env": "Pendulum-v1", "recurrent": "lstm", "activation": "elu"}, ["obs"]),
    "pqn": ({"env": "space_envs:Doors", "recurrent": "gru"}, ["obs", "action_mask"]),
    "iql": ({"env": "space_envs:Doors", "frame_stack": 2}, ["obs", "action_mask"]),
    "td3_bc": (showing(EVERYTHING, LOPSIDED), EVERY_INPUT),
    "bc": ({"env": "Pendulum-v1", "encoder": Encoder, "squash_actions": False}, ["obs"]),
}
QUICK = ("apex_dqn", "appo")  # between them: a Dict, a mask, frames, a filter and memory


def leaves(space, value):
    if isinstance(space, Dict | Tuple):
        places = space.keys() if isinstance(space, Dict) else range(len(space))
        return [leaf for place in places for leaf in leaves(space[place], value[place])]
    return [np.asarray(value, space.dtype)]


def play(run, seed, steps=12):
    """For each step: the raw inputs, whether it is an episode's first, and the action."""
    policy, env = paceline.load_policy(run), gymnasium.wrappers.TimeLimit(paceline.make_env(run), 5)
    (obs, info), first = env.reset(seed=seed), True
    for _ in range(steps):
        masks = [info["action_mask"]] if "action_mask" in info else []
        action = policy.act(obs, *masks)
        yield leaves(env.observation_space, obs) + masks, first, action
        obs, _, terminated, truncated, info = env.step(action)
        if first := terminated or truncated:
            policy.reset()
            obs, info = env.reset()


def test_every_algorithm_has_a_case():
    assert CASES.keys() == ALGORITHMS.keys()


@pytest.mark.parametrize("algorithm", [a if a in QUICK else slow(a) for a in CASES])
def test_onnxruntime_alone_acts_as_the_policy(command, algorithm):
    settings, names = CASES[algorithm]
    paceline.train(tiny_on(algorithm, Path(), hidden_sizes=[32], lr=1e-6, **settings), "run")
    code, out, err = command("export", "run", "--out", "out/policy.onnx")
    assert (code, err) == (0, ""), err
    assert [path.name for path in Path("out").iterdir()] == ["policy.onnx"]
    assert all(f"input   {name}: " in out for name in names)
    assert str(SUPPORT.parent.parent).encode() not in Path("out/policy.onnx").read_bytes()

    order = sorted(names) if names is EVERY_INPUT else names  # as gymnasium sorts a Dict's keys
    steps, wanted = [], []
    for step in zip(*(play("run", seed) for seed in range(4)), strict=True):
        inputs, first, actions = zip(*step, strict=True)
        feed = dict(zip(order, map(np.array, zip(*inputs, strict=True)), strict=True))
        steps.append((feed, np.array(first)))
        wanted.append(actions)
    Path("steps").write_bytes(pickle.dumps(steps))
    player = [sys.executable, SUPPORT / "onnx_player.py", "out/policy.onnx", "steps"]
    played = subprocess.run(player, capture_output=True, text=True, check=False)
    assert played.returncode == 0, played.stderr
    assert "CastLike" not in played.stderr
    found, wanted = pickle.loads(Path("steps").read_bytes()), np.array(wanted)
    np.testing.assert_allclose(
        found, wanted, 2e-3 if found.itemsize == 2 else 1e-5, 1e-5, strict=True
    )
    assert len(np.unique(wanted.reshape(48, -1), axis=0)) > 1


class Averaging(torch.nn.Module):
    """torch names one of its values `mean`, as an output is named."""

    def __init__(self, space):
        super().__init__()

    def forward(self, obs):
        return obs - obs.mean(dim=1, keepdim=True)


def exported_and_drawn(algorithm, action, **settings):
    """For one observation: the file's outputs, and many of the policy's own draws."""
    import onnxruntime

    paceline.train(tiny(algorithm, lr=0.03, **showing(Box(-1, 1, (3,)), action), **settings), "run")
    path = paceline.export("run", "policy.onnx", distribution=True)
    session, obs = onnxruntime.InferenceSession(path), np.float32([[0.5, -1, 0]])
    names, policy = [each.name for each in session.get_outputs()], paceline.load_policy("run")
    outputs = {
        name: out[0] for name, out in zip(names, session.run(None, {"obs": obs}), strict=True)
    }
    policy.reset(seed=0)
    return outputs, policy.act_batch(obs.repeat(40_000, axis=0), deterministic=False)


@pytest.mark.slow
def test_the_distribution_of_mixed_actions_is_the_one_that_the_policy_draws_from(command):
    outputs, drawn = exported_and_drawn("ppo", EVERY_ACTION, log_std_init=-2.5)
    for key, values in [("arm/0", drawn["arm"][0]), ("force", drawn["force"])]:
        np.testing.assert_allclose(outputs[f"mean/{key}"], values.mean(0), atol=0.01, rtol=0)
        np.testing.assert_allclose(outputs[f"std/{key}"], values.std(0), rtol=0.02)
        np.testing.assert_allclose(outputs[f"mean/{key}"], outputs[f"action/{key}"], rtol=1e-6)
    for logits, values in [
        (outputs["logits/arm/1"], drawn["arm"][1] + 1),
        (outputs["logits/dials"][2:], drawn["dials"][:, 1] + 1),
        (outputs["logits/shares/count"], drawn["shares"]["count"] - 2),
    ]:
        chances = np.exp(logits) / np.exp(logits).sum()
        np.testing.assert_allclose(chances, np.bincount(values) / len(values), atol=0.01)
        assert np.ptp(chances) > 0.03


@pytest.mark.slow
def test_a_gaussians_outputs_keep_their_names_beside_torchs_own(command):
    outputs, _ = exported_and_drawn("appo", LOPSIDED, encoder=Averaging)
    assert list(outputs) == ["action", "mean", "std"]
    assert outputs["std"].shape == LOPSIDED.shape


@pytest.mark.slow
def test_sacs_distribution_is_that_of_its_draws_before_the_tanh(command):
    outputs, drawn = exported_and_drawn("sac", LOPSIDED)
    raw = np.arctanh((2 * (drawn - LOPSIDED.low) / (LOPSIDED.high - LOPSIDED.low) - 1) * (1 - 1e-9))
    np.testing.assert_allclose(outputs["pre_tanh_mean"], raw.mean(0), atol=0.03)
    np.testing.assert_allclose(outputs["pre_tanh_std"], raw.std(0), rtol=0.03)


@pytest.mark.slow
def test_dqn_gives_its_values_for_a_distribution(command):
    outputs, _ = exported_and_drawn("dqn", Discrete(5, start=2))
    assert list(outputs) == ["action", "q_values"]
    assert outputs["q_values"].argmax() + 2 == outputs["action"]


def test_td3_has_no_distribution_to_export(command):
    paceline.train(tiny("td3"), "run")
    code, _, err = command("export", "run", OUT, "--distribution")
    assert (code, "has no distribution" in err, Path("policy.onnx").exists()) == (2, True, False)


def test_one_output_is_one_action_in_training_evaluation_and_export(command):
    """Without noise, at a rate that changes no weight."""
    import onnxruntime

    diary = []
    env = sampler(Discrete(1), Box(0, 10, (1,)), diary)
    still = {"exploration_noise": 0, "lr": 1e-30, "learning_starts": 0}
    paceline.train(tiny("td3", env=env, **still), "run")
    trained = len(diary)
    assert command("evaluate", "run")[0] == command("export", "run", OUT)[0] == 0
    assert len(diary) > trained > 0
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": np.zeros(1, int)})

    network = paceline.load_policy("run")._policy.network
    by_hand = 5 + 5 * network(torch.ones(1, 1)).tanh().item()
    assert abs(by_hand - 5) > 0.1
    np.testing.assert_allclose([action for _, action, _ in diary] + [exported[0]], by_hand, 1e-6)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("sac", {"env": "Pendulum-v1"}),
        slow("dqn", {"env": "space_envs:Doors"}),
    ],
)
def test_a_file_that_acts_differently_is_not_written(command, monkeypatch, algorithm, settings):
    paceline.train(tiny(algorithm, **settings), "run")
    Path("policy.onnx").write_text("the last export")
    forward = graph.Standalone.forward
    monkeypatch.setattr(
        graph.Standalone, "forward", lambda self, *given: forward(self, *given[:-1], 1 - given[-1])
    )
    code, _, err = command("export", "run", OUT)
    assert (code, "acts differently" in err) == (1, True)
    assert Path("policy.onnx").read_text() == "the last export"


def test_what_cannot_be_exported_says_why(command, run):
    paceline.train(tiny("sac", env="Pendulum-v1", encoder=Branching), "branching")
    code, _, err = command("export", "branching", OUT)
    assert (code, "cannot export" in err, "Traceback" in err) == (1, True, False)
    for arguments, words in [
        ([run, "--out", run / "config.yaml"], "must end in .onnx"),
        ([run, "--out", run / "config.yaml/policy.onnx"], "cannot be written"),
        ([run, "--checkpoint", "first"], "must be latest, best"),
        (["nowhere"], "not a run directory"),
    ]:
        code, _, err = command("export", OUT, *arguments)
        assert (code, words in err) == (2, True), err
    assert not Path("policy.onnx").exists()


@pytest.mark.slow
def test_keys_that_torch_also_uses_and_a_long_filter_with_a_constant_feature(command):
    still = Box(np.float32(np.arange(9000) == 0), 1)
    space = Dict(cat=still, view=Box(-1, 1, (2, 2)))
    paceline.train(tiny("sac", **FILTERED, **showing(space, Box(-1, 1, (1,)))), "run")
    code, out, err = command("export", "run", OUT)
    assert (code, "input   cat: " in out, "input   view: " in out) == (0, True, True), err


def test_onnxruntimes_telemetry_is_off_before_it_is_imported(command, run, monkeypatch):
    def importing(name, *others, **named):
        if "onnx" in name:
            raise paceline.RunError(f"disabled={os.environ.get('ORT_DISABLE_TELEMETRY')}")
        return original(name, *others, **named)

    original = builtins.__import__
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(builtins, "__import__", importing)
    assert "disabled=1" in command("export", run, OUT)[2]
