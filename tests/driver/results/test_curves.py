"""`read_progress` and `paceline plot`."""

import json
import sys
import tracemalloc
from pathlib import Path

import pytest

import paceline
from paceline.metrics.tensorboard import TensorBoardWriter
from paceline.results.curves import draw, find_runs, read_curves
from paceline.storage.config import settings_from
from paceline.storage.run_directory import RunDirectory
from running import read_reports, tiny

XY = "steps_sampled", "episode_return_mean"


def made_up(path, points, **settings):
    with RunDirectory.created(path, settings_from(tiny("sac", **settings))) as directory:
        for step, mean in points:
            directory.append_report({XY[0]: step, XY[1]: mean, "wall_s": step / 10})
    return directory.path


def test_read_progress_gives_the_whole_lines(run):
    reports = read_reports(run)
    assert paceline.read_progress(run) == reports != []
    with (run / "progress.jsonl").open("a") as file:
        file.write('[1]\n{"steps_sampled": 99')
    with pytest.warns(UserWarning, match=f"line {len(reports) + 1} is damaged"):
        assert paceline.read_progress(str(run)) == reports
    with pytest.raises(paceline.InputError, match="not a run directory"):
        paceline.read_progress(run / "logs")


def test_seeds_of_one_setting_become_a_band(tmp_path):
    made_up(tmp_path / "a", [(0, None), (10, 0), (30, 4)], seed=1, name="a", lr=2)
    made_up(tmp_path / "b", [(5, 1), (20, 10), (40, 30)], seed=2, name="b", lr=2)
    made_up(tmp_path / "a sweep/c", [(10, 7), (20, 8)], seed=1, lr=10)
    unbegun = made_up(tmp_path / "d", [(10, None)], seed=2, lr=10)
    runs = find_runs([tmp_path, tmp_path / "a"])
    (both, alone), left_out = read_curves(runs, *XY)
    assert (both.label, alone.label, left_out) == ("lr=2.0", "lr=10.0", [unbegun])
    assert both.band().tolist() == [[10, 20, 30], [0, 2, 4], [2, 6, 12], [4, 10, 20]]
    assert read_curves(runs, "wall_s", XY[1])[0][0].band()[0].tolist() == [1, 2, 3]

    (axes,) = draw([both, alone], *XY).axes
    assert [text.get_text() for text in axes.get_legend().texts] == ["lr=2.0 (2 seeds)", "lr=10.0"]
    assert axes.lines[0].get_ydata().tolist() == [2, 6, 12]
    (band,) = axes.collections
    assert {(20, 2), (20, 10)} <= set(map(tuple, band.get_paths()[0].vertices.tolist()))


def test_seeds_with_a_callback_object_each_become_a_band(tmp_path):
    for seed, kind in enumerate(["Patience", "Patience", "Other"]):
        callback = type(kind, (), {"on_report": print})()
        made_up(tmp_path / str(seed), [(1, 1)], seed=seed, callbacks=[callback])
    curves, _ = read_curves(find_runs([tmp_path]), *XY)
    assert [(len(each.runs), "Patience" in each.label) for each in curves] == [
        (1, False),
        (2, True),
    ]


def test_a_band_is_not_named_after_one_of_its_seeds(tmp_path):
    for seed in (0, 1):
        made_up(tmp_path / f"lr=0.5,seed={seed}", [(1, 1)], seed=seed, lr=0.5)
    made_up(tmp_path / "other", [(1, 2)], gamma=0.1, tau=0.1, lr=0.1, n_step=2, grad_clip=1)
    curves, _ = read_curves(find_runs([tmp_path]), *XY)
    assert [curve.label for curve in curves] == ["lr=0.5", "other"]


def test_greedy_returns_stand_at_the_steps_of_their_policies(run):
    lines = list(map(json.loads, (run / "evaluations.jsonl").read_text().splitlines()))
    ((curve,), _) = read_curves(find_runs([run]), XY[0], "evaluation_return_mean")
    assert curve.runs[0].T.tolist() == [[each["step"], each["return_mean"]] for each in lines] != []


