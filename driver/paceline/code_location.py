"""Where a run's own modules are, so that it opens from any directory."""

import contextlib
import filecmp
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from paceline.config import read_file
from paceline.files import write_whole
from paceline.launchers.forks import drop_nursery_ahead
from paceline.run_directory import RunDirectory
from paceline_core.checksums import SCRIPT
from paceline_core.errors import InputError
from paceline_core.settings.faults import fault
from paceline_core.settings.values import read_list
from paceline_core.user_code import recall

CODE_DIR = "code_dir"  # given beside settings, by any command that opens a run
MOVABLE = ("env", "encoder", "algorithm")
_FILE = ".code.json"
_INSTALLED = {"site-packages", "dist-packages"}

logger = logging.getLogger("paceline")


def code_names(config: Mapping[str, Any]) -> list[str]:
    """Each `module:Name` in these settings."""
    values = [*map(config.get, MOVABLE), *read_list(config.get("callbacks"))]
    return [value for value in values if isinstance(value, str) and ":" in value]


def note_location(directory: RunDirectory, config: Mapping[str, Any]) -> None:
    """Of a run that starts, or goes on, in the current directory."""
    roots = {}
    for module in _modules(config):
        root = next((Path(each) for each in [".", *sys.path] if _file_of(module, Path(each))), None)
        if root is not None and _INSTALLED.isdisjoint(root.parts):
            root, here = root.resolve(), Path.cwd()
            roots[module] = str(root.relative_to(here) if root.is_relative_to(here) else root)
    if roots:
        here, run = Path.cwd(), directory.path.resolve()
        # A project that is moved or copied takes the runs inside it along.
        from_run = [os.path.relpath(here, run)] if run.is_relative_to(here) else []
        location = {"directories": [*from_run, str(here)], "roots": roots}
        write_whole(directory.root / _FILE, json.dumps(location).encode())


@contextlib.contextmanager
def code_of(
    directory: RunDirectory, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Within it, the names in the run's config stand for its own code. Gives the other overrides.

    If that code is elsewhere, so is the current directory meanwhile, for the files that it opens.
    """
    others = dict(overrides)
    given, config = others.pop(CODE_DIR, None), {**config, **overrides}
    for name in code_names(config):
        recall(name)
    home = _first_home(directory, config) if given is None else _given_home(given)
    with contextlib.ExitStack() as stack:
        if home is not None and home != Path.cwd():
            _add_to_path(Path.cwd())  # for a name that is given now
            drop_nursery_ahead()  # its roles would stand here
            stack.enter_context(contextlib.chdir(home))
        yield others


@contextlib.contextmanager
def current_directory_kept() -> Iterator[None]:
    """Around the user's code in this process, which may enter its simulator's folder."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # one that has gone, or is closed to us, is no loss
            stack.callback(os.close, here := os.open(".", os.O_RDONLY))
            stack.callback(os.fchdir, here)
        yield


def _given_home(given: Any) -> Path:
    if not (home := Path(str(given)).expanduser()).is_dir():
        raise InputError(fault(CODE_DIR, given, "no such directory"))
    return home.resolve()


def _first_home(directory: RunDirectory, config: Mapping[str, Any]) -> Path | None:
    """Where the run began, if its modules are still there."""
    if not (path := directory.path / _FILE).exists():
        return None
    location, modules = read_file(path), _modules(config)
    roots = {name: root for name, root in location["roots"].items() if name in modules}
    for each in location["directories"] if roots else ():
        home = Path(directory.path, each).resolve()
        files = {name: file for name in roots if (file := _file_of(name, home / roots[name]))}
        if home.is_dir() and len(files) == len(roots):
            for name, file in files.items():
                _tell_apart(name, file)
                _add_to_path(home / roots[name])
            return home
    return None


def _tell_apart(module: str, file: Path) -> None:
    """From another module of its name, which whoever stands here may think is meant."""
    imported = getattr(sys.modules.get(module), "__file__", None)
    other = Path(imported) if imported else _file_of(module, Path.cwd())
    if other and other.is_file() and file.is_file() and not filecmp.cmp(other, file):
        advice = f"to use {other}, give {CODE_DIR} the directory to import it from"
        if imported:
            raise InputError(f"the run's {module} is {file}, but another is imported; {advice}")
        logger.warning("Using %s, as the run did; %s.", file, advice)


def _modules(config: Mapping[str, Any]) -> set[str]:
    return {name.partition(":")[0].partition(".")[0] for name in code_names(config)} - {SCRIPT}


def _file_of(module: str, root: Path) -> Path | None:
    """Found without importing it. For a package without an `__init__.py`, its folder."""
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(module, [str(root.absolute())])
    return Path(spec.origin or root / module) if spec else None


def _add_to_path(root: Path) -> None:
    if str(root) not in sys.path:
        sys.path.append(str(root))  # last, so that its files cannot stand in for a library
