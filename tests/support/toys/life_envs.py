"""An env that needs all that a process of its own would give it."""

import atexit
import itertools
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from paceline.launchers.base import MOST_LOG_BYTES
from toy_envs import Counter


class Simulator(Counter):
    """It notes its life in `life-PID`, a file that it never flushes."""

    def __init__(self, hangs_at=None, close_s=0, chatty=False):
        super().__init__(lengths=[20])
        self.hangs_at, self.close_s, self.chatty = hangs_at, close_s, chatty
        self.steps = itertools.count(1)
        signal.signal(signal.SIGUSR1, lambda *_: None)  # which only the main thread may
        self.notes = Path(f"life-{os.getpid()}").open("a")  # noqa: SIM115
        self.scratch = tempfile.TemporaryDirectory(prefix="scratch-", dir=".")
        self.server = subprocess.Popen(["sleep", "600"], start_new_session=True)
        atexit.register(print, "atexit", file=self.notes)

    def reset(self, *, seed=None, options=None):
        fork = multiprocessing.get_context("fork")
        done, ended = fork.Process(target=int), fork.Process(target=time.sleep, args=[600])
        done.start()
        ended.start()
        ended.terminate()
        done.join()
        ended.join()
        assert (done.exitcode, ended.exitcode) == (0, -signal.SIGTERM)
        return super().reset()

    def step(self, action):
        if (step := next(self.steps)) == 10:
            subprocess.Popen(["sleep", "600"])  # which it forgets
            if self.chatty:
                print("oldest", "." * 2 * MOST_LOG_BYTES, "newest")
        if step == self.hangs_at:
            os.write(1, b"hanging, as C code would print it")
            time.sleep(600)
        return super().step(action)

    def close(self):
        time.sleep(self.close_s * (next(self.steps) > 10))
        self.server.kill()
        self.server.wait()
        print("closed", file=self.notes)
