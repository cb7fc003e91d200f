"""Finds the members of a user's subclass of an algorithm that training would ignore."""

import difflib
import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from paceline_core.settings.algorithms.base import AlgorithmSettings
from paceline_learner.training.optimiser import Optimiser
from paceline_learner.training.saving import parts_of

_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_GLOBAL", "LOAD_CONST")
_COMPUTED = "an attribute whose name is computed"  # which may be any
_DEEPEST = 6  # of objects within objects, in the search for parameters


def ignored_members(own: Any, plain: Any, settings: AlgorithmSettings) -> Iterator[str]:
    """Yields a sentence for each. `own` is the user's algorithm, and `plain` the built-in one."""
    members = _members(own, plain)
    yield from _unused(members, plain, settings)
    yield from _untrained(own, members, plain)


def why_config_is_unread(own: Any, plain: Any) -> str | None:
    """What keeps the user's algorithm from reading `algorithm_config`, if anything does."""
    if type(own).config is not type(plain).config:
        return "hides it behind an attribute config; use self.config.get for defaults"
    names = _names_read(itertools.chain(*_members(own, plain).values()), set())
    return None if {"config", _COMPUTED} & {*names} else "never reads self.config"


def _members(own: Any, plain: Any) -> dict[str, list[Any]]:
    """By name, what its own classes and the object itself hold."""
    classes = [each for each in type(own).__mro__ if each not in type(plain).__mro__]
    members: dict[str, list[Any]] = {}
    for scope in (*map(vars, classes), vars(own)):
        for name, member in scope.items():
            members.setdefault(name, []).append(member)
    return members


def _unused(
    members: dict[str, list[Any]], plain: Any, settings: AlgorithmSettings
) -> Iterator[str]:
    """What looks like a hook or a setting, and is not reached from anything that training calls."""
    inherited = {name: None for each in reversed(type(plain).__mro__) for name in vars(each)}
    hooks, known = [name for name in inherited if name.endswith("_loss")], dir(plain)
    used, waiting = set[str](), [name for name in members if name in known or name[:2] == "__"]
    methods = inspect.getmembers(type(plain), inspect.isfunction)
    changes_nothing = not any(name in members for name, _ in methods)
    while waiting:
        if (name := waiting.pop()) not in used:
            used.add(name)
            waiting += _names_read(members.get(name, []), set())
    if _COMPUTED in used:
        return
    for name, (member, *_) in members.items():
        if name in used:
            continue
        if callable(member) or isinstance(member, classmethod):
            like_hook = "loss" in name.lower() or difflib.get_close_matches(name, known, 1, 0.8)
            if like_hook or (changes_nothing and inspect.isfunction(member)):
                yield f"{name} would never be called; only {', '.join(hooks)} are"
        elif name in type(settings).model_fields:
            yield f"its attribute {name} would never be read; give {name} as a setting"


def _names_read(things: Iterable[Any], seen: set[int]) -> Iterator[str]:
    """The names that these functions read, and any that they wrap or call in their modules."""
    for thing in things:
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, FunctionType):
            names = set(_loads(thing.__code__))
            yield from names
            named = [thing.__globals__.get(name) for name in names]
            near = [each for each in named if getattr(each, "__module__", "") == thing.__module__]
            enclosed = [_content(cell) for cell in thing.__closure__ or ()]
            yield from _names_read([*near, *enclosed], seen)
        elif isinstance(thing, property | functools.cached_property | functools.partialmethod):
            yield from _names_read(
                [getattr(thing, "fget", None), getattr(thing, "func", None)], seen
            )
        elif isinstance(thing, staticmethod | classmethod):
            yield from _names_read([thing.__func__], seen)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None


def _loads(code: CodeType) -> Iterator[str]:
    steps = list(dis.get_instructions(code))
    for place, step in enumerate(steps):
        if step.argval == "getattr" and not _names_its_attribute(steps[place + 1 : place + 6]):
            yield _COMPUTED
        if isinstance(step.argval, CodeType):
            yield from _loads(step.argval)
        elif step.opname in _READS and isinstance(step.argval, str):
            yield step.argval


def _names_its_attribute(following: Sequence[dis.Instruction]) -> bool:
    """True for `getattr(self, "scale", 1)`, and False for `getattr(self, f"{kind}_loss")`."""
    kinds = [step.opname for step in following if step.opname != "PUSH_NULL"]
    return kinds[1:2] == ["LOAD_CONST"] and kinds[2] in ("LOAD_CONST", "PRECALL", "CALL")


def _untrained(own: Any, members: dict[str, list[Any]], plain: Any) -> Iterator[str]:
    parts = list(parts_of(own))
    holders = [*parts, *vars(own).values()]
    optimisers = [each for each in holders if isinstance(each, Optimiser | torch.optim.Optimizer)]
    saved = _parameters([each for each in parts if isinstance(each, nn.Module | Tensor)])
    trained = _parameters(optimisers) & saved
    # Its own names first, since a part of the built-in class may only refer to the same weights.
    for name in sorted(members, key=lambda name: name in dir(plain)):
        if name[:2] != "__" and (found := _parameters(members[name], own) - trained):
            trained |= found
            yield (
                f"{name} has parameters that would never be trained or saved; in __init__, make "
                "each nn.Module or nn.Parameter an attribute of self, and give it no optimiser"
            )


def _parameters(things: Iterable[Any], outside: Any = None, depth: int = _DEEPEST) -> set[int]:
    """The ids of the trainable parameters within these things. `outside` is not searched."""
    found = set()
    for thing in things:
        if isinstance(thing, nn.Module):
            found |= {id(each) for each in thing.parameters() if each.requires_grad}
        elif isinstance(thing, Tensor):
            found |= {id(thing)} if thing.requires_grad and thing.is_leaf else set()
        elif depth and thing is not outside and not isinstance(thing, type | ModuleType):
            found |= _parameters(_within(thing), outside, depth - 1)
    return found


def _within(thing: Any) -> Iterable[Any]:
    if isinstance(thing, list | tuple | set):
        return thing
    return (thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})).values()
