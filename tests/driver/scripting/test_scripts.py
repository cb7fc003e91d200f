"""Scripts that start a run and are then ended, in processes of their own."""

import os
import signal
import textwrap

import pytest

from running import TINY, Process, read_json, saved_state, slow, wait_for

THREADS = {"num_workers": 0}
TRAINS = "next(report for report in run if report['updates'])"


def script(directory, body, settings=None):
    head = f"import os, signal, time, paceline\nsettings = {TINY | (settings or {})!r}\n"
    (directory / "script.py").write_text(head + textwrap.dedent(body))
    return Process("script.py", cwd=directory)


def assert_ended(driver, code, run, status):
    assert driver.wait() == code, driver.stderr
    wait_for(lambda: not driver.family())
    summary = read_json(run / "summary.json")
    assert (summary["status"], summary.get("error")) == (status, None)
    assert saved_state(run)["books"]["ledger"]["steps_sampled"] == summary["steps_sampled"] > 0


@pytest.mark.parametrize(
    ("number", "code", "settings"),
    [
        (signal.SIGTERM, 143, THREADS),
        slow(signal.SIGHUP, 129, {}),
        slow(signal.SIGINT, -signal.SIGINT, {}),
        slow(signal.SIGINT, -signal.SIGINT, {"launcher": "ray"}),
        slow(signal.SIGTERM, 143, {"launcher": "ray"}),
    ],
)
def test_a_signal_ends_the_scripts_own_work_and_makes_a_checkpoint(
    tmp_path, number, code, settings
):
    body = f"""
        with paceline.start(settings, "run") as run:
            {TRAINS}
            print("busy", flush=True)
            while True:  # one long sleep would miss a signal that comes just as it begins
                time.sleep(0.1)
    """
    with script(tmp_path, body, settings) as driver:
        driver.wait_for(lambda: "busy" in driver.stdout)
        send = os.killpg if number == signal.SIGINT else os.kill  # as a terminal and `kill` do
        send(driver.popen.pid, number)
        assert_ended(driver, code, tmp_path / "run", "interrupted")


@pytest.mark.parametrize("settings", [THREADS, slow({}), slow({"launcher": "ray"})], ids=str)
def test_a_script_that_ends_first_interrupts_its_run(tmp_path, settings):
    with script(tmp_path, f"run = paceline.start(settings, 'run')\n{TRAINS}", settings) as driver:
        assert_ended(driver, 0, tmp_path / "run", "interrupted")
        assert driver.stderr.startswith("The script has ended, so its run is interrupted")


@pytest.mark.slow
def test_a_script_keeps_its_own_handler_and_its_forks_still_die(tmp_path):
    body = f"""
        signal.signal(signal.SIGTERM, lambda *_: run.stop())
        with paceline.start(settings, "run") as run:
            {TRAINS}
            if not (child := os.fork()):
                signal.raise_signal(signal.SIGHUP)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGHUP
            signal.raise_signal(signal.SIGTERM)
    """
    with script(tmp_path, body) as driver:
        assert_ended(driver, 0, tmp_path / "run", "finished")


@pytest.mark.slow
def test_a_second_ctrl_c_ends_the_wait_for_a_frozen_role(tmp_path):
    body = f"""
        with paceline.start(settings, "run") as run:
            {TRAINS}
            print("busy", flush=True)
            time.sleep(999)
    """
    with script(tmp_path, body, {"role_timeout_s": 999}) as driver:
        driver.wait_for(lambda: "busy" in driver.stdout)
        os.kill(read_json(tmp_path / "run/run.json")["roles"][0]["pid"], signal.SIGSTOP)
        wait_for(lambda: driver.popen.send_signal(signal.SIGINT) or not driver.family())
    assert "a second signal" in read_json(tmp_path / "run/summary.json")["error"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["local", "ray"])
def test_roles_stay_in_the_directory_that_the_script_has_left(tmp_path, launcher):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "here.py").write_text("from toy_envs import Counter")
    body = f"""
        with paceline.start(settings, "run") as run:
            os.chdir("elsewhere")
            run.set(env_options={{"level": 1}}, num_workers=2)
            while '"index": 1' not in (run.path / "run.json").read_text():
                next(run)
            {TRAINS}
            print(run.policy().act([0, 1, 2]).shape)
        print(os.path.basename(os.getcwd()), run.result.summary["restarts"])
    """
    with script(tmp_path, body, {"env": "here:Counter", "launcher": launcher}) as driver:
        assert_ended(driver, 0, tmp_path / "run", "finished")
        assert driver.stdout == "(1,)\nelsewhere 0\n"


@pytest.mark.slow
def test_two_runs_share_a_ray_only_if_it_is_the_scripts(tmp_path):
    body = f"""
        with paceline.start(settings, "a") as run:
            try:
                paceline.start(settings, "refused")
            except paceline.RunError as error:
                print(error)
            {TRAINS}
        with paceline.private_ray(num_cpus=8), paceline.start(settings, "b") as first:
            with paceline.start(settings, "c") as run:
                first.stop()
                {TRAINS}
    """
    with script(tmp_path, body, {"launcher": "ray"}) as driver:
        assert_ended(driver, 0, tmp_path / "a", "finished")
        assert_ended(driver, 0, tmp_path / "c", "finished")
        assert "start both within `with paceline.private_ray():`" in driver.stdout
