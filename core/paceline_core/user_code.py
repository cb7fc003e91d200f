"""Finds the classes and functions that settings name as `module:Name`.

What a script or a notebook defines cannot be imported by another process. The driver packs it, and
the launcher hands it to the roles. Nothing packed is ever stored, or sent over gRPC.
"""

import contextlib
import gc
import importlib
import re
import secrets
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from paceline_core.checksums import SCRIPT, deep_checksum, is_top_level, own_checksum
from paceline_core.errors import InputError

VALUES_CHANGED = "values that it reads have changed since the run; put them back"

_PACKING_ADVICE = "create such things inside it, or move it into a module of its own"
_INSTANCE = ".<instance_"


class _Snapshot(NamedTuple):
    """A script's class or function, as it was when a run in this process ended."""

    code: Any
    checksum: str
    frozen: Any  # a function, with its variables as they were bound then


_held: dict[str, Any] = {}  # by name; what no import would find
_snapshots: dict[tuple[Path, str], _Snapshot] = {}  # by run and name


def name_of(code: Any) -> str:
    """The name by which `find` gives this class or function from now on."""
    if is_top_level(code):
        _held.pop(name := _stem(code), None)
        return name
    # Lambdas and closures share their names, and one run must not get another's. What a run did to
    # its own values, as by appending to a list, leaves the name as it was.
    known = (n for (_, n), each in _snapshots.items() if each.code is code and _matches(each, code))
    name = next(known, None) or f"{_stem(code)}.{own_checksum(code)}.{deep_checksum(code)}"
    _held[name] = code
    return name


def name_of_instance(instance: object) -> str:
    """The name by which `find` gives this very object, here and in the roles of a run."""
    known = (name for name, held in list(_held.items()) if held is instance and is_instance(name))
    kind = type(instance)
    name = next(known, None) or f"{_stem(kind)}{_INSTANCE}{secrets.token_hex(4)}>"
    _held[name] = instance
    return name


def is_instance(name: str) -> bool:
    return _INSTANCE in name


def without_instance(name: str) -> str:
    """For an instance, its class's name, which is the same in every run."""
    return name.partition(_INSTANCE)[0]


def find(name: str) -> Any:
    if (found := look_up(name)) is None:
        raise InputError(why_missing(name, "has no"))
    return found


def look_up(name: str) -> Any:
    """What the name stands for, or None if its module lacks it."""
    module, _, path = name.rpartition(":")
    if name in _held:
        return _held[name]
    return getattr(_import_from_here(module), path, None) if module and "<" not in path else None


def why_missing(name: str, lacks: str) -> str:
    module, _, path = name.rpartition(":")
    if is_instance(name):
        return (
            "that was an object in the process that started the run, and its state is not saved; "
            "give this setting again, or as [] for none"
        )
    if module == SCRIPT or "<" in path:
        return (
            f"{path} belongs to a script or a function, and is not defined here with the values "
            "that it had; use the run from there, or move it to the top level of a module and "
            "give this setting as module:Name"
        )
    return f"{module} {lacks} {path}"


def _import_from_here(name: str) -> ModuleType:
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


def cannot_be_imported(name: str) -> bool:
    """Whether another process could not import it, so that it must be packed and sent."""
    return name in _held or name.startswith(f"{SCRIPT}:")


def pack(code: Any, advice: str = _PACKING_ADVICE) -> bytes:
    try:
        return bytes(cloudpickle.dumps(code))
    except Exception as error:  # whatever it refers to may say no in its own way
        raise InputError(f"cannot be sent to another process: {error}; {advice}") from error


def adopt(packed: Iterable[tuple[str, bytes]]) -> None:
    """Makes these names stand for what the driver packed."""
    _held.update({name: cloudpickle.loads(data) for name, data in packed})


def is_same_code(stored: str, name: str) -> bool:
    """Whether both name the same code. A stored name may have only the first checksum."""
    return name == stored or (name in _held and name.rpartition(".")[0] == stored)


def has_moved(stored: str, name: str) -> bool:
    """Whether stored code may have moved to `name`: it is called the same, or it has gone."""
    if ":" not in name:
        return False
    if is_same_code(stored, name) or stored.rpartition(":")[2] == name.rpartition(":")[2]:
        return True
    try:
        return ":" in stored and look_up(stored) is None
    except Exception:  # what is left of its module may do anything
        return True


def remember(run: Path, name: str) -> None:
    """Takes a snapshot as a run ends, since a loop may then change what the code reads."""
    if cannot_be_imported(name) and (code := look_up(name)) is not None:
        checksum = deep_checksum(code, through_names=True)
        _snapshots[run, name] = _Snapshot(code, checksum, _with_variables_frozen(code))


def has_changed(run: Path, name: str) -> bool:
    """Whether the name's code reads other values now than that run had in this process."""
    snapshot = _snapshots.get((run, name))
    return snapshot is not None and not _matches(snapshot, look_up(name))


def recall(run: Path, name: str) -> None:
    """Makes a stored run's name stand for the code that it had. Raises `InputError` if none can."""
    _held.pop(name, None)
    if (snapshot := _snapshots.get((run, name))) is None:
        search(name)
    elif has_changed(run, name):
        forms = [code for code in (snapshot.code, snapshot.frozen) if _matches(snapshot, code)]
        if not forms:
            raise InputError(VALUES_CHANGED)
        _held[name] = forms[0]


def search(name: str) -> None:
    """Makes `name` stand for the lambda or closure in this process that has its checksums."""
    parts = re.fullmatch(r"(.+?)\.([0-9a-f]{8})(\.[0-9a-f]{8})?", name)
    if parts and name not in _held:
        names = {
            name_of(code) for code in gc.get_objects() if _is_candidate(code, parts[1], parts[2])
        }
        if len(fitting := [each for each in names if is_same_code(name, each)]) == 1:
            _held[name] = _held[fitting[0]]


def _matches(snapshot: _Snapshot, code: Any) -> bool:
    return code is not None and deep_checksum(code, through_names=True) == snapshot.checksum


def _stem(code: Any) -> str:
    if hasattr(code, "__qualname__"):
        return f"{code.__module__}:{code.__qualname__}"
    return f"{type(code).__module__}:<{type(code).__name__}>"


def _is_candidate(code: Any, stem: str, checksum: str) -> bool:
    """Checks the type first, since some objects run code when any attribute is read."""
    kind = type(code)
    if kind is FunctionType or issubclass(kind, type) or stem.endswith(f":<{kind.__name__}>"):
        with contextlib.suppress(Exception):  # any library's objects may be among them
            return _stem(code) == stem and own_checksum(code) == checksum
    return False


def _with_variables_frozen(code: Any) -> FunctionType | None:
    if not isinstance(code, FunctionType):
        return None
    cells = tuple(CellType(cell.cell_contents) for cell in code.__closure__ or ())
    copy = FunctionType(code.__code__, dict(code.__globals__), None, code.__defaults__, cells)
    copy.__kwdefaults__ = code.__kwdefaults__
    return copy
