"""Which settings TensorBoard and the trackers get."""

import pytest

from paceline.metrics.hyperparameters import HIDDEN, hyperparameters
from paceline.storage.config import settings_from
from running import tiny


def shown(**settings):
    return hyperparameters(settings_from(tiny("sac", **settings)))


def test_settings_are_flat():
    own = {"g": 9.5, "map": "8x8", "arm": {"joints": [1, 2], "stiff": True}, "n": 10**400}
    found = shown(env_config=own | {"max_tokens": 5, "keyboard": "us"}, name="a\x1b", lr=0.5)
    assert {key: value for key, value in found.items() if key.startswith("env_config")} == {
        "env_config.g": 9.5,
        "env_config.map": "8x8",
        "env_config.arm.joints": "[1, 2]",
        "env_config.arm.stiff": True,
        "env_config.n": str(10**400),
        "env_config.max_tokens": 5,
        "env_config.keyboard": "us",
    }
    wanted = {"hidden_sizes": "[8]", "lr": 0.5, "env": "toy_envs:Counter", "name": "a\\x1b"}
    assert {key: found[key] for key in wanted} == wanted


@pytest.mark.parametrize(
    "own",
    [
        *({key: "hunter2"} for key in ("password", "API_KEY", "authToken", "db_pass", "apikey")),
        {"pin": 1234},
        {"credentials": {"user": "me", "word": "hunter2"}},
        {"server": "http://me:hunter2@host"},
        {"account": "sk-0123456789abcdef"},
        {"arguments": ["--password", "hunter2"]},
    ],
    ids=str,
)
def test_what_may_be_a_secret_is_hidden(own):
    (key,) = own
    found = shown(env_config=own, env_options={"deep": own, "listed": [own]})
    assert found[f"env_config.{key}"] == found[f"env_options.deep.{key}"] == HIDDEN
    assert found["env_options.listed"] == f'[{{"{key}": "{HIDDEN}"}}]'


def test_the_settings_that_give_access_are_left_out():
    found = shown(
        launcher="ray",
        num_workers=1,
        ray_address="auto",
        ray_runtime_env={"env_vars": {"A": "b"}},
        tls_certificate="a.pem",
        tls_key="b.pem",
    )
    assert [key for key in found if key.startswith(("ray_", "tls_"))] == []
