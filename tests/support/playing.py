"""Real parts of fragments from PettingZoo envs, made without a run."""

import torch

from paceline.planning.planner import make_plan
from paceline_actors.acting import Actor
from paceline_actors.agents.rollouts import GameRollouts
from paceline_actors.envs.source import EnvSource
from paceline_actors.rollouts import Place
from paceline_core.policy.files import join_policies
from paceline_core.policy.policy import Policy
from paceline_core.policy.weights import dump_policy
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.settings.resolve import resolve
from paceline_protos.v1 import learner_pb2 as pb


class Playing:
    """A worker's games, with untrained policies. `games` are its envs."""

    def __init__(self, env, envs=1, length=4, context=0, worker=0, **settings):
        given = {"algorithm": "ppo", "env": env, "num_workers": 0, "hidden_sizes": [8], "seed": 0}
        given |= {"num_envs_per_worker": envs, "rollout_fragment_length": length}
        self.plan = plan = make_plan(resolve(given | settings))
        self.policies = self.new_policies(seed=0)
        self.heartbeat = Heartbeat()
        self.source = EnvSource(plan.settings.env)
        place = Place(pb.WorkerId(index=worker), plan.settings, self.heartbeat)
        self.rollouts = GameRollouts(place, self.source, plan.agents)
        self.games = [board.game.env for board in self.rollouts._boards]
        self.actors = [Actor(policy.eval()) for policy in self.policies.values()]
        self.rollouts.begin(self.actors, context)

    def new_policies(self, seed):
        generator = torch.Generator().manual_seed(seed)
        return {name: Policy(spec, generator) for name, spec in self.plan.policy_specs.items()}

    def collect(self, opponents=(), stopped=lambda: False, **exploration):
        """`opponents` join the pool, each as policies by name."""
        acting = pb.Acting(exploration={"first_exponent": 1, "last_exponent": 1} | exploration)
        files = [join_policies({n: dump_policy(p) for n, p in each.items()}) for each in opponents]
        permit = pb.AcquirePermitResponse(policies=[acting] * len(self.actors), new_opponents=files)
        return self.rollouts.collect(permit, stopped)
