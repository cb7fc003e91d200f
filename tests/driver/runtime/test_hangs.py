"""Updates that do not end, and roles that do not."""

import asyncio
import itertools
import threading
import time

import pytest

import paceline
from paceline.launchers.local.threads import ThreadLauncher
from paceline.launchers.protocol import FailureKind, Gone, Stopping, Stuck
from paceline.launchers.roles import RoleSpec, role_specs
from paceline.planning.planner import make_plan
from paceline.runtime.failures import RoleState
from paceline.runtime.progress import Progress
from paceline.system.exiting import LEFT_WORK_RUNNING
from paceline_core.policy.history import History
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.rpc.transport import Credentials
from paceline_core.settings.resolve import resolve
from paceline_learner.algorithms.ppo import Ppo
from paceline_learner.algorithms.sac import Sac
from paceline_learner.pacing.pacer import Pacer
from running import TINY, TINY_ROUNDS, wait_for
from toy_envs import Counter

pytestmark = pytest.mark.usefixtures("threads")


@pytest.fixture
def never():
    """An event for the threads that a test abandons."""
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def hung(monkeypatch, never):
    """The steps at which updates have hung. On a busy machine no role counts as frozen."""
    steps = []

    def hangs_from_step_40(algorithm, batch, step):
        if step >= 40:
            steps.append(step)
            never.wait()
        return updates[type(algorithm)](algorithm, batch, step)

    updates = {kind: kind.update for kind in (Sac, Ppo)}
    for kind in updates:
        monkeypatch.setattr(kind, "update", hangs_from_step_40)
    monkeypatch.setattr(RoleState, "silence", None)
    return steps


@pytest.mark.slow
def test_an_update_that_always_hangs_restarts_the_run_and_then_fails_it(tmp_path, caplog, hung):
    """Under `free`, where workers get further each time."""
    settings = {"role_timeout_s": 0.2, "max_failures": 2, "training_intensity": "free"}
    with pytest.raises(
        paceline.RunError, match=r"(?s)learner failed.*hangs_from.*hung in one update.*2 failures"
    ):
        paceline.train(TINY | settings, tmp_path)
    assert "learner failed, so the run restarts" in caplog.text


def test_a_hung_update_does_not_outlast_max_time_s(tmp_path, monkeypatch, hung):
    take = Progress.take

    def late_once_hung(progress, status):
        take(progress, status)
        progress.wall_s += 1000 * bool(hung)

    monkeypatch.setattr(Progress, "take", late_once_hung)
    settings = {"role_timeout_s": 0.5, "max_time_s": 999, "checkpoint_interval_s": 500}
    with pytest.raises(paceline.RunError, match=r"(?s)hangs_from.*hung in one update"):
        paceline.train(TINY_ROUNDS | settings, tmp_path)
    assert len(hung) == 1


@pytest.mark.parametrize(
    ("workers", "longest_s", "ending", "signalled", "limit_s"),
    [
        (1, 0, False, False, 300),
        (1, 50, False, False, 500),
        (1, 0, True, False, 30),
        (1, 50, True, True, 500),
        (1, None, True, False, 300),  # the first
        (1, None, True, True, 30),
        (0, 0, True, False, None),  # a breakpoint
        (0, 0, True, True, 30),
    ],
)
def test_how_long_an_update_may_take(workers, longest_s, ending, signalled, limit_s):
    role = RoleState(
        role_specs(make_plan(resolve(TINY | {"num_workers": workers})), Credentials(""))[0]
    )
    role.take(Stuck("learner", limit_s - 1 if limit_s else 1e9, longest_s, ""))
    assert role.hang(ending, signalled) is None
    if limit_s:
        role.take(Stuck("learner", limit_s, longest_s, ""))
        assert role.hang(ending, signalled).kind is (
            FailureKind.FATAL if ending else FailureKind.HUNG
        )


def test_many_updates_in_a_row_are_not_one_long_one():
    heartbeat, looks = Heartbeat(), []
    for length in (1, 3, 1):
        heartbeat.enter_update()
        looks += [heartbeat.beats_in_update() for _ in range(length)]
    heartbeat.leave_update()
    assert (looks, heartbeat.beats_in_update(), heartbeat.longest_update_beats) == (
        [0, 0, 1, 2, 0],
        0,
        2,
    )


def test_a_run_is_watched_while_a_worker_closes_and_its_successor_waits(tmp_path, monkeypatch, spy):
    polls, steps, step, life = spy(Progress, "take"), itertools.count(), Counter.step, []

    def breaks_once(env, action):
        if threading.current_thread().name == "worker-0":
            life.append("stepped")
            env.is_broken = next(steps) == 5
            assert not env.is_broken
        return step(env, action)

    def closes_slowly(env):
        if getattr(env, "is_broken", False):
            seen = len(polls)
            wait_for(lambda: len(polls) > seen + 20)
            life.append("closed")

    monkeypatch.setattr(Counter, "step", breaks_once)
    monkeypatch.setattr(Counter, "close", closes_slowly)
    assert paceline.train(TINY | {"total_steps": 24}, tmp_path).summary["restarts"] == 1
    assert life.index("closed") == 6


