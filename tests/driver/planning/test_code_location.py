"""A stored run gets its own code again, wherever that is, and never another's."""

import argparse
import json
import shutil
import sys
import threading
import types
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import paceline
from paceline_core import user_code
from paceline_core.checksums import own_checksum
from paceline_core.user_code import name_of
from running import Process, contents, tiny
from toy_envs import Counter

LENGTH = 0  # which tests set


class Opaque:
    def __init__(self, value):
        self.value = value


def reading(value):
    return lambda: value


def with_class(value):
    class Local(Counter):
        length = value

    return Local


def branching(more):
    def longer():
        return LENGTH + 1

    def shorter():
        return LENGTH - 1

    shorter.__qualname__ = longer.__qualname__  # as in the two branches of an `if`
    return longer if more else shorter


@pytest.mark.parametrize(
    "make",
    [
        lambda n: reading(Opaque(n)),
        lambda n: reading(reading(n)),
        lambda n: reading(np.insert(np.zeros(5000), 2500, n)),
        lambda n: reading([threading.Lock(), {"a", n}]),
        lambda n: partial(Counter, Opaque(n)),
        lambda n: (lambda a: a + 1) if n else (lambda a: a - 1),
        lambda n: reading(Opaque(torch.tensor([n]))),
        with_class,
        branching,
    ],
)
def test_what_differs_has_another_name_and_what_is_made_again_the_same(make):
    assert name_of(make(0)) == name_of(make(0)) != name_of(make(1))


def test_only_the_attributes_that_are_read_are_part_of_a_name():
    def named(**values):
        vars(conf := types.ModuleType("conf")).update(values)
        scope = {"args": argparse.Namespace(**values), "cfg": values, "conf": conf}
        return name_of(eval("lambda: (args.length, cfg['length'], conf.length)", scope))

    assert named(length=1, steps=5) == named(length=1, steps=9) != named(length=2, steps=5)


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


def test_a_name_is_the_same_in_every_process(tmp_path):
    script = (
        "from paceline_core.user_code import name_of; import numpy, random, time, torch\n"
        "class Maze:\n  def age(self): return time.time() - BORN\n"
        "BORN, KINDS = time.time(), [{'a', 'b', 'c', 'd'}, numpy.arange(3), torch.ones(2)]\n"
        "KINDS += [random.uniform, numpy.random.uniform, numpy.random.default_rng()]\n"
        "print(name_of(lambda: (Maze, KINDS)), eval('name_of(lambda: 1)').split('.')[1])"
    )
    names = set()
    for seed in "12":
        with Process("-c", script, cwd=tmp_path, variables={"PYTHONHASHSEED": seed}) as process:
            assert process.wait() == 0, process.stderr
            names.add(process.stdout)
    (name,) = names
    assert name.split()[1] == "57151d12"  # as released runs have it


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


def test_load_policy_takes_a_checkpoint_or_a_file(run, tmp_path):
    checkpoint = max(run.glob("checkpoints/step-*"))
    alone = shutil.copy(checkpoint / "policy.safetensors", tmp_path / "alone.safetensors")
    observations = np.random.default_rng(0).normal(size=(20, 4))
    wanted = [*map(paceline.load_policy(run).act, observations)]
    for path in (checkpoint, checkpoint / "policy.safetensors", alone):
        assert [*map(paceline.load_policy(path).act, observations)] == wanted


def test_a_resume_that_could_change_no_weight_is_refused(tmp_path):
    paceline.train(tiny("sac", lr=[[0, 1e-3], [24, 0], [40, 0], [48, 1e-3]]), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(paceline.InputError, match=r"is 0 from step 24 on.* such as lr=0.0001"):
        paceline.resume(tmp_path, total_steps=40)
    with pytest.raises(paceline.InputError, match="is 0 from step 24 on"):
        paceline.resume(tmp_path, total_steps=None, lr=[[0, 1e-3], [24, 0]])
    assert contents(tmp_path) == before
    assert paceline.resume(tmp_path, total_steps=44).summary["steps_sampled"] == 44
