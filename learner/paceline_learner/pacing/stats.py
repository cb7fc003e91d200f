"""What the learner counts beside the ledger, and the status that it makes of both."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import numpy as np

from paceline_core.data.moments import Moments
from paceline_core.data.returns import ReturnSizes, RunningReturns, SliceRewards
from paceline_core.data.state import State
from paceline_core.roles.custom_numbers import MAX_KEYS, RecentMeans
from paceline_learner.pacing.ledger import Ledger
from paceline_learner.pacing.offline import OfflineLedger
from paceline_protos.v1 import learner_pb2 as pb

_TOO_MANY_KEYS = f"Only the first {MAX_KEYS} keys that workers' on_sample_end return are reported."


class Stats:
    """Adds up what receipts report: episodes, rewards, observations, and each shard's rows."""

    def __init__(
        self,
        workers: int,
        shard_capacities: Sequence[int],
        window: int,
        info_keys: Sequence[str] = (),
        discounted: RunningReturns | None = None,
        agents: int = 1,
        self_play: bool = False,
    ) -> None:
        self.agents = agents
        self.worker_steps = [0] * workers
        self.shard_rows = [0] * len(shard_capacities)  # since the shards started
        self.shard_fragments = [0] * len(shard_capacities)  # likewise, but for refilled ones
        self.fragments = 0
        self.episodes = 0
        self.reward_sum = 0.0
        self.moments: Moments | None = None  # replaced and never changed, so any thread may read it
        self.discounted = discounted  # if the algorithm scales rewards by them
        self._capacities = shard_capacities
        self._returns: deque[float] = deque(maxlen=window)
        self._lengths: deque[float] = deque(maxlen=window)
        self._info = {key: deque[float](maxlen=window) for key in info_keys}
        self.custom = RecentMeans(window)  # not saved, since a resume may have other callbacks
        self._outcomes = deque[int](maxlen=window) if self_play else None

    def add(self, worker: int, receipt: pb.SettleRequest) -> None:
        self.worker_steps[worker] += receipt.steps
        self.shard_rows[receipt.shard] += receipt.rows
        self.shard_fragments[receipt.shard] += 1
        self.fragments += 1
        self.reward_sum += receipt.reward_sum
        if returns := receipt.episode_returns[:]:  # a list is far faster to go through
            self.episodes += len(returns)
            self._returns.extend(returns)
            self._lengths.extend(receipt.episode_lengths[:])
        for info in receipt.episode_info[:]:
            if info.key in self._info:
                self._info[info.key].extend(info.values)
        if receipt.custom:
            self.custom.add(receipt.custom)
        if self._outcomes is not None:
            self._outcomes.extend(receipt.outcomes)
        if data := receipt.observation_moments:
            new = Moments.from_bytes(receipt.steps, data)
            self.moments = new if self.moments is None else self.moments.merged(new)
        if self.discounted and receipt.steps:
            slices = (SliceRewards(s.episode_id, s.values, s.ends_episode) for s in receipt.rewards)
            self.discounted.add(slices)

    def admit(self, worker: int) -> None:
        self.worker_steps += [0] * (worker + 1 - len(self.worker_steps))

    @property
    def shard_sizes(self) -> list[int]:
        return list(map(min, self.shard_rows, self._capacities))

    @property
    def return_mean(self) -> float | None:
        return _mean(self._returns)

    @property
    def length_mean(self) -> float | None:
        return _mean(self._lengths)

    @property
    def info_means(self) -> dict[str, float]:
        """NaN for a key that no episode has given."""
        means = {key: _mean(values) for key, values in self._info.items()}
        return {key: math.nan if mean is None else mean for key, mean in means.items()}

    @property
    def has_full_window(self) -> bool:
        return len(self._returns) == self._returns.maxlen

    @property
    def against_pool(self) -> pb.Outcomes | None:
        if (games := self._outcomes) is None:
            return None
        return pb.Outcomes(wins=games.count(1), draws=games.count(0), losses=games.count(-1))

    def state(self) -> State:
        sizes = self.discounted.sizes if self.discounted else None
        return ({"return_sizes": asdict(sizes)} if sizes else {}) | {
            "worker_steps": list(self.worker_steps),
            "fragments": self.fragments,
            "episodes": self.episodes,
            "reward_sum": self.reward_sum,
            "moments": moments_state(self.moments),
            "returns": np.array(self._returns, np.float64),
            "lengths": np.array(self._lengths, np.int64),
            "info": [(key, np.array(values, np.float64)) for key, values in self._info.items()],
            "replay_size": sum(self.shard_sizes),
            "outcomes": list(self._outcomes or ()),
        }

    def restore(self, state: State, shard_rows: Sequence[int]) -> None:
        """Workers that the run no longer has keep their counts."""
        self.worker_steps[: len(state["worker_steps"])] = state["worker_steps"]
        self.shard_rows = list(shard_rows)
        self.fragments, self.episodes = state["fragments"], state["episodes"]
        self.reward_sum = state["reward_sum"]
        self.moments = Moments.from_state(state["moments"])
        if self.discounted:
            self.discounted.sizes = ReturnSizes.from_state(state.get("return_sizes"))
        self._returns.extend(state["returns"].tolist())
        self._lengths.extend(state["lengths"].tolist())
        if self._outcomes is not None:
            self._outcomes.extend(state["outcomes"])
        for key, values in state["info"]:
            if key in self._info:
                self._info[key].extend(values.tolist())