def test_greedy_returns_stand_at_the_times_of_their_policies(tmp_path):
    directory = RunDirectory(made_up(tmp_path / "a", [(20, 0), (100, 0)]))
    for step in (10, 50, 60):
        directory.append_evaluation({"step": step, "return_mean": -step, "length_mean": 2 * step})
    ((curve,), _) = read_curves([directory], "wall_s", "evaluation_return_mean")
    assert curve.runs[0].tolist() == [[1, 5, 6], [-10, -50, -60]]
    for x, y, points in [
        (XY[0], "evaluation_length_mean", [[10, 50, 60], [20, 100, 120]]),
        (XY[0], "best_return_mean", [[10, 50, 60], [-10, -10, -10]]),
        ("evaluation_return_mean", "wall_s", [[-60, -50, -10], [6, 5, 1]]),
    ]:
        assert read_curves([directory], x, y)[0][0].runs[0].tolist() == points


def test_curves_and_tensorboard_keep_no_report_in_memory(tmp_path):
    directory = RunDirectory(made_up(tmp_path / "a", []))
    report = {XY[0]: 1, XY[1]: 2, "wall_s": 3, "ballast": "x" * 100_000}
    for _ in range(100):
        directory.append_report(report)
    tracemalloc.start()
    try:
        read_curves([directory], *XY)
        TensorBoardWriter(directory, directory.read_settings())
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_plot_writes_users_text_as_it_is(command):
    made_up("_a $\\frac$", [(1, 1), (2, 2)])
    made_up("b", [(1, 2)], gamma=0.1, tau=0.1, lr=0.1, n_step=2, grad_clip=1)
    assert command("plot", "_a $\\frac$", "b", "--x=wall_s", "--out=c.svg")[0] == 0
    assert all(f">{words}<" in Path("c.svg").read_text() for words in ("_a $\\frac$", "b"))
    assert command("plot", "b", "--out=curves.png") == (0, "Wrote curves.png\n", "")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_function_draws_what_the_command_does(command, caplog):
    directory = RunDirectory(made_up("runs/a", [(1, 1)]))
    directory.append_report({XY[0]: 2, "custom_a/b": 7})  # own numbers may begin late
    unbegun = made_up("runs/unbegun", [(1, 1)])
    assert paceline.plot("runs", "a.svg", y="custom_a/b") == Path("a.svg").absolute()
    assert caplog.messages == [f"{unbegun} has no custom_a/b yet, and is left out"]
    assert ">custom_a/b<" in Path("a.svg").read_text()
    paceline.plot([directory.path], Path("function.png"))
    assert command("plot", "runs/a", "--out=command.png")[0] == 0
    assert Path("function.png").read_bytes() == Path("command.png").read_bytes()
    with pytest.raises(paceline.InputError, match="no run to plot"):
        paceline.plot([], "b.png")


def test_a_label_has_no_control_character(tmp_path):
    made_up(tmp_path / "a\x1b", [(1, 1)])
    made_up(tmp_path / "b", [(1, 2)], gamma=0.1, tau=0.1, lr=0.1, n_step=2, grad_clip=1)
    curves, _ = read_curves(find_runs([tmp_path]), *XY)
    assert draw(curves, *XY).axes[0].get_legend().texts[0].get_text() == "a\\x1b"


def test_plot_refuses_what_it_cannot_draw(command):
    made_up("a", [(1, 1)])
    made_up("unbegun", [(1, None)])
    for arguments, words in [
        (["a", "--y=episode_return"], "did you mean episode_return_mean?"),
        (["a", "--y=rollout/ep_rew_mean"], "did you mean episode_return_mean?"),
        (["a", "--out=a/config.yaml"], "must end in .png"),
        (["a", "nowhere"], "nowhere: not a run directory"),
        (["a/config.yaml"], "not a run directory"),
        (["a" * 300], "too long"),
        (["unbegun"], "no report has both"),
    ]:
        code, _, err = command("plot", "--out=curves.png", *arguments)
        assert (code, words in err) == (2, True), err
    assert not Path("curves.png").exists()


@pytest.mark.parametrize(
    ("arguments", "module", "extra"),
    [
        (["plot", "run", "--out=a.png"], "matplotlib", "plot"),
        (["sweep", "sac-pendulum", "--grid=seed=1", "--out=b"], "matplotlib", "plot"),
        (["export", "run", "--out=a.onnx"], "onnxruntime", "export"),
        (["evaluate", "run", "--video=a.mp4"], "imageio_ffmpeg", "video"),
        (["train", "sac-pendulum", "tensorboard=true"], "tensorboard", "tensorboard"),
    ],
)
def test_a_missing_extra_gives_its_command(command, run, monkeypatch, arguments, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    code, _, err = command(*arguments)
    assert (code, f"pip install 'paceline[{extra}]'" in err) == (2, True)
