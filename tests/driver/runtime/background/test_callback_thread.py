"""Callbacks as instances, the numbers that they add, and `Stop`."""

import itertools
import json
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

import paceline
from paceline.algorithms import Sac
from paceline.metrics.server import MetricsServer
from paceline.storage.config import settings_from
from paceline_core import user_code
from paceline_core.roles.custom_numbers import MAX_KEYS
from paceline_learner.pacing.ledger import Ledger, Terms
from paceline_learner.pacing.stats import Stats, status_of
from paceline_protos.v1.learner_pb2 import SettleRequest, Status
from running import read_json, read_reports, saved_state, slow, tiny
from toy_envs import Counter

EVALUATED = {"evaluation_interval_steps": 12, "evaluation_episodes": 2}
ODD_KEY = 'a/b "c"\\{d}=é'


class Keeper:
    """Cannot be pickled, needs an argument, and has state that is named like a hook."""

    def __init__(self, name):
        self.name, self.lock, self.on_policy = name, threading.Lock(), False
        self.reports, self.results = [], []

    def on_report(self, report):
        self.reports.append(report)

    def on_evaluation(self, result):
        self.results.append(json.loads(json.dumps(result)))
        assert result == self.results[-1]
        result["returns"].clear()


def stop(_):
    raise paceline.Stop


def train(path, *callbacks, **settings):
    return paceline.train(tiny("sac", callbacks=callbacks, **settings), path).summary


def evaluations(run):
    return list(map(json.loads, (run / "evaluations.jsonl").read_text().splitlines()))


def custom(report):
    return {key: value for key, value in report.items() if key.startswith("custom_")}


def test_instances_see_every_report_and_evaluation_and_go_on_in_a_resume(tmp_path, monkeypatch):
    first, second = Keeper("a"), Keeper("a")
    train(tmp_path, first, second, **EVALUATED)
    assert [result["step"] for result in first.results] == [12, 24]
    paceline.resume(tmp_path, total_steps=36)
    assert first.results == second.results == evaluations(tmp_path)
    assert first.results[-1]["step"] == 36
    assert first.reports == second.reports == read_reports(tmp_path)

    monkeypatch.setattr(user_code, "_held", {})  # as in another process
    paceline.load_policy(tmp_path)
    with pytest.raises(paceline.InputError, match=r"Keeper.*state is not saved; give this setting"):
        paceline.resume(tmp_path, total_steps=48)
    train(tmp_path / "other", first)
    paceline.train(
        tiny("sac", callbacks=(third := Keeper("b")), total_steps=48, **EVALUATED),
        tmp_path,
        resume=True,
    )
    assert (third.results[-1]["step"], second.results[-1]["step"]) == (48, 36)


def test_on_evaluation_without_evaluations_is_warned_of(tmp_path, caplog):
    train(tmp_path, Keeper("a"))
    assert caplog.messages == ["on_evaluation is never called without evaluation_interval_steps."]


