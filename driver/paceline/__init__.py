"""Paceline: actor-learner reinforcement learning at an exact training intensity."""

from paceline.inference import TrainedPolicy, load_policy, make_env
from paceline.recording import read_progress, read_transitions
from paceline.training import Result, resume, train
from paceline_core.errors import InputError, RunError

__all__ = [
    "InputError",
    "Result",
    "RunError",
    "TrainedPolicy",
    "load_policy",
    "make_env",
    "read_progress",
    "read_transitions",
    "resume",
    "train",
]
