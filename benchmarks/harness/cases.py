"""The cases: who runs with which settings, and what Paceline must reach."""

from functools import partial
from typing import Any

from harness.auto_cases import AUTO_CASES
from harness.case import Case, Row
from harness.contestant import Contestant
from harness.learner_cases import LEARNER_CASES
from harness.measures import first_update, gpu_share, reported, solved, until_compiled
from harness.rebuild_cases import REBUILD_CASES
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
PPO = COMMON | {
    "algorithm": "ppo",
    "env": "bench_envs:plain_cartpole",
    "num_envs_per_worker": 8,
    "rollout_fragment_length": 256,
    "hidden_sizes": [64, 64],
    "train_batch_size": 2048,
    "minibatch_size": 64,
    "training_intensity": 10,
}
SPREAD = PPO | {
    "env": "mpe2.simple_spread_v4:parallel_env",
    "num_workers": 2,
    "num_envs_per_worker": 16,
    "rollout_fragment_length": 25,
    "train_batch_size": 2400,
    "kl_coeff": 0,
}
SPREAD_FACTS = {"agents": 3, "actions": 5}  # for the others; Paceline asks the env
PENDULUM = SAC | {  # the preset sac-pendulum
    "algorithm": "preset_sac",
    "hidden_sizes": [64, 64],
    "learning_starts": 500,
    "lr": 3e-3,
    "gamma": 0.98,
    "tau": 0.02,
}
TWO_THREADS = "RLlib, 2 threads"
WARM = "Paceline, warm cache"
STRUCTURED = "Reverb, structured writer"


def sb3(settings: Settings, threads: int = 1, name: str = "SB3") -> Contestant:
    """It has no way into a native vector env, so it always steps plain ones."""
    own = {"library": "sb3", "num_threads": threads, "env": _registered(settings)}
    return Contestant(name, settings | own, "sb3_train", "sb3")


def sbx(settings: Settings) -> Contestant:
    """Likewise. JAX chooses its own threads."""
    own = {"library": "sbx", "num_threads": 1, "env": _registered(settings)}
    return Contestant("SBX", settings | own, "sb3_train", "sbx")


def _registered(settings: Settings) -> str:
    return settings["env"].replace("bench_envs:plain_cartpole", "CartPole-v1")


def rllib(settings: Settings, threads: int = 1, name: str = "RLlib") -> Contestant:
    return Contestant(name, settings | {"num_threads": threads}, "rllib_train", "rllib")


def bare_envs(name: str, form: str, settings: Settings = CARTPOLE) -> Contestant:
    return Contestant(name, settings | {"form": form}, "bare_envs")


def sac(name: str, width: int, target: float, others: list[Contestant]) -> Case:
    settings = SAC | {"hidden_sizes": [width, width]}
    peers = [sbx(settings), sb3(settings), sb3(settings, 2, "SB3, 2 threads"), *others]
    title = f"SAC on Pendulum, {width}-{width}, one update a step; updates/s"
    row = Row(title, "updates_per_s", at_least={"SBX": target})
    return Case(name, [Contestant("Paceline", settings), *peers], InTurns("updates"), [row])


def to_solved(algorithm: str, env: str, stop_return: int, episodes: int, peers: Settings) -> Case:
    """Paceline's preset against the peers with those settings. None spends time on evaluation."""
    game = env.partition("-")[0]
    goal = COMMON | {"stop_return": stop_return, "metrics_num_episodes_for_smoothing": episodes}
    own = {"evaluation_interval_steps": None, "env": env}
    if game == "CartPole":
        own["env"] = PLAIN["env"]  # as the peers have it
    ours = partial(Contestant, settings=goal | own, preset=f"{algorithm}-{game.lower()}")
    peers = peers | goal | {"env": env}
    title = (
        f"Command to solved, cold cache: {game} by {algorithm.upper()}, to a mean return of "
        f"{stop_return} over the last {episodes} training episodes; s"
    )
    return Case(
        f"solve-{game.lower()}",
        [ours("Paceline", cache="cold"), ours(WARM, cache="warm"), sbx(peers), sb3(peers)],
        solved(stop_return, episodes),
        [Row(title, "seconds", at_most={"SB3": 0.5})],
        repeats=5,
    )


