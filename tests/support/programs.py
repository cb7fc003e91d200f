"""Programs that `make tools` fetches. A test that needs one is skipped without it, and says so."""

import os
import shutil
import subprocess

import pytest

from running import ROOT

_PATH = os.pathsep.join([f"{ROOT}/.tools/bin", f"{ROOT}/.tools/usr/bin", os.environ["PATH"]])


def run_program(name, *arguments, variables=None):
    path = shutil.which(name, path=_PATH) or pytest.skip(f"needs {name}; `make tools` fetches it")
    done = subprocess.run(
        [path, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | (variables or {}),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
