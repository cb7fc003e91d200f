"""`paceline.start`, with every role in this process."""

import multiprocessing
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import paceline
from paceline.runtime.run import Run
from paceline.scripting.report_queue import ReportQueue
from paceline.storage.run_directory import RunDirectory
from paceline_learner.algorithms.sac import Sac
from running import read_json, read_reports, saved_state, saved_weights, slow, tiny, wait_for
from toy_envs import Counter

ENDLESS = tiny("sac", total_steps=None)


def after(run, updates):
    return next(report for report in run if report["updates"] >= updates)


def weights_of(policy):
    return {name: value.numpy() for name, value in policy._policy.state_dict().items()}


def assert_ended(run, status, stopped_by=None):
    summary = run.result.summary
    assert summary == read_json(run.path / "summary.json")
    assert (summary["status"], summary.get("stopped_by")) == (status, stopped_by)
    assert saved_state(run.path)["books"]["ledger"]["steps_sampled"] == summary["steps_sampled"]
    assert not RunDirectory(run.path).is_live


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_a_loop_gets_every_report_and_can_read_steer_and_stop(tmp_path, algorithm):
    reports, actions = [], set()
    with paceline.start(tiny(algorithm, total_steps=None), out=tmp_path) as run:
        for report in run:
            reports.append(report)
            actions.add(run.policy().act([0, 1, 2]).item())
            run.set(training_intensity=4)
            if report["target_intensity"] == 4 and len(actions) > 2:
                run.stop()
    assert reports == read_reports(tmp_path)
    assert_ended(run, "finished", "user")
    np.testing.assert_equal(weights_of(run.policy()), saved_weights(tmp_path))
    assert [(c["from"], c["to"]) for c in RunDirectory(tmp_path).read_changes()] == [(2, 4)]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert "driver" not in [thread.name for thread in threading.enumerate()]


def test_the_policy_is_a_copy_of_the_learners_weights_of_that_moment(tmp_path, monkeypatch, built):
    go_on, step, steps = threading.Event(), Counter.step, []

    def pauses_after_40(env, action):
        steps.append(action)
        if len(steps) > 40:
            go_on.wait()
        return step(env, action)

    monkeypatch.setattr(Counter, "step", pauses_after_40)
    with paceline.start(ENDLESS, tmp_path) as run:
        try:
            after(run, updates=8)  # all that 40 steps earn
            policy = run.policy()
            then = {name: t.numpy().copy() for name, t in built[0].policy.state_dict().items()}
            assert not (tmp_path / "checkpoints").exists()
        finally:
            go_on.set()
        after(run, updates=12)
        np.testing.assert_equal(weights_of(policy), then)
        assert run.policy().act([0, 1, 2]) != policy.act([0, 1, 2])


def test_break_stops_the_run_and_a_resume_goes_on(tmp_path, command):
    with paceline.start(ENDLESS, tmp_path / "a") as run:
        for report in run:
            if report["updates"]:
                break
    assert_ended(run, "finished", "user")
    assert "finished: its script stopped it" in command("status", "a")[1]
    stopped = run.result.summary
    with paceline.start(ENDLESS, tmp_path / "a", resume=True) as run:
        assert next(run)["steps_sampled"] >= stopped["steps_sampled"]
        after(run, stopped["updates"] + 1)
    assert run.result.summary["updates"] > stopped["updates"]


def test_leaving_the_block_at_once_leaves_a_checkpoint(tmp_path):
    with paceline.start(ENDLESS, tmp_path) as run:
        assert run.policy().act([0, 1, 2]).shape == (1,)
    assert_ended(run, "finished", "user")


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt(), paceline.RunError("x")])
def test_an_exception_in_the_block_makes_a_checkpoint_and_passes_on(tmp_path, error):
    with pytest.raises(type(error)) as caught, paceline.start(ENDLESS, tmp_path) as run:  # noqa: PT012
        after(run, updates=1)
        raise error
    assert caught.value is error
    assert error.__context__ is error.__cause__ is None
    assert_ended(run, "interrupted")


def test_without_a_block_it_trains_to_its_end_and_keeps_the_reports(tmp_path, caplog):
    run = paceline.start(tiny("sac", total_steps=80), tmp_path)
    wait_for((tmp_path / "summary.json").exists)
    run.set(training_intensity=9)  # as a loop may, which has not heard of the end yet
    assert caplog.messages == ["Not changing training_intensity, since training has ended."]
    assert list(run) == read_reports(tmp_path)
    assert list(run) == []
    run.stop()
    assert_ended(run, "finished", "total_steps")
    with pytest.raises(paceline.InputError, match="the run is not live"):
        run.set(training_intensity=9)

    with paceline.start(tiny("sac", total_steps=80), tmp_path, resume=True) as again:
        assert list(again) == []
    assert again.result == run.result
    np.testing.assert_equal(weights_of(again.policy()), saved_weights(tmp_path))


def test_set_takes_all_changes_or_none(tmp_path):
    with paceline.start(ENDLESS, tmp_path) as run:
        with pytest.raises(paceline.InputError) as caught:
            run.set(total_steps=1, lr=0.1, training_intensity=-1)
        assert [line.partition("=")[0] for line in caught.value.faults] == [
            "lr",
            "training_intensity",
        ]
        with pytest.raises(paceline.InputError, match="cannot go to or from 0"):
            run.set(num_workers=1)
        assert not (tmp_path / "changes.jsonl").exists()
        run.set(total_steps=np.int64(40), training_intensity="7/3")
        summary = run.wait().summary
    assert (summary["stopped_by"], summary["target_intensity"]) == ("total_steps", 7 / 3)


