"""Kills and freezes the roles, simulators and driver of real runs at random, and checks the result.

The seed chooses the victims and the pauses between them. What each fault lands on is up to timing.
"""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import signal
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import psutil

import paceline
from paceline_core.data.state import split_states
from running import SUPPORT, Process, as_arguments, read_json, read_reports, saved_state, wait_for

COMMON = {
    "env": "CartPole-v1",
    "hidden_sizes": [16],
    "observation_filter": "MeanStdFilter",
    "training_intensity": "7/3",
    "num_workers": 2,
    "num_replay_shards": 2,
    "num_envs_per_worker": 2,
    "rollout_fragment_length": 8,
    "record_transitions": True,
    "checkpoint_interval_s": 0.3,
    "env_timeout_s": 3,
    "role_timeout_s": 3,
    "max_failures": 100,
    "min_time_s_per_iteration": 0.1,
    "device": "cpu",
}
ROWS = 32
WARMUP = 50
OFF_POLICY = {"train_batch_size": ROWS, "learning_starts": WARMUP, "replay_capacity": 300}
ON_POLICY = {"train_batch_size": 70, "minibatch_size": ROWS}
EVALUATED = {"evaluation_interval_steps": 300, "evaluation_episodes": 2}
MAZE = {"env": "gymnasium_robotics:PointMaze_UMaze-v3", "env_config": {"max_episode_steps": 30}}
AGENTS = {"env": "mpe2.simple_speaker_listener_v4:parallel_env", "policies": "separate"}
GAME = {
    "env": "mpe2.simple_tag_v4:env",
    "policies": {"hunters": ["adversary_*"], "prey": ["agent_*"]},
    "self_play": True,
    "self_play_interval_steps": 200,
    "self_play_pool_size": 3,
}
EXTERNAL = {"env": "external"}
CASES = {
    "apex_dqn": OFF_POLICY | {"algorithm": "apex_dqn"},
    "impala": ON_POLICY | {"algorithm": "impala"},
    "sac": OFF_POLICY | EVALUATED | {"algorithm": "sac", "reproducible": True},
    "ppo": ON_POLICY | {"algorithm": "ppo", "batch_mode": "complete_episodes"},
    "r2d2": OFF_POLICY | {"algorithm": "apex_dqn", "recurrent": "lstm", "max_seq_len": 8},
    "hindsight": OFF_POLICY | MAZE | {"algorithm": "sac", "hindsight": True},
    "separate policies": OFF_POLICY | EVALUATED | AGENTS | {"algorithm": "dqn", "n_step": 3},
    "self-play": ON_POLICY | EVALUATED | GAME | {"algorithm": "appo", "central_critic": True},
    "two learners": OFF_POLICY | {"algorithm": "apex_dqn", "num_learners": 2},
    "two learners, on-policy": ON_POLICY | {"algorithm": "ppo", "num_learners": 2},
    "simulators": OFF_POLICY | EXTERNAL | {"algorithm": "dqn", "n_step": 3},
    "simulators, on-policy": ON_POLICY | EXTERNAL | {"algorithm": "appo"},
    "auto workers": ON_POLICY | {"algorithm": "impala", "num_workers": "auto", "max_workers": 3},
    "dqn on ray": OFF_POLICY | {"algorithm": "dqn", "launcher": "ray"},
    "appo on ray": ON_POLICY | {"algorithm": "appo", "launcher": "ray"},
}
SIMULATORS = 3


