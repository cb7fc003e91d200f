"""Real fragments of Paceline's, made without a run."""

import numpy as np

from paceline.planning.plan import Plan
from paceline_actors.collector import RolloutBuffer
from paceline_actors.envs.batch import open_envs
from paceline_actors.envs.source import EnvSource
from paceline_core.data.fragment import Experience


def random_steps(plan: Plan, envs: int, length: int) -> Experience:
    spaces, rng = plan.spaces, np.random.default_rng(0)
    batch = open_envs(EnvSource(plan.settings.env), spaces, range(envs))
    rollout_buffer = RolloutBuffer(
        plan.policy_spec.stored_schema,
        batch.reset(range(envs)),
        length,
        context=0,
        first_episode_id=0,
    )
    while not rollout_buffer.full:
        rollout_buffer.record_actions(actions := {"action": spaces.action_leaf.uniform(rng, envs)})
        rollout_buffer.record_result(batch.step(actions))
    return rollout_buffer.cut()
