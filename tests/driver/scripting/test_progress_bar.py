"""`progress=True` in a log, a terminal and a notebook, and what a notebook shows of an error."""

import contextlib
import re

import pytest

import paceline
from paceline.scripting.progress_bar import ProgressBar
from running import PYTHONPATH, tiny


def show(*steps, total=2000):
    with contextlib.closing(ProgressBar()) as bar:
        for second, sampled in enumerate(steps):
            report = {"steps_sampled": sampled, "total_steps": total, "wall_s": 20 * second}
            bar.show(report | {"episode_return_mean": -sampled or None})


@pytest.fixture(autouse=True)
def _usual_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")


def test_a_log_gets_a_line_now_and_then_and_the_last(capsys):
    show(0, 500, 1000, 2004)
    assert capsys.readouterr().err.splitlines() == [
        f"  0% {'░' * 20} 0/2,000 steps | 0:00:00",
        f" 50% {'█' * 10}{'░' * 10} 1,000/2,000 steps | return -1,000.00 | "
        "0:00:40 (about 0:00:40 left)",
        f"100% {'█' * 20} 2,004/2,000 steps | return -2,004.00 | 0:01:00",
    ]


def test_without_a_total_it_counts(capsys):
    show(0, total=None)
    assert capsys.readouterr() == ("", "0 steps | 0:00:00\n")


def test_a_terminal_gets_one_line_that_is_redrawn(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    show(0, 500, 1000)
    screen = capsys.readouterr().err
    assert (screen.count("\n"), set(re.findall(r"(\d+)%", screen))) == (1, {"0", "25", "50"})
    assert "(about 0:00:40 left)" in screen  # for which the bar has made room
    assert screen.endswith("\x1b[?25h")  # the cursor is shown again


def test_train_and_resume_show_it_only_on_request(tmp_path, capsys):
    paceline.train(tiny("sac"), tmp_path / "quiet")
    assert capsys.readouterr() == ("", "")
    paceline.train(tiny("sac"), tmp_path / "run", progress=True)
    assert re.search(r"100% █+ 24/24 steps \| return .*\n$", capsys.readouterr().err)
    paceline.resume(tmp_path / "run", total_steps=48, progress=True)
    assert " 48/48 steps" in capsys.readouterr().err


def test_an_error_in_the_users_code_keeps_its_place_in_a_notebook(tmp_path):
    def broken():
        raise KeyError("no such maze")

    with pytest.raises(paceline.InputError) as caught:
        paceline.train(tiny("sac", env=broken), tmp_path)
    (shown,) = caught.value._render_traceback_()
    assert shown.count("in broken") == 1


@pytest.mark.slow
def test_a_notebook_gets_a_bar_a_short_error_and_a_run_that_spans_cells(tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [
        f"import paceline\nsettings = {tiny('sac', num_workers=1)!r}",
        "_ = paceline.train(settings, progress=True)",
        "paceline.train(settings | {'learning_rat': 0.1})",
        "class Mine:\n"
        "    def __init__(self, size): self.size = size\n"
        "    def on_sample_end(self, steps): return {'size': self.size}\n"
        "settings |= {'total_steps': None, 'callbacks': Mine(3)}\n"
        "run = paceline.start(settings, progress=True)",
        "_ = next(report for report in run if report['updates'])\nrun.stop()\n"
        "print(run.result.summary['custom_size'], f\"{run.result.summary['steps_sampled']:,}\")",
    ]
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(book, allow_errors=True, resources={"metadata": {"path": tmp_path}}).execute()

    _, (bar,), (error,), (live_bar,), (printed,) = (cell.outputs for cell in book.cells)
    assert bar.data["text/plain"].startswith(f"100% {'█' * 20} 24/24 steps")
    (line,) = error.traceback
    assert re.fullmatch(r"InputError: learning_rat=0.1: .*", line)
    size, steps = printed.text.split()
    assert (size, live_bar.data["text/plain"].split()[0]) == ("3.0", steps)
