"""Checksums that tell lambdas and closures apart, and are the same when their script runs again."""

import contextlib
import dis
import functools
import inspect
import os
import pickle
import random
import re
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

SCRIPT = "__main__"
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator  # differ in each process
_DATA = int, float, str, list, tuple, dict  # what counts among a module's attributes


def is_top_level(code: Any) -> bool:
    """Whether its module has it under its own name."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    return getattr(module, getattr(code, "__qualname__", ""), None) is code


def own_checksum(code: Any) -> str:
    """A checksum of the values that it holds. Stored runs have it, so it must not change."""
    return f"{zlib.crc32(_printed(_traits(code)).encode()):08x}"


def deep_checksum(code: Any, through_names: bool = False) -> str:
    """A checksum of its body, and of the values that it reads.

    What a script defines by name counts as that name, since it may read the time or a new folder's
    name. `through_names` follows it too, for a comparison within one process.
    """
    describer = _Describer(checksum := _Checksum(), protocol=4)
    describer.through_names = through_names
    try:
        describer.dump(code)
    except RecursionError:
        return own_checksum(code)
    return f"{checksum.value:08x}"


def _printed(value: Any) -> str:
    text = re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    return text.replace("paceline.results.inference.", "paceline.inference.")  # as runs store it


def _traits(code: Any) -> Any:
    if isinstance(code, functools.partial):
        return code.func, _traits(code.func), code.args, code.keywords
    if inspect.isclass(code):
        return [_traits(member) for member in vars(code).values() if inspect.isfunction(member)]
    if not inspect.isfunction(code):
        return getattr(getattr(code, "__self__", code), "__dict__", None)
    body = (code.__code__.co_consts, code.__code__.co_names) if code.__name__ == "<lambda>" else ()
    return body, code.__defaults__, code.__kwdefaults__, inspect.getclosurevars(code).nonlocals


class _Checksum:
    value = 0

    def write(self, data: bytes, /) -> None:
        self.value = zlib.crc32(data, self.value)


class _Describer(pickle.Pickler):
    """Walks any value as pickle does, but takes everything. What it writes is never loaded."""

    through_names: bool

    def persistent_id(self, value: Any) -> Any:
        # The order of a set, and which equal texts are one object, differ between processes.
        if isinstance(value, set | frozenset):
            return ("set", *sorted(map(_printed, value)))
        return zlib.crc32(value.encode(errors="replace")) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if value is dict:
            return NotImplemented
        is_named = isinstance(value, type | FunctionType) and is_top_level(value)
        if is_named and not (self.through_names and value.__module__ == SCRIPT):
            return dict, (), (value.__module__, value.__qualname__)
        return dict, (), _parts(value)  # as its state, so that they may lead back to it


def _parts(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, type):
        own = {k: v for k, v in vars(value).items() if k[:2] != "__" or inspect.isfunction(v)}
        return value.__qualname__, value.__bases__, own
    if isinstance(value, FunctionType):
        # What has a name may be edited between runs, as a module may.
        body = None if "<" not in value.__qualname__ else value.__code__
        return body, value.__defaults__, value.__kwdefaults__, [*_read_by(value, value.__code__)]
    if isinstance(value, _GENERATORS) or (torch and isinstance(value, torch.Generator)):
        return [type(value)]
    try:
        if torch and isinstance(value, torch.Tensor):  # whose pickle has an address in it
            return [value.double().numpy(force=True)]
        reduced = value.__reduce_ex__(4)
    except Exception:  # a lock or an open file, which each say no in their own way
        return [type(value)]
    return reduced[:3], [[*items] for items in reduced[3:5] if items]


def _read_by(function: FunctionType, body: CodeType) -> Iterator[Any]:
    """The globals and captured values that this body of the function reads."""
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            captured[name] = cell.cell_contents
    scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_NAME": function.__globals__}
    scopes |= {"LOAD_DEREF": captured}
    steps = [step for step in dis.get_instructions(body) if step.opname != "EXTENDED_ARG"]
    for place, load in enumerate(steps):
        if load.argval in (scope := scopes.get(load.opname, ())):
            yield _part_read(scope[load.argval], steps[place + 1 :])
    for inner in body.co_consts:
        if isinstance(inner, CodeType):
            yield from _read_by(function, inner)


def _part_read(value: Any, following: Sequence[dis.Instruction]) -> Any:
    """For `args.env_id` or `cfg["g"]`, the entry that is read and not the whole object."""
    first, *rest = following
    if first.opname == "LOAD_ATTR":
        part = getattr(value, "__dict__", {}).get(first.argval, value)
        is_data = isinstance(part, _DATA) or not isinstance(value, ModuleType)
        if part is not value and (is_data or part is os.environ):
            return _part_read(part, rest)
    is_subscript = rest and (rest[0].opname == "BINARY_SUBSCR" or rest[0].argrepr == "[]")
    if is_subscript and first.opname == "LOAD_CONST" and isinstance(value, Mapping):
        return _part_read(value.get(first.argval), rest[1:])
    return None if value is os.environ else value
