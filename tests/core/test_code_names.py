"""Code that cannot be imported gets a name from what it is and what it reads."""

import argparse
import threading
import types
from functools import partial

import numpy as np
import pytest
import torch

import paceline
from paceline_core.user_code import name_of
from running import ROOT, Process
from toy_envs import Counter

LENGTH = 0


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


@pytest.mark.slow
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


def test_code_that_holds_a_loaded_policy_has_its_released_checksum():
    opponent = paceline.load_policy(ROOT / "tests/fixtures/released-1/off-policy")
    assert name_of(partial(dict, opponent=opponent)).split(".")[1] == "365f010a"
