"""The user's callback classes: finding them, and calling them."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from paceline_core.errors import InputError, RunError
from paceline_core.user_modules import import_from_here

ON_SAMPLE_END = "on_sample_end"
ON_EPISODE_END = "on_episode_end"
ON_REPORT = "on_report"
_HOOKS = (ON_SAMPLE_END, ON_EPISODE_END, ON_REPORT)

T = TypeVar("T")


def find_callback(name: str) -> type:
    """The class that `module:Class` names. Raises `InputError` if it would not do as a callback."""
    module_name, _, class_name = name.partition(":")
    found = getattr(import_from_here(module_name), class_name, None)
    if not isinstance(found, type):
        raise InputError(f"{module_name} has no class {class_name}")
    hooks = {attribute for attribute in dir(found) if attribute.startswith("on_")}
    if never_called := sorted(hooks.difference(_HOOKS)):
        raise InputError(f"{never_called[0]} would never be called; only {', '.join(_HOOKS)} are")
    if not hooks:
        raise InputError(f"it has none of the methods {', '.join(_HOOKS)}")
    return found


class Callbacks:
    """One instance of each class that has any of the hooks that run in this role."""

    def __init__(self, names: Sequence[str], hooks: Sequence[str]) -> None:
        classes = [(name, find_callback(name)) for name in names]
        self._instances = [
            (name, _blamed(name, found))
            for name, found in classes
            if any(hasattr(found, hook) for hook in hooks)
        ]

    def have(self, hook: str) -> bool:
        return any(hasattr(instance, hook) for _, instance in self._instances)

    def dismiss(self) -> None:
        """None is called again."""
        self._instances = []

    def call(self, hook: str, argument: Callable[[], Any]) -> None:
        """Each callback gets an argument of its own, which it may keep or change."""
        for name, instance in self._instances:
            if hasattr(instance, hook):
                _blamed(f"{name}.{hook}", getattr(instance, hook), argument())


def _blamed(name: str, function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        raise RunError(f"callback {name} raised:\n{traceback.format_exc().rstrip()}") from error
