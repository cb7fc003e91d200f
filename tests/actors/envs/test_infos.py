import pytest

import paceline
from paceline_actors.envs.infos import EpisodeInfo
from paceline_core.errors import RunError
from running import read_json, tiny


@pytest.mark.parametrize(
    ("info", "values"),
    [
        ({"a": {"b": {"c": 1}}}, [1]),
        ({"a.b.c": 2, "a": {"b": {"c": 1}}}, [2]),
        ({"a": {"x": 1}, "a.b": {"c": 3}}, [3]),
        ({"a": {"b": 4}}, None),
        ({"a": None}, None),
    ],
)
def test_a_key_is_a_path_unless_the_info_has_it_whole(info, values):
    (noted := EpisodeInfo(["a.b.c"])).note(info)
    assert noted.take().get("a.b.c") == values


def test_a_key_that_holds_a_dict_is_told_of_paths():
    with pytest.raises(RunError, match=r"as in episode\.r"):
        EpisodeInfo(["episode"]).note({"episode": {"r": 1.0}})


def test_a_path_reaches_reports_and_evaluations(tmp_path):
    settings = tiny("sac", env_config={"lengths": [4]}, evaluation_interval_steps=24)
    settings |= {"env_wrappers": "gymnasium.wrappers:RecordEpisodeStatistics"}
    result = paceline.train(settings | {"info_keys": "episode.l"}, tmp_path)
    assert result.summary["info_episode.l_mean"] == 4
    assert read_json(tmp_path / "evaluations.jsonl")["info_episode.l_mean"] == 4
