"""Makes a plan, and finds the faults that show only once the env is built or the dataset read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium

from paceline.datasets.dataset import open_dataset
from paceline.datasets.minari_reader import PREFIX
from paceline.planning.agents import agents_of, unsuited_to_agents, unsuited_to_one_agent
from paceline.planning.code.location import preserving_cwd
from paceline.planning.code.packed import pack_for_roles
from paceline.planning.opponent import opponent_faults
from paceline.planning.plan import Plan
from paceline.planning.probing import EnvProperties, Probe
from paceline.storage.run_directory import RunDirectory
from paceline_actors.simulators.server import MOST_SIMULATORS
from paceline_core.errors import InputError, as_fault_of, fault
from paceline_core.policy.spec import FLAT
from paceline_core.roles.callbacks import ON_EPISODE_END, ON_SAMPLE_END, hooks_of
from paceline_core.rpc.transport import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES
from paceline_core.settings.groups import RolloutSettings
from paceline_core.settings.resolve import SettingsError
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.columns import row_bytes
from paceline_core.spaces.images import IMAGE_FEATURES
from paceline_core.user_code import cannot_be_imported
from paceline_replay.client.sequences import SequenceSampler
from paceline_replay.client.shards import PRIORITY_LAYOUT

Check = Callable[[Settings, Plan | None], list[str]]  # the plan is None if the env is at fault

_MOST_QUANTILE_PAIRS = 100_000_000  # which take over 1 GiB


def plan_from(
    read: Callable[[], Settings],
    check: Check = lambda *_: [],
    steps: bool = False,
    run: RunDirectory | None = None,
) -> Plan:
    """Raises one `InputError`, with the faults of `read`, of the env and of `check` together."""
    try:
        settings = read()
    except SettingsError as error:
        invalid = error
    else:
        return make_plan(settings, check, steps, run)
    try:
        if invalid.rest:
            make_plan(invalid.rest, check, steps, run)
        elif invalid.env and invalid.env.env and not invalid.env.is_external:
            with preserving_cwd():
                is_local = any(map(cannot_be_imported, invalid.env.code_names))
                Probe(apart=not is_local).properties_of(invalid.env)
    except InputError as more:
        raise InputError(*invalid.faults, *more.faults) from invalid
    raise invalid


@preserving_cwd()
def make_plan(
    settings: Settings,
    check: Check = lambda *_: [],
    steps: bool = False,
    run: RunDirectory | None = None,
) -> Plan:
    """Builds one env, and with `steps` steps it. Raises `InputError` if the settings do not fit.

    `run` is the directory of a run that goes on.
    """
    hooks, faults = _callback_hooks(settings)
    count = min(2, settings.rollout.num_envs_per_worker)
    probe = replace(probe_for(settings), steps=steps, count=count)
    try:
        for_training = replace(
            probe, hindsight=settings.replay.hindsight, state=settings.has_central_critic
        )
        has_env = settings.env.env and not settings.env.is_external
        env = for_training.properties_of(settings.env) if has_env else None
        plan = _first_plan(settings, hooks, env, run)
    except InputError as error:
        raise InputError(*error.faults, *faults, *check(settings, None)) from error
    faults += [
        *(unsuited_to_agents if plan.agents else unsuited_to_one_agent)(settings),
        *(_faults_without_spaces(settings) if plan.awaits_spaces else _faults_with_spaces(plan)),
        *_conflicts(plan),
        *evaluation_faults(plan, probe),
    ]
    try:
        plan = replace(
            plan, packed_code=pack_for_roles(settings, plan.callbacks_with(ON_SAMPLE_END))
        )
    except InputError as error:
        faults += error.faults
    faults = faults or opponent_faults(plan, probe)
    faults += check(settings, None if plan.awaits_spaces else plan)
    if faults:
        raise InputError(*faults)
    return plan


def with_spaces(plan: Plan, spaces: Spaces, check: Check) -> Plan:
    """Completes a plan that `awaits_spaces`. Raises `InputError` if they do not suit it."""
    plan = replace(plan, spaces=spaces, env=replace(plan.env, spaces=spaces), awaits_spaces=False)
    if faults := _faults_with_spaces(plan) or check(plan.settings, plan):
        raise InputError(*faults)
    return plan


def _faults_without_spaces(settings: Settings) -> Iterator[str]:
    """Those that need not wait for a simulator, which could do nothing about them."""
    yield from settings.faults_unless_shared
    files = [("demonstrations", each) for each in settings.replay.demonstrations]
    for key, path in [("init_from", settings.origin.init_from), *files]:
        if path and not (path.startswith(PREFIX) or Path(path).expanduser().exists()):
            yield fault(key, path, "no such file or directory")


def _faults_with_spaces(plan: Plan) -> list[str]:
    return [
        *_oversized(plan),
        *plan.faults_of_each(_incompatibilities),
        *plan.faults_of_all(_unused_settings),
    ]


def _first_plan(
    settings: Settings,
    hooks: Mapping[str, frozenset[str]],
    env: EnvProperties | None,
    run: RunDirectory | None,
) -> Plan:
    """Finds the spaces. A dataset is read only if the run has no checkpoint that holds it."""
    dataset, steps, episodes, awaits_spaces = None, 0, 0, False
    if agents := agents_of(settings, env.cast if env else None):
        spaces = next(iter(agents.policies.values()))
    elif env and settings.dataset is None:
        spaces = env.spaces
    elif saved := run and run.checkpoints.newest_info():
        spaces = Spaces.model_validate_json(saved.spaces)
        if settings.dataset:
            steps, episodes = sum(saved.status.shard_sizes), saved.dataset_episodes
    elif settings.dataset is None:
        any_space = gymnasium.spaces.Discrete(2)
        spaces, awaits_spaces = Spaces.of(any_space, any_space), True
    else:
        dataset = open_dataset(settings.dataset, env.spaces if env else None)
        spaces, steps, episodes = dataset.spaces, dataset.num_steps, dataset.num_episodes
    env = env or EnvProperties(spaces, False, False, False, {}, None)  # which rules nothing out
    return Plan(
        settings,
        spaces,
        hooks,
        env,
        dataset=dataset,
        dataset_steps=steps,
        dataset_episodes=episodes,
        agents=agents,
        awaits_spaces=awaits_spaces,
    )


def probe_for(settings: Settings) -> Probe:
    return Probe(apart=not settings.rollout.in_one_process, timeout_s=settings.env_timeout_s)


def evaluation_faults(plan: Plan, probe: Probe) -> list[str]:
    """The faults of the env that evaluation builds, if that differs from the workers'."""
    if (env := plan.settings.evaluation_env) == plan.settings.env:
        return []
    try:
        facts = probe.properties_of(env, "evaluation_env_options")
        if change := facts.why_incompatible(plan.agents or plan.spaces):
            what = "agents or spaces" if plan.agents else "spaces"
            raise InputError(f"it changes the env's {what}: {change}")
        if facts.spaces.marks_lost_lives and not plan.spaces.marks_lost_lives:
            raise InputError("terminal_on_life_loss has no effect, as evaluation plays whole games")
    except InputError as error:
        config = plan.settings.evaluation.evaluation_env_config
        return [fault("evaluation_env_config", config, str(error)) if config else str(error)]
    return []


