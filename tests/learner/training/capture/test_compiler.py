"""The `compile` setting, with a real compiler."""

import os
import shutil
import sys
import threading
from concurrent.futures import Future
from unittest import mock

import numpy as np
import pytest
import torch

import paceline
from paceline.algorithms import Ppo
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.pacing.policy_pacer import PolicyPacer
from paceline_learner.training.capture import libraries
from paceline_learner.training.capture.captured import Captured
from paceline_learner.training.capture.compiler import Compiler
from running import TINY, Process, read_reports, saved_weights, slow, tiny, wait_for
from toy_envs import Counter

FALLING = [[0, 0.01], [400, 0.001]]
SHORT = tiny("ddpg", lr=FALLING, observation_filter="MeanStdFilter", total_steps=200)
REPEATABLE = SHORT | {"reproducible": True, "compile": True}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return libraries.cache_folder()


@pytest.fixture
def long_enough(monkeypatch):
    monkeypatch.setattr("paceline_learner.training.capture.compiler._BUILD_IN_BENCHMARKS", -1)


def train_until(monkeypatch, condition, settings, out):
    """The env pays the return that stops the run, 100 steps after the condition has come true."""
    step, left = Counter.step, [100]

    def stepping(env, action):
        left[0] -= bool(condition())
        return step(env, action)[0], 1e6 * (left[0] < 0), left[0] < 0, False, {}

    monkeypatch.setattr(Counter, "step", stepping)
    goal = {"total_steps": None, "stop_return": 1e5, "metrics_num_episodes_for_smoothing": 1}
    return paceline.train(settings | goal, out).summary


def adding_policy(given, peers):
    """Its state, its update, which has been called once, and the compiler of that."""
    total = torch.zeros(3)
    captured = Captured(lambda x: {"twice": 2 * total.add_(x)})
    settings = resolve(given)
    spec = settings.policy_spec(Spaces.of(Counter.observation_space, Counter.action_space))
    peers.append(Compiler([captured], settings, spec, torch.device("cpu"), pytest.fail, peers))
    captured(torch.ones(3))
    return total, captured, peers[-1]


@pytest.mark.compiled
def test_a_built_library_changes_each_policys_state_in_place_and_gives_its_results(spy):
    builds, peers = spy(libraries.Build, "__init__"), []
    policies = [adding_policy(REPEATABLE, peers) for _ in range(2)]
    for _, captured, compiler in policies:
        compiler.advance(0, lambda build: build.result())
        assert captured(torch.arange(3.0))["twice"].tolist() == [2, 4, 6]
    for total, captured, _ in policies:
        assert (total.tolist(), captured.fast_calls) == ([1, 2, 3], 1)
    assert len(builds) == 1


def test_a_policy_waits_for_anothers_build_and_not_for_its_next_update(monkeypatch, long_enough):
    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr(libraries, "Build", build := mock.Mock())
    build.side_effect = lambda _: mock.Mock(ended=ends[build.call_count - 1])
    ends, peers = [Future(), Future()], []
    rare, busy = (adding_policy(SHORT, peers)[2] for _ in range(2))
    for compiler in (rare, busy):
        compiler.advance(0, pytest.fail)
    assert build.call_count == 1
    ends[0].set_result(0)
    busy.advance(0, pytest.fail)
    assert build.call_count == 2


