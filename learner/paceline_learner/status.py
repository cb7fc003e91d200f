"""The ledger's and the tally's numbers, as the driver gets them."""

from paceline_learner.ledger import Ledger
from paceline_learner.tally import Tally
from paceline_protos.v1 import learner_pb2 as pb


def status_of(ledger: Ledger, tally: Tally, end_reason: str) -> pb.Status:
    target = ledger.terms.intensity
    rounds, sizes = ledger.rounds, tally.shard_sizes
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
        fragments=tally.fragments,
        episodes=tally.episodes,
        episode_return_mean=tally.return_mean,
        episode_length_mean=tally.length_mean,
        info_means=tally.info_means,
        reward_sum=tally.reward_sum,
        worker_steps=tally.worker_steps,
        shard_sizes=sizes,
        waits=pb.Waits(**vars(ledger.waits)),
        recent_waits=pb.Waits(**vars(ledger.recent_waits)),
        bottleneck=ledger.bottleneck or "",
    )
