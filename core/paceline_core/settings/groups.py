"""The settings that algorithms share. A field's docstring is its entry in the manual."""

import re
import secrets
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictStr,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from paceline_core.settings.values import (
    ANY_CASE,
    Auto,
    AutoShare,
    Count,
    Intensity,
    PathText,
    Positive,
    Real,
    Schedule,
    Text,
    Whole,
    is_code_name,
    or_auto,
    read_code,
    read_list,
    read_mapping,
)
from paceline_core.user_code import name_of_instance

MAX_WORKERS = 10_000
UNLIMITED_ENV_STEP_CAP = 10_000

_FIRST_BETA = 0.4
_BETA_STEPS_WITHOUT_TOTAL = 1_000_000

Keywords = Annotated[dict[StrictStr, Any], BeforeValidator(read_mapping)]

_RAY_NAMES = {"cpu": "CPU", "num_cpus": "CPU", "gpu": "GPU", "num_gpus": "GPU", "memory": "memory"}
_LEAST_AMOUNT = 1e-4  # Ray counts in these


class Group(BaseModel):
    """The settings that one part of a run needs. Users give all groups as one flat mapping."""

    model_config = ConfigDict(
        defer_build=True,  # a role gets its settings ready-made, and starts sooner for this
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
    )


class StopSettings(Group):
    total_steps: Count | None = None
    """Stops after this many env steps, once the updates that they earned are done."""

    stop_return: Real | None = None
    """Stops when the mean return of a full window of `metrics_num_episodes_for_smoothing` episodes
    reaches this."""

    max_time_s: Positive | None = None
    """Stops after this many seconds, not counting start-up or time suspended."""

    metrics_num_episodes_for_smoothing: Annotated[Count, Field(le=1_000_000)] = 100
    """How many of the latest episodes the mean return and length cover."""


class ReplayPacing(Group):
    """How much an off-policy algorithm trains."""

    training_intensity: Intensity = Fraction(256)
    """Rows trained on per env step after warm-up. `natural` or null is one update per round. With
    `free`, neither side waits for the other."""

    train_batch_size: Count = 256
    """Rows in one update."""

    num_steps_sampled_before_learning_starts: Whole = 1000
    """The warm-up: steps of uniformly random actions, which earn no updates."""

    max_lead_steps: Auto[Whole] = None
    """How many steps sampling may run ahead of training. 0 is lockstep. `auto` is two fragments for
    each worker."""

    @property
    def update_rows(self) -> int:
        return self.train_batch_size

    @property
    def warmup_steps(self) -> int:
        return self.num_steps_sampled_before_learning_starts


class RoundPacing(Group):
    """How much an on-policy algorithm trains."""

    training_intensity: Intensity = Fraction(1)
    """Passes over each step, which may be a fraction. `natural` or null is one update per training
    round."""

    train_batch_size: Count = 500
    """The fewest steps in a training round, which takes whole fragments."""

    minibatch_size: Auto[Count] = None
    """Rows in one update. `auto` is `train_batch_size`."""

    max_lead_steps: Auto[Whole] = None
    """How many steps sampling may run ahead of training. It is 0 where no policy lag is allowed, as
    in ppo, a2c and pqn. Otherwise `auto` is `train_batch_size`, or two rounds if that is more."""

    @field_validator("training_intensity")
    @classmethod
    def _not_free(cls, value: Fraction | str) -> Fraction | str:
        if value == "free":
            raise ValueError("on-policy it is the number of passes over each step, such as 1 or 10")
        return value

    @property
    def update_rows(self) -> int:
        return self.minibatch_size or self.train_batch_size

    @property
    def warmup_steps(self) -> int:
        return 0


