"""What a run's position is counted in: env steps, or updates for a run that takes no steps."""

from typing import NamedTuple


class Axis(NamedTuple):
    """The position sets a run's end, its schedules, its evaluations and the x of its curves."""

    unit: str
    field: str  # of a status and a report, which holds the position
    total_key: str  # the setting, and the field, of the position at which the run ends
    interval_key: str  # the setting of the distance between evaluations


STEPS = Axis("step", "steps_sampled", "total_steps", "evaluation_interval_steps")
UPDATES = Axis("update", "updates", "total_updates", "evaluation_interval_updates")
