"""Runs with `env: external`, and the clients that connect to them."""

import contextlib
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import paceline
from paceline.launchers.certificates import draw_tls
from paceline.runtime.attempt import Attempt
from paceline_actors.simulators import patience
from paceline_core.errors import InputError, RunError
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Credentials
from paceline_learner.serving.relays import Relays
from paceline_simulator import Refused, Simulator, serve
from running import (
    ON_POLICY,
    ROOT,
    SUPPORT,
    Process,
    contents,
    read_json,
    read_reports,
    slow,
    start_training,
    tiny,
    wait_for,
)
from simulators import HELLO, RawStream, make
from space_envs import Doors, leaves_in, sampler
from toy_envs import Counter

pytestmark = pytest.mark.usefixtures("threads")


class Chooser(Counter):
    action_space = Discrete(3, start=1)

    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(np.zeros(1))


def external(algorithm, **others):
    return tiny(algorithm, env="external", record_transitions=True, **others)


def addresses(run):
    return read_json(run / "run.json")["external_addresses"]


def token(run):
    return (run / "simulators/token").read_text()


def train(settings, out, *envs, **options):
    with ThreadPoolExecutor() as pool, paceline.start(settings, out) as run:
        for serving in [pool.submit(serve, env, out, patience_s=60, **options) for env in envs]:
            serving.result()
        return run.result.summary


def check_count(summary, algorithm):
    warmup, rows = (0, 4) if algorithm in ON_POLICY else (8, 8)
    assert summary["status"] == "finished"
    assert summary["updates"] == 2 * (summary["steps_sampled"] - warmup) // rows
    assert (summary["policy_lag_max"] or 0) <= (summary["policy_lag_bound"] or 0)


def check_counters(run, summary):
    """Each recorded step is one that a `Counter` took, and none is there twice."""
    steps = paceline.read_transitions(run)
    obs, t = steps["obs"], steps["t"]
    assert len(set(zip(steps["episode_id"], t, strict=True))) == summary["steps_sampled"]
    assert (obs[:, 2] == t).all()
    assert (steps["next_obs"] == obs + np.array([0, 0, 1])).all()
    assert (steps["reward"] == (t + 1) / 10).all()
    return steps


@pytest.mark.parametrize(
    ("algorithm", "others"),
    [
        ("ppo", {}),
        slow("ppo", {"recurrent": "gru", "frame_stack": 2}),
        ("apex_dqn", {"n_step": 3, "frame_stack": 2, "num_envs_per_worker": 2}),
        *(slow(name, {}) for name in ["a2c", "impala", "appo", "pqn", "dqn", "sac", "flash_sac"]),
        *(slow(name, {}) for name in ["td3", "ddpg", "apex_ddpg"]),
        slow("sac", {"recurrent": "lstm"}),
        slow("sac", {"batch_mode": "complete_episodes", "n_step": 2}),
        slow("ppo", {"batch_mode": "complete_episodes", "frame_stack": 2}),
        slow("impala", {"num_workers": 2, "num_replay_shards": 2}),
    ],
)
def test_simulators_train_at_the_exact_intensity(tmp_path, algorithm, others):
    kind = Chooser if "qn" in algorithm else Counter
    settings = external(algorithm, total_steps=64, **others)
    summary = train(settings, tmp_path, *(kind(env_index=index) for index in range(3)))
    check_count(summary, algorithm)
    check_counters(tmp_path, summary)
    if "batch_mode" not in others:
        assert 64 <= summary["steps_sampled"] < 64 + 4 * others.get("num_envs_per_worker", 2)


