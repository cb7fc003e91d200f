"""Whole runs that train from a dataset."""

import csv
import os
import signal
import time
import urllib.request

import gymnasium
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline
from chaos import adam_steps
from paceline.metrics import sinks
from paceline.results import curves
from paceline.runtime.progress import Progress
from paceline.storage.run_directory import RunDirectory
from paceline_learner.algorithms.offline.iql import Iql
from paceline_learner.pacing.pacer import Pacer
from paceline_learner.pacing.policy_pacer import PolicyPacer
from running import (
    DEADLINE_S,
    as_arguments,
    read_json,
    read_reports,
    record,
    saved_state,
    saved_weights,
    slow,
    start_training,
    tiny_offline,
    wait_for,
)
from tracked import mlflow_runs, wandb_runs

STEPS, EPISODE = 50, 7
EVALUATED = {
    "env": "Pendulum-v1",
    "evaluation_interval_updates": 5,
    "evaluation_episodes": 2,
    "evaluation_max_episode_steps": 3,
}


def save_dataset(path, steps=STEPS):
    """Fits Pendulum. Step n sees n / 10 on its last axis, and is paid n."""
    number = np.arange(steps)
    obs, next_obs = (
        np.column_stack([np.cos(n), np.sin(n), n / 10]).astype(np.float32)
        for n in (number, number + 1)
    )
    np.savez(
        path,
        obs=obs,
        next_obs=next_obs,
        action=np.sin(number, dtype=np.float32)[:, None],
        reward=number.astype(float),
        terminated=number % EPISODE == EPISODE - 1,
        truncated=np.zeros(steps, bool),
    )
    return obs


@pytest.fixture(autouse=True)
def obs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_dataset("log.npz")


def iql(**others):
    return tiny_offline("iql", "log.npz") | others


def evaluated_at(run):
    return [line["step"] for line in RunDirectory(run).read_evaluations()]


@pytest.fixture
def drawn(spy):
    """For each update, its number, its batch, and the filter's mean."""

    def note(_, algorithm, batch, step):
        own = algorithm.policy.features.filter
        return step, batch, own and own.mean.numpy().copy()

    return spy(Iql, "update", note)


def steps_in(drawn):
    return {round(10 * each) for _, batch, _ in drawn for each in batch.obs["obs"][:, 2].tolist()}


def test_a_run_makes_its_updates_on_the_whole_dataset_and_counts_nothing_else(obs, drawn):
    own = {"observation_filter": "MeanStdFilter", "lr": [[0, 0.01], [140, 0]]}
    result = paceline.train(iql(total_updates=70, num_replay_shards=3, **own), "run")
    summary = result.summary
    assert [step for step, *_ in drawn] == list(range(1, 71))
    assert steps_in(drawn) == set(range(STEPS))
    for _, _, mean in drawn:
        np.testing.assert_allclose(mean, obs.mean(0), atol=1e-6)
    wanted = {"stopped_by": "total_updates", "updates": 70, "total_updates": 70, "lr": 0.005}
    wanted |= {"steps_sampled": 0, "episodes": 0, "steps_trained": 560, "replay_size": STEPS}
    assert {key: summary[key] for key in wanted} == wanted
    assert max(result.path.glob("checkpoints/*")).name == "step-000000000070"
    assert sorted(path.stem for path in result.path.glob("logs/*")) == [
        "learner",
        *(f"shard-{index}" for index in range(3)),
    ]


def test_returns_and_stacks_stay_within_their_episodes(drawn):
    own = {"n_step": 3, "frame_stack": 2, "clip_rewards": 30, "gamma": 0.5, "num_replay_shards": 2}
    paceline.train(iql(total_updates=60, **own), "run")
    seen = set()
    for _, batch, _ in drawn:
        stacks = (10 * batch.obs["obs"][:, :, 2]).round().int().tolist()
        for (before, step), reward, discount in zip(
            stacks, batch.reward, batch.discount, strict=True
        ):
            first = step - step % EPISODE
            ahead = range(step, min(step + 3, first + EPISODE, STEPS))
            assert before == max(step - 1, first)
            assert reward == sum(0.5**k * min(n, 30) for k, n in enumerate(ahead))
            assert discount == (0 if ahead.stop == first + EPISODE else 0.5 ** len(ahead))
            seen.add(step)
    assert seen == set(range(STEPS))


