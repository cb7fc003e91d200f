"""However a run ends, it says how, keeps what it learned, and leaves no process behind."""

import contextlib
import os
import random
import signal
import urllib.request
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import paceline
from chaos import CASES, Chaos
from paceline.launchers.base import MOST_LOG_BYTES
from running import (
    TINY,
    Process,
    as_arguments,
    read_json,
    read_reports,
    saved_state,
    start_training,
    wait_for,
)


def faulty(fault):
    return TINY | {"env": "toy_envs:Faulty", "env_config": {"fault": fault}}


def simulator(**config):
    return TINY | {"env": "life_envs:Simulator", "env_config": config}


def assert_exited_in_order(directory, worker, envs=1):
    notes = (directory / f"life-{worker['pid']}").read_text().split()
    assert sorted(notes) == envs * ["atexit"] + envs * ["closed"]
    assert not list(directory.glob("scratch-*"))


def assert_private_and_bounded(role):
    (raylet,) = (process for process in role.parents() if process.name() == "raylet")
    options = dict(each.split("=", 1) for each in raylet.cmdline() if "=" in each)
    assert Path(*Path(options["--temp_dir"]).parts[:3]).stat().st_mode & 0o777 == 0o700
    assert int(raylet.environ()["RAY_ROTATION_MAX_BYTES"]) <= MOST_LOG_BYTES


def wait_until_training(driver, run):
    driver.wait_for(lambda: any(report["steps_sampled"] > 100 for report in read_reports(run)))
    return read_json(run / "run.json")


def assert_ended(driver, run, code, status):
    assert driver.wait() == code, driver.stderr
    wait_for(lambda: not driver.family())  # a killed process takes a moment to go
    summary = read_json(run / "summary.json")
    assert summary["status"] == status
    assert summary.items() >= read_reports(run)[-1].items()
    assert not (run / "run.json").exists()
    return summary


def addresses_in_use(processes):
    sockets = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()
    assert sockets
    return {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}