def test_every_kind_of_space_arrives_as_it_was(tmp_path):
    observation = Dict(
        [
            ("z", Box(0, 255, (6, 6, 3), np.uint8)),
            ("a", Tuple([Discrete(3, start=-1), MultiBinary([2, 2]), Box(-1, 1, (), np.float64)])),
            ("m", MultiDiscrete([[2, 3]], start=[[1, -1]])),
            ("w", Box(-9, 9, (2,), np.int64)),
        ]
    )
    action = Dict(b=Box(-2, 3, (2,)), a=Tuple([MultiBinary(2), MultiDiscrete([2, 3]), Discrete(2)]))
    train(external("ppo", total_steps=8), tmp_path, sampler(observation, action, diary := [])())
    steps = paceline.read_transitions(tmp_path)
    for row, entry in enumerate(steps["reward"].astype(int)):
        kinds = {"obs": observation, "action": action, "next_obs": observation}
        for (name, space), value in zip(kinds.items(), diary[entry], strict=True):
            pairs = zip(leaves_in(space, steps[name]), leaves_in(space, value), strict=True)
            assert all(np.array_equal(column[row], own) for (_, column), (_, own) in pairs)
    assert action.contains(paceline.load_policy(tmp_path).act(diary[0][0]))


@pytest.mark.parametrize("mask_in", [slow("info"), slow("obs")])
def test_masks_are_obeyed_and_infos_reported(tmp_path, mask_in):
    summary = train(external("dqn", info_keys=["best"]), tmp_path, Doors(mask_in))
    steps = paceline.read_transitions(tmp_path)
    assert (steps["action_mask"].sum(1) == 2).all()
    assert summary["info_best_mean"] is not None


@pytest.mark.parametrize("algorithm", ["ppo", slow("dqn"), slow("impala")])
def test_a_worker_whose_simulator_hangs_holds_up_neither_the_others_nor_the_end(
    tmp_path, algorithm
):
    with paceline.start(external(algorithm, num_workers=3, total_steps=40), tmp_path) as run:
        (first, second, _), env = addresses(tmp_path), Chooser()
        spaces = env.observation_space, env.action_space
        with Simulator(first, *spaces, token=token(tmp_path)) as hanging:
            hanging.reset([9, 0, 0])  # so that its worker has had a permit
            serve(env, second, token=token(tmp_path))
        check_count(run.result.summary, algorithm)
    assert set(check_counters(tmp_path, run.result.summary)["worker"]) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_slow_simulator_does_not_set_the_pace(tmp_path, algorithm, workers):
    """Each of its steps lasts until the run has gone ten rounds further."""

    def steps():
        return max((report["steps_sampled"] for report in read_reports(tmp_path)), default=0)

    settings = external(algorithm, num_workers=workers, total_steps=None)
    with ThreadPoolExecutor() as pool, paceline.start(settings, tmp_path) as run:
        known, spaces = addresses(tmp_path), (Counter.observation_space, Counter.action_space)
        with Simulator(known[-1], *spaces, token=token(tmp_path)) as laggard:
            laggard.reset([1, 0, 0])
            pool.submit(serve, Counter(), known[0], token=token(tmp_path), patience_s=5)
            for step in range(1, 4):
                goal = steps() + 80
                wait_for(lambda goal=goal: steps() >= goal)
                laggard.step([1, 0, step], step / 10)
        goal = steps() + 80
        wait_for(lambda: steps() >= goal)
        run.set(total_steps=goal)
        check_count(run.result.summary, algorithm)
    recorded = check_counters(tmp_path, run.result.summary)
    truncated = recorded["truncated"][recorded["obs"][:, 0] == 1].tolist()
    assert truncated == ([] if algorithm == "ppo" else [False, False, True])


@pytest.mark.slow
def test_a_permit_that_came_through_a_relay_can_be_given_back(tmp_path, spy, monkeypatch):
    monkeypatch.setattr(Relays, "are_wanted", True)
    relayed = spy(LearnerClient, "_through", lambda *_: None)
    returned = spy(LearnerClient, "return_permit", lambda *_: len(relayed))
    monkeypatch.setattr(patience, "_MOST_HOLD_S", 0)  # so no step is in time for its own permit
    monkeypatch.setattr(patience, "_USUAL_HOLD_S", 0)

    class Brief(Counter):
        """Its episodes have one step, so a permit that is taken for a reset has none to send."""

        def step(self, action):
            time.sleep(0.01)
            observation, reward, *_ = super().step(action)
            return observation, reward, True, False, {}

    summary = train(external("ppo", total_steps=32), tmp_path, Brief())
    assert any(returned)
    check_count(summary, "ppo")
    check_counters(tmp_path, summary)


