"""Which settings may change when a run is resumed."""

from collections.abc import Callable, Iterator

from paceline.planning.code.location import MOVABLE
from paceline_core.errors import fault
from paceline_core.settings.algorithms.on_policy import PpoSettings, VtraceSettings
from paceline_core.settings.env import are_same_wrappers
from paceline_core.settings.resolve import SettingsError
from paceline_core.settings.resolved import Settings, with_live_values
from paceline_core.settings.values import is_code_name
from paceline_core.user_code import has_moved, is_same_code

_FIXED_BECAUSE = {
    "the stored steps and networks are of the run's env": (
        "env env_config env_wrappers image_channels"
    ),
    "it shapes the stored networks": (
        "algorithm base_algorithm hidden_sizes critic_hidden_sizes activation layer_norm encoder "
        "encoder_config frame_stack observation_filter recurrent recurrent_size vf_share_layers "
        "twin_q dueling num_quantiles num_atoms worker_side_prioritization squash_actions "
        "policies central_critic"
    ),
    "the stored steps, pool and best score depend on it": "self_play self_play_teams",
    "it shapes the stored steps": "n_step hindsight record_transitions",
    "it shapes the stored priorities": (
        "prioritized_replay prioritized_replay_alpha prioritized_replay_eps"
    ),
    "the stored best score was measured with it": "evaluation_env_config self_play_opponent",
    "it acts only at the run's start": (
        "seed init_from demonstrations dataset log_std_init initial_alpha "
        "num_steps_sampled_before_learning_starts"
    ),
}
# Every other setting may change.
FIXED = {key: reason for reason, keys in _FIXED_BECAUSE.items() for key in keys.split()}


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
    fixed = FIXED | dict(_fixed_in_this_change(saved, wanted))
    if not saved.env.env:  # an offline run may begin to evaluate
        del fixed["env"], fixed["env_config"], fixed["env_wrappers"]
    changed = [key for key in after if key in fixed and after[key] != before.get(key)]
    is_same = has_moved if moves else is_same_code
    changed = [key for key in changed if not (key in MOVABLE and is_same(before[key], after[key]))]
    if "env_wrappers" in changed and are_same_wrappers(saved.env, wanted.env, is_same):
        changed.remove("env_wrappers")
    if named := sorted({"algorithm", "base_algorithm"}.intersection(changed)):
        changed, faults = named[:1], []  # all else follows from that
    for key in changed:
        if not any(line.startswith(f"{key}=") for line in faults):
            problem = f"cannot change when a run goes on, since {fixed[key]}"
            problem += f"; leave it at {before.get(key)!r}"
            if key in MOVABLE and not moves and is_code_name(before[key]):
                problem += f", or if that code has moved or been edited, give {key} to `resume`"
            faults.append(fault(key, after[key], problem))
    if faults:
        raise SettingsError(*faults)
    return wanted


def _fixed_in_this_change(saved: Settings, wanted: Settings) -> Iterator[tuple[str, str]]:
    """The settings that may take some new values and not these, with the reasons."""
    if (wanted.intensity is None) != (saved.intensity is None):
        yield "training_intensity", "the updates that are owed cannot be carried to or from free"
    match saved.training, wanted.training:
        case VtraceSettings(clip_param=old), VtraceSettings(clip_param=new):
            if (old is None) != (new is None):
                yield "clip_param", "a target network is stored only if it is not null"
        case PpoSettings(kl_coeff=first), PpoSettings(adapts_kl_coeff=True) if first:
            yield "kl_coeff", "it adapts from the stored weight (kl_target=null fixes a new one)"


def zero_lr_fault(settings: Settings, step: int) -> str | None:
    """The fault, if a learning rate is 0 from that step to the end of the run."""
    schedules = settings.training.update_schedules
    rates = {key: schedules[key] for key in ("lr", "critic_lr") if key in schedules}
    for key, rate in rates.items():
        end = settings.total or max(*rate.steps, step) + 1
        ahead = [step, end, *(each for each in rate.steps if step < each < end)]
        if step < end and not any(map(rate.at, ahead)):
            weight = "weight" if len(rates) == 1 else "weight that it trains"
            problem = (
                f"is 0 from {settings.axis.unit} {step:,} on, so no {weight} could change; "
                f"give a new {key}, such as {key}={max(rate.values) / 10:g}, "
                "or a schedule that goes on further"
            )
            return fault(key, settings.flat()[key], problem)
    return None
