"""Every metric that a run can have."""

from paceline.metrics.server import MetricsServer
from paceline.planning.planner import make_plan
from paceline_core.settings.resolve import resolve
from running import tiny


def metric_names(**suffixes):
    """`suffixes` are by the type of metric. A run under self-play has all metrics."""
    plan = make_plan(resolve(tiny("dqn", env="agent_envs:Nim", self_play=True)))
    (server := MetricsServer(plan.settings, plan.agents)).close()
    return {family.name + suffixes.get(family.type, "") for family in server.collect()}
