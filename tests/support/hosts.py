"""Hosts for a Ray cluster on this machine, made of Linux namespaces.

All lie within one `Site`: a network with no way out, whose every process ends with it.
"""

import contextlib
import functools
import itertools
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

from running import DEADLINE_S, wait_for

_UNSHARE = ["unshare", "--pid", "--fork", "--kill-child", "--mount", "--mount-proc"]
_SUBNET = "10.77.0"
PYTHON_HOME = Path(sys.executable).resolve().parent.parent


@functools.cache
def why_not_allowed():
    """None if this user and kernel can make hosts."""
    trial = "ip link add one type bridge && ip link add two type veth"
    trial += " && grep overlay /proc/filesystems"
    try:
        done = subprocess.run([*_UNSHARE, "--net", "sh", "-c", trial], capture_output=True)
    except FileNotFoundError as error:
        return f"namespaces need {error.filename}"
    if done.returncode:
        return (
            f"namespaces with bridges and overlays are not allowed: {done.stderr.decode()}".strip()
        )
    return None


class Task:
    """A command, with its output in a file."""

    def __init__(self, command, log, variables=None):
        self.log = log
        with log.open("ab") as file:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=variables,
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, condition):
        def met_or_dead():
            alive, result = self.popen.poll() is None, condition()
            assert result or alive, self.output
            return result

        return wait_for(met_or_dead)

    def wait(self):
        self.popen.wait(DEADLINE_S)
        self.popen.stdin.close()
        return self.popen.returncode

    def first_process(self, depth):
        """Number 1 of the innermost of that many nested process namespaces."""

        def found():
            with contextlib.suppress(psutil.Error, OSError):
                for process in psutil.Process(self.popen.pid).children(recursive=True):
                    numbers = _process_numbers(process.pid)
                    if len(numbers) == len(_process_numbers("self")) + depth and numbers[-1] == "1":
                        return process
            return None

        return self.wait_for(found)


def _process_numbers(pid):
    """One for each namespace that it is in, from the outside in."""
    status = Path(f"/proc/{pid}/status").read_text()
    return status.partition("NSpid:")[2].splitlines()[0].split()


class Site:
    """A bridge, on which hosts know each other by name. `scratch` is in memory."""

    def __init__(self, directory, names):
        self.directory, self.scratch = directory, directory / "scratch"
        self.addresses = {name: f"{_SUBNET}.{number}" for number, name in enumerate(names, 2)}
        self.tasks = []

    def __enter__(self):
        self.scratch.mkdir()
        script = f"""
            mount -t tmpfs scratch {shlex.quote(str(self.scratch))}; mount -t tmpfs run /run
            ip link add switch type bridge; ip link set switch up; echo up; read _
        """  # which ends when this process does, however that comes
        self._holder = self.start([*_UNSHARE, "--net", "sh", "-ec", script], "site")
        self._holder.wait_for(lambda: "up" in self._holder.output)
        self._first = self._holder.first_process(depth=1)
        return self

    def __exit__(self, *_):
        self._first.kill()
        for task in self.tasks:
            task.wait()

    def start(self, command, name, variables=None):
        self.tasks.append(Task(command, self.directory / f"{name}.log", variables))
        return self.tasks[-1]

    def inside(self):
        return ["nsenter", "--target", self._first.pid, "--mount", "--pid", "--net"]

    def shell(self, script, *arguments):
        command = [*self.inside(), "sh", "-ec", script, "sh", *arguments]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def make_root(self, name, mounts):
        """This machine's files, with all changes kept apart.

        `mounts` are (source, target, read-only).
        """
        own = self.scratch / name
        self.shell(
            """
            mkdir -p "$1/changes" "$1/work" "$1/root"; cd "$1"
            mount -t overlay overlay -o lowerdir=/,upperdir=changes,workdir=work root
            mount --rbind /dev root/dev; mount --rbind /sys root/sys
            mount -t tmpfs shm root/dev/shm; mount -t tmpfs tmp root/tmp
            """,
            own,
        )
        for source, target, read_only in mounts:
            script = 'mkdir -p "$2"; mount --bind "$1" "$2"; mount -o "remount,bind,$3" "$2"'
            self.shell(script, source, f"{own}/root{target}", "ro" if read_only else "rw")
        return own / "root"


class Host:
    """It has its own address, name, files and processes."""

    def __init__(self, site, name, root, variables, directory):
        self.site, self.name, self.address = site, name, site.addresses[name]
        self._root, self._variables = root, variables
        self._in_directory = ["env", f"--chdir={directory}"]
        self._link, self._numbers = f"host{self.address.rpartition('.')[2]}", itertools.count()
        known = "".join(f"{address} {each}\n" for each, address in site.addresses.items())
        site.shell(
            """
            ip netns add "$1"; ip link add "$2" type veth peer name eth0 netns "$1"
            ip link set "$2" master switch up; ip -n "$1" address add "$3/24" dev eth0
            ip -n "$1" link set eth0 up; ip -n "$1" link set lo up
            rm -f "$4/etc/hosts" "$4/etc/resolv.conf"; printf %s "$5" >"$4/etc/hosts"
            """,
            *(name, self._link, self.address, root, f"127.0.0.1 localhost\n{known}"),
        )

    def start(self, *command):
        """The host is up for as long as this command runs."""
        script = """
            hostname "$1"; mount -t proc proc "$2/proc"; root=$2; shift 2; exec chroot "$root" "$@"
        """
        whole = [*self.site.inside(), "nsenter", f"--net=/run/netns/{self.name}"]
        whole += [*_UNSHARE, "--uts", "--ipc", "sh", "-ec", script, "sh", self.name, self._root]
        whole += [*self._in_directory, *command]
        self.main = self.site.start(whole, self.name, self._variables)
        self._first = self.main.first_process(depth=2)
        root = Path(f"/proc/{self._first.pid}/root")
        self.main.wait_for(lambda: root.stat().st_dev != Path("/").stat().st_dev)

    def begin(self, *command):
        """Beside the host's main command."""
        entry = ["nsenter", "--target", self._first.pid, "--all", "--root", "--wd"]
        name = f"{self.name}-{next(self._numbers)}"
        return self.site.start([*entry, *self._in_directory, *command], name, self._variables)

    def run(self, *command):
        task = self.begin(*command)
        assert task.wait() == 0, task.output

    def vanish(self):
        """As in a power cut, in which nobody is told."""
        self.site.shell('ip link set "$1" down', self._link)
        self._first.kill()
        self.main.wait()