def _callback_hooks(settings: Settings) -> tuple[dict[str, frozenset[str]], list[str]]:
    """The hooks of each callback, and the faults of those that would not do."""
    hooks, faults = {}, list[str]()
    for name in settings.observers.callbacks:
        try:
            with as_fault_of("callbacks", name, "cannot be imported"):
                if name in hooks:
                    raise InputError("is listed twice")
                hooks[name] = own = hooks_of(name)
                if settings.dataset and (idle := sorted(own & {ON_EPISODE_END, ON_SAMPLE_END})):
                    raise InputError(
                        f"its {' and '.join(idle)} would never be called, since "
                        f"{settings.algorithm} takes no steps; use on_report or on_evaluation"
                    )
        except InputError as error:
            faults += error.faults
    return hooks, faults


def _incompatibilities(plan: Plan) -> Iterator[str]:
    if reason := plan.settings.training.why_incompatible(plan.spaces):
        yield _algorithm_fault(plan, reason)


def _algorithm_fault(plan: Plan, reason: str) -> str:
    name = plan.settings.algorithm_class or plan.settings.algorithm
    return fault("algorithm", name, f"{plan.origin_of_spaces}: {reason}")


def _unused_settings(plan: Plan) -> Iterator[str]:
    """Those that have no effect on this one policy."""
    settings, spaces = plan.settings, plan.spaces
    env, training = plan.origin_of_spaces, settings.training
    if len(spaces.agents) < 2:
        yield from settings.faults_unless_shared
    if reason := training.why_unused(spaces):
        yield _algorithm_fault(plan, reason)
    spec = settings.policy_spec(spaces)
    if spec.filtered and not spec.filtered_leaves:
        how = "images are scaled by their bounds" if spec.images else "Discrete ones are one-hot"
        problem = f"has no effect on the observations of {env}: {how}"
        yield fault("observation_filter", training.observation_filter, problem)
    for_images = training.encoder in (*IMAGE_FEATURES, FLAT)
    if for_images and not spec.model_copy(update={"encoder": "nature"}).images:
        yield fault("encoder", training.encoder, f"has no effect, since {env} shows no image")
    if settings.compute.bf16_convolutions and not (spec.encoder in IMAGE_FEATURES and spec.images):
        problem = "has no effect unless a built-in encoder reads images"
        yield fault("bf16_convolutions", True, problem)


def _conflicts(plan: Plan) -> Iterator[str]:
    settings = plan.settings
    if 0 < plan.dataset_steps < (shards := settings.shards.num_replay_shards):
        problem = f"is more than the dataset's {plan.dataset_steps:,} steps"
        yield fault("num_replay_shards", shards, problem)
    if settings.compute.compile is True and (obstacle := settings.why_not_capturable):
        yield fault("compile", True, f"cannot be, since {obstacle}; use auto")


