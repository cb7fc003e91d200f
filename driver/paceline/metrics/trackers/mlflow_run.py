"""A run in MLflow."""

import contextlib
import os
import posixpath
import re
import tempfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlflow
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

if TYPE_CHECKING:
    from paceline.metrics.hyperparameters import Hyperparameters
    from paceline.metrics.points import Point

_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_SQLITE = "sqlite:///"
_LOCAL_STORE = re.compile(rf"({_SQLITE}|file:(?://)?|(?![\w+-]+:|databricks))([^?]+)")
_LONGEST_KEY = 230  # of MLflow's 250, before a prefix and a suffix


class MlflowRun:
    """Uses `MlflowClient`, which unlike `mlflow.start_run` sends nothing of the machine or git."""

    def __init__(self, name: str, address: dict[str, Any]) -> None:
        given = os.environ.get("MLFLOW_TRACKING_URI")
        if address and not (given or address.get("store")):
            raise ValueError("this run is tracked on a server, so set MLFLOW_TRACKING_URI again")
        store = given or address.get("store") or mlflow.get_tracking_uri()
        local = _LOCAL_STORE.fullmatch(store)
        if local and local[1] == _SQLITE and not Path(local[2]).exists():
            _create_database(Path(local[2]).absolute())
        self._client = mlflow.MlflowClient(store)
        run = self._reopened(address["id"]) if address else None
        run = run or self._client.create_run(self._experiment(), run_name=name)
        self._id, self._params, self._tags = run.info.run_id, run.data.params, run.data.tags
        # A server's URI may hold a password, so only a local store's is kept.
        self.address = {"id": self._id, "store": local and f"{local[1]}{Path(local[2]).absolute()}"}

    def configure(self, settings: "Hyperparameters") -> None:
        """A parameter cannot change, so a later value becomes the tag `changed.KEY`."""
        texts = {_as_key(_beside(key, settings)): str(value) for key, value in settings.items()}
        new = {key: text for key, text in texts.items() if key not in self._params}
        self._params |= new
        changed = {
            f"changed.{key}": text
            for key, text in texts.items()
            if text != self._tags.get(f"changed.{key}", self._params[key])
        }
        self._tags |= changed
        params, tags = [Param(*each) for each in new.items()], [RunTag(*c) for c in changed.items()]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def log(self, points: "list[Point]") -> None:
        metrics = [
            Metric(_as_key(tag), value, round(1000 * point["time"]), point["step"])
            for point in points
            for tag, value in point["numbers"].items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def end(self, status: str) -> None:
        self._client.set_terminated(self._id, _STATUSES[status])

    def _reopened(self, run_id: str) -> Run | None:
        """None if this store does not have it, or it has been deleted."""
        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        if run.info.lifecycle_stage == "deleted":
            return None
        self._client.update_run(run_id, "RUNNING")
        return run

    def _experiment(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):  # as by `mlflow.set_experiment`
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "paceline"
        with contextlib.suppress(MlflowException):  # it exists, perhaps since a moment ago
            return str(self._client.create_experiment(name))
        if (found := self._client.get_experiment_by_name(name)) is None:
            return str(self._client.create_experiment(name))  # which says why it cannot
        return str(found.experiment_id)


def _create_database(path: Path) -> None:
    """That takes seconds, and MLflow cannot open one that a killed process has left half made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as directory:
        mlflow.MlflowClient(f"{_SQLITE}{directory}/new.db").search_experiments()
        with contextlib.suppress(OSError):  # another run was first, or there are no hard links
            path.hardlink_to(f"{directory}/new.db")


def _beside(name: str, others: "Hyperparameters") -> str:
    """The file store cannot hold both `a` and `a/b`, as the names of two policies may be."""
    return name.replace("/", "%2F") if any(name.startswith(f"{o}/") for o in others) else name


def _as_key(name: str) -> str:
    """A name that MLflow would refuse is respelt, with a checksum to keep it apart from others."""
    if re.fullmatch(rf"[\w./: -]{{1,{_LONGEST_KEY}}}", name) and posixpath.normpath(name) == name:
        return name
    group, slash, rest = name.partition("/")
    plain = slash.join(re.sub(r"[^\w. -]", "_", part) for part in (group, rest))
    return f"{plain[:_LONGEST_KEY]}-{zlib.crc32(name.encode()):08x}"
