"""The package as users install it, run from a project whose names are those of our folders.

`make install-check` installs every dependency anew, which takes minutes. Otherwise the new
environment borrows them from this one.
"""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from running import ROOT, read_json, slow

FROM_SCRATCH = bool(os.environ.get("INSTALL_FROM_SCRATCH"))
LAUNCHERS = {"wheel": ["local"], "git": ["ray"]}

pytestmark = pytest.mark.timeout(1800)


def call(*command, cwd=None, status=0):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def repository(path):
    """With the working tree's files, committed or not."""
    listed = call("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0")
    for name in (name for name in listed if (ROOT / name).is_file()):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, path / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "all"]):
        call("git", *command, cwd=path)
    return path


def installed(source, home):
    """The `bin` of a new environment."""
    environment, checkout = home / "environment", repository(home / "checkout")
    call(sys.executable, "-m", "venv", *([] if FROM_SCRATCH else ["--without-pip"]), environment)
    if FROM_SCRATCH:
        options = ["--constraint", ROOT / "constraints.txt"]
    else:
        options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
        (packages,) = environment.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip, wanted = [environment / "bin/python", "-m", "pip"], f"git+{checkout.as_uri()}"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", *options, "--wheel-dir", home, checkout)
        (wanted,) = home.glob("paceline-*.whl")
    call(*pip, "install", *options, *([] if FROM_SCRATCH else ["--ignore-installed"]), wanted)
    shutil.rmtree(checkout)
    return environment / "bin"


@pytest.mark.parametrize("source", ["wheel", slow("git")])
def test_it_trains_beside_a_replay_and_actors_of_the_users_own(tmp_path, source):
    scripts, project = installed(source, tmp_path), tmp_path / "project"
    for name in ("replay.py", "actors/__init__.py", "core.py", "learner/__init__.py"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("raise SystemExit('the user module was imported')")
    where = call(scripts / "python", "-c", "import paceline_replay as p; print(p.__file__)")
    assert where.startswith(str(scripts.parent))

    shorter = [] if FROM_SCRATCH else ["total_steps=550", "evaluation_interval_steps=null"]
    for launcher in ["local", "ray"] if FROM_SCRATCH else LAUNCHERS[source]:
        arguments = ["sac-pendulum", *shorter, f"launcher={launcher}", f"--out={launcher}"]
        call(scripts / "paceline", "train", *arguments, cwd=project)
        summary = read_json(project / launcher / "summary.json")
        assert summary["updates"] == (9500 if FROM_SCRATCH else 50)
    if FROM_SCRATCH:
        assert summary["best_return_mean"] > -250
        for extra, arguments in {
            "export": ["export", "ray", "--out=a.onnx"],
            "plot": ["plot", "ray", "--out=a.png"],
            "video": ["evaluate", "ray", "--video=a.mp4"],
            "tensorboard": ["train", "sac-pendulum", "tensorboard=true"],
            "atari": ["train", "ppo-pong"],
            "mujoco": ["train", "td3-hopper"],
        }.items():
            output = call(scripts / "paceline", *arguments, cwd=project, status=2)
            assert f"pip install 'paceline[{extra}]'" in output
            assert "Traceback" not in output
