"""Each example runs as a script, with its roles in other processes."""

import base64
import json
import re
from pathlib import Path

import gymnasium
import nbformat
import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline
from paceline.storage.run_directory import RunDirectory
from running import ROOT, Process, read_json, read_reports, slow, wait_for

# What each prints, and the range of the number after that.
PRINTED = {
    "own_encoder.py": ("torque", -2, 2),
    "own_env.py": ("mean length", 3.1, 5.9),
    "ray_tune.py": ("best lr", 1e-3, 1e-3),
    "own_loss.py": ("critic loss", 0, 10),
}
WITH_OWN_TESTS = {"from_sb3.py", "optuna_search.py", "notebook.ipynb"}


def run_example(name, directory):
    """What it has printed, by the label before each colon."""
    with Process(ROOT / "examples" / name, cwd=directory) as process:
        assert process.wait() == 0, process.stderr
        wait_for(lambda: not process.family())
    lines = re.findall(r"^([\w ]+): (.*)$", process.stdout, re.M)
    assert len(dict(lines)) == len(lines)  # no role has run the script again
    return dict(lines)


def test_every_example_has_a_case():
    assert {path.name for path in ROOT.glob("examples/*.*")} == {*PRINTED, *WITH_OWN_TESTS}


@pytest.mark.parametrize("name", [name if name == "own_env.py" else slow(name) for name in PRINTED])
def test_an_example_runs_once(tmp_path, name):
    label, low, high = PRINTED[name]
    assert low <= float(run_example(name, tmp_path)[label].strip("[]")) <= high
    assert len(list(tmp_path.glob("runs/*"))) == 1


@pytest.mark.slow
def test_the_offline_examples_train_on_what_the_first_records(command):
    """`make offline` runs them at full length."""
    configs = {path.stem: str(path) for path in ROOT.glob("examples/offline/*")}
    recording = [configs.pop("record"), "total_steps=400", "learning_starts=390"]
    assert command("train", *recording, "--out", "runs/pendulum-data")[0] == 0
    assert configs.keys() == {"iql", "td3_bc", "bc"}
    for name, config in configs.items():
        assert command("train", config, "total_updates=4", "num_workers=0", "--out", name)[0] == 0
        assert read_json(Path(name, "summary.json"))["replay_size"] == 400


@pytest.mark.slow
def test_the_port_does_all_that_the_sb3_script_did(tmp_path):
    assert len((ROOT / "examples/from_sb3.py").read_text().splitlines()) < 40
    printed = run_example("from_sb3.py", tmp_path)
    (run,) = tmp_path.glob("runs/*")
    summary, reports = read_json(run / "summary.json"), read_reports(run)
    evaluations = list(RunDirectory(run).read_evaluations())
    means = [each["return_mean"] for each in evaluations]

    # The three wrappers: frames are stacked, episodes are cut at 200, and `info` has the drift.
    best = paceline.load_policy(run, "best")
    with pytest.raises(ValueError, match=r"\(2, 4\)"):
        best.act(np.zeros(4, np.float32))
    assert max(each for line in evaluations for each in line["returns"]) == 200
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    drifts = [each["info_drift_mean"] for each in reports if each["info_drift_mean"] is not None]
    assert [each.value for each in board.Scalars("info/info_drift_mean")] == pytest.approx(drifts)
    assert min(drifts) > 0

    # The schedule. The latest update may be a few rounds behind the steps.
    rates = [(each["steps_sampled"], each["lr"]) for each in reports if each["updates"]]
    assert all(lr == pytest.approx(1e-3 * (1 - step / 200_000), abs=2e-5) for step, lr in rates)
    assert rates[-1][1] < 9.6e-4

    # It stopped after three evaluations without a new best, and kept the best policy.
    assert (summary["status"], summary["stopped_by"]) == ("finished", "callback")
    gains = "".join("+" if mean > max(means[:at]) else "-" for at, mean in enumerate(means) if at)
    assert "---" in gains
    assert summary["steps_sampled"] < 200_000
    top = max((each["return_mean"], each["step"]) for each in evaluations)
    assert (summary["best_return_mean"], summary["best_step"]) == top
    env = FrameStackObservation(gymnasium.make("CartPole-v1", max_episode_steps=200), 2)
    assert np.mean([episode_length(best, env, seed) for seed in range(10)]) > 100

    # The actions were drawn: the greedy ones differ.
    drawn = json.loads(printed["drawn actions"])
    greedy = best.act_batch([env.reset(seed=seed)[0] for seed in range(64)]).tolist()
    assert (len(drawn), set(drawn)) == (64, {0, 1})
    assert drawn != greedy


def episode_length(policy, env, seed):
    obs, _ = env.reset(seed=seed)
    length, ends = 0, []
    while not any(ends):
        obs, _, *ends, _ = env.step(policy.act(obs))
        length += 1
    return length


@pytest.mark.slow
def test_optuna_prunes_a_trial_cleanly_and_none_restarts(tmp_path):
    states = run_example("optuna_search.py", tmp_path)["trials"].split()
    assert states[:2] == ["COMPLETE", "PRUNED"]
    runs = sorted(tmp_path.glob("runs/*"))
    summaries = [read_json(run / "summary.json") for run in runs]
    assert [each["restarts"] for each in summaries] == [0, 0, 0]
    assert [list(RunDirectory(run).read_changes()) for run in runs] == [[], [], []]
    complete, pruned, _ = summaries
    assert (complete["status"], complete["stopped_by"]) == ("finished", "total_steps")
    assert (pruned["status"], "error" in pruned) == ("interrupted", False)
    assert pruned["steps_sampled"] < pruned["total_steps"]
    (checkpoint,) = runs[1].glob("checkpoints/step-*")
    assert int(checkpoint.name.removeprefix("step-")) == pruned["steps_sampled"]


# Over Unix sockets, whose paths must be short.
RUN_NOTEBOOK = """
import nbclient, nbformat
from jupyter_client import AsyncKernelManager

notebook = nbformat.read("in.ipynb", 4)
kernel = AsyncKernelManager(transport="ipc", ip="kernel")
nbclient.NotebookClient(notebook, kernel, allow_errors=True).execute(cleanup_kc=True)
nbformat.write(notebook, "out.ipynb")
"""


@pytest.mark.slow
def test_the_notebook_shows_a_bar_and_a_plot_and_a_bad_setting_gives_a_short_error(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell('paceline.train(settings | {"gama": 0.9})'))
    nbformat.write(notebook, tmp_path / "in.ipynb")
    homes = dict.fromkeys(["IPYTHONDIR", "JUPYTER_DATA_DIR"], str(tmp_path / "home"))
    with Process("-c", RUN_NOTEBOOK, cwd=tmp_path, variables=homes) as process:
        assert process.wait() == 0, process.stderr
        wait_for(lambda: not process.family())
    cells = nbformat.read(tmp_path / "out.ipynb", 4).cells
    (bar,), (plot,), (score,), (printed,), (error,) = (c.outputs for c in cells if "outputs" in c)
    assert "100%" in bar.data["text/plain"]
    assert base64.b64decode(plot.data["image/png"]) == (tmp_path / "curves.png").read_bytes()
    assert float(score.data["text/plain"]) > 8
    assert re.fullmatch(r"leaning right, it pushes: [01]\n", printed.text)
    shown = "\n".join(error.traceback)
    assert "did you mean gamma?" in shown
    assert len(shown.splitlines()) <= 3, shown
