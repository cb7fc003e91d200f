"""Runs the commands and snippets of each page, in order, as a reader would.

Each run is cut short, and its roles are threads under any launcher.
"""

import contextlib
import re
import shlex
import subprocess
import threading
from pathlib import Path

import pytest

import paceline
from paceline.cli.sweep import sweep as sweeping
from paceline.launchers.local.threads import ThreadLauncher
from paceline.runtime.run import Run
from paceline.storage.changes import ask_driver
from paceline.storage.run_directory import RunDirectory
from running import ROOT, tiny, wait_for

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.M | re.S)
SHORT = ["device=cpu", "evaluation_max_episode_steps=5"]
# These go on to read their runs' episodes, which a stop by the clock does not ensure.
READ_THEIR_RUNS = ("README.md", "results.md")
# What the last snippet of a page prints.
PRINTED = {"running.md": "runs/a 100\n", "data.md": "1000 5 True\n", "results.md": "(1, 1)\n"}


def steps_of(page):
    """Snippets as text, and `paceline` and `openssl` commands as lists of words."""
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            yield text
            continue
        for line in text.replace("\\\n", " ").splitlines():
            if line.startswith(("paceline ", "openssl ")):
                yield shlex.split(line, comments=True)


def train_two_here(trials, slots, say):
    for trial in trials[:2]:
        paceline.train(trial.plan.settings.flat() | {"total_steps": 200}, trial.directory.path)
    return None, 0


@contextlib.contextmanager
def live(run):
    """It goes on until it is told a total that it has passed."""
    work = threading.Thread(
        target=paceline.resume, args=(run, {"max_time_s": 200, "total_steps": None})
    )
    work.start()
    wait_for(Path(run, "run.json").exists)
    yield
    ask_driver(RunDirectory(run), ["total_steps=1"])
    work.join()


@pytest.mark.parametrize("page", [p for p in PAGES if any(steps_of(p))], ids=lambda p: p.name)
def test_a_page_can_be_followed(command, capsys, monkeypatch, page):
    monkeypatch.setattr(Run, "_launcher", lambda run: ThreadLauncher(run._directory.log_path))
    monkeypatch.setattr(sweeping, "run_all", train_two_here)
    monkeypatch.setattr("paceline.system.machine.memory_bytes", lambda: 1 << 40)
    if page.name in ("monitoring.md", "recovery.md"):  # which go on from the README's run
        paceline.train(tiny("sac", env="Pendulum-v1", num_workers=1), "runs/first")
    printed = ""
    for step in steps_of(page):
        if isinstance(step, str):
            if named := re.match(r"# (\w+\.py)\n", step):
                Path(named[1]).write_text(step)
            else:
                exec(step, {})
                printed = capsys.readouterr().out
        elif step[0] == "openssl":
            subprocess.run(step, check=True, capture_output=True)
        else:
            _, name, *arguments = step
            if name in ("train", "resume"):
                is_read = page.name in READ_THEIR_RUNS and "--out" in arguments
                arguments += [*SHORT, "total_steps=525" if is_read else "max_time_s=0.05"]
            with live(arguments[0]) if name == "set" else contextlib.nullcontext():
                code, out, err = command(name, *arguments)
            assert code == 0, (step, err)
            assert out
    assert printed.endswith(PRINTED.get(page.name, ""))
