"""Reads back what W&B has logged offline, and what a local MLflow store holds."""

import collections
import json
import struct
from dataclasses import dataclass, field

_FILE_HEADER, _CHUNK_HEADER, _BLOCK = 7, 7, 32768
_LAST_CHUNKS = (1, 4)  # of a record: its only one, or the last of several


@dataclass
class Tracked:
    name: str = ""
    settings: dict = field(default_factory=dict)
    curves: dict = field(default_factory=lambda: collections.defaultdict(list))  # of (step, value)
    status: object = None


def wandb_records(path):
    """The file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), _FILE_HEADER, b""
    while at + _CHUNK_HEADER <= len(data):
        if (left := _BLOCK - at % _BLOCK) < _CHUNK_HEADER:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + _CHUNK_HEADER : (at := at + _CHUNK_HEADER + size)]
        if kind in _LAST_CHUNKS:
            yield Record.FromString(record)
            record = b""


def wandb_runs(directory):
    """By id, with the pieces of a resumed run joined. Like the server, it needs rising rows."""
    runs, rows = collections.defaultdict(Tracked), collections.defaultdict(lambda: -1)
    files = directory.glob("wandb/offline-run-*/run-*.wandb")
    for path in sorted(files, key=lambda path: path.stat().st_mtime):
        run, x_axes = runs[run_id := path.stem.removeprefix("run-")], {}
        for record in wandb_records(path):
            run.name = record.run.display_name or run.name
            run.settings |= _values([*record.run.config.update, *record.config.update])
            x_axes[record.metric.glob_name] = record.metric.step_metric
            if row := _values(record.history.item):
                assert row["_step"] > rows[run_id]
                rows[run_id] = row["_step"]
                for tag in (tag for tag in row if "/" in tag):
                    x = x_axes.get(f"{tag.partition('/')[0]}/*", "_step")
                    run.curves[tag].append((row[x], row[tag]))
            if record.HasField("exit"):
                run.status = record.exit.exit_code
    return dict(runs)


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def mlflow_runs(store):
    """By id. `settings` has the tags too."""
    import mlflow

    client, runs = mlflow.MlflowClient(store), {}
    for run in client.search_runs([each.experiment_id for each in client.search_experiments()]):
        info, data = run.info, run.data
        runs[info.run_id] = own = Tracked(info.run_name, data.params | data.tags, {}, info.status)
        for tag in data.metrics:
            history = client.get_metric_history(info.run_id, tag)
            own.curves[tag] = [(each.step, each.value) for each in history]
    return runs