def _oversized(plan: Plan) -> Iterator[str]:
    check = partial(_oversized_parts, rollout=plan.settings.rollout, agents=plan.agent_count)
    yield from (alone := list(plan.faults_of_each(check)))
    if alone or not plan.agents:
        return
    size, chosen = (
        sum(spec.weight_bytes for spec in plan.policy_specs.values()),
        plan.settings.agents,
    )
    pool = chosen.self_play_pool_size * chosen.self_play  # which a new worker gets with a permit
    if problem := too_large("set of all policies' weights", size * (1 + bool(pool))):
        yield fault("hidden_sizes", list(plan.policy_spec.hidden_sizes), problem)
    elif problem := too_large("pool of snapshots", size * (1 + pool)):
        most = MAX_PAYLOAD_BYTES // size - 1
        yield fault("self_play_pool_size", pool, f"{problem}; use {most:,} or fewer")


def _oversized_parts(plan: Plan, rollout: RolloutSettings, agents: int) -> Iterator[str]:
    """`rollout` and `agents` are the whole run's, since one policy may fill a fragment alone."""
    for key, value, what, size in _largest_messages(plan, rollout, agents):
        if problem := too_large(what, size):
            yield fault(key, value, problem)
    if layers := plan.policy_spec.critic_hidden_sizes:  # held to the limit that a policy is
        alone = plan.policy_spec.model_copy(update={"hidden_sizes": layers, "critics": 0})
        if (size := alone.weight_bytes) > MAX_PAYLOAD_BYTES:
            limit = f"a network may take {MAX_MESSAGE_BYTES >> 20:,} MiB"
            problem = f"one critic would take over {size >> 20:,} MiB, and {limit}"
            given = plan.settings.flat()
            key = (
                "hidden_sizes" if given["critic_hidden_sizes"] == "auto" else "critic_hidden_sizes"
            )
            yield fault(key, given[key], problem)
    rows, quantiles = plan.settings.pacing.train_batch_size, plan.policy_spec.num_quantiles
    if (pairs := rows * quantiles**2) > _MOST_QUANTILE_PAIRS and quantiles > 1:
        problem = (
            f"with train_batch_size={rows:,}, the loss would compare {pairs:,} pairs of quantiles "
            f"in each update, and takes {_MOST_QUANTILE_PAIRS:,} at most; lower one of the two"
        )
        yield fault("num_quantiles", quantiles, problem)


def _largest_messages(
    plan: Plan, rollout: RolloutSettings, agents: int
) -> Iterator[tuple[str, object, str, int]]:
    """For each kind: the setting that decides its size, that setting's value, its name, bytes."""
    settings, spec = plan.settings, plan.policy_spec
    what = "set of weights" + ", with the critics," * bool(spec.critics)
    what += f" with num_quantiles={spec.num_quantiles}" * (spec.num_quantiles > 1)
    what += f" with recurrent_size={spec.recurrent_size}" * bool(spec.recurrent)
    yield "hidden_sizes", list(spec.hidden_sizes), what, spec.weight_bytes
    if not settings.on_policy:  # a round travels as its fragments
        rows = settings.pacing.train_batch_size
        what, layout = "batch", settings.drawn_layout(plan.spaces)
        size = rows * row_bytes({**layout, **PRIORITY_LAYOUT})
        if settings.sequences:
            (length, burn_in), n_step = settings.sequences, settings.replay.n_step
            sampler = SequenceSampler(spec.stored_schema, length, burn_in, n_step, spec.frame_stack)
            what += f" with max_seq_len={length}, burn_in={burn_in} and n_step={n_step}"
            size = -(-rows // length) * sampler.bytes_per_draw
        yield "train_batch_size", rows, what, size

    if settings.saves_replay and settings.priorities.prioritized_replay:
        what = "shard's priorities, on their way to a checkpoint,"
        size = 8 * settings.shard_capacities[0]
        yield "replay_capacity", settings.replay.replay_capacity, what, size
    if not rollout.worker_count:
        return

    steps, envs = rollout.steps_per_fragment * agents, rollout.num_envs_per_worker
    # At worst every step ends an episode, and so brings a slice of its own.
    episodes = min(steps, MOST_SIMULATORS) if settings.env.is_external else envs * agents
    context = episodes * settings.context_steps
    size = spec.fragment_schema.experience_bytes(steps + context, steps)
    reach = {"n_step": settings.replay.n_step, "frame_stack": settings.training.frame_stack}
    what = f"fragment of num_envs_per_worker={envs} envs" + f" of {agents} agents" * (agents > 1)
    what += "".join(f" with {key}={value}" for key, value in reach.items() if value > 1)
    yield "rollout_fragment_length", rollout.rollout_fragment_length, what, size


def too_large(what: str, size: int) -> str | None:
    if size <= MAX_PAYLOAD_BYTES:
        return None
    limit = f"a message holds at most {MAX_MESSAGE_BYTES >> 20:,} MiB"
    return f"one {what} can take {size >> 20:,} MiB, and {limit}"
