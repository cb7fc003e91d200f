"""Trains each short preset on several seeds, and evaluates its best policy on fresh episodes.

On the usual seeds, each preset's row is written into docs/ as soon as it is known, and so are its
curves if it has a published score. A whole family also redraws its overview. Exits with status 1
if any seed misses its preset's target, or if a control does too well.
"""

import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from long_presets import judged, long_presets, paceline
from results_page import USUAL_SEEDS, Panel, Point, draw_curves, seeds_parser, write_row

from paceline.storage.config import presets, settings_from

# By the end of a preset's name.
TARGETS = {
    "off-policy": {
        "pendulum": -200,
        "cartpole": 475,
        "acrobot": -100,
        "blind_pendulum": -250,
        "blind_cartpole": 350,
        "repeat_previous": 0.9,
    },
    "on-policy": {
        "pendulum": -250,
        "cartpole": 475,
        "acrobot": -100,
        "frozenlake": 0.65,
        "lunarlander": 200,
        "doorkey": 0.9,
        "golf": -3,  # the best there is
    },
    "multi-agent": {"simple_spread": -18, "speaker_listener": -12},
    # Shares of the games against a random player, from each seat.
    "self-play": {"tictactoe": 0.01, "connect_four": 0.95},
}
# Games whose target is a share of losses to stay under. That of the others is one of wins to reach.
JUDGED_BY_LOSSES = {"tictactoe"}
HEADINGS = {"multi-agent": "Several agents"}  # in docs/benchmarks.md, where not the family's name
# What is taken from a preset to show that it is needed, and the return that the rest stays under.
CONTROLS = {
    "apex_dqn-lstm-blind_cartpole": ("recurrent=null", 100),
}
# Env steps and return. docs/benchmarks.md names the sources.
PUBLISHED = {
    "dqn-quantile-cartpole": [(50_000, 500)],
    "pqn-cartpole": [(500_000, 495)],
    "pqn-acrobot": [(500_000, -96)],
}
USUAL_EPISODES = 30
EPISODES = {"frozenlake": 1000, "doorkey": 100, "golf": 100}
EPISODES |= dict.fromkeys(TARGETS["multi-agent"], 1000)
EPISODES |= dict.fromkeys(TARGETS["self-play"], 4000)  # half from each seat
DROP_LAST_SEEDS = range(5)


@dataclass(frozen=True)
class Trial:
    preset: str
    seed: int
    seconds: float
    summary: dict
    curve: list[Point]
    played: dict

    @property
    def target(self) -> float:
        return TARGETS[family_of(self.preset)][env_of(self.preset)]

    @property
    def goal(self) -> str:
        return str(self.target)

    @property
    def target_return(self) -> float | None:
        return self.target

    @property
    def missed(self) -> bool:
        return self.played["return_mean"] < self.target

    @property
    def score(self) -> str:
        digits = 2 if abs(self.target) < 10 else 1 if abs(self.target) < 20 else 0
        return f"{self.played['return_mean']:.{digits}f} ± {self.played['return_std']:.{digits}f}"

    def __str__(self) -> str:
        summary = self.summary
        return (
            f"{self.preset}, seed {self.seed}: {self.score} at step {summary['best_step']:,} of "
            f"{summary['steps_sampled']:,}; {summary['updates']:,} updates in {self.seconds:.0f} s"
        )


class SelfPlayTrial(Trial):
    """Scored by its games against a random player. Every seat must meet the target."""

    target_return = None

    @property
    def goal(self) -> str:
        return f"{'loses under' if self._by_losses else 'wins'} {self.target:.0%}"

    @property
    def missed(self) -> bool:
        if self._by_losses:
            return max(self._rates("loss")) >= self.target
        return min(self._rates("win")) < self.target

    @property
    def score(self) -> str:
        rates = self._rates("loss" if self._by_losses else "win")
        return " / ".join(f"{rate:.2%}" for rate in rates)

    @property
    def _by_losses(self) -> bool:
        return env_of(self.preset) in JUDGED_BY_LOSSES

    def _rates(self, outcome: str) -> list[float]:
        return [seat[f"{outcome}_rate_random"] for seat in self.played["by_seat"].values()]


def env_of(preset: str) -> str:
    return preset.rpartition("-")[2]


def family_of(preset: str) -> str:
    if (settings := settings_from(preset)).agents.self_play:
        return "self-play"
    if env_of(preset) in TARGETS["multi-agent"]:
        return "multi-agent"
    return "on-policy" if settings.on_policy else "off-policy"


