"""Plays pickled episodes through an ONNX file, side by side, with neither Paceline nor torch."""

import pickle
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(["paceline", "paceline_core", "torch", "ray", "gymnasium"]))

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402

path, steps = sys.argv[1], pickle.loads(Path(sys.argv[2]).read_bytes())
session = onnxruntime.InferenceSession(Path(path).read_bytes())
kinds = {each.name: each for each in session.get_inputs()}
actions, state = [], {}
for feed, first in steps:
    if kind := kinds.get("state_in"):
        dtype = {"tensor(float)": np.float32, "tensor(double)": np.float64}[kind.type]
        state.setdefault("state_in", np.zeros((len(first), kind.shape[1]), dtype))[first] = 0
    actions += session.run(["action"], feed | state)
    if kind:
        (state["state_in"],) = session.run(["state_out"], feed | state)
Path(sys.argv[2]).write_bytes(pickle.dumps(np.array(actions)))
