"""The cases that set Paceline beside itself: at a larger size, or with another sampler."""

from harness.case import Case, Row
from harness.contestant import Contestant
from harness.measures import reported, sampling_rate

REPLAY = {
    "observation_size": 17,
    "action_size": 6,
    "capacity": 100_000,
    "alpha": 0.6,
    "beta": 0.4,
    "envs": 64,  # with the next, the size of an insert, where a buffer takes many rows at once
    "fragment_length": 32,
    "batch_size": 256,
    "batches_per_call": 8,  # as the learner draws them, and sends their priorities back
}
EPISODES = {  # each insert is one whole episode of each env
    **{key: REPLAY[key] for key in ("capacity", "envs", "batch_size", "batches_per_call")},
    "fragment_length": 50,
}
NOISE = {
    "algorithm": "sac",
    "env": "bench_envs:Noise",
    "env_config": {"observation_size": 17, "action_size": 6},
    "device": "cpu",
    "checkpoint_replay": False,
}
SLEEPY = {
    "algorithm": "impala",
    "env": "bench_envs:sleepy_cartpole",
    "num_envs_per_worker": 1,
    "rollout_fragment_length": 32,
    "train_batch_size": 512,
    "hidden_sizes": [64, 64],
    "device": "cpu",
    "min_time_s_per_iteration": 0.25,
}
# A fragment of 256 steps earns four updates, so nearly every permit carries new weights.
SWARM = NOISE | {
    "num_envs_per_worker": 8,
    "rollout_fragment_length": 32,
    "num_replay_shards": 2,
    "training_intensity": 4,
    "learning_starts": 256,
}
# One update, and so new weights, for every 128 fragments. Eight shards could store 3,000 a second.
CROWD = SWARM | {
    "num_workers": 1000,
    "num_replay_shards": 8,
    "num_envs_per_worker": 1,
    "training_intensity": "1/16",
    "hidden_sizes": [64, 64],
    "num_threads": 1,
    "compile": True,
    "total_steps": 32 * 12_000,
}


def sampling(name: str, alpha: float) -> Case:
    def shard(steps: int) -> Contestant:
        own = {"capacity": steps, "alpha": alpha}
        return Contestant(f"{steps:,} steps", REPLAY | own, "shard_replay")

    title = f"{name.capitalize()} draws from a shard of 10,000,000 steps; rows/s"
    row = Row(title, "samples_per_s", at_least={"100,000 steps": 0.5})
    shards = [shard(10**7), shard(10**5)]
    return Case(name, shards, reported("samples_per_s"), [row], times_itself=True)


def sampler(name: str, title: str, settings: dict[str, object], *peers: Contestant) -> Case:
    contestants = [
        Contestant("Paceline", EPISODES | {"sampler": settings}, "shard_samplers"),
        *peers,
        Contestant("plain draws", EPISODES | {"sampler": {}}, "shard_samplers"),
    ]
    rows = [Row(title, "samples_per_s")]
    return Case(name, contestants, reported("samples_per_s"), rows, times_itself=True)


def swarm(workers: int, fragments: int) -> Contestant:
    own = {"num_workers": workers, "total_steps": 256 * fragments}
    return Contestant(f"{workers} simulated workers", SWARM | own, "many_workers")


SCALE_CASES = [
    sampling("uniform", alpha=0),
    sampling("prioritized", alpha=0.6),
    sampler(
        "hindsight",
        "Draws with hindsight, 80% relabelled; rows/s",
        {"hindsight": True},
        Contestant("SB3 as it trains", EPISODES | {"batches_per_call": 1}, "sb3_hindsight", "sb3"),
        Contestant("SB3, eight batches to a call", EPISODES, "sb3_hindsight", "sb3"),
    ),
    sampler(
        "sequences",
        "Draws of 32 steps, with a burn-in of 16; trained rows/s",
        {"recurrent": "lstm", "recurrent_size": 64, "max_seq_len": 32, "burn_in": 16},
    ),
    Case(
        "sleepy",
        [
            Contestant("16 workers", SLEEPY | {"num_workers": 16}),
            Contestant("1 worker", SLEEPY | {"num_workers": 1, "train_batch_size": 32}),
        ],
        sampling_rate,
        [
            Row(
                "An env that sleeps 10 ms a step, 16 workers; steps/s",
                "steps_sampled_per_s",
                at_least={"1 worker": 0.85 * 16},
            )
        ],
    ),
    Case(
        "swarm",
        [swarm(256, fragments=1280), swarm(2, fragments=400)],
        reported("updates_per_s", "least_share_percent"),
        [
            Row(
                "SAC fed by 256 simulated workers; updates/s",
                "updates_per_s",
                at_least={"2 simulated workers": 0.8},
            ),
            Row("The least fed of them; % of an even share", "least_share_percent"),
        ],
    ),
    Case(
        "crowd",
        [Contestant("Paceline", CROWD, "many_workers")],
        reported("fragments_per_learner_s", "fragments_per_shard_s"),
        [
            Row(
                "SAC fed by 1,000 simulated workers; fragments per CPU second of the learner",
                "fragments_per_learner_s",
            ),
            Row("The same, per CPU second of a shard", "fragments_per_shard_s"),
        ],
    ),
]
