"""When skipped updates amount to a failure."""

import pytest

from paceline_core.data.state import pack, unpack
from paceline_core.errors import DivergedError
from paceline_learner.trainer import SkipCounter


def run(updates, skips=None):
    """`x` is not finite."""
    skips = skips or SkipCounter()
    for update in updates:
        skips.note_not_finite() if update == "x" else skips.note_kept()
    return skips


@pytest.mark.parametrize(
    "updates", ["", "x.", "xxxxx...", "x" * 99 + "." * 200, "x.." * 2000, "." * 999 + "x." * 400]
)
def test_few_early_or_rare_skips_are_no_failure(updates):
    (skips := run(updates)).check_whole_run()
    assert skips.total == updates.count("x")


@pytest.mark.parametrize("updates", [".x" * 100, "." * 5000 + "xx." * 250, "." * 5000 + "x" * 100])
def test_a_run_fails_as_it_comes_to_skip_most(updates):
    with pytest.raises(DivergedError):
        run(updates)


def test_a_short_run_is_judged_at_its_end_on_all_its_lives():
    (resumed := SkipCounter()).restore(unpack(pack(run("xx." * 3).state())))
    with pytest.raises(DivergedError, match="12 of the last 18 updates"):
        run("xx." * 3, resumed).check_whole_run()
    run("xx").check_whole_run()
