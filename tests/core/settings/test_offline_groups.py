"""What an offline algorithm takes, and what it says of the rest."""

import pytest

from paceline_core.errors import InputError
from paceline_core.settings.offline_groups import OFFLINE_KEYS, ONLINE_KEYS
from paceline_core.settings.resolve import resolve
from paceline_core.settings.resolved import groups_of

IQL = {"algorithm": "iql", "dataset": "runs/a"}
SAC = {"algorithm": "sac", "env": "any"}


def shared_keys(algorithm):
    groups = [group for name, group in groups_of(algorithm).items() if name != "training"]
    return {key for group in groups for key in group.model_fields}


def test_every_setting_of_only_one_side_has_its_advice():
    assert shared_keys("sac") - shared_keys("bc") == ONLINE_KEYS.keys()
    assert shared_keys("iql") - shared_keys("sac") == OFFLINE_KEYS.keys()


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ({"algorithm": "iql"}, "dataset: missing"),
        (IQL | {"total_steps": 5}, "total_steps=5: not a setting of iql.*use total_updates"),
        (IQL | {"n_timesteps": 5}, "n_timesteps=5: .*use total_updates"),
        (IQL | {"learning_starts": 5}, "learning_starts=5: .*no warm-up"),
        (IQL | {"num_workers": 2}, "num_workers=2: .*no workers"),
        (IQL | {"prioritized_replay": True}, "prioritized_replay=.*as often as the dataset"),
        (IQL | {"algorithm": "bc", "n_step": 3}, "n_step=3: .*reads no rewards"),
        (IQL | {"env_config": {"g": 1}}, "env_config=.*no effect without an env"),
        (IQL | {"evaluation_interval_updates": 5}, "updates=5: has no effect without an env"),
        (IQL | {"evaluation_episodes": 5}, "episodes=5: has no effect without an env"),
        (IQL | {"launcher": "ray", "worker_resources": {"CPU": 2}}, "there are no workers"),
        (IQL | {"launcher": "ray", "num_workers": 0}, "cannot use launcher=ray"),
        (SAC | {"dataset": "a"}, "dataset=.*an offline setting.*use demonstrations"),
        (SAC | {"algorithm": "ppo", "total_updates": 5}, "total_updates=5: .*use total_steps"),
        ({"algorithm": "sac"}, "env: missing"),
    ],
)
def test_what_would_have_no_effect_is_refused_by_name(given, fault):
    with pytest.raises(InputError, match=fault) as refusal:
        resolve(given)
    assert len(refusal.value.faults) == 1


def test_an_env_turns_evaluations_on_and_can_be_taken_off_a_config():
    evaluated = IQL | {"env": "any", "env_config": {"g": 1}, "evaluation_episodes": 3, "seed": 0}
    assert resolve(evaluated).evaluation_interval == 1000
    assert resolve(evaluated, {"evaluation_interval_updates": None}).evaluation_interval is None
    without = resolve(evaluated, {"env": None})
    assert (without.evaluation_interval, without.flat()["env"]) == (None, None)
    assert without == resolve(without.flat()) == resolve(IQL | {"seed": 0})
