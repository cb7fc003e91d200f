"""`num_workers: auto` beside fixed counts, with an env that sleeps."""

from harness.case import Case, Row
from harness.contestant import Contestant
from harness.measures import reported

# A worker takes under 100 steps a second, and the learner keeps up with several.
SLEEPY_SAC = {
    "algorithm": "sac",
    "env": "bench_envs:sleepy_cartpole",
    "training_intensity": 32,
    "learning_starts": 100,
    "rollout_fragment_length": 16,
    "device": "cpu",
    "compile": False,
    "num_threads": 1,
    "min_time_s_per_iteration": 0.25,
}
FIXED = {f"{count} workers": count for count in (4, 8, 16)}


def _of_auto(title: str, figure: str) -> Row:
    return Row(title, figure, without=tuple(FIXED))


AUTO_CASES = [
    Case(
        "auto",
        [
            Contestant(name, SLEEPY_SAC | {"num_workers": count}, "auto_workers")
            for name, count in ({"auto": "auto"} | FIXED).items()
        ],
        reported("steps_per_s", "workers", "settled_s", "changes", "released_s", "workers_left"),
        [
            Row(
                "SAC on an env that sleeps 10 ms a step, `num_workers: auto`; steps/s",
                "steps_per_s",
                at_least=dict.fromkeys(FIXED, 0.9),
            ),
            _of_auto("The workers that it settles on", "workers"),
            _of_auto("Until it has them; s", "settled_s"),
            _of_auto("Changes of the count until the intensity is raised", "changes"),
            _of_auto("From eight times the intensity to the first release; s", "released_s"),
            _of_auto("The workers that are then left", "workers_left"),
        ],
    )
]
