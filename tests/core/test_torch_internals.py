"""Torch's private names stay in two files, so that an upgrade means reading only those."""

import re
import subprocess
import sys

from running import ROOT

PRIVATE = re.compile(
    r"\b(torch|nn|aten)(\.\w+)*\.(_[A-Za-z]|experimental)"  # a dotted path
    r"|from torch\S* import [^#]*\b_[A-Za-z]"
    r"|\._base\b|__torch_dispatch__"
)


def test_only_two_files_use_private_names():
    packages = ("core", "replay", "actors", "learner", "driver")
    sources = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    users = {
        path.name for path in sources if any(map(PRIVATE.search, path.read_text().split("\n")))
    }
    assert users == {"torch_internals.py", "aot.py"}


def test_tracing_imports_no_compiler_into_a_worker_or_the_learner():
    script = """
import sys, torch
import paceline_actors.worker, paceline_learner.learner
from paceline_learner.training.capture.captured import Captured

captured = Captured(torch.tanh)
captured.record_next_call()
captured(torch.ones(3))
print(bool(captured.recording), sorted({"torch._dynamo", "torch._inductor"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True []\n"
