"""Follows deploy/Dockerfile in a `Site`, with this machine's files in place of the base image."""

import os
import re
import shlex
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from hosts import PYTHON_HOME
from running import ROOT

LAYER = "image"
# With this variable every dependency is really installed, which takes minutes.
FROM_SCRATCH = bool(os.environ.get("IMAGE_FROM_SCRATCH"))
# What a root needs of this machine, wherever it is mounted here.
MOUNTS = [
    (PYTHON_HOME, str(PYTHON_HOME), True),
    *([] if FROM_SCRATCH else [(sysconfig.get_path("purelib"), "/opt/installed", True)]),
]
_PATH = f"{PYTHON_HOME}/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass
class Image:
    variables: dict = field(default_factory=lambda: {"PATH": _PATH})
    directory: str = "/"
    user: int = 0


def instructions():
    text = re.sub(r"\\\n", " ", (ROOT / "deploy/Dockerfile").read_text())
    return [line.split(" ", 1) for line in text.splitlines() if line and not line.startswith("#")]


def build(site, **arguments):
    image, root = Image(), site.make_root(LAYER, mounts=MOUNTS)
    for parent in PYTHON_HOME.parents:
        site.shell('chmod o+x "$1"', f"{root}{parent}")
    if not FROM_SCRATCH:
        _lend_dependencies(site, root)
    for word, rest in instructions():
        match word:
            case "ARG":
                arguments.setdefault(*rest.split("=", 1))
            case "ENV":
                pairs = (pair.split("=", 1) for pair in shlex.split(rest))
                image.variables |= {k: Template(v).substitute(image.variables) for k, v in pairs}
            case "WORKDIR":
                site.shell('mkdir -p "$1"', f"{root}{rest}")
                image.directory = rest
            case "COPY":
                *sources, target = rest.split()
                # Of a directory, its contents are copied.
                sources = [f"{ROOT / s}/." if (ROOT / s).is_dir() else ROOT / s for s in sources]
                script = 'mkdir -p "$1"; cp -r --target-directory "$@"'
                site.shell(script, f"{root}{Path(image.directory, target)}", *sources)
            case "RUN":
                _run(site, root, image, arguments, rest)
            case "USER":
                image.user = int(rest)
            case _:
                assert word in ("FROM", "CMD")
    site.shell('umount --recursive --lazy "$1"', root)
    return image


def _run(site, root, image, arguments, script):
    """Only these steps are online, so that pip finds its index as it does on this machine."""
    assert image.user == 0
    chroot = ["chroot", root, "env", f"--chdir={image.directory}", "sh", "-c", script]
    variables = os.environ | image.variables | arguments
    step = site.start([*site.inside(offline=False), *chroot], "build", variables)
    step.popen.wait()
    assert step.wait() == 0, step.output


def _lend_dependencies(site, root):
    """pip then finds nearly all of them installed. Paceline itself is not among them."""
    prefix = f"{root}/opt/paceline"
    packages = f"{prefix}/lib/python3.{sys.version_info.minor}/site-packages"
    site.shell('mkdir -p "$1/bin" "$2"; echo /opt/installed >"$2/installed.pth"', prefix, packages)
    for name in ("pip", "ray"):
        script = Path(sysconfig.get_path("scripts"), name).read_text()
        script = "#!/opt/paceline/bin/python\n" + script[script.index("import ") :]
        site.shell('printf %s "$2" >"$1"; chmod +x "$1"', f"{prefix}/bin/{name}", script)
