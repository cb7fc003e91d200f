"""How a contestant talks to the harness. Imports nothing that a peer's environment could lack.

Settings arrive as JSON, under Paceline's keys. Reports go where `paceline train --out run` puts
its own, under the same field names, so that the harness reads all contestants alike.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

_INTERVAL_S = 0.25


def given_settings() -> dict[str, Any]:
    return json.loads(sys.argv[1])


class Reporter:
    def __init__(self) -> None:
        Path("run").mkdir(exist_ok=True)
        self._file = Path("run/progress.jsonl").open("w", buffering=1)  # noqa: SIM115
        self._next_s = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_s

    def report(self, **fields: float) -> None:
        now = time.monotonic()
        print(json.dumps({**fields, "wall_s": now}), file=self._file)
        self._next_s = now + _INTERVAL_S
