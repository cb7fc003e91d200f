"""All that shows a run's numbers knows policies and self-play. A policy's name may be any text."""

import csv
import io
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline
from paceline.cli.display import Display, PlainConsole, report_rows
from paceline.cli.status import _advice
from paceline.metrics.collectors import TrainingMetrics
from paceline.metrics.server import MetricsServer
from paceline.planning.planner import make_plan
from paceline.results.curves import draw, find_runs, read_curves, usual_fields
from paceline.scripting.progress_bar import ProgressBar
from paceline.storage.config import settings_from
from paceline.storage.reports import (
    EvaluationScores,
    Reporter,
    shared_key_notices,
    status_at_start,
    why_untrained,
)
from paceline.storage.run_directory import RunDirectory
from paceline_learner.pacing.totals import total_status
from paceline_protos.v1.learner_pb2 import Outcomes, Status
from running import PYTHONPATH, as_arguments, read_reports, tiny
from tracked import mlflow_runs, wandb_runs

RED, BLUE = '../red "team"\n*', "$blue$.\x1b[2J\\é"
TAGS = {RED: 'policies/..%2Fred "team"%0A*', BLUE: "policies/$blue$.\\x1b[2J\\é"}
EVALUATED = {"evaluation_interval_steps": 60, "evaluation_episodes": 4}
# Red has two agents, and blue one. Every life has three steps.
TEAMS = tiny("dqn", env="cast_envs:Troupe", total_steps=120, num_envs_per_worker=1, **EVALUATED)
TEAMS |= {"policies": {RED: ["red_*"], BLUE: ["blue_*"]}, "tensorboard": True}
GAME = tiny("ppo", env="agent_envs:Nim", self_play=True, total_steps=240, **EVALUATED)
GAME |= {"self_play_opponent": "agent_envs:best_nim_move", "tensorboard": True}
RATES = [f"{end}_rate_{of}" for of in ("pool", "random", "scripted") for end in ("win", "loss")]


def samples(families):
    """By the name, and then the values of the labels in the order of their names."""
    return {
        (
            each.name.removeprefix("paceline_"),
            *dict(sorted(each.labels.items())).values(),
        ): each.value
        for family in families
        for each in family.samples
    }


def trained_and_scraped(settings, out):
    """The result, and what `/metrics` gave once all had been evaluated."""
    scrapes, close = [], MetricsServer.close

    def scrape_and_close(server):
        with urllib.request.urlopen(server.url) as response:
            scrapes.append(samples(text_string_to_metric_families(response.read().decode())))
        close(server)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MetricsServer, "close", scrape_and_close)
        return paceline.train(settings, out), scrapes[0]


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    return trained_and_scraped(TEAMS, tmp_path_factory.mktemp("teams"))


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    return trained_and_scraped(GAME, tmp_path_factory.mktemp("game"))


def evaluations(result):
    return list(RunDirectory(result.path).read_evaluations())


def curve(result, policy, field):
    points = (
        (r["steps_sampled"], r["by_policy"][policy].get(field)) for r in read_reports(result.path)
    )
    return [point for point in points if point[1] is not None]


def made_up(settings, statuses, scores=None):
    """The plan, and the report of a run whose policies have these statuses."""
    plan = make_plan(settings_from(settings))
    named = dict(zip(plan.policies, statuses, strict=True))
    status = total_status(named, [len(own.agents) for own in plan.agents.policies.values()])
    return plan, Reporter(plan.settings, plan.agents).report(
        status, scores or EvaluationScores(), 1
    )


def troupe(count, **others):
    config = {"names": [f"{'long_' * 9}{number}" for number in range(count)]}
    return tiny("dqn", env="cast_envs:Troupe", env_config=config, policies="separate", **others)


