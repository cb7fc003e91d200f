"""Paceline's speed beside its peers'. Needs Linux, and a machine that has nothing else to do.

Writes table.md, a JSON file for each case and the contestants' logs as each case ends.
Names each target that is missed, and then exits with status 1.
"""

import argparse
import dataclasses
import os
import signal
import sys
import time
from pathlib import Path

from harness.case import Case, run_case
from harness.cases import CASES, CPU_CASES
from harness.record import conditions, save_case
from harness.table import Results, markdown, misses


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all but gpu-*")
    parser.add_argument("--alone", action="store_true", help="run no peers, only the bare loops")
    parser.add_argument("--repeats", type=int, help="by default 3, or 5 seeds for time to solved")
    parser.add_argument("--window", type=float, default=10, help="seconds that a rate is timed for")
    parser.add_argument("--out", type=Path, default=time.strftime("runs/bench-%Y%m%d-%H%M%S"))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"no case is called {', '.join(unknown)}; choose from {', '.join(CASES)}")
    if arguments.window <= 0 or (arguments.repeats is not None and arguments.repeats < 1):
        parser.error("--window and --repeats must be positive")
    return arguments


def as_asked(case: Case, arguments: argparse.Namespace) -> Case:
    contestants = [each for each in case.contestants if not (arguments.alone and each.peer)]
    repeats = arguments.repeats or case.repeats
    return dataclasses.replace(case, contestants=contestants, repeats=repeats)


def main() -> None:
    arguments = read_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):  # or a contestant would train for ever
        signal.signal(number, signal.default_int_handler)
    out, about = arguments.out, conditions(arguments.window)
    (logs := out / "logs").mkdir(parents=True, exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str((out / "cache").absolute())  # and not the user's
    heading = ", ".join(f"{name}: {value}" for name, value in about.items())
    results: Results = []
    for name in arguments.cases or CPU_CASES:
        case, start = as_asked(CASES[name], arguments), time.monotonic()
        results.append((case, outcomes := run_case(case, arguments.window, logs)))
        save_case(out, case, outcomes, about | {"took_s": round(time.monotonic() - start)})
        (out / "table.md").write_text(f"{heading}\n\n{markdown(results)}")
    print(f"{markdown(results)}\nSaved in {out}")
    sys.exit("\n".join(f"Missed in {miss}" for miss in misses(results)) or None)


if __name__ == "__main__":
    main()