@pytest.mark.parametrize(
    ("callbacks", "words"),
    [
        (2 * [Keeper("a")], "is listed twice"),
        ([object()], "objects with methods such as on_report"),
        ([print], "no class"),
        ([Keeper], "you can give an instance"),
        ([type("Odd", (), {"on_step": print})()], "on_step would never be called"),
        ([SimpleNamespace(on_report=lambda: 0)], "def on_report(self, report)"),
        ([SimpleNamespace(on_report=3)], "def on_report(self, report)"),
        ([SimpleNamespace(on_sample_end=id, lock=threading.Lock())], "a callback of its own"),
    ],
)
def test_a_bad_instance_is_refused_before_the_start(tmp_path, callbacks, words):
    with pytest.raises(paceline.InputError, match=f"callbacks=.*{re.escape(words)}"):
        train(tmp_path, *callbacks, num_workers=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("launcher", ["local", slow("ray")])
def test_workers_get_a_copy_of_an_instance_and_the_driver_keeps_the_original(tmp_path, launcher):
    class Scaled:
        def __init__(self, scale):
            self.scale, self.fragments, self.episodes = scale, 0, 0

        def on_sample_end(self, steps):
            self.fragments += 1
            return {"size": self.scale * len(steps["t"])}

        def on_episode_end(self, episode):
            self.episodes += 1

    summary = train(tmp_path, mine := Scaled(10), Keeper("a"), num_workers=1, launcher=launcher)
    assert (summary["custom_size"], mine.fragments, mine.episodes) == (40, 0, summary["episodes"])


@pytest.mark.parametrize("hook", ["on_report", "on_episode_end", "on_evaluation"])
def test_stop_finishes_the_run_and_other_callbacks_miss_nothing(tmp_path, hook):
    stopper, keeper = SimpleNamespace(**{hook: stop}), Keeper("a")
    summary = train(tmp_path, stopper, keeper, total_steps=None, **EVALUATED)
    assert (summary["status"], summary["stopped_by"]) == ("finished", "callback")
    assert saved_state(tmp_path)["books"]["ledger"]["steps_sampled"] == summary["steps_sampled"]
    assert (keeper.reports, keeper.results) == (read_reports(tmp_path), evaluations(tmp_path))


def test_a_repeated_job_leaves_what_a_callback_has_stopped_and_resume_goes_on(tmp_path):
    settings = tiny("sac", callbacks=SimpleNamespace(on_episode_end=stop), total_steps=None)
    summary = paceline.train(settings, tmp_path).summary
    assert paceline.train(settings, tmp_path, resume=True).summary == summary
    assert paceline.resume(tmp_path).summary["episodes"] > summary["episodes"]


@pytest.mark.parametrize("where", ["on_sample_end", "env"])
def test_stop_anywhere_else_fails_the_run_at_once_and_says_why(tmp_path, monkeypatch, where):
    if where == "env":
        monkeypatch.setattr(Counter, "step", lambda env, action: stop(action))
    with pytest.raises(paceline.RunError, match=r"(?s)Stop finishes a run only from.* in stop"):
        train(tmp_path, SimpleNamespace(on_sample_end=stop))
    assert read_json(tmp_path / "summary.json")["restarts"] == 0


def test_a_callback_can_read_steer_and_stop_its_live_run(tmp_path):
    started, actions = threading.Event(), []

    def steers(episode):
        started.wait()
        run.set(training_intensity=4)

    def stops(report):
        started.wait()
        actions.append(run.policy().act([0, 1, 2]))
        if report["target_intensity"] == 4:
            run.stop()

    callback = SimpleNamespace(on_episode_end=steers, on_report=stops)
    settings = tiny("sac", callbacks=callback, total_steps=None, checkpoint_interval_s=0.01)
    with paceline.start(settings, tmp_path) as run:
        started.set()
        assert run.wait().summary["stopped_by"] == "user"
    assert actions[-1] == paceline.load_policy(tmp_path).act([0, 1, 2])


def test_numbers_reach_the_reports_the_summary_and_prometheus(tmp_path, spy):
    servers, calls = (
        spy(MetricsServer, "__init__", lambda _, server, *__: server),
        itertools.count(),
    )
    callback = SimpleNamespace(
        on_report=lambda report: {"twice": 2 * report["wall_s"], ODD_KEY: True, "none": None},
        on_sample_end=lambda steps: {"id": steps["unroll_id"][:1], "nan": np.nan},
        on_episode_end=lambda episode: {"length": torch.tensor(episode["length"])},
        on_evaluation=lambda result: None if next(calls) else {"first": result["step"]},
    )
    summary = train(tmp_path, callback, metrics_num_episodes_for_smoothing=3, **EVALUATED)

    # Fragments 3, 4 and 5 are the last, and so are episodes of 5, 3 and 5 steps.
    numbers = {"twice": 2 * summary["wall_s"], ODD_KEY: 1, "id": 4, "length": 13 / 3, "first": 12}
    unknown = {"custom_none": None, "custom_nan": None}
    assert custom(summary) == {f"custom_{key}": value for key, value in numbers.items()} | unknown
    reports = read_reports(tmp_path)
    assert custom(reports[-1]) == custom(summary)
    assert all(report["custom_twice"] == 2 * report["wall_s"] for report in reports)
    assert served(servers[0], "custom_value") == numbers


def served(server, name):
    families = text_string_to_metric_families(generate_latest(server).decode())
    (family,) = (each for each in families if each.name == f"paceline_{name}")
    return {label: s.value for s in family.samples for label in s.labels.values()}


def test_what_a_loss_logs_is_served_with_the_other_numbers():
    server = MetricsServer(settings_from(tiny("sac")))
    server.close()
    status = Status(losses={"critic_loss": 1, "custom_gap": 2})
    server.training.show(status, server.training._shown[1])
    assert served(server, "custom_value") == {"gap": 2}
    assert served(server, "algorithm_value") == {"critic_loss": 1}


def test_anything_but_a_mapping_is_no_number(tmp_path):
    assert not custom(train(tmp_path, SimpleNamespace(on_report=len, on_sample_end=list)))


@pytest.mark.parametrize(
    ("hook", "returned", "words"),
    [
        ("on_report", {"a": "1"}, "'a' must be one number, and is '1'"),
        ("on_sample_end", {"a": np.zeros(2)}, "'a' must be one number"),
        slow("on_report", {"a": {"b": 1}}, "'a' must be one number"),
        slow("on_report", {"a": 1j}, "'a' must be one number"),
        ("on_episode_end", {3: 1}, "the key 3 cannot name a number"),
        slow("on_report", {"a\x1b[2J": 1}, r"the key 'a\x1b[2J' cannot"),
        slow("on_report", {"a" * 101: 1}, "1 to 100 characters"),
    ],
)
def test_a_bad_number_fails_the_run_and_is_named(tmp_path, hook, returned, words):
    with pytest.raises(paceline.RunError, match=f"{hook} returned what.*{re.escape(words)}"):
        train(tmp_path, SimpleNamespace(**{hook: lambda _: returned}))
    paceline.load_policy(tmp_path)


def test_keys_that_never_repeat_fail_the_run(tmp_path):
    callback = SimpleNamespace(on_episode_end=lambda episode: {str(episode["episode_id"]): 1})
    with pytest.raises(paceline.RunError, match=f"at most {MAX_KEYS} keys"):
        train(tmp_path, callback, total_steps=None, learning_starts=10_000, replay_capacity=10_000)
    assert len(custom(read_json(tmp_path / "summary.json"))) == MAX_KEYS


def test_two_callbacks_cannot_share_a_key(tmp_path):
    callbacks = [SimpleNamespace(on_report=lambda _: {"a": 1}) for _ in range(2)]
    with pytest.raises(paceline.RunError, match="on_report already gives 'a'"):
        train(tmp_path, *callbacks)


@pytest.mark.parametrize(
    ("hooks", "hidden"),
    [
        (["on_report"], "the loss"),
        (["on_sample_end"], "on_sample_end"),
        slow(["on_sample_end", "on_episode_end"], "on_sample_end and the loss"),
    ],
)
def test_a_key_that_different_roles_give_is_warned_of_once(tmp_path, caplog, hooks, hidden):
    class Logs(Sac):
        def actor_loss(self, *arguments):
            self.log("a", 1.0)
            return super().actor_loss(*arguments)

    callback = SimpleNamespace(**dict.fromkeys(hooks, lambda _: {"a": 2}))
    settings = tiny("sac", callbacks=callback) | {"algorithm": Logs}
    summary = paceline.train(settings, tmp_path).summary
    assert summary["custom_a"] == (2 if "the loss" in hidden else 1)
    assert f"custom_a leaves out the number from {hidden}," in caplog.messages[-1]
    assert len(caplog.messages) == len(set(caplog.messages))


def test_all_workers_together_have_the_same_limit_and_the_user_is_told():
    stats, ledger = Stats(1, [1], window=3), Ledger(Terms(1, 1, 1, 0, 0, None))
    for worker in range(MAX_KEYS + 1):
        assert not status_of(ledger, stats, "").notices
        stats.add(0, SettleRequest(custom={f"of_{worker}": 1}))
    status = status_of(ledger, stats, "")
    assert (len(status.custom_means), len(status.notices)) == (MAX_KEYS, 1)