def test_each_policy_reports_its_own_numbers_under_the_runs_names(teams):
    summary, last = teams[0].summary, evaluations(teams[0])[-1]
    assert list(summary["by_policy"]) == [RED, BLUE]
    for name, agents in {RED: 2, BLUE: 1}.items():
        own, steps = summary["by_policy"][name], 40 * agents
        assert (own["agents"], own["steps_sampled"], own["episodes"]) == (
            agents,
            steps,
            13 * agents,
        )
        assert own["rows_earned"] == own["steps_trained"] == 8 * own["updates"] == 2 * (steps - 8)
        assert (own["training_intensity"], own["episode_length_mean"]) == (2, 3)
        assert own["evaluation_return_mean"] == last["by_policy"][name]["return_mean"]
        assert own.keys() - summary.keys() == {"agents", "q_loss", "q_mean", "lr", "epsilon"}
    assert not summary.keys() & set(RATES)


def test_a_policys_mean_reward_is_of_its_own_steps_since_the_last_report():
    plan, _ = made_up(TEAMS, [Status(), Status()])
    reporter = Reporter(plan.settings, plan.agents)
    for red, blue in [((10, 10.0), (5, 0.0)), ((20, 40.0), (7, -2.0))]:
        each = {RED: red, BLUE: blue}
        each = {name: Status(steps_sampled=n, reward_sum=r) for name, (n, r) in each.items()}
        report = reporter.report(total_status(each, [2, 1]), EvaluationScores(), 1)
    assert [own["step_reward_mean"] for own in report["by_policy"].values()] == [3, -1]


def test_self_play_reports_rates_of_wins(game):
    summary, last = game[0].summary, evaluations(game[0])[-1]
    assert [summary[field] for field in RATES[2:]] == [last[field] for field in RATES[2:]]
    assert summary["win_rate_pool"] + summary["loss_rate_pool"] == pytest.approx(1)  # no draws
    assert summary["by_policy"]["shared"]["win_rate_pool"] == summary["win_rate_pool"]
    settings = GAME | {"self_play_opponent": "random"}
    _, report = made_up(settings, [Status(against_pool=Outcomes(wins=5, draws=2, losses=1))])
    rates = {field: report[field] for field in RATES if field in report}
    assert rates == dict(zip(RATES, [0.625, 0.125, None, None], strict=False))


def test_a_report_before_the_first_status_lacks_only_the_learners_figures(game):
    plan, summary = make_plan(settings_from(GAME)), game[0].summary
    status = status_at_start(plan.settings, plan.agents)
    first = Reporter(plan.settings, plan.agents).report(status, EvaluationScores(), 0)
    lacking = summary.keys() - first.keys() - {"status", "stopped_by"}
    assert summary["by_policy"]["shared"].keys() - first["by_policy"]["shared"].keys() == lacking
    assert ("policy_loss" in lacking, lacking & set(RATES)) == (True, set())


def test_policies_without_an_update_are_named():
    statuses = [Status(steps_sampled=50, updates=3), Status(steps_sampled=6), *[Status()] * 5]
    names = {"env_config": {"names": list("abcdefg")}}
    plan, report = made_up(troupe(7) | names, statuses)
    assert why_untrained(report, plan.settings) == (
        "The policy 'b' has made no update: its agents got to step 6, within its warm-up of 8 "
        "steps (num_steps_sampled_before_learning_starts). Nor have 'c', 'd', 'e' and 2 more."
    )
    plan, report = made_up(troupe(2), statuses[:1] * 2)
    assert why_untrained(report, plan.settings) is None


def test_a_key_that_hides_another_is_noticed_in_a_policy_too():
    own = Status(custom_means={"x": 1}, losses={"custom_x": 2})
    assert any(shared_key_notices(total_status({"a": own, "b": own}, [1, 1]), {}))


def test_advice_counts_each_agent_of_a_policy_as_an_env():
    """Three agents fill a round of 12 steps with one fragment."""
    settings = tiny("ppo", env="cast_envs:Troupe", train_batch_size=12, num_envs_per_worker=1)
    plan, report = made_up(settings, [Status(steps_sampled=99, updates=1, bottleneck="workers")])
    advice = " ".join(_advice(report | {"status": "finished", "num_workers": 1}, plan.settings))
    assert "has no fragment for another one" in advice


def test_the_commands_show_a_line_for_each_policy(command):
    code, out, _ = command("train", *as_arguments(TEAMS | {"tensorboard": False}), "--out=r")
    closing, status = out.partition("Finished")[2], command("status", "r")[1]
    assert (code, "\x1b" in out + status) == (0, False)
    for text in (closing, status):
        red, blue = (line for line in text.splitlines() if line.strip().startswith("policy "))
        assert ('../red "team"\\n*' in red, "80 steps, 18 updates" in red) == (True, True)
        assert ("\\x1b[2J" in blue, "40 steps, 8 updates" in blue) == (True, True)


