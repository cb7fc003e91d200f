"""`paceline export`: a policy as one ONNX file, which needs neither Paceline nor torch."""

from collections.abc import Iterator
from pathlib import Path

from paceline.exporting.signature import Signature, signature_of
from paceline.extras import require
from paceline.inference import saved_policy
from paceline.outputs import output_file
from paceline.run_directory import PathLike, RunDirectory


def export_run(run: PathLike, checkpoint: PathLike, out: Path) -> Iterator[str]:
    """Writes the file only if it acts as the policy does. Gives lines that describe it."""
    require("export", "paceline export")
    (directory := RunDirectory(run)).read_config()
    with output_file(out, [".onnx"]) as partial:
        policy = saved_policy(directory, checkpoint)

        from paceline.exporting.check import check_against
        from paceline.exporting.graph import to_onnx

        signature = signature_of(policy.spec)
        partial.write_bytes(data := to_onnx(policy, signature))
        checked = check_against(policy, signature, data)
    headline = f"Wrote {out}. It acts as the policy on {checked} observations."
    actions = f"Its actions are those of {policy.spec.spaces.action_leaf}."
    return _described(signature, f"{headline}\n{actions}")


def _described(signature: Signature, headline: str) -> Iterator[str]:
    yield headline
    for side, tensors in (("input ", signature.inputs), ("output", signature.outputs)):
        for name, kind in tensors.items():
            yield f"{side}  {name}: {kind.dtype} [{', '.join(map(str, ['batch', *kind.shape]))}]"
    if signature.state:
        yield "Give zeros for state_in when an episode begins, and after that the last state_out."