def test_a_resume_needs_no_source_and_takes_another_layout_and_an_env(drawn, tmp_path):
    run = paceline.train(iql(num_replay_shards=2), "run").path
    save_dataset("log.npz", steps=9)
    assert paceline.train(iql(total_updates=80), run, resume=True).summary["replay_size"] == STEPS
    (tmp_path / "log.npz").unlink()
    summary = paceline.resume(run, total_updates=150, num_replay_shards=3).summary
    assert [step for step, *_ in drawn] == list(range(1, 151))
    assert steps_in(drawn[12:80]) == steps_in(drawn[80:]) == set(range(STEPS))
    assert (summary["updates"], summary["replay_size"]) == (150, STEPS)
    assert set(adam_steps(saved_state(run))) == {150}
    changes = RunDirectory(run).read_changes()
    assert [(each["step"], each["to"]) for each in changes] == [(12, 80), (80, 150)]

    with pytest.raises(paceline.InputError, match=r"dataset=.*cannot change"):
        paceline.resume(run, total_updates=200, dataset="other.npz")
    with pytest.raises(paceline.InputError, match="is 0 from update 150 on"):
        paceline.resume(run, total_updates=200, lr=[[0, 0.1], [150, 0]])
    with pytest.raises(paceline.InputError, match="its spaces are not those of the run"):
        paceline.resume(run, total_updates=200, env="CartPole-v1")
    paceline.resume(run, total_updates=157, **EVALUATED)
    assert evaluated_at(run) == [150, 155, 157]


def test_an_env_is_evaluated_by_updates_and_every_view_has_them_as_its_axis(command, tmp_path):
    settings = iql(**EVALUATED, tensorboard=True)
    code, out, _ = command("train", *as_arguments(settings), "--out", "run")
    run = tmp_path / "run"
    assert (code, evaluated_at(run)) == (0, [5, 10, 12])
    for text in ("iql on log.npz", "updates 12 of 12", "dataset 50 steps", "greedy", "critic_loss"):
        assert text in out
    assert "episode" not in out
    assert (run / "checkpoints/best/policy.safetensors").exists()

    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [each.step for each in board.Scalars("evaluation/evaluation_return_mean")] == [5, 10, 12]
    updates = [report["updates"] for report in read_reports(run)]
    assert [each.step for each in board.Scalars("train/updates")] == updates
    assert not [tag for tag in board.Tags()["scalars"] if tag.startswith("rollout/")]

    runs = [RunDirectory(run)]
    fields = curves.usual_fields(runs)
    assert fields == ("updates", "evaluation_return_mean")
    (curve,), _ = curves.read_curves(runs, *fields)
    assert curve.runs[0][0].tolist() == [5, 10, 12]

    status = command("status", "run")[1]
    assert "reached total_updates" in status
    assert "12 of 12" in status
    assert "workers" not in status


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_without_an_env_the_policy_is_kept_and_evaluate_asks_for_one(command, obs, capsys):
    run = paceline.train(iql(), "run", progress=True).path
    assert "12/12 updates" in capsys.readouterr().err
    assert curves.usual_fields([RunDirectory(run)]) == ("updates", "actor_loss")
    assert np.abs(paceline.load_policy(run).act_batch(obs)).max() <= 1
    code, _, err = command("evaluate", "run")
    assert (code, "as in env=Pendulum-v1" in err) == (2, True)
    # The data's actions lie within 1, and the env's within 2.
    short = {"episodes": 1, "evaluation_max_episode_steps": 3}
    assert paceline.evaluate(run, env="Pendulum-v1", **short)["length_mean"] == 3
    narrower = {"gymnasium.wrappers:RescaleAction": {"min_action": -0.5, "max_action": 0.5}}
    with pytest.raises(paceline.InputError, match="action was Box"):
        paceline.evaluate(run, env="Pendulum-v1", env_wrappers=[narrower], **short)


def test_an_env_that_is_given_later_evaluates_no_policy_under_an_earlier_number(tmp_path):
    save_dataset(tmp_path / "a.npz")
    run = paceline.train(tiny_offline("bc", tmp_path / "a.npz"), tmp_path / "run").path
    paceline.resume(run, EVALUATED, total_updates=17)
    assert evaluated_at(run) == [15, 17]


