"""Each example runs as a script, with its roles in other processes."""

import re

import pytest

from running import ROOT, Process

# What each prints, and the range of the number after that.
PRINTED = {
    "own_encoder.py": ("torque", -2, 2),
    "own_env.py": ("mean length", 3.1, 5.9),
    "ray_tune.py": ("best lr", 1e-3, 1e-3),
    "own_loss.py": ("critic loss", 0, 10),
}


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs_once(tmp_path, script):
    with Process(script, cwd=tmp_path) as process:
        assert process.wait() == 0, process.stderr
    label, low, high = PRINTED[script.name]
    (number,) = re.findall(f"^{label}: (.*)$", process.stdout, re.M)
    assert low <= float(number.strip("[]")) <= high
    assert len(list(tmp_path.glob("runs/*"))) == 1
