"""Finds the modules that settings name."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from paceline_core.errors import InputError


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
