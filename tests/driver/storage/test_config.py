import datetime
import json
import math

import numpy as np
import pytest
from ruamel.yaml import YAML

from paceline.cli.sweep.trials import read_grid
from paceline.storage.config import (
    MAX_FILE_BYTES,
    read_file,
    settings_from,
    settings_from_arguments,
)
from paceline.storage.config_text import to_yaml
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


def bomb(form):
    lines = [f"  a{i}: &a{i} " + form.format(f"*a{i - 1}, " * 9) for i in range(1, 12)]
    return "\n".join(["env_config:", "  a0: &a0 {k: 1}", *lines]).encode()


@pytest.fixture(params=["file", "argument", "grid"])
def given_as(request, tmp_path):
    """Reads one setting, typed alike in each place."""

    def read(key, text):
        if request.param == "argument":
            return settings_from_arguments(["sac-pendulum", f"{key}={text}"]).flat()[key]
        if request.param == "grid":
            return settings_from("sac-pendulum", *read_grid([f"{key}={text}"])).flat()[key]
        (path := tmp_path / "a.yaml").write_text(f"algorithm: sac\nenv: any\n{key}: {text}")
        return settings_from(path).flat()[key]

    return read


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.yaml", TYPED.encode()),
        ("a.yml", TYPED.replace("\n", "\r\n").encode("utf-8-sig")),
        ("lr=1.yaml", TYPED.encode("utf-16")),
        ("a.yaml", TYPED.replace("\n", "\t\n\t\n").replace(": ", ":\t").encode()),
        ("a.JSON", json.dumps(CLEAN, indent="\t", ensure_ascii=False).encode("utf-8-sig")),
    ],
    ids=["typed", "windows", "utf-16", "tabs", "json"],
)
def test_a_file_as_people_save_it_equals_a_clean_one(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert settings_from_arguments([str(tmp_path / name)]) == settings_from(CLEAN)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.yaml", b"lr: 1\nlr: 2", 'line 2: found duplicate key "lr"'),
        ("a.json", b'{"lr": 1, "lr": 2}', 'duplicate key "lr"'),
        ("a.yaml", b"env: a\n\tlr: 1", "line 2: .*indent with spaces"),
        ("a.json", b'{"lr": 1,}', "line 1"),
        ("a.yaml", b"- lr", "expected settings"),
        ("a.yaml", "name: café!".encode("cp1252"), "invalid continuation byte"),
        ("a.yaml", b"lr: !!python/name:os.getcwd", "could not determine a constructor"),
        ("a.json", b"[" * 50_000, "recursion"),
        ("a.yaml", b"#" * 300_000, "at most 256 KiB"),
        ("a.yaml", b"env_config: {<<: {a: 1}, b: 1, b: 2}", 'duplicate key "b"'),
        ("a.yaml", b"metrics_host: ::", "line 1: .*put an IPv6 address in quotes"),
        ("a.yaml", b"ray_address: [::1]:6379", "line 1: .*put an IPv6 address in quotes"),
        ("a.yaml", bomb("{{<<: [{}]}}"), "aliases and merge keys stand for more than 1 MiB"),
        ("a.yaml", bomb("[{}]"), "aliases and merge keys stand for more than 1 MiB"),
    ],
    ids=range(14),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        settings_from(tmp_path / name)


def test_overrides_are_yaml_and_win_over_the_preset():
    arguments = ["sac-pendulum", "lr=3e-4", "total_steps=null", "env_config={g: 9.8}"]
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
    with pytest.raises(InputError, match="nested 200 deep at most"):
        settings_from(CLEAN | {"env_config": {"deep": json.loads("[" * 300 + "]" * 300)}})


def test_a_value_has_one_reading_in_every_place(given_as):
    for key, text, value in [
        ("record_transitions", "yes", True),
        ("clip_rewards", "no", None),
        ("clip_rewards", "On", 1),
        ("init_from", "1.10", "1.10"),
        ("init_from", "'null'", "null"),
        ("init_from", "null", None),
        ("tls_name", "paceline\t", "paceline"),
        ("demonstrations", "007", ("007",)),
        ("metrics_host", "2024-01-05", "2024-01-05"),
        ("info_keys", "[true, 1e3]", ("true", "1e3")),
        ("metrics_host", "::1", "::1"),
        ("metrics_host", "[::1]", "::1"),
        ("metrics_host", "[::]", "::"),
        ("env_config", "{y: 1, n: 'NO', on: false}", {"y": 1, "n": "NO", "on": False}),
        ("env_options", "{a: ::1, b: none}", {"a": "::1", "b": "none"}),
        ("env_config", "{a: &a {x: 1}, b: {<<: *a}}", {"a": {"x": 1}, "b": {"x": 1}}),
    ]:
        assert given_as(key, text) == value, text


