"""Two learners of one thread each, beside one such learner."""

from harness.case import Case, Row
from harness.contestant import Contestant
from harness.turns import InTurns

# At one update for each step, the worker and the shard leave the cores to the learners.
LARGE = {
    "algorithm": "sac",
    "env": "bench_envs:Noise",
    "env_config": {"observation_size": 17, "action_size": 6},
    "hidden_sizes": [1024, 1024],
    "train_batch_size": 1024,
    "training_intensity": 1024,
    "learning_starts": 1024,
    "device": "cpu",
    "num_threads": 1,
    "compile": True,
    "checkpoint_replay": False,
    "min_time_s_per_iteration": 0.1,
}


def two_and_one(name: str, settings: dict[str, object], row: Row) -> Case:
    contestants = [
        Contestant("2 learners", settings | {"num_learners": 2}),
        Contestant("1 learner", settings),
    ]
    return Case(name, contestants, InTurns("updates", is_slow=True), [row])


LEARNER_CASES = [
    two_and_one(
        "learners",
        LARGE,
        Row(
            "SAC 1024-1024 on 1,024 rows, two learners of one thread; updates/s",
            "updates_per_s",
            at_least={"1 learner": 1.6},
        ),
    ),
    two_and_one(
        "learners-4096",
        LARGE | {"train_batch_size": 4096, "training_intensity": 4096},
        Row("The same on 4,096 rows; updates/s", "updates_per_s", at_least={"1 learner": 1.6}),
    ),
]
