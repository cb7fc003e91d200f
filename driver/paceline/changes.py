"""changes.jsonl: when the settings that a live run takes were changed, and by which command."""

import json
import time
from collections.abc import Mapping
from typing import Any

from paceline_core.settings.live import live_values, with_live_values
from paceline_core.settings.resolved import Settings

Change = dict[str, Any]

SET, RESUME = "set", "resume"


def changes_between(old: Settings, new: Settings, step: int, by: str) -> list[Change]:
    before, after = live_values(old), live_values(new)
    if old.intensity == new.intensity:
        del after["training_intensity"]  # `natural` may have become its number
    when = {"step": step, "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), "by": by}
    return [
        when | {"key": key, "from": before[key], "to": value}
        for key, value in after.items()
        if value != before[key]
    ]


def keeping_changes(command: Settings, saved: Settings, last: Mapping[str, Any]) -> Settings:
    """`last` is what the `train` command before this one gave. Only an edited value wins."""
    given, held = live_values(command), live_values(saved)
    return with_live_values(command, {key: held[key] for key in last if given[key] == last[key]})


def describe_change(change: Mapping[str, Any]) -> str:
    old, new = (as_typed(change[side]) for side in ("from", "to"))
    return f"{change['key']}: {old} -> {new}, from step {change['step']:,}"


def as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
