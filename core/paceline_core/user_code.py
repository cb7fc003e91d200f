"""Finds the classes and functions that settings name as `module:Name`.

What a script or a notebook defines cannot be imported by another process. The driver packs it, and
the launcher hands it to the roles. Nothing packed is ever stored, or sent over gRPC.
"""

import functools
import importlib
import inspect
import re
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from paceline_core.errors import InputError

SCRIPT = "__main__"

_held: dict[str, Any] = {}  # by name; what no import would find


def name_of(code: Any) -> str:
    """The name by which `find` gives this class or function from now on."""
    named = code if hasattr(code, "__qualname__") else type(code)
    module, path = named.__module__, named.__qualname__ if named is code else f"<{named.__name__}>"
    if getattr(sys.modules.get(module), path, None) is code:
        _held.pop(name := f"{module}:{path}", None)
        return name
    # Lambdas and closures share their names, and one run must not get another's.
    traits = re.sub(r" at 0x[0-9a-f]+", "", repr(_traits(code)))
    _held[name := f"{module}:{path}.{zlib.crc32(traits.encode()):08x}"] = code
    return name


def _traits(code: Any) -> Any:
    """What sets it apart from others of its name, and is the same when its script runs again."""
    if isinstance(code, functools.partial):
        return code.func, _traits(code.func), code.args, code.keywords
    if inspect.isclass(code):
        return [_traits(member) for member in vars(code).values() if inspect.isfunction(member)]
    if not inspect.isfunction(code):
        return getattr(getattr(code, "__self__", code), "__dict__", None)
    body = (code.__code__.co_consts, code.__code__.co_names) if code.__name__ == "<lambda>" else ()
    return body, code.__defaults__, code.__kwdefaults__, inspect.getclosurevars(code).nonlocals


def look_up(name: str) -> Any:
    """What the name stands for, or None if its module lacks it."""
    module, _, path = name.rpartition(":")
    if name in _held or not module:
        return _held.get(name)
    return getattr(import_from_here(module), path, None)


def find(name: str) -> Any:
    if (found := look_up(name)) is None:
        raise InputError(why_missing(name, "has no"))
    return found


def why_missing(name: str, lacks: str) -> str:
    module, _, path = name.rpartition(":")
    if module == SCRIPT or "<" in path:
        return (
            f"{path} belongs to a script or a function, and is not defined here; use the run from "
            "there, or move it to the top level of a module of its own"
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
    _held.update({name: cloudpickle.loads(data) for name, data in packed})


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
