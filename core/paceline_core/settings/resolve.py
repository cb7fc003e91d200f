"""From the flat mappings that users write to typed groups, with every fault named at once."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from paceline_core.errors import InputError, as_fault_of, as_given, fault
from paceline_core.settings.agents import SELF_PLAY_DEFAULTS, AgentSettings
from paceline_core.settings.algorithms.off_policy import SequenceSettings
from paceline_core.settings.algorithms.on_policy import OnPolicySettings, VtraceSettings
from paceline_core.settings.algorithms.variants import ALGORITHMS, ATARI_DEFAULTS, is_atari
from paceline_core.settings.entries import with_whole_mappings
from paceline_core.settings.env import EXTERNAL, EnvSettings
from paceline_core.settings.groups import RAY_KEYS, EvaluationSettings, Group
from paceline_core.settings.hints import aliases_of, why_unknown
from paceline_core.settings.resolved import Settings, groups_of
from paceline_core.settings.values import is_code_name, read_code
from paceline_core.user_code import find

_NAMING_KEYS = ("algorithm", "base_algorithm")
_SWITCH = TypeAdapter(bool)
_NEEDS_OWN_CLASS = "has no effect unless algorithm is your class"


class _Condition(NamedTuple):
    """What other settings must be for a setting to have an effect."""

    switches: tuple[str, ...]
    holds: Callable[..., bool]  # given the switches' values
    otherwise: str  # follows "has no effect" in the message
    may_change: bool = False  # whether a run may change the switches as it goes on
    counts_envs: bool = False  # so that it also holds if a policy has several agents


def _needs(switch: str, otherwise: str = "") -> _Condition:
    return _Condition((switch,), bool, otherwise or f"without {switch}")


_PRIORITIZED = _needs("prioritized_replay", "without prioritized_replay=true")
_CONDITIONS = {
    **dict.fromkeys(["recurrent_size", "max_seq_len", "burn_in"], _needs("recurrent")),
    "hindsight_ratio": _needs("hindsight", "without hindsight=true"),
    **dict.fromkeys(
        [key for key in AgentSettings.model_fields if key.startswith("self_play_")],
        _needs("self_play", "without self_play=true"),
    ),
    "max_lead_steps": _Condition(
        ("training_intensity",), lambda chosen: chosen != "free", "under training_intensity=free"
    ),
    "prioritized_replay_alpha": _PRIORITIZED,
    "prioritized_replay_beta": _PRIORITIZED,
    "prioritized_replay_eps": _PRIORITIZED,
    "worker_side_prioritization": _PRIORITIZED,
    "target_noise_clip": _needs("target_noise", "while target_noise is 0"),
    "exploration_spread": _Condition(
        ("num_workers", "num_envs_per_worker"),
        lambda workers, envs: workers == "auto" or max(workers, envs) > 1,
        "with one worker that has one env",
        may_change=True,
        counts_envs=True,
    ),
    "max_workers": _Condition(
        ("num_workers",), lambda workers: workers == "auto", "without num_workers=auto"
    ),
    "log_std_init": _Condition(
        ("init_from",), lambda source: not source, "with init_from, whose policy has its own"
    ),
    "kl_target": _needs("kl_coeff", "while kl_coeff is 0"),
    "target_network_update_freq": _needs("clip_param"),
    "vf_share_layers": _needs("hidden_sizes", "without hidden layers"),
    **dict.fromkeys(
        ["activation", "layer_norm"],
        _Condition(
            ("hidden_sizes", "critic_hidden_sizes"),
            lambda *layers: any(layers),
            "without hidden layers",
        ),
    ),
    "critic_hidden_sizes": _Condition(
        ("vf_share_layers",),
        lambda shared: not shared,
        "with vf_share_layers, where the critic has the policy's hidden layers",
    ),
    "vtrace_drop_last_ts": _Condition(
        ("batch_mode",),
        lambda mode: mode == "truncate_episodes",
        "under batch_mode=complete_episodes, where no slice is unfinished",
    ),
    **dict.fromkeys(["tls_key", "tls_authority", "tls_name"], _needs("tls_certificate")),
    **dict.fromkeys(
        RAY_KEYS, _Condition(("launcher",), lambda name: name == "ray", "under launcher=local")
    ),
    "evaluation_episodes": _needs("evaluation_interval_steps"),
    **dict.fromkeys(
        ["external_host", "external_port", "external_tls"],
        _Condition(("env",), lambda env: env == EXTERNAL, "without env=external"),
    ),
}
_EXTERNAL_CONDITIONS = _CONDITIONS | {
    **dict.fromkeys(
        ["env_config", "env_wrappers", "env_options"],
        _Condition(("env",), lambda _: False, "under env=external, where no env is built"),
    ),
    **dict.fromkeys(
        EvaluationSettings.model_fields,
        _Condition(("env",), lambda _: False, "under env=external, with no env to evaluate in"),
    ),
}
_OFFLINE_CONDITIONS = _CONDITIONS | {
    **dict.fromkeys(
        [
            *("env_config", "env_wrappers", "env_options", "env_timeout_s", "info_keys"),
            *("evaluation_interval_updates", "evaluation_max_episode_steps"),
        ],
        _needs("env", "without an env to evaluate in"),
    ),
    "evaluation_episodes": _Condition(
        ("env", "evaluation_interval_updates"),
        lambda env, interval: bool(env and interval),
        "without an env and evaluation_interval_updates",
    ),
    "worker_resources": _Condition(
        ("launcher", "env", "evaluation_interval_updates"),
        lambda launcher, env, interval: launcher == "ray" and bool(env and interval),
        "unless an evaluator runs under launcher=ray, since there are no workers",
    ),
}


class _Given(NamedTuple):
    value: Any
    typed_as: str
    source: int


class SettingsError(InputError):
    """Also carries the valid settings, so that faults which need an env can be named too."""

    def __init__(
        self, *faults: str, rest: Settings | None = None, env: EnvSettings | None = None
    ) -> None:
        super().__init__(*faults)
        self.rest = rest  # with defaults in place of the faulty values
        self.env = env


def resolve(*sources: Mapping[str, Any]) -> Settings:
    """The settings that these sources give, later ones winning. Raises `SettingsError`."""
    typed = {key: value for source in sources for key, value in source.items()}
    name, base = read_code(typed.get("algorithm")), typed.get("base_algorithm")
    own_class = name if is_code_name(name) else None
    try:
        algorithm, faults, named = algorithm_named(name, base), [], True
    except InputError as error:
        algorithm, faults, named = _likeliest_algorithm(typed), list(error.faults), False
    if base is not None and named and not own_class:
        faults.append(fault("base_algorithm", base, _NEEDS_OWN_CLASS))
    whole, bad_entries = with_whole_mappings(sources)
    given, clashes = _merge(whole, aliases_of(algorithm))
    faults += bad_entries + clashes
    values = {key: entry.value for key, entry in given.items() if key not in _NAMING_KEYS}
    if (framework := values.pop("framework", "torch")) != "torch":
        faults.append(fault("framework", framework, "Paceline uses torch only"))

    groups, errors = _build(algorithm, values)
    faults += [line for error in errors for line in _explain(error, given)]
    known = _fields(algorithm)
    for key, value in values.items():
        if key not in known:
            why = why_unknown(str(key), algorithm, known)
            faults.append(fault(given[key].typed_as, value, why))

    # A setting that has no effect goes back to its default, and is a fault unless it was at that.
    chosen = _chosen(groups)
    conditions = _EXTERNAL_CONDITIONS if chosen.get("env") == EXTERNAL else _CONDITIONS
    conditions = _OFFLINE_CONDITIONS if ALGORITHMS[algorithm].offline else conditions
    ineffective = list(_ineffective(conditions, chosen, given))
    defaults = _chosen(_build(algorithm, {k: values[k] for k in values.keys() - ineffective})[0])
    unless_shared = list[str]()
    for key in ineffective:
        is_default = chosen[key] in (defaults[key], known[key].default)
        if not is_default and not _is_overruled(key, conditions[key].switches, given):
            line = fault(key, given[key].value, f"has no effect {conditions[key].otherwise}")
            (unless_shared if conditions[key].counts_envs else faults).append(line)
        if not conditions[key].counts_envs:
            del values[key]
    groups, _ = _build(algorithm, values)

    faults += _conflicts(groups)
    if chosen.get("env") == EXTERNAL:
        faults += _unsuited_to_simulators(chosen, ALGORITHMS[algorithm].offline)
    if named and not own_class and (config := chosen.get("algorithm_config")):
        faults.append(fault("algorithm_config", config, _NEEDS_OWN_CLASS))
    settings = partial(
        Settings,
        algorithm=algorithm,
        algorithm_class=own_class,
        faults_unless_shared=tuple(unless_shared),
    )
    if faults:
        faulty = {str(detail["loc"][0]) for error in errors for detail in error.errors()}
        sound, errors = _build(algorithm, {k: v for k, v in values.items() if k not in faulty})
        rest = settings(**sound) if named and not errors else None
        raise SettingsError(*faults, rest=rest, env=sound.get("env"))
    return settings(**groups)


def algorithm_named(name: object, base: object = None) -> str:
    """The built-in algorithm of this name, or the one whose settings the user's class takes."""
    choices = f"choose from: {', '.join(ALGORITHMS)}"
    if is_code_name(name):
        if (base := str(base or _base_of(str(name))).lower()) not in ALGORITHMS:
            raise InputError(fault("base_algorithm", base, f"no such algorithm; {choices}"))
        return base
    if isinstance(name, str) and name.lower() in ALGORITHMS:
        return name.lower()
    if name is None:
        raise InputError(f"algorithm: missing; {choices}")
    if str(name).lower() in ("qrdqn", "qr_dqn", "qr-dqn"):
        choices = "QR-DQN is dqn or apex_dqn with a num_quantiles above 1"
    if str(name).lower() in ("mappo", "ippo"):
        choices = "IPPO is ppo on a PettingZoo env, and MAPPO is that with central_critic=true"
    raise InputError(fault("algorithm", name, f"no such algorithm; {choices}"))


