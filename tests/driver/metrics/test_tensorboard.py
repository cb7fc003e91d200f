"""TensorBoard shows what the run directory holds."""

import shutil

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline
from paceline.storage.run_directory import RunDirectory
from running import read_reports, tiny


def test_tensorboard_mirrors_reports_and_evaluations_also_after_going_back_to_a_checkpoint(
    tmp_path,
):
    def assert_mirrored():
        board = EventAccumulator(str(tmp_path / "tensorboard"), {"histograms": 0}).Reload()
        for field in ("updates", "episode_return_mean", "critic_loss"):
            reports = [each for each in read_reports(tmp_path) if each.get(field) is not None]
            wanted = [(each["steps_sampled"], np.float32(each[field])) for each in reports]
            assert [(each.step, each.value) for each in board.Scalars(field)] == wanted != []
        lines = list(RunDirectory(tmp_path).read_evaluations())
        for field in ("return_mean", "return_std", "length_mean", "episodes_capped"):
            wanted = [(each["step"], np.float32(each[field])) for each in lines]
            assert [(e.step, e.value) for e in board.Scalars(f"evaluation_{field}")] == wanted != []
        for tag in ("best_return_mean", "evaluation_return_ci95_low"):
            assert [each.step for each in board.Scalars(tag)] == [each["step"] for each in lines]
        histograms = [each.histogram_value for each in board.Histograms("evaluation_returns")]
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
