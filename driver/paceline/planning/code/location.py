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

from paceline.storage.config import read_file
from paceline.storage.files import write_atomically
from paceline.storage.run_directory import RunDirectory
from paceline.system.forks import close_prestarted_fork_server
from paceline_core.checksums import SCRIPT
from paceline_core.errors import InputError, as_fault_of, fault
from paceline_core.settings.agents import OPPONENT
from paceline_core.settings.env import read_wrappers, wrapper_parts
from paceline_core.settings.values import read_list
from paceline_core.user_code import VALUES_CHANGED, has_changed, recall, remember, search

CODE_DIR = "code_dir"  # given beside settings, by any command that opens a run
MOVABLE = ("env", "encoder", "algorithm", OPPONENT)
_FILE = ".code.json"
_INSTALLED = {"site-packages", "dist-packages"}

logger = logging.getLogger("paceline")


def _code_names(config: Mapping[str, Any]) -> list[str]:
    """Each `module:Name` in these settings."""
    callbacks = [name for name in read_list(config.get("callbacks")) if isinstance(name, str)]
    return [*(name for _, name in _own_names(config)), *(name for name in callbacks if ":" in name)]


def save_code_location(directory: RunDirectory, config: Mapping[str, Any]) -> None:
    """Saves where the user's modules are, for a run that starts or resumes in this directory."""
    roots = {}
    for module in _modules(config):
        if (root := _root_here(module)) is not None and _INSTALLED.isdisjoint(root.parts):
            root, here = root.resolve(), Path.cwd()
            roots[module] = str(root.relative_to(here) if root.is_relative_to(here) else root)
    if roots:
        here, run = Path.cwd(), directory.path.resolve()
        # A project that is moved or copied takes the runs inside it along.
        from_run = [os.path.relpath(here, run)] if run.is_relative_to(here) else []
        location = {"directories": [*from_run, str(here)], "roots": roots}
        write_atomically(directory.root / _FILE, json.dumps(location).encode())


@contextlib.contextmanager
def using_code_of(
    directory: RunDirectory, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Within the block, the `module:Name`s of the run's config import the code that it ran with.

    The current directory moves to that code meanwhile, for the files that it opens. Yields the
    overrides without `code_dir`.
    """
    others = dict(overrides)
    given, config = others.pop(CODE_DIR, None), {**config, **overrides}
    for key, name in _own_names(config):
        with as_fault_of(key, name, "cannot be found"):
            recall(directory.path.resolve(), name)
    for name in _code_names(config):
        search(name)
    if given is None:
        home, roots = _original_home(directory, config)
    else:
        home = _given_home(given)
        roots = {module: home for module in _modules(config) if _file_of(module, home)}
    for module, root in roots.items():
        file = _file_of(module, root)
        if _differ(other := _imported(module), file):
            raise InputError(
                f"the run's {module} is {file}, but another is imported, from {other}; use a new "
                f"process, or if that one is meant, give its directory as {CODE_DIR}"
            )
        if given is None and _differ(other := _file_of(module, Path.cwd()), file):
            logger.warning("Using %s, as the run did; for %s, give %s=.", file, other, CODE_DIR)
    with contextlib.ExitStack() as stack:
        for root in set(roots.values()) - {home}:  # ahead of another script's folder, for now
            _add_to_path(root)
            sys.path.insert(0, str(root))
            stack.callback(sys.path.remove, str(root))
        if home is not None and home != Path.cwd():
            _add_to_path(Path.cwd())  # for a name that is given now
            close_prestarted_fork_server()  # its roles would keep the old current directory
            stack.enter_context(contextlib.chdir(home))
        yield others


def remember_code(directory: RunDirectory, config: Mapping[str, Any]) -> None:
    """Notes the values that the user's code reads as a run ends, so that a later change shows."""
    for _, name in _own_names(config):
        remember(directory.path.resolve(), name)


def changed_code_faults(directory: RunDirectory, config: Mapping[str, Any]) -> Iterator[str]:
    """For `train --resume`: where the code that the command names now is not the run's."""
    for key, name in _own_names(config):
        if has_changed(directory.path.resolve(), name):
            yield fault(key, name, VALUES_CHANGED)
    for module, root in _original_home(directory, config)[1].items():
        here = _imported(module) or _file_of(module, _root_here(module) or root)
        if _differ(here, file := _file_of(module, root)):
            yield (
                f"the run's {module} is {file}, and here it is {here}; use `resume`, which takes "
                f"the former unless it is given {CODE_DIR}"
            )


@contextlib.contextmanager
def preserving_cwd() -> Iterator[None]:
    """Restores the current directory, since the user's code may enter its simulator's folder."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # one that has gone, or is closed to us, is no loss
            stack.callback(os.close, here := os.open(".", os.O_RDONLY))
            stack.callback(os.fchdir, here)
        yield


def _given_home(given: Any) -> Path:
    if not (home := Path(str(given)).expanduser()).is_dir():
        raise InputError(fault(CODE_DIR, given, "no such directory"))
    return home.resolve()


def _original_home(
    directory: RunDirectory, config: Mapping[str, Any]
) -> tuple[Path | None, dict[str, Path]]:
    """Where the run began, if its modules are still there; and where each is imported from."""
    location = read_file(path) if (path := directory.path / _FILE).exists() else {"roots": {}}
    noted = {name: root for name, root in location["roots"].items() if name in _modules(config)}
    for each in location["directories"] if noted else ():
        home = Path(directory.path, each).resolve()
        roots = {name: home / root for name, root in noted.items()}
        if home.is_dir() and all(_file_of(*module) for module in roots.items()):
            return home, roots
    return None, {}


def _differ(one: Path | None, other: Path | None) -> bool:
    if not (one and other and one.is_file() and other.is_file()):
        return False
    return not filecmp.cmp(one, other, shallow=False)


def _imported(module: str) -> Path | None:
    return Path(file) if (file := getattr(sys.modules.get(module), "__file__", None)) else None


def _root_here(module: str) -> Path | None:
    return next((Path(each) for each in [".", *sys.path] if _file_of(module, Path(each))), None)


def _own_names(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each `module:Name` that shapes the policy or its scores, after the key that it is under."""
    names = [(key, config.get(key)) for key in MOVABLE]
    with contextlib.suppress(ValueError):  # which reading the settings will report
        wrappers = read_wrappers(config.get("env_wrappers"))
        names += [("env_wrappers", wrapper_parts(entry)[0]) for entry in wrappers]
    return [(key, name) for key, name in names if isinstance(name, str) and ":" in name]


def _modules(config: Mapping[str, Any]) -> set[str]:
    return {name.partition(":")[0].partition(".")[0] for name in _code_names(config)} - {SCRIPT}


def _file_of(module: str, root: Path) -> Path | None:
    """Finds a module's file without importing it, or the folder of a namespace package."""
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(module, [str(root.absolute())])
    return Path(spec.origin or root / module) if spec else None


def _add_to_path(root: Path) -> None:
    if str(root) not in sys.path:
        sys.path.append(str(root))  # last, so that its files cannot stand in for a library
