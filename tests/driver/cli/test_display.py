import io

from rich.table import Table

from paceline.cli.display import Display, PlainConsole, _Sparkline
from paceline.planning.planner import make_plan
from paceline.storage.reports import EvaluationScores, Reporter
from paceline_core.settings.resolve import resolve
from paceline_protos.v1.learner_pb2 import Status
from running import TINY


def shown(terminal):
    settings, screen = resolve(TINY, {"total_steps": 2000}), io.StringIO()
    console = PlainConsole(
        file=screen, force_terminal=terminal, force_interactive=terminal, _environ={}
    )
    display, reporter = Display(console), Reporter(settings)
    display.begin(make_plan(settings), "runs/a", "http://127.0.0.1:1/metrics")
    for second, mean in enumerate([None, -9.0, -1.0], start=1):
        status = Status(steps_sampled=500 * second, episode_return_mean=mean, total_steps=2000)
        display.show(reporter.report(status, EvaluationScores(), second))
    display.close()
    return screen.getvalue()


def test_a_terminal_gets_a_live_panel_with_a_curve():
    screen = shown(terminal=True)
    assert "1,500 of 2,000 (500/s)" in screen
    assert "0:00:03 (about 0:00:01 left)" in screen
    assert "-1.00  ▁█" in screen
    assert not any("━" in line and "time" in line for line in screen.splitlines())


def test_the_curve_spans_the_whole_run_and_keeps_few_points():
    sparkline = _Sparkline()
    for value in range(10_001):
        sparkline.add(min(value, 5000))
    assert len(sparkline._earlier) <= 40
    assert str(sparkline).startswith("▁")
    assert 0.45 < str(sparkline).count("█") / len(str(sparkline)) < 0.6


def test_a_table_holds_no_control_character():
    (table := Table("a\x1b[2J")).add_row("b\x9b")
    PlainConsole(file=(screen := io.StringIO())).show(table)
    assert ("a\\x1b[2J" in screen.getvalue(), "b\\x9b" in screen.getvalue()) == (True, True)


def test_a_log_file_gets_a_plain_line_for_each_report():
    lines = shown(terminal=False).splitlines()[3:]
    assert [line.split(" | ")[5] for line in lines] == ["return -", "return -9.00", "return -1.00"]
    assert "\x1b" not in "".join(lines)


def test_a_report_holds_null_and_never_nan():
    status = Status(losses={"critic_loss": float("nan"), "actor_loss": float("inf")})
    report = Reporter(resolve(TINY)).report(status, EvaluationScores(), 0.0)
    assert report["critic_loss"] is report["actor_loss"] is report["steps_per_s"] is None
