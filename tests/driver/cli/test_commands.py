import json
import re
import socket
import statistics
import sys

import gymnasium
import numpy as np
import pytest

import paceline
from paceline.storage.config import settings_from_arguments
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.algorithms.variants import ALGORITHMS
from paceline_core.settings.resolve import resolve
from running import ROOT, TINY, Process, as_arguments, least

FIXTURE = ROOT / "tests/fixtures/released-1/off-policy"
SAC = ["algorithm=sac", "env=Pendulum-v1"]
TD3 = "algorithm=td3"


def test_plan_gives_the_figures(command):
    layout = ["num_workers=3", "num_envs_per_worker=2", "rollout_fragment_length=5"]
    ratio = [
        "training_intensity=100",
        "train_batch_size=64",
        "learning_starts=25",
        "total_steps=101",
    ]
    code, out, _ = command("plan", *SAC, *layout, *ratio, "replay_capacity=1e3", "--json")
    assert code == 0
    assert json.loads(out) == {
        "steps_per_round": 30,
        "natural_intensity": 64 / 30,
        "training_intensity": 100,
        "updates_per_round": 46.875,
        "updates_per_step": 1.5625,
        "max_lead_steps": 60,
        "steps_per_training_round": None,
        "policy_lag_bound": None,
        "total_steps_sampled": 110,
        "total_updates": 132,  # 85 steps past warm-up earn 8,500 rows
        "replay_bytes": 1221 * (12 + 4 + 8) + 1000 * 21,
        "env_form": "plain",
    }


def test_a2c_refuses_limits_within_a_round_unless_a_round_has_several_updates(command):
    a2c = ["algorithm=a2c", "env=Pendulum-v1"]
    code, _, err = command("plan", *a2c, "clip_param=0.2", "kl_stop=0.1")
    assert (code, err.count("has no effect with one update")) == (2, 2)
    assert command("plan", *a2c, "clip_param=0.2", "num_epochs=2")[0] == 0


def test_plan_gives_the_figures_of_training_rounds(command):
    layout = ["num_workers=3", "num_envs_per_worker=2", "rollout_fragment_length=5"]
    ratio = ["num_epochs=2.5", "train_batch_size=35", "minibatch_size=4", "total_steps=101"]
    code, out, _ = command("plan", "algorithm=appo", "env=Pendulum-v1", *layout, *ratio, "--json")
    assert code == 0
    assert json.loads(out) == {
        "steps_per_round": 30,
        "natural_intensity": 4 / 40,
        "training_intensity": 2.5,
        "updates_per_round": 18.75,
        "updates_per_step": 0.625,
        "max_lead_steps": 60,
        "steps_per_training_round": 40,
        "policy_lag_bound": 2,
        "total_steps_sampled": 110,
        "total_updates": 68,
        "replay_bytes": 100 * (12 + 4 + 8 + 8 + 4) + 20 * (12 + 41),
        "env_form": "plain",
    }


def test_plan_says_when_workers_would_idle(command):
    arguments = ["plan", "algorithm=ppo", "env=CartPole-v1", "num_envs_per_worker=8"]
    assert "Only 2 workers can sample" in command(*arguments, "num_workers=3")[1]
    assert "Only" not in command(*arguments, "num_workers=2")[1]


def test_plan_says_how_observations_are_read(command):
    out = command("plan", "algorithm=dqn", "env=Blackjack-v1")[1]
    assert "obs/0 is a Discrete(32), read as 32 numbers, one-hot." in " ".join(out.split())


def test_plan_under_free_promises_no_updates(command):
    code, out, _ = command("plan", "sac-pendulum", "training_intensity=free", "--json")
    assert (code, json.loads(out)["total_updates"]) == (0, None)
    assert "only measured" in command("plan", "sac-pendulum", "training_intensity=free")[1]


