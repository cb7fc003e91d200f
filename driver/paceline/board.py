"""The reports as TensorBoard events. They mirror progress.jsonl, also when that is cut back."""

import time
from collections.abc import Iterable

from paceline.held import Place
from paceline.json_lines import LineReader
from paceline.reports import Report

_NAME = "events.out.tfevents.{}.paceline"


class Board:
    def __init__(self, directory: Place, so_far: LineReader) -> None:
        """Writes a new file, whose steps take the place of the old one's in a live TensorBoard."""
        directory.mkdir(exist_ok=True)
        for old in directory.glob(_NAME.format("*")):
            old.unlink()
        self._path = directory / _NAME.format(f"{time.time():.6f}")
        # So that TensorBoard's relative time is `wall_s`, without the pauses.
        self._clock_zero = time.time() - so_far.last().get("wall_s", 0)
        self.add(so_far)

    def add(self, reports: Iterable[Report]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            writer = RecordWriter(file)
            if not file.tell():
                first = Event(wall_time=self._clock_zero, file_version="brain.Event:2")
                writer.write(first.SerializeToString())
            for report in reports:
                when = self._clock_zero + report["wall_s"]
                event = Event(wall_time=when, step=report["steps_sampled"])
                for field, value in report.items():
                    if isinstance(value, int | float):
                        event.summary.value.add(tag=field, simple_value=value)
                writer.write(event.SerializeToString())
