"""What settings mean for a given env, worked out before any role starts."""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

from paceline_actors.envs import EnvSource
from paceline_core.columns import row_bytes
from paceline_core.errors import InputError
from paceline_core.fragment import SLICE_LAYOUT, Schema
from paceline_core.rpc import MAX_MESSAGE_BYTES
from paceline_core.settings.resolve import Settings, fault
from paceline_core.spaces import Spaces
from paceline_replay.sizing import expected_bytes

_MESSAGE_HEADROOM = 1 << 16


@dataclass(frozen=True)
class Plan:
    settings: Settings
    spaces: Spaces

    @property
    def updates_per_step(self) -> Fraction | None:
        intensity = self.settings.intensity
        return intensity and intensity / self.settings.pacing.train_batch_size

    @property
    def updates_per_round(self) -> Fraction | None:
        per_step = self.updates_per_step
        return per_step and per_step * self.settings.rollout.steps_per_round

    @property
    def total_steps_sampled(self) -> int | None:
        """`total_steps`, rounded up to whole fragments."""
        total, fragment = self.settings.stop.total_steps, self.settings.rollout.steps_per_fragment
        return total and math.ceil(Fraction(total, fragment)) * fragment

    @property
    def total_updates(self) -> int | None:
        sampled, per_step = self.total_steps_sampled, self.updates_per_step
        if sampled is None or per_step is None:
            return None
        warmup = self.settings.pacing.num_steps_sampled_before_learning_starts
        return math.floor(per_step * max(0, sampled - warmup))

    @property
    def replay_bytes(self) -> int:
        schema, length = Schema.of(self.spaces), self.settings.rollout.rollout_fragment_length
        capacities = self.settings.replay.shard_capacities
        return sum(expected_bytes(schema, capacity, length) for capacity in capacities)

    def figures(self) -> dict[str, Any]:
        """What `paceline plan --json` prints."""
        figures = {
            "steps_per_round": self.settings.rollout.steps_per_round,
            "natural_intensity": self.settings.natural_intensity,
            "training_intensity": self.settings.intensity,
            "updates_per_round": self.updates_per_round,
            "updates_per_step": self.updates_per_step,
            "max_lead_steps": self.settings.intensity and self.settings.lead_steps,
            "total_steps_sampled": self.total_steps_sampled,
            "total_updates": self.total_updates,
            "replay_bytes": self.replay_bytes,
        }
        return {name: _as_json(value) for name, value in figures.items()}


def make_plan(settings: Settings) -> Plan:
    """Builds one env to read its spaces. Raises `InputError` if the settings do not fit it."""
    spaces = read_spaces(settings)
    faults = _oversized_messages(settings, spaces)
    if misfit := settings.training.misfit(spaces):
        faults.append(fault("algorithm", settings.algorithm, f"{settings.env.env}: {misfit}"))
    if faults:
        raise InputError(*faults)
    return Plan(settings, spaces)


def read_spaces(settings: Settings) -> Spaces:
    env = settings.env
    try:
        return EnvSource(env).spaces()
    except InputError as error:
        raise InputError(fault("env", env.env, str(error))) from error
    except (Exception, SystemExit) as error:  # the user's own code, which may do anything
        problem = f"cannot be built: {type(error).__name__}: {error}"
        if env.env_config:
            problem = f"with {fault('env_config', env.env_config, problem)}"
        raise InputError(fault("env", env.env, problem)) from error


def _oversized_messages(settings: Settings, spaces: Spaces) -> list[str]:
    rollout, schema, hidden = settings.rollout, Schema.of(spaces), settings.training.hidden_sizes
    layers = pairwise([spaces.observation.size, *hidden, 2 * spaces.action.size])
    weights = 4 * sum((inputs + 1) * outputs for inputs, outputs in layers)
    # At worst every step ends an episode, and so brings a second observation and a slice.
    step = 2 * row_bytes(schema.observations) + row_bytes(schema.steps) + row_bytes(SLICE_LAYOUT)
    batch_rows = settings.pacing.train_batch_size
    messages = {
        "hidden_sizes": (list(hidden), "set of weights", weights),
        "train_batch_size": (batch_rows, "batch", batch_rows * row_bytes(schema.transitions)),
        "rollout_fragment_length": (
            rollout.rollout_fragment_length,
            f"fragment of num_envs_per_worker={rollout.num_envs_per_worker} envs",
            rollout.steps_per_fragment * step,
        ),
    }
    limit = f"a message holds at most {MAX_MESSAGE_BYTES >> 20:,} MiB"
    return [
        fault(key, value, f"one {what} can take {size >> 20:,} MiB, and {limit}")
        for key, (value, what, size) in messages.items()
        if size + _MESSAGE_HEADROOM > MAX_MESSAGE_BYTES
    ]


def _as_json(value: Any) -> Any:
    if not isinstance(value, Fraction):
        return value
    return value.numerator if value.denominator == 1 else float(value)