@pytest.mark.parametrize("ending", ["stop", slow("max_time_s"), slow("failure")])
def test_a_simulator_with_only_an_address_hears_that_the_run_is_over(tmp_path, ending, monkeypatch):
    def fail(_):
        raise RunError("a secret")

    settings = external("ppo", total_steps=None, max_time_s=0.5 if ending == "max_time_s" else None)
    if ending == "failure":
        monkeypatch.setattr(Attempt, "_background_finished", fail)
    with (
        ThreadPoolExecutor() as pool,
        contextlib.suppress(RunError),
        paceline.start(settings, tmp_path) as run,
    ):
        address = addresses(tmp_path)[0]
        serving = pool.submit(serve, Counter(), address, token=token(tmp_path), patience_s=30)
        if ending == "stop":
            wait_for(lambda: any(each["steps_sampled"] for each in read_reports(tmp_path)))
            run.stop()
        run.wait()
    if ending == "failure":
        with pytest.raises(Refused, match=r"ABORTED\): the run has failed$"):
            serving.result()
    else:
        serving.result()


def test_the_run_waits_for_spaces_that_suit_it_and_can_be_stopped_meanwhile(tmp_path, command):
    with paceline.start(external("dqn"), tmp_path) as run:
        assert f"connect to {addresses(tmp_path)[0]}" in command("status", tmp_path)[1]
        with pytest.raises(Refused, match=r"FAILED_PRECONDITION.*needs Discrete actions"):
            serve(Counter(), tmp_path)
        with pytest.raises(InputError, match="no change until a simulator has connected"):
            run.set(training_intensity=3)
    assert (run.result.summary["stopped_by"], run.result.summary["steps_sampled"]) == ("user", 0)


def test_a_resume_keeps_the_spaces_the_token_and_the_port(tmp_path, command):
    run = tmp_path / "run"
    train(external("dqn"), run, make("CartPole-v1"))
    kept = token(run), f"127.0.0.1:{(run / 'simulators/port').read_text()}"
    assert stat.S_IMODE((run / "simulators/token").stat().st_mode) == 0o600
    holders = [path.name for path, data in contents(run).items() if kept[0].encode() in data]
    assert holders == ["token"]

    with paceline.start(external("dqn", total_steps=48), run, resume=True) as live:
        with pytest.raises(Refused, match="not those of the run: obs was"):
            serve(Chooser(), kept[1], token=kept[0])
        serve(make("CartPole-v1"), kept[1], token=kept[0])
        check_count(live.result.summary, "dqn")
    assert live.result.summary["steps_sampled"] >= 48

    code, _, errors = command("evaluate", run)
    assert (code, "trained by simulators, with no env" in errors) == (2, True)
    assert paceline.evaluate(run, env="CartPole-v1", episodes=1)["return_mean"] > 1
    with pytest.raises(InputError, match="no env to build"):
        paceline.make_env(run)


@pytest.mark.slow
def test_its_policy_can_be_exported(tmp_path):
    train(external("ppo"), tmp_path / "run", Counter())
    assert paceline.export(tmp_path / "run", tmp_path / "policy.onnx").stat().st_size


