"""Words for a run that trains less than its numbers suggest."""

from paceline.reports import Report
from paceline_core.settings.resolved import Settings

NO_EPISODE_YET = (
    "No episode has ended yet, and under batch_mode=complete_episodes no step counts until its "
    "episode has. If the env's never end, give it a time limit, or use truncate_episodes."
)


def why_untrained(last: Report, settings: Settings) -> str | None:
    """For a run that has ended. None if it has made an update."""
    steps, warmup = last["steps_sampled"], settings.pacing.warmup_steps
    if last["updates"] > last.get("updates_skipped", 0):
        return None
    if last["updates"]:
        why = "all that were due have been skipped"
    elif not steps:
        why = "it ended before any step was counted"
    elif steps <= warmup:
        why = f"it ended at step {steps:,}, within its warm-up of {warmup:,} steps"
        why += " (num_steps_sampled_before_learning_starts)"
    else:
        why = f"it ended at step {steps:,}, before the first"
    return f"The run has made no update: {why}."