class RolloutSettings(Group):
    num_workers: Annotated[
        int | Literal["auto"], or_auto(Annotated[Whole, Field(le=MAX_WORKERS)])
    ] = 1
    """Rollout workers. `auto` adds them while the learner waits for steps, and releases them while
    they idle. With 0, one worker and all other roles run as threads of one process."""

    max_workers: Annotated[Count, Field(le=MAX_WORKERS)] = 16
    """The most workers under `num_workers: auto`."""

    num_envs_per_worker: Annotated[Count, Field(le=1_000_000)] = 1
    """Envs that each worker steps together, with one forward pass for all."""

    rollout_fragment_length: Count = 25
    """Steps that each env takes for one fragment. Very short fragments slow training down."""

    batch_mode: Annotated[Literal["truncate_episodes", "complete_episodes"], ANY_CASE] = (
        "truncate_episodes"
    )
    """`truncate_episodes` cuts fragments at `rollout_fragment_length`. With `complete_episodes`,
    each env then finishes its episode."""

    @property
    def whole_episodes(self) -> bool:
        return self.batch_mode == "complete_episodes"

    @property
    def in_one_process(self) -> bool:
        """Whether all roles are threads of the driver."""
        return self.num_workers == 0

    @property
    def autoscales(self) -> bool:
        return self.num_workers == "auto"

    @property
    def worker_count(self) -> int:
        """The most that the run may have at a time."""
        return self.max_workers if self.num_workers == "auto" else max(1, self.num_workers)

    @property
    def first_workers(self) -> int:
        """How many a new run starts with."""
        return 1 if self.autoscales else self.worker_count

    @property
    def steps_per_fragment(self) -> int:
        return self.num_envs_per_worker * self.rollout_fragment_length

    @property
    def steps_per_round(self) -> int:
        """As the run starts, so that what follows from it is the same for any `max_workers`."""
        return self.first_workers * self.steps_per_fragment

    def in_fragments(self, steps: int) -> int:
        """Rounded up to whole fragments."""
        return -(-steps // self.steps_per_fragment) * self.steps_per_fragment


class ShardSettings(Group):
    num_replay_shards: Annotated[Count, Field(le=1000)] = 1
    """Replay shards. They act as one buffer, or on-policy as one queue."""


class ReplaySettings(Group):
    replay_capacity: Count = 1_000_000
    """Steps kept, over all shards. The oldest go first."""

    n_step: Annotated[Count, Field(le=1000)] = 1
    """The rewards that are summed before bootstrapping, unless the episode ends sooner."""

    hindsight: bool = False
    """Hindsight experience replay: trains on steps as if a goal that their episode went on to
    achieve had been the desired one. It needs `n_step: 1`, which is then the default."""

    hindsight_ratio: Annotated[Positive, Field(le=1)] = 0.8
    """The share of rows that get such a goal."""

    checkpoint_replay: bool = True
    """Saves replay with checkpoints. If false, a resumed run refills replay before it trains, and
    a lost shard restarts the run."""

    demonstrations: Annotated[
        tuple[PathText, ...], BeforeValidator(read_list), Field(max_length=1000)
    ] = ()
    """Recorded runs, `.npz` files or `minari:ID`s whose steps replay starts with. They earn no
    updates, and do not count as warm-up."""


class OriginSettings(Group):
    init_from: PathText | None = None
    """A run directory or checkpoint whose networks and filter this run starts from. Any warm-up
    acts with that policy."""


class PrioritySettings(Group):
    prioritized_replay: bool = False
    """Draws rows more often the larger their last TD error was."""

    prioritized_replay_alpha: Annotated[Real, Field(ge=0, le=1)] = 0.6
    """A row's priority is its absolute error, plus `prioritized_replay_eps`, to this power."""

    prioritized_replay_beta: AutoShare = None
    """How fully importance weights correct for priorities, from 0 to 1. May be a schedule. `auto`
    rises from 0.4 to 1 over `total_steps`, or else over 1,000,000 steps."""

    prioritized_replay_eps: Annotated[Real, Field(ge=1e-30, le=1e30)] = 1e-6
    """Added to each error, so that every row can be drawn."""

    def beta(self, total_steps: int | None) -> Schedule:
        end = total_steps or _BETA_STEPS_WITHOUT_TOTAL
        return self.prioritized_replay_beta or Schedule((0, end), (_FIRST_BETA, 1.0))


class EvaluationSettings(Group):
    evaluation_interval_steps: Count | None = None
    """Evaluates the greedy policy every this many env steps and at the end, and keeps the best one.
    Null is never."""

    evaluation_episodes: Annotated[Count, Field(le=1_000_000)] = 10
    """Episodes in each evaluation. They have the same seeds every time."""

    evaluation_env_config: Keywords = {}
    """Overrides entries of `env_config` in evaluations and in `paceline evaluate`."""

    evaluation_env_options: Keywords = {}
    """Overrides entries of `env_options` in evaluations and in `paceline evaluate`."""

    evaluation_max_episode_steps: Auto[Count] = None
    """The most steps in a greedy episode, also in `paceline evaluate`. `auto` is 10,000 for an env
    without a time limit, and otherwise no cap."""


class ObserverSettings(Group):
    record_transitions: bool = False
    """Writes every step to the run directory, for `paceline.read_transitions`."""

    callbacks: Annotated[tuple[Text, ...], Field(max_length=100)] = ()
    """Classes, each as `module:Class`, with any of the methods `on_sample_end(steps)`,
    `on_episode_end(episode)`, `on_report(report)` and `on_evaluation(result)`. From Python, also
    instances."""

    @field_validator("callbacks", mode="before")
    @classmethod
    def _as_names(cls, value: Any) -> Any:
        names = [_read_callback(each) for each in read_list(value)]
        if not all(map(is_code_name, names)):
            raise ValueError(
                "must list classes, each as module:Class with no space after the colon, or "
                "objects with methods such as on_report"
            )
        return names


def _read_callback(value: Any) -> Any:
    """From Python, an object with hooks may stand for a name too."""
    if not isinstance(value, type) and any(name.startswith("on_") for name in dir(value)):
        return name_of_instance(value)
    return read_code(value)


def _read_compile(value: Any) -> bool | str:
    if value is None or str(value).lower() == "auto":
        return "auto"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("must be auto, true or false") from None


class ComputeSettings(Group):
    seed: Whole = Field(default_factory=lambda: secrets.randbelow(2**31))
    """Seeds the envs, networks, exploration and replay. If null, one is drawn and written to
    `config.yaml`."""

    device: Annotated[Text, ANY_CASE] = "auto"
    """Where the learner trains: `cpu`, `cuda` or `cuda:N`. `auto` uses a GPU if one works."""

    num_learners: Annotated[Count, Field(le=256)] = 1
    """Learners that share each update, one for each GPU. `train_batch_size` and `minibatch_size`
    are those of all together."""

    compile: Annotated[bool | Literal["auto"], PlainValidator(_read_compile)] = "auto"
    """Compiles each update. `auto` does so in the background, on a CPU, if the run is long enough
    to gain. It skips images, on-policy memory, runs that must repeat, and your own loss or encoder.
    `true` waits for the build or fails; on a GPU it uses CUDA graphs."""

    bf16_convolutions: bool = False
    """Trains the built-in image networks in bfloat16. Weights and acting stay float32."""

    num_threads: Auto[Annotated[Count, Field(le=1024)]] = None
    """The learner's torch threads. `auto` uses as many of the free or reserved cores as make
    updates faster. It stays fixed in runs that must repeat, and is 1 under `reproducible`."""

    reproducible: bool = False
    """Makes the same seed give the same weights on a CPU. Workers then take turns, and wait while
    the learner trains."""

    @field_validator("seed", mode="before")
    @classmethod
    def _drawn_if_null(cls, value: Any) -> Any:
        return cls().seed if value is None else value

    @field_validator("device")
    @classmethod
    def _known_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", value):
            raise ValueError("must be auto, cpu, cuda or cuda:N")
        return value


class RecoverySettings(Group):
    checkpoint_interval_s: Positive = 120.0
    """Seconds between checkpoints. A run also makes one when it ends."""

    keep_checkpoints: Count = 2
    """How many checkpoints are kept. Keep at least 2 to survive a damaged one."""

    env_timeout_s: Auto[Positive] = None
    """A worker is replaced if it is frozen, or in one call to an env, policy or callback, for
    longer than this. `auto` is 120, or no limit with `num_workers: 0`."""

    role_timeout_s: Positive = 30.0
    """A shard that is frozen for longer than this is rebuilt. The run restarts from its checkpoint
    if a learner is, or if an update takes ten times both this and the longest update so far."""

    max_failures: Whole = 3
    """The run fails when one worker, one shard, or the run as a whole fails this many times with
    no progress in between. 0 and 1 allow no restart."""


class TlsSettings(Group):
    tls_certificate: Text | None = None
    """A PEM file on the driver's machine, with which to encrypt calls between roles. If null, a run
    on a cluster draws a certificate of its own."""

    tls_key: Text | None = None
    """The PEM file of the certificate's private key, without a password."""

    tls_authority: Text | None = None
    """The PEM file of the authority that signed the certificate. Null if it is self-signed."""

    tls_name: Text = "paceline"
    """The DNS name that the certificate is for. It need not be any machine's."""


class ReportSettings(Group):
    name: Text | None = None
    """Names the run in the progress display, in metrics and in its default directory."""

    min_time_s_per_iteration: Annotated[Real, Field(ge=0)] = 2.0
    """The fewest seconds between reports. It does not affect training."""

    min_sample_timesteps_per_iteration: Whole = 0
    """The fewest env steps between reports. It does not affect training."""

    tensorboard: bool = False
    """Also writes each report to `tensorboard/` in the run directory."""

    trackers: Annotated[
        tuple[Annotated[Literal["wandb", "mlflow"], ANY_CASE], ...], BeforeValidator(read_list)
    ] = ()
    """Also sends the settings and each report to these trackers: `wandb`, `mlflow`."""

    metrics_host: Text = "127.0.0.1"
    """The IPv4 or IPv6 address on which `/metrics` is served."""

    metrics_port: Annotated[Whole, Field(le=65535)] = 0
    """The port of `/metrics`. 0 takes a free one, which `run.json` names."""

    @field_validator("metrics_host")
    @classmethod
    def _without_brackets(cls, host: str) -> str:
        return re.sub(r"^\[(.+)\]$", r"\1", host)


def _read_resources(value: Any) -> Any:
    # YAML reads `{CPU:2}` as a key without a value.
    if not isinstance(value, dict | None) or None in (value or {}).values():
        raise ValueError("must map Ray resources to amounts, as in '{CPU: 2, GPU: 0.5}'")
    return read_mapping(value)


def _as_ray_names_them(given: dict[str, float]) -> dict[str, float]:
    resources = {_RAY_NAMES.get(name.lower(), name): amount for name, amount in given.items()}
    if len(resources) < len(given):
        raise ValueError("names one resource twice")
    for name, amount in resources.items():
        if name in ("object_store_memory", "bundle"):
            raise ValueError(f"Ray cannot reserve {name} for an actor")
        if 0 < amount < _LEAST_AMOUNT:
            raise ValueError(f"Ray takes no less {name} than {_LEAST_AMOUNT:g}")
        if name == "GPU" and amount > 1 and amount % 1:
            raise ValueError("Ray takes a whole number of GPUs, or a part of one")
    return resources


Resources = Annotated[
    dict[Text, Annotated[Real, Field(ge=0, le=1e14)]],
    BeforeValidator(_read_resources),
    AfterValidator(_as_ray_names_them),
]


class LaunchSettings(Group):
    launcher: Annotated[Literal["local", "ray"], ANY_CASE] = "local"
    """What runs the roles: `local` processes, or `ray` actors."""

    ray_address: Text | None = None
    """The Ray cluster to join, as `host:port` or `auto`. It implies `launcher: ray`, which
    otherwise starts a private Ray."""

    ray_runtime_env: Keywords = {}
    """Ray's runtime environment for every role. `{working_dir: .}` ships the current directory,
    with your env's code, to the nodes."""

    worker_resources: Resources = {}
    """The Ray resources that each worker and the evaluator reserve, such as `{CPU: 2, sim: 1}`."""

    learner_resources: Resources = {}
    """Each learner's Ray resources. By default each reserves a GPU, if there are enough for all."""

    shard_resources: Resources = {}
    """Each shard's Ray resources, such as `{memory: 8e9}`."""

    placement_timeout_s: Positive = 120.0
    """The run fails if Ray has no room for this long for a role that it cannot do without."""

    @field_validator("ray_address")
    @classmethod
    def _existing_cluster(cls, value: str | None) -> str | None:
        # Ray takes "local" to mean: start a head, with none of the launcher's precautions.
        if value is not None and not re.fullmatch(r"auto|[\w.\[\]:-]+:\d{1,5}", value):
            raise ValueError("must be host:port or auto; launcher=ray alone starts a private Ray")
        return value


RAY_KEYS = [key for key in LaunchSettings.model_fields if key not in ("launcher", "ray_address")]
