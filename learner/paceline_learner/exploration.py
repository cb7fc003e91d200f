"""How each permit tells its worker to explore."""

from paceline_core.settings.groups import RolloutSettings
from paceline_core.settings.off_policy import GreedySettings
from paceline_core.settings.training import AlgorithmSettings
from paceline_learner.ledger import Permit
from paceline_protos.v1.learner_pb2 import Exploration


def exploration_for(
    settings: AlgorithmSettings, rollout: RolloutSettings, permit: Permit
) -> Exploration:
    """The ladder of Ape-X (Horgan et al. 2018, arXiv:1803.00933), with a rung for every env."""
    if permit.warming_up or not isinstance(settings, GreedySettings):
        return Exploration(uniform=permit.warming_up)
    _, schedule = settings.exploration
    envs = rollout.num_envs_per_worker
    rung = settings.exploration_spread / max(1, rollout.worker_count * envs - 1)
    first = 1 + rung * permit.worker * envs
    return Exploration(
        level=schedule.at(permit.first_step),
        first_exponent=first,
        last_exponent=first + rung * (envs - 1),
    )
