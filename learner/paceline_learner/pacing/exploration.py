"""How each permit tells its worker to explore."""

from paceline_core.settings.off_policy import GreedySettings
from paceline_core.settings.resolved import Settings
from paceline_learner.pacing.ledger import Permit
from paceline_protos.v1.learner_pb2 import Exploration


def exploration_for(run: Settings, permit: Permit) -> Exploration:
    """The ladder of Ape-X (Horgan et al. 2018, arXiv:1803.00933), with a rung for every env."""
    settings, rollout = run.training, run.rollout
    uniform = permit.warming_up and not run.origin.init_from
    if uniform or not isinstance(settings, GreedySettings):
        return Exploration(uniform=uniform)
    _, schedule = settings.exploration
    envs = rollout.num_envs_per_worker
    rung = settings.exploration_spread / max(1, rollout.worker_count * envs - 1)
    first = 1 + rung * permit.worker * envs
    return Exploration(
        level=schedule.at(permit.first_step),
        first_exponent=first,
        last_exponent=first + rung * (envs - 1),
    )
