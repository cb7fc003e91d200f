"""How long a run waits for a lost shard."""

from harness.case import Case, Row
from harness.contestant import Contestant
from harness.measures import reported
from harness.scale_cases import NOISE

FULL = NOISE | {
    "checkpoint_replay": True,
    "replay_capacity": 1_000_000,
    "num_workers": 1,
    "num_replay_shards": 1,
    "num_envs_per_worker": 8,
    "rollout_fragment_length": 32,
    "learning_starts": 990_000,  # random actions fill it soonest
    "training_intensity": "1/4",
    "hidden_sizes": [64, 64],
    "compile": False,
    "min_time_s_per_iteration": 0.05,
}

REBUILD_CASES = [
    Case(
        "rebuild",
        [Contestant("Paceline", FULL, "rebuilding")],
        reported("waited_s", "shard_cpu_s"),
        [
            Row("From killing a shard of 1,000,000 steps until the run goes on; s", "waited_s"),
            Row("The CPU time of its replacement until then; s", "shard_cpu_s"),
        ],
    )
]
