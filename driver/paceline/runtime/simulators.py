"""The driver's part in `env: external`: the ports, the token, the wait for spaces, and the end."""

import contextlib
import ipaddress
import logging
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from grpc import StatusCode

from paceline.launchers.certificates import draw_tls, read_tls
from paceline.launchers.requirements import faults_before_start
from paceline.planning.plan import Plan
from paceline.planning.planner import with_spaces
from paceline.runtime.registry import RoleRegistry
from paceline.storage.files import write_atomically
from paceline.storage.reports import Report
from paceline.storage.run_directory import RunDirectory
from paceline.system.directory import AnyPath
from paceline_actors.simulators.server import (
    Endpoint,
    Shown,
    SimulatorServer,
    Stream,
    StreamEndError,
)
from paceline_core.errors import InputError, RunError, fault
from paceline_core.roles.heartbeat import Meters
from paceline_core.rpc.transport import Credentials, Tls, join_address
from paceline_core.settings.resolved import Settings
from paceline_core.spaces.codec import Spaces

TOKEN_VARIABLE = "PACELINE_SIMULATOR_TOKEN"

_TOKEN = re.compile(r"[!-~]{8,1000}")
# Below the ports that systems hand out, one of which could be taken while a worker is replaced.
_DRAWN_PORTS = range(10_000, 32_768)
_DRAWS = 100
_POLL_S = 0.05
_STARTING = "the run is starting its workers"
# Clients try five times a second; on a cluster, at the driver and a worker for two seconds each.
_SEE_OFF_S, _SEE_OFF_ON_CLUSTER_S = 1.0, 5.0
_LAST_WORDS = {  # by the summary's status
    "finished": (StatusCode.OK, "training has finished"),
    "failed": (StatusCode.ABORTED, "the run has failed"),
}

logger = logging.getLogger("paceline")


def endpoint_faults(settings: Settings) -> list[str]:
    """Why the run could not listen for simulators."""
    env, faults = settings.env, []
    if not env.is_external:
        return []
    if (token := os.environ.get(TOKEN_VARIABLE)) and not _TOKEN.fullmatch(token):
        faults.append(f"{TOKEN_VARIABLE}: must be 8 to 1,000 ASCII characters, with no space")
    if problem := _why_not_listening(env.external_host, [0]):
        faults.append(fault("external_host", env.external_host, problem))
    elif (port := env.external_port) and (problem := _why_not_free(settings, port)):
        faults.append(fault("external_port", port, problem))
    return faults


def added_worker_faults(plan: Plan, wanted: Settings) -> list[str]:
    """A worker that could not listen would end the run. Only this machine's ports can be tried."""
    if (endpoint := plan.endpoint) is None or wanted.launch.ray_address:
        return []
    added = range(plan.settings.rollout.worker_count, wanted.rollout.worker_count)
    problem = _why_not_listening(endpoint.host, [endpoint.port + index for index in added])
    return [fault("num_workers", wanted.rollout.num_workers, problem)] if problem else []


def with_endpoint(plan: Plan, directory: RunDirectory) -> Plan:
    """What is drawn here stays in the directory, so that simulators also find a resumed run."""
    settings, home = plan.settings, directory.simulators
    if not settings.env.is_external:
        return plan
    try:
        home.mkdir(exist_ok=True)
        token = os.environ.get(TOKEN_VARIABLE) or _kept(home / "token") or secrets.token_hex(32)
        write_atomically(home / "token", token.encode(), private=True)
        port = settings.env.external_port or _free_port(settings, _kept(home / "port"))
        write_atomically(home / "port", str(port).encode())
        if tls := _tls(settings, home):
            write_atomically(home / "certificate.pem", tls.authority)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
    trust = f", and the certificate to trust in {home / 'certificate.pem'}" if tls else ""
    logger.warning("The simulators' token is in %s%s.", home / "token", trust)
    endpoint = Endpoint(settings.env.external_host, port, Credentials(token, tls))
    return replace(plan, endpoint=endpoint)


def await_spaces(
    plan: Plan,
    registry: RoleRegistry,
    on_listening: Callable[[], None],
    has_ended: Callable[[], bool],
) -> Plan | None:
    """Listens in the workers' place until a simulator declares spaces that suit the settings."""
    with _listening(plan, lobby := _Lobby(plan)):
        registry.show([])  # which names the addresses
        logger.warning("Waiting for the first simulator to declare the spaces.")
        on_listening()
        while not lobby.has_spaces.wait(_POLL_S):
            if has_ended():
                return None
        return lobby.plan