def test_set_tries_new_options_on_the_env(tmp_path, monkeypatch):
    reset = Counter.reset

    def refuses_options(env, seed=None, options=None):
        assert not options, "no such level"
        return reset(env, seed=seed)

    monkeypatch.setattr(Counter, "reset", refuses_options)
    with paceline.start(ENDLESS, tmp_path) as run:
        with pytest.raises(paceline.InputError, match="no such level"):
            run.set(env_options={"level": 3})
        after(run, updates=1)


@pytest.mark.parametrize(
    "notice", [list, slow(paceline.LiveRun.wait), slow(paceline.LiveRun.stop), id]
)
def test_a_failure_is_raised_once(tmp_path, notice):
    run = paceline.start(ENDLESS | {"lr": 1e30}, tmp_path)
    wait_for((tmp_path / "summary.json").exists)
    with pytest.raises(paceline.RunError, match="diverged"), run:
        notice(run)
    assert run.result.summary["status"] == "failed"


def test_a_callback_that_waits_for_the_policy_does_not_take_the_failure(tmp_path, monkeypatch):
    started, asked, answered = threading.Event(), threading.Event(), threading.Event()

    def asks(report):
        started.wait()
        asked.set()
        try:
            run.policy()
        finally:
            answered.set()

    monkeypatch.setattr(Sac, "update", lambda *_: asked.wait() / 0)
    monkeypatch.setattr(Run, "current_policy", lambda _: None)  # as when the learner is lost
    settings = ENDLESS | {"callbacks": SimpleNamespace(on_report=asks), "max_failures": 0}
    run = paceline.start(settings, tmp_path)
    started.set()
    wait_for(answered.is_set)
    with pytest.raises(paceline.RunError, match="ZeroDivisionError"):
        run.wait()


def test_a_process_that_the_script_forks_does_not_keep_the_run_live(tmp_path):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[999])
    with paceline.start(ENDLESS, tmp_path) as run:
        child.start()  # as an AsyncVectorEnv does
    try:
        assert_ended(run, "finished", "user")
        paceline.resume(tmp_path, total_steps=run.result.summary["steps_sampled"] + 4)
    finally:
        child.kill()
        child.join()


def test_start_raises_if_a_role_cannot_be_built(tmp_path, monkeypatch):
    monkeypatch.setattr(Sac, "__init__", lambda *_: 1 / 0)
    with pytest.raises(paceline.RunError, match="ZeroDivisionError"):
        paceline.start(ENDLESS | {"max_failures": 0}, tmp_path)
    assert read_json(tmp_path / "summary.json")["status"] == "failed"
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_loop_goes_on_through_a_restart(tmp_path, monkeypatch):
    update, crashes = Sac.update, [ZeroDivisionError()]

    def crashes_once_seen(*arguments):
        if seen and crashes:
            raise crashes.pop()
        return update(*arguments)

    seen = []
    monkeypatch.setattr(Sac, "update", crashes_once_seen)
    with paceline.start(ENDLESS, tmp_path) as run:
        for report in run:
            seen.append(report["wall_s"])
            run.policy()
            if report["restarts"] and report["updates"]:
                run.stop()
    kept = [report["wall_s"] for report in read_reports(tmp_path)]
    assert seen == sorted(seen)
    assert [each for each in seen if each in kept] == kept
    assert_ended(run, "finished", "user")


def test_two_runs_at_once_from_other_threads_leave_the_process_as_it_was(tmp_path):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = state()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(paceline.start, ENDLESS, tmp_path / "a").result()
    with first, paceline.start(tiny("ppo", total_steps=None), tmp_path / "b") as second:
        after(first, updates=1)
        first.stop()
        after(second, after(second, updates=1)["updates"] + 5)
    second.policy()
    assert_ended(first, "finished", "user")
    assert_ended(second, "finished", "user")
    assert state() == before


@pytest.mark.slow
def test_what_the_script_does_meanwhile_changes_nothing_in_a_run_that_repeats(tmp_path):
    settings = tiny("sac", max_lead_steps=0, total_steps=120)
    alone = paceline.train(settings, tmp_path / "alone")
    with paceline.start(settings, tmp_path / "watched") as run, torch.no_grad():
        for _ in run:
            torch.manual_seed(random.getrandbits(20))
            np.random.seed(0)
            run.policy().act([0, 1, 2])
    np.testing.assert_equal(saved_weights(run.path), saved_weights(alone.path))


def test_unread_reports_go_to_disk_and_come_back_in_order():
    queue, reports = ReportQueue(), [{"n": n, "text": "\n" * 1000} for n in range(1000)]
    for report in reports[:900]:
        queue.put(report)
    assert queue._file.name is not None
    read = [queue.get(0) for _ in range(500)]
    for report in reports[900:]:
        queue.put(report)
    queue.close()
    assert [*read, *iter(lambda: queue.get(0), None)] == reports
    assert queue._file.seek(0, 2) == 0
