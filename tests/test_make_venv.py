"""The script behind `make run`, with fake programs on PATH and package indexes on loopback."""

import functools
import http.server
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import zipfile

import pip
import pytest
from packaging.specifiers import SpecifierSet

from running import ROOT

SCRIPT = (ROOT / "scripts/make_venv.sh").read_text()
VERSIONS = re.search(r"VERSIONS:-(.*)}", SCRIPT)[1].split()


def publish(index, name, version, requires=None):
    (index / name).mkdir(parents=True)
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(index / name / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}")
        wheel.writestr(
            f"{info}/METADATA", metadata + (f"Requires-Dist: {requires}" * bool(requires))
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


class Machine:
    """Linux with no GPU and no Python. As on PyPI, the usual index's torch brings CUDA."""

    def __init__(self, home, url):
        self.home, self.url, self.venv = home, url, home / ".venv"
        publish(home / "usual", "app", "1", requires="torch")
        publish(home / "usual", "torch", "2.0", requires="cuda")
        publish(home / "usual", "cuda", "13")
        publish(home / "cpu", "torch", "2.0+cpu")
        (home / "constraints.txt").write_text("torch==2.0\n")
        script, indexes = re.subn(r"https://\S+", f"{url}/cpu", SCRIPT)
        assert indexes == 1
        (home / "make_venv.sh").write_text(script)
        (home / "bin").mkdir()
        for name in ("sh", "grep", "sed", "rm", "touch", "ln"):
            (home / "bin" / name).symlink_to(shutil.which(name))
        self.add("uname", "echo Linux")

    def add(self, name, body):
        (self.home / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.home / "bin" / name).chmod(0o755)

    def add_real_python(self):
        """Its environments borrow this one's pip, since ensurepip takes seconds."""
        packages = sysconfig.get_path("purelib", "venv", {"base": self.venv})
        run = f'"{sys.executable}" "$@"'
        borrow = f'{run} --without-pip && ln -s "{pip.__path__[0]}" "{packages}"'
        self.add("python3", f'if [ "$1" = -m ]; then {borrow}; else {run}; fi')

    def add_fake_python(self, name, version, has_venv=True):
        """It stops the script once it is asked to make the environment."""
        imports = f"exit {int(not has_venv)}"
        self.add(
            name, f'case $1 in -V*) echo "Python {version}";; -c) {imports};; *) exit 9;; esac'
        )

    def make(self, status=0, **variables):
        index = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": f"{self.url}/usual"}
        done = subprocess.run(
            ["sh", "make_venv.sh", ".venv", "--no-cache-dir", "-c", "constraints.txt", "app"],
            cwd=self.home,
            env={"PATH": str(self.home / "bin"), "HOME": str(self.home), **index, **variables},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def installed(self):
        (packages,) = self.venv.glob("lib/*/site-packages")
        found = {name: packages / f"{name}.py" for name in ("app", "torch", "cuda")}
        return {
            name: path.read_text().split("'")[1] for name, path in found.items() if path.exists()
        }


WITHOUT_CUDA = {"app": "1", "torch": "2.0+cpu"}
WITH_CUDA = {"app": "1", "torch": "2.0", "cuda": "13"}


@pytest.fixture
def machine(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Machine(tmp_path, f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


def test_the_installed_pins_accept_every_python_that_the_script_does():
    pins = re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.M)
    for name, version in pins:
        for found in importlib.metadata.distributions(name=name):
            if found.version.partition("+")[0] == version:
                accepted = SpecifierSet(found.metadata.get("Requires-Python", ""))
                assert all(f"{python}.0" in accepted for python in VERSIONS), name


@pytest.mark.parametrize(
    "version", ["3.9.6 (main)", "3.15.0 (main)", "3.14.1 (main)", "3.14.2 free-threading build"]
)
def test_an_unsupported_python_is_refused_or_passed_over(machine, version):
    machine.add_fake_python("python3", version)
    assert "needs one of Python 3.11, 3.12, 3.13, 3.14" in machine.make(status=1)
    assert not machine.venv.exists()

    machine.add("python3.11", "exit 127")  # as pyenv's shim of a version that is not active
    machine.add_fake_python("python3.14", "3.14.10 (main)")
    assert "with Python 3.14.10" in machine.make(status=9)
    assert f"PYTHON=python3 is Python {version}" in machine.make(status=1, PYTHON="python3")


def test_the_python_asked_for_is_used(machine):
    machine.add_fake_python("python3", "3.13.2")
    machine.add_fake_python("python3.12", "3.12.8")
    assert "with Python 3.13.2" in machine.make(status=9)
    assert "with Python 3.12.8" in machine.make(status=9, PYTHON="python3.12")
    assert "with Python 3.12.8" in machine.make(status=9, VERSIONS="3.11 3.12")
    assert "PYTHON=python4 is not a Python that runs" in machine.make(status=1, PYTHON="python4")


def test_a_python_without_ensurepip_names_debians_package_or_is_passed_over(machine):
    machine.add_fake_python("python3", "3.12.3", has_venv=False)
    assert "apt install python3.12-venv" in machine.make(status=1)
    machine.add_fake_python("python3.13", "3.13.2")
    assert "with Python 3.13.2" in machine.make(status=9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("programs", "wanted"),
    [
        ({"nvidia-smi": "echo GPU 0"}, WITH_CUDA),
        ({"nvidia-smi": "echo No devices were found; exit 6"}, WITHOUT_CUDA),
        ({"uname": "echo Darwin"}, WITH_CUDA),
    ],
    ids=["gpu", "driver-alone", "macos"],
)
def test_the_cpu_index_is_only_for_linux_without_a_gpu(machine, programs, wanted):
    machine.add_real_python()
    for name, body in programs.items():
        machine.add(name, body)
    machine.make()
    assert machine.installed() == wanted


@pytest.mark.slow
def test_without_the_cpu_index_it_says_what_to_set_and_that_choice_lasts(machine):
    machine.add_real_python()
    (machine.home / "cpu").rename(machine.home / "away")
    assert "TORCH_INDEX=" in machine.make(status=1, PIP_EXTRA_INDEX_URL=f"{machine.url}/usual")
    assert machine.installed() == {}

    (machine.home / "away").rename(machine.home / "cpu")
    machine.make(TORCH_INDEX="")
    assert machine.installed() == WITH_CUDA
    machine.make()
    assert machine.installed() == WITH_CUDA


@pytest.mark.slow
def test_a_failed_first_try_is_started_afresh_and_a_finished_one_is_kept(machine):
    machine.add_real_python()
    (machine.home / "cpu").rename(machine.home / "mirror")
    (machine.home / "usual/app").rename(machine.home / "app")
    machine.make(status=1, TORCH_INDEX=f"{machine.url}/mirror")
    (half_written,) = machine.venv.glob("lib/*/site-packages/torch.py")
    half_written.unlink()

    (machine.home / "app").rename(machine.home / "usual/app")
    machine.make(TORCH_INDEX=f"{machine.url}/mirror")
    assert machine.installed() == WITHOUT_CUDA

    (machine.venv / "mine").touch()
    machine.make(PYTHON="python3")
    assert (machine.venv / "mine").exists()
    machine.add_fake_python("another", "3.13.2")
    assert "Making a new .venv with Python 3.13.2" in machine.make(status=9, PYTHON="another")


@pytest.mark.slow
@pytest.mark.parametrize("flaw", ["old Python", "no pip"])
def test_an_environment_that_cannot_work_is_replaced(machine, flaw):
    machine.add_real_python()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", machine.venv], check=True)
    if flaw == "old Python":
        machine.add("old", "echo Python 3.9.6")
        (machine.home / "bin/old").replace(machine.venv / "bin/python")
    machine.make()
    assert machine.installed() == WITHOUT_CUDA
