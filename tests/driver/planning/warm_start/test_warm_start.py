"""`init_from` and `demonstrations`."""

import shutil

import numpy as np
import pytest
import torch

import paceline
from paceline.datasets import episodes as slicing
from paceline.storage.config import settings_from_arguments
from paceline_learner.algorithms.sac import Sac
from paceline_replay.server.buffer import Buffer
from running import saved_state, saved_weights, tiny

PENDULUM = {"env": "Pendulum-v1", "observation_filter": "MeanStdFilter"}
STILL = {"lr": 1e-30, "seed": 5}  # so that no weight changes
DOORS = {"env": "space_envs:Doors"}


def networks(run):
    """Every array of the saved algorithm, by its path, but for optimisers and the filter."""

    def walk(tree, path):
        for name, part in tree.items():
            if isinstance(part, dict) and "optimiser" not in name and name != "noise":
                yield from walk(part, f"{path}{name}/")
            elif isinstance(part, np.ndarray) and "filter" not in name:
                yield path + name, part

    return dict(walk(saved_state(run)["trainee"]["algorithm"], ""))


@pytest.mark.parametrize(
    ("algorithm", "settings", "copies"),
    [
        ("sac", PENDULUM, {"target_critics/": "critics/"}),
        (
            "apex_ddpg",
            PENDULUM,
            {"target_critics/": "critics/", "target_actor/": "policy/network."},
        ),
        ("dqn", DOORS, {"target_network/": "policy/network."}),
        ("ppo", PENDULUM | {"recurrent": "gru"}, {}),
        ("appo", DOORS, {"target_actor/": "networks/policy/network."}),
    ],
)
def test_a_run_starts_from_all_the_networks_of_another(tmp_path, algorithm, settings, copies):
    paceline.train(tiny(algorithm, lr=0.01, **settings), tmp_path / "a")
    tuning = tiny(algorithm, **settings, **STILL, init_from=tmp_path / "a", total_steps=16)
    summary = paceline.train(tuning, tmp_path / "b").summary
    assert (summary["steps_sampled"], summary["updates"] > 0) == (16, True)

    before, after = networks(tmp_path / "a"), networks(tmp_path / "b")
    assert before.keys() == after.keys()
    for name, found in after.items():
        for target, source in copies.items():
            name = name.replace(target, source)
        np.testing.assert_allclose(found, before[name], atol=1e-7, err_msg=name)


def test_it_acts_with_that_policy_from_its_first_step_and_adds_to_its_filter(tmp_path):
    recorded = PENDULUM | {"record_transitions": True}
    paceline.train(tiny("td3", **recorded), tmp_path / "a")
    tuning = tiny("td3", **recorded, **STILL, exploration_noise=0, init_from=str(tmp_path / "a"))
    paceline.train(tuning | {"env_config": {"g": 5}}, tmp_path / "b")

    steps, policy = paceline.read_transitions(tmp_path / "b"), paceline.load_policy(tmp_path / "a")
    np.testing.assert_allclose(steps["action"][:4], [*map(policy.act, steps["obs"][:4])], 1e-5)
    seen = np.concatenate([paceline.read_transitions(tmp_path / "a")["obs"], steps["obs"]])
    weights = saved_weights(tmp_path / "b")
    assert weights["features.filter.count"] == 48
    np.testing.assert_allclose(weights["features.filter.std"], seen.astype(float).std(axis=0))

    shutil.rmtree(tmp_path / "a")
    assert paceline.resume(tmp_path / "b", total_steps=28).summary["steps_sampled"] == 28


def test_a_policy_alone_or_another_algorithms_says_what_starts_untrained(tmp_path, caplog):
    paceline.train(tiny("sac", **DOORS, evaluation_interval_steps=100), tmp_path / "a")
    best = tmp_path / "a/checkpoints/best"
    for algorithm, source, lacking in [("sac", best, "critics"), ("ppo", tmp_path / "a", "critic")]:
        out = tmp_path / algorithm
        paceline.train(tiny(algorithm, **DOORS, **STILL, init_from=source), out)
        assert f"but for the {lacking}, which" in caplog.text
        for name, weights in saved_weights(tmp_path / "a").items():
            np.testing.assert_allclose(saved_weights(out)[name], weights, atol=1e-7)


def test_a_temperature_that_is_given_wins(tmp_path, caplog):
    paceline.train(tiny("sac", lr=0.05), tmp_path / "a")
    tuning = tiny("sac", **STILL, init_from=tmp_path / "a", initial_alpha=0.25)
    assert paceline.train(tuning, tmp_path / "b").summary["alpha"] == pytest.approx(0.25)
    assert "Its temperature is not taken" in caplog.text


