"""A run's reports and evaluations as tagged numbers, which TensorBoard and the trackers show."""

import itertools
import re
import time
from collections.abc import Iterator
from typing import TypedDict
from urllib.parse import quote

from paceline.storage.reports import (
    EvaluationPoints,
    Report,
    axis_of,
    is_of_evaluations,
    several_policies,
)
from paceline.storage.run_directory import RunDirectory
from paceline.system.printable import printable
from paceline_core.settings.axis import UPDATES, Axis

# A field is in the first group whose pattern matches its beginning, or else in `train`.
_GROUPS = {
    "custom": r"custom_",
    "info": r"info_",
    "evaluation": r"evaluation|best_|(win|loss)_rate_(random|scripted)$",
    "rollout": r"episode|step_reward_|steps_sampled|total_steps|(win|loss)_rate_pool$",
    "pacing": r"\w+_intensity|steps_trained|rows_earned|replay_size|policy_lag_|waited_for_",
    "system": r"wall_s|\w+_per_s|restarts|compiled",
}
# Offline these stay 0, and would only be flat charts.
_OF_SAMPLING = {
    *("steps_sampled", "steps_per_s", "episodes", "rows_earned", "training_rounds"),
    *("priorities_refused", "waited_for_workers", "waited_for_learner"),
}


class Point(TypedDict):
    """The numbers of one report or evaluation."""

    step: int  # the run's position
    axis: str  # the field of the reports that holds it
    time: float  # since the epoch
    numbers: dict[str, float]  # by tag
    returns: list[float]  # of an evaluation's episodes


def tag_of(field: str) -> str:
    group = next((name for name, begins in _GROUPS.items() if re.match(begins, field)), "train")
    return f"{group}/{printable(field)}"


def tag_of_policy(name: str, field: str) -> str:
    """A name must stay one part of the path, since MLflow's file store makes a folder of each."""
    part = re.sub(r"[%/\t\n]", lambda found: quote(found[0], safe=""), name)
    return f"policies/{printable(part)}/{printable(field)}"


class PointReader:
    """Streams the points of a run that may be live. Each loop starts where the last stopped."""

    def __init__(self, directory: RunDirectory) -> None:
        self._reports, self._evaluations = directory.read_reports(), directory.read_evaluations()
        self._scored = EvaluationPoints()
        # So that time since the first point is `wall_s`, without the pauses.
        self.clock_zero: float = time.time() - self._reports.last().get("wall_s", 0)

    def __iter__(self) -> Iterator[list[Point]]:
        """For each report: the evaluations that it is the first to count, and then itself."""
        for report in self._reports:
            axis = axis_of(report)
            new = max(0, report.get("evaluations", 0) - self._scored.scores.evaluations)
            evaluations = (
                self._scored.of(line, axis) for line in itertools.islice(self._evaluations, new)
            )
            when = self.clock_zero + report["wall_s"]
            points = [_point(each, axis, when, of_evaluation=True) for each in evaluations]
            yield [*points, _point(report, axis, when, of_evaluation=False)]


def _point(fields: Report, axis: Axis, when: float, of_evaluation: bool) -> Point:
    """A tag comes from the reports or from the evaluations, so that its steps never fall."""

    def shown(own: Report) -> Iterator[tuple[str, float]]:
        for field, value in own.items():
            wanted = isinstance(value, int | float) and is_of_evaluations(field) == of_evaluation
            if wanted and field != "agents" and not (axis is UPDATES and field in _OF_SAMPLING):
                yield field, float(value)

    numbers = {tag_of(field): value for field, value in shown(fields)}
    for name, own in several_policies(fields).items():
        numbers |= {tag_of_policy(name, field): value for field, value in shown(own)}
    returns = fields.get("evaluation_returns", [])
    return Point(
        step=fields[axis.field], axis=axis.field, time=when, numbers=numbers, returns=returns
    )
