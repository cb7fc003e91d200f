"""`paceline status` and `paceline set`, on runs that are live, ended and killed."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

import paceline
from paceline.cli.status import describe_status, read_status
from paceline.planning.planner import make_plan
from paceline.results.evaluate import evaluate_run
from paceline.runtime.control import Control, changed_settings
from paceline.storage.changes import ask_driver
from paceline.storage.config import settings_from
from paceline.storage.run_directory import RunDirectory
from paceline_learner.algorithms.sac import Sac
from running import (
    TINY,
    TINY_ROUNDS,
    Process,
    as_arguments,
    contents,
    in_threads,
    read_json,
    read_reports,
    slow,
    wait_for,
)


def command(tmp_path, *arguments, status=0):
    with Process("-m", "paceline", *arguments, cwd=tmp_path) as process:
        assert process.wait() == status, process.stderr
        return process.stderr if status else process.stdout


def updates_due(run, first_intensity, warmup, rows):
    """From the log of changes alone, a step at a time."""
    lines = map(json.loads, (run / "changes.jsonl").read_text().splitlines())
    from_step = {
        c["step"]: Fraction(str(c["to"])) for c in lines if c["key"] == "training_intensity"
    }
    intensity, earned = first_intensity, 0
    for step in range(read_json(run / "summary.json")["steps_sampled"]):
        intensity = from_step.get(step, intensity)
        earned += intensity * (step >= warmup)
    return earned // rows


class Live:
    """A run whose driver is a thread."""

    def __init__(self, path, result):
        self.path, self.result = path, result

    def set(self, *arguments):
        return ask_driver(RunDirectory(self.path), arguments)

    def wait_for(self, condition):
        return wait_for(lambda: condition() or (self.result.done() and self.result.result()))

    def go_on(self, steps=40):
        def sampled():
            return max((r["steps_sampled"] for r in read_reports(self.path)[-1:]), default=0)

        goal = sampled() + steps
        self.wait_for(lambda: sampled() >= goal)

    def finish(self):
        self.set("total_steps=1")
        return self.result.result().summary


@contextlib.contextmanager
def live(settings, path):
    with in_threads(), ThreadPoolExecutor(1) as driver:
        run = Live(path, driver.submit(paceline.train, settings, path))
        try:
            run.go_on()
            yield run
        finally:
            with contextlib.suppress(paceline.InputError, paceline.RunError):
                run.set("total_steps=1")


@pytest.mark.slow
def test_status_follows_set_and_the_count_stays_exact_through_a_restart(tmp_path):
    run = tmp_path / "run"
    settings = TINY | {"env_config": {"sleep_s": 0.05}, "checkpoint_interval_s": 1}
    train = ["-m", "paceline", "train", *as_arguments(settings), "--out=run", "--resume"]

    def workers():
        return [role["index"] for role in read_status(run)["roles"] if role["role"] == "worker"]

    with Process(*train, cwd=tmp_path) as driver:
        driver.wait_for(lambda: any(report["updates"] > 5 for report in read_reports(run)))
        driver.wait_for(lambda: read_status(run)["bottleneck"] == "workers")
        words = command(tmp_path, "status", "run")
        assert all(part in words for part in ("running", "1 of 1 up", "Raise num_workers"))

        told = command(tmp_path, "set", "run", "num_env_runners=2", "training_intensity=333.3")
        assert told.startswith("training_intensity: 2 -> 333.3, from step ")
        assert "\nnum_workers: 1 -> 2, from step " in told
        driver.wait_for(lambda: workers() == [0, 1])
        driver.wait_for(lambda: read_status(run)["bottleneck"] == "learner")
        # After a report that came between two updates, the advice is of hung updates instead.
        driver.wait_for(lambda: "more workers will not help" in read_status(run)["advice"])
        status = json.loads(command(tmp_path, "status", "run", "--json"))
        assert (status["status"], status["target_intensity"]) == ("running", 333.3)
        assert "a live run takes only" in command(tmp_path, "set", "run", "lr=1", status=2)

        second = next(r["pid"] for r in status["roles"] if (r["role"], r["index"]) == ("worker", 1))
        command(tmp_path, "set", "run", "num_workers=1", "training_intensity=7/3")
        driver.wait_for(lambda: workers() == [0])
        assert second not in [process.pid for process in driver.family()]
        assert "Changed num_workers: 2 -> 1" in driver.stderr
        driver.popen.kill()
        driver.popen.wait()
        assert read_status(run)["status"] == "killed"
        assert "not live" in command(tmp_path, "set", "run", "num_workers=2", status=2)

    with Process(*train, cwd=tmp_path) as driver:  # the very command that said 2
        total = read_status(run)["steps_sampled"] + 40
        driver.wait_for(lambda: RunDirectory(run).is_live)
        command(tmp_path, "set", "run", f"total_steps={total}")
        assert driver.wait() == 0, driver.stderr
    summary = read_json(run / "summary.json")
    assert summary["updates"] == updates_due(run, 2, warmup=8, rows=8)
    assert (summary["target_intensity"], summary["restarts"]) == (7 / 3, 0)
    assert read_status(run).items() >= summary.items()


@pytest.mark.parametrize(
    "settings",
    [
        TINY | {"algorithm": "apex_ddpg", "reproducible": True},
        slow(
            TINY | {"algorithm": "td3", "training_intensity": "natural", "max_lead_steps": 0},
        ),
        TINY_ROUNDS | {"train_batch_size": 30},
        slow(TINY_ROUNDS | {"algorithm": "impala", "reproducible": True}),
    ],
    ids=lambda settings: settings["algorithm"],
)
def test_workers_come_and_go_and_intensities_change(tmp_path, settings):
    with live(settings | {"record_transitions": True}, tmp_path) as run:
        run.set("num_workers=3")
        run.wait_for(lambda: 2 in paceline.read_transitions(tmp_path)["worker"])
        assert read_reports(tmp_path)[-1]["target_intensity"] == 2
        for change in (["training_intensity=0.3"], ["num_workers=1", "training_intensity=9/2"]):
            run.set(*change)
            run.go_on()
        before = len(paceline.read_transitions(tmp_path)["t"])
        run.set("num_workers=2")
        run.wait_for(lambda: 1 in paceline.read_transitions(tmp_path)["worker"][before:])
        summary = run.finish()
    rows = settings.get("minibatch_size", 8)
    assert summary["updates"] == updates_due(tmp_path, 2, settings.get("learning_starts", 0), rows)
    assert summary["training_intensity"] == pytest.approx(4.5, abs=rows / 10)
    assert summary["restarts"] == 0
    steps = paceline.read_transitions(tmp_path)
    assert 2 not in steps["worker"][before:]
    for worker in range(3):
        ids = steps["unroll_id"][steps["worker"] == worker][::4]
        assert ids.tolist() == list(range(len(ids)))
    assert len({*zip(steps["episode_id"], steps["t"], strict=True)}) == summary["steps_sampled"]


@pytest.mark.compiled
def test_a_compiled_run_follows_a_change_that_needs_another_library(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    one_update_rounds = {"algorithm": "a2c", "minibatch_size": 8, "training_intensity": 1}
    with live(TINY_ROUNDS | one_update_rounds | {"compile": True}, tmp_path / "run") as run:
        assert len(list(tmp_path.rglob("compiled/*.so"))) == 1
        run.set("training_intensity=3")
        run.go_on(steps=400)
        summary = run.finish()
    assert (summary["compiled"], len(list(tmp_path.rglob("compiled/*.so")))) == (True, 2)
    assert summary["updates"] == updates_due(run.path, 1, warmup=0, rows=8)


def test_a_change_is_dated_back_when_the_learner_restarts_from_before_it(tmp_path, monkeypatch):
    faults, update = [], Sac.update
    monkeypatch.setattr(Sac, "update", lambda *given: faults.pop()() if faults else update(*given))
    with live(TINY, tmp_path) as run:
        (told,) = run.set("training_intensity=1")
        faults.append(lambda: 1 / 0)
        run.wait_for(lambda: any(report["restarts"] for report in read_reports(tmp_path)))
        run.go_on()
        summary = run.finish()
    assert not told.endswith("step 0")
    assert read_status(tmp_path)["changes"][0]["step"] == 0
    assert summary["updates"] == (summary["steps_sampled"] - 8) // 8


@pytest.mark.parametrize("env", ["toy_envs:Levels", "toy_envs:NativeLevels-v0"])
def test_env_options_reach_every_later_reset_and_evaluation(tmp_path, env):
    settings = {"env": env, "record_transitions": True, "num_envs_per_worker": 2}
    settings |= {"evaluation_interval_steps": 20, "evaluation_episodes": 1}

    def evaluated(level):
        lines = (tmp_path / "evaluations.jsonl").read_text().split("\n")[:-1]
        return any(e["return_mean"] == level * e["length_mean"] for e in map(json.loads, lines))

    with live(TINY | settings, tmp_path) as run:
        with pytest.raises(paceline.InputError, match="reset fails with them: KeyError: 'level'"):
            run.set("env_options={levle: 1}")
        for level in (1, 2):
            run.set(f"env_options={{level: {level}}}")
            run.wait_for(lambda: level in paceline.read_transitions(tmp_path)["reward"])  # noqa: B023
            run.go_on(steps=100)
        run.wait_for(lambda: evaluated(2))
        assert run.finish()["restarts"] == 0
    steps = paceline.read_transitions(tmp_path)
    first, second, _ = (change["step"] for change in read_status(tmp_path)["changes"])
    settled = 64  # after the permits that were out, and the episodes under way
    assert set(steps["reward"][:first]) == {0}
    assert set(steps["reward"][first + settled : second]) == {1}
    assert set(steps["reward"][second + settled :]) == {2}
    assert evaluate_run(tmp_path, "latest", 1, 0)["return_mean"] == 2 * 3


def test_evaluation_can_keep_options_of_its_own(tmp_path):
    settings = {"env": "toy_envs:NativeLevels-v0", "num_workers": 0, "total_steps": 16}
    settings |= {"env_options": {"level": 2}, "evaluation_env_options": {"level": 5}}
    assert paceline.train(TINY | settings, tmp_path).summary["episode_return_mean"] == 2 * 4
    assert evaluate_run(tmp_path, "latest", 1, 0)["return_mean"] == 5 * 3


@pytest.mark.parametrize(
    ("settings", "arguments", "faults"),
    [
        ({}, ["lr=1", "gamma=0.5", "num_workers=-1", "totl_steps=9", "x"], 5 * ["."]),
        ({}, ["lr=1"], ["lr=1: a live run takes only .*use `paceline resume`"]),
        ({}, ["num_workers=0"], ["cannot go to or from 0"]),
        ({"num_workers": 0}, ["num_workers=2"], ["cannot go to or from 0"]),
        ({}, ["training_intensity=free"], ["cannot change.* to or from free"]),
        ({"training_intensity": "free"}, ["training_intensity=2"], ["to or from free"]),
        ({}, ["env_options=3"], ["env_options=3: must be"]),
        ({}, ["env_options={a: {1: 2}}"], ["text keys"]),
        ({}, ["env_options={1: 2}"], ["valid string"]),
        ({}, ["env_options={a: .inf}"], ["finite numbers"]),
        ({}, ["env_options={a: 2026-01-01}"], ["JSON"]),
        ({}, ["env_options={level:3}"], ["a space after the colon"]),
        ({}, ["total_steps="], ["total_steps=: has no value"]),
        ({}, ["env_options.level=yes"], ["yes is ambiguous"]),
        ({}, ["env_options={a: " + "x" * 20_000 + "}"], ["16 KiB"]),
    ],
)
def test_a_wrong_change_is_refused_by_name(settings, arguments, faults):
    with pytest.raises(paceline.InputError, match=faults[0]) as caught:
        changed_settings(make_plan(settings_from(TINY | settings)), arguments)
    assert len(caught.value.faults) == len(faults)


def test_natural_is_worked_out_anew_only_when_it_is_asked_for():
    given = make_plan(settings_from(TINY | {"training_intensity": 5}))
    natural = changed_settings(given, ["training_intensity=natural", "num_workers=2"])
    later = changed_settings(make_plan(natural), ["num_workers=4"])
    assert (natural.intensity, later.intensity) == (1, 1)


def test_a_repeated_command_keeps_what_was_set_and_an_edited_one_wins(tmp_path):
    with live(TINY, tmp_path) as run:
        assert run.set("training_intensity=2") == []
        run.set("training_intensity=1", "num_workers=2")
        steps = run.finish()["steps_sampled"]
    before = contents(tmp_path)
    assert paceline.train(TINY, tmp_path, resume=True).summary["steps_sampled"] == steps
    assert contents(tmp_path) == before
    with in_threads():
        edited = TINY | {"total_steps": steps + 40, "training_intensity": 3}
        summary = paceline.train(edited, tmp_path, resume=True).summary
    assert (summary["target_intensity"], read_status(tmp_path)["num_workers"]) == (3, 2)
    assert summary["updates"] == updates_due(tmp_path, 2, warmup=8, rows=8)
    with in_threads():
        edited |= {"total_steps": steps + 80, "training_intensity": "natural"}
        assert paceline.train(edited, tmp_path, resume=True).summary["target_intensity"] == 1


def test_a_request_is_taken_by_a_driver_that_starts_later_unless_it_is_old(run, threads):
    for name, age_s, total in (("1", 0, 100), ("2", 999, 200)):
        (path := run / f".set-{name}.request").write_text(f'["total_steps={total}"]')
        os.utime(path, (then := path.stat().st_mtime - age_s, then))
    assert paceline.resume(run, total_steps=None).summary["total_steps"] == 100


def test_a_request_that_no_driver_takes_is_withdrawn(run, monkeypatch):
    monkeypatch.setattr("paceline.storage.changes._DEADLINE_S", 0)
    before, directory = contents(run), RunDirectory(run)
    with directory.locked(), pytest.raises(paceline.RunError, match="nothing is changed"):
        ask_driver(directory, ["num_workers=2"])
    assert contents(run) == before


def test_status_reads_a_run_that_has_ended_or_was_killed(run):
    ended = read_status(run)
    assert ended.items() >= read_json(run / "summary.json").items()
    assert "finished: reached total_steps" in next(describe_status(ended))

    (run / "summary.json").unlink()
    with (run / "progress.jsonl").open("a") as file:
        file.write('{"steps_sam')
    killed = read_status(run)
    assert (killed["status"], killed["updates"]) == ("killed", ended["updates"])
    os.truncate(run / "progress.jsonl", 0)
    assert "steps      0 of" in "\n".join(describe_status(read_status(run)))


def test_requests_that_are_not_awaited_do_not_pile_up(tmp_path):
    control = Control(make_plan(settings_from(TINY)), RunDirectory(tmp_path))
    for intensity in range(3, 9):
        control.change({"training_intensity": intensity}, wait=False)
    assert wait_for(control.wanted).intensity == 8
