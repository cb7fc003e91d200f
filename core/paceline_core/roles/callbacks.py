"""The user's callback classes: finding them, and calling them."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from paceline_core.errors import InputError, RunError
from paceline_core.user_code import look_up, why_missing

ON_SAMPLE_END = "on_sample_end"
ON_EPISODE_END = "on_episode_end"
ON_REPORT = "on_report"
_ARGUMENTS = {ON_SAMPLE_END: "steps", ON_EPISODE_END: "episode", ON_REPORT: "report"}

T = TypeVar("T")


class Callbacks:
    """Builds one instance of each callback class, and calls their hooks."""

    def __init__(self, names: Sequence[str]) -> None:
        self._instances = [(name, _call_user_code(name, _find(name))) for name in names]

    def call(self, hook: str, argument: Callable[[], Any]) -> None:
        """Each callback gets an argument of its own, which it may keep or change."""
        for name, instance in self._instances:
            if hasattr(instance, hook):
                _call_user_code(f"{name}.{hook}", getattr(instance, hook), argument())


def hooks_of(name: str) -> frozenset[str]:
    """The hooks of the class `module:Class`. Raises `InputError` if it is no valid callback."""
    found = _find(name)
    hooks = frozenset(attribute for attribute in dir(found) if attribute.startswith("on_"))
    if never_called := sorted(hooks.difference(_ARGUMENTS)):
        known = ", ".join(_ARGUMENTS)
        raise InputError(f"{never_called[0]} would never be called; only {known} are")
    if not hooks:
        raise InputError(f"it has none of the methods {', '.join(_ARGUMENTS)}")
    if not _takes(found, 0):
        raise InputError("it is built without arguments, so its __init__ must need none")
    for hook in sorted(hooks):
        method = getattr(found, hook)
        has_self = inspect.isfunction(inspect.getattr_static(found, hook))
        if inspect.iscoroutinefunction(method) or not _takes(method, 1 + has_self):
            raise InputError(f"write its method as `def {hook}(self, {_ARGUMENTS[hook]})`")
    return hooks


def _find(name: str) -> type:
    if (found := look_up(name)) is None:
        raise InputError(why_missing(name, "has no class"))
    if not isinstance(found, type):
        raise InputError(
            f"it is a {type(found).__name__}, and no class; give one that needs no arguments"
        )
    return found


def _takes(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:
        pass  # it is written in C, and does not say
    return True


def _call_user_code(name: str, function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except BaseException as error:  # it may even call sys.exit
        raise RunError(f"callback {name} raised:\n{traceback.format_exc().rstrip()}") from error
