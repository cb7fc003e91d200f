"""Whole runs with several learners."""

import ipaddress
import signal
import threading

import numpy as np
import psutil
import pytest
from torch.utils._pytree import tree_map

import paceline
from paceline_core.data.state import split_states
from paceline_core.errors import RunError
from paceline_learner.follower import Follower, _Replica
from paceline_learner.off_policy.loop import BatchSource
from paceline_learner.on_policy.loop import RoundLoop
from paceline_learner.parallel.group import Group
from paceline_learner.parallel.orders import Orders
from paceline_learner.training.saving import state_of
from paceline_replay.client.shards import PrioritizedReader
from running import (
    read_json,
    read_reports,
    record,
    saved_state,
    saved_weights,
    slow,
    start_training,
    tiny,
    tiny_offline,
    wait_for,
)

FILTERED = {"observation_filter": "MeanStdFilter"}
MEMORY = {"recurrent": "lstm", "recurrent_size": 4, "max_seq_len": 3}
DOORS = {"env": "space_envs:Doors"}
AGENTS = {"env": "agent_envs:Unlike", "policies": "separate"}
RUNS = {
    "apex_dqn": ("apex_dqn", FILTERED | {"env": "CartPole-v1", "num_replay_shards": 2}),
    "flash_sac": ("flash_sac", {"num_atoms": 5}),
    "hindsight": ("sac", {"env": "goal_envs:GoalCounter", "hindsight": True}),
    "r2d2": ("apex_dqn", DOORS | MEMORY | {"burn_in": 2}),
    "one sequence": ("sac", MEMORY | {"max_seq_len": 8}),
    "policies": ("dqn", AGENTS),
    "policies in rounds": ("impala", AGENTS),
}
ROUNDS = {
    "ppo": ("ppo", FILTERED | {"kl_target": 1e-5, "training_intensity": 3}),
    "kl_stop": ("ppo", {"kl_stop": 1e-5, "training_intensity": 3}),
    "memory": ("ppo", MEMORY | {"train_batch_size": 16, "minibatch_size": 10}),
    "few sequences": ("appo", MEMORY | {"max_seq_len": 4, "target_network_update_freq": 12}),
    "a2c": ("a2c", {"minibatch_size": 8, "training_intensity": 1}),
    "pqn": ("pqn", DOORS),
    "central": ("ppo", FILTERED | {"env": "agent_envs:CuesWithState", "central_critic": True}),
}


def settings_of(algorithm, own, learners):
    own = {"num_workers": 1, "total_steps": 48, "reproducible": True} | own
    return tiny(algorithm, **own, num_learners=learners)


def assert_replicas_are_equal(algorithms, learners):
    """Each learner builds its policies in their order, and they differ in their spaces."""
    by_policy = {}
    for algorithm in algorithms:
        by_policy.setdefault(algorithm.policy.spec_json, []).append(state_of(algorithm))
    for first, *others in by_policy.values():
        assert len(others) == learners - 1
        for other in others:
            np.testing.assert_equal(other, first)


def counts(result):
    return [result.summary[key] for key in ("steps_sampled", "steps_trained", "updates")]


@pytest.fixture
def compared(monkeypatch, built):
    """Has each run wait for its followers to catch up with the last order, before they stop."""
    given, obeyed = [], []
    give, obey, stop = Orders._give, _Replica.obey, Follower.stop

    def giving(self, **order):
        given.extend(() if "piece" in order else self._links)
        give(self, **order)

    def stopping(self):
        wait_for(lambda: len(obeyed) == len(given))
        stop(self)

    monkeypatch.setattr(Orders, "_give", giving)
    monkeypatch.setattr(_Replica, "obey", lambda *arguments: obeyed.append(obey(*arguments)))
    monkeypatch.setattr(Follower, "stop", stopping)
    return built


@pytest.mark.parametrize("case", [case if case == "apex_dqn" else slow(case) for case in RUNS])
def test_three_learners_stay_equal_and_make_the_updates_of_one(case, tmp_path, threads, compared):
    several = paceline.train(settings_of(*RUNS[case], 3), tmp_path / "three")
    assert_replicas_are_equal(compared, 3)
    assert counts(several) == counts(paceline.train(settings_of(*RUNS[case], 1), tmp_path / "one"))
    assert several.summary["updates"] > 5
    assert several.summary["restarts"] == 0


@pytest.mark.slow
def test_offline_learners_stay_equal(tmp_path, threads, compared):
    dataset = record(tmp_path / "data")
    compared.clear()
    settings = tiny_offline("iql", dataset, num_learners=2, **FILTERED)
    del settings["num_workers"]
    assert paceline.train(settings, tmp_path / "run").summary["updates"] == 12
    assert_replicas_are_equal(compared, 2)


