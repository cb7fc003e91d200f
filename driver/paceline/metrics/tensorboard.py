"""TensorBoard's events. They mirror the reports and evaluations, also when those are cut back."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from paceline.metrics.hyperparameters import hyperparameters
from paceline.metrics.points import PointReader, tag_of
from paceline.storage.run_directory import RunDirectory
from paceline_core.settings.resolved import Settings

_NAME = "events.out.tfevents.{}.paceline"
_BUCKETS = 30


class TensorBoardWriter:
    """Writes the settings, reports and evaluations to one event file."""

    def __init__(self, directory: RunDirectory, settings: Settings) -> None:
        """Writes a new file, whose steps take the place of the old one's in a live TensorBoard."""
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        directory.tensorboard.mkdir(exist_ok=True)
        for old in directory.tensorboard.glob(_NAME.format("*")):
            old.unlink()
        self._path = directory.tensorboard / _NAME.format(f"{time.time():.6f}")
        self._points = PointReader(directory)
        began = {"wall_time": self._points.clock_zero}
        given = {k: v for k, v in hyperparameters(settings).items() if v is not None}
        summary = hparams_pb(given, start_time_secs=self._points.clock_zero)
        self._append([began | {"file_version": "brain.Event:2"}, began | {"summary": summary}])
        self.catch_up()

    def catch_up(self) -> None:
        """Appends the reports that are new, and the evaluations that they count."""
        self._append(self._new_events())

    def _new_events(self) -> Iterator[dict[str, Any]]:
        for point in (point for points in self._points for point in points):
            values = [{"tag": tag, "simple_value": each} for tag, each in point["numbers"].items()]
            if returns := point["returns"]:
                values.append({"tag": tag_of("evaluation_returns"), "histo": _histogram(returns)})
            yield {"wall_time": point["time"], "step": point["step"], "summary": {"value": values}}

    def _append(self, events: Iterable[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            writer = RecordWriter(file)
            for fields in events:
                writer.write(Event(**fields).SerializeToString())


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
