"""W&B and MLflow, through their own clients: the one offline, the other with a local store."""

import contextlib
import shutil
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

import paceline
from paceline.metrics import sinks
from paceline.metrics.trackers import feed
from paceline.storage.config import settings_from
from paceline.storage.run_directory import RunDirectory
from paceline.system.interrupts import Interrupts
from running import (
    DEADLINE_S,
    Process,
    as_arguments,
    contents,
    read_json,
    read_reports,
    start_training,
    tiny,
    wait_for,
)
from tracked import mlflow_runs, wandb_records, wandb_runs

BOTH = ["wandb", "mlflow"]
SECRET = "s3cr3t-0123456789abcdef"
# A busy machine must not make a test's driver give up on a tracker.
PATIENT = f"from paceline.metrics import sinks; sinks.PATIENCE_S = {DEADLINE_S}\n"


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """MLflow's files, since its default database takes seconds to make."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sinks, "PATIENCE_S", DEADLINE_S)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(tmp_path / "store"))
    return str(tmp_path / "store")


@pytest.fixture
def silent_server(monkeypatch):
    """An MLflow server that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(DEADLINE_S)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        yield server


def curve(run, field):
    reports = read_reports(Path(run))
    return [(each["steps_sampled"], each[field]) for each in reports if each.get(field) is not None]


def hosts():
    found = []
    for process in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [process] if "paceline.metrics.trackers.host" in process.cmdline() else []
    return found


@contextlib.contextmanager
def made_up(*trackers):
    """Gives the sinks of a run, and a function that publishes a report at each of some steps."""
    settings = settings_from(tiny("sac", trackers=trackers))
    with RunDirectory.created("run", settings) as directory:
        own = sinks.Sinks(directory)

        def report(*steps, **fields):
            for step in steps:
                directory.append_report({"steps_sampled": step, "wall_s": step, **fields})
                own.publish(settings)

        try:
            yield own, report
        finally:
            own.close("finished", Interrupts())


def sent(tracker):
    path = Path(f"run/trackers/{tracker}.json")
    return read_json(path)["reports"] if path.exists() else 0


@pytest.mark.slow
def test_a_resume_goes_on_in_the_same_tracked_run_also_from_an_earlier_step(
    tmp_path, store, monkeypatch, caplog
):
    monkeypatch.setenv("WANDB_RUN_ID", "anothers")
    monkeypatch.setenv("SOME_TOKEN", SECRET)
    settings = tiny("sac", env_options={"level": 3, "api_key": SECRET}, keep_checkpoints=3)
    run = paceline.train(settings | {"evaluation_interval_steps": 10}, "run").path
    paceline.resume(run, total_steps=200, trackers=BOTH)  # which sends the earlier reports too
    before = curve(run, "updates")
    evaluations = [(e["step"], e["return_mean"]) for e in RunDirectory(run).read_evaluations()]
    shutil.rmtree(max(run.glob("checkpoints/step-*")))
    paceline.resume(run, total_steps=60, lr=0.5)
    again = [point for point in curve(run, "updates") if point[0] > 24]

    (wandb,), (mlflow,) = wandb_runs(tmp_path).values(), mlflow_runs(store).values()
    for tracked in (wandb, mlflow):
        points = tracked.curves["train/updates"]
        assert (points[: len(before)], points[-len(again) :]) == (before, again)
        assert [point for point in points[len(before) : -len(again)] if point[0] != 24] == []
        assert (
            tracked.curves["evaluation/evaluation_return_mean"][: len(evaluations)] == evaluations
        )
        assert tracked.name == "run"
    assert (wandb.status, mlflow.status) == (0, "FINISHED")
    assert (wandb.settings["lr"], wandb.settings["env_options.level"]) == (0.5, 3)
    assert (mlflow.settings["total_steps"], mlflow.settings["changed.total_steps"]) == ("200", "60")
    assert "anothers" not in wandb_runs(tmp_path)
    stored = contents(tmp_path / "wandb") | contents(Path(store))
    assert [path for path, data in stored.items() if SECRET.encode() in data] == []
    kinds = {
        record.WhichOneof("record_type")
        for path in tmp_path.glob("wandb/*/*.wandb")
        for record in wandb_records(path)
    }
    assert not kinds & {"environment", "files", "output", "output_raw", "stats", "artifact"}
    assert [line for line in caplog.messages if "wandb" in line or "mlflow" in line] == []
    assert hosts() == []


@pytest.mark.slow
def test_a_hung_tracker_holds_up_neither_training_nor_its_end(silent_server, monkeypatch, caplog):
    monkeypatch.setattr(sinks, "PATIENCE_S", 0)
    settings = tiny("sac", total_steps=None, max_time_s=DEADLINE_S, trackers="mlflow")
    with paceline.start(settings, "run") as run, silent_server.accept()[0]:
        steps = read_reports(run.path)[-1]["steps_sampled"]
        next(report for report in run if report["steps_sampled"] > steps + 100)
        assert len(hosts()) == 1
        run.stop()
    assert run.result.summary["status"] == "finished"
    assert "mlflow may lack the end of this run" in caplog.text
    assert hosts() == []


@pytest.mark.parametrize("tracker", BOTH)
def test_a_missing_extra_is_refused_before_the_run(run, monkeypatch, tracker):
    monkeypatch.setitem(sys.modules, tracker, None)
    advice = rf"trackers=.*pip install 'paceline\[{tracker}\]'"
    with pytest.raises(paceline.InputError, match=advice):
        paceline.train(tiny("sac", trackers=[tracker]), "new")
    assert not Path("new").exists()
    with pytest.raises(paceline.InputError, match=advice):
        paceline.resume(run, trackers=[tracker])


