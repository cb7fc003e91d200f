"""What a run says of its time, and of training that did not happen."""

import contextlib
import time
from types import SimpleNamespace
from unittest import mock

import pytest

import paceline
from paceline.runtime.progress import Clock, Progress
from paceline.storage.config import settings_from
from paceline.storage.reports import EvaluationScores
from paceline_protos.v1.learner_pb2 import Status
from running import as_arguments, tiny, wait_for


@pytest.fixture
def now(monkeypatch):
    """The clock's time and CPU time, which stand still unless a test moves them."""
    now = SimpleNamespace(wall_s=0.0, cpu_s=0.0)
    fake = SimpleNamespace(monotonic=lambda: now.wall_s, process_time=lambda: now.cpu_s)
    monkeypatch.setattr("paceline.runtime.progress.time", fake)
    return now


def progress_of(settings):
    background = mock.Mock(**{"results.scores": EvaluationScores(), "callbacks.numbers": dict})
    return Progress(
        settings_from(settings),
        mock.MagicMock(),
        mock.Mock(),
        background,
        mock.Mock(restarts=0),
        id,
    )


def test_the_clock_runs_while_nobody_reads_it(now):
    with contextlib.closing(Clock(10)) as clock:
        for _ in range(3):
            now.wall_s += 0.75
            wait_for(lambda: clock._seen[0] == now.wall_s)
        assert (clock.read(), clock.pauses) == (12.25, 0)


def test_a_call_that_keeps_every_other_thread_waiting_is_no_pause(now, monkeypatch):
    monkeypatch.setattr("paceline.runtime.progress._TICK_S", 999)
    with contextlib.closing(Clock(0)) as clock:
        now.wall_s, now.cpu_s = 60, 59.5
        assert (clock.read(), clock.pauses) == (60, 0)


def test_a_pause_is_in_no_rate_though_the_roles_worked_through_it(now):
    with (progress := progress_of(tiny("ppo"))).clock_running():
        # The status just after the pause was asked for before it.
        for passed_s, steps in [(0.5, 50), (999, 50), (0.5, 100_000), (0.5, 100_050)]:
            now.wall_s += passed_s
            progress.take(Status(steps_sampled=steps, updates=steps // 10))
    report = progress.next_report()
    assert (report["wall_s"], report["steps_per_s"], report["updates_per_s"]) == (1.5, 100, 10)


def test_a_pause_does_not_use_up_max_time_s(tmp_path, monkeypatch, spy):
    monotonic, takes = time.monotonic, spy(Progress, "take")
    fake = SimpleNamespace(process_time=time.process_time)
    fake.monotonic = lambda: monotonic() + 9999 * bool(takes)
    monkeypatch.setattr("paceline.runtime.progress.time", fake)
    summary = paceline.train(tiny("sac", max_time_s=5000), tmp_path).summary
    assert (summary["stopped_by"], summary["wall_s"] < 5000) == ("total_steps", True)


@pytest.mark.parametrize(
    ("batch_mode", "steps", "hints"),
    [("complete_episodes", 0, 1), ("complete_episodes", 9, 0), ("truncate_episodes", 0, 0)],
)
def test_a_run_that_waits_for_its_first_episode_says_so_once(now, caplog, batch_mode, steps, hints):
    with (progress := progress_of(tiny("sac", batch_mode=batch_mode))).clock_running():
        for _ in range(20):
            now.wall_s += 0.5
            progress.take(Status(steps_sampled=steps))
    assert caplog.text.count("No episode has ended") == hints


def test_a_run_without_an_update_says_so_at_the_start_and_the_end(command, caplog):
    assert command("train", *as_arguments(tiny("sac", learning_starts=99)), "--out=r")[0] == 0
    first, last = caplog.messages
    assert "will make no update" in first
    assert "has made no update: it ended at step 24, within its warm-up of 99 steps" in last
    assert last in command("status", "r")[1]


def test_it_says_so_whatever_stopped_it(tmp_path, caplog):
    settings = {"learning_starts": 999, "total_steps": None, "stop_return": 0}
    paceline.train(tiny("sac", metrics_num_episodes_for_smoothing=1, **settings), tmp_path)
    (last,) = caplog.messages
    assert ("has made no update" in last, "within its warm-up" in last) == (True, True)


def test_skipped_updates_show_wherever_updates_do(command):
    settings = tiny("ppo", kl_stop=1e-6, lr=0.05, training_intensity=4, total_steps=40)
    code, out, _ = command("train", *as_arguments(settings), "--out=r")
    assert (code, "35 of 40 updates were skipped" in out) == (0, True)
    assert "35 of them skipped" in out
    assert "35 of them skipped" in command("status", "r")[1]
