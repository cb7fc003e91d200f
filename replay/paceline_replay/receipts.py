"""What a shard tells the learner of a fragment."""

import numpy as np

from paceline_core.fragment import REWARD, Experience, Fragment
from paceline_core.moments import Moments
from paceline_core.spaces import OBS
from paceline_protos.v1.learner_pb2 import SettleRequest


def receipt_for(fragment: Fragment, shard: int, rows: int, with_moments: bool) -> SettleRequest:
    experience = fragment.experience
    slices = experience.slices
    ended = np.flatnonzero(slices.ending)
    return SettleRequest(
        serial=fragment.serial,
        shard=shard,
        steps=experience.num_steps,
        rows=rows,
        reward_sum=experience.steps[REWARD][slices.own_steps()].sum(),
        episode_returns=slices.episode_return[ended].tolist(),
        episode_lengths=(slices.first_step + slices.length)[ended].tolist(),
        observation_moments=_moments(experience) if with_moments else b"",
    )


def _moments(experience: Experience) -> bytes:
    """Of the observation that each counted step was taken from, so that none counts twice."""
    slices = experience.slices
    acted_on = experience.observations[OBS][slices.observation_rows()[slices.own_steps()]]
    return Moments.of(acted_on.reshape(len(acted_on), -1)).to_bytes()
