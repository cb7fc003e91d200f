"""Functions for `run_isolated`."""

import atexit
import ctypes
import gzip
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

from paceline.system import exiting


def look_around():
    print("printed")
    on_main = threading.current_thread() is threading.main_thread()
    return os.getppid(), Path.cwd(), os.environ["TASK"], on_main, "torch" in sys.modules


class Holder:
    archive = None


def leave_work_running():
    def write_late(name):
        time.sleep(2.5)
        Path(name).touch()

    multiprocessing.get_context("fork").Process(target=write_late, args=["process"]).start()
    threading.Thread(target=write_late, args=["thread"]).start()
    reader = subprocess.Popen("cat > part; sleep 0.3; mv part piped", shell=True, stdin=-1)
    reader.stdin.write(b"piped")
    Holder.archive, Holder.reader = zipfile.ZipFile("class.zip", "w"), reader
    Holder.archive.writestr("member", "zipped")


def leave_everything_open():
    global archive
    exiting._LEFTOVERS_TIMEOUT_S = 0.1
    archive = zipfile.ZipFile("global.zip", "w")
    archive.writestr("member", "zipped")
    packed = gzip.open("held.gz", "wt")  # noqa: SIM115
    packed.write("packed")
    threading.Thread(target=lambda: time.sleep(1e6) or packed).start()
    multiprocessing.get_context("fork").Process(target=time.sleep, args=[1e6]).start()
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(b"c.txt", b"w")))
    atexit.register(Path("atexit").touch)
    return os.getpid(), subprocess.Popen(["sleep", "1000"]).pid


def interrupt(caller):
    try:
        os.kill(caller, 2)
        time.sleep(1e6)
    finally:
        Path("interrupted").write_text(str(os.getpid()))
