"""The architecture page's table is the way that a step really takes."""

import dataclasses
import re
import struct
import threading

import numpy as np
import torch
from google.protobuf.message import Message

import paceline
from running import ROOT, tiny
from toy_envs import Counter

PAGE = (ROOT / "docs/architecture.md").read_text()
TABLE = re.findall(r"^\| \d+ \| `(\S+)` \| `(\S+)` \|", PAGE, re.M)
MARK = 1234.5  # a reward that nothing else in the run equals


def holds_the_mark(value):
    match value:
        case np.ndarray() | torch.Tensor():
            return bool((value == MARK).any())
        case Message():
            return any(struct.pack(kind, MARK) in value.SerializeToString() for kind in "fd")
        case dict():
            return holds_the_mark(list(value.values()))
        case list() | tuple():
            return any(map(holds_the_mark, value))
    return dataclasses.is_dataclass(value) and holds_the_mark(getattr(value, "__dict__", None))


def test_a_step_passes_through_the_ten_files_and_only_the_helpers_named(tmp_path, monkeypatch):
    holders = {}  # the functions that hold the reward as they return, by file

    def watch(frame, event, result):
        path = re.search(r"paceline_(actors|core|replay|learner)/.*", frame.f_code.co_filename)
        if event == "return" and path and holds_the_mark([result, dict(frame.f_locals)]):
            holders.setdefault(path[0], set()).add(frame.f_code.co_qualname)

    monkeypatch.setattr(Counter, "step", lambda env, _: (env.reset()[0], MARK, False, False, {}))
    threading.setprofile(watch)
    try:
        paceline.train(tiny("sac", checkpoint_replay=False, compile=False), tmp_path)
    finally:
        threading.setprofile(None)

    assert len(TABLE) == 10
    *carriers, last = TABLE
    assert last[1] == "Optimiser.minimise"  # which gets a loss, and no longer the step
    assert [row for row in carriers if row[1] not in holders.get(row[0], ())] == []
    others = {path.rpartition("/")[2] for path in holders.keys() - dict(TABLE).keys()}
    assert others == set(re.findall(r"`(\w+\.py)`", re.search(r"helpers.*?\. ", PAGE, re.S)[0]))
