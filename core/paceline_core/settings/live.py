"""The settings that a run takes while it trains."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paceline_core.settings.resolved import Settings

# Each with the attribute of `Settings` that holds it.
LIVE_KEYS = {
    "training_intensity": "pacing",
    "num_workers": "rollout",
    "total_steps": "stop",
    "env_options": "env",
}


def live_values(settings: Settings) -> dict[str, Any]:
    """As JSON can hold them."""
    flat = settings.flat()
    return {key: flat[key] for key in LIVE_KEYS}


def with_live_values(settings: Settings, values: Mapping[str, Any]) -> Settings:
    for key, value in values.items():
        group = getattr(settings, LIVE_KEYS[key])
        changed = type(group)(**dict(group) | {key: value})
        settings = replace(settings, **{LIVE_KEYS[key]: changed})
    return settings