@pytest.mark.slow
def test_one_build_serves_a_cold_run_a_warm_one_and_a_resume(
    tmp_path, cache, monkeypatch, caplog, spy
):
    def run(name, settings):
        summary = paceline.train(settings, tmp_path / name).summary
        assert summary["updates"] == 48
        return summary["compiled"], saved_weights(tmp_path / name)

    heartbeats = spy(Heartbeat, "enter_update", lambda _, heartbeat: heartbeat)
    timed = spy(
        PolicyPacer,
        "wait_unless_ended",
        lambda *_: bool(heartbeats) and heartbeats[0].updating_thread == threading.get_ident(),
    )
    cold = run("cold", REPEATABLE)
    assert set(timed) == {False}  # the wait for the build could not be taken for a hang
    assert all(
        report["compiled"] for report in read_reports(tmp_path / "cold") if report["updates"]
    )
    assert sorted(entry.suffix for entry in cache.iterdir()) == [".lock", ".so"]
    assert cache.stat().st_mode & 0o077 == 0

    monkeypatch.setenv("CXX", "no-such-compiler")
    np.testing.assert_equal(run("warm", REPEATABLE), cold)
    compiled, eager = run("auto", REPEATABLE | {"compile": "auto"})
    assert (cold[0], compiled) == (True, False)
    for name, weights in eager.items():
        np.testing.assert_allclose(cold[1][name], weights, atol=1e-5)

    # What is a tensor reaches the same library, and what is a constant in it needs another.
    assert run("rate", SHORT | {"lr": 0.1, "seed": 1, "gamma": 0.5})[0]
    assert not run("tau", SHORT | {"tau": 0.5})[0]
    assert not run("off", SHORT | {"compile": False})[0]
    for name, owner, other in [  # as where machines share a home
        ("get_capabilities", torch.cpu, lambda: {"avx2": False}),
        ("__version__", torch, "2.99"),
    ]:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(owner, name, other)
            assert not run(name, SHORT)[0]
    later = [
        paceline.resume(tmp_path / name, total_steps=300, lr=[[0, 0.1], [400, 0]]).summary
        for name in ("cold", "auto")
    ]
    assert [summary["compiled"] for summary in later] == [True, False]
    assert later[0]["critic_loss"] == pytest.approx(later[1]["critic_loss"], rel=1e-3)
    assert "The learner" not in caplog.text

    (library,) = cache.glob("*.so")
    whole = library.read_bytes()
    library.unlink()  # since this process has it mapped
    library.write_bytes(whole[: len(whole) // 2])
    assert not run("damaged", SHORT)[0]
    assert (caplog.text.count("it is damaged"), library.exists()) == (1, False)

    # Under `auto`, a run switches once its library is there, as when another run has built it.
    def builder(build, recipes, start=libraries.Build.__init__):
        library.write_bytes(whole)
        start(build, recipes)

    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr("paceline_learner.training.capture.compiler._BUILD_IN_BENCHMARKS", -1)
    monkeypatch.setattr(libraries.Build, "__init__", builder)
    out = tmp_path / "switch"
    summary = train_until(
        monkeypatch, lambda: any(r["compiled"] for r in read_reports(out)), SHORT, out
    )
    assert summary["compiled"]
    assert not read_reports(out)[0]["compiled"]
    assert summary["steps_trained"] <= summary["rows_earned"]


def test_a_short_run_starts_no_build(tmp_path, cache, spy):
    asked = spy(Compiler, "_pays")
    assert not paceline.train(SHORT, tmp_path / "run").summary["compiled"]
    assert set(asked) == {False}
    assert not cache.exists()


@pytest.mark.parametrize(
    ("compiler", "program", "why"),
    [
        ("no-such-compiler", None, "no C++ compiler; install no-such"),
        slow("true", "{}", "the build failed: KeyError: 'sources'"),
        # A compiler is called only near a build's end.
        pytest.param("false", None, "the build failed: ", marks=pytest.mark.compiled),
    ],
)
def test_without_a_library_a_run_goes_on_and_says_why_once(
    tmp_path, cache, monkeypatch, caplog, long_enough, compiler, program, why
):
    monkeypatch.setenv("CXX", compiler)
    if program:
        recipe_for = Compiler._recipe_for
        monkeypatch.setattr(Compiler, "_recipe_for", lambda self, _: recipe_for(self, program))
    summary = train_until(monkeypatch, lambda: why in caplog.text, SHORT, tmp_path / "run")
    assert (summary["status"], summary["compiled"]) == ("finished", False)
    assert caplog.text.count("trains without compiling") == 1
    assert not list(cache.glob("*.build"))


@pytest.mark.parametrize(
    "changes", [{"env": "space_envs:Drift"}, {"reproducible": True}, {"max_lead_steps": 0}], ids=str
)
def test_convolutions_and_repeatable_runs_are_not_compiled_unasked(
    tmp_path, cache, long_enough, changes
):
    settings = tiny("dqn", env="CartPole-v1") | changes
    assert not paceline.train(settings, tmp_path / "run").summary["compiled"]
    assert not cache.exists()


def test_a_cache_that_cannot_be_written_stops_no_run(tmp_path, caplog, long_enough):
    (tmp_path / "cache").touch()
    assert paceline.train(SHORT, tmp_path / "run").summary["updates"] == 48
    assert caplog.text.count("trains without compiling, since [Errno 20] Not a directory") == 1


def test_true_fails_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(paceline.RunError, match=r"compile=true, but it finds no C\+\+ compiler"):
        paceline.train(REPEATABLE, tmp_path / "run")


class ByStep(Ppo):
    seen = []  # noqa: RUF012

    def policy_loss(self, log_prob, old_log_prob, advantage, step):
        self.seen.append(step)
        return super().policy_loss(log_prob, old_log_prob, advantage, step)


def test_own_code_runs_eagerly_and_sees_every_step(tmp_path, cache, caplog, long_enough):
    settings = tiny("ppo") | {"algorithm": ByStep}
    assert not paceline.train(settings, tmp_path / "run").summary["compiled"]
    assert ByStep.seen == list(range(2, 25, 2))
    assert {type(step) for step in ByStep.seen} == {int}
    assert (caplog.text.count("since your own algorithm"), cache.exists()) == (1, False)


@pytest.mark.parametrize(
    ("own", "why"),
    [
        ({"algorithm": ByStep}, "your own algorithm"),
        ({"encoder": lambda space: torch.nn.Tanh()}, "your own encoder"),
        ({"recurrent": "gru"}, "a recurrent policy"),
        ({"compile": "maybe"}, "must be auto, true or false"),
    ],
)
def test_true_is_refused_before_the_start_where_it_cannot_be(tmp_path, own, why):
    with pytest.raises(paceline.InputError, match=f"compile=.*{why}"):
        paceline.train(tiny("ppo", compile=True) | own, tmp_path / "run")


@pytest.mark.parametrize("ending", ["terminate", "kill"])
@pytest.mark.slow
def test_a_build_ends_with_its_run(tmp_path, cache, ending):
    def builders():
        return [each for each in run.family() if libraries.__name__ in each.cmdline()]

    script = f"import paceline; paceline.train({REPEATABLE!r}, 'run')"
    with Process("-c", script, cwd=tmp_path) as run:
        run.wait_for(builders)
        getattr(run.popen, ending)()
        run.wait()
        wait_for(lambda: not run.family())
    assert not [entry for entry in cache.iterdir() if entry.suffix != ".lock"]
    assert bool(list(tmp_path.glob("run/checkpoints/step-*"))) == (ending == "terminate")


def test_the_cache_keeps_what_was_used_last(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(libraries, "_MOST_BYTES", 3500)
    (abandoned := cache / "old.build").mkdir(parents=True)
    (cache / "new.build").mkdir()
    os.utime(abandoned, (0, 0))
    for age, name in enumerate("abcd"):
        (tmp_path / name).write_bytes(bytes(1000))
        libraries.add(tmp_path / name, cache / f"{name}.so")
        os.utime(cache / f"{name}.so", (age, age))
        assert libraries.is_cached(cache / "a.so")
    assert sorted(entry.name for entry in cache.iterdir()) == ["a.so", "c.so", "d.so", "new.build"]


@pytest.mark.compiled
def test_runs_that_start_together_build_once_and_switch_by_themselves(tmp_path, cache):
    wrapper = tmp_path / "counting-g++"
    wrapper.write_text(
        f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nexec {shutil.which("g++")} "$@"\n'
    )
    wrapper.chmod(0o755)
    settings = TINY | {"algorithm": "dqn", "env": "CartPole-v1", "total_steps": 10**9}
    settings |= {"min_time_s_per_iteration": 0.5}
    scripts = [f"import paceline; paceline.train({settings!r}, '{name}')" for name in "ab"]
    start = {"cwd": tmp_path, "variables": {"CXX": str(wrapper)}}
    with Process("-c", scripts[0], **start) as a, Process("-c", scripts[1], **start) as b:
        for name, run in ("a", a), ("b", b):
            run.wait_for(
                lambda name=name: any(r["compiled"] for r in read_reports(tmp_path / name))
            )
    assert (tmp_path / "calls").read_text().count(".kernel.cpp") == 1
    assert len(list(cache.glob("*.so"))) == 1


def test_a_user_without_a_home_trains_eagerly(tmp_path, monkeypatch, caplog):
    def home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(libraries.Path, "home", home)
    assert paceline.train(SHORT, tmp_path / "run").summary["updates"] == 48
    assert caplog.text.count("no home for a cache") == 1
