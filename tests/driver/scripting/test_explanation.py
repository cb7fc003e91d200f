import json
import pickle

import pytest
from IPython.core.formatters import DisplayFormatter

import paceline
from running import as_arguments, tiny
from toy_envs import Counter


def test_the_function_gives_what_the_command_prints(command):
    planned, arguments = paceline.plan(tiny("sac")), as_arguments(tiny("sac"))
    assert command("plan", *arguments) == (0, f"{planned}\n", "")
    assert json.loads(command("plan", *arguments, "--json")[1]) == planned
    assert pickle.loads(pickle.dumps(planned)).paragraphs == planned.paragraphs


def test_a_notebook_shows_its_words_and_warnings(monkeypatch):
    monkeypatch.setattr("paceline.planning.plan.memory_bytes", lambda: 1000)
    planned = paceline.plan(tiny("sac", env_wrappers=lambda env: env))
    shown, _ = DisplayFormatter().format(planned)
    assert shown["text/plain"].startswith("A round is")
    assert "<p>warning: replay_capacity=1000" in shown["text/html"]
    assert "&lt;lambda&gt;" in shown["text/html"]


def test_its_settings_train_as_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    planned = paceline.plan(tiny("sac", env=lambda: Counter([2])))
    assert not any(tmp_path.iterdir())
    assert paceline.train(planned.settings).summary["updates"] == planned["total_updates"] == 4


def test_it_names_the_faults_of_the_settings_and_of_the_env_together():
    with pytest.raises(paceline.InputError, match=r"(?s)gama=0\.9.*not a gymnasium\.Env"):
        paceline.plan(tiny("sac", gama=0.9, env="fractions:Fraction"))
