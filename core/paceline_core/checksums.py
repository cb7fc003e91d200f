"""Checksums that tell lambdas and closures apart, and are the same when their script runs again."""

import contextlib
import dis
import functools
import inspect
import itertools
import pickle
import re
import sys
import zlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

SCRIPT = "__main__"


def is_top_level(code: Any) -> bool:
    """Whether its module has it under its own name."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    return getattr(module, getattr(code, "__qualname__", ""), None) is code


def own_checksum(code: Any) -> str:
    """Of the values that it holds, as they print. Stored runs have it, so it must not change."""
    return f"{zlib.crc32(_printed(_traits(code)).encode()):08x}"


def deep_checksum(code: Any) -> str:
    """Of its body, and of all the values that it can reach outside modules."""
    try:
        _Describer(checksum := _Checksum(), protocol=4).dump(code)
    except RecursionError:
        return own_checksum(code)
    return f"{checksum.value:08x}"


def _printed(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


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

    def persistent_id(self, value: Any) -> Any:
        # The order of a set, and which equal texts are one object, differ between processes.
        if isinstance(value, set | frozenset):
            return ("set", *sorted(map(_printed, value)))
        return zlib.crc32(value.encode(errors="replace")) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if value is dict:
            return NotImplemented
        return dict, (), _parts(value)  # as its state, so that they may lead back to it


def _parts(value: Any) -> Any:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, type | FunctionType):
        named = is_top_level(value)
        if named and value.__module__ != SCRIPT:
            return value.__module__, value.__qualname__
        if isinstance(value, type):
            own = {k: v for k, v in vars(value).items() if k[0] != "_" or inspect.isfunction(v)}
            return value.__qualname__, value.__bases__, own
        # What has a name may be edited between runs, as a module may.
        body = None if "<" not in value.__qualname__ else value.__code__
        return body, value.__defaults__, value.__kwdefaults__, [*_read_by(value, value.__code__)]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a lock or an open file, which each say no in their own way
        return [type(value)]
    return [[*part] if isinstance(part, Iterator) else part for part in reduced]


def _read_by(function: FunctionType, body: CodeType) -> Iterator[Any]:
    """Its globals and captured values; of `args.env_id`, that attribute and not all of `args`."""
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            captured[name] = cell.cell_contents
    scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_NAME": function.__globals__}
    scopes |= {"LOAD_DEREF": captured}
    for load, following in itertools.pairwise(dis.get_instructions(body)):
        if load.argval in (scope := scopes.get(load.opname, ())):
            value = scope[load.argval]
            fields = {} if isinstance(value, ModuleType) else getattr(value, "__dict__", {})
            yield fields.get(following.argval, value) if following.opname == "LOAD_ATTR" else value
    for inner in body.co_consts:
        if isinstance(inner, CodeType):
            yield from _read_by(function, inner)
