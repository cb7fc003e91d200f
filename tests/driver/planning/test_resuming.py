"""Which settings a run may be resumed with."""

import pytest

import paceline
from paceline.planning.planner import make_plan
from paceline.planning.resuming import resumed_settings
from paceline.runtime.control import changed_settings
from paceline.storage.config import settings_from
from running import contents, tiny


@pytest.mark.parametrize("base", ["apex_dqn-cartpole", "apex_dqn-pong", "apex_ddpg-pendulum"])
@pytest.mark.parametrize("spread", [0, 3])
def test_a_tuned_ladder_is_scaled_down_to_one_env_and_up_again(base, spread):
    tuned = settings_from(base, {"exploration_spread": spread})
    fewer = resumed_settings(tuned, lambda: settings_from(tuned.flat(), {"num_envs_per_worker": 1}))
    single = changed_settings(make_plan(fewer), ["num_workers=1"])
    assert settings_from(single.flat()) == single
    assert changed_settings(make_plan(single), ["num_workers=2"]) == fewer
    assert single.training.exploration_spread == spread


def test_a_resume_that_could_change_no_weight_is_refused(tmp_path):
    paceline.train(tiny("sac", lr=[[0, 1e-3], [24, 0], [40, 0], [48, 1e-3]]), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(paceline.InputError, match=r"is 0 from step 24 on.* such as lr=0.0001"):
        paceline.resume(tmp_path, total_steps=40)
    with pytest.raises(paceline.InputError, match="is 0 from step 24 on"):
        paceline.resume(tmp_path, total_steps=None, lr=[[0, 1e-3], [24, 0]])
    assert contents(tmp_path) == before
    assert paceline.resume(tmp_path, total_steps=44).summary["steps_sampled"] == 44
