"""The user's cache of compiled updates, and the processes that fill it.

A library ends in a checksum of itself, since loading a damaged one could crash the learner.
"""

import contextlib
import fcntl
import gc
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

_MOST_BYTES = 256 << 20
_ABANDONED_S = 24 * 3600  # by a build that was killed outright
_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paceline/compiled")
    except RuntimeError as error:
        raise OSError("the user has no home for a cache; set XDG_CACHE_HOME") from error


def path_for(recipe: str) -> Path:
    """`recipe` is JSON: all that the library depends on, with `aot.build`'s arguments among it."""
    return cache_folder() / f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.so"


def is_cached(library: Path) -> bool:
    """Also marks the library as used. Raises `ValueError` if it is damaged."""
    try:
        data = library.read_bytes()
    except OSError:
        return False
    if hashlib.sha256(data[:-_CHECKSUM_BYTES]).digest() != data[-_CHECKSUM_BYTES:]:
        raise ValueError("it is damaged")
    with contextlib.suppress(OSError):  # a cache may be read-only
        os.utime(library)
    return True


def add(built: Path, library: Path) -> None:
    """Moves `built` into the cache atomically, and evicts the least recently used libraries."""
    with built.open("r+b") as file:
        file.write(hashlib.sha256(file.read()).digest())
    built.replace(library)
    entries, size = [], 0
    for entry in library.parent.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another build is at it too
            entries.append((entry.stat(), entry))
    for stat, entry in sorted(entries, key=lambda each: -each[0].st_mtime):
        if entry.suffix == ".so":
            if (size := size + stat.st_size) > _MOST_BYTES and entry != library:
                entry.unlink(missing_ok=True)
        elif time.time() - stat.st_mtime > _ABANDONED_S:
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink(missing_ok=True)


class Build:
    """A process that puts libraries into the cache. It ends with the one that started it."""

    def __init__(self, recipes: Sequence[str]) -> None:
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        self._scratch = scratch = Path(tempfile.mkdtemp(".build", dir=cache_folder().absolute()))
        (scratch / "recipes.json").write_text(json.dumps(recipes))
        with (scratch / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, scratch],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], str(scratch)),
                process_group=0,
            )
        self.ended: Future[int] = Future()  # with its exit status
        self._waiter = threading.Thread(
            target=lambda: self.ended.set_result(self._process.wait()), name="build", daemon=True
        )
        self._waiter.start()

    @property
    def log(self) -> str:
        with contextlib.suppress(OSError):  # the user may clear the cache at any time
            return (self._scratch / "log").read_text(errors="replace").strip()
        return ""

    def close(self) -> None:
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its compiler
        self._waiter.join()
        assert self._process.stdin
        self._process.stdin.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _build_all(scratch: Path) -> None:
    for recipe in json.loads((scratch / "recipes.json").read_text()):
        library = path_for(recipe)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # of a sweep's runs, one builds and the others wait
            if not library.exists():
                from paceline_learner.training.capture import aot

                wanted, built = json.loads(recipe), scratch / library.name
                aot.build(json.loads(wanted["program"]), wanted["most_threads"], built)
                add(built, library)


def _end_with_parent(scratch: Path) -> None:
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _main(scratch: Path) -> None:
    threading.Thread(target=_end_with_parent, args=(scratch,), daemon=True).start()
    gc.disable()  # which would take a tenth of the time
    try:
        _build_all(scratch)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        lines = str(error).splitlines() or [""]
        cause = next((line for line in lines if "error:" in line), lines[0])
        sys.exit(f"{type(error).__name__}: {cause:.300}")  # the last line is what users are told
    os._exit(0)  # tidying torch away takes seconds


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
