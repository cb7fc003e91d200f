"""What a run has before its first step: an earlier run's networks, and demonstrations."""

from dataclasses import dataclass

from paceline.head_start.demonstrations import read_demonstrations
from paceline.head_start.networks import Networks, read_networks
from paceline.head_start.slicing import Preload, preload_of
from paceline.plan import Plan
from paceline_core.errors import InputError


@dataclass(frozen=True)
class HeadStart:
    networks: Networks | None
    preload: Preload


def read_head_start(plan: Plan) -> HeadStart:
    """Raises `InputError`."""
    return HeadStart(read_networks(plan), preload_of(read_demonstrations(plan), plan))


def head_start_faults(plan: Plan) -> list[str]:
    if plan.settings.training.misfit(plan.spaces):
        return []
    faults: list[str] = []
    for read in (read_networks, read_demonstrations):
        try:
            read(plan)
        except InputError as error:
            faults += error.faults
    return faults