@pytest.mark.slow
def test_a_tracker_that_fails_is_named_once_and_gets_all_when_it_is_back(
    store, monkeypatch, caplog, spy
):
    monkeypatch.setattr(feed, "_RETRY_BOUNDS_S", (0.1, 0.1))
    failures = spy(feed.Feed, "_warn")
    Path(store).touch()  # where its directory should be
    with made_up("mlflow") as (_, report):
        report(1, 2, updates=5)
        wait_for(lambda: len(failures) >= 2)
        assert caplog.text.count("mlflow has failed, which does not affect training") == 1
        Path(store).unlink()
        wait_for(lambda: sent("mlflow") == 2)
        hosts()[0].kill()
        report(3, updates=6)
    (tracked,) = mlflow_runs(store).values()
    assert (tracked.curves["train/updates"], tracked.status) == (
        [(1, 5), (2, 5), (3, 6)],
        "FINISHED",
    )


@pytest.mark.slow
def test_a_restart_sends_the_reports_that_replace_others(tmp_path, store):
    odd = {"custom_a/b": 1, "custom_a b%": 2, "custom_a b$": 3, "custom_../*": 4, "custom_é/": 5}
    with made_up(*BOTH) as (own, report):
        report(10, 20, 30, updates=1)
        wait_for(lambda: sent("wandb") == sent("mlflow") == 3)
        RunDirectory("run").truncate_lines(lambda line: line["steps_sampled"] <= 10, 0)
        own.go_back()
        report(15, 25, 35, updates=2, **odd)
    (wandb,), (mlflow,) = wandb_runs(tmp_path).values(), mlflow_runs(store).values()
    for tracked in (wandb, mlflow):
        curves = tracked.curves
        assert curves["train/updates"] == [(10, 1), (20, 1), (30, 1), (15, 2), (25, 2), (35, 2)]
        assert sorted(curves[tag][0][1] for tag in curves if "custom" in tag) == [1, 2, 3, 4, 5]
        assert curves["custom/custom_a/b"] == [(15, 1), (25, 1), (35, 1)]


@pytest.mark.slow
def test_a_finished_run_is_sent_once_and_finds_its_store_from_anywhere(run, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    paceline.resume(run, trackers=BOTH)
    stored = contents(tmp_path)
    paceline.resume(run, trackers=BOTH)
    assert contents(tmp_path) == stored
    monkeypatch.chdir(run / "logs")
    paceline.resume(run, trackers=["mlflow"], total_steps=120)
    (tracked,) = mlflow_runs(f"sqlite:///{tmp_path}/mlflow.db").values()
    assert sorted(tracked.curves["train/updates"]) == curve(run, "updates")


@pytest.mark.slow
def test_a_run_that_ends_at_once_leaves_no_half_made_database(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with made_up("mlflow") as (own, report):
        report(1)
        wait_for((database := tmp_path / "mlflow.db").exists)
        own.close("interrupted", Interrupts(signal.SIGINT, repeated=True))
    size = database.stat().st_size
    mlflow_runs(f"sqlite:///{database}")  # which would add the tables that are missing
    assert database.stat().st_size <= size


OWN_RUNS = """
import mlflow, wandb, paceline
from running import tiny

mlflow.set_tracking_uri("elsewhere")
mlflow.set_experiment("mine")
with wandb.init(name="own") as own, mlflow.start_run(run_name="own"):
    settings = tiny("sac", trackers=["wandb", "mlflow"])
    with (
        paceline.start(settings | {"total_steps": 40}, "a") as a,
        paceline.start(settings | {"total_steps": 80}, "b") as b,
    ):
        a.wait(), b.wait()
    assert wandb.run is own
    wandb.log({"own/x": 1})
    mlflow.log_metric("own/x", 1)
"""


@pytest.mark.slow
def test_two_runs_and_the_scripts_own_stay_apart(tmp_path):
    quiet = dict.fromkeys(["WANDB__DISABLE_STATS", "WANDB__DISABLE_MACHINE_INFO"], "true")
    with Process("-c", PATIENT + OWN_RUNS, cwd=tmp_path, variables=quiet) as process:
        assert process.wait() == 0, process.stderr
        wait_for(lambda: not process.family())
    for runs in (wandb_runs(tmp_path), mlflow_runs(str(tmp_path / "elsewhere"))):
        named = {run.name: run for run in runs.values()}
        assert (len(runs), named["own"].curves) == (3, {"own/x": [(0, 1)]})
        for name in "ab":
            assert named[name].curves["train/updates"] == curve(name, "updates")
    assert len(list(tmp_path.glob("elsewhere/[1-9]*/*/metrics"))) == 3  # in the script's experiment


@pytest.mark.slow
def test_each_run_of_a_sweep_is_tracked_by_its_name(command, tmp_path, store):
    settings = as_arguments(tiny("sac", env="Pendulum-v1", trackers=BOTH))
    assert command("sweep", *settings, "--grid", "lr=0.1,0.2", "--out=s", "--parallel=2")[0] == 0
    for name in ("lr=0.1", "lr=0.2"):  # in case the machine was too busy for the sweep to wait
        paceline.resume(Path("s", name))
    for runs in (wandb_runs(tmp_path), mlflow_runs(store)):
        found = sorted((run.name, float(run.settings["lr"])) for run in runs.values())
        assert found == [("lr=0.1", 0.1), ("lr=0.2", 0.2)]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_of_a_hung_tracker(tmp_path, silent_server, number):
    settings = tiny("sac", total_steps=10**9, trackers=BOTH)
    with start_training(settings, tmp_path) as process, silent_server.accept()[0]:
        process.wait_for(lambda: sent("wandb"))
        process.popen.send_signal(number)
        assert process.wait() == (-number if number == signal.SIGKILL else 128 + number)
        wait_for(lambda: not process.family())