def test_neither_token_opens_what_the_other_does(tmp_path, spy, monkeypatch):
    monkeypatch.setenv("PACELINE_SIMULATOR_TOKEN", "chosen-by-the-user")
    attempts = spy(Attempt, "__init__", lambda _, *arguments: arguments[-2:])
    with paceline.start(external("dqn"), tmp_path):
        (address,) = addresses(tmp_path)
        with Simulator(address, Box(0, 1, (2,)), Discrete(3)) as simulator:
            simulator.reset([0, 0])
        ((peers, credentials),) = attempts
        with contextlib.closing(RawStream(address, credentials.token)) as stream:
            stream.send(hello=HELLO)
            assert stream.ending()[0] == "UNAUTHENTICATED"
        learner = LearnerClient(peers.learner, Credentials("chosen-by-the-user"))
        with contextlib.closing(learner), pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            learner.status()


@pytest.mark.parametrize("own", [slow(False), slow(True)])
def test_streams_can_be_encrypted(tmp_path, own):
    settings, run = external("ppo", total_steps=8, external_tls=True), tmp_path / "run"
    if own:
        tls = draw_tls("plant.example")
        (tmp_path / "own.pem").write_bytes(tls.certificate)
        (tmp_path / "own.key").write_bytes(tls.key)
        files = {"tls_certificate": str(tmp_path / "own.pem"), "tls_key": str(tmp_path / "own.key")}
        settings |= files | {"tls_name": "plant.example", "external_tls": "auto"}
    with paceline.start(settings, run) as live:
        with pytest.raises(TimeoutError):
            serve(Counter(), addresses(run)[0], token=token(run), patience_s=0)
        serve(Counter(), run)
        check_count(live.result.summary, "ppo")
    certificate = (run / "simulators/certificate.pem").read_bytes()
    if own:
        assert certificate == tls.certificate
    else:
        assert stat.S_IMODE((run / "simulators/key.pem").stat().st_mode) == 0o600
        with paceline.start(settings | {"total_steps": 16}, run, resume=True):
            assert (run / "simulators/certificate.pem").read_bytes() == certificate


