"""The cases: who runs with which settings, and what Paceline must reach."""

from typing import Any

from harness.case import Case, Row
from harness.contestant import Contestant
from harness.measures import first_update, gpu_share, reported, solved
from harness.scale_cases import REPLAY, SCALE_CASES
from harness.turns import InTurns

Settings = dict[str, Any]

COMMON = {"device": "cpu", "min_time_s_per_iteration": 0.25}
CARTPOLE = COMMON | {
    "algorithm": "impala",
    "env": "CartPole-v1",
    "num_envs_per_worker": 64,
    "rollout_fragment_length": 32,
    "hidden_sizes": [64, 64],
    "train_batch_size": 2048,
    "training_intensity": 1,
}
PLAIN = CARTPOLE | {"env": "bench_envs:plain_cartpole", "num_workers": 1}
PROMPT = CARTPOLE | {"min_time_s_per_iteration": 0.02}  # the first update is seen in a report
SAC = COMMON | {
    "algorithm": "sac",
    "env": "Pendulum-v1",
    "rollout_fragment_length": 25,
    "hidden_sizes": [256, 256],
    "train_batch_size": 256,
    "training_intensity": 256,
    "learning_starts": 256,
}
STRUCTURED = "Reverb, structured writer"


def sb3(settings: Settings, algorithm: str) -> Contestant:
    """It has no way into a native vector env, so it always steps plain ones."""
    return Contestant(
        "SB3", {"num_threads": 1, **settings, "algorithm": algorithm}, "sb3_train", "sb3"
    )


def rllib(settings: Settings) -> Contestant:
    return Contestant("RLlib", settings | {"num_threads": 1}, "rllib_train", "rllib")


def bare_envs(name: str, form: str) -> Contestant:
    return Contestant(name, CARTPOLE | {"form": form}, "bare_envs")


def sac(name: str, threads: int, others: list[Contestant]) -> Case:
    """Which number of threads is best depends on the machine, so both are cases."""
    settings = SAC | {"num_threads": threads}
    bare = Contestant("bare update loop", settings, "bare_sac")
    title = f"SAC on Pendulum, one update a step, torch threads: {threads}; updates/s"
    return Case(
        name,
        [Contestant("Paceline", settings), bare, sb3(settings, "sac"), *others],
        InTurns("updates"),
        [Row(title, "updates_per_s", at_least={"SB3": 1.5, bare.name: 0.92})],
    )


def to_solved(algorithm: str, env: str, stop_return: int, episodes: int, sb3_threads: int) -> Case:
    """Paceline's preset against the zoo's settings. Neither side spends time on evaluation."""
    game = env.partition("-")[0]
    goal = COMMON | {"stop_return": stop_return, "metrics_num_episodes_for_smoothing": episodes}
    preset = f"{algorithm}-{game.lower()}"
    title = (
        f"Command to solved: {game} by {algorithm.upper()}, to a mean return of {stop_return} "
        f"over the last {episodes} training episodes; s"
    )
    return Case(
        f"solve-{game.lower()}",
        [
            Contestant("Paceline", goal | {"evaluation_interval_steps": None}, preset=preset),
            sb3(goal | {"env": env, "num_threads": sb3_threads}, f"zoo_{algorithm}"),
        ],
        solved(stop_return, episodes),
        [Row(title, "seconds", at_most={"SB3": 0.5})],
        repeats=5,
    )


_CASES = [
    Case(
        "cartpole",
        [
            Contestant("Paceline", CARTPOLE),
            sb3(CARTPOLE, "a2c"),
            rllib(CARTPOLE | {"min_time_s_per_iteration": 1}),  # each report has a cost
            Contestant("Sample Factory", CARTPOLE, "sample_factory_train", "sample-factory"),
            bare_envs("native env alone", "native"),
        ],
        InTurns("steps_trained"),
        [
            Row(
                "CartPole, 64 envs; env steps/s trained on",
                "steps_trained_per_s",
                at_least={"RLlib": 25, "SB3": 6},
            ),
        ],
    ),
    Case(
        "plain",
        [Contestant("Paceline", PLAIN), bare_envs("bare stepping", "loop")],
        InTurns("steps_trained"),
        [
            Row(
                "CartPole, 64 plain Python envs, one worker; env steps/s trained on",
                "steps_trained_per_s",
                at_least={"bare stepping": 0.75},
            )
        ],
    ),
    sac("sac", threads=1, others=[rllib(SAC)]),
    sac("sac-threads", threads=2, others=[]),
    Case(
        "replay",
        [
            Contestant("Paceline", REPLAY, "shard_replay"),
            Contestant("Reverb", REPLAY | {"structured": False}, "reverb_replay", "reverb"),
            Contestant(STRUCTURED, REPLAY | {"structured": True}, "reverb_replay", "reverb"),
            Contestant("cpprb in process", REPLAY, "cpprb_replay", "cpprb"),
        ],
        reported("inserts_per_s", "samples_per_s"),
        [
            Row(
                "One prioritized shard; inserts/s",
                "inserts_per_s",
                at_least={"Reverb": 50, STRUCTURED: 50},
            ),
            Row(
                "Its draws, eight batches of 256 to a call; rows/s",
                "samples_per_s",
                at_least={"Reverb": 6},
                without=(STRUCTURED,),
            ),
        ],
        times_itself=True,
    ),
    Case(
        "startup",
        [Contestant("Paceline", PROMPT), sb3(PROMPT, "a2c"), rllib(PROMPT)],
        first_update,
        [
            Row("Command to first update in the first case; s", "seconds", at_most={"SB3": 1.5}),
            Row("Memory (PSS) of all its processes; MB", "pss_mb", at_most={"RLlib": 0.4}),
        ],
    ),
    Case(
        "ray",
        [Contestant("ray", CARTPOLE | {"launcher": "ray"}), Contestant("local", CARTPOLE)],
        InTurns("steps_trained"),
        [
            Row(
                "CartPole, 64 envs, `ray` launcher; env steps/s trained on",
                "steps_trained_per_s",
                at_least={"local": 0.9},
            )
        ],
    ),
    to_solved("ppo", "CartPole-v1", 450, episodes=20, sb3_threads=1),
    to_solved("sac", "Pendulum-v1", -200, episodes=10, sb3_threads=2),
]
ON_GPU = {"device": "cuda"}
PONG_SIZED = (
    COMMON
    | ON_GPU
    | {
        "algorithm": "dqn",
        "env": "bench_envs:Screen",
        "frame_stack": 4,
        "hidden_sizes": [],
        "num_workers": 4,
        "num_replay_shards": 2,
        "rollout_fragment_length": 50,
        "train_batch_size": 256,
        "training_intensity": 64,
        "replay_capacity": 50_000,
    }
)
_GPU_CASES = [
    Case(
        "gpu-sac",
        [Contestant("Paceline", SAC | ON_GPU), sb3(SAC | ON_GPU, "sac")],
        InTurns("updates"),
        [Row("SAC on Pendulum, on a GPU; updates/s", "updates_per_s", at_least={"SB3": 5})],
    ),
    Case(
        "gpu-pong",
        [Contestant("Paceline", PONG_SIZED)],
        gpu_share,
        [Row("DQN on four 84 x 84 frames; % of time that the GPU is busy, of 90 wanted", "busy")],
    ),
]
CPU_CASES = [case.name for case in (*_CASES, *SCALE_CASES)]
CASES = {case.name: case for case in (*_CASES, *SCALE_CASES, *_GPU_CASES)}
