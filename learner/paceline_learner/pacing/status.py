"""The ledger's and the stats's numbers, as the driver gets them."""

from paceline_learner.pacing.ledger import Ledger
from paceline_learner.pacing.stats import Stats
from paceline_protos.v1 import learner_pb2 as pb


def status_of(ledger: Ledger, stats: Stats, end_reason: str) -> pb.Status:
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
        fragments=stats.fragments,
        episodes=stats.episodes,
        episode_return_mean=stats.return_mean,
        episode_length_mean=stats.length_mean,
        info_means=stats.info_means,
        reward_sum=stats.reward_sum,
        worker_steps=stats.worker_steps,
        shard_sizes=sizes,
        waits=pb.Waits(**vars(ledger.waits)),
        recent_waits=pb.Waits(**vars(ledger.recent_waits)),
        bottleneck=ledger.bottleneck or "",
    )