def test_the_host_and_the_port_are_those_given_and_must_be_free(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=f"external_port={port}: .*already in use"):
            paceline.train(external("ppo", external_port=port), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with paceline.start(external("ppo", external_port=port, external_host="localhost"), tmp_path):
        assert addresses(tmp_path) == [f"localhost:{port}"]


@pytest.mark.slow
def test_an_added_worker_listens_on_the_next_port_unless_that_is_taken(tmp_path):
    with paceline.start(external("ppo", num_workers=1), tmp_path) as run:
        with Simulator(tmp_path, Counter.observation_space, Counter.action_space) as first:
            first.reset([9, 0, 0])
        port = int(addresses(tmp_path)[0].rpartition(":")[2]) + 1
        with socket.create_server(("127.0.0.1", port)), pytest.raises(InputError, match="in use"):
            run.set(num_workers=2)
        run.set(num_workers=2)
        wait_for(lambda: addresses(tmp_path)[1:] == [f"127.0.0.1:{port}"])
        serve(Counter(), f"127.0.0.1:{port}", token=token(tmp_path))
        check_count(run.result.summary, "ppo")


def test_settings_that_would_have_no_effect_are_refused_by_name():
    idle = {"env_config": {"g": 1}, "env_options": {"g": 1}, "evaluation_interval_steps": 10}
    idle |= {"env_wrappers": ["a:B"], "evaluation_episodes": 3, "hindsight": True}
    idle |= {"reproducible": True, "self_play": True, "init_from": "no-such-run"}
    idle |= {"num_workers": "auto"}
    for env, given in [("external", idle), ("Pendulum-v1", {"external_port": 5555})]:
        with pytest.raises(InputError) as refusal:
            paceline.plan(tiny("sac", env=env, **given))
        assert {line.partition("=")[0] for line in refusal.value.faults} == given.keys()


def test_a_preset_can_be_planned_without_its_env(command):
    code, out, _ = command("plan", "ppo-cartpole", "env=external")
    assert (code, "the first one declares the spaces" in out, "greedy" in out) == (0, True, False)
    assert paceline.plan(external("td3"))["replay_bytes"] is None


@pytest.mark.slow
def test_a_simulator_outlasts_a_lost_worker_a_restart_and_an_interrupt(tmp_path):
    run = tmp_path / "run"
    settings = external("sac", num_workers=1, total_steps=None, checkpoint_interval_s=0.5)

    def steps():
        return max((report["steps_sampled"] for report in read_reports(run)), default=0)

    def pid_of(kind):
        with contextlib.suppress(FileNotFoundError):
            roles = read_json(run / "run.json")["roles"]
            return next((role["pid"] for role in roles if role["role"] == kind), None)

    with Process(SUPPORT / "simulators.py", run, cwd=tmp_path) as simulator:
        with start_training(settings, tmp_path) as driver:
            driver.wait_for(lambda: steps() > 20)
            known = addresses(run)
            for kind in ("worker", "learner"):
                os.kill(pid := driver.wait_for(lambda k=kind: pid_of(k)), signal.SIGKILL)
                driver.wait_for(lambda k=kind, old=pid: pid_of(k) not in (None, old))
                before = steps()
                driver.wait_for(lambda before=before: steps() > before + 20)
                assert addresses(run) == known
            driver.popen.send_signal(signal.SIGINT)
            assert driver.wait() == 128 + signal.SIGINT
        assert f"Simulators connect to {known[0]}" in driver.stderr
        summary = paceline.resume(run, total_steps=steps() + 40).summary
        assert simulator.wait() == 0, simulator.stderr
    check_count(summary, "sac")
    check_counters(run, summary)


@pytest.mark.slow
def test_the_wait_for_the_first_simulator_can_be_interrupted_and_resumed(tmp_path):
    with start_training(external("ppo", num_workers=1), tmp_path) as driver:
        driver.wait_for(lambda: "Waiting for the first simulator" in driver.stderr)
        driver.popen.send_signal(signal.SIGINT)
        assert driver.wait() == 128 + signal.SIGINT
    with ThreadPoolExecutor() as pool:
        pool.submit(serve, Counter(), tmp_path / "run", patience_s=60)
        check_count(paceline.resume(tmp_path / "run").summary, "ppo")


@pytest.mark.slow
def test_the_client_is_a_package_without_torch_that_runs_the_manuals_robot(tmp_path):
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "-w", tmp_path, ROOT / "protos"], check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(tmp_path / "client")
    (metadata,) = tmp_path.glob("client/*/METADATA")
    needs = re.findall(r"Requires-Dist: (\w+)", metadata.read_text())
    assert needs == ["grpcio", "gymnasium", "numpy", "protobuf"]

    robot = re.search(r"# robot.py\n(.*?)```", (ROOT / "docs/simulators.md").read_text(), re.S)[1]
    without = "import sys; sys.modules.update(torch=None, ray=None, paceline_core=None)\n"
    own = {"PYTHONPATH": str(tmp_path / "client")}
    with Process("-c", without + robot, cwd=tmp_path, variables=own) as simulator:
        check_count(paceline.train(external("sac"), tmp_path / "runs/outside").summary, "sac")
        assert simulator.wait() == 0, simulator.stderr


@pytest.mark.slow
def test_the_javascript_example_trains_over_tls(tmp_path):
    example = ROOT / "examples/simulator"
    if not (shutil.which("node") and (example / "node_modules").exists()):
        pytest.skip("needs node, and `npm install` in examples/simulator")
    with subprocess.Popen(["node", example / "cartpole.js", tmp_path]) as node:
        try:
            summary = paceline.train(external("ppo", external_tls=True), tmp_path).summary
            wait_for(lambda: node.poll() is not None)
        finally:
            node.kill()
    assert node.returncode == 0
    check_count(summary, "ppo")
    # Its physics are gymnasium's.
    steps, env = paceline.read_transitions(tmp_path), make("CartPole-v1").unwrapped
    for obs, action, after in zip(steps["obs"], steps["action"], steps["next_obs"], strict=True):
        env.reset()
        env.state = obs.astype(float)
        assert env.step(action)[0] == pytest.approx(after, abs=1e-5)