def test_a_run_does_what_plan_said(command, tmp_path):
    arguments = as_arguments(
        TINY | {"num_workers": 0, "total_steps": 50, "training_intensity": 3.3}
    )
    planned = json.loads(command("plan", *arguments, "--json")[1])
    code, out, _ = command("train", *arguments, "--out", "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (code, summary["updates"]) == (0, planned["total_updates"])
    assert "steps 52 of 52" in out


def test_no_control_character_reaches_the_terminal(command, caplog, monkeypatch):
    def fails(*_):
        raise ValueError(text)

    text, spelt = "é\x1b]0;\x07\r\x9b\u202e", r"é\x1b]0;\x07\r\x9b\u202e"
    monkeypatch.setattr("toy_envs.Counter.step", fails)
    settings = as_arguments(TINY | {"num_workers": 0, "max_failures": 2})
    trained = command("train", *settings, "--out", text)
    for said in (*trained[1:], caplog.text, command("status", text)[1], command("plan", text)[2]):
        assert spelt in said
        assert said.replace("\n", "").isprintable()


def test_presets_are_listed_and_all_valid(command):
    names = [line.split()[0] for line in command("presets")[1].splitlines()]
    assert "sac-pendulum" in names
    names.remove("sac-hindsight-fetchreach")  # `make hindsight` has the MuJoCo that it needs
    if sys.version_info >= (3, 14):  # the dev extra leaves Box2D out there
        names.remove("ppo-lunarlander")
    assert all(command("plan", name)[0] == 0 for name in names)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_settings_lists_every_key_with_that_algorithms_default(command, algorithm):
    code, out, _ = command("settings", algorithm.upper())
    listed = dict(re.split(r"  +", line)[:2] for line in out.splitlines()[4:])
    defaults = resolve(least(algorithm, seed=0))
    assert (code, ["algorithm", "env", *listed]) == (0, list(defaults.flat()))
    typed = [f"{key}={default.replace('required', 'any')}" for key, default in listed.items()]
    assert (
        settings_from_arguments([f"algorithm={algorithm}", "env=any", *typed, "seed=0"]) == defaults
    )


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["train", "sac-pendulum", "lrr=1", "gamma=7", "tau=["], ["lrr=1", "gamma=7", "tau='['"]),
        (["train", "sac-pendulum", "lr"], ["lr: expected key=value"]),
        (["train"], ["algorithm: missing", "env: missing"]),
        (["train", "sac-pendulm"], ["sac-pendulm: no such file or preset", "sac-pendulum"]),
        (["train", "."], [".: is a directory"]),
        (["train", "sac-pendulum", "env=Nope-v0"], ["env='Nope-v0'"]),
        (
            ["train", "sac-pendulum", "env_config={mass: 2}"],
            ["env_config={'mass': 2}", "TypeError"],
        ),
        (["train", "td3-pendulum", "env=CartPole-v1"], ["algorithm='td3'", "continuous"]),
        (["train", "ppo-cartpole", "log_std_init=-1"], ["log_std_init=-1", "Discrete"]),
        (
            ["train", "sac-pendulum", "env=toy_envs:with_spaces", "env_config={kind: integer}"],
            ["algorithm='sac'", "integer Box", "use ppo"],
        ),
        (["train", "dqn-cartpole", "env=Pendulum-v1"], ["algorithm='dqn'", "Discrete"]),
        (["train", "sac-cartpole", "target_entropy=-1"], ["target_entropy=-1", "0 to 0.6931"]),
        (["train", "dqn-cartpole", "env=FrozenLake-v1"], ["observation_filter=", "no effect"]),
        (["train", *SAC, "callbacks=toy_callbacks:RllibStyle"], ["on_episode_end(self, episode)"]),
        (["train", *SAC, "callbacks=toy_callbacks:Awaited"], ["`def on_report(self, report)`"]),
        (["train", *SAC, "callbacks=toy_callbacks:Demanding"], ["without arguments"]),
        (["train", *SAC, "evaluation_env_config={m: 2}"], ["evaluation_env_config={'m': 2}"]),
        (
            ["train", "dqn-cartpole", "env=FrozenLake-v1", "evaluation_env_config={map_name: 8x8}"],
            ["evaluation_env_config=", "changes the env's spaces"],
        ),
        (
            [
                "train",
                *SAC,
                "callbacks=[no:Such, toy_callbacks:Misspelt, toy_envs:Counter, os:sep]",
            ],
            ["cannot import no", "on_episode_step would never", "none of the methods", "no class"],
        ),
        (
            ["train", *SAC, "env=toy_envs:with_spaces", "env_config={kind: unbounded}", TD3],
            ["algorithm='td3'", "finite"],
        ),
        (
            ["train", *SAC, "env=toy_envs:with_spaces", "env_config={kind: text}"],
            ["obs/a space is a Text"],
        ),
        (["train", *SAC, "env=toy_envs:with_spaces", "env_config={kind: unbounded}"], ["finite"]),
        (["train", *SAC, "env=toy_envs:with_spaces", "env_config={kind: integer}"], ["int64"]),
        (["train", *SAC, "train_batch_size=1e9"], ["train_batch_size=1000000000", "1,024 MiB"]),
        (["train", *SAC, "rollout_fragment_length=1e9"], ["rollout_fragment_length=1000000000"]),
        (
            ["train", *SAC, "hidden_sizes=[2e4, 2e4]"],
            ["hidden_sizes=[20000, 20000]", "take 1,526 MiB"],
        ),
        (["train", *SAC, "launcher=local", "ray_address=auto"], ["ray_address='auto'"]),
        (["train", *SAC, "env=toy_envs:with_spaces", "env_config={kind: exits}"], ["SystemExit"]),
        (["train", *SAC, "env=envs/maze.py:Maze"], ["envs/maze.py is envs.maze"]),
        (["train", *SAC, "learning_rate=1e-3"], ["did you mean lr?"]),
        (
            ["train", *SAC, "replay_capacity=1e13"],
            ["replay_capacity=10000000000000", "TB", "lower"],
        ),
        (
            ["train", TD3, "env=CartPole-v1", "lr=-1", "tauu=1", "replay_capacity=1e13", "oops"],
            ["lr=-1", "did you mean tau", "use dqn or sac", "replay would take", "oops: expected"],
        ),
        (["train", "algorithm=sack", "env=Nope-v0"], ["algorithm='sack'", "env='Nope-v0'"]),
        (["train", *SAC, "reproducible=true", "training_intensity=free"], ["reproducible=True"]),
        (["train", *SAC, "tls_certificate=a.pem"], ["needs tls_key"]),
        (["train", *SAC, "tls_certificate=a.pem", "tls_key=b"], ["='a.pem': no such file"]),
        (["train", *SAC, "tls_key=b"], ["tls_key='b': has no effect"]),
        (["train", *SAC, "--resume"], ["--resume needs --out"]),
        (["train", *SAC, "--total_steps", "5"], ["--total_steps: ", "write total_steps=VALUE"]),
        (["plan", *SAC, "--num-workers=2", "--lr"], ["write num_workers=2", "write lr=VALUE"]),
        (["train", *SAC, "--ot", "run"], ["No such option", "--out"]),
        (["resume", "nowhere"], ["nowhere: not a run directory"]),
        (["train", *SAC, "device=cuda:63"], ["device='cuda:63'"]),
        (["train", *SAC, "--out", "/dev/null/run"], ["/dev/null/run: cannot hold a run"]),
        (["settings", "ppo2"], ["algorithm='ppo2'"]),
        (["evaluate", "nowhere"], ["nowhere: not a run directory"]),
        (["evaluate", FIXTURE, "--checkpoint", "newest"], ["checkpoint=newest"]),
        (["evaluate", FIXTURE, "--checkpoint", "best"], ["only with evaluation_interval_steps"]),
        (["evaluate", FIXTURE, "--episodes", "0"], ["--episodes"]),
        (["evaluate", FIXTURE, "env_options={x_init: far}"], ["env_options=", "reset fails"]),
    ],
)
def test_bad_input_exits_2_names_the_cause_and_leaves_nothing(command, tmp_path, arguments, named):
    code, out, err = command(*arguments)
    assert (code, out) == (2, "")
    assert all(text in err for text in named), err
    assert not list(tmp_path.iterdir())


