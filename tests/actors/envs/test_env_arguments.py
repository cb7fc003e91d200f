"""How an env's factory is given its config."""

import pytest

from paceline_actors.envs.source import arguments_for


@pytest.mark.parametrize(
    ("factory", "config", "arguments"),
    [
        (lambda size=1: 0, {"size": 2}, {"size": 2}),
        (lambda size, env_index: 0, {"size": 2}, {"size": 2, "env_index": 4}),
        (lambda config: 0, {"size": 2}, {"config": {"size": 2}}),
        (lambda env_config=None: 0, {}, {"env_config": {}}),
        (lambda config: 0, {"config": "a.xml"}, {"config": "a.xml"}),
        (lambda config, mode=0: 0, {"mode": 1}, {"config": {"mode": 1}}),
        (lambda **config: 0, {"size": 2}, {"size": 2}),
    ],
)
def test_an_env_gets_keywords_or_one_dict_as_it_declares(factory, config, arguments):
    assert arguments_for(factory, config, worker_index=3, env_index=4) == arguments


def test_a_config_dict_knows_the_place_of_its_env():
    (config,) = arguments_for(lambda config: 0, {}, worker_index=3, env_index=4).values()
    assert (config.worker_index, config.env_index, config.vector_index) == (3, 4, 4)