@pytest.mark.parametrize("source", ["a.npz", "recorded"])
def test_a_dataset_without_masks_is_evaluated_under_those_of_its_env(tmp_path, source):
    def unmasked():
        env = gymnasium.make("Taxi-v4")
        reset, step = env.reset, env.step
        env.reset = lambda **given: (reset(**given)[0], {})
        env.step = lambda action: (*step(action)[:4], {})
        return env

    steps = paceline.read_transitions(record(tmp_path / "recorded", unmasked))
    np.savez(tmp_path / "a.npz", **steps)
    settings = tiny_offline("iql", tmp_path / source, **EVALUATED | {"env": "Taxi-v4"})
    assert "takes every action as allowed" in str(paceline.plan(settings))
    run = paceline.train(settings | {"evaluation_max_episode_steps": 50}, tmp_path / "run").path
    assert paceline.evaluate(run, episodes=3)["return_mean"] == -50  # a forbidden action costs 10


def test_the_plan_tells_of_the_dataset_and_refuses_what_does_not_fit_it():
    plan = paceline.plan(iql(total_updates=25))
    assert (plan["dataset_steps"], plan["dataset_episodes"], plan["total_updates"]) == (50, 8, 25)
    for text in ("4.0 passes", "not evaluated", "ends after 25 updates", "the whole dataset"):
        assert text in str(plan)
    for changes, fault in [
        ({"env": "CartPole-v1"}, r"dataset='log\.npz': obs is"),
        ({"dataset": "absent"}, "dataset=.*absent.*: must be"),
        ({"num_replay_shards": 51}, "more than the dataset's 50 steps"),
        ({"callbacks": "toy_callbacks:Witness"}, "on_episode_end and on_sample_end would never"),
    ]:
        with pytest.raises(paceline.InputError, match=fault):
            paceline.plan(iql(**changes))


def test_a_dataset_that_outgrows_the_machine_is_refused(monkeypatch):
    monkeypatch.setattr("paceline.planning.plan.memory_bytes", lambda: 1000)
    with pytest.raises(paceline.InputError, match=r"dataset='log\.npz': replay would take"):
        paceline.train(iql(), "run")


def test_a_live_run_is_steered_by_updates(tmp_path):
    with paceline.start(iql(total_updates=10**9), "run") as run:
        next(report for report in run if report["updates"])
        with urllib.request.urlopen(read_json(run.path / "run.json")["metrics_url"]) as page:
            families = text_string_to_metric_families(page.read().decode())
            metrics = {each.name: each.value for family in families for each in family.samples}
        with pytest.raises(paceline.InputError, match="takes only total_updates, env_options"):
            run.set(lr=0.1)
        run.set(total_updates=None)
    assert (metrics["paceline_goal_updates"], metrics["paceline_workers_wanted"]) == (10**9, 0)
    assert metrics["paceline_replay_capacity_steps"] == STEPS
    assert (metrics["paceline_progress_steps"], "paceline_goal_steps" in metrics) == (0, False)
    assert (run.result.summary["stopped_by"], run.result.summary["total_updates"]) == ("user", None)

    summary = paceline.resume("run", max_time_s=0.01).summary
    assert summary["stopped_by"] == "max_time_s"
    with paceline.start(iql(total_updates=10**9), "other") as run:
        next(report for report in run if report["updates"] > 3)
        run.set(total_updates=3)
        assert run.wait().summary["stopped_by"] == "total_updates"


