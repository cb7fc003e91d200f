"""`num_workers: auto` in whole runs, and the settings that would otherwise follow the count."""

import math
import textwrap

import numpy as np
import pytest

import paceline
from paceline.cli.status import describe_status, read_status
from paceline.storage.changes import with_live_changes
from paceline.storage.config import settings_from
from paceline_core.settings.resolved import live_values
from paceline_learner.pacing.ledger import Permit
from paceline_learner.serving.service import exploration_for
from running import TINY, TINY_ROUNDS, Process, least, read_json, read_reports, wait_for

AUTO = {"num_workers": "auto"}
# At this intensity the learner starves beside any number of workers, and at 400 one is too many.
SLEEPY = TINY | AUTO | {"env_config": {"sleep_s": 0.03}, "training_intensity": 1, "compile": False}
SLEEPY |= {"rollout_fragment_length": 2, "min_time_s_per_iteration": 0.2}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"reproducible": True}, "num_workers='auto': cannot be with reproducible"),
        ({"training_intensity": "free"}, "num_workers='auto': cannot be under .*=free"),
        ({"env": "external"}, "num_workers='auto': cannot be with env=external"),
        ({"num_workers": 2, "max_workers": 4}, "max_workers=4: has no effect without"),
        ({"max_workers": 0}, "max_workers=0: must be greater"),
        ({"num_workers": "many"}, "num_workers='many': must be a number, or auto"),
        ({"num_workers": 10_001}, "num_workers=10001: must be less"),
        (least("bc"), "num_workers='auto': an offline run takes no steps"),
    ],
)
def test_what_cannot_work_is_refused_by_name(wrong, message):
    with pytest.raises(paceline.InputError, match=message):
        settings_from(least("sac") | AUTO | wrong)


@pytest.mark.parametrize("algorithm", ["sac", "impala", "appo", "ppo"])
def test_the_natural_intensity_and_the_policy_lag_are_those_of_one_worker(algorithm):
    base = least(algorithm, training_intensity="natural")
    one, auto = (settings_from(base | own) for own in ({}, AUTO | {"max_workers": 500}))
    assert (auto.intensity, auto.lag_bound) == (one.intensity, one.lag_bound)


def test_the_plan_says_how_many_workers_can_be_of_use():
    rounds = paceline.plan(TINY_ROUNDS | AUTO | {"train_batch_size": 12})
    assert "has up to 3 workers" in str(rounds)
    assert "8 steps ahead for each worker" in str(paceline.plan(TINY | AUTO))


@pytest.mark.parametrize(("workers", "envs"), [(1, 1), (3, 1), (1, 4), (4, 2)])
def test_any_count_of_workers_covers_the_ladder_evenly(workers, envs):
    settings = settings_from(least("apex_dqn", num_envs_per_worker=envs) | AUTO)
    permits = [Permit(0, w, unroll, 0, False, 0) for w in range(workers) for unroll in range(1500)]
    rungs = [exploration_for(settings, permit) for permit in permits]
    exponents = [np.linspace(each.first_exponent, each.last_exponent, envs) for each in rungs]
    counts, _ = np.histogram(exponents, 4, (1, 1 + settings.training.exploration.spread))
    assert counts / np.size(exponents) == pytest.approx(4 * [0.25], abs=0.03)


def test_a_command_that_leaves_auto_drops_the_bound_that_was_set():
    first, saved = (settings_from(TINY | AUTO | own) for own in ({}, {"max_workers": 3}))
    assert with_live_changes(first, saved, live_values(first)).rollout.max_workers == 3
    fixed = with_live_changes(settings_from(TINY), saved, live_values(first))
    assert settings_from(fixed.flat()).rollout.worker_count == 1


@pytest.mark.slow
def test_the_count_is_kept_on_the_way_to_auto_and_through_a_resume(tmp_path, threads, monkeypatch):
    monkeypatch.setattr("paceline.runtime.autoscaler._WINDOW_S", math.inf)  # so it moves no further

    def count_after(run, **changes):
        run.set(**changes)
        return next(r for r in run if r["target_intensity"] == changes["training_intensity"])

    with paceline.start(TINY | {"num_workers": 3}, tmp_path) as run:
        assert count_after(run, num_workers="AUTO", training_intensity=1)["workers"] == 3
        assert count_after(run, max_workers=2, training_intensity=3)["workers"] == 2
        assert " of 2 up (auto)" in "\n".join(describe_status(read_status(tmp_path)))
        run.stop()
    total = run.result.summary["steps_sampled"] + 8
    assert paceline.resume(tmp_path, total_steps=total).summary["workers"] == 2
    assert "workers" not in paceline.resume(tmp_path, total_steps=total + 8, num_workers=1).summary


def workers_up(run):
    return sum(role["role"] == "worker" for role in read_json(run / "run.json")["roles"])


@pytest.mark.slow
def test_workers_come_and_go_and_every_update_is_counted(tmp_path):
    settings = SLEEPY | {"max_workers": 3, "evaluation_interval_steps": 200}
    with paceline.start(settings, tmp_path) as run:
        wait_for(lambda: workers_up(tmp_path) == 3)
        wait_for(lambda: "Raise max_workers" in read_status(tmp_path)["advice"])
        run.set(training_intensity=400)
        wait_for(lambda: workers_up(tmp_path) == read_reports(tmp_path)[-1]["workers"] == 1)
        run.set(total_steps=read_reports(tmp_path)[-1]["steps_sampled"] + 4)
        for _ in run:
            pass
    summary, raised_at = run.result.summary, read_status(tmp_path)["changes"][0]["step"]
    earned = raised_at - 8 + 400 * (summary["steps_sampled"] - raised_at)
    assert (summary["updates"], summary["restarts"]) == (earned // 8, 0)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_rays_autoscaler_sees_the_demand_come_and_go(tmp_path):
    """The roles that a run needs take three of the four CPUs, and a second worker the last."""
    script = f"""
        import paceline, ray
        from ray._raylet import GcsClient
        from ray.autoscaler.v2.sdk import get_cluster_resource_state
        from running import wait_for

        def demand():
            gangs = get_cluster_resource_state(client).pending_gang_resource_requests
            return [dict(each.resources_bundle) for gang in gangs for each in gang.requests]

        def free_cpus():
            return ray.available_resources().get("CPU", 0)

        settings = {SLEEPY | {"launcher": "ray"}!r}
        with paceline.private_ray(num_cpus=4), paceline.start(settings, "run") as run:
            client = GcsClient(ray.get_runtime_context().gcs_address)
            wait_for(lambda: demand() == 2 * [{{"CPU": 1}}] and free_cpus() == 0)
            run.set(training_intensity=400)
            wait_for(lambda: not demand() and free_cpus() == 1)
            run.stop()
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    with Process("script.py", cwd=tmp_path) as driver:
        assert driver.wait() == 0, driver.stderr
    assert max(report["workers"] for report in read_reports(tmp_path / "run")) == 4
