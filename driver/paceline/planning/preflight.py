"""The checks of a new run. A resumed run has passed or predates them, but for what it changes."""

from collections.abc import Iterator

from paceline.planning.own_code import encoder_learns, own_code_faults, unused_algorithm_config
from paceline.planning.plan import Plan
from paceline.planning.warm_start.earlier_run import warm_start_faults
from paceline_core.errors import fault
from paceline_core.policy.spec import FLAT
from paceline_core.settings.algorithms.on_policy import ActorCriticSettings
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.images import LEAST_SIDE

_WITHIN_A_ROUND = ("clip_param", "kl_coeff", "kl_stop", "vf_clip_param")


def new_run_faults(plan: Plan | None) -> list[str]:
    """The faults that do not depend on the machine."""
    if plan is None:
        return []
    return [
        *_unused_settings(plan),
        *_misplaced_channels(plan),
        *_unsaved_statistics(plan),
        *plan.faults_of_each(own_code_faults),
        *plan.faults_of_each(warm_start_faults),
    ]


def unused_changes(saved: Settings, plan: Plan | None) -> list[str]:
    """The new values of a resume that a new run would be refused for, as having no effect."""
    if plan is None:
        return []
    before, after = saved.flat(), plan.settings.flat()
    changed = tuple(f"{key}=" for key in after if after[key] != before.get(key))
    unused = _unused_settings(plan) + plan.faults_of_all(unused_algorithm_config)
    return [line for line in unused if line.startswith(changed)]


def _unused_settings(plan: Plan) -> list[str]:
    return plan.faults_of_all(_unused_by_a2c) + plan.faults_of_all(_unused_vf_loss_coeff)


def _unsaved_statistics(plan: Plan) -> Iterator[str]:
    for scaled, wrapper in plan.env.normalisers.items():
        if scaled == "observations":
            harm, way = "a saved policy would fail", "observation_filter=MeanStdFilter"
        else:
            harm, on_policy = "returns would not be the env's", plan.settings.on_policy
            way = "reward_scale=auto" if on_policy else "clip_rewards or a fixed scale"
        problem = (
            f"{wrapper} scales its {scaled} by statistics that no checkpoint holds, so {harm}; "
            f"remove that wrapper, and use {way}"
        )
        env, *wrappers = plan.settings.env.code_names
        named = next((name for name in wrappers if name.endswith(f":{wrapper}")), None)
        yield fault("env_wrappers", named, problem) if named else fault("env", env, problem)


def _unused_by_a2c(plan: Plan) -> Iterator[str]:
    settings, per_step = plan.settings, plan.updates_per_step or 0
    if settings.algorithm == "a2c" and per_step * (settings.steps_per_training_round or 0) <= 1:
        flat, advice = settings.flat(), "raise training_intensity, or use ppo"
        problem = f"has no effect with one update to a training round; {advice}"
        yield from (fault(key, flat[key], problem) for key in _WITHIN_A_ROUND if flat[key])


def _unused_vf_loss_coeff(plan: Plan) -> Iterator[str]:
    own = plan.settings.training
    if not isinstance(own, ActorCriticSettings) or own.vf_loss_coeff == type(own)().vf_loss_coeff:
        return
    if not (own.vf_share_layers or own.grad_clip or own.recurrent or encoder_learns(plan)):
        problem = (
            "has no effect without vf_share_layers, grad_clip, recurrent or an encoder with "
            "weights, since Adam undoes a loss's scale"
        )
        yield fault("vf_loss_coeff", own.vf_loss_coeff, problem)


def _misplaced_channels(plan: Plan) -> Iterator[str]:
    if (chosen := plan.settings.env.image_channels) == "auto":
        return
    specs = plan.policy_specs.values()
    if not (images := {name: spec for spec in specs for name in spec.image_channels}):
        problems = [f"has no effect, since {plan.origin_of_spaces} shows no image with channels"]
    elif all(spec.encoder == FLAT for spec in specs):
        problems = ["has no effect under encoder=flat"]
    else:
        named = chosen if isinstance(chosen, dict) else {}
        problems = [f"{n} is not among {', '.join(images)}" for n in named if n not in images]
        for name in (name for name, spec in images.items() if name not in spec.images):
            shape = images[name].spaces.observation.leaves[name].shape
            problems.append(f"leaves {name}, of shape {shape}, a side of under {LEAST_SIDE}")
    yield from (fault("image_channels", chosen, problem) for problem in problems)
