"""Each sampler on one shard, started as a run starts it, and called through the real clients."""

import contextlib
from dataclasses import replace
from functools import partial

import numpy as np
from random_steps import random_steps
from replay_phases import Settings, run_phases
from reporting import given_settings
from shard_replay import CREDENTIALS, shard_process

from paceline.launchers.host import keep_freed_memory
from paceline.planning.plan import Plan
from paceline.planning.planner import make_plan
from paceline_actors.envs.goals import EnvGoalRules
from paceline_actors.envs.source import EnvSource
from paceline_core.data.fragment import Fragment
from paceline_core.settings.resolve import resolve
from paceline_learner.off_policy.sampling import sampler_for
from paceline_replay.client.shards import ReplayWriter, Shards, UniformReader


def measure(settings: Settings, plan: Plan, writer: ReplayWriter, shards: Shards) -> None:
    episodes = random_steps(plan, settings["envs"], settings["fragment_length"])
    rng, steps, sent = np.random.default_rng(settings["seed"]), episodes.num_steps, 0
    source, hindsight = EnvSource(plan.settings.env), plan.settings.replay.hindsight
    rules = EnvGoalRules(source.make(), source, plan.spaces) if hindsight else None
    sampler = sampler_for(plan.settings, plan.policy_spec, rules, rng)
    reader = UniformReader(shards, sampler.layout, [settings["capacity"]], rng)
    draws = settings["batch_size"] * settings["batches_per_call"] // sampler.steps_per_draw

    def insert() -> int:
        nonlocal sent
        sent += 1
        ids = episodes.slices.episode_id + sent * settings["envs"]
        new = replace(episodes, slices=replace(episodes.slices, episode_id=ids))
        writer.send(Fragment(0, sent - 1, sent, 1, new))
        return steps

    def sample() -> int:
        counted = [sent * steps]
        look_up = partial(shards.look_up, rows_counted=counted)
        return sampler.sample(partial(reader.draw, draws, counted), look_up)["reward"].size

    run_phases(settings, insert, sample)


def main() -> None:
    settings = given_settings()
    run = {"algorithm": "sac", "env": "bench_envs:Reach", "checkpoint_replay": False}
    run |= {"replay_capacity": settings["capacity"], "seed": settings["seed"]}
    keep_freed_memory()
    with (
        shard_process(plan := make_plan(resolve(run | settings["sampler"]))) as address,
        contextlib.closing(ReplayWriter([address], CREDENTIALS, on_error=lambda: None)) as writer,
        contextlib.closing(Shards([address], CREDENTIALS)) as shards,
    ):
        measure(settings, plan, writer, shards)


if __name__ == "__main__":
    main()
