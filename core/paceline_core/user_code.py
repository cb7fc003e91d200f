"""Finds the classes and functions that settings name as `module:Name`.

What a script or a notebook defines cannot be imported by another process. The driver packs it, and
the launcher hands it to the roles. Nothing packed is ever stored, or sent over gRPC.
"""

import contextlib
import gc
import importlib
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from paceline_core.checksums import SCRIPT, deep_checksum, is_top_level, own_checksum
from paceline_core.errors import InputError


@dataclass
class _Held:
    """What no import would find."""

    code: Any
    checksum: str = ""  # its deep one, when it last stood for its name
    as_named: Any = None  # a function, with its variables as they were bound then


_held: dict[str, _Held] = {}  # by name


def name_of(code: Any) -> str:
    """The name by which `find` gives this class or function from now on."""
    if is_top_level(code):
        _held.pop(name := _stem(code), None)
        return name
    # Lambdas and closures share their names, and one run must not get another's.
    checksum = deep_checksum(code)
    known = (
        name for name, held in _held.items() if held.code is code and held.checksum == checksum
    )
    name = next(known, f"{_stem(code)}.{own_checksum(code)}.{checksum}")
    _held[name] = _Held(code, checksum, _bound_as_now(code))
    return name


def names_the_same(stored: str, name: str) -> bool:
    """A stored run may have only the first of a name's two checksums."""
    return name == stored or (name in _held and name.rpartition(".")[0] == stored)


def has_moved(stored: str, name: str) -> bool:
    """Whether `name` may be its new place: it is called the same, or it is gone from the old."""
    if ":" not in name:
        return False
    if names_the_same(stored, name) or stored.rpartition(":")[2] == name.rpartition(":")[2]:
        return True
    try:
        return ":" in stored and look_up(stored) is None
    except Exception:  # what is left of its module may do anything
        return True


def recall(stored: str) -> None:
    """Makes a stored run's name stand for the lambda or closure that it was given for, or none.

    The variables that it reads may have changed since, and a new process has named nothing yet.
    """
    if (held := _held.pop(stored, None)) is not None:
        for code in (held.code, held.as_named):
            if code is not None and deep_checksum(code) == held.checksum:
                _held[stored] = _Held(code, held.checksum, held.as_named)
                return
    if parts := re.fullmatch(r"(.+?)\.([0-9a-f]{8})(\.[0-9a-f]{8})?", stored):
        names = {name_of(code) for code in gc.get_objects() if _may_be(code, parts[1], parts[2])}
        if len(fitting := [name for name in names if names_the_same(stored, name)]) == 1:
            _held[stored] = _held[fitting[0]]


def accept_changes(name: str) -> None:
    """For what a run in this process did to its own values, as by appending to a list."""
    if held := _held.get(name):
        held.checksum = deep_checksum(held.code)


def _stem(code: Any) -> str:
    if hasattr(code, "__qualname__"):
        return f"{code.__module__}:{code.__qualname__}"
    return f"{type(code).__module__}:<{type(code).__name__}>"


def _may_be(code: Any, stem: str, checksum: str) -> bool:
    """It goes by the type, since some objects act on any attribute that is read."""
    kind = type(code)
    if kind is FunctionType or issubclass(kind, type) or stem.endswith(f":<{kind.__name__}>"):
        with contextlib.suppress(Exception):  # any library's objects may be among them
            return _stem(code) == stem and own_checksum(code) == checksum
    return False


def _bound_as_now(code: Any) -> FunctionType | None:
    if not isinstance(code, FunctionType):
        return None
    cells = tuple(CellType(cell.cell_contents) for cell in code.__closure__ or ())
    copy = FunctionType(code.__code__, dict(code.__globals__), None, code.__defaults__, cells)
    copy.__kwdefaults__ = code.__kwdefaults__
    return copy


def look_up(name: str) -> Any:
    """What the name stands for, or None if its module lacks it."""
    module, _, path = name.rpartition(":")
    if held := _held.get(name):
        return held.code
    return getattr(import_from_here(module), path, None) if module and "<" not in path else None


def find(name: str) -> Any:
    if (found := look_up(name)) is None:
        raise InputError(why_missing(name, "has no"))
    return found


def why_missing(name: str, lacks: str) -> str:
    module, _, path = name.rpartition(":")
    if module == SCRIPT or "<" in path:
        return (
            f"{path} belongs to a script or a function, and is not defined here with the values "
            "that it had; use the run from there, or move it to the top level of a module and "
            "give this setting as module:Name"
        )
    return f"{module} {lacks} {path}"


def cannot_be_imported(name: str) -> bool:
    """By another process."""
    return name in _held or name.startswith(f"{SCRIPT}:")


def pack(code: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(code))
    except Exception as error:  # whatever it refers to may say no in its own way
        raise InputError(
            f"cannot be sent to another process: {error}; create such things inside it, or move "
            "it into a module of its own"
        ) from error


def adopt(packed: Iterable[tuple[str, bytes]]) -> None:
    """Makes these names stand for what the driver packed."""
    _held.update({name: _Held(cloudpickle.loads(data)) for name, data in packed})


def import_from_here(name: str) -> ModuleType:
    """Imports a module, looking first in the current directory.

    Afterwards that directory stays last on the path: the module can still import its neighbours,
    but they cannot stand in for a library that is imported later.
    """
    here = str(Path.cwd())
    sys.path.insert(0, here)
    try:
        importlib.invalidate_caches()
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):  # the module itself, not one that it imports
            raise InputError(
                f"cannot import {name}; name a module that is installed or lies in the current "
                "directory, as an import statement would: envs/maze.py is envs.maze"
            ) from error
        raise
    finally:
        sys.path.remove(here)
        if here not in sys.path:
            sys.path.append(here)