def test_the_learner_stands_still_while_the_driver_is_stopped(monkeypatch, spy):
    take, held = Progress.take, []
    pacers = spy(Pacer, "expect_driver_within", lambda _, pacer, __: pacer)
    fetches = spy(PolicyPacer, "wait_for_updates")

    def stands_still_once(progress, status):
        if status.updates and not held:
            wait_for(lambda: pacers[0].driver_is_late)
            before = len(fetches)
            wait_for(lambda: pacers[0].position >= sum(due.updates for due in fetches[:before]))
            time.sleep(0.2)  # in which a learner that was not held back would fetch again
            assert len(fetches) <= before + 1  # one may have been on its way
            held.append(sum(due.updates for due in fetches))
            assert pacers[0].position <= held[0]
        take(progress, status)
        progress.wall_s += 1000 * bool(held and status.updates > held[0])

    monkeypatch.setattr("paceline_learner.serving.service._DRIVER_SILENCE_S", 0.05)
    monkeypatch.setattr("paceline_learner.off_policy.loop._MOST_BATCHES", 1)
    monkeypatch.setattr(Progress, "take", stands_still_once)
    summary = paceline.train(iql(total_updates=None, max_time_s=999), "run").summary
    assert summary["updates"] > held[0]


def test_a_seed_gives_the_same_weights():
    def weights(out, seed):
        own = {"total_updates": 40, "num_replay_shards": 2, "reproducible": True, "seed": seed}
        return saved_weights(paceline.train(tiny_offline("td3_bc", "log.npz", **own), out).path)

    np.testing.assert_equal(first := weights("a", 1), weights("b", 1))
    with pytest.raises(AssertionError):
        np.testing.assert_equal(first, weights("c", 2))


@pytest.mark.parametrize("launcher", [slow("local"), slow("ray")])
def test_the_total_is_exact_through_a_killed_learner_a_signal_and_another_layout(
    tmp_path, launcher, threads
):
    run, own = tmp_path / "run", {"num_workers": None, "launcher": launcher, "compile": False}
    settings = iql(total_updates=10**9, **own, **EVALUATED) | {"evaluation_interval_updates": 100}

    def latest(field):
        return (read_reports(run) or [{}])[-1].get(field, 0)

    with start_training(settings, tmp_path) as driver:
        driver.wait_for(lambda: (run / ".checkpointed").exists() and latest("evaluations"))
        (tmp_path / "log.npz").unlink()
        roles = read_json(run / "run.json")["roles"]
        assert [role["role"] for role in roles] == ["learner", "shard", "evaluator"]
        os.kill(roles[0]["pid"], signal.SIGKILL)
        driver.wait_for(lambda: latest("restarts") and latest("updates") > 200)
        driver.popen.send_signal(signal.SIGINT)
        assert driver.wait() == 128 + signal.SIGINT
        assert "Going on from update " in driver.stderr
    total = read_json(run / "summary.json")["updates"] + 7
    summary = paceline.resume(
        run, total_updates=total, num_replay_shards=3, launcher="local"
    ).summary
    assert (summary["updates"], summary["restarts"], summary["replay_size"]) == (total, 1, STEPS)
    assert set(adam_steps(saved_state(run))) == {total}
    for steps in (evaluated_at(run), [report["updates"] for report in read_reports(run)]):
        assert (steps, steps[-1]) == (sorted(steps), total)


@pytest.mark.slow
def test_a_sweep_compares_offline_runs_and_goes_on_without_the_source(command, tmp_path):
    settings = {key: value for key, value in iql(**EVALUATED).items() if key != "total_updates"}
    sweep = ["sweep", *as_arguments(settings), "--grid", "beta=1,2", "--out", "sweep"]
    code, _, err = command(*sweep)
    assert (code, "give one of total_updates, max_time_s" in err) == (2, True)
    assert command(*sweep, "total_updates=6")[0] == 0
    (tmp_path / "log.npz").unlink()
    code, out, _ = command(*sweep, "total_updates=9")
    assert (code, "best greedy" in out, "Curves: " in out) == (0, True, True)
    with (tmp_path / "sweep/results.csv").open() as file:
        assert [row["updates"] for row in csv.DictReader(file)] == ["9", "9"]


@pytest.mark.slow
def test_the_trackers_have_updates_as_their_x(tmp_path, monkeypatch):
    monkeypatch.setattr(sinks, "PATIENCE_S", DEADLINE_S)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := str(tmp_path / "store"))
    paceline.train(iql(**EVALUATED, trackers=["wandb", "mlflow"]), "run")
    for tracked in (*wandb_runs(tmp_path).values(), *mlflow_runs(store).values()):
        assert [x for x, _ in tracked.curves["evaluation/evaluation_return_mean"]] == [5, 10, 12]
        assert tracked.curves["train/updates"][-1] == (12, 12)