def see_off(plan: Plan, summary: Report) -> None:
    """Tells simulators, as they connect again, of an end that their workers could not tell them.

    To a worker it looks like an interrupt or a restart, after which they should come back.
    """
    status, reason = summary.get("status"), summary.get("stopped_by")
    if not plan.endpoint or plan.awaits_spaces or reason in ("total_steps", "stop_return"):
        return
    if last_word := _LAST_WORDS.get(str(status)):
        with contextlib.suppress(RunError), _listening(plan, _Lobby(plan, *last_word)):
            time.sleep(_SEE_OFF_ON_CLUSTER_S if plan.settings.launch.ray_address else _SEE_OFF_S)


@contextlib.contextmanager
def _listening(plan: Plan, lobby: "_Lobby") -> Iterator[None]:
    """On every worker's port."""
    assert plan.endpoint
    servers, timeout_s = [], plan.settings.env_timeout_s
    try:
        for index in range(plan.settings.rollout.worker_count):
            servers.append(SimulatorServer(plan.endpoint, index, lobby, timeout_s, Meters()))
        yield
    finally:
        with ThreadPoolExecutor() as closing:  # each may wait for a silent stream
            closing.map(lambda server: server.close(_STARTING), servers)


class _Lobby:
    """A `Host` that lets no stream past its hello."""

    def __init__(
        self,
        plan: Plan,
        code: StatusCode = StatusCode.UNAVAILABLE,
        details: str = f"{_STARTING}; connect again",
    ) -> None:
        self.plan = plan
        self._answer = code, details
        self.has_spaces = threading.Event()
        self._lock = threading.Lock()

    def admit(self, stream: Stream, spaces: Spaces) -> Spaces:
        with self._lock:
            if self.plan.awaits_spaces:
                try:
                    self.plan = with_spaces(self.plan, spaces, faults_before_start)
                except InputError as error:
                    problem = f"its spaces do not suit the run: {'; '.join(error.faults)}"
                    raise StreamEndError(StatusCode.FAILED_PRECONDITION, problem) from None
                self.has_spaces.set()
        raise StreamEndError(*self._answer)

    def show(self, stream: Stream, shown: Shown | None) -> None:
        raise AssertionError("no stream is admitted")


def _kept(path: AnyPath) -> str:
    return path.read_bytes().decode(errors="replace").strip() if path.exists() else ""


def _tls(settings: Settings, home: AnyPath) -> Tls | None:
    wanted, name = settings.env.external_tls, settings.tls.tls_name
    if wanted is None:
        wanted = bool(settings.tls.tls_certificate) or not _is_loopback(settings.env.external_host)
    if not wanted:
        return None
    if own := read_tls(settings.tls):
        return own
    if not (kept := _kept(home / "key.pem")):
        drawn = draw_tls(name)
        kept = (drawn.key + drawn.certificate).decode().strip()
        write_atomically(home / "key.pem", kept.encode(), private=True)
    key, start, rest = f"{kept}\n".encode().partition(b"-----BEGIN CERTIFICATE-----")
    return Tls(start + rest, key, start + rest, name)


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _free_port(settings: Settings, earlier: str) -> int:
    """The first of as many free ports in a row as there are workers; the earlier ones if it can."""
    choices = _DRAWN_PORTS[: -settings.rollout.worker_count]
    ports = [int(earlier)] if earlier.isdecimal() and int(earlier) in _DRAWN_PORTS else []
    for port in [*ports, *(secrets.choice(choices) for _ in range(_DRAWS))]:
        if not _why_not_free(settings, port):
            return port
    raise InputError(fault("external_port", 0, "found no free ports in a row; name the first"))


def _why_not_free(settings: Settings, first: int) -> str | None:
    ports = range(first, first + settings.rollout.worker_count)
    return _why_not_listening(settings.env.external_host, list(ports))


def _why_not_listening(host: str, ports: list[int]) -> str | None:
    """Tries a socket, whose error gives a reason. gRPC's would not."""
    for port in ports:
        try:
            family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            with socket.socket(family) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind((host, port))
        except (OSError, OverflowError, ValueError, TypeError) as error:
            where = join_address(host, port) if port else host
            return f"cannot listen on {where}: {getattr(error, 'strerror', None) or error}"
    return None