def test_networks_that_do_not_fit_are_refused_by_name(command, tmp_path):
    paceline.train(tiny("sac", **PENDULUM), "a")
    (tmp_path / "notes.txt").write_text("no policy")
    for changes, words in [
        ({"hidden_sizes": [9], "frame_stack": 2}, r"hidden_sizes=\[8\]; it has frame_stack=1"),
        ({"observation_filter": None}, "it has observation_filter=MeanStdFilter"),
        ({"activation": "elu", "layer_norm": True}, 'activation="relu"; it has layer_norm=false'),
        ({"algorithm": "flash_sac"}, "only one of the two is flash_sac"),
        ({"env": "MountainCarContinuous-v0"}, "other spaces"),
        ({"init_from": "nowhere"}, "no such run"),
        ({"init_from": "notes.txt"}, "not a readable Paceline policy"),
        ({"init_from": "a/logs"}, "has no policy.safetensors"),
    ]:
        with pytest.raises(paceline.InputError, match=f"^init_from='.*{words}"):
            paceline.train(tiny("sac", **PENDULUM, init_from="a") | changes, "b")
    assert not (tmp_path / "b").exists()
    assert command("plan", "sac-pendulum", "init_from=a")[0] == 2


def shown(lengths=(5, 1, 7, 4)):
    """Episodes that terminate, are truncated, terminate, and break off. Step n pays 100 + n."""
    t = np.concatenate([np.arange(length) for length in lengths])
    episode = np.repeat(np.arange(len(lengths)), lengths)
    obs, last = np.stack([0 * t + 77, episode, t], axis=1), np.append(np.diff(episode) > 0, False)
    return {
        "obs": obs,
        "next_obs": obs + np.array([0, 0, 1]),
        "action": np.linspace(-1, 1, len(t))[:, None],
        "reward": 100 + np.arange(len(t)),
        "terminated": last & (episode % 2 == 0),
        "truncated": last & (episode % 2 == 1),
        "episode_id": episode,
        "t": t,
    }


def rows_by_hand(steps, n_step, gamma):
    """By each step's episode and place: its stack of two, reward, discount and last observation."""
    rows = {}
    for start, (_, episode, t) in enumerate(steps["obs"]):
        window = [
            i
            for i in range(start, start + n_step)
            if [episode] == [*steps["episode_id"][i : i + 1]]
        ]
        reward = sum(gamma**ahead * steps["reward"][i] for ahead, i in enumerate(window))
        discount = 0 if steps["terminated"][window[-1]] else gamma ** len(window)
        action = steps["action"][start, 0]
        rows[episode, t] = pytest.approx([max(t - 1, 0), action, reward, discount, t + len(window)])
    return rows


def demonstrated_in(buffers):
    rows = {}
    for store in (buffer.store for buffer in buffers):
        held = store.transitions(store.places)
        for i in np.flatnonzero(held["obs"][:, 1, 0] == 77):
            (_, _, before), (_, episode, t) = held["obs"][i]
            assert (episode, t) not in rows
            own = [held[name][i].flat[-1] for name in ("action", "reward", "discount", "next_obs")]
            rows[episode, t] = [before, *own]
    return rows


