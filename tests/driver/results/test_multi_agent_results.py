"""Evaluating, filming, loading and exporting a multi-agent run, against plain PettingZoo loops."""

import json
import shutil
import textwrap
from functools import partial
from pathlib import Path
from statistics import fmean

import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium import spaces

import paceline
import running
from agent_envs import Cues, CuesWithState, Lives, Nim, Unlike, best_nim_move, cues_in_turns
from paceline_core.seeds import Stream, derive_seed
from parts.plain_games import play, trained
from running import Process, slow

SEATS = ["first", "second"]
OPPONENT = "agent_envs:best_nim_move"


class Drifting(Lives):
    """Agents join, end and return. Each earns its action, so any change in its past shows."""

    def action_space(self, agent):
        return spaces.Box(-9, 9, (), np.float32)

    def reset(self, seed=None, options=None):
        self.game = (seed or 0) % 7
        return super().reset()

    def step(self, actions):
        obs, _, *rest = super().step({agent: float(each) for agent, each in actions.items()})
        return obs, {agent: float(actions.get(agent, 0)) for agent in obs}, *rest


class Dealt(Nim):
    """The seed decides how many stones there are. The moves are listed in `moves`."""

    def reset(self, seed=None, options=None):
        super().reset()
        self.left, self.moves = 3 + (seed or 0) % 5, []

    def step(self, action):
        self.moves.append(action)
        super().step(action)


def tiny(algorithm, **others):
    """With the same weights every time, since several tests need them to tell actions apart."""
    return running.tiny(algorithm, reproducible=True, **others)


def seeds(count, stream=Stream.EVALUATION):
    return [derive_seed(0, stream, index) for index in range(count)]


def evaluations(run):
    return [json.loads(line) for line in Path(run, "evaluations.jsonl").read_text().splitlines()]


def random_player(seed):
    rng = np.random.default_rng(derive_seed(seed, Stream.OPPONENTS))
    return lambda obs, *_: rng.choice(np.flatnonzero(obs["action_mask"]))


def against(run, opponent, games, checkpoint="latest"):
    """The policy's return in each game of `Dealt`. `opponent` is made from a seed and a seat."""
    own, returns = {agent: trained(run, agent, checkpoint) for agent in SEATS}, []
    for index, seed in enumerate(games):
        seat, other = SEATS[index % 2], SEATS[1 - index % 2]
        rewards = play(Dealt(), seed, {seat: own[seat], other: opponent(seed, other)})
        returns.append(sum(rewards[seat]))
    return returns


def mean_returns(games, agents):
    return [fmean(sum(rewards[agent]) for agent in agents) for rewards in games]


def rates(kind, returns):
    won, lost = (returns.count(each) / len(returns) for each in (1, -1))
    return {f"win_rate_{kind}": won, f"loss_rate_{kind}": lost}


@pytest.fixture(scope="module")
def duel(tmp_path_factory):
    """Self-play with a policy for each seat, which remembers its own turns."""
    settings = {
        "env": Dealt,
        "self_play": True,
        "self_play_opponent": OPPONENT,
    }
    settings |= {"policies": "separate", "frame_stack": 2, "num_envs_per_worker": 3}
    settings |= {"evaluation_interval_steps": 24, "evaluation_episodes": 11, "total_steps": 120}
    return paceline.train(tiny("ppo", **settings), tmp_path_factory.mktemp("duel")).path


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    settings = {"env": Cues, "env_config": {"agents": 3}, "info_keys": ["hits"]}
    return paceline.train(tiny("ppo", **settings), tmp_path_factory.mktemp("team")).path


@pytest.mark.parametrize("past", [{"recurrent": "gru", "frame_stack": 2}, slow({})])
def test_returns_are_those_of_a_plain_loop_for_agents_that_come_and_go(tmp_path, past):
    groups = {"pair": ["a", "c"], "one": ["b"]}
    settings = {"env": Drifting, "policies": groups, "num_envs_per_worker": 3, **past}
    settings |= {"evaluation_interval_steps": 1000, "evaluation_episodes": 5}
    run = paceline.train(tiny("ppo", **settings), tmp_path).path
    players = {agent: trained(run, agent) for agent in "abc"}
    scores = {Stream.SELECTION: evaluations(run)[-1]}
    scores[Stream.EVALUATION] = paceline.evaluate(run, episodes=5)
    for stream, score in scores.items():
        games = [play(Drifting(), seed, players) for seed in seeds(5, stream)]
        assert score["returns"] == pytest.approx(mean_returns(games, "abc"), 1e-4)
        assert len(set(score["returns"])) > 1
        for name, agents in groups.items():
            own = score["by_policy"][name]
            assert own["return_mean"] == pytest.approx(fmean(mean_returns(games, agents)), 1e-4)
        lengths = [own["length_mean"] for own in score["by_policy"].values()]
        assert (score["length_mean"], lengths, "by_seat" in score) == (6, [2.5, 6], False)


