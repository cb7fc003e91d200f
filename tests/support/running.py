"""Runs Paceline as users do, and finds whatever it leaves behind."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path
from unittest import mock

import psutil
import pytest
import safetensors.numpy

import paceline
from paceline.launchers.local.threads import ThreadLauncher
from paceline_core.data.state import unpack

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
# Runs name the toys as a user would name modules of their own, as in `toy_envs:Counter`.
PYTHONPATH = os.pathsep.join(map(str, [SUPPORT, SUPPORT / "toys"]))
DEADLINE_S = 200

# Small enough for hundreds of updates a second.
TINY = {
    "algorithm": "sac",
    "env": "toy_envs:Counter",
    "hidden_sizes": [8],
    "train_batch_size": 8,
    "training_intensity": 2,
    "learning_starts": 8,
    "rollout_fragment_length": 4,
    "replay_capacity": 1000,
    "min_time_s_per_iteration": 0.01,
    "device": "cpu",
    "seed": 0,
}
TINY_ROUNDS = {
    **{key: TINY[key] for key in TINY if key not in ("learning_starts", "replay_capacity")},
    "algorithm": "ppo",
    "minibatch_size": 4,
}
ACTOR_CRITICS = ["ppo", "a2c", "impala", "appo"]  # which take every action space
ON_POLICY = [*ACTOR_CRITICS, "pqn"]
OFFLINE = ["iql", "td3_bc", "bc"]


def least(algorithm, **others):
    """The settings that must be given, for a test that starts no run."""
    own = {"dataset": "any"} if algorithm in OFFLINE else {}
    return {"algorithm": algorithm, "env": "any", **own, **others}


def tiny_offline(algorithm, dataset, **others):
    kept = ("hidden_sizes", "train_batch_size", "min_time_s_per_iteration", "device", "seed")
    base = {key: TINY[key] for key in kept} | {"num_workers": 0, "total_updates": 12}
    return base | {"algorithm": algorithm, "dataset": str(dataset), **others}


def record(out, env=TINY["env"], steps=40):
    """Makes a recording of an untrained policy, to serve as a dataset."""
    settings = tiny("ppo", env=env, total_steps=steps, train_batch_size=steps, minibatch_size=steps)
    return paceline.train(settings | {"record_transitions": True}, out).path


def tiny(algorithm, **others):
    base = TINY_ROUNDS if algorithm in ON_POLICY else TINY
    return {**base, "algorithm": algorithm, "num_workers": 0, "total_steps": 24, **others}


def tiny_on(algorithm, scratch, env, **others):
    """A tiny run of any algorithm. An offline one trains on a recording of `env`, in `scratch`."""
    if algorithm in OFFLINE:
        return tiny_offline(algorithm, record(scratch / "dataset", env), env=env, **others)
    return tiny(algorithm, env=env, **others)


def slow(*values, id=None):
    """A case of `parametrize` that is left to `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.slow, id=id)


def as_arguments(settings):
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in settings.items()}
    return [f"{key}={text}" for key, text in texts.items()]


def read_json(path):
    return json.loads(path.read_text(), parse_constant=_not_strict)


def read_reports(run):
    path = run / "progress.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line, parse_constant=_not_strict) for line in lines]


def _not_strict(constant):
    raise AssertionError(f"{constant} is not strict JSON")


def wait_for(condition):
    deadline, pause_s = time.monotonic() + DEADLINE_S, 0.002
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.1)  # threads need milliseconds, and processes seconds
    return result


class Process:
    """A Python process whose descendants can be found, even once it has gone."""

    def __init__(self, *arguments, cwd, variables=None):
        self._mark = uuid.uuid4().hex
        self._output = Path(cwd, f"{self._mark}.out"), Path(cwd, f"{self._mark}.err")
        self._descendants = set()
        variables = {"PYTHONPATH": PYTHONPATH, "TEST_MARK": self._mark, **(variables or {})}
        with self._output[0].open("w") as stdout, self._output[1].open("w") as stderr:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", *map(str, arguments)],
                cwd=cwd,
                env={**os.environ, **variables},
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.stdin.close()
        self.popen.wait()

    @property
    def stdout(self):
        return self._output[0].read_text()

    @property
    def stderr(self):
        return self._output[1].read_text()

    def wait_for(self, condition):
        def met_or_dead():
            self._note_descendants()
            alive, result = self.popen.poll() is None, condition()
            assert result or alive, self.stderr
            return result

        return wait_for(met_or_dead)

    def wait(self):
        self.wait_for(lambda: self.popen.poll() is not None)
        return self.popen.returncode

    def family(self):
        """The living processes among this one and those that it started.

        Ray's workers overwrite their environment with a title, so any descendant that was ever
        seen counts too.
        """
        self._note_descendants()
        living = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                ours = (
                    process in self._descendants or process.environ().get("TEST_MARK") == self._mark
                )
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
        return living

    def _note_descendants(self):
        with contextlib.suppress(psutil.Error):
            if self.popen.poll() is None:
                self._descendants |= set(psutil.Process(self.popen.pid).children(recursive=True))


def start_training(settings, directory, variables=None):
    """`paceline train`, into `directory`/run."""
    arguments = ["-m", "paceline", "train", *as_arguments(settings), "--out", "run"]
    return Process(*arguments, cwd=directory, variables=variables)


def in_threads():
    """Makes threads of the roles of any layout, which start far sooner."""
    return mock.patch("paceline.runtime.run.LocalLauncher", ThreadLauncher)


def train_in_threads(settings, out):
    with in_threads():
        return paceline.train(settings, out)


def saved_state(run):
    """What the newest checkpoint holds of the learner."""
    return unpack(max(run.glob("checkpoints/step-*/learner.safetensors")).read_bytes())


def saved_weights(run):
    return safetensors.numpy.load_file(max(run.glob("checkpoints/step-*/policy.safetensors")))


def contents(directory):
    files = [path for path in directory.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in files}