def scrape(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.parametrize("launcher", ["local", "ray"])
def test_a_live_run_can_be_watched_and_then_interrupted(tmp_path, launcher):
    run, name = tmp_path / "run", '[bold]a "name"\\ :smile:'
    settings = simulator(chatty=True) | {"launcher": launcher, "num_workers": 2}
    settings |= {"num_replay_shards": 2, "reproducible": True}  # in turn, so that both get far
    with start_training(settings | {"name": name}, tmp_path) as driver:
        live = wait_until_training(driver, run)
        roles = [(role["role"], role["index"]) for role in live["roles"]]
        assert roles == [("learner", 0), ("shard", 0), ("shard", 1), ("worker", 0), ("worker", 1)]
        family = {process.pid: process for process in driver.family()}
        assert len({role["pid"] for role in live["roles"]} & set(family)) == 5
        assert addresses_in_use(family.values()) <= {"127.0.0.1", "::1"}
        for role in live["roles"]:
            libraries = "".join(mapped.path for mapped in family[role["pid"]].memory_maps())
            assert ("libtorch" in libraries) == (role["role"] != "shard")
            assert "_raylet" not in libraries
            above = [process.name() for process in family[role["pid"]].parents()]
            assert ("raylet" in above) == (launcher == "ray")
        if launcher == "ray":
            assert_private_and_bounded(family[live["roles"][0]["pid"]])
        log = run / "logs/worker-0.log"
        driver.wait_for(lambda: b"newest" in (text := log.read_bytes()) and b"oldest" not in text)
        printed_to = Path(f"/proc/{live['roles'][3]['pid']}/fd/1")  # under Ray, a nameless file
        driver.wait_for(
            lambda: max(log.stat().st_size, printed_to.stat().st_size) <= MOST_LOG_BYTES
        )

        metrics = scrape(live["metrics_url"])
        steps, updates = (
            metrics["paceline_steps_sampled_total",],
            metrics["paceline_updates_total",],
        )
        assert 0 < metrics["paceline_steps_trained_total",] == 8 * updates <= 2 * (steps - 8)
        assert sum(metrics["paceline_worker_steps_total", worker] for worker in "01") == steps
        assert metrics["paceline_target_intensity",] == 2
        assert metrics["paceline_replay_steps", "1"] > 0
        assert metrics["paceline_run_info", "sac", "life_envs:Simulator", name] == 1

        os.killpg(driver.popen.pid, signal.SIGINT)  # as a terminal does
        summary = assert_ended(driver, run, 130, "interrupted")
        assert summary["steps_sampled"] >= steps
        assert name in driver.stdout
        assert "Traceback" not in driver.stderr
        assert (summary["restarts"], "killed" in driver.stderr) == (0, False)
    for worker in live["roles"][3:]:
        assert_exited_in_order(tmp_path, worker)
    assert paceline.load_policy(run).act([0, 0, 0]).shape == (1,)


@pytest.mark.slow
def test_sigterm_to_every_process_makes_a_checkpoint_and_closes_envs_though_one_hangs(tmp_path):
    log = tmp_path / "run/logs/worker-0.log"
    settings = simulator(hangs_at=30, close_s=0.5) | {"num_envs_per_worker": 4, "env_timeout_s": 10}
    with start_training(settings, tmp_path) as driver:
        driver.wait_for(lambda: log.exists() and "hanging" in log.read_text())
        worker = read_json(tmp_path / "run/run.json")["roles"][2]
        for process in sorted(driver.family(), key=lambda each: each.pid != driver.popen.pid):
            process.terminate()
        summary = assert_ended(driver, tmp_path / "run", 143, "interrupted")
    assert "error" not in summary
    assert_exited_in_order(tmp_path, worker, envs=4)
    assert (
        saved_state(tmp_path / "run")["books"]["ledger"]["steps_sampled"]
        == summary["steps_sampled"]
    )


@pytest.mark.slow
def test_a_second_signal_ends_the_wait_for_a_frozen_shard_and_the_policy_is_saved(tmp_path):
    with start_training(TINY | {"role_timeout_s": 999}, tmp_path) as driver:
        live = wait_until_training(driver, tmp_path / "run")
        psutil.Process(live["roles"][1]["pid"]).suspend()
        seen = len(read_reports(tmp_path / "run"))
        driver.wait_for(lambda: len(read_reports(tmp_path / "run")) > seen + 20)
        wait_for(lambda: driver.popen.send_signal(signal.SIGHUP) or list(tmp_path.glob("run/sum*")))
        wait_for(lambda: not driver.family())
        assert "shard-0 was killed before it had closed, since a second signal" in driver.stderr
    summary = read_json(tmp_path / "run/summary.json")
    assert (summary["status"], "second signal" in summary["error"]) == ("interrupted", True)
    assert paceline.load_policy(tmp_path / "run").act([0, 0, 0]).shape == (1,)


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_output(tmp_path):
    script = "import os; r, w = os.pipe(); os.dup2(w, 1); os.close(r); import paceline.__main__"
    arguments = as_arguments(TINY | {"num_workers": 0, "total_steps": 40})
    with Process("-c", script, "train", *arguments, "--out=run", cwd=tmp_path) as driver:
        assert_ended(driver, tmp_path / "run", 0, "finished")


@pytest.mark.slow
def test_sigterm_while_ray_starts(tmp_path):
    with start_training(TINY | {"launcher": "ray"}, tmp_path) as driver:
        driver.wait_for((tmp_path / "run/config.yaml").exists)  # the env has been tried
        driver.wait_for(lambda: len(driver.family()) > 2)
        driver.popen.terminate()
        assert_ended(driver, tmp_path / "run", 143, "interrupted")


@pytest.mark.slow
def test_ctrl_c_during_start_up(tmp_path):
    with start_training(TINY, tmp_path) as driver:
        driver.wait_for((tmp_path / "run/logs/worker-0.log").exists)
        driver.popen.send_signal(signal.SIGINT)
        assert_ended(driver, tmp_path / "run", 130, "interrupted")


@pytest.mark.slow
def test_an_env_that_always_exits_fails_the_run_with_its_cause(tmp_path):
    settings = faulty("exit") | {"env_config": {"fault": "exit", "at": 1}, "max_failures": 2}
    with start_training(settings, tmp_path) as driver:
        summary = assert_ended(driver, tmp_path / "run", 1, "failed")
        assert "error: worker-0 failed: its process exited with status 7" in driver.stderr
    assert (summary["restarts"], "2 failures in a row" in summary["error"]) == (1, True)
    assert paceline.load_policy(tmp_path / "run").act([0, 0, 0]).shape == (1,)


@pytest.mark.slow
def test_a_killed_shard_is_blamed_and_not_those_who_miss_it(tmp_path):
    with start_training(TINY | {"max_failures": 0}, tmp_path) as driver:
        live = wait_until_training(driver, tmp_path / "run")
        psutil.Process(live["roles"][1]["pid"]).kill()
        summary = assert_ended(driver, tmp_path / "run", 1, "failed")
    assert summary["error"].startswith("shard-0 failed: its ")
    assert paceline.load_policy(tmp_path / "run").act([0, 0, 0]).shape == (1,)


@pytest.mark.slow
def test_roles_do_not_outlive_a_killed_driver_not_even_frozen_ones(tmp_path):
    with start_training(faulty("spawn"), tmp_path) as driver:
        live = wait_until_training(driver, tmp_path / "run")
        assert len(driver.family()) == 9  # with the fork server, three watchdogs, and the env's own
        psutil.Process(live["roles"][2]["pid"]).suspend()
        driver.popen.kill()
        wait_for(lambda: not driver.family())


def test_forked_workers_do_not_share_the_global_generators(tmp_path):
    settings = TINY | {"env": "toy_envs:Dice", "num_workers": 2, "record_transitions": True}
    paceline.train(settings | {"total_steps": 40, "reproducible": True}, tmp_path)
    steps = paceline.read_transitions(tmp_path)
    first, second = (steps["obs"][steps["worker"] == worker][0] for worker in (0, 1))
    assert (first != second).all()


@pytest.mark.slow
def test_a_run_outlives_the_process_that_its_roles_are_forked_from(tmp_path):
    with start_training(TINY, tmp_path) as driver:
        live = wait_until_training(driver, tmp_path / "run")
        (fork_server := psutil.Process(live["roles"][0]["pid"]).parent()).kill()
        wait_for(lambda: fork_server not in driver.family())
        seen = len(read_reports(tmp_path / "run"))
        driver.wait_for(lambda: len(read_reports(tmp_path / "run")) > seen + 5)
        assert read_json(tmp_path / "run/run.json") == live
        psutil.Process(live["roles"][2]["pid"]).kill()
        driver.wait_for(lambda: any(r["restarts"] for r in read_reports(tmp_path / "run")))
        driver.popen.terminate()
        assert_ended(driver, tmp_path / "run", 143, "interrupted")
        assert "the fork server has died" in driver.stderr


@pytest.mark.slow
def test_a_little_chaos(tmp_path):
    faults = ["freeze worker", "kill learner", "freeze shard", "freeze driver", "kill driver"]
    chaos = Chaos(CASES["apex_dqn"] | {"seed": 0}, tmp_path, random.Random(0))
    assert chaos.endure([fault.split() for fault in faults])["status"] == "finished"


def test_a_script_needs_no_main_guard_nor_ray_and_sees_ctrl_c(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys; sys.modules['ray'] = None\n"
        "import paceline\n"
        "print('started', flush=True)\n"
        "try:\n"
        f"    paceline.train({TINY!r}, out='run')\n"
        "except KeyboardInterrupt:\n"
        "    sys.exit(42)\n"
    )
    (tmp_path / "numpy.py").write_text("raise SystemExit('a user file stood in for a library')")
    with Process(script, cwd=tmp_path) as driver:
        wait_until_training(driver, tmp_path / "run")
        driver.popen.send_signal(signal.SIGINT)
        assert_ended(driver, tmp_path / "run", 42, "interrupted")
        assert driver.stdout == "started\n"
