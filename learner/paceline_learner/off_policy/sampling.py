"""Chooses how rows are drawn from replay: as steps, with hindsight, or as sequences."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.goals import Goals
from paceline_replay.client.hindsight import GoalRules, HindsightSampler
from paceline_replay.client.samplers import Sampler, StepSampler
from paceline_replay.client.sequences import SequenceSampler


class GoalEnv(GoalRules, Protocol):
    """The env that the learner keeps under `hindsight`, only to ask it about goals."""

    def return_at_goal(self, gamma: float) -> float: ...

    def use_options(self, options: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...


def sampler_for(
    settings: Settings, spec: PolicySpec, goal_env: GoalRules | None, rng: np.random.Generator
) -> Sampler:
    replay, training = settings.replay, settings.training
    if settings.sequences:
        length, burn_in = settings.sequences
        return SequenceSampler(spec.stored_schema, length, burn_in, replay.n_step, spec.frame_stack)
    layout = settings.drawn_layout(spec.spaces)
    if goal_env is None:
        return StepSampler(layout)
    return HindsightSampler(
        layout,
        Goals.of(spec.spaces.observation).stand_ins,
        goal_env,
        replay.hindsight_ratio,
        training.gamma,
        training.clip_rewards,
        spec.frame_stack,
        rng,
    )
