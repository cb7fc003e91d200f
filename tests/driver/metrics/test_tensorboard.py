"""TensorBoard shows what the run directory holds."""

import re
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import paceline
from paceline.metrics.points import tag_of
from paceline.storage.run_directory import RunDirectory
from running import ROOT, read_reports, tiny


def test_tensorboard_mirrors_reports_and_evaluations_also_after_going_back_to_a_checkpoint(
    tmp_path,
):
    def assert_mirrored():
        board = EventAccumulator(str(tmp_path / "tensorboard"), {"histograms": 0}).Reload()
        for tag in ("train/updates", "rollout/episode_return_mean", "train/critic_loss"):
            field = tag.partition("/")[2]
            reports = [each for each in read_reports(tmp_path) if each.get(field) is not None]
            wanted = [(each["steps_sampled"], np.float32(each[field])) for each in reports]
            assert [(each.step, each.value) for each in board.Scalars(tag)] == wanted != []
        lines = list(RunDirectory(tmp_path).read_evaluations())
        for field in ("return_mean", "return_std", "length_mean", "episodes_capped"):
            wanted = [(each["step"], np.float32(each[field])) for each in lines]
            points = board.Scalars(f"evaluation/evaluation_{field}")
            assert [(each.step, each.value) for each in points] == wanted != []
        for tag in ("evaluation/best_return_mean", "evaluation/evaluation_return_ci95_low"):
            assert [each.step for each in board.Scalars(tag)] == [each["step"] for each in lines]
        histograms = [e.histogram_value for e in board.Histograms("evaluation/evaluation_returns")]
        assert [(each.max, sum(each.bucket)) for each in histograms] == [
            (max(each["returns"]), 2) for each in lines
        ]

    paceline.train(tiny("sac", evaluation_interval_steps=10, evaluation_episodes=2), tmp_path)
    assert not (tmp_path / "tensorboard").exists()
    paceline.resume(tmp_path, tensorboard=True)
    assert_mirrored()
    paceline.resume(tmp_path, total_steps=200, tensorboard=True, keep_checkpoints=3)
    assert_mirrored()
    shutil.rmtree(max(tmp_path.glob("checkpoints/step-*")))
    paceline.resume(tmp_path, total_steps=40)
    assert_mirrored()
    assert read_reports(tmp_path)[-1]["steps_sampled"] == 40


class Counting:
    def on_report(self, report):
        return {"twice/steps": 2 * report["steps_sampled"]}


@pytest.mark.slow
def test_tensorboard_has_hyperparameters_and_own_numbers(tmp_path):
    own = {"level": 3, "token": "abc"}
    paceline.train(tiny("ppo", tensorboard=True, env_options=own, callbacks=[Counting()]), tmp_path)
    paceline.resume(tmp_path, total_steps=48, callbacks=[Counting()])
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    content = board.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    given = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (given["total_steps"].number_value, given["env_options.level"].number_value) == (48, 3)
    assert (given["algorithm"].string_value, given["env_options.token"].string_value) == (
        "ppo",
        "(hidden)",
    )
    steps = [report["steps_sampled"] for report in read_reports(tmp_path)]
    points = board.Scalars("custom/custom_twice/steps")
    assert [(each.step, each.value) for each in points] == [(step, 2 * step) for step in steps]
    assert {"train/explained_variance", "train/clip_fraction"} <= set(board.Tags()["scalars"])


def test_the_manual_gives_each_groups_fields():
    rows = re.findall(r"^\| `(\w+)` \| (.*) \|$", (ROOT / "docs/tracking.md").read_text(), re.M)
    named = [(group, field) for group, text in rows for field in re.findall(r"`(\w+)`", text)]
    assert len(named) > 10
    assert [tag_of(field) for _, field in named] == [f"{group}/{field}" for group, field in named]
