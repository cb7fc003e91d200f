"""What a shard tells the learner of a fragment."""

from collections.abc import Collection

import numpy as np

from paceline_core.fragment import REWARD, Experience, Fragment
from paceline_core.moments import Moments
from paceline_core.wire import encode_info
from paceline_protos.v1.learner_pb2 import SettleRequest


def receipt_for(
    fragment: Fragment, shard: int, rows: int, filtered: Collection[str]
) -> SettleRequest:
    """`filtered` names the leaves whose statistics the observation filter needs."""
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
        observation_moments=_moments(experience, filtered) if filtered else b"",
        episode_info=encode_info(fragment.episode_info),
    )


def _moments(experience: Experience, leaves: Collection[str]) -> bytes:
    """Of the observation that each counted step was taken from, so that none counts twice."""
    slices = experience.slices
    rows = slices.observation_rows()[slices.own_steps()]
    parts = [experience.observations[name][rows].reshape(len(rows), -1) for name in leaves]
    return Moments.of(np.concatenate(parts, axis=1, dtype=np.float64)).to_bytes()
