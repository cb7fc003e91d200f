import json
from pathlib import Path

import pytest

SAC = "env: Pendulum-v1, run: SAC"
ZOO = "policy: MlpPolicy, n_timesteps: 10"


@pytest.mark.parametrize("text", ["007", "no", "1e3", "a: b # c", "x\nlr: 1", "\x1b[2J", "\xa0é"])
def test_the_users_text_stays_text(imported, text):
    experiment = {"env": "any", "run": "SAC", "config": {"env_config": {text: [text]}, text: 1}}
    result = imported("a.json", json.dumps({text: experiment}))
    assert result.differences(name=text, env_config={text: [text]}) == {}
    assert "\x1b" not in result.notes


def test_of_a_repeated_key_the_last_wins_as_it_does_there(imported):
    result = imported("sac.yml", f"Pendulum-v1: {{{ZOO}, gamma: 0.5,\n gamma: 0.9}}")
    assert (result.flat["gamma"], "line 2: repeats a key" in result.notes) == (0.9, True)


def test_an_entry_needs_no_name_above_it(imported):
    assert imported("a.yaml", f"{{{SAC}}}").flat["algorithm"] == "sac"
    options = ["--entry=Pendulum-v1", "--algorithm=TD3"]
    result = imported("a.yaml", f"{{{ZOO}}}", *options)
    assert result.differences(algorithm="td3", env="Pendulum-v1") == {}


def test_another_algorithm_may_stand_in(imported):
    result = imported("a.yaml", "a: {env: any, run: A3C}", "--algorithm=a2c")
    assert (result.flat["algorithm"], "run='A3C': read as" in result.notes) == ("a2c", True)


def test_a_value_that_train_would_refuse_is_printed_and_named(command):
    Path("a.yaml").write_text(f"a: {{{SAC}, config: {{gamma: 7}}}}")
    code, out, err = command("import", "a.yaml")
    assert (code, "gamma: 7" in out, "before you train: gamma=7" in err) == (0, True, True)


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.py", "config = PPOConfig()", [], "is Python, which import does not run"),
        ("a.yaml", "algorithm: sac", [], "holds no RLlib experiment"),
        ("a.yaml", "", [], "holds no RLlib experiment"),
        ("a.yaml", f"a: {{{SAC}}}\nb: {{{SAC}}}", [], "give --entry, with one of: a, b"),
        ("a.yaml", f"a: {{{SAC}}}", ["--entry=b"], "has no entry 'b'"),
        ("a.yaml", f"a: {{{SAC}}}\ngamma: 0.9", [], "gamma: is not an entry"),
        ("a.yaml", f"a: {{{SAC}}}", ["--algorithm=ppo_lstm"], "choose from"),
        ("a.yaml", "a: {env: any, run: MAML}", [], "'MAML', is no algorithm that Paceline has"),
        ("a.yaml", "a: {run: SAC, config: {}}", [], "env: missing"),
        ("a.yaml", f"a: {{{SAC}, config: 3}}", [], "config=3: must be a mapping"),
        ("a.yaml", f"a: {{{SAC}, config: {{num_env_runners: x}}}}", [], "num_env_runners='x'"),
        ("tqc.yml", f"a: {{{ZOO}}}", [], "give --algorithm"),
        ("ppo.yml", "a: {policy: MlpPolicy}", [], "n_timesteps: missing"),
        ("ppo.yml", f"a: {{{ZOO}, n_envs: 0}}", [], "n_envs=0: must be a whole number"),
        ("ppo.yml", f"a: {{{ZOO}, learning_rate: lin_x}}", [], "like lin_0.001"),
        ("ppo.yml", f"a: {{{ZOO}, policy_kwargs: 'dict('}}", [], "is not a Python expression"),
        ("ppo.yml", f"a: {{{ZOO}, env_wrapper: [3]}}", [], "a class's path"),
    ],
)
def test_bad_input_is_refused_with_its_cause(command, name, text, options, message):
    Path(name).write_text(text)
    code, out, err = command("import", name, *options)
    assert (code, out) == (2, "")
    assert message in err


@pytest.mark.parametrize("verb", ["plan", "train"])
def test_the_command_that_a_refusal_names_gives_a_config_that_plans(command, verb):
    Path("a.py").write_text("config = PPOConfig()")
    assert "a.py: is Python" in command(verb, "a.py")[2]
    Path("paceline.yaml").write_text(f"a: {{{SAC}}}")
    code, _, err = command(verb, "paceline.yaml")
    _, *words, _, target = err.split("`")[1].split()
    assert not Path(target).exists()
    Path(target).write_text(command(*words)[1])
    assert (code, command("plan", target)[0]) == (2, 0)
