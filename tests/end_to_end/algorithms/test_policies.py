"""Several policies in one learner: each is paced, saved and restored as a single one is."""

import time
from fractions import Fraction

import numpy as np
import pytest
import safetensors.numpy

import paceline
from agent_envs import Lives
from chaos import adam_steps
from paceline_core.data.state import pack, split_states, unpack
from paceline_core.errors import RunError
from paceline_core.policy.files import join_policies, policy_file, split_policies
from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.learner import Learner
from paceline_learner.pacing.ledgers import Ledgers
from paceline_learner.pacing.pacer import Pacer
from paceline_learner.snapshots import Pool
from paceline_replay.server.buffer import Buffer
from running import (
    ON_POLICY,
    Process,
    in_threads,
    saved_state,
    saved_weights,
    slow,
    tiny,
    train_in_threads,
)

INTENSITY = Fraction(7, 3)
# In each game, a takes 3 steps in two lives, b takes 6 and c takes 2.
UNEVEN = {
    "env": "agent_envs:Lives",
    "policies": "separate",
    "training_intensity": str(INTENSITY),
    "record_transitions": True,
    "total_steps": 200,
}
SPREAD_OUT = {"num_workers": 2, "num_replay_shards": 2, "num_envs_per_worker": 2}
GAME = {
    "env": "agent_envs:Nim",
    "self_play": True,
    "self_play_interval_steps": 20,
    "self_play_pool_size": 3,
    "evaluation_interval_steps": None,
}


def assert_exact(run, summary, algorithm):
    """By the recording, and by each optimiser's own count."""
    agents, states = paceline.read_transitions(run)["agent"], split_states(saved_state(run))
    warmup, rows = (0, 4) if algorithm in ON_POLICY else (8, 8)
    assert len(agents) == summary["steps_sampled"]
    made = {}
    for name, state in states.items():
        (made[name],) = set(adam_steps(state["trainee"]))
        assert made[name] == INTENSITY * ((agents == name).sum() - warmup) // rows
    assert summary["updates"] == sum(made.values())
    assert made["c"] < made["a"] < made["b"]


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [
        ("dqn", SPREAD_OUT),
        ("appo", SPREAD_OUT),
        slow("ppo", {"env": "agent_envs:lives_in_turns", "central_critic": True}),
        slow("apex_dqn", SPREAD_OUT | {"recurrent": "gru", "max_seq_len": 4}),
        slow("pqn", SPREAD_OUT | {"batch_mode": "complete_episodes"}),
        slow("impala", SPREAD_OUT | {"reproducible": True}),
    ],
)
def test_each_policy_gets_what_its_own_steps_earn_also_across_a_resume(tmp_path, algorithm, more):
    summary = train_in_threads(tiny(algorithm, **UNEVEN | more), tmp_path).summary
    assert_exact(tmp_path, summary, algorithm)
    with in_threads():
        summary = paceline.resume(tmp_path, total_steps=400, num_replay_shards=3).summary
    assert summary["steps_sampled"] >= 400
    assert_exact(tmp_path, summary, algorithm)


def test_a_policy_trains_on_its_own_agents_steps_alone(tmp_path, spy):
    seen = spy(Dqn, "update", lambda _, dqn, batch, step: (dqn.policy.spec.spaces, batch, step))
    summary = paceline.train(tiny("dqn", **UNEVEN), tmp_path).summary
    last_steps = {}
    for spaces, batch, step in seen:
        (agent,) = spaces.agents
        assert set(batch.obs["obs"][:, 2].tolist()) == {"abc".index(agent)}
        last_steps[agent] = step
    # Schedules follow the run's steps, of which c has under a fifth.
    assert len(last_steps) == 3
    assert all(0.8 < step / summary["steps_sampled"] <= 1 for step in last_steps.values())


def test_in_lockstep_a_fragment_is_counted_before_the_next_is_permitted(tmp_path, monkeypatch):
    """Its parts are of any size, so timing would otherwise decide which weights come next."""
    ask, settle, open_permits = Ledgers.ask, Pacer.settle, []

    def noting(ledgers, *worker):
        open_permits.append(len(ledgers.first.open_permits))
        ask(ledgers, *worker)

    monkeypatch.setattr(Ledgers, "ask", noting)
    monkeypatch.setattr(Pacer, "settle", lambda *given: time.sleep(0.01) or settle(*given))
    paceline.train(tiny("ppo", **UNEVEN | {"total_steps": 60}, max_lead_steps=0), tmp_path)
    assert set(open_permits) == {0}


def test_a_resume_gives_each_policy_its_own_state_and_rows(tmp_path, spy):
    def rows():
        stores = [buffer.store for buffer in buffers[-3:]]
        return [store.transitions(store.places) for store in stores]

    buffers = spy(Buffer, "__init__", lambda _, buffer, *rest: buffer)
    paceline.train(tiny("dqn", **UNEVEN, prioritized_replay=True), tmp_path)
    saved = [own["trainee"]["algorithm"] for own in split_states(saved_state(tmp_path)).values()]
    before = saved, rows()

    def held(_, learner, *rest):
        states = [unpack(pack(policy.trainer.state())) for policy in learner._policies]
        return [state["algorithm"] for state in states], rows()

    after = spy(Learner, "restore", held)
    sent = spy(Buffer, "refill", lambda _, buffer, request, schema: request.pieces)
    log = sum(path.stat().st_size for path in tmp_path.glob("fragments/*.log"))
    paceline.resume(tmp_path, total_steps=220)
    np.testing.assert_equal(after, [before])
    assert 0 < sum(len(piece.fragment) for pieces in sent for piece in pieces) < log


