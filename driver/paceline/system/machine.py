"""What this machine has: cores, memory, and the package's optional parts."""

import importlib.util
import os
import sys
from pathlib import Path

from paceline_core.errors import InputError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")

# Each extra of pyproject.toml that the driver uses, with the modules that show it is there.
_MODULES = {
    "export": ("onnx", "onnxscript", "onnxruntime"),
    "minari": ("minari", "h5py", "PIL"),
    "mlflow": ("mlflow",),
    "plot": ("matplotlib",),
    "tensorboard": ("tensorboard",),
    "video": ("imageio_ffmpeg",),
    "wandb": ("wandb",),
}


def usable_cores() -> list[int]:
    every = range(os.cpu_count() or 1)
    return sorted(os.sched_getaffinity(0) if sys.platform == "linux" else every)


def memory_bytes() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return installed if limit == "max" else min(installed, int(limit))


def missing_extra(extra: str) -> str | None:
    """What to tell the user if that extra is not installed."""
    # A mere folder of that name, such as the one that W&B logs to, has no origin.
    if all(spec and spec.origin for spec in map(importlib.util.find_spec, _MODULES[extra])):
        return None
    return f"needs an extra: pip install 'paceline[{extra}]'"


def require(extra: str, user: str) -> None:
    """`user` is the command or flag that needs it."""
    if problem := missing_extra(extra):
        raise InputError(f"{user} {problem}")
