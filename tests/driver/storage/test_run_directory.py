"""A driver writes only into the directory that it locked, and stops when that has gone."""

import shutil
from pathlib import Path

import pytest

import paceline
from paceline.runtime.progress import Progress
from paceline.storage.run_directory import RunDirectory
from running import as_arguments, contents, read_json, tiny

# It writes all that a run can, all the time, and has no end of its own.
BUSY = tiny("sac", total_steps=None, max_time_s=30, tensorboard=True, keep_checkpoints=1)
BUSY |= {"evaluation_interval_steps": 20, "evaluation_episodes": 1, "checkpoint_interval_s": 0.01}


@pytest.fixture
def midway(spy):
    def arrange(action):
        """Once the run has a checkpoint, `action` is done between two of the driver's writes."""
        actions = [action]
        spy(Progress, "note_checkpoint", lambda *_: actions and actions.pop()())

    return arrange


def remove(path):
    """The driver's other threads may add files meanwhile."""
    while path.exists():
        shutil.rmtree(path, ignore_errors=True)


@pytest.mark.parametrize("fate", ["moved", "removed"])
def test_a_run_that_takes_the_name_is_left_alone(command, run, midway, monkeypatch, fate):
    out, theirs, checks = Path("out"), {}, []
    (run / ".set-1.request").write_text('["total_steps=1"]')

    def replace():
        out.rename("moved")
        if fate == "removed":
            remove(Path("moved"))
        theirs.update(contents(run.rename(out)))

    def late_check(directory, check=RunDirectory.check_in_place):
        """As if it had been suspended just after each of these."""
        if theirs:
            checks.append(None)
        if len(checks) > 5:
            check(directory)

    midway(replace)
    monkeypatch.setattr(RunDirectory, "check_in_place", late_check)
    code, _, err = command("train", *as_arguments(BUSY), "--out", out)
    assert contents(out) == theirs
    assert (code, err.count("\n")) == (1, 1), err
    assert f"{out.absolute()}: the run directory was {fate}" in err
    if fate == "moved":
        summary = read_json(Path("moved/summary.json"))
        steps = summary["steps_sampled"]
        assert [path.name for path in Path("moved").glob("checkpoints/step-*")] == [
            f"step-{steps:012}"
        ]
        assert paceline.resume("moved", total_steps=steps + 4).summary["status"] == "finished"


def test_a_role_that_starts_later_logs_into_the_directory_that_was_locked(run, tmp_path):
    (run / "logs").mkdir(exist_ok=True)
    with (directory := RunDirectory(run)).locked():
        moved = run.rename(tmp_path / "moved")
        (run / "logs").mkdir(parents=True)
        directory.log_path("worker-9").open("ab").close()
    assert list(tmp_path.rglob("worker-9.log")) == [moved / "logs/worker-9.log"]


def test_a_directory_that_is_emptied_stays_locked_and_gets_nothing_more(run):
    with (directory := RunDirectory(run)).locked():
        for path in run.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        with pytest.raises(paceline.InputError, match="another driver is at work"):
            paceline.train(tiny("sac"), run)
        with pytest.raises(FileNotFoundError):
            directory.append_report({})
        assert "was removed" in str(directory.loss)
    assert contents(run) == {}


def test_a_part_that_is_removed_is_named(tmp_path, midway):
    midway(lambda: (tmp_path / "fragments").rename(tmp_path / "elsewhere"))
    with pytest.raises(paceline.RunError, match=r"fragments\S* was removed while the run needed"):
        paceline.train(BUSY, tmp_path)
    assert read_json(tmp_path / "summary.json")["status"] == "failed"
