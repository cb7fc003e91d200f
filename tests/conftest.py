import contextlib
import gc
import os
import shutil
import signal
import sys
import tempfile

import hypothesis
import pytest

# Tests run side by side, and idle threads of these libraries spin.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# Its way of starting ffmpeg forks, which can crash a child of a process that has used gRPC.
os.environ["IMAGEIO_FFMPEG_NO_PREVENT_SIGINT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
CACHE = tempfile.TemporaryDirectory()  # of compiled updates, in place of the user's
os.environ["XDG_CACHE_HOME"] = CACHE.name
# No tracker may reach a server, or use the account of whoever runs the tests.
for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
    del os.environ[name]
os.environ.update(WANDB_MODE="offline", WANDB_CONFIG_DIR=CACHE.name, WANDB_DATA_DIR=CACHE.name)
os.environ.update(WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
# Under nohup or `&` these are ignored, and the processes that tests signal would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# The same examples on every run, however slow the machine.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
hypothesis.settings.register_profile("fuzz", derandomize=False, max_examples=10_000)


def pytest_collection_finish():
    gc.freeze()  # or each full search for garbage goes through all that was imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def _try_envs_in_this_process(monkeypatch):
    from paceline.planning.probing import Probe

    monkeypatch.setattr(Probe, "_tried_in_subprocess", Probe._tried)
    monkeypatch.setattr("paceline.runtime.starting.prestarted_fork_server", contextlib.nullcontext)


@pytest.fixture(autouse=True)
def _envs_tried_here(request, monkeypatch):
    """A process for each plan would add minutes. The commands that tests start still have one."""
    if not request.node.get_closest_marker("apart"):
        _try_envs_in_this_process(monkeypatch)


@pytest.fixture
def built(monkeypatch):
    """The algorithms that learners in this process build."""
    from paceline_learner import policy_learner as learner

    algorithms, build = [], learner.build_algorithm
    monkeypatch.setattr(
        learner, "build_algorithm", lambda *a: algorithms.append(build(*a)) or algorithms[-1]
    )
    return algorithms


@pytest.fixture
def spy(monkeypatch):
    def watch(owner, method, note=lambda result, *_: result):
        """A list that gains `note(result, self, *arguments)` after each call."""
        notes, original = [], getattr(owner, method)

        def noting(*arguments):
            notes.append(note(result := original(*arguments), *arguments))
            return result

        monkeypatch.setattr(owner, method, noting)
        return notes

    return watch


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `paceline` in this process and in `tmp_path`. Gives its status, output and errors."""
    from paceline.cli import commands as cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["paceline", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def threads():
    from running import in_threads

    with in_threads():
        yield


@pytest.fixture(scope="session")
def _finished_run(tmp_path_factory):
    import paceline

    settings = {
        "algorithm": "apex_dqn",
        "env": "CartPole-v1",
        "total_steps": 40,
        "training_intensity": 2,
        "train_batch_size": 8,
        "learning_starts": 8,
        "num_workers": 0,
        "num_envs_per_worker": 1,
        "rollout_fragment_length": 4,
        "num_replay_shards": 2,
        "replay_capacity": 30,
        "checkpoint_replay": True,
        "hidden_sizes": [3],
        "observation_filter": "MeanStdFilter",
        "lr": 0.02,
        "evaluation_interval_steps": 20,
        "evaluation_episodes": 2,
        "record_transitions": True,
        "keep_checkpoints": 2,
        "min_time_s_per_iteration": 99,
        "device": "cpu",
        "seed": 0,
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        _try_envs_in_this_process(monkeypatch)
        path = paceline.train(settings, tmp_path_factory.mktemp("finished")).path
        return paceline.resume(path, total_steps=80).path


@pytest.fixture
def run(_finished_run, tmp_path):
    """A finished run of 80 steps or so, with two checkpoints, a recording and evaluations."""
    return shutil.copytree(_finished_run, tmp_path / "run")
