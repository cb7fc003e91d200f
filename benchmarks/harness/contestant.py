"""A program under measurement: its command, and its life from start to end."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "benchmarks" / "contestants"

_DEADLINE_S = 900
_POLL_S = 0.02
_STOP_GRACE_S = 15

Report = dict[str, Any]


class NotRunError(Exception):
    """There is no figure, and this is why."""


class EndedError(NotRunError):
    """It ended of its own accord and without a fault, but not with the report that was awaited."""


@dataclass(frozen=True)
class Contestant:
    name: str
    settings: Mapping[str, Any]
    script: str | None = None  # in contestants/, or a peer's in peers/; else `paceline train`
    peer: str | None = None  # whose environment it runs in; without one, in Paceline's
    preset: str | None = None
    cache: Literal["cold", "warm"] | None = None  # of compiled updates; else the benchmark's own

    def command(self, extra: Mapping[str, Any]) -> list[str]:
        settings = {**self.settings, **extra}
        if self.script:
            folder = SCRIPTS / "peers" if self.peer else SCRIPTS
            return [self._python(), str(folder / f"{self.script}.py"), json.dumps(settings)]
        words = [self.preset] if self.preset else []
        words += [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        own_cache = ["env", "XDG_CACHE_HOME=cache"] if self.cache == "cold" else []
        return [*own_cache, self._python(), "-m", "paceline", "train", *words, "--out", "run"]

    def warm_cache(self, log: Path) -> None:
        with running(self.command({"compile": True}), log) as run:
            run.wait_for(lambda report: report["compiled"])

    def _python(self) -> str:
        if self.peer is None:
            return sys.executable
        # Beside Paceline's own environment, where the Makefile puts them.
        environment = Path(sys.prefix).with_name(f".venv-{self.peer}")
        if not (environment / ".installed").exists():
            raise NotRunError(f"it is not installed; `make {environment.name}/.installed` says why")
        return str(environment / "bin" / "python")


class Running:
    def __init__(self, command: list[str], directory: Path, log: Path) -> None:
        self._progress = directory / "run" / "progress.jsonl"
        self._log = log
        self._bytes_read = 0
        paths = filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")])  # for `bench_envs`
        # gRPC would send even loopback calls to a proxy.
        variables = {"PYTHONPATH": os.pathsep.join(paths), "no_grpc_proxy": "127.0.0.1,localhost"}
        self._started = time.monotonic()
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command,
                cwd=directory,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._started

    def wait_for(self, wanted: Callable[[Report], object]) -> Report:
        """The next report that is wanted."""
        while self.age_s < _DEADLINE_S:
            status = self._process.poll()  # first, or its last report could be missed
            if report := next(filter(wanted, self._new_reports()), None):
                return report
            if status == 0:
                raise EndedError(f"it ended too soon; see {self._log.name}")
            if status is not None:
                last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise NotRunError(f"status {status}, `{last[:200]}`; see {self._log.name}")
            time.sleep(_POLL_S)
        raise NotRunError(f"no result within {_DEADLINE_S} s; see {self._log.name}")

    def pss_bytes(self) -> int:
        """Of all its processes. A page that several of them share counts once."""
        total = 0
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total

    def suspend(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        """Passes over the reports so far."""
        for _ in self._new_reports():
            pass
        self._signal(signal.SIGCONT)

    def close(self) -> None:
        """Leaves nothing behind to slow the next contestant down."""
        family = self._family()
        self._process.terminate()
        self._signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_GRACE_S)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # the orphans of one that has crashed
        self._process.wait()

    def _signal(self, number: int) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _family(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        head = psutil.Process(self._process.pid)
        return [head, *head.children(recursive=True)]

    def _new_reports(self) -> Iterator[Report]:
        with contextlib.suppress(FileNotFoundError), self._progress.open("rb") as file:
            file.seek(self._bytes_read)
            while (line := file.readline()).endswith(b"\n"):
                self._bytes_read += len(line)
                yield json.loads(line)


@contextlib.contextmanager
def running(command: list[str], log: Path) -> Iterator[Running]:
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as directory,
        contextlib.closing(Running(command, Path(directory), log)) as run,
    ):
        yield run
