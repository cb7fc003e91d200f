"""How a run reads its images, if its config.yaml is from before `image_channels`."""

import contextlib
from pathlib import Path
from typing import Any

import safetensors

from paceline_core.images import channels_of
from paceline_core.policy_spec import PolicySpec
from paceline_core.state import POLICY_FILE


def earlier_image_channels(run: Path) -> dict[str, Any]:
    """The setting that says what its policy was trained with; nothing where `auto` says that."""
    if (spec := _stored_spec(run)) is None:
        return {}
    leaves = spec.spaces.observation.leaves
    trained = {name: image.channels_at for name, image in spec.images.items()}
    usual = channels_of(leaves, "auto")
    if not (others := {name: at for name, at in trained.items() if usual.get(name, at) != at}):
        return {}
    return {"image_channels": others if len(usual) > 1 else others.popitem()[1]}


def _stored_spec(run: Path) -> PolicySpec | None:
    for path in run.glob(f"checkpoints/*/{POLICY_FILE}"):
        damaged = contextlib.suppress(OSError, ValueError, safetensors.SafetensorError)
        with damaged, safetensors.safe_open(path, "numpy") as file:
            return PolicySpec.model_validate_json((file.metadata() or {}).get("spec", ""))
    return None