def is_setting(key: str) -> bool:
    """Whether any algorithm takes this key."""
    return key in _NAMING_KEYS or any(
        key in _fields(name) or key in aliases_of(name) for name in ALGORITHMS
    )


def _base_of(name: str) -> object:
    with as_fault_of("algorithm", name, "cannot be imported"):
        found = find(name)
    if not hasattr(found, "base_algorithm"):
        raise InputError(fault("algorithm", name, "must subclass one of paceline.algorithms"))
    return found.base_algorithm


def _likeliest_algorithm(values: Mapping[str, Any]) -> str:
    """The algorithm that takes most of these keys, so that they can be checked without one."""

    def keys_taken(name: str) -> int:
        known, aliases = _fields(name), aliases_of(name)
        return sum(aliases.get(key, key) in known for key in values)

    return max(ALGORITHMS, key=keys_taken)


def _merge(
    sources: Sequence[Mapping[str, Any]], aliases: Mapping[str, str]
) -> tuple[dict[str, _Given], list[str]]:
    """The winning values under their own names, and any clashes."""
    given: dict[str, _Given] = {}
    faults = []
    for index, source in enumerate(sources):
        for typed, value in source.items():
            key = aliases.get(typed, typed)
            if (earlier := given.get(key)) and earlier.source == index and earlier.value != value:
                other = as_given(earlier.typed_as, earlier.value)
                faults.append(fault(typed, value, f"another name for {other}; keep one of them"))
            given[key] = _Given(value, typed, index)
        if source.get("ray_address") is not None and "launcher" not in source:
            given["launcher"] = _Given("ray", "launcher", index)
    return given, faults


