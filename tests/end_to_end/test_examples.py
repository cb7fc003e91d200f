"""Each example runs as a script, with its roles in other processes."""

import re

import pytest

from running import ROOT, Process, slow

# What each prints, and the range of the number after that.
PRINTED = {
    "own_encoder.py": ("torque", -2, 2),
    "own_env.py": ("mean length", 3.1, 5.9),
    "ray_tune.py": ("best lr", 1e-3, 1e-3),
    "own_loss.py": ("critic loss", 0, 10),
}


def test_every_example_has_a_case():
    assert {path.name for path in ROOT.glob("examples/*.py")} == PRINTED.keys()


@pytest.mark.parametrize("name", [name if name == "own_env.py" else slow(name) for name in PRINTED])
def test_an_example_runs_once(tmp_path, name):
    with Process(ROOT / "examples" / name, cwd=tmp_path) as process:
        assert process.wait() == 0, process.stderr
    label, low, high = PRINTED[name]
    (number,) = re.findall(f"^{label}: (.*)$", process.stdout, re.M)
    assert low <= float(number.strip("[]")) <= high
    assert len(list(tmp_path.glob("runs/*"))) == 1
