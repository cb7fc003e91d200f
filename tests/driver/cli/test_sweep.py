"""`paceline sweep`."""

import contextlib
import csv
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

import paceline
from paceline.cli.display import PlainConsole
from paceline.cli.sweep import sweep as sweeping
from paceline.cli.sweep.pool import cores_of, default_parallel, run_all
from paceline.cli.sweep.sweep import results_csv, results_table
from paceline.cli.sweep.trials import SweepDirectory, directory_name, plan_trials, read_grid
from paceline.results import curves as plotting
from paceline.storage.config import settings_from
from paceline.storage.run_directory import RunDirectory
from running import (
    PYTHONPATH,
    Process,
    as_arguments,
    contents,
    read_json,
    read_reports,
    tiny,
    wait_for,
)

BASE = {
    key: value for key, value in tiny("sac").items() if key not in ("seed", "training_intensity")
}


@pytest.fixture(autouse=True)
def _no_fork_server(monkeypatch):
    """Sweeps in this process try their envs here, and would not use it."""
    monkeypatch.setattr(sweeping, "prestarted_fork_server", contextlib.nullcontext)


def two_free_ports():
    """The first of two neighbours, below those that the system hands out."""
    for port in range(20_000 + os.getpid() % 5000, 30_000):
        with socket.socket() as first, socket.socket() as second:
            try:
                first.bind(("127.0.0.1", port))
                second.bind(("127.0.0.1", port + 1))
            except OSError:
                continue
            return port
    raise AssertionError("no ports are free")


