"""A stored run gets its own code again, wherever that is, and never another's."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import paceline
from paceline_core import user_code
from paceline_core.checksums import own_checksum
from paceline_core.user_code import name_of
from running import tiny
from toy_envs import Counter

LENGTH = 0  # which tests set


def test_a_lambda_keeps_the_globals_that_it_had(tmp_path, monkeypatch):
    def config():
        return tiny("sac", env=lambda: Counter([LENGTH]), record_transitions=True)

    for length in (2, 7):
        monkeypatch.setattr(sys.modules[__name__], "LENGTH", length)
        paceline.train(config(), tmp_path / str(length))
    with pytest.raises(paceline.InputError, match=r"env=.*cannot change"):
        paceline.train(config() | {"total_steps": 48}, tmp_path / "2", resume=True)
    paceline.resume(tmp_path / "2", total_steps=48)
    assert paceline.read_transitions(tmp_path / "2")["t"].tolist() == [0, 1] * 24
    assert [paceline.make_env(tmp_path / name).lengths for name in "27"] == [[2], [7]]


def test_a_function_that_a_script_defines_in_a_loop_keeps_its_values(tmp_path, monkeypatch):
    script = sys.modules["__main__"]
    for length in (2, 7):
        monkeypatch.setattr(script, "LENGTH", length, raising=False)
        exec("def make(): import toy_envs; return toy_envs.Counter([LENGTH])", vars(script))
        paceline.train(tiny("sac", env=script.make), tmp_path / str(length))
    assert [paceline.make_env(tmp_path / name).lengths for name in "272"] == [[2], [7], [2]]
    with pytest.raises(paceline.InputError, match="have changed since the run"):
        paceline.train(tiny("sac", env=script.make, total_steps=32), tmp_path / "2", resume=True)
    assert paceline.make_env(tmp_path / "2", env=script.make).lengths == [7]
    del script.make


def test_values_that_were_changed_in_place_are_refused_unless_the_run_did_it(tmp_path):
    lengths, made = [2], []
    paceline.train(tiny("sac", env=lambda: made.append(1) or Counter(lengths)), tmp_path)
    paceline.resume(tmp_path, total_steps=32)
    lengths[0] = 7
    with pytest.raises(paceline.InputError, match=r"env=.* have changed since the run"):
        paceline.resume(tmp_path, total_steps=48)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.slow
def test_a_new_process_finds_the_lambda_that_it_has_defined(tmp_path, monkeypatch, released):
    config = tiny("sac", env=lambda: Counter([released + 3]))
    paceline.train(config, tmp_path)
    if released:  # whose names had the first checksum alone
        name, stored = name_of(config["env"]), tmp_path / "config.yaml"
        assert name.split(".")[-2] == own_checksum(config["env"])
        stored.write_text(stored.read_text().replace(name, name.rpartition(".")[0]))
    for total, repeats in [(32, False), (40, True)]:
        monkeypatch.setattr(user_code, "_held", {})
        monkeypatch.setattr(user_code, "_snapshots", {})
        more = {"total_steps": total}
        result = (
            paceline.train(config | more, tmp_path, True)
            if repeats
            else paceline.resume(tmp_path, more)
        )
        assert result.summary["steps_sampled"] == total


CODE = """
import pathlib, torch
from toy_envs import Counter

def make():
    return Counter([int(pathlib.Path("length.txt").read_text()) + {extra}])

class Enc(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(3, 4)
"""


@pytest.fixture
def project(command, tmp_path, monkeypatch):
    """A run of the code in project/sim.py. Gives a function to start afresh in a folder."""

    def stand_in(folder, extra=None):
        (folder := tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        sys.path[:] = path
        for module in ("sim", "mine"):
            sys.modules.pop(module, None)
        if extra is not None:
            Path("sim.py").write_text(CODE.format(extra=extra))
            Path("length.txt").write_text("2")

    path = list(sys.path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    stand_in("project", extra=0)
    own = {"env": "sim:make", "encoder": "sim:Enc", "evaluation_interval_steps": 24}
    paceline.train(tiny("sac", **own), "runs/a")
    yield stand_in
    stand_in(".")


def length_played(command, *arguments):
    code, out, err = command("evaluate", *arguments, "--episodes=1", "--json")
    assert code == 0, err
    return json.loads(out)["length_mean"]


def test_a_run_finds_its_code_and_files_where_it_began(project, command, caplog):
    run = "../project/runs/a"
    project("elsewhere", extra=5)
    assert length_played(command, run) == 2
    assert "project/sim.py, as the run did" in caplog.text
    project("elsewhere")
    assert length_played(command, run, "code_dir=.") == 7
    for code_dir in (None, "../project"):
        with pytest.raises(paceline.InputError, match="but another is imported"):
            paceline.make_env(run, code_dir=code_dir)
    with pytest.raises(paceline.InputError, match=r"and here it is .*elsewhere/sim\.py"):
        paceline.train(f"{run}/config.yaml", run, resume=True)
    project("elsewhere")
    assert paceline.make_env(run).lengths == [2]
    project("empty")
    assert paceline.load_policy(run).act(np.zeros(3)).shape == (1,)
    project("empty")
    assert command("resume", run, "total_steps=32", "num_workers=1")[0] == 0
    assert (paceline.read_progress(run)[-1]["episode_length_mean"], Path.cwd().name) == (2, "empty")


def test_a_copied_project_uses_its_own_code_and_a_moved_run_the_old(project, command, tmp_path):
    shutil.copytree(tmp_path / "project", tmp_path / "copy")
    project("copy", extra=5)
    project("empty")
    assert length_played(command, "../copy/runs/a") == 7
    project("empty")
    assert length_played(command, shutil.move(tmp_path / "project/runs/a", "run")) == 2


@pytest.mark.slow
def test_every_command_can_be_told_a_new_name(project, command):
    project("project")
    Path("sim.py").rename("mine.py")
    assert "cannot import sim" in command("evaluate", "runs/a")[2]
    moved = ["env=mine:make", "encoder=mine:Enc"]
    assert length_played(command, "runs/a", *moved) == 2
    assert command("export", "runs/a", moved[1], "--out=a.onnx")[0] == 0
    assert "no effect" in command("export", "runs/a", moved[0], "--out=a.onnx")[2]
    assert paceline.make_env("runs/a", env="mine:make").lengths == [2]
    paceline.load_policy("runs/a", encoder="mine:Enc")
    paceline.train(tiny("sac", env="mine:make", encoder="mine:Enc", init_from="runs/a"), "runs/b")
    first = max(Path("runs/a/checkpoints").glob("step-*")).absolute()
    assert command("resume", "runs/a", "total_steps=32", *moved)[0] == 0
    project("empty")  # the run remembers, also for the files that hold the old name
    assert length_played(command, "../project/runs/a", f"--checkpoint={first}") == 2
    code, _, err = command("resume", "../project/runs/a", "total_steps=40", "env=toy_envs:Counter")
    assert (code, "cannot change" in err) == (2, True)
