"""A run in Weights & Biases."""

import os
from typing import TYPE_CHECKING, Any

import wandb

if TYPE_CHECKING:
    from paceline.metrics.hyperparameters import Hyperparameters
    from paceline.metrics.points import Point

_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}
# The client would also send the command line, the git remote, code and more. What it collects of
# the machine includes a question to the cloud's metadata address.
_NUMBERS_ONLY: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "save_code": False,
    "sagemaker_disable": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandbRun:
    """W&B drops a row whose own step falls, as env steps do after a rewind and in evaluations.

    So its step only counts the rows, and the run's position is a column that the charts take as x.
    """

    def __init__(self, name: str, address: dict[str, Any]) -> None:
        self._run = wandb.init(
            id=address.get("id"),
            resume="allow",
            entity=address.get("entity"),
            project=address.get("project") or wandb.setup().settings.project or "paceline",
            name=None if address else os.environ.get("WANDB_NAME", name),
            # `wandb/latest-run` is left to a run of the script's own.
            settings=wandb.Settings(symlink=False, **_NUMBERS_ONLY),
        )
        # Offline, the client does not know how many rows the run has.
        self._rows = max(self._run.step, address.get("rows", 0))
        self._place = {key: getattr(self._run, key) or None for key in ("id", "entity", "project")}
        self._groups: set[str] = set()

    @property
    def address(self) -> dict[str, Any]:
        return self._place | {"rows": self._rows}

    def configure(self, settings: "Hyperparameters") -> None:
        self._run.config.update(settings, allow_val_change=True)

    def log(self, points: "list[Point]") -> None:
        for point in points:
            if not self._groups:
                self._run.define_metric(point["axis"], hidden=True)
            for group in {tag.partition("/")[0] for tag in point["numbers"]} - self._groups:
                self._run.define_metric(f"{group}/*", step_metric=point["axis"])
                self._groups.add(group)
            self._run.log(
                {point["axis"]: point["step"], **point["numbers"]}, self._rows, commit=True
            )
            self._rows += 1

    def end(self, status: str) -> None:
        self._run.finish(_EXIT_CODES[status])