@pytest.mark.parametrize("case", [case if case == "ppo" else slow(case) for case in ROUNDS])
def test_an_on_policy_run_is_that_of_one_learner(case, tmp_path, threads, compared):
    """Its fragments are the same, unlike the draws from replay."""
    several = paceline.train(settings_of(*ROUNDS[case], 3), tmp_path / "three")
    assert_replicas_are_equal(compared, 3)
    one = paceline.train(settings_of(*ROUNDS[case], 1), tmp_path / "one")
    assert counts(several) == counts(one)
    assert several.summary["updates_skipped"] == one.summary["updates_skipped"]
    assert bool(one.summary["updates_skipped"]) == (case == "kl_stop")

    def assert_close(*pair):
        np.testing.assert_allclose(*pair, atol=2e-5, rtol=1e-3)

    tree_map(assert_close, saved_weights(several.path), saved_weights(one.path))
    for states in zip(
        *(split_states(saved_state(r.path)).values() for r in (several, one)), strict=True
    ):
        tree_map(assert_close, *(state["trainee"]["latest"] for state in states))


@pytest.mark.slow
def test_weights_and_observations_are_encrypted_if_calls_are(
    tmp_path, threads, compared, spy, monkeypatch
):
    monkeypatch.setattr("paceline_core.rpc.transport.PIECE_BYTES", 100)
    monkeypatch.setattr("paceline.launchers.certificates.stays_on_loopback", lambda _: False)
    broadcasts = spy(Group, "broadcast_")
    paceline.train(settings_of(*ROUNDS["memory"], 3), tmp_path)
    assert_replicas_are_equal(compared, 3)
    assert not broadcasts


@pytest.mark.slow
def test_every_learner_draws_rows_of_its_own_and_returns_their_errors(tmp_path, threads, spy):
    def note(rows, reader, *_):
        return reader, rows["row_id"].tolist(), rows["weight"].max()

    draws = spy(PrioritizedReader, "draw", note)
    errors = spy(PrioritizedReader, "update", lambda _, reader, ids, __: (reader, ids.tolist()))
    paceline.train(settings_of("apex_dqn", DOORS | {"total_steps": 96}, 2), tmp_path)
    drawn, returned = {}, {}
    for found, notes in (drawn, draws), (returned, errors):
        for reader, ids, *_ in notes:
            found.setdefault(reader, []).extend(ids)
    first, second = drawn.values()
    assert first != second
    assert len(first) == len(second) == 4 * read_reports(tmp_path)[-1]["updates"]
    for reader, ids in drawn.items():
        assert returned[reader] == ids[: len(returned[reader])]
        assert len(returned[reader]) > len(ids) / 2
    assert min(largest for *_, largest in draws) < 1  # by all of replay, and not by each share


@pytest.mark.slow
def test_a_reproducible_run_repeats(tmp_path, threads):
    runs = [paceline.train(settings_of("sac", {}, 3), tmp_path / name) for name in "ab"]
    np.testing.assert_equal(*(saved_weights(run.path) for run in runs))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_a_checkpoint_resumes_on_any_number_of_learners(algorithm, tmp_path, threads, compared):
    def settings(steps):
        return settings_of(algorithm, FILTERED | {"total_steps": steps}, 1)

    paceline.train(settings(24), run := tmp_path / "run")
    compared.clear()
    paceline.resume(run, {"num_learners": 2, "total_steps": 48})
    assert_replicas_are_equal(compared, 2)
    last = paceline.resume(run, {"num_learners": 1, "total_steps": 72})
    assert counts(last) == counts(paceline.train(settings(72), tmp_path / "whole"))


@pytest.mark.slow
def test_a_round_that_was_cut_short_goes_on_with_more_learners(
    tmp_path, threads, compared, monkeypatch
):
    settings = settings_of("ppo", {"total_steps": 8, "training_intensity": 6}, 1)
    whole, train = paceline.train(settings, tmp_path / "whole"), RoundLoop._train

    reached = threading.Event()

    def stops_early(loop, work):
        if loop._pacer.updates == 3:
            reached.set()
            wait_for(lambda: loop._pacer._pacer.end_reason)
        return train(loop, work)

    with monkeypatch.context() as patch:
        patch.setattr(RoundLoop, "_train", stops_early)
        with paceline.start(settings, out=tmp_path / "cut") as live:
            wait_for(reached.is_set)
            live.stop()
    assert saved_state(tmp_path / "cut")["loop"]["work"]["rows"]
    compared.clear()
    assert counts(paceline.resume(tmp_path / "cut", {"num_learners": 2})) == counts(whole)
    assert_replicas_are_equal(compared, 2)
    for name, weights in saved_weights(tmp_path / "cut").items():
        np.testing.assert_allclose(weights, saved_weights(whole.path)[name], atol=2e-5)