def _build(
    algorithm: str, values: Mapping[str, Any]
) -> tuple[dict[str, Any], list[ValidationError]]:
    """The groups that are sound, and what is wrong with the others."""
    of_env = ATARI_DEFAULTS if is_atari(values.get("env")) else {}
    of_memory = ALGORITHMS[algorithm].with_memory if values.get("recurrent") else {}
    of_goals = {"n_step": 1} if _is_true(values.get("hindsight")) else {}
    of_games = SELF_PLAY_DEFAULTS if _is_true(values.get("self_play")) else {}
    defaults = {**ALGORITHMS[algorithm].defaults, **of_env, **of_memory, **of_goals, **of_games}
    values = {**defaults, **values}
    groups, errors = {}, []
    for name, group in groups_of(algorithm).items():
        try:
            groups[name] = group(
                **{key: values[key] for key in group.model_fields if key in values}
            )
        except ValidationError as error:
            errors.append(error)
    return groups, errors


def _is_true(switch: Any) -> bool:
    with contextlib.suppress(ValidationError):  # which its group reports
        return _SWITCH.validate_python(switch)
    return False


def _ineffective(
    conditions: Mapping[str, _Condition], chosen: Mapping[str, Any], given: Mapping[str, _Given]
) -> Iterator[str]:
    """The given keys whose conditions do not hold."""
    chosen = {"critic_hidden_sizes": None, **chosen}  # as where there is no critic
    for key, (switches, holds, _, may_change, _) in conditions.items():
        if key not in given or not chosen.keys() >= {key, *switches}:
            continue
        # One that may take effect later is kept, as when config.yaml, with every switch, is read.
        kept = may_change and (given.keys() >= set(switches) or _is_overruled(key, switches, given))
        if not kept and not holds(*(chosen[each] for each in switches)):
            yield key