def test_rates_are_those_of_a_plain_loop_in_training_and_afterwards(duel, command):
    scores = {Stream.SELECTION: evaluations(duel)[-1]}
    scores[Stream.EVALUATION] = json.loads(command("evaluate", duel, "--episodes=11", "--json")[1])
    for stream, score in scores.items():
        scripted = against(duel, lambda *_: lambda obs, *_: best_nim_move(obs), seeds(11, stream))
        random = against(duel, lambda seed, _: random_player(seed), seeds(11, stream))
        assert score["returns"] == scripted != random
        assert (rates("scripted", scripted) | rates("random", random)).items() <= score.items()
        for at, (seat, games) in enumerate(zip(SEATS, (6, 5), strict=True)):
            own = rates("scripted", scripted[at::2]) | rates("random", random[at::2])
            assert score["by_seat"][seat] == {"games": games, **own}
            assert score["by_policy"][seat]["return_mean"] == fmean(scripted[at::2])
    text = command("evaluate", duel, "--episodes=11")[1]
    assert f"Against the random player: won {score['win_rate_random']:.1%}, drew 0.0%," in text
    assert "  as second, in 5 games: won " in text
    assert "Mean return of policy first: " in text


def test_a_seat_without_a_game_has_no_figures(duel, command):
    score = paceline.evaluate(duel, episodes=1, opponent="random")
    assert score["by_seat"]["second"] == {"games": 0} | dict.fromkeys(rates("random", [0]))
    assert score["by_policy"]["second"]["return_mean"] is None
    assert "second" not in command("evaluate", duel, "--episodes=1")[1].split("Against")[1]


class Tastes(Cues):
    """A player earns its own action, but loses it where the other plays 0, as no policy does."""

    def action_space(self, agent):
        return spaces.Box(0, 1, (), np.float32)

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        pairs = zip(actions.items(), reversed(actions.values()), strict=True)
        return obs, {a: float(own if other else -own) for (a, own), other in pairs}, *rest


def test_best_follows_the_fixed_opponent(tmp_path):
    settings = {"env": Tastes, "env_config": {"length": 1}, "self_play": True, "lr": 0.01}
    settings |= {"evaluation_interval_steps": 40, "evaluation_episodes": 2, "total_steps": 160}
    settings |= {"training_intensity": 8}
    result = paceline.train(tiny("ddpg", self_play_opponent=lambda _: 0, **settings), tmp_path)
    lines, summary = evaluations(tmp_path), result.summary
    best = max(reversed(lines), key=lambda line: line["return_mean"])
    assert summary["best_step"] == best["step"] < lines[-1]["step"]  # which does better in training
    assert summary["loss_rate_scripted"] == lines[-1]["loss_rate_scripted"] == 1
    for checkpoint, line in [("best", best), ("latest", lines[-1])]:
        players = {"agent_0": trained(tmp_path, "shared", checkpoint), "agent_1": lambda *_: 0}
        rewards = play(Tastes(length=1), seeds(1, Stream.SELECTION)[0], players)
        assert line["returns"][0] == pytest.approx(sum(rewards["agent_0"]))


def test_two_runs_play_each_other(duel, command):
    other = paceline.train(tiny("dqn", env=Dealt, seed=1), "other").path
    checkpoint = max(other.glob("checkpoints/step-*"))
    wanted = against(duel, lambda _, seat: trained(other, seat), seeds(10), "best")
    for opponent in ("other", checkpoint):
        printed = command("evaluate", duel, "--checkpoint=best", "--opponent", opponent, "--json")
        assert (score := json.loads(printed[1]))["returns"] == wanted
        assert rates("opponent", wanted).items() <= score.items()
    back = against(other, lambda _, seat: trained(duel, seat), seeds(10))
    assert paceline.evaluate(other, opponent=duel)["returns"] == back  # which had no self-play


def test_the_seed_decides_the_draws_of_both_sides(team):
    score = partial(paceline.evaluate, team, opponent=team, episodes=6)
    assert score(deterministic=False) == score(deterministic=False) != score()
    assert score(deterministic=False, seed=1) != score(deterministic=False)


def test_a_scripted_opponent_gets_what_it_declares(duel):
    seen = []

    def curious(obs, agent, *, env, rng, info, unknown=3):
        assert (agent, info, unknown) == (env.agent_selection, {}, 3)
        assert obs["observation"].argmax() == env.left
        seen.append((agent, rng.random()))
        return 0

    paceline.evaluate(duel, episodes=2, opponent=curious)
    paceline.evaluate(duel, episodes=2, opponent=partial(curious, unknown=3))
    first, again = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    assert first == again
    assert [*dict(first)] == ["second", "first"]
    assert len({chance for _, chance in first}) == len(first)


