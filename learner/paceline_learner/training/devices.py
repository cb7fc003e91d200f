"""Where the learner computes."""

import torch

from paceline_core.errors import InputError
from paceline_core.settings.faults import fault


def choose_device(name: str) -> torch.device:
    """The device for a value of the `device` setting."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise InputError(
            fault("device", name, f"torch finds {found} CUDA devices; use auto or cpu")
        )
    return device


def works_apart(device: torch.device) -> bool:
    """Whether to ask the device for a number is to wait for all that it has been given."""
    return device.type != "cpu"
