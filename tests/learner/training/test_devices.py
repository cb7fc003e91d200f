"""A GPU trains as a CPU does. Without one, `pretend_gpu` holds the learner to its rules."""

import itertools
import os

import numpy as np
import pytest
import torch

import paceline
from paceline_core.errors import InputError
from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.parallel.group import Group
from paceline_learner.trainer import Trainer
from paceline_learner.training.devices import choose_device
from paceline_learner.training.optimiser import Optimiser
from parts.pretend_gpu import Graph, pretend_gpu
from running import (
    OFFLINE,
    TINY,
    TINY_ROUNDS,
    least,
    read_reports,
    record,
    saved_weights,
    slow,
    tiny_offline,
)
from toy_envs import Counter

FALLING = [[0, 0.01], [48, 0.001]]
FIXED = {"num_workers": 0, "reproducible": True, "total_steps": 48, "lr": FALLING}
PIXELS = {"env": "space_envs:Drift", "frame_stack": 2}
FILTERED = {"observation_filter": "MeanStdFilter"}
# In one pass, or the shuffles would depend on how soon the learner hears of a stop.
STOPPING = {"kl_stop": 1e-4, "training_intensity": 1, "minibatch_size": 2}
# Each kind of device has its own random numbers, so these draw none in their updates.
CASES = {
    "sac": TINY | PIXELS,
    "td3": TINY | {"target_noise": 0},
    "ddpg": TINY | FILTERED,
    "apex_ddpg": TINY,
    "dqn": TINY | {"env": "space_envs:Doors", "target_network_update_freq": 12},
    "apex_dqn": TINY | PIXELS,
    "ppo": TINY_ROUNDS | FILTERED | STOPPING | {"clip_param": FALLING, "kl_target": 1e-5},
    "a2c": TINY_ROUNDS | {"env": "space_envs:Lock", "entropy_coeff": FALLING},
    "impala": TINY_ROUNDS | {"minibatch_size": 8, "training_intensity": 1},
    "appo": TINY_ROUNDS | PIXELS | {"target_network_update_freq": 12},
}


def plain_case(name):
    """An algorithm with its defaults, on the first of two envs whose actions it takes."""
    settings = resolve(least(name))
    reason = settings.training.why_incompatible(
        Spaces.of(Counter.observation_space, Counter.action_space)
    )
    base = TINY_ROUNDS if settings.on_policy else TINY
    return base | ({"env": "space_envs:Doors"} if reason else {})


# A pretended GPU draws the same numbers as the CPU, so these may use noise.
PLAIN = {name: plain_case(name) for name in ["sac", "td3", *sorted(ALGORITHMS.keys() - CASES)]}


SEQUENCES = {"recurrent_size": 4, "max_seq_len": 3, "burn_in": 2}
RECURRENT = {
    "apex_dqn": TINY | SEQUENCES | {"env": "space_envs:Doors", "recurrent": "lstm"},
    "ddpg": TINY | SEQUENCES | {"recurrent": "gru"},
}


def train(out, algorithm, cases=CASES, **changes):
    settings = cases[algorithm] | FIXED | {"algorithm": algorithm}
    if algorithm in OFFLINE:
        dataset = record(out.with_name(f"{out.name}-data"), settings["env"])
        settings = tiny_offline(algorithm, dataset, reproducible=True)
    summary = paceline.train(settings | changes, out)
    return summary.summary, saved_weights(out)


def figures(summary):
    return {k: v for k, v in summary.items() if k.endswith(("_loss", "_skipped", "kl_coeff"))}


@pytest.mark.parametrize(
    ("algorithm", "cases"),
    [(a, CASES) for a in CASES] + [slow(a, cases) for cases in (PLAIN, RECURRENT) for a in cases],
)
def test_every_algorithm_keeps_cudas_rules_and_trains_alike_as_a_graph(tmp_path, algorithm, cases):
    on_cpu, weights = train(tmp_path / "cpu", algorithm, cases)
    replays = Graph.replays
    with pretend_gpu():
        on_gpu, found = train(tmp_path / "gpu", algorithm, cases, device="auto", compile=True)
    assert (on_gpu["device"], on_gpu["compiled"]) == ("cuda", True)
    assert Graph.replays > replays
    assert figures(on_gpu) == figures(on_cpu)
    np.testing.assert_equal(found, weights)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["flash_sac", "td3", "apex_dqn", "ppo", "impala"])
