"""TensorBoard's events. They mirror the reports and evaluations, also when those are cut back."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from paceline.storage.files import LineReader
from paceline.storage.reports import EvaluationPoints, Report, is_of_evaluations
from paceline.storage.run_directory import EVALUATIONS
from paceline.system.directory import AnyPath

_NAME = "events.out.tfevents.{}.paceline"
_BUCKETS = 30


class TensorBoardWriter:
    """Writes reports and evaluations to one event file."""

    def __init__(self, directory: AnyPath, so_far: LineReader) -> None:
        """Writes a new file, whose steps take the place of the old one's in a live TensorBoard."""
        directory.mkdir(exist_ok=True)
        for old in directory.glob(_NAME.format("*")):
            old.unlink()
        self._path = directory / _NAME.format(f"{time.time():.6f}")
        self._evaluations = LineReader(directory.parent / EVALUATIONS)
        self._points = EvaluationPoints()
        # So that TensorBoard's relative time is `wall_s`, without the pauses.
        self._clock_zero = time.time() - so_far.last().get("wall_s", 0)
        self.add(so_far)

    def add(self, reports: Iterable[Report]) -> None:
        """Appends these reports, and the evaluations that they count."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            writer = RecordWriter(file)
            if not file.tell():
                first = Event(wall_time=self._clock_zero, file_version="brain.Event:2")
                writer.write(first.SerializeToString())
            for report in reports:
                when = self._clock_zero + report["wall_s"]
                for point in self._points_of(report):
                    event = Event(wall_time=when, step=point["steps_sampled"])
                    for field, value in point.items():
                        if field == "evaluation_returns":
                            event.summary.value.add(tag=field, histo=_histogram(value))
                        elif isinstance(value, int | float) and _belongs(field, point, report):
                            event.summary.value.add(tag=field, simple_value=value)
                    writer.write(event.SerializeToString())

    def _points_of(self, report: Report) -> Iterator[Report]:
        new = max(0, report.get("evaluations", 0) - self._points.scores.evaluations)
        yield from map(self._points.of, itertools.islice(self._evaluations, new))
        yield report


def _belongs(field: str, point: Report, report: Report) -> bool:
    """A tag comes from the reports or from the evaluations, so that its steps never fall."""
    return is_of_evaluations(field) != (point is report)


def _histogram(values: Sequence[float]) -> dict[str, Any]:
    array = np.array(values, float)
    limits = np.unique(np.linspace(array.min(), array.max(), _BUCKETS + 1)[1:])
    return {
        "min": array.min(),
        "max": array.max(),
        "num": len(array),
        "sum": array.sum(),
        "sum_squares": array @ array,
        "bucket_limit": limits,
        "bucket": np.bincount(np.searchsorted(limits, array), minlength=len(limits)),
    }
