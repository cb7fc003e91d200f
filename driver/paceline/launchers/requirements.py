"""What a launcher needs of this machine, checked before any role starts."""

import importlib.util

from paceline.launchers.certificates import read_tls
from paceline.launchers.ray.cluster import runtime_env_problems
from paceline.planning.own_code import build_faults
from paceline.planning.plan import Plan, memory_shortage
from paceline.planning.preflight import new_run_faults
from paceline.system.machine import missing_extra
from paceline_core.errors import InputError, fault
from paceline_core.settings.resolved import Settings


def faults_before_start(settings: Settings, plan: Plan | None) -> list[str]:
    """Why a new run cannot start."""
    return machine_faults(settings, plan) + new_run_faults(plan)


def machine_faults(settings: Settings, plan: Plan | None) -> list[str]:
    """What this machine lacks for a run, new or resumed."""
    faults, all_here = build_faults(plan), settings.launch.ray_address is None
    if settings.launch.launcher == "ray" and importlib.util.find_spec("ray") is None:
        faults.append(fault("launcher", "ray", "Ray is not installed; pip install ray"))
    elif runtime_env := settings.launch.ray_runtime_env:
        problems = runtime_env_problems(runtime_env)
        faults += [fault("ray_runtime_env", runtime_env, problem) for problem in problems]
    if plan and all_here and (shortage := memory_shortage(plan, settings.shards.num_replay_shards)):
        faults.append(shortage)
    faults += missing_extras(settings)
    try:
        read_tls(settings.tls)
    except InputError as error:
        faults += error.faults
    if settings.compute.device.startswith("cuda") and all_here:
        from paceline_learner.training.devices import choose_device  # only this check needs torch

        try:
            choose_device(settings.compute.device, learners=settings.compute.num_learners)
        except InputError as error:
            faults += error.faults
    return faults


def missing_extras(settings: Settings) -> list[str]:
    """A fault for TensorBoard, and for each tracker, that is asked for and is not installed."""
    wanted: list[tuple[str, object, str]] = [("trackers", n, n) for n in settings.report.trackers]
    if settings.report.tensorboard:
        wanted.append(("tensorboard", True, "tensorboard"))
    return [fault(key, value, why) for key, value, extra in wanted if (why := missing_extra(extra))]
