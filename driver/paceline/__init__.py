"""Paceline: actor-learner reinforcement learning at an exact training intensity."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Explanation",
    "InputError",
    "LiveRun",
    "Result",
    "RunError",
    "Stop",
    "TrainedPolicy",
    "evaluate",
    "export",
    "export_minari",
    "load_policy",
    "make_env",
    "plan",
    "plot",
    "private_ray",
    "read_progress",
    "read_transitions",
    "resume",
    "start",
    "train",
]

if TYPE_CHECKING:
    from paceline.launchers.ray.cluster import private_ray
    from paceline.results.curves import plot
    from paceline.results.evaluate import evaluate
    from paceline.results.export import export
    from paceline.results.export_minari import export_minari
    from paceline.results.inference import TrainedPolicy, load_policy, make_env
    from paceline.scripting.explanation import Explanation, plan
    from paceline.scripting.live_run import LiveRun, Result
    from paceline.scripting.training import resume, start, train
    from paceline.storage.recording import read_progress, read_transitions
    from paceline_core.errors import InputError, RunError, Stop
else:
    _EXPORTS = {
        "paceline.launchers.ray.cluster": ["private_ray"],
        "paceline.results.curves": ["plot"],
        "paceline.results.evaluate": ["evaluate"],
        "paceline.results.export": ["export"],
        "paceline.results.export_minari": ["export_minari"],
        "paceline.results.inference": ["TrainedPolicy", "load_policy", "make_env"],
        "paceline.scripting.explanation": ["Explanation", "plan"],
        "paceline.scripting.live_run": ["LiveRun", "Result"],
        "paceline.scripting.training": ["resume", "start", "train"],
        "paceline.storage.recording": ["read_progress", "read_transitions"],
        "paceline_core.errors": ["InputError", "RunError", "Stop"],
    }

    def __getattr__(name: str) -> object:
        """Imports on first use, so that the command can start its fork server before that."""
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
