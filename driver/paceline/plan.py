"""What settings mean for a given env, worked out before any role starts."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from paceline.handover import Handover, hand_over
from paceline_actors.envs import EnvSource
from paceline_core.callbacks import ON_EPISODE_END, ON_SAMPLE_END, hooks_of
from paceline_core.columns import row_bytes
from paceline_core.errors import InputError
from paceline_core.fragment import Schema
from paceline_core.images import IMAGE_FEATURES
from paceline_core.policy_spec import FLAT, PolicySpec
from paceline_core.rpc import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES
from paceline_core.settings.faults import blaming, fault
from paceline_core.settings.groups import EnvSettings
from paceline_core.settings.resolve import SettingsError
from paceline_core.settings.resolved import Settings
from paceline_core.spaces import Spaces
from paceline_replay.client.protocol import PRIORITY_LAYOUT
from paceline_replay.sizing import PRIORITY_BYTES_PER_ROW, expected_bytes, expected_slots
from paceline_replay.windows import Horizon


@dataclass(frozen=True)
class Plan:
    settings: Settings
    spaces: Spaces
    hooks: Mapping[str, frozenset[str]]  # by the name of each callback
    handover: Handover = field(default_factory=Handover)

    def callbacks_with(self, *hooks: str) -> list[str]:
        """The callbacks that have any of these hooks."""
        return [name for name, own in self.hooks.items() if own.intersection(hooks)]

    @property
    def feeds_driver(self) -> bool:
        """Whether shards pass counted fragments on."""
        return self.settings.logs_fragments or bool(self.callbacks_with(ON_EPISODE_END))

    @property
    def policy_spec(self) -> PolicySpec:
        return self.settings.policy_spec(self.spaces)

    @property
    def updates_per_step(self) -> Fraction | None:
        intensity = self.settings.intensity
        return intensity and intensity / self.settings.pacing.update_rows

    @property
    def updates_per_round(self) -> Fraction | None:
        per_step = self.updates_per_step
        return per_step and per_step * self.settings.rollout.steps_per_round

    @property
    def total_steps_sampled(self) -> int | None:
        """`total_steps`, rounded up to whole fragments."""
        total = self.settings.stop.total_steps
        return total and self.settings.rollout.in_fragments(total)

    @property
    def total_updates(self) -> int | None:
        sampled, per_step = self.total_steps_sampled, self.updates_per_step
        if sampled is None or per_step is None:
            return None
        return math.floor(per_step * max(0, sampled - self.settings.pacing.warmup_steps))

    @property
    def most_untrained_steps(self) -> int:
        """On-policy, how many steps may be permitted, waiting or in training at one time."""
        settings = self.settings
        return settings.rollout.in_fragments(settings.pacing.train_batch_size + settings.lead_steps)

    @property
    def replay_bytes(self) -> int:
        settings = self.settings
        if settings.on_policy:
            steps = self.most_untrained_steps
            slices = steps // settings.rollout.rollout_fragment_length
            rows = steps + slices * settings.context_steps
            return self.policy_spec.fragment_schema.experience_bytes(rows, slices)
        schema, capacities = Schema.of(self.spaces), settings.shard_capacities
        stores = [expected_bytes(schema, each, self.slots(each)) for each in capacities]
        prioritized = sum(capacities) * settings.priorities.prioritized_replay
        return sum(stores) + prioritized * PRIORITY_BYTES_PER_ROW

    @property
    def horizon(self) -> Horizon:
        n_step, training = self.settings.replay.n_step, self.settings.training
        return Horizon(n_step, training.gamma, training.frame_stack, training.clip_rewards)

    def slots(self, capacity: int) -> int:
        """What a shard of that capacity starts with."""
        length = self.settings.rollout.rollout_fragment_length
        return expected_slots(capacity, length, self.settings.context_steps)

    def figures(self) -> dict[str, Any]:
        """What `paceline plan --json` prints."""
        figures = {
            "steps_per_round": self.settings.rollout.steps_per_round,
            "natural_intensity": self.settings.natural_intensity,
            "training_intensity": self.settings.intensity,
            "updates_per_round": self.updates_per_round,
            "updates_per_step": self.updates_per_step,
            "max_lead_steps": self.settings.intensity and self.settings.lead_steps,
            "steps_per_training_round": self.settings.steps_per_training_round,
            "policy_lag_bound": self.settings.lag_bound,
            "total_steps_sampled": self.total_steps_sampled,
            "total_updates": self.total_updates,
            "replay_bytes": self.replay_bytes,
        }
        return {name: _as_json(value) for name, value in figures.items()}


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


def _as_json(value: Any) -> Any:
    if not isinstance(value, Fraction):
        return value
    return value.numerator if value.denominator == 1 else float(value)