@pytest.mark.parametrize(
    ("opponent", "words"),
    [
        (lambda obs: 1 // 0, r"for first it raised ZeroDivisionError(.|\n)*1 // 0"),
        (lambda obs: 3, r"it chose 3, which is not legal: the env declares a Discrete"),
        (lambda obs: 2, r"it chose 2, which is not legal: the action_mask rules it out"),
        (lambda obs: None, r"it chose None, which is not legal"),
        (lambda obs, board: 0, r"must be a function that takes an observation, and may declare"),
        ("agent_envs:Nim", r"must be a function"),
        ("agent_envs:absent", r"agent_envs has no absent"),
    ],
)
def test_a_bad_opponent_is_named_before_the_run_starts(tmp_path, opponent, words):
    settings = {"env": Nim, "env_config": {"stones": 2}, "self_play": True}
    with pytest.raises(paceline.InputError, match=f"^self_play_opponent='.*: .*{words}"):
        paceline.train(tiny("ppo", self_play_opponent=opponent, **settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_opponent_that_fails_later_fails_the_run_by_name(tmp_path):
    def tiring(obs, moves=[]):  # noqa: B006
        moves.append(obs)
        return 0 if len(moves) < 20 else 7

    settings = tiny("ppo", env=Nim, self_play=True, self_play_opponent=tiring)
    with pytest.raises(paceline.RunError, match=r"self_play_opponent='.*tiring.*chose 7"):
        paceline.train(settings, tmp_path)


def test_a_loaded_policy_can_be_the_scripted_opponent(team):
    score = paceline.evaluate(team, opponent=paceline.load_policy(team).act)
    assert score["returns"] == paceline.evaluate(team, opponent=team)["returns"]


def test_evaluate_says_what_is_wrong_with_an_opponent(duel, team, run, command):
    for arguments, status, words in [
        ([duel, "--opponent=runs/none"], 2, "must be random, your function as module:function, or"),
        ([duel, "--opponent", team], 2, "it has no policy for first"),
        ([duel, "--opponent", run], 2, "it has no policy for first"),
        ([duel, "--opponent=builtins:repr"], 1, "opponent='builtins:repr': for second it chose"),
        ([duel, "self_play_opponent=random"], 2, "use --opponent"),
        ([duel, "env_config.stones=9"], 2, "its spaces are not those of the policy first"),
        ([team, "env=CartPole-v1", "env_config={}"], 2, "has one agent"),
        ([run, "--opponent=random"], 2, "has no effect, as the run has one agent"),
    ]:
        code, _, err = command("evaluate", *arguments)
        assert (code, words in err) == (status, True), err


def test_the_random_player_takes_every_legal_action_equally_often(duel):
    games = []

    class Kept(Dealt):
        def reset(self, seed=None, options=None):
            super().reset(seed=4)  # which is seven stones
            games.append(self.moves)

    paceline.evaluate(duel, episodes=240, opponent="random", env=Kept)
    openings = [moves[0] for moves in games[-240:][1::2]]
    assert np.bincount(openings) == pytest.approx([40] * 3, abs=13)


def test_overrides_caps_and_info_keys_hold_for_games(team):
    score = paceline.evaluate(team)
    assert score["info_hits_mean"] == pytest.approx(score["return_mean"])
    larger = paceline.evaluate(team, env_config={"agents": 5, "length": 2})
    players = {f"agent_{index}": trained(team, None) for index in range(5)}
    games = [play(Cues(5, 2), seed, players) for seed in seeds(10)]
    assert larger["returns"] == pytest.approx(mean_returns(games, players))
    in_turns = paceline.evaluate(team, env=cues_in_turns)
    assert (in_turns["returns"], in_turns["length_mean"]) == (score["returns"], 15)
    capped = paceline.evaluate(team, evaluation_max_episode_steps=2)
    assert (capped["length_mean"], capped["episodes_capped"]) == (2, 10)
    assert capped["info_hits_mean"] is None


def test_a_video_has_every_step_of_the_games_against_the_main_opponent(team, duel, command):
    assert command("evaluate", team, "--episodes=2", "--video=a.mp4")[0] == 0
    about, *frames = imageio_ffmpeg.read_frames("a.mp4")
    brightness = [np.frombuffer(frame, np.uint8).mean() for frame in frames]
    assert (about["fps"], brightness) == (10, pytest.approx([*range(0, 60, 10)] * 2, abs=4))
    score = paceline.evaluate(duel, episodes=2, video="b.mp4")
    assert score == paceline.evaluate(duel, episodes=2)
    assert len([*imageio_ffmpeg.read_frames("b.mp4")][1:]) == 2 * (score["length_mean"] + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", ["pettingzoo.classic.tictactoe_v3:env", "mpe2.simple_spread_v4:parallel_env"]
)
def test_pygame_is_filmed_without_a_screen(command, monkeypatch, env):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    paceline.train(tiny("ppo", env=env), "run")
    score = json.loads(command("evaluate", "run", "--episodes=1", "--video=a.mp4", "--json")[1])
    _, *frames = imageio_ffmpeg.read_frames("a.mp4")
    assert (len(frames), frames[0] != frames[-1]) == (score["length_mean"] + 1, True)


def test_a_policy_is_chosen_by_its_name_or_an_agents(run, command):
    groups = {"wide": ["agent_1"], "rest": ["agent_[02]"]}
    settings = tiny("ppo", env=Unlike, env_config={"agents": 3}, policies=groups, total_steps=None)
    with paceline.start(settings, "two") as live:
        assert live.policy("wide").act(2) in range(5)
        assert live.policy(policy="agent_2").act(np.ones(3)) in range(3)
        with pytest.raises(paceline.InputError, match="choose from: wide, rest"):
            live.policy()
    assert live.policy("agent_1").act(2) == paceline.load_policy("two", policy="wide").act(2)
    assert isinstance(paceline.make_env("two"), Unlike)
    for name, words in [(None, "missing, and the run has several"), ("x", "no such policy")]:
        with pytest.raises(paceline.InputError, match=f"{words}; choose from: wide, rest"):
            paceline.load_policy("two", policy=name)
    code, _, err = command("export", "two", "--out=a.onnx")
    assert (code, "choose from: wide, rest" in err, Path("a.onnx").exists()) == (2, True, False)
    with pytest.raises(paceline.InputError, match="has no effect, since the run has one agent"):
        paceline.load_policy(run, policy="wide")


@pytest.mark.parametrize(
    ("env", "settings", "inputs"),
    [
        (partial(Dealt, mask_in_info=True), {}, "obs action_mask"),
        slow(Dealt, {"recurrent": "gru"}, "action_mask observation state_in"),
        slow(Dealt, {"frame_stack": 2}, "action_mask observation state_in"),
        slow(CuesWithState, {"observation_filter": "MeanStdFilter"}, "obs"),
    ],
)
def test_an_exported_policy_needs_only_its_own_observation(command, env, settings, inputs):
    import onnxruntime

    central = {"env": env, "central_critic": True, "policies": "separate", **settings}
    paceline.train(tiny("ppo", **central), "run")
    agent = env().possible_agents[1]
    code, out, _ = command("export", "run", "--out=a.onnx", "--policy", agent)
    assert (code, f"It is the policy of {agent}." in out) == (0, True)
    session, state, actions = onnxruntime.InferenceSession("a.onnx"), [], []
    shapes = {each.name: each.shape[1:] for each in session.get_inputs()}
    assert [*shapes] == inputs.split()
    players = {each: trained("run", each) for each in env().possible_agents}

    def both(obs, info, first, loaded=players[agent]):
        given = (obs if isinstance(obs, dict) else {"obs": obs}) | info
        if "state_in" in shapes:
            given["state_in"] = np.zeros(shapes["state_in"], np.float32) if first else state[0][0]
        action, *state[:] = session.run(None, {name: given[name][None] for name in shapes})
        actions.append(loaded(obs, info, first))
        assert action[0] == actions[-1]
        return actions[-1]

    for seed in range(10):
        play(env(), seed, players | {agent: both})
    assert len(set(actions)) > 1


@pytest.mark.slow
def test_a_scripts_opponent_reaches_the_evaluator_and_can_move_to_a_module(tmp_path, command):
    settings = tiny("ppo", env="agent_envs:Nim", self_play=True, num_workers=1)
    script = f"""
        import paceline

        def timid(obs, agent):
            return 0

        if __name__ == "__main__":
            paceline.train({settings} | dict(self_play_opponent=timid), "run")
            print(paceline.evaluate("run", episodes=2)["by_seat"]["first"])
    """
    Path("script.py").write_text(textwrap.dedent(script))
    with Process("script.py", cwd=tmp_path) as process:
        assert process.wait() == 0, process.stderr
        assert "win_rate_scripted" in process.stdout
    assert "win_rate_scripted" in evaluations("run")[-1]
    code, _, err = command("evaluate", "run")
    assert (code, "timid belongs to a script" in err, "--opponent" in err) == (2, True, True)
    shutil.copy("script.py", "timid_moves.py")
    more = {"self_play_opponent": "timid_moves:timid", "total_steps": 48, "num_workers": 0}
    paceline.resume("run", more)
    Path("elsewhere").mkdir()
    with Process("-m", "paceline", "evaluate", "../run", cwd=tmp_path / "elsewhere") as process:
        assert process.wait() == 0, process.stderr
        assert "Against the scripted opponent" in process.stdout
