"""Each case's raw figures as JSON, with the conditions under which they were taken."""

import dataclasses
import json
import math
import os
import platform
import subprocess
from collections.abc import Mapping
from pathlib import Path

from harness.case import Case, Outcome
from harness.contestant import ROOT


def conditions(window_s: float) -> dict[str, object]:
    describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        "commit": subprocess.run(describe, capture_output=True, text=True).stdout.strip(),
        "processor": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "window_s": window_s,
    }


def save_case(
    out: Path, case: Case, outcomes: Mapping[str, Outcome], about: Mapping[str, object]
) -> None:
    contestants = {name: dataclasses.asdict(outcome) for name, outcome in outcomes.items()}
    for contestant in contestants.values():  # JSON has no infinity, so "never" is null
        contestant["runs"] = [
            {name: value if math.isfinite(value) else None for name, value in run.items()}
            for run in contestant["runs"]
        ]
    text = json.dumps({**about, "contestants": contestants}, indent=2)
    (out / f"{case.name}.json").write_text(text + "\n")