def test_a_word_with_two_meanings_is_refused_with_both(given_as):
    for key, text, words in [
        ("env_config", "{is_slippery: no}", "is_slippery: no is ambiguous; write false, or 'no'"),
        ("env_config", "{a: {b: [1, Off]}}", "env_config.a.b: Off is ambiguous; write false, or"),
        ("env_options", "{a: y}", "write true, or 'y'"),
        ("evaluation_env_config", "{a: None}", "write null, or 'None'"),
        ("env_config", "{host: [::1]}", "write '[::1]' for the text, or ['::1'] for a list"),
        ("env_config", "{host: [::1]:80}", "put an IPv6 address in quotes"),
        ("env_config", "{a: {b:1}}", "a space after the colon"),
        ("env_config", "{a: 1, a: 2}", 'duplicate key "a"'),
    ]:
        with pytest.raises(InputError) as caught:
            given_as(key, text)
        assert words in str(caught.value)


@pytest.mark.parametrize("name", ["1.10", "1e3", "true"])
def test_a_name_in_a_file_stays_text(tmp_path, name):
    for path in (tmp_path / "a.yaml", tmp_path / "a.json"):
        path.write_text(f'{{"algorithm": "sac", "env": "any", "name": {name}}}')
        assert settings_from(path).report.name == name


def test_an_address_in_an_argument_needs_no_quotes():
    read = settings_from_arguments(["sac-pendulum", "metrics_host=::", "ray_address=[::1]:6379"])
    assert (read.report.metrics_host, read.launch.ray_address) == ("::", "[::1]:6379")


@pytest.mark.parametrize(
    "arguments", [["env_config={a: 1}", "env_config={g: 3}"], ["info_keys=a", "info_keys=b"]]
)
def test_a_repeated_argument_wins_unless_entries_would_be_lost(arguments):
    with pytest.raises(InputError, match=r"^\w+: is given twice"):
        settings_from_arguments(["sac-pendulum", *arguments])
    assert settings_from_arguments(["sac-pendulum", "seed=1", "seed=2"]).compute.seed == 2


def test_a_stored_file_has_any_size_and_keeps_its_meaning(tmp_path):
    stored = {"env_config": {"is_slippery": "no", "map": "x" * MAX_FILE_BYTES}}
    (tmp_path / "config.yaml").write_text(
        f"env_config:\n  is_slippery: no\n  map: {stored['env_config']['map']}"
    )
    (tmp_path / "summary.json").write_text(json.dumps(stored))
    assert read_file(tmp_path / "config.yaml") == read_file(tmp_path / "summary.json") == stored


def assert_reads_back(path, env_config):
    written = settings_from(CLEAN | {"env_config": env_config, "name": "1.10"})
    assert written.env.env_config == env_config
    path.write_text(to_yaml(written.flat()), "utf-8")
    assert settings_from(path) == settings_from(read_file(path)) == written


def test_what_is_written_reads_back_also_as_input(tmp_path):
    texts = ["no", "None", "y", "::", "<<", "=", "007", "2024-01-05", "a:1", "a\x85b", "b  " * 60]
    others = [["::1"], 1e-7, 1e22, -math.inf, b"\0", {(0, 1): "on"}, dict.fromkeys(texts)]
    assert_reads_back(tmp_path / "a.yaml", {"texts": texts, "others": others})


def test_a_large_config_reads_back_without_the_slow_parser(tmp_path, monkeypatch):
    monkeypatch.delattr(YAML, "compose")
    assert_reads_back(tmp_path / "a.yaml", {"grid": [[0, "no"] * 100] * 300})
    assert (tmp_path / "a.yaml").stat().st_size > MAX_FILE_BYTES


