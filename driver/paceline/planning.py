"""Makes a plan, and finds the faults that show only once the env is built."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from paceline.handover import hand_over
from paceline.plan import Plan
from paceline_actors.envs import EnvSource
from paceline_core.callbacks import ON_SAMPLE_END, hooks_of
from paceline_core.columns import row_bytes
from paceline_core.errors import InputError
from paceline_core.images import IMAGE_FEATURES
from paceline_core.policy_spec import FLAT
from paceline_core.rpc import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES
from paceline_core.settings.faults import blaming, fault
from paceline_core.settings.groups import EnvSettings
from paceline_core.settings.resolve import SettingsError
from paceline_core.settings.resolved import Settings
from paceline_core.spaces import Spaces
from paceline_replay.client.protocol import PRIORITY_LAYOUT

Check = Callable[[Settings, Plan | None], list[str]]  # the plan is None if the env is at fault


def plan_from(read: Callable[[], Settings], check: Check = lambda *_: []) -> Plan:
    """Raises one `InputError`, with the faults of `read`, of the env and of `check` together."""
    try:
        return make_plan(read(), check)
    except SettingsError as error:
        try:
            if error.rest:
                make_plan(error.rest, check)
            elif error.env:
                read_spaces(error.env)
        except InputError as more:
            raise InputError(*error.faults, *more.faults) from error
        raise


def make_plan(settings: Settings, check: Check = lambda *_: []) -> Plan:
    """Builds one env to read its spaces. Raises `InputError` if the settings do not fit it."""
    hooks, faults = _callback_hooks(settings)
    try:
        spaces = read_spaces(settings.env)
    except InputError as error:
        raise InputError(*error.faults, *faults, *check(settings, None)) from error
    plan = Plan(settings, spaces, hooks)
    faults += [*_oversized_messages(plan), *_misfits(settings, spaces), *option_faults(settings)]
    try:
        plan = replace(plan, handover=hand_over(settings, plan.callbacks_with(ON_SAMPLE_END)))
    except InputError as error:
        faults += error.faults
    faults += check(settings, plan)
    if faults:
        raise InputError(*faults)
    return plan


def read_spaces(env: EnvSettings) -> Spaces:
    try:
        return EnvSource(env).spaces()
    except InputError as error:
        raise InputError(fault("env", env.env, str(error))) from error
    except (Exception, SystemExit) as error:  # the user's own code, which may do anything
        problem = f"cannot be built: {type(error).__name__}: {error}"
        if "MuJoCo is not installed" in problem:
            problem = "MuJoCo is an extra: pip install 'paceline[mujoco]'"
        for key in ("env_options", "env_config"):
            if given := getattr(env, key):
                problem = f"with {fault(key, given, problem)}"
        raise InputError(fault("env", env.env, problem)) from error


def option_faults(settings: Settings, worker_index: int = 0) -> Iterator[str]:
    """Resets one env with each set of options, so that no worker has to find them wrong."""
    trials = {"env_options": settings.env}
    if settings.evaluation.evaluation_env_options:
        trials["evaluation_env_options"] = settings.evaluation_env
    for key, env in trials.items():
        if not env.env_options:
            continue
        if not (source := EnvSource(env)).has_plain_form:
            problem = f"{env.env} has only a vector form, which resets by itself"
            yield fault(key, env.env_options, problem)
            continue
        try:
            with contextlib.closing(source.make(worker_index)) as made:
                source.reset(made, seed=0)
        except (Exception, SystemExit) as error:  # the user's own code, which may do anything
            problem = f"the env's reset fails with them: {type(error).__name__}: {error}"
            yield fault(key, env.env_options, problem)


def _callback_hooks(settings: Settings) -> tuple[dict[str, frozenset[str]], list[str]]:
    """The hooks of each callback, and the faults of those that would not do."""
    hooks, faults = {}, list[str]()
    for name in settings.observers.callbacks:
        try:
            with blaming("callbacks", name, "cannot be imported"):
                if name in hooks:
                    raise InputError("is listed twice")
                hooks[name] = hooks_of(name)
        except InputError as error:
            faults += error.faults
    return hooks, faults


def _misfits(settings: Settings, spaces: Spaces) -> Iterator[str]:
    env, training = settings.env.env, settings.training
    if misfit := training.misfit(spaces):
        yield fault("algorithm", settings.algorithm_class or settings.algorithm, f"{env}: {misfit}")
    spec = settings.policy_spec(spaces)
    if spec.filtered and not spec.filtered_leaves:
        how = "images are scaled by their bounds" if spec.images else "Discrete ones are one-hot"
        problem = f"has no effect on the observations of {env}: {how}"
        yield fault("observation_filter", training.observation_filter, problem)
    idle = training.encoder in (*IMAGE_FEATURES, FLAT)
    if idle and not spec.model_copy(update={"encoder": "nature"}).images:
        yield fault("encoder", training.encoder, f"has no effect, since {env} shows no image")
    if settings.compute.bf16_convolutions and not (spec.encoder in IMAGE_FEATURES and spec.images):
        yield fault(
            "bf16_convolutions", True, "has no effect unless a built-in encoder reads images"
        )
    if settings.compute.compile is True and (obstacle := settings.obstacle_to_capture):
        yield fault("compile", True, f"cannot be, since {obstacle}; use auto")
    if settings.rollout.whole_episodes and not EnvSource(settings.env).has_plain_form:
        problem = f"needs envs that can pause one by one, and {env} has only a vector form"
        yield fault("batch_mode", settings.rollout.batch_mode, problem)
    if config := settings.evaluation.evaluation_env_config:
        try:
            if read_spaces(settings.evaluation_env) != spaces:
                raise InputError("it changes the env's spaces")
        except InputError as error:
            yield fault("evaluation_env_config", config, str(error))


def _oversized_messages(plan: Plan) -> list[str]:
    settings, rollout = plan.settings, plan.settings.rollout
    batch_rows, steps = settings.pacing.train_batch_size, rollout.steps_per_fragment
    batch = batch_rows * row_bytes({**settings.drawn_layout(plan.spaces), **PRIORITY_LAYOUT})
    context = rollout.num_envs_per_worker * settings.context_steps
    # At worst every step ends an episode, and so brings a slice of its own.
    fragment = plan.policy_spec.fragment_schema.experience_bytes(steps + context, slices=steps)
    envs = f"num_envs_per_worker={rollout.num_envs_per_worker} envs"
    reach = {"n_step": settings.replay.n_step, "frame_stack": settings.training.frame_stack}
    messages = {
        "hidden_sizes": (
            list(settings.training.hidden_sizes),
            "set of weights",
            plan.policy_spec.weight_bytes,
        ),
        "train_batch_size": (batch_rows, "batch", batch),
        "rollout_fragment_length": (
            rollout.rollout_fragment_length,
            f"fragment of {envs}" + "".join(f" with {k}={v}" for k, v in reach.items() if v > 1),
            fragment,
        ),
    }
    if settings.saves_replay and settings.priorities.prioritized_replay:
        what = "shard's priorities, on their way to a checkpoint,"
        size = 8 * settings.shard_capacities[0]
        messages["replay_capacity"] = (settings.replay.replay_capacity, what, size)
    if settings.on_policy:
        del messages["train_batch_size"]  # a round travels as its fragments
    return [
        fault(key, value, problem)
        for key, (value, what, size) in messages.items()
        if (problem := too_large(what, size))
    ]


def too_large(what: str, size: int) -> str | None:
    limit = f"a message holds at most {MAX_MESSAGE_BYTES >> 20:,} MiB"
    return (
        f"one {what} can take {size >> 20:,} MiB, and {limit}" if size > MAX_PAYLOAD_BYTES else None
    )
