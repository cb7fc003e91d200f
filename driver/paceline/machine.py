"""What this machine lacks for a run."""

import importlib.util
import os
import sys
from pathlib import Path

from rich.filesize import decimal

from paceline.extras import lack_of
from paceline.launchers.ray_cluster import runtime_env_problems
from paceline.plan import Plan
from paceline.tls import read_tls
from paceline.trial import trial_faults
from paceline_core.errors import InputError
from paceline_core.settings.faults import fault
from paceline_core.settings.resolved import Settings

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def machine_faults(settings: Settings, plan: Plan | None) -> list[str]:
    faults, all_here = trial_faults(plan), settings.launch.ray_address is None
    if settings.launch.launcher == "ray" and importlib.util.find_spec("ray") is None:
        faults.append(fault("launcher", "ray", "Ray is not installed; pip install ray"))
    elif runtime_env := settings.launch.ray_runtime_env:
        problems = runtime_env_problems(runtime_env)
        faults += [fault("ray_runtime_env", runtime_env, problem) for problem in problems]
    if plan and all_here and (shortage := memory_shortage(plan, settings.shards.num_replay_shards)):
        faults.append(shortage)
    if settings.report.tensorboard and (lack := lack_of("tensorboard")):
        faults.append(fault("tensorboard", True, lack))
    try:
        read_tls(settings.tls)
    except InputError as error:
        faults += error.faults
    if settings.compute.device.startswith("cuda") and all_here:
        from paceline_learner.training.devices import choose_device  # only this check needs torch

        try:
            choose_device(settings.compute.device)
        except InputError as error:
            faults += error.faults
    return faults


def memory_shortage(plan: Plan, shards_here: int) -> str | None:
    """The fault, if that many of the run's shards would outgrow this machine."""
    settings = plan.settings
    needed = plan.replay_bytes * shards_here // settings.shards.num_replay_shards
    if needed <= (memory := memory_bytes()):
        return None
    key = "train_batch_size" if settings.on_policy else "replay_capacity"
    value = settings.flat()[key]
    problem = (
        f"replay would take {decimal(needed)}, and this machine has {decimal(memory)}; lower it to "
        f"well under {value * memory // needed:,}, or spread more shards over a Ray cluster"
    )
    return fault(key, value, problem)


def usable_cores() -> list[int]:
    every = range(os.cpu_count() or 1)
    return sorted(os.sched_getaffinity(0) if sys.platform == "linux" else every)


def memory_bytes() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return installed if limit == "max" else min(installed, int(limit))