def test_a_large_config_that_json_cannot_hold_reads_back(tmp_path):
    odd = {1: math.inf, 2: datetime.date(2024, 1, 5)}
    assert_reads_back(tmp_path / "a.yaml", {"map": "語" * (MAX_FILE_BYTES // 3), "odd": odd})


def test_a_dotted_key_sets_one_entry_and_keeps_the_others(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "algorithm: sac\nenv: any\nenv_config: {g: 1, m: 2, a.b: 3, by: {1: x, 2: z}}"
    )
    typed = ["g=10", "a.b=[4]", "by.1=run #2", "new.colour=#fff", "word='no'"]
    settings = settings_from_arguments([str(path), *(f"env_config.{each}" for each in typed)])
    assert settings.env.env_config == {
        "g": 10,
        "m": 2,
        "a.b": [4],
        "by": {1: "run #2", 2: "z"},
        "new": {"colour": "#fff"},
        "word": "no",
    }
    assert settings_from(path).env.env_config["by"] == {1: "x", 2: "z"}


def test_a_dotted_key_adds_to_a_whole_mapping_given_beside_it():
    typed = ["env_config.g=10", "env_config={m: 2}", "worker_resources.node:10.0.0.1=0.5"]
    flat = settings_from_arguments(["sac-pendulum", "launcher=ray", *typed]).flat()
    assert flat["env_config"] == {"m": 2, "g": 10}
    assert flat["worker_resources"] == {"node:10.0.0.1": 0.5}


def test_a_dotted_key_is_read_alike_everywhere():
    points = read_grid(["env_config.g=9.8,1e1"])
    given = {"algorithm": "sac", "env": "any", "env_config": {"m": 2}}
    configs = [settings_from(given, point).env.env_config for point in points]
    assert configs == [{"m": 2, "g": 9.8}, {"m": 2, "g": 10}]
    assert given["env_config"] == {"m": 2}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (["env_config.g=1", "env_config.g.x=2"], "g is not a mapping"),
        (["env_config=3", "env_config.g=2"], "env_config is not a mapping"),
        (["env_config.=1"], "expected a key like env_config.NAME"),
        (["env_config.slippery=no"], "no is ambiguous"),
        (["hidden_sizes.0=3"], "cannot set a part of hidden_sizes"),
        (["name=a\xa0lr=0.1"], "no-break spaces"),
    ],
)
def test_a_wrong_argument_is_refused_with_its_cause(typed, message):
    with pytest.raises(InputError, match=message):
        settings_from_arguments(["sac-pendulum", *typed])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "\nalgorithm:\xa0sac\xa0"),
        ("a.yaml", "algorithm: sac\nenv:\xa0any"),
        ("a.yaml", "algorithm: sac\nenv: any\xa0"),
        ("a.yaml", "\nalgorithm:\xa0sac\nenv: any\nlr: 1"),
        ("a.yaml", "env_config:\n\xa0\xa0g: 1"),
        ("a.yaml", "algorithm: sac\nenv_config: {g: 1\xa0# text}"),
        ("a.yaml", "algorithm: sac\ntotal_steps: 20\u202f000"),
        ("a.json", '{"algorithm": "sac",\n"env":\xa0"any"}'),
    ],
)
def test_a_no_break_space_is_named_with_its_line(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"line 2: .*no-break spaces"):
        settings_from(path)


def test_a_no_break_space_inside_text_stays(given_as):
    assert given_as("env_config", "{a: b\xa0c, d: '\xa0'}") == {"a": "b\xa0c", "d": "\xa0"}


@pytest.mark.parametrize(
    ("library", "config"),
    [
        ("RLlib", {"trial": {"env": "any", "run": "SAC"}}),
        ("RLlib", {"env": "any", "run": "SAC", "config": {"n_step": 2}}),
        ("RL Zoo", {"CartPole-v1": {"policy": "MlpPolicy", "n_timesteps": 10}}),
        ("RL Zoo", {"policy": "MlpPolicy", "n_timesteps": 10}),
    ],
)
def test_another_librarys_settings_get_one_message_that_points_to_import(tmp_path, library, config):
    (path := tmp_path / "my file.yaml").write_text(to_yaml(config))
    for given, shown in ((path, f"'{path}'"), (config, "FILE")):
        with pytest.raises(InputError) as caught:
            settings_from(given, {"algorithm": "sac"})
        (message,) = caught.value.faults
        assert f"{library}'s" in message
        assert f"`paceline import {shown} >" in message


def test_a_half_ported_script_gets_hints_and_is_not_taken_for_a_zoo_entry():
    given = {"algorithm": "sac", "env": "any", "policy": "MlpPolicy", "learning_rate": 0.1}
    with pytest.raises(InputError, match="did you mean lr"):
        settings_from(given)


def test_an_envs_own_keywords_are_not_taken_for_another_librarys():
    own = {"run": "a", "stop": 3, "policy": "MlpPolicy"}
    assert settings_from("sac-pendulum", {"env_config": own}).env.env_config == own
    assert settings_from({"algorithm": "sac", "env": "any", "env_config": own}).env.env_config


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("timesteps_per_iteration", "did you mean min_sample_timesteps_per_iteration"),
        ("n_timesteps", "did you mean total_steps"),
        ("config", "`paceline import`"),
        ("training_iteration", "`paceline import`"),
    ],
)
def test_no_hint_points_at_a_key_with_another_meaning(key, advice):
    with pytest.raises(InputError, match=advice):
        settings_from("sac-pendulum", {key: 1})
