"""Real parts of fragments from PettingZoo envs, made without a run."""

from collections import defaultdict, deque

import numpy as np
import torch
from pettingzoo import AECEnv

from paceline.planning.planner import make_plan
from paceline_actors.acting import Actor
from paceline_actors.agents.rollouts import GameRollouts
from paceline_actors.envs.source import EnvSource
from paceline_actors.rollouts import Place
from paceline_core.data.fragment import Fragment
from paceline_core.data.transitions import steps_of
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

    def steps(self, part):
        spaces = self.actors[part.policy].spec.spaces
        return steps_of(Fragment(0, 0, 1, 0, **part._asdict()), spaces)


def plain_loop(env, actions, seed=None):
    """The reference: what PettingZoo's documented loop gives, until an agent's `actions` run out.

    Returns, by agent, each step as (t, obs, action, reward, next_obs, terminated, truncated).
    """
    actions = {agent: deque(own) for agent, own in actions.items()}
    steps, opened, times = defaultdict(list), {}, defaultdict(int)

    def close(agent, obs, reward, terminated, truncated):
        if agent in opened:
            end = float(reward), plain(obs), bool(terminated), bool(truncated)
            steps[agent].append((times[agent], *opened.pop(agent), *end))
            times[agent] = 0 if terminated or truncated else times[agent] + 1

    def act(agent, obs):
        action = actions[agent].popleft()
        opened[agent] = plain(obs), action
        return action

    while True:
        first, seed = env.reset(seed=seed), None
        if isinstance(env, AECEnv):
            for agent in env.agent_iter():
                obs, reward, terminated, truncated, _ = env.last()
                close(agent, obs, reward, terminated, truncated)
                if not (terminated or truncated or actions.get(agent)):
                    return dict(steps)
                env.step(None if terminated or truncated else act(agent, obs))
            continue
        obs, _ = first
        while env.agents:
            if not all(map(actions.get, env.agents)):
                return dict(steps)
            chosen = {agent: act(agent, obs[agent]) for agent in env.agents}
            obs, rewards, terminations, truncations, _ = env.step(chosen)
            for agent in chosen:
                close(agent, obs[agent], rewards[agent], terminations[agent], truncations[agent])


def assert_as_plain_loop(tables, env, seed=None):
    """`tables` are consecutive `steps_of`, or one recording, of a single env."""
    found = defaultdict(list)
    names = "t", "obs", "action", "reward", "next_obs", "terminated", "truncated"
    for table in tables:
        for row in np.lexsort([table["t"], table["episode_id"]]):
            found[str(table["agent"][row])].append(tuple(plain(table[n], row) for n in names))
    wanted = plain_loop(env, {agent: [s[2] for s in own] for agent, own in found.items()}, seed)
    assert wanted.keys() == found.keys()
    for agent, own in found.items():
        assert own[: len(wanted[agent])] == wanted[agent]
        assert len(own) - len(wanted[agent]) <= 1  # which may rest on another's open step


def plain(value, row=...):
    """As lists and dicts of numbers."""
    if isinstance(value, dict):
        return {key: plain(part, row) for key, part in value.items()}
    return np.asarray(value)[row].tolist()


def nim_player(playing, action):
    """Policies that take this action if it is allowed, and else the first."""
    policies = playing.new_policies(seed=0)
    for policy in policies.values():
        *others, bias = policy.network.state_dict().values()
        for each in *others, bias:
            each.zero_()
        bias.view(-1)[action - 3] = 50
    return policies
