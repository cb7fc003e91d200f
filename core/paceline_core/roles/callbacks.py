"""The user's callbacks, which are classes or instances: finding them, and calling them."""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paceline_core.errors import InputError, RunError, Stop, cause_of
from paceline_core.roles.custom_numbers import as_number, check_keys
from paceline_core.user_code import is_instance, look_up, why_missing

ON_SAMPLE_END = "on_sample_end"
ON_EPISODE_END = "on_episode_end"
ON_REPORT = "on_report"
ON_EVALUATION = "on_evaluation"
_ARGUMENTS = {
    ON_SAMPLE_END: "steps",
    ON_EPISODE_END: "episode",
    ON_REPORT: "report",
    ON_EVALUATION: "result",
}


class Callbacks:
    """Builds one instance of each callback that is a class, and calls their hooks."""

    def __init__(self, names: Sequence[str], on_stop: Callable[[], None] | None = None) -> None:
        """Without `on_stop`, a hook that raises `Stop` has failed."""
        self._on_stop = on_stop
        self._givers: dict[object, str] = {}  # by key, the hook that returns it
        self._instances = [
            (name, _find(name) if is_instance(name) else _call_user_code(name, _find(name)))
            for name in names
        ]

    def call(self, hook: str, argument: Callable[[], Any]) -> dict[str, float]:
        """Gives each an argument of its own, to keep or change. Returns their numbers."""
        numbers: dict[str, float] = {}
        for name, instance in self._instances:
            if hasattr(instance, hook):
                method, giver = getattr(instance, hook), f"{name}.{hook}"
                returned = _call_user_code(giver, method, argument(), on_stop=self._on_stop)
                if isinstance(returned, Mapping):
                    numbers |= self._checked(giver, returned)
        return numbers

    def _checked(self, giver: str, returned: Mapping[Any, Any]) -> dict[str, float]:
        try:
            if not returned.keys() <= self._givers.keys():
                self._givers = dict.fromkeys(returned, giver) | self._givers
                check_keys(self._givers)
            for key in returned:
                if self._givers[key] != giver:
                    raise RunError(f"{self._givers[key]} already gives {key!r}")
            return {key: as_number(key, value) for key, value in returned.items()}
        except RunError as error:
            raise RunError(f"callback {giver} returned what cannot be reported: {error}") from None


def hooks_of(name: str) -> frozenset[str]:
    """The hooks of a class or an instance. Raises `InputError` if it is no valid callback."""
    found, is_class = _find(name), not is_instance(name)
    # An instance's own attributes are its state, whatever they are called.
    members = dir(found) if is_class else [*dir(type(found)), *(_ARGUMENTS.keys() & dir(found))]
    hooks = frozenset(attribute for attribute in members if attribute.startswith("on_"))
    if never_called := sorted(hooks.difference(_ARGUMENTS)):
        known = ", ".join(_ARGUMENTS)
        raise InputError(f"{never_called[0]} would never be called; only {known} are")
    if not hooks:
        raise InputError(f"it has none of the methods {', '.join(_ARGUMENTS)}")
    if is_class and not _takes(found, 0):
        raise InputError(
            "a class is built without arguments, so its __init__ must need none; from Python, "
            "you can give an instance"
        )
    for hook in sorted(hooks):
        method = getattr(found, hook)
        needs_self = is_class and inspect.isfunction(inspect.getattr_static(found, hook))
        if inspect.iscoroutinefunction(method) or not _takes(method, 1 + needs_self):
            raise InputError(f"write its method as `def {hook}(self, {_ARGUMENTS[hook]})`")
    return hooks


def _find(name: str) -> Any:
    if (found := look_up(name)) is None:
        raise InputError(why_missing(name, "has no class"))
    if not (is_instance(name) or isinstance(found, type)):
        raise InputError(
            f"it is a {type(found).__name__}, and no class; give one that needs no arguments, or "
            "from Python an object with methods such as on_report"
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


def _call_user_code(
    name: str,
    function: Callable[..., Any],
    *arguments: Any,
    on_stop: Callable[[], None] | None = None,
) -> Any:
    try:
        return function(*arguments)
    except Stop as stop:
        if on_stop is None:
            raise RunError(f"callback {name}: {cause_of(stop)}") from stop
        return on_stop()
    except BaseException as error:  # it may even call sys.exit
        raise RunError(f"callback {name} raised:\n{traceback.format_exc().rstrip()}") from error