def test_several_learners_keep_cudas_rules_with_collectives_in_their_graphs(
    tmp_path, algorithm, threads, spy
):
    cases, two = PLAIN | CASES, {"num_workers": 1, "num_learners": 2}
    on_cpu, weights = train(tmp_path / "cpu", algorithm, cases, **two)
    replays, devices = Graph.replays, spy(Group, "join", lambda _, group, *__: str(group.device))
    with pretend_gpu(count=2):
        on_gpu, found = train(
            tmp_path / "gpu", algorithm, cases, device="auto", compile=True, **two
        )
        assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo"
    assert sorted(devices) == ["cuda:0", "cuda:1"]
    assert on_gpu["compiled"]
    assert Graph.replays > replays
    assert figures(on_gpu) == figures(on_cpu)
    np.testing.assert_equal(found, weights)


def test_each_learner_of_a_machine_needs_a_gpu_of_its_own():
    notices = []
    with pretend_gpu(count=3):
        assert str(choose_device("cuda:1", learners=2, rank=1)) == "cuda:2"
        assert str(choose_device("auto", notices.append, learners=4)) == "cpu"
        with pytest.raises(InputError, match="finds 3 CUDA devices, and each of num_learners=3"):
            choose_device("cuda:1", learners=3)
    assert "each of num_learners=4 needs its own" in notices[0]


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
def test_two_gpus_train_as_one(tmp_path, graphs):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    own = {"lr": 3e-4, "device": "cuda", "compile": graphs, "num_workers": 1}
    _, weights = train(tmp_path / "one", "impala", **own)
    _, found = train(tmp_path / "two", "impala", **own, num_learners=2)
    for name, of_one in weights.items():
        assert np.isclose(found[name], of_one, atol=3e-5).mean() > 0.98, name


def test_graphs_have_to_be_asked_for_and_a_checkpoint_moves_between_devices(tmp_path, spy):
    train(tmp_path, "sac", PLAIN)
    tf32 = spy(Trainer, "record_update", lambda *_: torch.backends.cuda.matmul.allow_tf32)
    with pretend_gpu():
        summary = paceline.resume(tmp_path, device="cuda", total_steps=80).summary
        assert (set(tf32), torch.backends.cuda.matmul.allow_tf32) == ({True}, False)
    assert (summary["device"], summary["compiled"], summary["updates"]) == ("cuda", False, 18)
    assert paceline.resume(tmp_path, device="cpu", total_steps=96).summary["updates"] == 22
    assert {report["device"] for report in read_reports(tmp_path)} == {"cpu", "cuda"}


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        (lambda q: q + torch.ones(len(q)), "mixes tensors"),
        (lambda q: q * torch.tensor(2.0), "mixes tensors"),
        (lambda q: q * q.detach().numpy().mean(), "numpy is given"),
        (lambda q: q if q.mean() > 0 else -q, "__bool__ waits"),
        (lambda q: q * q.max().item(), "item waits"),
        (lambda q: q + q[q > 0].sum(), "__getitem__ waits"),
        (lambda q: q + q.cpu().sum().to(q.device), "a blocking copy waits"),
    ],
)
@pytest.mark.slow
def test_the_check_finds_a_planted_fault(tmp_path, monkeypatch, fault, rule):
    loss = Dqn.q_loss
    monkeypatch.setattr(Dqn, "q_loss", lambda dqn, q, *rest: loss(dqn, fault(q), *rest))
    with pretend_gpu(), pytest.raises(paceline.RunError, match=rule):
        train(tmp_path, "dqn", device="cuda", max_failures=1)