def test_a_hundred_policies_take_six_short_rows():
    _, report = made_up(troupe(100), [Status(episode_return_mean=n) for n in range(100)])
    rows = [" ".join(row) for row in report_rows(report, None).items() if row[0][:5] == "polic"]
    assert (len(rows), rows[-1]) == (6, "policies 95 more, return 5.00 to 99.00")
    assert max(map(len, rows)) < 70
    assert "return 49.50 (policies 0.00 to 99.00)" in ProgressBar()._describe(report)


def test_self_play_shows_rates_of_wins_in_place_of_returns(game, command):
    summary, screen = game[0].summary, io.StringIO()
    display = Display(PlainConsole(file=screen, force_terminal=True, force_interactive=True))
    display.begin(make_plan(settings_from(GAME)), "run", "")
    for report in read_reports(game[0].path):
        display.show(report)
    display.close()
    for text in (screen.getvalue(), command("status", game[0].path)[1]):
        assert ("return" in text, "greedy" in text) == (False, False)
        for of in ("pool", "random", "scripted"):
            *_, row = (line for line in text.splitlines() if f"vs {of}" in line)
            wins, losses = summary[f"win_rate_{of}"], summary[f"loss_rate_{of}"]
            assert f"wins {wins:.1%}, losses {losses:.1%}" in row
    assert f"wins {summary['win_rate_scripted']:.1%} vs scr" in ProgressBar()._describe(summary)


def test_a_scrape_has_each_policy_and_the_runs_series_stay_sums(teams):
    result, found = teams
    for name, own in result.summary["by_policy"].items():
        for field in ("steps_sampled", "steps_trained", "rows_earned", "updates", "episodes"):
            assert found[f"policy_{field}_total", name] == own[field]
            assert found[f"{field}_total",] == result.summary[field]
        for field in ("training_intensity", "episode_return_mean", "evaluation_return_mean"):
            assert found[f"policy_{field}", name] == own[field]
        assert found["policy_algorithm_value", "q_loss", name] == own["q_loss"]
    assert found["replay_capacity_steps", "0"] == 2 * TEAMS["replay_capacity"]


def test_a_scrape_has_the_rates_of_wins(game):
    result, found = game
    assert [found[*field.rsplit("_", 1)] for field in RATES] == [result.summary[f] for f in RATES]
    assert found["policy_win_rate", "pool", "shared"] == result.summary["win_rate_pool"]


def test_a_policys_counters_start_at_0_and_never_fall():
    plan = make_plan(settings_from(TEAMS))
    metrics = TrainingMetrics(plan.settings, plan.agents)
    seen = [samples(metrics.collect())["policy_steps_sampled_total", BLUE]]
    for move, steps in [("go_back_to", 900), ("show", 950), ("go_back_to", 920), ("show", 930)]:
        each = {RED: Status(steps_sampled=2 * steps), BLUE: Status(steps_sampled=steps)}
        getattr(metrics, move)(total_status(each, [2, 1]), EvaluationScores())
        seen.append(samples(metrics.collect())["policy_steps_sampled_total", BLUE])
    assert seen == [0, 0, 50, 50, 60]


def test_tensorboard_has_each_policys_curves_and_the_rates(teams, game):
    def points(result, tag):
        board = EventAccumulator(str(result.path / "tensorboard")).Reload()
        return np.array([(each.step, each.value) for each in board.Scalars(tag)])

    for name, tag in TAGS.items():
        assert np.allclose(points(teams[0], f"{tag}/q_loss"), curve(teams[0], name, "q_loss"))
        wanted = [(e["step"], e["by_policy"][name]["return_mean"]) for e in evaluations(teams[0])]
        assert np.allclose(points(teams[0], f"{tag}/evaluation_return_mean"), wanted)
    wanted = [(each["step"], each["win_rate_random"]) for each in evaluations(game[0])]
    assert np.allclose(points(game[0], "evaluation/win_rate_random"), wanted)
    wanted = curve(game[0], "shared", "win_rate_pool")
    assert np.allclose(points(game[0], "rollout/win_rate_pool"), wanted)


