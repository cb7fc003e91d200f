"""`paceline export`: a policy as one ONNX file, which needs neither Paceline nor torch."""

import os
from collections.abc import Sequence
from pathlib import Path

from paceline.planning.code_location import CODE_DIR
from paceline.results.inference import saved_policy
from paceline.storage.config import parse_overrides
from paceline.storage.files import output_file
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline.system.machine import require
from paceline_core.errors import InputError, fault

_TAKEN = ("encoder", CODE_DIR)
_STATE_HELP = "Give zeros for state_in when an episode begins, and after that the last state_out."


def export_run(
    run: PathLike, checkpoint: PathLike, out: Path, arguments: Sequence[str] = ()
) -> list[str]:
    """Writes the file only if it acts as the policy does. Returns lines that describe it."""
    require("export", "paceline export")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing onnxruntime reports its use
    RunDirectory(run).read_config()
    overrides, faults = parse_overrides(arguments)
    for key in (key for key in overrides if key not in _TAKEN):
        problem = f"has no effect on a saved policy; export takes {' and '.join(_TAKEN)}"
        faults.append(fault(key, overrides[key], problem))
    if faults:
        raise InputError(*faults)
    with output_file(out, [".onnx"]) as partial:
        policy = saved_policy(run, checkpoint, overrides)

        from paceline.results.onnx_check import check_against
        from paceline.results.onnx_graph import signature_of, to_onnx

        signature = signature_of(policy.spec)
        partial.write_bytes(data := to_onnx(policy, signature))
        checked = check_against(policy, signature, data)
    lines = [f"Wrote {out}. It acts as the policy on {checked} observations."]
    for name, leaf in policy.spec.spaces.action.leaves.items():
        lines.append(f"Its {name} is a member of {leaf}.")
    for side, tensors in (("input ", signature.inputs), ("output", signature.outputs)):
        for name, kind in tensors.items():
            shape = ", ".join(map(str, ["batch", *kind.shape]))
            lines.append(f"{side}  {name}: {kind.dtype} [{shape}]")
    return [*lines, _STATE_HELP] if signature.state else lines
