import json

import numpy as np
import pytest

from paceline.config import settings_from, settings_from_arguments
from paceline.control import changed_settings
from paceline.resuming import going_on
from paceline_core.errors import InputError

CLEAN = {
    "algorithm": "sac",
    "env": "Pendulum-v1",
    "name": "café",
    "lr": 0.001,
    "replay_capacity": 1_000_000,
    "total_steps": 20_000,
    "hidden_sizes": [64, 64],
    "seed": 1,
}
TYPED = """# 設定
algorithm: SAC
env: Pendulum-v1
env_config:
name: café
lr: 1e-3  # fast
replay_capacity: 1e6
total_steps: 20_000
hidden_sizes: [64, 64]
seed: "1"
"""


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.yaml", TYPED.encode()),
        ("a.yml", TYPED.replace("\n", "\r\n").encode("utf-8-sig")),
        ("lr=1.yaml", TYPED.encode("utf-16")),
        ("a.JSON", json.dumps(CLEAN, indent="\t", ensure_ascii=False).encode("utf-8-sig")),
    ],
    ids=["typed", "windows", "utf-16", "json"],
)
def test_a_file_as_people_save_it_equals_a_clean_one(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert settings_from_arguments([str(tmp_path / name)]) == settings_from(CLEAN)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.yaml", b"lr: 1\nlr: 2", 'line 2: found duplicate key "lr"'),
        ("a.json", b'{"lr": 1, "lr": 2}', 'duplicate key "lr"'),
        ("a.yaml", b"env: a\n\tlr: 1", "line 2"),
        ("a.json", b'{"lr": 1,}', "line 1"),
        ("a.yaml", b"- lr", "expected settings"),
        ("a.yaml", "name: café!".encode("cp1252"), "invalid continuation byte"),
        ("a.yaml", b"lr: !!python/name:os.getcwd", "could not determine a constructor"),
        ("a.json", b"[" * 50_000, "recursion"),
        ("a.yaml", b"#" * 300_000, "at most 256 KiB"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        settings_from(tmp_path / name)


def test_overrides_are_yaml_and_the_last_wins():
    arguments = ["sac-pendulum", "lr=1", "lr=3e-4", "total_steps=null", "env_config={g: 9.8}"]
    settings = settings_from_arguments(arguments)
    assert (settings.flat()["lr"], settings.stop.total_steps) == (0.0003, None)
    assert settings.env.env_config == {"g": 9.8}


@pytest.mark.parametrize("name", ["007", "1.10", "run #2", "[a]: b", "2026-01-01"])
def test_a_name_stays_text(name):
    assert settings_from_arguments(["sac-pendulum", f"name={name}"]).report.name == name


def test_env_config_is_what_config_yaml_can_repeat():
    settings = settings_from(CLEAN | {"env_config": {"size": (np.int64(2), 3)}})
    assert settings.env.env_config == {"size": [2, 3]}
    with pytest.raises(InputError, match="env_config="):
        settings_from(CLEAN | {"env_config": {"what": object()}})


@pytest.mark.parametrize("base", ["apex_dqn-cartpole", "apex_dqn-pong", "apex_ddpg-pendulum"])
@pytest.mark.parametrize("spread", [0, 3])
def test_a_tuned_ladder_is_scaled_down_to_one_env_and_up_again(base, spread):
    tuned = settings_from(base, {"exploration_spread": spread})
    fewer = going_on(tuned, lambda: settings_from(tuned.flat(), {"num_envs_per_worker": 1}))
    single = changed_settings(fewer, ["num_workers=1"])
    assert settings_from(single.flat()) == single
    assert changed_settings(single, ["num_workers=2"]) == fewer
    assert single.training.exploration_spread == spread
