"""Which settings may change when a run is resumed."""

from collections.abc import Callable

from paceline.planning.code_location import MOVABLE
from paceline_core.errors import fault
from paceline_core.settings.groups import (
    ComputeSettings,
    LaunchSettings,
    RecoverySettings,
    ReportSettings,
    ShardSettings,
    StopSettings,
    TlsSettings,
)
from paceline_core.settings.resolve import SettingsError
from paceline_core.settings.resolved import LIVE_KEYS, Settings, with_live_values
from paceline_core.settings.values import is_code_name
from paceline_core.user_code import has_moved, is_same_code

_GROUPS = StopSettings, ShardSettings, RecoverySettings, TlsSettings, LaunchSettings, ReportSettings
CHANGEABLE = {
    *(key for group in _GROUPS for key in group.model_fields),
    *(ComputeSettings.model_fields.keys() - {"seed"}),
    *LIVE_KEYS,
    *("num_envs_per_worker", "rollout_fragment_length", "max_lead_steps"),
    *("replay_capacity", "checkpoint_replay", "lr", "callbacks", "info_keys"),
    *("evaluation_interval_steps", "evaluation_episodes", "evaluation_max_episode_steps"),
    "evaluation_env_options",
}


def resumed_settings(
    saved: Settings, read: Callable[[], Settings], moves: bool = False
) -> Settings:
    """The settings that `read` gives. Raises if they change one that the saved state depends on.

    With `moves`, they may say where the run's own code is now.
    """
    try:
        wanted, faults = read(), []
    except SettingsError as error:
        if error.rest is None:
            raise
        wanted, faults = error.rest, list(error.faults)
    still_natural = wanted.pacing.training_intensity == saved.pacing.training_intensity == "natural"
    if still_natural and wanted.intensity != saved.intensity:
        # It is fixed at the start, whatever the workers.
        wanted = with_live_values(wanted, {"training_intensity": saved.intensity})

    before, after = saved.flat(), wanted.flat()
    changed = [key for key in after if key not in CHANGEABLE and after[key] != before.get(key)]
    is_same = has_moved if moves else is_same_code
    changed = [key for key in changed if not (key in MOVABLE and is_same(before[key], after[key]))]
    if named := sorted({"algorithm", "base_algorithm"}.intersection(changed)):
        changed, faults = named[:1], []  # all else follows from that
    elif (wanted.intensity is None) != (saved.intensity is None):
        changed.append("training_intensity")
    for key in changed:
        if not any(line.startswith(f"{key}=") for line in faults):
            how = " to or from free" if key == "training_intensity" else ""
            problem = f"cannot change{how} when a run goes on; leave it at {before[key]!r}"
            if key in MOVABLE and not moves and is_code_name(before[key]):
                problem += f", or if that code has moved or been edited, give {key} to `resume`"
            faults.append(fault(key, after[key], problem))
    if faults:
        raise SettingsError(*faults)
    return wanted


def zero_lr_fault(settings: Settings, step: int) -> str | None:
    """The fault, if the learning rate is 0 from that step to the end of the run."""
    lr = settings.training.lr
    end = settings.stop.total_steps or max(*lr.steps, step) + 1
    ahead = [step, end, *(each for each in lr.steps if step < each < end)]
    if step >= end or any(map(lr.at, ahead)):
        return None
    problem = (
        f"is 0 from step {step:,} on, so no weight could change; give a new lr, such as "
        f"lr={max(lr.values) / 10:g}, or a schedule that goes on further"
    )
    return fault("lr", settings.flat()["lr"], problem)
