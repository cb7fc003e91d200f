"""The optional parts of the package, and what to say when one is not installed."""

import importlib.util

from paceline_core.errors import InputError

# Each extra of pyproject.toml that the driver uses, with the modules that show it is there.
_MODULES = {
    "export": ("onnx", "onnxscript", "onnxruntime"),
    "plot": ("matplotlib",),
    "tensorboard": ("tensorboard",),
    "video": ("imageio_ffmpeg",),
}


def lack_of(extra: str) -> str | None:
    if all(map(importlib.util.find_spec, _MODULES[extra])):
        return None
    return f"needs an extra: pip install 'paceline[{extra}]'"


def require(extra: str, user: str) -> None:
    """`user` is the command or flag that needs it."""
    if lack := lack_of(extra):
        raise InputError(f"{user} {lack}")
