import pytest

from paceline.planning.explain import explain_plan
from paceline.planning.planner import make_plan
from paceline.storage.config import settings_from_arguments


def plan_of(arguments):
    return make_plan(settings_from_arguments(["env=CartPole-v1", *arguments.split()]))


@pytest.mark.parametrize(
    ("arguments", "too_few", "enough", "words"),
    [
        ("algorithm=dqn training_intensity=256", 500, 1008, "num_steps_sampled_before_learning"),
        ("algorithm=dqn training_intensity=256 demonstrations=a.npz", 1000, 1008, "demonstrations"),
        ("algorithm=dqn training_intensity=1/2", 1031, 1032, "raise training_intensity"),
        ("algorithm=dqn training_intensity=free", 1000, 1001, "warm-up"),
        ("algorithm=impala training_intensity=1", 15, 16, "less than one of 16 rows"),
    ],
)
def test_plan_says_when_the_budget_earns_no_update(arguments, too_few, enough, words):
    arguments += " train_batch_size=16 rollout_fragment_length=1 num_envs_per_worker=1"
    short = plan_of(f"{arguments} total_steps={too_few}")
    assert words in short.why_no_update
    assert short.why_no_update in list(explain_plan(short))
    assert plan_of(f"{arguments} total_steps={enough}").why_no_update is None
    assert plan_of(arguments).why_no_update is None


def test_plan_says_that_an_integer_box_is_taken_as_choices():
    plan = plan_of("algorithm=ppo env=toy_envs:with_spaces env_config.kind=integer")
    assert "action is taken as a MultiDiscrete" in " ".join(explain_plan(plan))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "16 sequences of 20 steps, after a burn-in of up to 10 steps."),
        ("train_batch_size=50 burn_in=0", "2 sequences of 20 steps and one of 10, with no burn-in"),
        ("train_batch_size=8", "1 sequence of 8 steps,"),
    ],
)
def test_plan_says_how_many_sequences_an_update_has(arguments, words):
    assert words in " ".join(explain_plan(plan_of(f"algorithm=dqn recurrent=lstm {arguments}")))