@pytest.mark.slow
def test_the_log_is_trimmed_around_the_rows_of_a_policy_that_has_stopped_acting(
    tmp_path, monkeypatch, spy
):
    living = Lives._living  # c takes part in the first game alone
    monkeypatch.setattr(
        Lives, "_living", lambda e: [a for a in living(e) if a != "c" or not e.game]
    )
    monkeypatch.setattr("paceline.storage.fragment_log._SEGMENT_BYTES", 10_000)
    small = {"replay_capacity": 10, "rollout_fragment_length": 1, "training_intensity": 0.1}
    more = {"record_transitions": False, "total_steps": 600}
    summary = paceline.train(tiny("dqn", **UNEVEN | small | more), tmp_path).summary
    firsts = sorted(int(path.stem) for path in tmp_path.glob("fragments/*.log"))
    assert firsts[0] == 0
    assert firsts[1] > 150

    sizes = spy(Learner, "restore", lambda _, learner, data, rows, evaluations: list(rows))
    paceline.resume(tmp_path, total_steps=610)
    assert sizes == [[10, 10, 2]] == [[own["replay_size"] for own in summary["by_policy"].values()]]


def test_the_pool_is_bounded_and_comes_back_from_a_checkpoint(tmp_path, spy):
    paceline.train(tiny("ppo", **GAME, total_steps=130), tmp_path)
    pool = saved_state(tmp_path)["pool"]
    assert (pool["made"], len(set(pool["kept"]))) == (7, 3)

    given = spy(Pool, "newer_than")
    paceline.resume(tmp_path, total_steps=200)
    assert given[0] == (7, pool["kept"])
    assert sum(len(new) for _, new in given) == 3 + given[-1][0] - 7  # each is sent once
    assert saved_state(tmp_path)["pool"]["made"] > 7


@pytest.mark.parametrize("algorithm", ["dqn", slow("appo")])
def test_self_play_of_two_policies_repeats_under_reproducible(tmp_path, algorithm):
    more = {"policies": "separate", "reproducible": True, "record_transitions": True}
    settings = tiny(algorithm, **GAME | SPREAD_OUT | more, total_steps=300)
    runs = [train_in_threads(settings, tmp_path / name).path for name in "ab"]
    first, second = (
        [
            saved_weights(run),
            paceline.read_transitions(run),
            [safetensors.numpy.load(each) for each in saved_state(run)["pool"]["kept"]],
        ]
        for run in runs
    )
    np.testing.assert_equal(first, second)


def test_a_failure_of_any_policy_ends_the_run(tmp_path, monkeypatch):
    update = Dqn.update

    def fails_for_c(dqn, *arguments):
        if dqn.policy.spec.spaces.agents == ("c",):
            raise ZeroDivisionError("the loss of c")
        return update(dqn, *arguments)

    monkeypatch.setattr(Dqn, "update", fails_for_c)
    with pytest.raises(RunError, match="the loss of c"):
        paceline.train(tiny("dqn", **UNEVEN | {"total_steps": None}, max_failures=0), tmp_path)


_HANGS = """
import threading
from paceline_learner.algorithms.dqn import Dqn
from running import tiny, train_in_threads

Dqn.update = lambda *_: threading.Event().wait()
settings = {"env": "agent_envs:Cues", "policies": "separate", "num_workers": 1, "max_failures": 0}
hasty = {"role_timeout_s": 1, "checkpoint_interval_s": 0.2, "total_steps": 1000}
train_in_threads(tiny("dqn", **settings, **hasty), "run")
"""


@pytest.mark.slow
def test_a_hung_policy_does_not_keep_the_users_process_from_exiting(tmp_path):
    """Nor do the other policy and a checkpoint, which wait behind it."""
    with Process("-c", _HANGS, cwd=tmp_path) as script:
        assert script.wait() == 1
        assert "hung in one update" in script.stderr


def test_stop_return_is_of_the_mean_over_agents(tmp_path):
    """A life of a, b or c returns about 50, 215 or 72."""
    settings = tiny("dqn", **UNEVEN, metrics_num_episodes_for_smoothing=4)
    for stop_return, stopped_by in [(100, "stop_return"), (130, "total_steps")]:
        run = paceline.train(settings | {"stop_return": stop_return}, tmp_path / stopped_by)
        assert run.summary["stopped_by"] == stopped_by


def test_a_file_of_policies_gives_each_back_whatever_its_name():
    arrays = [{"network.0": np.arange(3.0)}, {"obs/a.b": np.ones(2, np.float32)}]
    files = {"1.a/": policy_file(arrays[0], "first"), "0": policy_file(arrays[1], "second")}
    found = split_policies(join_policies(files))
    assert list(found) == list(files)
    np.testing.assert_equal([*map(safetensors.numpy.load, found.values())], arrays)
