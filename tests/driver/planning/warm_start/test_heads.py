"""`init_from` between algorithms, above all from an offline run into an online one."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import paceline
from running import OFFLINE, record, saved_state, saved_weights, slow, tiny, tiny_offline, tiny_on
from space_envs import sampler

BOX, MASKED = "Pendulum-v1", "space_envs:Doors"
FILTERED = {"observation_filter": "MeanStdFilter"}
STILL = {"lr": 1e-30, "seed": 5}  # so that no weight changes
UNSQUASHED = {"squash_actions": False}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return {env: record(tmp_path_factory.mktemp("data"), env) for env in (BOX, MASKED)}


@pytest.fixture
def settings(datasets):
    def of(algorithm, env, **own):
        own |= FILTERED if env == BOX else {}
        if algorithm in OFFLINE:
            return tiny_offline(algorithm, datasets[env], **own)
        return tiny(algorithm, env=env, **own)

    return of


def saved(run, key):
    return saved_state(run)["trainee"]["algorithm"].get(key)


@pytest.mark.parametrize(
    ("env", "first", "its", "then", "own", "critics"),
    [
        slow(BOX, "td3_bc", {}, "td3", {}, True),
        (BOX, "iql", {}, "sac", {}, True),
        slow(BOX, "bc", UNSQUASHED, "ppo", {}, False),
        (MASKED, "iql", {}, "dqn", {"num_quantiles": 3}, False),
        slow(BOX, "iql", {}, "td3", {}, True),
        slow(BOX, "td3_bc", {}, "sac", {}, True),
        slow(BOX, "td3_bc", {"twin_q": False}, "apex_ddpg", {}, True),
        slow(BOX, "bc", {}, "sac", {}, False),
        slow(BOX, "bc", {}, "td3", {}, False),
        slow(MASKED, "iql", {}, "sac", {}, True),
        slow(MASKED, "iql", {}, "dqn", {}, False),
        slow(MASKED, "bc", {}, "dqn", {"dueling": False}, False),
        slow(MASKED, "bc", {}, "ppo", {}, False),
        slow(MASKED, "bc", {"layer_norm": True}, "pqn", {}, False),
        slow(BOX, "sac", {}, "iql", {}, True),
        slow(BOX, "td3", {}, "td3_bc", {}, True),
        slow(BOX, "ppo", {}, "bc", UNSQUASHED, False),
        slow(MASKED, "sac", {}, "iql", {}, True),
        slow(BOX, "sac", {}, "td3", {}, True),
    ],
)
def test_a_run_begins_by_acting_as_another_algorithms_did(
    tmp_path, settings, datasets, monkeypatch, env, first, its, then, own, critics
):
    before = paceline.train(settings(first, env, lr=0.01, **its), tmp_path / "a").path
    # The filter would go on to learn from the new run's steps.
    monkeypatch.setattr("paceline_learner.trainer.Trainer.refresh_statistics", lambda _: None)
    after = paceline.train(settings(then, env, **STILL, **own, init_from=before), tmp_path / "b")

    steps = paceline.read_transitions(datasets[env])
    seen = [steps[name] for name in ("obs", "action_mask") if name in steps]
    wanted, found = (paceline.load_policy(run).act_batch(*seen) for run in (before, after.path))
    assert len(np.unique(wanted)) > 1
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    if critics:
        for key in ("critics", "target_critics"):
            for name, weights in saved(before, "critics").items():
                np.testing.assert_allclose(saved(after.path, key)[name], weights, atol=1e-7)


def test_workers_take_their_first_steps_as_the_offline_policy_would(tmp_path, settings):
    offline = paceline.train(settings("td3_bc", BOX, lr=0.01), tmp_path / "a").path
    own = {"exploration_noise": 0, "record_transitions": True, "init_from": offline}
    online = paceline.train(settings("td3", BOX, **own), tmp_path / "b").path
    steps, policy = paceline.read_transitions(online), paceline.load_policy(offline)
    np.testing.assert_allclose(steps["action"][:4], policy.act_batch(steps["obs"][:4]), atol=1e-6)
    assert saved_weights(online)["features.filter.count"] == 40 + 24


@pytest.mark.slow
def test_td3_bc_on_images_alone_has_no_filter_for_td3_to_match(tmp_path):
    env = sampler(Box(0, 255, (8, 8, 1), np.uint8), Box(-1, 1, (1,)), [])
    offline = paceline.train(tiny_on("td3_bc", tmp_path, env), tmp_path / "a").path
    online = paceline.train(tiny("td3", env=env, **STILL, init_from=offline), tmp_path / "b").path
    for name, weights in saved_weights(offline).items():
        np.testing.assert_allclose(saved_weights(online)[name], weights, atol=1e-7)


def test_sac_explores_close_to_a_deterministic_policy(tmp_path, settings):
    offline = paceline.train(settings("bc", BOX), tmp_path / "a").path
    online = paceline.train(settings("sac", BOX, **STILL, init_from=offline), tmp_path / "b").path
    policy, obs = paceline.load_policy(online), np.float32([[1, 0, 0.5]]).repeat(4000, axis=0)
    policy.reset(seed=0)
    drawn = policy.act_batch(obs, deterministic=False)
    assert np.arctanh(drawn / 2).std() == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize(
    ("env", "first", "its", "then", "words"),
    [
        (BOX, "iql", {}, "ppo", "suits sac, td3.*can start from bc with squash_actions=false"),
        slow(BOX, "bc", UNSQUASHED, "sac", "gaussian head.*it suits ppo"),
        slow(MASKED, "dqn", {}, "iql", "q_values head.*it suits dqn"),
    ],
)
def test_a_head_that_would_act_otherwise_is_refused_with_one_that_works(
    tmp_path, settings, env, first, its, then, words
):
    paceline.train(settings(first, env, **its), tmp_path / "a")
    with pytest.raises(paceline.InputError, match=f"^init_from=.*{words}"):
        paceline.train(settings(then, env, init_from=tmp_path / "a"), tmp_path / "b")
