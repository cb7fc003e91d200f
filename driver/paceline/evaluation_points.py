"""Evaluations as points of curves. A report has only the latest one, and has it late."""

from collections.abc import Mapping
from typing import Any

from paceline.reports import Report, Scores


def is_of_evaluations(field: str) -> bool:
    return field.startswith("evaluation_") or field in ("best_step", "best_return_mean")


class EvaluationPoints:
    """Is given the lines of evaluations.jsonl in order."""

    def __init__(self) -> None:
        self.scores = Scores()

    def of(self, line: Mapping[str, Any]) -> Report:
        """Its fields under `evaluation_`, and the best so far."""
        self.scores = scores = self.scores.after(line["step"], line["return_mean"])
        low, high = line.get("return_ci95") or (None, None)
        fields = {**line, "return_ci95_low": low, "return_ci95_high": high}
        return {
            "steps_sampled": line["step"],
            **{f"evaluation_{field}": value for field, value in fields.items()},
            "best_step": scores.best_step,
            "best_return_mean": scores.best_return_mean,
        }
