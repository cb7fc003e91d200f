"""The checks that only a new run needs. One that goes on has passed them, or outgrown them."""

from collections.abc import Iterator

from paceline.head_start import head_start_faults
from paceline.machine import machine_faults
from paceline.plan import Plan
from paceline_core.settings.faults import fault
from paceline_core.settings.resolved import Settings

_WITHIN_A_ROUND = ("clip_param", "kl_coeff", "kl_stop", "vf_clip_param")


def faults_before_start(settings: Settings, plan: Plan | None) -> list[str]:
    return machine_faults(settings, plan) + new_run_faults(plan)


def new_run_faults(plan: Plan | None) -> list[str]:
    """On whichever machine."""
    return [*_idle_under_a2c(plan), *head_start_faults(plan)] if plan else []


def _idle_under_a2c(plan: Plan) -> Iterator[str]:
    settings, per_step = plan.settings, plan.updates_per_step or 0
    if settings.algorithm == "a2c" and per_step * (settings.steps_per_training_round or 0) <= 1:
        flat, advice = settings.flat(), "raise training_intensity, or use ppo"
        problem = f"has no effect with one update to a training round; {advice}"
        yield from (fault(key, flat[key], problem) for key in _WITHIN_A_ROUND if flat[key])