def reached(policies: Iterable[Stats], stop_return: float) -> bool:
    """By the mean over agents. Only full windows count, or one lucky episode could end the run."""
    total = 0.0
    for stats in policies:
        if (mean := stats.return_mean) is None or not stats.has_full_window:
            return False
        total += stats.agents * (mean - stop_return)
    return total >= 0


def _mean(values: deque[float]) -> float | None:
    return sum(values) / len(values) if values else None


def moments_state(moments: Moments | None) -> State | None:
    if moments is None:
        return None
    return {"count": moments.count, "mean": moments.mean, "variance": moments.variance}


def status_of(ledger: Ledger, stats: Stats, end_reason: str) -> pb.Status:
    """The numbers of both, as the driver gets them."""
    target = ledger.terms.intensity
    rounds, sizes = ledger.rounds, stats.shard_sizes
    if rounds:
        sizes = [rounds.waiting_steps[shard] for shard in range(len(sizes))]
    return pb.Status(
        end_reason=end_reason,
        steps_sampled=ledger.steps_sampled,
        steps_trained=ledger.steps_trained,
        updates=ledger.updates,
        updates_skipped=ledger.updates_skipped,
        training_intensity=ledger.achieved_intensity,
        target_intensity=None if target is None else float(target),
        training_rounds=rounds.finished if rounds else 0,
        policy_lag_bound=rounds.lag_bound if rounds else None,
        credit_rows=float(ledger.unspent_rows),
        rows_earned=float(ledger.earned),
        total_steps=ledger.terms.total_steps,
        offline=isinstance(ledger, OfflineLedger),
        total_updates=ledger.terms.total_updates,
        fragments=stats.fragments,
        episodes=stats.episodes,
        episode_return_mean=stats.return_mean,
        episode_length_mean=stats.length_mean,
        info_means=stats.info_means,
        custom_means=stats.custom.means(),
        against_pool=stats.against_pool,
        notices=[_TOO_MANY_KEYS] if stats.custom.has_overflowed else [],
        reward_sum=stats.reward_sum,
        worker_steps=stats.worker_steps,
        shard_sizes=sizes,
        waits=pb.Waits(**vars(ledger.waits)),
        recent_waits=pb.Waits(**vars(ledger.recent_waits)),
        bottleneck=ledger.bottleneck or "",
    )
