"""What a launcher needs of this machine, checked before any role starts."""

import contextlib
import importlib.util
import ssl
from pathlib import Path

from paceline.launchers.ray.cluster import runtime_env_problems
from paceline.planning.own_code import build_faults
from paceline.planning.plan import Plan, memory_shortage
from paceline.planning.preflight import new_run_faults
from paceline.system.machine import missing_extra
from paceline_core.errors import InputError, fault
from paceline_core.rpc.transport import Tls
from paceline_core.settings.groups import TlsSettings
from paceline_core.settings.resolved import Settings

_HANDSHAKE_TURNS = 3


def faults_before_start(settings: Settings, plan: Plan | None) -> list[str]:
    """Why a new run cannot start."""
    return machine_faults(settings, plan) + new_run_faults(plan)


def machine_faults(settings: Settings, plan: Plan | None) -> list[str]:
    """What this machine lacks for a run, new or resumed."""
    faults, all_here = build_faults(plan), settings.launch.ray_address is None
    if settings.launch.launcher == "ray" and importlib.util.find_spec("ray") is None:
        faults.append(fault("launcher", "ray", "Ray is not installed; pip install ray"))
    elif runtime_env := settings.launch.ray_runtime_env:
        problems = runtime_env_problems(runtime_env)
        faults += [fault("ray_runtime_env", runtime_env, problem) for problem in problems]
    if plan and all_here and (shortage := memory_shortage(plan, settings.shards.num_replay_shards)):
        faults.append(shortage)
    faults += missing_extras(settings)
    try:
        read_tls(settings.tls)
    except InputError as error:
        faults += error.faults
    if settings.compute.device.startswith("cuda") and all_here:
        from paceline_learner.training.devices import choose_device  # only this check needs torch

        try:
            choose_device(settings.compute.device)
        except InputError as error:
            faults += error.faults
    return faults


def missing_extras(settings: Settings) -> list[str]:
    """A fault for TensorBoard, and for each tracker, that is asked for and is not installed."""
    wanted: list[tuple[str, object, str]] = [("trackers", n, n) for n in settings.report.trackers]
    if settings.report.tensorboard:
        wanted.append(("tensorboard", True, "tensorboard"))
    return [fault(key, value, why) for key, value, extra in wanted if (why := missing_extra(extra))]


def read_tls(settings: TlsSettings) -> Tls | None:
    """Reads the TLS files, if the settings name any, and tries them before a role has to."""
    if not (settings.tls_certificate and settings.tls_key):
        return None
    given = {
        "tls_certificate": settings.tls_certificate,
        "tls_key": settings.tls_key,
        "tls_authority": settings.tls_authority or settings.tls_certificate,
    }
    paths = [Path(text).expanduser() for text in given.values()]
    for key, path in zip(given, paths, strict=True):
        if not path.is_file():
            raise InputError(fault(key, given[key], "no such file"))
    try:
        _shake_hands(*paths, name=settings.tls_name)
    except (OSError, ValueError) as error:
        problem = (
            "must be a PEM certificate that matches tls_key, that tls_authority signed, and that "
            f"names {settings.tls_name}, or else set tls_name: {error}"
        )
        raise InputError(fault("tls_certificate", settings.tls_certificate, problem)) from error
    certificate, key_data, authority = (path.read_bytes() for path in paths)
    return Tls(certificate, key_data, authority, settings.tls_name)


def _shake_hands(certificate: Path, key: Path, authority: Path, *, name: str) -> None:
    """A handshake in memory, whose error gives a reason. gRPC's would not."""
    serving, calling = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    serving.load_cert_chain(certificate, key, password="")
    calling.load_verify_locations(authority)
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = calling.wrap_bio(back, there, False, name), serving.wrap_bio(there, back, True)
    for end in ends * _HANDSHAKE_TURNS:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