def _is_overruled(key: str, switches: Sequence[str], given: Mapping[str, _Given]) -> bool:
    """Whether a later source set one of its switches, as to turn off what a preset tuned."""
    return any(given[each].source > given[key].source for each in switches if each in given)


def _fields(algorithm: str) -> dict[str, FieldInfo]:
    groups = groups_of(algorithm).values()
    return {key: info for group in groups for key, info in group.model_fields.items()}


def _chosen(groups: Mapping[str, Group]) -> dict[str, Any]:
    return {key: value for group in groups.values() for key, value in group}


def _explain(error: ValidationError, given: Mapping[str, _Given]) -> list[str]:
    lines = {}
    for detail in error.errors():
        key = str(detail["loc"][0])
        if key not in given:
            lines[key] = f"{key}: missing; it has no default"
            continue
        problem = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
        problem = problem.replace("valid tuple", "list, like [1, 2]")
        lines[key] = fault(given[key].typed_as, given[key].value, problem)
    return list(lines.values())


def _unsuited_to_simulators(chosen: Mapping[str, Any], offline: bool) -> Iterator[str]:
    if offline:
        yield fault("env", EXTERNAL, "an offline run takes no steps, so no simulator can connect")
    for key, value, why in [
        ("hindsight", True, "it needs the env's compute_reward"),
        ("reproducible", True, "simulators answer in any order"),
        ("num_workers", "auto", "simulators connect to workers of their own choice"),
    ]:
        if chosen.get(key) == value:
            yield fault(key, value, f"cannot be with env=external, since {why}")
    workers, port = chosen.get("num_workers"), chosen.get("external_port")
    if port and isinstance(workers, int) and port + workers > 1 << 16:
        yield fault("external_port", port, f"leaves no port for each of {workers} workers")


def _conflicts_with_auto(groups: dict[str, Any]) -> Iterator[str]:
    pacing, compute = map(groups.get, ("pacing", "compute"))
    reasons = {
        "with reproducible, since timing would decide the count": compute and compute.reproducible,
        "under training_intensity=free, where the learner never waits for steps": (
            pacing and pacing.training_intensity == "free"
        ),
    }
    for reason in filter(reasons.get, reasons):
        yield fault("num_workers", "auto", f"cannot be {reason}; give a number")


