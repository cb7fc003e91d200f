"""A multi-agent run's status, from those of its policies."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from paceline_protos.v1.learner_pb2 import Outcomes, PolicyLag, Status

_SUMMED = (
    *("steps_sampled", "steps_trained", "updates", "updates_skipped", "updates_not_finite"),
    *("credit_rows", "rows_earned", "episodes", "reward_sum", "training_rounds"),
    "priorities_refused",
)
_OF_EPISODES = ("episode_return_mean", "episode_length_mean")
_LARGEST = ("policy_lag_bound", "policy_lag_updates")


def total_status(policies: Mapping[str, Status], agents: Sequence[int]) -> Status:
    """Counts are summed, and means weigh each policy by its `agents`. Only one has losses."""
    each = list(policies.values())
    total = Status()
    total.CopyFrom(each[0])  # for what is the run's, such as its waits
    if len(each) > 1:
        _combine(total, each, agents)
    for name, own in policies.items():
        total.policies.add(policy=name).MergeFrom(own)
    return total


def _combine(total: Status, each: Sequence[Status], agents: Sequence[int]) -> None:
    total.ClearField("losses")
    total.compiled = all(own.compiled for own in each)
    total.worker_steps[:] = np.sum([own.worker_steps for own in each], axis=0)
    total.shard_sizes[:] = np.sum([own.shard_sizes for own in each], axis=0)
    for field in _SUMMED:
        setattr(total, field, sum(getattr(own, field) for own in each))
    for field in _LARGEST:
        if given := [value for value in _values(each, field) if not math.isnan(value)]:
            setattr(total, field, max(given))
    steps = [own.steps_sampled for own in each]
    for field, weights in {
        "training_intensity": steps,
        **dict.fromkeys(_OF_EPISODES, agents),
    }.items():
        if not math.isnan(mean := _mean(_values(each, field), weights)):
            setattr(total, field, mean)
    for field in ("info_means", "custom_means"):
        means = [getattr(own, field) for own in each]
        for key in set().union(*means):
            getattr(total, field)[key] = _mean((own.get(key, math.nan) for own in means), agents)
    if lags := [own.policy_lag for own in each if own.HasField("policy_lag")]:
        mean, most = sum(lag.mean for lag in lags) / len(lags), max(lag.max for lag in lags)
        total.policy_lag.CopyFrom(PolicyLag(mean=mean, max=most))
    if total.HasField("against_pool"):
        games = [own.against_pool for own in each]
        wins, draws, losses = np.sum([(g.wins, g.draws, g.losses) for g in games], axis=0)
        total.against_pool.CopyFrom(Outcomes(wins=wins, draws=draws, losses=losses))


def _values(each: Sequence[Status], field: str) -> list[float]:
    """NaN where it is unset."""
    return [getattr(own, field) if own.HasField(field) else math.nan for own in each]  # type: ignore[arg-type]


def _mean(values: Iterable[float], weights: Sequence[int]) -> float:
    """Of those that are not NaN."""
    known = [(v, weight) for v, weight in zip(values, weights, strict=True) if not math.isnan(v)]
    total = sum(weight for _, weight in known)
    return sum(value * weight for value, weight in known) / total if total else math.nan