def test_duplicate_keys_are_named_with_all_other_faults(command, tmp_path):
    text = "algorithm: td3\nenv: CartPole-v1\nlr: 1\ngamma: 7\nlr: 2\nseed: 1\nseed: 1_000"
    (tmp_path / "a.yaml").write_text(text)
    code, _, err = command("train", "a.yaml")
    named = ['line 5: found duplicate key "lr"', 'line 7: found duplicate key "seed"', "gamma=7"]
    assert (code, [text in err for text in [*named, "use dqn or sac"]]) == (2, [True] * 4)


def test_a_busy_metrics_port_is_bad_input(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        setting = f"metrics_port={busy.getsockname()[1]}"
        code, _, err = command("train", "sac-pendulum", setting)
    assert (code, setting in err, list(tmp_path.iterdir())) == (2, True, [])


def test_planning_and_refusing_import_neither_torch_nor_ray(tmp_path):
    script = "import sys; sys.modules.update(torch=None, ray=None); import paceline.__main__"
    for arguments, code in [(["plan", "sac-pendulum"], 0), (["train", "sac-pendulum", "x=1"], 2)]:
        with Process("-c", script, *arguments, cwd=tmp_path) as process:
            assert process.wait() == code, process.stderr


def test_evaluate_plays_what_load_policy_would(command):
    code, out, _ = command("evaluate", FIXTURE, "--episodes", 3, "--seed", 5, "--json")
    policy, env, returns = paceline.load_policy(FIXTURE), gymnasium.make("Pendulum-v1"), []
    for episode in range(3):
        obs, _ = env.reset(seed=derive_seed(5, Stream.EVALUATION, episode))
        returns.append(0.0)
        for _ in range(200):
            obs, reward, *_ = env.step(policy.act(obs))
            returns[-1] += reward
    result = json.loads(out)
    assert (code, len(set(returns))) == (0, 3)
    assert result["returns"] == pytest.approx(returns)
    assert result["return_mean"] == pytest.approx(statistics.mean(returns))
    assert result["return_std"] == pytest.approx(np.std(returns))


def test_json_is_alone_on_standard_output_though_the_env_prints(command, tmp_path):
    command(
        "train",
        *as_arguments(TINY),
        "env=toy_envs:Aim",
        "num_workers=0",
        "total_steps=1",
        "--out=r",
    )
    (checkpoint,) = (tmp_path / "r/checkpoints").iterdir()
    _, out, err = command("evaluate", "r", "--checkpoint", checkpoint, "--json")
    assert len(json.loads(out)["returns"]) == err.count("an env that prints") == 10


def test_json_is_alone_on_standard_output_though_the_env_prints_in_c(tmp_path):
    env = ["env=toy_envs:with_spaces", "env_config={kind: prints in C}"]
    with Process("-m", "paceline", "plan", *SAC, *env, "--json", cwd=tmp_path) as process:
        assert process.wait() == 0
        assert json.loads(process.stdout)["updates_per_step"] == 1
        assert "simulator 1.0" in process.stderr


@pytest.mark.parametrize(("fault", "cause"), [("nan", "not finite"), ("sys.exit", "SystemExit")])
def test_evaluate_fails_when_the_env_does(command, fault, cause):
    env = {"env": "toy_envs:Faulty", "env_config": {"fault": fault, "at": 10}}
    command("train", *as_arguments(TINY | env), "num_workers=0", "total_steps=1", "--out=r")
    code, out, err = command("evaluate", "r")
    assert (code, out, cause in err) == (1, "", True)