def _conflicts(groups: dict[str, Any]) -> Iterator[str]:
    """Faults that lie between settings. Groups with faults of their own are absent."""
    replay, shards, pacing, training = map(groups.get, ("replay", "shards", "pacing", "training"))
    launch, rollout, compute = map(groups.get, ("launch", "rollout", "compute"))
    if replay and shards and replay.replay_capacity < shards.num_replay_shards:
        yield fault("replay_capacity", replay.replay_capacity, "is less than num_replay_shards")
    if replay and replay.hindsight and replay.n_step > 1:
        problem = "cannot be with hindsight, since the later actions pursued another goal; use 1"
        yield fault("n_step", replay.n_step, problem)
    if replay and replay.hindsight and (memory := getattr(training, "recurrent", None)):
        problem = "cannot be with hindsight, as stored memory is of another goal; use frame_stack"
        yield fault("recurrent", memory, problem)
    if isinstance(training, SequenceSettings) and training.recurrent and pacing:
        # The default gives way to a smaller batch, and config.yaml repeats it.
        usual, rows = SequenceSettings.model_fields["max_seq_len"].default, pacing.update_rows
        if rows < training.max_seq_len != usual:
            problem = f"is more than train_batch_size={rows}, which counts steps and not sequences"
            yield fault("max_seq_len", training.max_seq_len, problem)
    agents, stop = map(groups.get, ("agents", "stop"))
    if agents and agents.self_play and stop and stop.stop_return is not None:
        problem = (
            "a mean return says nothing under self_play; to stop at a rate of wins, raise "
            "paceline.Stop from a callback's on_evaluation"
        )
        yield fault("stop_return", stop.stop_return, problem)
    if pacing and pacing.update_rows > pacing.train_batch_size:
        problem = f"is more than train_batch_size={pacing.train_batch_size}; lower it, or use auto"
        yield fault("minibatch_size", pacing.minibatch_size, problem)
    in_lockstep = isinstance(training, OnPolicySettings) and not training.allows_policy_lag
    if in_lockstep and pacing and pacing.max_lead_steps:
        problem = "this algorithm trains on its newest policy's steps; appo and impala run ahead"
        yield fault("max_lead_steps", pacing.max_lead_steps, problem)
    drops = isinstance(training, VtraceSettings) and training.vtrace_drop_last_ts
    if drops and rollout and rollout.rollout_fragment_length == 1:
        problem = "at rollout_fragment_length=1 it drops every step but an episode's last"
        yield fault("vtrace_drop_last_ts", True, problem)
    if compute and compute.reproducible and pacing and pacing.training_intensity == "free":
        yield fault("reproducible", True, "cannot be under training_intensity=free; give a number")
    if rollout and rollout.autoscales:
        yield from _conflicts_with_auto(groups)
    if compute and compute.num_learners > 1:
        if rollout and rollout.in_one_process:
            problem = "each needs a process of its own, so it cannot be with num_workers=0"
            yield fault("num_learners", compute.num_learners, problem)
        if pacing and pacing.update_rows < compute.num_learners:
            problem = f"is more than the {pacing.update_rows} rows of an update, which they share"
            yield fault("num_learners", compute.num_learners, problem)
    if (tls := groups.get("tls")) and tls.tls_certificate and not tls.tls_key:
        yield fault("tls_certificate", tls.tls_certificate, "needs tls_key too")
    if launch and launch.launcher == "local" and launch.ray_address is not None:
        yield fault("ray_address", launch.ray_address, "has no effect under launcher=local")
    if launch and launch.launcher == "ray":
        if rollout and rollout.in_one_process:
            yield fault("num_workers", 0, "runs in this process, so it cannot use launcher=ray")
        if compute and compute.device.startswith("cuda:"):
            yield fault("device", compute.device, "under launcher=ray, Ray picks the GPU; use cuda")
        if compute and compute.device == "cuda" and launch.learner_resources.get("GPU") == 0:
            yield fault("learner_resources", launch.learner_resources, "device=cuda needs a GPU")
