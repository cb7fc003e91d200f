"""Whole games in plain PettingZoo loops, which share no code with Paceline's."""

from collections import defaultdict

from pettingzoo import AECEnv

import paceline


def play(env, seed, players):
    """Each agent's rewards. A player takes (obs, info, whether its life has just begun)."""
    rewards, alive = defaultdict(list), set()

    def act(agent, obs, info):
        first = agent not in alive
        alive.add(agent)
        return players[agent](obs, info, first)

    if isinstance(env, AECEnv):
        env.reset(seed=seed)
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, info = env.last()
            rewards[agent].append(reward)
            if terminated or truncated:
                alive.discard(agent)
            env.step(None if terminated or truncated else act(agent, obs, info))
        return rewards
    obs, infos = env.reset(seed=seed)
    while env.agents:
        actions = {agent: act(agent, obs[agent], infos[agent]) for agent in env.agents}
        obs, paid, _, _, infos = env.step(actions)
        alive &= set(env.agents)
        for agent in actions:
            rewards[agent].append(paid[agent])
    return rewards


def trained(run, agent, checkpoint="latest"):
    policy = paceline.load_policy(run, checkpoint, policy=agent)

    def player(obs, info, first):
        if first:
            policy.reset()
        return policy.act(obs, info.get("action_mask"))

    return player
