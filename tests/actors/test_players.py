"""The random player and the checks on a scripted one, in every kind of action space."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from paceline_actors.envs.games import Turn
from paceline_actors.evaluation.players import Move, OpponentError, RandomPlayer, ScriptedPlayer
from paceline_core.spaces.codec import Spaces
from paceline_core.user_code import name_of

MOST = np.finfo(np.float64).max
ACTIONS = Dict(
    dials=MultiDiscrete([2, 3], start=[5, -1]),
    gear=Discrete(2, start=1),
    push=Box(np.array([2, 0, -np.inf, -MOST]), np.array([4, np.inf, np.inf, MOST]), dtype=float),
)
INFO = {"action_mask": np.array([1, 1, 1, 0, 1, 0, 1])}
SPACES = Spaces.of(Discrete(1), ACTIONS).given(INFO)
MOVE = Move(Turn("a", 0, INFO, 0, False, False), True, 0, None, np.random.default_rng(0))


def test_the_random_player_covers_what_is_legal_and_no_more():
    actions = list(RandomPlayer(SPACES).act([MOVE] * 200))
    assert all(map(ACTIONS.contains, actions))
    choices = {(*action["dials"], action["gear"]) for action in actions}
    assert choices == {(5, -1, 2), (5, 1, 2), (6, -1, 2), (6, 1, 2)}
    pushes = np.array([action["push"] for action in actions])
    assert np.quantile(pushes[:, 0], [0, 0.5, 1]) == pytest.approx([2, 3, 4], abs=0.2)
    assert np.isfinite(pushes).all()


def scripted(**changes):
    action = {"dials": [6, 1], "gear": 2, "push": [3, 0, 0, 0]} | changes
    return next(iter(ScriptedPlayer("opponent", name_of(lambda _: action), SPACES).act([MOVE])))


@pytest.mark.parametrize(
    "wrong",
    [
        {"dials": [6, 0]},
        {"gear": 1},
        {"gear": 2.5},
        {"push": [5, 0, 0, 0]},
        {"push": [3, np.inf] * 2},
    ],
)
def test_each_part_of_a_scripted_action_must_be_legal(wrong):
    assert ACTIONS.contains(scripted())
    with pytest.raises(OpponentError, match=r"for a it chose .* which is not legal"):
        scripted(**wrong)
