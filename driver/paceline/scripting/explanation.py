"""`paceline.plan`, and the part of it that the command shares."""

import html
from collections.abc import Callable
from typing import Any

from paceline.planning.explain import explain_plan
from paceline.planning.own_code import build_faults
from paceline.planning.plan import Plan, memory_shortage
from paceline.planning.planner import plan_from
from paceline.planning.preflight import new_run_faults
from paceline.storage.config import Config, settings_from
from paceline_core.settings.resolved import Settings


class Explanation(dict[str, Any]):
    """What `plan` returns: the dict of `paceline plan --json`, which prints as plain words.

    Its keys include `steps_per_round`, `updates_per_step`, `total_updates`, `replay_bytes` and
    `env_form`, which is `plain` or `vector`. For an offline run they are `dataset_steps`,
    `dataset_episodes`, `total_updates` and `replay_bytes`. For a PettingZoo env, `env_form` is
    `parallel` or `aec`, and `by_policy` has each policy's `agents` and figures.

    Attributes:
        paragraphs: What `paceline plan` prints.
        warnings: What would keep the run from starting on this machine, such as too little memory.
        settings: Every setting with its value, defaults included. `train` takes this mapping.
    """

    def __init__(self, planned: Plan) -> None:
        super().__init__(planned.figures())
        shortage = memory_shortage(planned, planned.settings.shards.num_replay_shards)
        self.paragraphs: list[str] = list(explain_plan(planned))
        self.warnings: list[str] = [shortage] if shortage else []
        self.settings: dict[str, Any] = planned.settings.flat()

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        return "".join(f"<p>{html.escape(line)}</p>" for line in self._lines())

    def _lines(self) -> list[str]:
        return [*self.paragraphs, *(f"warning: {warning}" for warning in self.warnings)]


def plan(config: Config) -> Explanation:
    """Checks the settings, tries the env for one step, and says what a run would do.

    It starts no run and writes nothing.

    Args:
        config: A mapping of settings, the name of a preset, or the path of a YAML or JSON file.

    Returns:
        The plan's figures, as in `plan(config)["total_updates"]`. Printed, or shown in a notebook,
        it explains them.

    Raises:
        InputError: A setting is wrong, or the env fails.
    """
    return explained(lambda: settings_from(config))


def explained(read: Callable[[], Settings]) -> Explanation:
    def faults(_: Settings, planned: Plan | None) -> list[str]:
        return build_faults(planned) + new_run_faults(planned)

    return Explanation(plan_from(read, faults, steps=True))