def spoil(monkeypatch, calls):
    count, minimise = itertools.count(), Optimiser.minimise
    monkeypatch.setattr(
        Optimiser,
        "minimise",
        lambda o, loss, *rest: minimise(o, loss / (next(count) not in calls), *rest),
    )


@pytest.mark.parametrize("algorithm", ["dqn", "a2c"])
def test_a_skip_that_is_found_late_ends_as_one_found_at_once(tmp_path, monkeypatch, algorithm):
    results = []
    for device in ("cpu", "cuda"):
        with monkeypatch.context() as patches, pretend_gpu():
            spoil(patches, calls={2, 9})
            summary, weights = train(tmp_path / device, algorithm, device=device)
        results.append((summary["updates_skipped"], weights))
    assert results[0][0] == 2
    np.testing.assert_equal(*results)


@pytest.mark.slow
def test_skips_without_end_fail_the_run_also_when_found_late(tmp_path, monkeypatch):
    spoil(monkeypatch, calls=range(10**6))
    with pretend_gpu(), pytest.raises(paceline.RunError, match="100 updates in a row"):
        train(tmp_path, "dqn", device="cuda", total_steps=1000)


def test_weights_that_fail_on_their_way_out_fail_the_run(tmp_path, spy, built):
    def poison(_, dqn, *rest):
        dqn.network.biases[0].data.fill_(-torch.inf)  # which a ReLU hides from every loss

    spy(Dqn, "update", poison)
    failure = r"learner failed: .*weights are no longer finite"
    with pretend_gpu(), pytest.raises(paceline.RunError, match=failure):
        train(tmp_path, "dqn", device="cuda")
    assert len(built) == 1


def test_auto_trusts_no_gpu_that_cannot_compute(tmp_path, monkeypatch, caplog):
    def ones(*shape, device=None, ones=torch.ones, **options):
        if device is not None and torch.device(device).type == "cuda":
            raise RuntimeError("no kernel image is available\nand much advice")
        return ones(*shape, device=device, **options)

    monkeypatch.setattr(torch, "ones", ones)
    with pretend_gpu():
        assert train(tmp_path, "dqn", device="auto")[0]["device"] == "cpu"
        for name, why in (("cuda", "no kernel image is available; use"), ("cuda:1", "finds 1")):
            with pytest.raises(InputError, match=f"device='{name}'.*{why}"):
                choose_device(name)
    assert caplog.text.count("does not use the GPU, since a first product on it failed") == 1


@pytest.mark.slow
def test_bf16_convolutions_round_the_learners_features_alone(tmp_path, built):
    _, exact = train(tmp_path / "exact", "apex_dqn")
    _, rounded = train(tmp_path / "rounded", "apex_dqn", bf16_convolutions=True)
    assert {each.dtype for each in rounded.values()} == {np.dtype("float32")}
    assert not np.array_equal(exact["network.weights.0"], rounded["network.weights.0"])
    obs = {"obs": torch.randint(256, (4, 2, 6, 6, 1), dtype=torch.uint8)}
    acting = paceline.load_policy(tmp_path / "rounded")._policy.features
    for network, in_bf16 in (built[1].features, 1), (built[1].target_features, 1), (acting, 0):
        features = network(obs)
        assert torch.equal(features, features.bfloat16().float()) == in_bf16
    with pytest.raises(InputError, match=r"bf16_convolutions=.*has no effect"):
        train(tmp_path / "plain", "dqn", bf16_convolutions=True)


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("algorithm", CASES)
def test_updates_on_a_gpu_agree_with_the_cpu(tmp_path, monkeypatch, algorithm, graphs):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("paceline_learner.learner.prepare", lambda _: None)  # which is TF32
    _, weights = train(tmp_path / "cpu", algorithm, lr=3e-4)
    summary, found = train(tmp_path / "cuda", algorithm, lr=3e-4, device="cuda", compile=graphs)
    assert summary["compiled"] == graphs
    for name, on_cpu in weights.items():
        # Adam turns a gradient that is all rounding into a full step, so a few may differ.
        assert np.isclose(found[name], on_cpu, atol=3e-5).mean() > 0.98, name
