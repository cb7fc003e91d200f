"""Runs the commands and snippets of each page, in order, as a reader would.

Roles are threads under any launcher, and runs are cut short but for one of the tutorial.
"""

import contextlib
import re
import shlex
import subprocess
import threading
from pathlib import Path
from typing import NamedTuple

import pytest

import paceline
from paceline.cli.sweep import sweep as sweeping
from paceline.launchers.local.threads import ThreadLauncher
from paceline.runtime.run import Run
from paceline.storage.changes import ask_driver
from paceline.storage.run_directory import RunDirectory
from running import ROOT, tiny, wait_for

DOCS = ROOT / "docs"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)
SHORT = ["device=cpu", "evaluation_max_episode_steps=5"]
# These go on to read their runs' episodes, which a stop by the clock does not ensure.
READ_THEIR_RUNS = ("tutorial.md", "results.md", "offline.md", "datasets.md")
SLOW = (
    *("scripting.md", "monitoring.md", "results.md", "tracking.md", "your-own-env.md"),
    *("offline.md", "datasets.md", "multi-agent.md", "algorithms.md", "goals.md", "data.md"),
)


class Step(NamedTuple):
    kind: str  # file, python, openssl or paceline
    text: str
    prints: str = ""  # all of its output, if the page shows that


def steps_of(page):
    for language, text in BLOCK.findall(page.read_text()):
        if re.match(r"# \w+\.(py|yaml)\n", text):
            yield Step("file", text)
        elif language == "python":
            yield Step("python", text, "".join(re.findall(r"print\(.*\)  # (.*\n)", text)))
        elif language == "console" and text.startswith("$ paceline plan"):
            yield Step("paceline", *text.removeprefix("$ ").split("\n", 1))
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                if line.startswith(("paceline ", "openssl ")):
                    yield Step(line.split()[0], line)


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


@pytest.fixture
def take(command, capsys, monkeypatch):
    """Takes a step, with more settings if it trains, and returns what it prints."""
    monkeypatch.setattr(Run, "_launcher", lambda run: ThreadLauncher(run._directory.log_path))
    monkeypatch.setattr(sweeping, "run_all", train_two_here)
    monkeypatch.setattr("paceline.system.machine.memory_bytes", lambda: 1 << 40)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").absolute()))

    def take(step, *settings):
        if step.kind == "file":
            Path(step.text.split()[1]).write_text(step.text)
            return ""
        if step.kind == "python":
            exec(step.text, {"__name__": "__main__"})
            return capsys.readouterr().out
        words = shlex.split(step.text, comments=True)
        if step.kind == "openssl":
            return subprocess.run(words, check=True, capture_output=True, text=True).stdout
        _, name, *arguments = words
        if name in ("train", "resume"):
            arguments += settings
        with live(arguments[0]) if name == "set" else contextlib.nullcontext():
            code, out, err = command(name, *arguments)
        assert code == 0, (step.text, err)
        assert out
        return out

    return take


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page.name, marks=[pytest.mark.slow] if page.name in SLOW else [])
        for page in sorted(DOCS.glob("*.md"))
        if any(steps_of(page))
    ],
)
def test_a_page_can_be_followed(take, page):
    if page in ("monitoring.md", "recovery.md"):  # which go on from the tutorial's run
        paceline.train(tiny("sac", env="Pendulum-v1", num_workers=1), "runs/first")
    for step in steps_of(DOCS / page):
        is_read = page in READ_THEIR_RUNS and "--out" in step.text
        if page == "offline.md" and "record_transitions" not in step.text:
            printed = take(step, "device=cpu", "total_updates=4")
        else:
            printed = take(step, *SHORT, "total_steps=525" if is_read else "max_time_s=0.05")
        if "onnxruntime" in step.text:  # what it prints takes a trained policy
            assert printed.startswith("[[")
        elif step.prints:
            assert printed == step.prints


@pytest.mark.slow
def test_the_tutorial_learns_as_it_says(take):
    steps = [step for step in steps_of(DOCS / "tutorial.md") if "paceline set" not in step.text]
    printed = "".join(take(step, "seed=0", "compile=false") for step in steps)
    assert float(re.search(r"30 episodes: mean (\S+),", printed)[1]) == pytest.approx(-4, abs=2)
    assert printed.endswith(steps[-1].prints)