@pytest.mark.slow
def test_a_run_stops_cleanly_while_a_follower_waits_for_a_batch(tmp_path, threads, monkeypatch):
    draw, waiting, ended = BatchSource.draw, threading.Event(), threading.Event()

    def waits_on_followers(source, *arguments):
        if not threading.current_thread().name.startswith("prefetch"):
            waiting.set()
            ended.wait()
        return draw(source, *arguments)

    monkeypatch.setattr(BatchSource, "draw", waits_on_followers)
    try:
        with paceline.start(settings_of("sac", {}, 2), out=tmp_path) as live:
            assert waiting.wait(200)
            live.policy()  # which an update under way would hold up
            live.stop()
    finally:
        ended.set()
    assert live.result.summary["status"] == "finished"
    assert live.result.summary["updates"] == live.result.summary["restarts"] == 0


@pytest.mark.slow
def test_a_followers_own_error_fails_the_run_by_its_name(tmp_path, threads):
    own = {"algorithm": "twin_algorithms:FailsWithMoreRows", "train_batch_size": 9}
    with pytest.raises(RunError, match="learner-1 failed: the key '' cannot name a number"):
        paceline.train(settings_of("sac", {}, 2) | own, tmp_path)


def learners_of(run):
    roles = read_json(run / "run.json")["roles"] if (run / "run.json").exists() else []
    return [psutil.Process(role["pid"]) for role in roles if role["role"] == "learner"]


@pytest.mark.slow
def test_processes_stay_equal_and_on_loopback_and_end_with_an_interrupt(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    own = {"algorithm": "twin_algorithms:Traced", "algorithm_config": {"folder": str(folder)}}
    settings = settings_of("sac", {"total_steps": 10**9, "train_batch_size": 9}, 2) | own
    with start_training(settings, tmp_path) as process:
        process.wait_for(lambda: any(r["updates"] > 20 for r in read_reports(tmp_path / "run")))
        for learner in (learners := learners_of(tmp_path / "run")):
            sockets = learner.net_connections("inet")
            assert sum(each.status == "LISTEN" for each in sockets) == 2  # gRPC's and gloo's
            for end in (end for each in sockets for end in (each.laddr, each.raddr) if end):
                address = ipaddress.ip_address(end.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
        process.popen.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert "failed" not in process.stderr
        assert not process.family()
    first, second = ((folder / str(each.pid)).read_text().split() for each in learners)
    assert len(first) == 2 * read_reports(tmp_path / "run")[-1]["updates"]
    assert first[::2] == second[::2]
    assert ({*first[1::2]}, {*second[1::2]}) == ({"4"}, {"5"})
    for log in (tmp_path / "run/logs").glob("learner*"):
        assert log.read_text().endswith("stopped\n")
        assert "Traceback" not in log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "fault"), [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGKILL)]
)
def test_a_lost_learner_is_recovered_from(rank, fault, tmp_path):
    own = {"total_steps": 1200, "reproducible": False, "checkpoint_interval_s": 0.2}
    settings, run = settings_of("sac", own, 2) | {"role_timeout_s": 4}, tmp_path / "run"
    with start_training(settings, tmp_path) as process:
        process.wait_for(lambda: list(run.glob("checkpoints/step-*")))
        learners_of(run)[rank].send_signal(fault)
        assert process.wait() == 0, process.stderr
        assert f"{['learner', 'learner-1'][rank]} failed, so the run restarts" in process.stderr
        assert not process.family()
    last = read_reports(run)[-1]
    assert (last["steps_sampled"], last["updates"]) == (1200, (1200 - 8) * 2 // 8)


@pytest.mark.slow
@pytest.mark.parametrize("case", [RUNS["flash_sac"], ROUNDS["ppo"]], ids=["flash_sac", "ppo"])
def test_a_warm_start_reaches_every_learner(case, tmp_path, threads, compared):
    earlier = paceline.train(settings_of(*case, 1), tmp_path / "earlier")
    compared.clear()
    paceline.train(settings_of(*case, 2) | {"init_from": str(earlier.path)}, tmp_path / "run")
    assert_replicas_are_equal(compared[-2:], 2)
