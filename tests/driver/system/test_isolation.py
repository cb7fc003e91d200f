"""A function that runs apart cannot change its caller, and its process ends as a script does."""

import gzip
import math
import os
import socket
import threading
import time
import zipfile
from functools import partial
from pathlib import Path

import psutil
import pytest

import isolated_functions
from paceline.system import forks
from paceline.system.isolation import run_isolated
from running import PYTHONPATH, wait_for


@pytest.fixture(scope="module")
def fork_server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", PYTHONPATH)
        with forks.prestarted_fork_server():
            yield


@pytest.fixture(autouse=True)
def _elsewhere(fork_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_runs_where_the_caller_is_and_one_fork_server_serves_all(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TASK", "set later")
    with forks.prestarted_fork_server():
        parent, *seen = run_isolated(isolated_functions.look_around, math.inf)
    assert seen == [tmp_path, "set later", True, False]
    assert capfd.readouterr() == ("", "printed\n")
    assert run_isolated(os.getppid, math.inf) == parent != os.getpid()


def test_it_tells_how_it_failed():
    with pytest.raises(ValueError, match="invalid literal"):
        run_isolated(partial(int, "x"), math.inf)
    with pytest.raises(ChildProcessError, match="exited with status 7"):
        run_isolated(partial(os._exit, 7), math.inf)
    with pytest.raises(TimeoutError):
        run_isolated(partial(time.sleep, 1e6), 0.01)
    with pytest.raises(KeyboardInterrupt):
        run_isolated(partial(isolated_functions.interrupt, os.getpid()), math.inf)
    assert is_gone(int(Path("interrupted").read_text()))


def test_what_is_left_open_is_closed_and_what_is_left_running_is_ended():
    own, stray = run_isolated(isolated_functions.leave_everything_open, math.inf)
    assert is_gone(own)
    assert zipfile.ZipFile("global.zip").read("member") == b"zipped"
    assert gzip.decompress(Path("held.gz").read_bytes()) == b"packed"
    assert Path("c.txt").read_text() == "from C"
    assert Path("atexit").exists()
    wait_for(lambda: is_gone(stray))


def test_work_in_the_background_is_waited_for():
    run_isolated(isolated_functions.leave_work_running, math.inf)
    assert (Path("thread").exists(), Path("process").exists()) == (True, True)
    assert Path("piped").read_text() == "piped"
    assert zipfile.ZipFile("class.zip").read("member") == b"zipped"


def test_sockets_stay_open_until_the_fork_server_has_them(monkeypatch):
    """What macOS needs. The fork server is held still, so that they are in flight for a while."""
    process = psutil.Process(run_isolated(os.getppid, math.inf))
    send, close, closed_in_flight = socket.send_fds, forks.Connection.close, []
    in_flight = threading.Event()

    def go_on():
        in_flight.clear()
        process.resume()

    def send_slowly(*arguments):
        process.suspend()
        in_flight.set()
        send(*arguments)
        threading.Timer(0.1, go_on).start()

    monkeypatch.setattr(socket, "send_fds", send_slowly)
    monkeypatch.setattr(
        forks.Connection,
        "close",
        lambda it: closed_in_flight.append(in_flight.is_set()) or close(it),
    )
    assert run_isolated(int, math.inf) == 0
    assert set(closed_in_flight) == {False}
