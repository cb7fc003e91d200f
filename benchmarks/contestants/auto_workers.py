"""A run's steady rate. Under `num_workers: auto`, also how the count gets there and shrinks."""

from collections.abc import Iterator

from reporting import Reporter, given_settings

import paceline

_WINDOW_S = 8.0
_START_S = 1.5  # for the first rush of steps to pass
_LONGEST_S = 120.0


def steady(reports: Iterator[dict]) -> dict[str, float]:
    """Takes the rate over the first window in which the count stands still."""
    first = next(report for report in reports if report["updates"] and report["wall_s"] > _START_S)
    changes = 0
    for last in reports:
        if last.get("workers") != first.get("workers"):
            first, changes = last, changes + 1
        if (seconds := last["wall_s"] - first["wall_s"]) >= _WINDOW_S:
            break
    else:
        raise SystemExit(f"the count did not settle in {_LONGEST_S:g} s")
    steps = (last["steps_trained"] - first["steps_trained"]) / last["target_intensity"]
    settled = {"workers": last.get("workers", 0), "settled_s": first["wall_s"], "changes": changes}
    return {"steps_per_s": steps / seconds} | settled


def main() -> None:
    settings = given_settings() | {"max_time_s": _LONGEST_S}
    with paceline.start(settings, "trained") as run:
        reports = iter(run)
        figures = steady(reports) | {"released_s": 0, "workers_left": 0}
        if settings["num_workers"] == "auto":
            run.set(training_intensity=(raised := 8 * settings["training_intensity"]))
            began = next(report for report in reports if report["target_intensity"] == raised)
            fewer = next(report for report in reports if report["workers"] < figures["workers"])
            figures["released_s"] = fewer["wall_s"] - began["wall_s"]
            figures["workers_left"] = fewer["workers"]
        run.stop()
    Reporter().report(**figures)


if __name__ == "__main__":
    main()
