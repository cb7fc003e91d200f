"""Paceline: actor-learner reinforcement learning at an exact training intensity."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "InputError",
    "Result",
    "RunError",
    "TrainedPolicy",
    "load_policy",
    "make_env",
    "private_ray",
    "read_progress",
    "read_transitions",
    "resume",
    "train",
]

if TYPE_CHECKING:
    from paceline.api import *
else:

    def __getattr__(name: str) -> object:
        """On first use, so that the command can start its fork server before these imports."""
        if name not in __all__:
            raise AttributeError(f"module 'paceline' has no attribute {name!r}")
        return getattr(importlib.import_module("paceline.api"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
