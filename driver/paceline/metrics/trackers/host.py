"""The process that hosts a tracker's client. It answers calls, which come as lines of JSON."""

import contextlib
import json
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from paceline.metrics.hyperparameters import Hyperparameters
    from paceline.metrics.points import Point

TRACKERS = {
    "wandb": "paceline.metrics.trackers.wandb_run:WandbRun",
    "mlflow": "paceline.metrics.trackers.mlflow_run:MlflowRun",
}

_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
# These belong to a run of the script's own, or to the agent that has started the script.
_ANOTHER_RUNS = (
    *("WANDB_RUN_ID", "WANDB_SERVICE", "WANDB_RESUME", "WANDB_FORK_FROM", "WANDB_SWEEP_"),
    *("WANDB_LAUNCH", "WANDB_CONFIG_PATHS", "MLFLOW_RUN_ID"),
)
_ORPHAN_S = 10.0  # to end the tracked run in, once the driver has died


class TrackedRun(Protocol):
    """A run in a tracker. It is built from a name, and the `address` that it last had, if any."""

    @property
    def address(self) -> dict[str, Any]:
        """What finds this run again, with its `id`. It is stored, so it holds no credentials."""

    def configure(self, settings: "Hyperparameters") -> None: ...

    def log(self, points: "list[Point]") -> None: ...

    def end(self, status: str) -> None:
        """`status` is finished, interrupted or failed."""


def main(tracker: str, driver: int) -> None:
    for name in [name for name in os.environ if name.startswith(_ANOTHER_RUNS)]:
        del os.environ[name]
    os.environ.update(_NO_TELEMETRY)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # for what the clients print
    # A scheduler may signal every process, and the driver will still have a last report to send.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_exit_if_orphaned, args=[driver], daemon=True).start()
    try:
        calls = map(json.loads, sys.stdin)
        run: TrackedRun = pkgutil.resolve_name(TRACKERS[tracker])(*next(calls)[1:])
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps({"address": run.address}), file=answers)
            for method, argument in calls:
                getattr(run, method)(argument)
                print(json.dumps({"address": run.address}), file=answers)
                if method == "end":
                    return
        run.end("failed")  # the driver has died
    except Exception as error:
        traceback.print_exc()
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=answers)


def _exit_if_orphaned(driver: int) -> None:
    while os.getppid() == driver:
        time.sleep(1)
    time.sleep(_ORPHAN_S)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
