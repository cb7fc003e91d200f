"""Which settings a run may go on with."""

from collections.abc import Callable
from dataclasses import replace

from paceline_core.settings.groups import (
    ComputeSettings,
    LaunchSettings,
    RecoverySettings,
    ReportSettings,
    ShardSettings,
    StopSettings,
    TlsSettings,
)
from paceline_core.settings.resolve import SettingsError, fault
from paceline_core.settings.resolved import Settings

_GROUPS = StopSettings, ShardSettings, RecoverySettings, TlsSettings, LaunchSettings, ReportSettings
CHANGEABLE = {
    *(key for group in _GROUPS for key in group.model_fields),
    *(ComputeSettings.model_fields.keys() - {"seed"}),
    *("num_workers", "num_envs_per_worker", "rollout_fragment_length", "max_lead_steps"),
    *("replay_capacity", "checkpoint_replay", "lr", "callbacks"),
    *("evaluation_interval_steps", "evaluation_episodes", "evaluation_max_episode_steps"),
}


def going_on(saved: Settings, read: Callable[[], Settings]) -> Settings:
    """The settings that `read` gives. Raises for those that the run's state depends on."""
    try:
        wanted, faults = read(), []
    except SettingsError as error:
        if error.rest is None:
            raise
        wanted, faults = error.rest, list(error.faults)
    natural = wanted.pacing.training_intensity == "natural"
    if natural and saved.intensity not in (None, wanted.intensity):
        pacing = wanted.pacing.model_copy(update={"training_intensity": saved.intensity})
        wanted = replace(wanted, pacing=pacing)  # it is fixed at the start, whatever the workers

    before, after = saved.flat(), wanted.flat()
    changed = [key for key in after if key not in CHANGEABLE and after[key] != before.get(key)]
    if wanted.algorithm != saved.algorithm:
        changed, faults = ["algorithm"], []  # all else follows from that
    if wanted.intensity == saved.intensity:
        changed = [key for key in changed if key != "training_intensity"]
    for key in changed:
        if not any(line.startswith(f"{key}=") for line in faults):
            problem = f"cannot change when a run goes on; leave it at {before[key]!r}"
            faults.append(fault(key, after[key], problem))
    if faults:
        raise SettingsError(*faults)
    return wanted