@pytest.mark.slow
def test_a_sweep_shares_the_machine_carries_on_and_compares(tmp_path):
    port, home = two_free_ports(), tmp_path / "sweep"

    def arguments(total_steps):
        base = as_arguments(BASE | {"total_steps": total_steps, "metrics_port": port})
        grid = ["--grid", "training_intensity=1,4", "seed=0,1"]
        return ["sweep", *base, *grid, "--parallel=2", "--out=sweep"]

    home.mkdir()
    (home / "config.yaml").write_text("# the user's own, which makes no run of this directory")
    first = [home / f"seed=0,training_intensity={each}" for each in (1, 4)]
    with Process("-m", "paceline", *arguments(10**9), cwd=tmp_path) as sweep:
        sweep.wait_for(lambda: all(any(r["updates"] for r in read_reports(run)) for run in first))
        live = [read_json(run / "run.json") for run in first]
        assert [each["metrics_url"].split(":")[2] for each in live] == [
            f"{port}/metrics",
            f"{port + 1}/metrics",
        ]
        own, others = (set(psutil.Process(e["roles"][0]["pid"]).cpu_affinity()) for e in live)
        assert own.isdisjoint(others) or len(os.sched_getaffinity(0)) == 1
        sweep.popen.send_signal(signal.SIGINT)
        assert sweep.wait() == 130, sweep.stderr
        wait_for(lambda: not sweep.family())
    stopped = [read_json(run / "summary.json") for run in first]
    assert [each["status"] for each in stopped] == ["interrupted"] * 2
    assert sorted(home.glob("seed*/")) == first
    with (home / "results.csv").open() as file:
        assert [(row["status"], row["updates"]) for row in csv.DictReader(file)] == [
            *(("interrupted", str(each["updates"])) for each in stopped),
            *[("pending", "")] * 2,
        ]

    total = max(each["steps_sampled"] for each in stopped) + 8
    with Process("-m", "paceline", *arguments(total), cwd=tmp_path) as sweep:
        assert sweep.wait() == 0, sweep.stderr
    assert "Going on from step" in Path(f"{first[0]}.log").read_text()
    with (home / "results.csv").open() as file:
        rows = [
            (r["training_intensity"], r["seed"], int(r["updates"])) for r in csv.DictReader(file)
        ]
    assert rows == [(i, seed, int(i) * (total - 8) // 8) for seed in "01" for i in "14"]
    assert f"2 of 2    total_steps  {total:,}" in sweep.stdout
    assert (home / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_failed_run_stops_no_other(command, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    base = as_arguments(BASE | {"env": "toy_envs:Faulty", "max_failures": 0})
    grid = "--grid=env_config={fault: nan, at: 1},{fault: nan, at: 999}"
    code, out, err = command("sweep", *base, grid, "--parallel=1", "--out=s")
    assert (code, "1 of 2 runs failed" in err) == (1, True)
    with Path("s/results.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["failed", "finished"]
    assert "reward is not finite" in Path(out.split("failed; see ")[1].split("\n")[0]).read_text()


@pytest.mark.slow
def test_a_repeated_sweep_keeps_its_finished_runs_and_plots_those(command, monkeypatch, spy):
    def run_here(trials, *_):
        for trial in trials:
            paceline.train(trial.plan.settings.flat(), trial.directory.path)
            if trial.point["seed"] == 2:
                (trial.directory.path / "summary.json").write_text('{"status": "failed"}')
        return None, 0

    monkeypatch.setattr(sweeping, "run_all", run_here)
    drawn = spy(plotting, "draw", lambda _, curves, *__: [len(each.runs) for each in curves])
    sweep = ["sweep", *as_arguments(BASE | {"device": "auto"}), "--out=s"]
    assert command(*sweep, "--grid=seed=0")[0] == 0
    sweep = ["sweep", *as_arguments(BASE | {"device": "cpu", "num_threads": 1}), "--out=s"]
    code, out, _ = command(*sweep, "--grid=seed=0,1,2")
    assert (code, "2 of 3 runs to do" in out, drawn) == (0, True, [[1], [2]])
    assert "2 of 3    total_steps" in out

    before = [contents(run) for run in Path("s").glob("*/")]
    code, out, _ = command(*sweep, "--grid=seed=0,1")
    assert (code, "0 of 2 runs to do" in out, "2 of 2" in out) == (0, True, True)
    code, _, err = command(*sweep, "lr=0.5", "--grid=seed=0,1")
    assert (code, "lr=0.5: seed=0 was run with 0.0003" in err) == (2, True)
    assert [contents(run) for run in Path("s").glob("*/")] == before


def test_a_run_that_is_interrupted_as_it_starts_has_not_failed(tmp_path):
    def say(line):
        said.append(line)
        if line.startswith("Started"):
            signal.raise_signal(signal.SIGINT)

    for seed in (0, 1):  # by a sweep with a lower total
        with RunDirectory.created(tmp_path / f"seed={seed}", settings_from(BASE, seed=seed)) as run:
            run.write_summary({"status": "finished", "stopped_by": "total_steps"})
    arguments = as_arguments(BASE | {"total_steps": 999})
    said, trials = [], plan_trials(arguments, read_grid(["seed=0,1"]), SweepDirectory(tmp_path))
    assert run_all(trials, 1, say)[0] == signal.SIGINT
    assert said == ["Started seed=0", "[1/2] seed=0: interrupted"]
    rows = csv.DictReader(results_csv(trials).decode().splitlines())
    assert [(r["status"], r["stopped_by"]) for r in rows] == [("interrupted", ""), ("pending", "")]


def test_a_sweep_whose_directory_is_moved_stops_and_leaves_the_next_one_alone(command, spy):
    def replace_home(*_):
        Path("s").rename("moved")
        Path("s/.sweep").mkdir(parents=True)

    spy(sweeping, "default_parallel", replace_home)
    code, _, err = command("sweep", *as_arguments(BASE), "--grid=seed=0", "--out=s")
    assert (code, "the sweep directory was moved" in err, err.count("\n")) == (1, True, 1)
    assert list(Path("s").rglob("*")) == [Path("s/.sweep")]


def test_the_results_have_the_users_own_numbers(tmp_path, capsys):
    grid = read_grid(["env_options.level=1,2", "seed=0,1"])
    trials = plan_trials(as_arguments(BASE), grid, SweepDirectory(tmp_path))
    assert [trial.plan.settings.env.env_options["level"] for trial in trials] == [1, 2, 1, 2]
    own = [{"custom_[/b]": 1.0}, {}, {"custom_[/b]": 2.0}, {"info_won_mean": 0.25}]
    for trial, numbers in zip(trials, own, strict=True):
        trial.directory.path.mkdir()
        trial.directory.write_summary({"status": "finished", "stopped_by": "user", **numbers})
    rows = csv.DictReader(results_csv(trials).decode().splitlines())
    cells = [(row["custom_[/b]"], row["info_won_mean"]) for row in rows]
    assert cells == [("1.0", ""), ("", ""), ("2.0", ""), ("", "0.25")]
    columns = {each.header: list(each.cells) for each in results_table(trials).columns}
    assert columns["custom_[/b]"] == ["1.5 (1 to 2)", "-"]
    assert columns["info_won_mean"] == ["-", "0.25"]
    PlainConsole().show(results_table(trials))
    assert "custom_[/b]" in "".join(capsys.readouterr())


def test_one_grid_flag_takes_several_dotted_axes(command):
    grid = ["--grid", "seed=0", "env_options.a=1,1"]
    code, _, err = command("sweep", *as_arguments(BASE), *grid, "--out=s")
    assert (code, "seed=0,env_options.a=1 is there twice" in err) == (2, True)


def test_the_results_have_the_skipped_updates(tmp_path):
    (trial,) = trials = plan_trials(
        as_arguments(BASE), read_grid(["seed=0"]), SweepDirectory(tmp_path)
    )
    trial.directory.path.mkdir()
    for skipped, cells in [(0, None), (7, ["7"])]:
        summary = {"status": "finished", "stopped_by": "total_steps", "updates_skipped": skipped}
        trial.directory.write_summary(summary)
        (row,) = csv.DictReader(results_csv(trials).decode().splitlines())
        assert row["updates_skipped"] == str(skipped)
        columns = {each.header: list(each.cells) for each in results_table(trials).columns}
        assert columns.get("skipped") == cells


def test_a_sweep_overwrites_no_results_but_its_own(command):
    Path("results.csv").write_text("mine")
    code, _, err = command("sweep", "sac-pendulum", "--grid=seed=0", "--out=.")
    assert (code, "already holds a results.csv" in err) == (2, True)


def test_values_are_yaml_and_names_are_safe_and_stable():
    points = read_grid(["hidden_sizes=[8, 8], [4]", " lr = 1e-3,1e3", "env=../a b:C"])
    assert points[1] == {"hidden_sizes": [8, 8], "lr": 1000, "env": "../a b:C"}
    assert len({*map(directory_name, points)}) == 4
    assert not any("/" in directory_name(point) for point in points)
    assert (
        directory_name({"b": 1e3, "a": "x"})
        == directory_name({"a": "x", "b": 1000})
        == "a=x,b=1000"
    )
    assert directory_name({"a": "1/3"}) != directory_name({"a": "1:3"})


def test_cores_are_shared_out_evenly(tmp_path, monkeypatch):
    cores = [2, 3, 4, 5, 6, 7, 9]
    assert [cores_of(slot, 2, cores) for slot in range(2)] == [[2, 3, 4], [5, 6, 7]]
    assert [cores_of(slot, 3, [0, 1]) for slot in range(3)] == [[0], [1], [0]]
    monkeypatch.setattr("paceline.cli.sweep.pool.usable_cores", lambda: cores)
    for workers, runs in [("0", 6), ("1", 3), ("1,2", 2), ("9", 1)]:
        points = read_grid([f"num_workers={workers}", "seed=0,1,2,3,4,5"])
        assert (
            default_parallel(plan_trials(["ppo-cartpole"], points, SweepDirectory(tmp_path)))
            == runs
        )


@pytest.mark.parametrize(
    ("arguments", "faults"),
    [
        (["--grid", "lr=1,fast", "gama=1,2"], ["lr='fast': must", "did you mean gamma?"]),
        (["--grid=lr", "--grid=tau=", "--grid=name=a,b"], ["'lr': exp", "'tau=': exp", "is named"]),
        (["--grid=lr=1e-3,0.001"], ["lr=0.001 is there twice"]),
        (["--grid", "lr=1", "lr=2"], ["given twice"]),
        (["lr=1", "--grid=lr=2,3"], ["is on the grid too"]),
        (["total_steps=null", "--grid=lr=1"], ["must end by themselves"]),
        (["--grid=env=Pendulum-v1,Pendulum-v9"], ["env='Pendulum-v9'"]),
        ([f"--grid={key}=0,1,2,3,4,5,6,7,8,9" for key in "abcdefghij"], ["1,000 at most"]),
    ],
)
def test_a_bad_sweep_starts_nothing(command, arguments, faults):
    code, _, err = command("sweep", "sac-pendulum", *arguments, "--out=s")
    assert (code, [words for words in faults if words not in err]) == (2, []), err
    assert not Path("s").exists()