def test_a_role_that_never_closes_is_named(tmp_path, monkeypatch, caplog, never):
    def close(_):
        if threading.current_thread().name == "worker-0":
            never.wait()

    monkeypatch.setattr(Counter, "close", close)
    monkeypatch.setattr(RoleSpec, "grace_period_s", lambda s, in_full: 0.2 if s.has_envs else 99)
    assert paceline.train(TINY | {"total_steps": 24}, tmp_path).summary["status"] == "finished"
    assert caplog.text.count("before it had closed") == 1
    assert "worker-0 was abandoned before it had closed, since it got no further" in caplog.text


def test_a_close_that_raises_is_told(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Counter, "close", lambda _: 1 / 0)
    assert paceline.train(TINY | {"total_steps": 24}, tmp_path).summary["status"] == "finished"
    assert "worker-0 failed as it closed: ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("code", "told"),
    [(0, None), (LEFT_WORK_RUNNING, "were cut off"), (1, "broke"), (None, "broke")],
)
def test_an_unclean_exit_of_a_closing_role_is_told(tmp_path, monkeypatch, caplog, code, told):
    launcher = ThreadLauncher(tmp_path.joinpath)
    monkeypatch.setattr(launcher, "_start", id)
    monkeypatch.setattr(launcher, "_stop", id)
    events = [Stopping("learner", closing=True), Gone("learner", "it broke", code)]
    monkeypatch.setattr(launcher, "_events", lambda _: events)
    launcher.start(role_specs(make_plan(resolve(TINY)), Credentials(""))[:1])
    launcher.close()
    assert [told in message for message in caplog.messages] == [True] * bool(told)


def test_a_failed_env_that_never_closes_does_not_hold_up_its_successor(
    tmp_path, monkeypatch, never
):
    steps, step = itertools.count(), Counter.step

    def breaks_once(env, action):
        env.is_broken = next(steps) == 5
        assert not env.is_broken
        return step(env, action)

    monkeypatch.setattr(Counter, "step", breaks_once)
    monkeypatch.setattr(Counter, "close", lambda env: vars(env).get("is_broken") and never.wait())
    monkeypatch.setattr("paceline.launchers.base._GRACE_AFTER_FAILURE_S", 0.1)
    settings = TINY | {"total_steps": 24, "env_timeout_s": 1e6}
    assert paceline.train(settings, tmp_path).summary["restarts"] == 1


@pytest.mark.parametrize("role", ["worker-0", "evaluator"])
def test_a_policy_that_hangs_is_found_as_a_hung_env_is(tmp_path, monkeypatch, never, role):
    choose = History.choose

    def hangs_there(*arguments):
        if threading.current_thread().name == role:
            never.wait()
        return choose(*arguments)

    silence = RoleState.silence.fget  # on a busy machine, no other role counts as frozen
    of_that_role = lambda watched: silence(watched) if watched.spec.name == role else None  # noqa: E731
    monkeypatch.setattr(RoleState, "silence", property(of_that_role))
    monkeypatch.setattr(History, "choose", hangs_there)
    settings = {"total_steps": 24, "evaluation_interval_steps": 24, "env_timeout_s": 0.3}
    with pytest.raises(paceline.RunError, match=f"{role} failed: .*policy or callback"):
        paceline.train(TINY | settings | {"max_failures": 1}, tmp_path)


def test_workers_get_no_permit_while_the_driver_is_stopped(tmp_path, monkeypatch, spy):
    take, counts = Progress.take, []
    gates = spy(asyncio.Event, "clear", lambda _, gate: gate)
    requests = spy(Pacer, "request_permit")

    def stands_still_once(progress, status):
        if status.steps_sampled and len(counts) < 2:
            counts.append(status.steps_sampled)
            if len(counts) == 1:
                wait_for(lambda: gates and not gates[-1].is_set())
                before = len(requests)
                time.sleep(0.3)  # in which a worker that was not held back would get many
                assert len(requests) == before
        take(progress, status)
        progress.wall_s += 1000 * (len(counts) == 2 and status.steps_sampled > counts[1])

    monkeypatch.setattr("paceline_learner.serving.service._DRIVER_SILENCE_S", 0.05)
    monkeypatch.setattr(Progress, "take", stands_still_once)
    summary = paceline.train(TINY | {"max_time_s": 999}, tmp_path).summary
    assert (summary["steps_sampled"] > counts[1], summary["restarts"]) == (True, 0)


def test_a_run_whose_few_updates_were_all_skipped_fails_whatever_ends_it(tmp_path, monkeypatch):
    take = Progress.take

    def late_after_one(progress, status):
        take(progress, status)
        progress.wall_s += 1000 * bool(status.updates)

    monkeypatch.setattr(Progress, "take", late_after_one)
    monkeypatch.setattr(Sac, "critic_loss", lambda _, q, *__: q.sum() * float("nan"))
    monkeypatch.setattr("paceline_learner.trainer._SKIPS_TO_FAIL", 10**9)
    monkeypatch.setattr("paceline_learner.trainer._FINAL_SKIPS_TO_FAIL", 10**9)
    with pytest.raises(paceline.RunError, match=r"the loss of all [\d,]+ updates"):
        paceline.train(TINY | {"max_time_s": 999}, tmp_path)