class Chaos:
    """One run, whose driver is started again whenever it has been killed, as a scheduler would."""

    def __init__(self, settings, directory, rng):
        self.settings, self.directory, self.rng = COMMON | settings, directory, rng
        self.run = directory / "run"
        self.stack, self.drivers, self.simulators = contextlib.ExitStack(), [], []

    def endure(self, faults):
        """The summary, once the run has had these faults, has finished and has been checked."""
        with self.stack:
            self.start()
            while self.settings["env"] == "external" and len(self.simulators) < SIMULATORS:
                self.start_simulator()
            for action, victim in faults:
                if self.rng.random() < 0.75:  # otherwise it is still recovering from the last
                    self.await_new_ground()
                time.sleep(self.rng.random())
                self.strike(action, victim)
            self.await_new_ground()
            self.drivers[-1].popen.terminate()
            assert self.drivers[-1].wait() == 143, self.drivers[-1].stderr
            self.start(total_steps=read_json(self.run / "summary.json")["steps_sampled"] + 200)
            assert self.drivers[-1].wait() == 0, self.drivers[-1].stderr
            wait_for(lambda: not any(driver.family() for driver in self.drivers))
        return self.check()

    def start(self, **more):
        arguments = [*as_arguments(self.settings | more), "--out=run", "--resume"]
        process = Process("-m", "paceline", "train", *arguments, cwd=self.directory)
        self.drivers.append(self.stack.enter_context(process))

    def start_simulator(self):
        process = Process(SUPPORT / "simulators.py", "run", "CartPole-v1", cwd=self.directory)
        self.simulators.append(self.stack.enter_context(process))

    def roles(self):
        """Those that are up and awake, by kind. Only processes of this driver are ever found."""
        family, found = {each.pid: each for each in self.drivers[-1].family()}, defaultdict(list)
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            for role in read_json(self.run / "run.json")["roles"]:
                if (each := family.get(role["pid"])) and each.status() != psutil.STATUS_STOPPED:
                    found[role["role"]].append(each)
        return found

    def await_new_ground(self):
        """Until the learners, the shards and the workers are all up, and have made an update."""
        workers = 1 if self.settings["num_workers"] == "auto" else 2
        wanted = {"learner": self.settings.get("num_learners", 1), "shard": 2, "worker": workers}

        def all_are_up():
            roles = self.roles()
            return all(len(roles[kind]) >= count for kind, count in wanted.items())

        def updated():
            if not all_are_up():
                return False
            later = [each for each in read_reports(self.run) if each["wall_s"] > since]
            return later and later[-1]["updates"] > later[0]["updates"]

        self.drivers[-1].wait_for(all_are_up)
        since = max((report["wall_s"] for report in read_reports(self.run)), default=0)
        self.drivers[-1].wait_for(updated)

    def strike(self, action, victim):
        driver = self.drivers[-1]
        if victim == "simulator":  # a frozen one keeps its stream open, and never wakes up
            target = self.simulators.pop(self.rng.randrange(SIMULATORS))
            assert target.popen.poll() is None, target.stderr
            target.popen.send_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
            self.start_simulator()
            return
        if victim != "driver":
            target = self.rng.choice(driver.wait_for(lambda: self.roles()[victim]))
            with contextlib.suppress(psutil.NoSuchProcess):
                target.kill() if action == "kill" else target.suspend()
            return
        driver.family()  # which notes its descendants while they can still be found
        if action == "freeze":  # nothing watches over a driver, so it has to wake up again
            psutil.Process(driver.popen.pid).suspend()
            time.sleep(self.rng.uniform(1, 5))
            psutil.Process(driver.popen.pid).resume()
        else:
            driver.popen.kill()
            driver.popen.wait()
            self.start()

    def check(self):
        summary, state = read_json(self.run / "summary.json"), saved_state(self.run)
        by_policy = summary.get("by_policy") or {"": summary}
        parts = [
            self.check_policy(name, by_policy[name], own)
            for name, own in split_states(state).items()
        ]
        for field in ("steps_sampled", "updates"):
            assert summary[field] == sum(own[field] for own in by_policy.values())

        for worker in np.unique(np.concatenate([steps["worker"] for steps in parts])):
            own = [steps["unroll_id"][steps["worker"] == worker] for steps in parts]
            assert all((np.diff(unroll_ids) >= 0).all() for unroll_ids in own)
            unroll_ids = np.unique(np.concatenate(own))
            assert unroll_ids.tolist() == list(range(len(unroll_ids)))
        for field in ("steps_sampled", "updates", "wall_s"):
            series = [report[field] for report in read_reports(self.run)]
            assert series == sorted(series), field
        if interval := self.settings.get("self_play_interval_steps"):
            assert 3 == len(set(state["pool"]["kept"])) < state["pool"]["made"]
            assert summary["steps_sampled"] - state["pool"]["last_step"] < 2 * interval
        return summary

    def check_policy(self, name, summary, state):
        """Gives its steps."""
        steps = paceline.read_transitions(self.run, name or None)
        if "hindsight" in self.settings:
            steps |= {key: steps[key]["observation"] for key in ("obs", "next_obs")}
        earning = len(steps["t"]) - self.settings.get("learning_starts", 0)
        assert len(steps["t"]) == summary["steps_sampled"]
        assert summary["updates"] == Fraction(7, 3) * earning // ROWS
        assert set(adam_steps(state)) == {summary["updates"]}

        order = np.argsort(steps["episode_id"], kind="stable")
        before, after = order[:-1], order[1:]
        goes_on = steps["episode_id"][before] == steps["episode_id"][after]
        follows = goes_on & (steps["t"][after] == steps["t"][before] + 1)
        assert np.array_equal(steps["obs"][after[follows]], steps["next_obs"][before[follows]])
        if self.settings["env"] == "external" and "minibatch_size" in self.settings:
            # A step is left out if the simulator answers once the weights are too old.
            assert (steps["t"][after] > steps["t"][before])[goes_on].all()
        else:
            assert np.array_equal(follows, goes_on)
            assert not steps["t"][[order[0], *after[~goes_on]]].any()
        if not name:  # an agent may well see the same twice
            assert len(np.unique(steps["obs"], axis=0)) == len(steps["t"])
        assert summary["episodes"] == (steps["terminated"] | steps["truncated"]).sum()

        # Under n-step returns, an episode that a fault has cut short lacks its last rows.
        lost = 2 * (len(np.unique(steps["episode_id"])) - summary["episodes"])
        capacity = self.settings.get("replay_capacity", 0)
        assert min(capacity, len(steps["t"]) - lost) <= summary["replay_size"] <= capacity
        return steps