def building(name: str, settings: Settings) -> Case:
    """Beside the training, of a run that is plainly long enough."""
    ours = Contestant("Paceline", settings | {"total_steps": 10**9}, cache="cold")
    title = f"{name.upper()}, from the first update to the first compiled one, cold cache; s"
    return Case(f"build-{name}", [ours], until_compiled, [Row(title, "seconds")])


_CASES = [
    Case(
        "cartpole",
        [
            Contestant("Paceline", CARTPOLE),
            rllib(CARTPOLE | {"min_time_s_per_iteration": 1}),  # each report has a cost
            Contestant("Sample Factory", CARTPOLE, "sample_factory_train", "sample-factory"),
            bare_envs("native env alone", "native"),
        ],
        InTurns("steps_trained"),
        [
            Row(
                "IMPALA on CartPole, a native vector env of 64; steps/s",
                "steps_trained_per_s",
                at_least={"RLlib": 25},
            ),
        ],
    ),
    Case(
        "plain",
        [Contestant("Paceline", PLAIN), bare_envs("bare stepping", "loop"), sbx(PLAIN), sb3(PLAIN)],
        InTurns("steps_trained"),
        [
            Row(
                "IMPALA on CartPole, 64 plain envs; steps/s",
                "steps_trained_per_s",
                at_least={"bare stepping": 0.75},
            )
        ],
    ),
    Case(
        "ppo",
        [Contestant("Paceline", PPO), sbx(PPO), sb3(PPO)],
        InTurns("steps_trained", per=PPO["training_intensity"]),
        [
            Row(
                "PPO on CartPole, 8 plain envs, 10 epochs; steps/s",
                "steps_trained_per_s",
                at_least={"SBX": 2.5},
            )
        ],
    ),
    Case(
        "spread",
        [
            Contestant("Paceline", SPREAD),
            rllib(SPREAD | SPREAD_FACTS),
            rllib(SPREAD | SPREAD_FACTS, 2, TWO_THREADS),
            bare_envs("bare stepping, one core", "games", SPREAD | SPREAD_FACTS),
        ],
        InTurns("steps_trained", per=SPREAD["training_intensity"]),
        [
            Row(
                "PPO on `simple_spread`, one shared policy, 10 epochs; agent steps/s",
                "steps_trained_per_s",
                at_least={"RLlib": 5, TWO_THREADS: 5},
            )
        ],
    ),
    sac("sac", 256, target=1.1, others=[rllib(SAC)]),
    sac("sac-small", 64, target=1.2, others=[]),
    building("sac", SAC),
    building("ppo", PPO),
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
        [Contestant("Paceline", PROMPT), sb3(PROMPT), rllib(PROMPT)],
        first_update,
        [
            Row("IMPALA, command to first update; s", "seconds", at_most={"SB3": 1.5}),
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
    to_solved("ppo", "CartPole-v1", 450, episodes=20, peers={"algorithm": "zoo_ppo"}),
    to_solved("sac", "Pendulum-v1", -200, episodes=10, peers=PENDULUM),
]
ON_GPU = {"device": "cuda", "compile": True}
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
        [Contestant("Paceline", SAC | ON_GPU), sb3(SAC | ON_GPU)],
        InTurns("updates"),
        [Row("SAC on Pendulum, on a GPU; updates/s", "updates_per_s", at_least={"SB3": 8})],
    ),
    Case(
        "gpu-pong",
        [Contestant("Paceline", PONG_SIZED)],
        gpu_share,
        [Row("DQN on four 84 x 84 frames; % of time that the GPU is busy, of 90 wanted", "busy")],
    ),
]
_CPU_CASES = [*_CASES, *SCALE_CASES, *AUTO_CASES, *LEARNER_CASES, *REBUILD_CASES]
CPU_CASES = [case.name for case in _CPU_CASES]
CASES = {case.name: case for case in (*_CPU_CASES, *_GPU_CASES)}
