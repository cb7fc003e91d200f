"""`paceline.export`: a policy as one ONNX file, which needs neither Paceline nor torch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.planning.agents import listed
from paceline.planning.code.location import CODE_DIR
from paceline.results.inference import saved_policy
from paceline.storage.files import output_file
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline.system.machine import require
from paceline_core.errors import InputError, fault

_TAKEN = ("encoder", CODE_DIR)
_STATE_HELP = "Give zeros for state_in when an episode begins, and after that the last state_out."


def export(
    run: PathLike,
    out: PathLike,
    *,
    checkpoint: PathLike = "latest",
    policy: str | int | None = None,
    distribution: bool = False,
    encoder: Any = None,
    code_dir: PathLike | None = None,
) -> Path:
    """Writes a policy as one ONNX file, from raw observation to greedy, env-ready action.

    Args:
        run: The run directory.
        out: The `.onnx` file to write. It is written only if it acts as the policy does.
        checkpoint: `latest`, `best`, or the path of a checkpoint.
        policy: In a multi-agent run with several policies, the name of one, or of an agent.
        distribution: Adds the parameters of the action's distribution as outputs; for DQN, the
            action values.
        encoder: Your own encoder, as a class or `module:Class`, if it has been renamed.
        code_dir: The directory of your encoder's module, if that has moved.

    Returns:
        The path of the file.

    Raises:
        InputError: If there is no such policy, `out` cannot be written, or `distribution` is asked
            of a policy of TD3 or DDPG.
        RunError: If torch cannot export the policy, or the file would act differently.
    """
    path = Path(os.path.expanduser(out))  # noqa: PTH111  (which raises for an unknown user)
    places = {"encoder": encoder, CODE_DIR: code_dir}
    export_run(run, checkpoint, path, distribution, places, name=policy)
    return path


def export_run(
    run: PathLike,
    checkpoint: PathLike,
    out: Path,
    distribution: bool,
    overrides: Mapping[str, Any],
    faults: Sequence[str] = (),
    name: object = None,
) -> list[str]:
    """The work of `export`. Returns lines that describe the file.

    `faults` were found in reading the overrides, and are raised with its own.
    """
    require("export", "paceline export")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing onnxruntime reports its use
    RunDirectory(run).read_config()
    problem = f"has no effect on a saved policy; export takes {' and '.join(_TAKEN)}"
    unused = [
        fault(key, value, f"use --{key}" if key in ("policy", "checkpoint") else problem)
        for key, value in overrides.items()
        if key not in _TAKEN
    ]
    if faults or unused:
        raise InputError(*faults, *unused)
    with output_file(out, [".onnx"]) as partial:
        policy = saved_policy(run, checkpoint, overrides, name)

        from paceline.results.onnx_check import check_against
        from paceline.results.onnx_graph import signature_of, to_onnx

        signature = signature_of(policy.spec, distribution)
        partial.write_bytes(data := to_onnx(policy, signature))
        checked = check_against(policy, signature, data)
    lines = [f"Wrote {out}. It acts as the policy on {checked} observations."]
    if agents := policy.spec.spaces.agents:
        lines.append(f"It is the policy of {listed(agents)}.")
    for part, leaf in policy.spec.spaces.action.leaves.items():
        lines.append(f"Its {part} is a member of {leaf}.")
    for side, tensors in (("input ", signature.inputs), ("output", signature.outputs)):
        for part, kind in tensors.items():
            shape = ", ".join(map(str, ["batch", *kind.shape]))
            lines.append(f"{side}  {part}: {kind.dtype} [{shape}]")
    return [*lines, _STATE_HELP] if signature.state else lines
