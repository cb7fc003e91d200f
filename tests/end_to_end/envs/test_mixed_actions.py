"""Dict and Tuple actions, through masks, recordings, checkpoints, evaluation and export."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import paceline
from paceline_core.spaces.codec import Spaces, observation_columns
from running import ACTOR_CRITICS, slow, tiny
from space_envs import EVERY_ACTION, leaves_in, sampler


class Workshop(gymnasium.Env):
    """One of three tools and two of four speeds are allowed at a time. Any other raises."""

    action_space = Dict(
        force=Box(0, 1, (1,)), lamp=Discrete(2), speed=Discrete(4), tool=Discrete(3, start=1)
    )

    def __init__(self, mask_in):
        self.mask_in = mask_in
        masks = Dict([("tool", MultiBinary(3)), ("speed", MultiBinary(4))])  # in another order
        self.observation_space = Dict(action_mask=masks) if mask_in == "obs" else Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._show()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.mask["tool"][action["tool"] - 1]
        assert self.mask["speed"][action["speed"]]
        self.t += 1
        obs, info = self._show()
        return obs, float(action["force"][0]), False, self.t == 3, info

    def _show(self):
        tool, speed = (self.np_random.permutation(np.int8(m)) for m in ([1, 0, 0], [1, 1, 0, 0]))
        self.mask = {"tool": tool, "speed": speed}
        if self.mask_in == "obs":
            return {"action_mask": self.mask}, {}
        flat = np.concatenate([[1, 1], speed, tool])
        return 0, {"action_mask": flat if self.mask_in == "flat" else self.mask}


@pytest.mark.parametrize("algorithm", [a if a == "appo" else slow(a) for a in ACTOR_CRITICS])
def test_a_recording_holds_what_the_env_was_given_also_after_a_resume(tmp_path, algorithm):
    env = sampler(Box(-1, 1, (2,)), EVERY_ACTION, diary := [])
    paceline.train(tiny(algorithm, env=env, record_transitions=True, recurrent="gru"), tmp_path)
    summary = paceline.resume(tmp_path, total_steps=48).summary
    assert (summary["steps_sampled"], summary["updates_skipped"], summary["restarts"]) == (48, 0, 0)
    recorded = leaves_in(EVERY_ACTION, paceline.read_transitions(tmp_path)["action"])
    given = zip(*(leaves_in(EVERY_ACTION, action) for _, action, _ in diary), strict=True)
    for (_, column), rows in zip(recorded, given, strict=True):
        np.testing.assert_array_equal(column, np.array([row for _, row in rows]), strict=True)
        assert len(np.unique(column)) > 1


@pytest.mark.parametrize(
    ("algorithm", "mask_in"), [("ppo", "obs"), slow("impala", "info"), slow("a2c", "flat")]
)
def test_masks_hold_in_training_evaluation_and_export(command, algorithm, mask_in):
    import onnxruntime

    own = {"env": Workshop, "env_config": {"mask_in": mask_in}, "record_transitions": True}
    summary = paceline.train(tiny(algorithm, num_envs_per_worker=2, **own), "run").summary
    assert (summary["updates"] > 0, summary["updates_skipped"], summary["restarts"]) == (True, 0, 0)
    assert json.loads(command("evaluate", "run", "--json")[1])["length_mean"] == 3
    assert command("plan", "run/config.yaml")[0] == 0
    code, out, err = command("export", "run", "--out=policy.onnx")
    assert (code, "output  action/tool: int64 [batch]" in out) == (0, True), err

    steps, policy = paceline.read_transitions("run"), paceline.load_policy("run")
    masks = None if mask_in == "obs" else steps["action_mask"]
    feed = {"obs": steps["obs"], "action_mask": steps["action_mask"].astype(np.int8)}
    if mask_in == "obs":
        feed = {f"action_mask/{key}": part for key, part in steps["obs"]["action_mask"].items()}
    session, greedy = (
        onnxruntime.InferenceSession("policy.onnx"),
        policy.act_batch(steps["obs"], masks),
    )
    for key, wanted in greedy.items():
        (found,) = session.run([f"action/{key}"], feed)
        np.testing.assert_allclose(found, wanted, atol=1e-6, strict=True)
    drawn = policy.act_batch(steps["obs"], masks, deterministic=False)
    for action in (steps["action"], greedy, drawn):
        assert (action["tool"] == 1 + steps["action_mask"][:, 6:].argmax(axis=1)).all()


def test_a_policy_drives_a_vector_env_with_the_masks_of_its_info(tmp_path):
    paceline.train(tiny("ppo", env=Workshop, env_config={"mask_in": "info"}), tmp_path)
    policy = paceline.load_policy(tmp_path)
    envs = gymnasium.vector.SyncVectorEnv([lambda: Workshop("info")] * 3)
    obs, info = envs.reset(seed=0)
    for _ in range(9):
        actions = policy.act_batch(obs, info["action_mask"], deterministic=False)
        assert envs.action_space.contains(actions)
        obs, *_, info = envs.step(actions)


def workshops(num_envs, mode):
    envs = [lambda: Workshop("info")] * num_envs
    return gymnasium.vector.SyncVectorEnv(envs, autoreset_mode=mode)


@pytest.mark.parametrize("mode", ["SameStep", slow("NextStep"), slow("Disabled")])
def test_a_vector_env_records_what_plain_ones_do(tmp_path, mode):
    plain = {"env": Workshop, "env_config": {"mask_in": "info"}}
    recordings = []
    for env in (plain, {"env": workshops, "env_config": {"mode": mode}}):
        settings = tiny("ppo", num_envs_per_worker=2, record_transitions=True, **env)
        run = paceline.train(
            settings | {"reproducible": True}, tmp_path / str(len(recordings))
        ).path
        recordings.append(paceline.read_transitions(run))
    np.testing.assert_equal(*recordings)
    assert paceline.evaluate(run, episodes=2)["length_mean"] == 3


PAIR = Tuple([Discrete(2), Box(0, 1, ())])
SPACE = Dict(a=PAIR, b=MultiDiscrete([2, 3]))


def flat(action_space, mask):
    spaces = Spaces.of(Discrete(1), action_space).given(info := {"action_mask": mask})
    return "".join(map(str, observation_columns(spaces, 0, info)["action_mask"].astype(int)))


@pytest.mark.parametrize(
    ("space", "mask", "wanted"),
    [
        (SPACE, [0, 1, 1, 0, 0, 1, 1], "0110011"),
        (SPACE, {"b": ([1, 0], [0, 1, 1]), "a": (np.int8([0, 1]), None)}, "0110011"),
        (SPACE, {"a": [0, 1]}, "0111111"),
        (SPACE, {"a": None, "b": np.array([1, 0, 0, 1, 1], bool)}, "1110011"),
        (PAIR, (0, 1), "01"),
        (PAIR, (None, None), "11"),
    ],
)
def test_a_mask_is_flat_or_nested_as_the_action_is(space, mask, wanted):
    assert flat(space, mask) == wanted


@pytest.mark.parametrize(
    ("mask", "why"),
    [
        ([1] * 8, "8 entries, and not one for each of the 7 options"),
        (
            {"a": [1] * 3, "b": [1] * 4},
            "3 entries, and not one for each of the 2 options of action/a",
        ),
        ({"c": [1]}, "has the key 'c', which the action has not"),
        ({"a": (None, [1])}, "not None, since action/a/1 is continuous"),
        ({"b": {"x": [1]}}, "must hold numbers"),
        ({"b": [1, 1, 0, 0, 0]}, "allows no action"),
    ],
)
def test_a_mask_that_does_not_fit_says_where(mask, why):
    with pytest.raises(ValueError, match=why):
        flat(SPACE, mask)


def test_a_policy_does_not_act_in_an_env_whose_parts_are_in_another_order():
    parts = [("a", Discrete(2)), ("b", Discrete(2))]
    first, second = (Spaces.of(Discrete(1), Dict(each)) for each in (parts, parts[::-1]))
    assert first.declared_difference(second) == "the parts of the action are arranged differently"