def short_presets() -> list[str]:
    """Those for goals are left to hindsight.py, which counts successes."""
    return [name for name in presets() if name not in long_presets() and "hindsight" not in name]


def presets_of(family: str) -> list[str]:
    names = [name for name in short_presets() if family_of(name) == family]
    return sorted(names, key=lambda name: list(TARGETS[family]).index(env_of(name)))


@cache
def run_trial(preset: str, seed: int, *overrides: str) -> Trial:
    with tempfile.TemporaryDirectory() as out:
        began = time.monotonic()
        paceline("train", preset, f"seed={seed}", *overrides, "--out", out)
        seconds = time.monotonic() - began
        episodes = EPISODES.get(env_of(preset), USUAL_EPISODES)
        kind = SelfPlayTrial if family_of(preset) == "self-play" else Trial
        trial = kind(preset, seed, seconds, *judged(Path(out), seed, episodes))
    print(trial, *overrides, flush=True)
    return trial


def preset_row(preset: str) -> str:
    trials = [run_trial(preset, seed) for seed in USUAL_SEEDS]
    return (
        f"| `{preset}` | {trials[0].summary['total_steps']:,} | "
        f"{', '.join(f'{trial.seconds:.0f}' for trial in trials)} | "
        f"{', '.join(trial.score for trial in trials)} | {trials[0].goal} |"
    )


def control_trials(preset: str, seeds: list[int]) -> list[Trial]:
    if preset not in CONTROLS:
        return []
    return [run_trial(preset, seed, CONTROLS[preset][0]) for seed in seeds]


def control_row(preset: str) -> str:
    change, ceiling = CONTROLS[preset]
    scores = ", ".join(trial.score for trial in control_trials(preset, USUAL_SEEDS))
    return f"| `{preset}` | `{change}` | {scores} | {ceiling} |"


def drop_last_row(preset: str, drop: bool) -> str:
    overrides = ["vtrace_drop_last_ts=true"] if drop else []
    trials = [run_trial(preset, seed, *overrides) for seed in DROP_LAST_SEEDS]
    returns = [trial.played["return_mean"] for trial in trials]
    during = [statistics.mean(value for _, value in trial.curve) for trial in trials]
    return (
        f"| `{preset}` | {str(drop).lower()} | {', '.join(f'{each:.2f}' for each in returns)} | "
        f"{statistics.mean(returns):.3f} | "
        f"{statistics.mean(during):.3f} ± {statistics.stdev(during):.3f} |"
    )


def panel(preset: str) -> Panel:
    trials = [run_trial(preset, seed) for seed in USUAL_SEEDS]
    curves = {trial.seed: trial.curve for trial in trials}
    return Panel(preset, curves, trials[0].target_return, PUBLISHED.get(preset, ()))


def report_preset(preset: str) -> None:
    family = family_of(preset)
    write_row(HEADINGS.get(family, family.capitalize()), preset_row(preset))
    if preset in CONTROLS:
        write_row("Controls", control_row(preset))
    if preset in PUBLISHED:
        draw_curves([panel(preset)], preset)


def report_family(family: str) -> None:
    names = presets_of(family)
    draw_curves([panel(preset) for preset in names], family)
    for preset in (name for name in names if env_of(name) == "frozenlake"):
        for drop in (False, True):
            write_row("Dropping the last step", drop_last_row(preset, drop), key_cells=2)


def main() -> None:
    parser = seeds_parser(__doc__)
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--families", nargs="+", choices=TARGETS, default=list(TARGETS))
    chosen.add_argument("--presets", nargs="+", choices=short_presets())
    arguments = parser.parse_args()

    families = [] if arguments.presets else arguments.families
    reporting, trials, controls = arguments.seeds == USUAL_SEEDS, [], []
    for preset in arguments.presets or [name for each in families for name in presets_of(each)]:
        trials += [run_trial(preset, seed) for seed in arguments.seeds]
        controls += control_trials(preset, arguments.seeds)
        if reporting:
            report_preset(preset)
    if reporting:
        for family in families:
            report_family(family)
    missed = [f"Missed {trial.goal}: {trial}" for trial in trials if trial.missed]
    for trial in controls:
        change, ceiling = CONTROLS[trial.preset]
        if trial.played["return_mean"] >= ceiling:
            missed.append(f"Not under {ceiling} with {change}: {trial}")
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