@pytest.mark.slow
def test_the_trackers_have_each_policys_curves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("paceline.metrics.sinks.PATIENCE_S", 200)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := str(tmp_path / "store"))
    # In MLflow's files, the second's folder must not take the place of a curve of the first.
    agents = dict(zip(["a", "a/updates", "..", RED, BLUE], ["v*", *"wxyz"], strict=True))
    settings = {"policies": agents, "env_config": {"names": list("vwxyz")}}
    result = paceline.train(TEAMS | settings | {"trackers": ["wandb", "mlflow"]}, "run")
    (wandb,), (mlflow,) = wandb_runs(tmp_path).values(), mlflow_runs(store).values()
    for tracked in (wandb, mlflow):
        curves = [points for tag, points in tracked.curves.items() if "q_loss" in tag]
        assert sorted(curves) == sorted(curve(result, name, "q_loss") for name in agents)
        assert tracked.curves["policies/a/updates"] == curve(result, "a", "updates")
        assert tracked.settings["policies.a"] == '["v*"]'


def test_a_plot_has_a_curve_for_each_policy(teams, tmp_path):
    result, runs = teams[0], find_runs([teams[0].path])

    def drawn(y):
        return [
            list(map(tuple, each.runs[0].T)) for each in read_curves(runs, "steps_sampled", y)[0]
        ]

    for field in ("episode_return_mean", "q_loss"):
        assert drawn(field) == [curve(result, name, field) for name in (BLUE, RED)]
    assert drawn(f"by_policy.{BLUE}.updates") == [curve(result, BLUE, "updates")]
    assert drawn("evaluation_return_mean") == [
        [(each["step"], each["by_policy"][name]["return_mean"]) for each in evaluations(result)]
        for name in (BLUE, RED)
    ]
    for y in ("all.updates", "restarts"):
        wanted = [
            (r["steps_sampled"], r[y.removeprefix("all.")]) for r in read_reports(result.path)
        ]
        assert drawn(y) == [wanted]
    (axes,) = draw(read_curves(runs, *usual_fields(runs))[0], "steps_sampled", "y").axes
    assert axes.get_xlabel() == "Agent steps"
    labels = [text.get_text().partition(": ")[2] for text in axes.get_legend().get_texts()]
    assert labels == ["$blue$.\\x1b[2J\\é", '../red "team"\\n*']
    for y, advice in [
        ("q_los", "did you mean q_loss"),
        ("by_policy.green.updates", "no such policy; choose from: .*blue"),
        (f"by_policy.{BLUE}.wall_s", r"no report has both steps_sampled and by_policy\..*wall_s"),
    ]:
        with pytest.raises(paceline.InputError, match=advice):
            paceline.plot(result.path, tmp_path / "a.png", y=y)


def test_a_plot_of_self_play_shows_the_rate_of_wins_at_each_evaluation(game):
    runs = find_runs([game[0].path])
    (drawn,), _ = read_curves(runs, *usual_fields(runs))
    wanted = [[each["step"], each["win_rate_scripted"]] for each in evaluations(game[0])]
    assert drawn.runs[0].T.tolist() == wanted


@pytest.mark.slow
@pytest.mark.parametrize("settings", [TEAMS, GAME], ids=["teams", "game"])
def test_a_sweep_compares_policies_or_rates_of_wins(command, tmp_path, monkeypatch, settings):
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    code, out, err = command("sweep", *as_arguments(settings), "--grid", "lr=0.01", "--out=s")
    assert (code, "Curves: " in out) == (0, True), err
    with (tmp_path / "s/results.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    summary = RunDirectory(tmp_path / "s" / row["run"]).read_summary()
    (header,) = (line for line in out.splitlines() if "stopped by" in line)
    if settings is GAME:
        assert [float(row[field]) for field in RATES] == [summary[field] for field in RATES]
        assert ("wins vs scripted" in header, "return" in out) == (True, False)
    else:
        assert row[f"by_policy.{RED}.updates"] == "18"
        assert header.count("return of ") == 2