def adam_steps(tree):
    """How often each optimiser has really stepped, by its own count."""
    for key, value in tree.items() if isinstance(tree, dict) else ():
        yield from [int(value)] if key == "step" else adam_steps(value)


def faults_for(settings, count, rng):
    victims = ["worker", "shard", "learner", "driver"]
    victims += ["simulator"] * 2 * (settings.get("env") == "external")
    deck = list(itertools.product(["kill", "freeze"], victims))
    decks = (rng.sample(deck, len(deck)) for _ in itertools.count())
    return list(itertools.islice(itertools.chain.from_iterable(decks), count))


def endure(case, seed, count):
    """The victims, or None if the run was not sound. Its directory is then kept."""
    rng, began = random.Random(f"{seed} {case}"), time.monotonic()
    faults, directory = faults_for(CASES[case], count, rng), Path(tempfile.mkdtemp(prefix="chaos-"))
    try:
        summary = Chaos(CASES[case] | {"seed": seed}, directory, rng).endure(faults)
    except Exception:
        print(f"{case}, seed {seed}: FAILED in {directory}", traceback.format_exc(), flush=True)
        return None
    shutil.rmtree(directory)
    counts = ", ".join(f"{summary[key]:,} {key}" for key in ("steps_sampled", "updates"))
    took = f"{count} faults and {time.monotonic() - began:.0f} s"
    print(f"{case}, seed {seed}: sound after {took}: {counts}", flush=True)
    return Counter(victim for _, victim in faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="a run for each")
    parser.add_argument("--faults", type=int, default=34, help="in each run")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--jobs", type=int, default=3, help="runs at a time")
    arguments = parser.parse_args()
    os.nice(19)  # Ray lowers its workers' priority, so the other runs would starve them
    with ProcessPoolExecutor(arguments.jobs) as pool:
        runs = itertools.product(arguments.seeds, arguments.cases)
        runs = [pool.submit(endure, case, seed, arguments.faults) for seed, case in runs]
    sound = [victims for run in runs if (victims := run.result())]
    victims = sum(sound, Counter())
    print(f"{len(sound)} of {len(runs)} runs were sound, after {victims.total():,} faults:", end="")
    print(",".join(f" {count} of a {victim}" for victim, count in victims.items()))
    raise SystemExit(len(sound) < len(runs))


if __name__ == "__main__":
    main()