@pytest.mark.parametrize(("algorithm", "shuffled"), [("sac", False), ("apex_ddpg", True)])
def test_demonstrations_are_in_replay_earn_nothing_and_survive_a_resume(
    tmp_path, monkeypatch, spy, threads, algorithm, shuffled
):
    steps = shown()
    order = np.random.default_rng(0).permutation(17) if shuffled else slice(None)
    saved = {
        name: a[order] for name, a in steps.items() if shuffled or name not in ("t", "episode_id")
    }
    np.savez(tmp_path / "shown.npz", **saved)
    monkeypatch.setattr(slicing, "_FRAGMENT_BYTES", 3 * 36)  # three steps, so that episodes are cut
    buffers = spy(Buffer, "__init__", lambda _, buffer, *__: buffer)
    settings = {"n_step": 3, "frame_stack": 2, "gamma": 0.5, "num_replay_shards": 2}
    settings |= {"record_transitions": True, "observation_filter": "MeanStdFilter"}
    result = paceline.train(
        tiny(algorithm, **settings, demonstrations=tmp_path / "shown.npz"), tmp_path / "run"
    )
    assert demonstrated_in(buffers) == rows_by_hand(steps, 3, 0.5)
    assert (result.summary["steps_sampled"], result.summary["updates"]) == (24, 2 * (24 - 8) // 8)
    assert result.summary["replay_size"] == sum(len(buffer.store) for buffer in buffers)
    assert result.summary["episode_return_mean"] < 2
    assert saved_weights(result.path)["features.filter.count"] == 24

    (tmp_path / "shown.npz").unlink()
    buffers.clear()
    paceline.resume(result.path, total_steps=32, num_replay_shards=3)
    assert demonstrated_in(buffers) == rows_by_hand(steps, 3, 0.5)
    recorded = paceline.read_transitions(result.path)["obs"]
    assert (len(recorded), recorded[:, 0].max()) == (32, 0)


def test_they_are_trained_on_also_where_replay_is_not_saved(tmp_path, spy):
    np.savez(tmp_path / "shown.npz", **shown())
    rewards = spy(Sac, "update", lambda _, __, batch, step: batch.reward)
    twice = [tmp_path / "shown.npz"] * 2
    settings = tiny("sac", demonstrations=twice, checkpoint_replay=False, training_intensity=16)
    assert paceline.train(settings, tmp_path / "run").summary["replay_size"] == 24 + 34
    assert 0.45 < (torch.cat(rewards) >= 100).float().mean() < 0.85


@pytest.mark.parametrize("mask_in", ["info", "obs"])
def test_a_recorded_run_serves_as_demonstrations(tmp_path, spy, mask_in):
    doors = DOORS | {"env_config": {"mask_in": mask_in}}
    paceline.train(
        tiny("ppo", **doors, record_transitions=True, num_envs_per_worker=2), tmp_path / "a"
    )
    buffers = spy(Buffer, "__init__", lambda _, buffer, *__: buffer)
    paceline.train(tiny("dqn", **doors, demonstrations=str(tmp_path / "a")), tmp_path / "b")
    steps, held = (
        paceline.read_transitions(tmp_path / "a"),
        buffers[0].store.transitions(np.arange(24)),
    )
    order = np.lexsort([steps["t"], steps["episode_id"]])
    for name in ("action", "reward", "action_mask", "next_action_mask"):
        np.testing.assert_array_equal(held[name], steps[name][order])


def test_demonstrations_leave_a_choice_while_an_episode_goes_on(tmp_path):
    paceline.train(tiny("ppo", **DOORS, record_transitions=True), tmp_path / "a")
    steps = paceline.read_transitions(tmp_path / "a")
    steps["next_action_mask"][:] = steps["terminated"][1] = steps["truncated"][1] = False
    steps["terminated"][0] = True
    np.savez(tmp_path / "shown.npz", **steps)
    with pytest.raises(paceline.InputError, match="next_action_mask allows no action in row 1"):
        paceline.train(tiny("dqn", **DOORS, demonstrations=tmp_path / "shown.npz"), tmp_path / "b")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"action": None, "terminated": None}, "lacks the arrays action, terminated"),
        ({"obs": np.zeros((17, 4))}, r"obs is float64 \(17, 4\), and must be numbers of \(17, 3\)"),
        ({"reward": np.where(np.arange(17) == 6, np.nan, 0)}, "reward is not finite in row 6"),
        ({"obs": np.full((17, 3), 1e300)}, "obs is not finite in row 0"),
        ({"action": np.linspace(0, 2, 17)[:, None]}, r"action is outside Box\(.* in row 9"),
        ({"terminated": np.arange(17)}, "terminated does not fit bool in row 2"),
        ({"obs": np.array([{}] * 17)}, "obs holds pickled objects"),
        ({"reward": np.zeros(0)}, "holds no step"),
        ({"reward": np.zeros(1001)}, "raise replay_capacity by 1$"),
    ],
)
def test_bad_demonstrations_are_refused_before_the_start(tmp_path, changes, words):
    np.savez(tmp_path / "a.npz", **{k: v for k, v in (shown() | changes).items() if v is not None})
    with pytest.raises(paceline.InputError, match=f"^demonstrations='.*{words}"):
        paceline.train(tiny("sac", demonstrations=tmp_path / "a.npz"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("path", ["007", "1.10", "2026-12-26", "a #2"])
def test_a_path_stays_as_it_was_typed(path):
    settings = settings_from_arguments(
        ["sac-pendulum", f"init_from={path}", f"demonstrations={path}"]
    )
    assert (settings.origin.init_from, settings.replay.demonstrations) == (path, (path,))
    listed = settings_from_arguments(["sac-pendulum", "demonstrations=[007, 1.10]"])
    assert listed.replay.demonstrations == ("007", "1.10")


def test_other_sources_and_algorithms_are_refused(tmp_path, run):
    (tmp_path / "text.npz").write_text("no archive")
    for algorithm, source, words in [
        ("sac", tmp_path / "text.npz", "cannot be read"),
        ("sac", tmp_path / "none.npz", "must be a run directory or an .npz"),
        ("sac", tmp_path, "not a run directory"),
        ("ppo", run, "an off-policy setting"),
    ]:
        with pytest.raises(paceline.InputError, match=f"^demonstrations=.*{words}"):
            paceline.train(tiny(algorithm, demonstrations=source), tmp_path / "out")
