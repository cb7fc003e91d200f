"""Builds, runs and closes one role, in the same way under every launcher."""

import contextlib
import ctypes
import gc
import os
import platform
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import IO

import grpc
from prometheus_client import ProcessCollector

from paceline.launchers.protocol import (
    Beat,
    Delivered,
    Event,
    Failed,
    FailureKind,
    Ready,
    Stopping,
    Stuck,
)
from paceline.launchers.roles import RoleSpec, build_role
from paceline_core.errors import DivergedError, EnvError, InputError, RunError, Stop, cause_of
from paceline_core.roles.addresses import ShardAddresses
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.roles.role import Peers, Role

_STOPPING_BEAT_S = 0.25

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 32 << 20  # the largest that glibc takes for the latter


class RoleHost:
    """Hosts one role. `run` takes one thread throughout; any other may `connect` or `stop`."""

    def __init__(
        self,
        spec: RoleSpec,
        host: str,
        log: IO[str],
        send_event: Callable[[Event], None],
        own_process: bool,
    ) -> None:
        self.is_working = False  # building or running the role
        self.moved_at = 0.0  # when it last made progress, once it has been told to stop
        self._spec = spec
        self._pid = os.getpid()
        self._own_process = own_process
        self._host = host
        self._log = log
        self._send_event = send_event
        self._heartbeat = Heartbeat(lambda: send_event(Delivered(spec.name)))
        self._role: Role | None = None
        self._peers: Peers | None = None
        self._shards = ShardAddresses(())
        self._told = threading.Event()  # to connect, or to stop
        self._stopped = threading.Event()
        self._closing = False
        self._abandoned = threading.Event()

    def run(self) -> None:
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        self._guarded(self._work)
        # A failed role stays up until it is stopped, so the learner can still give its policy.
        self._stopped.wait()
        self._closing = True
        self._report_stopping()
        # Nothing may refer to its envs any more, or their finalisers would not run.
        role, self._role = self._role, None
        if role is not None:
            self._guarded(role.close)
        self._report_stopping()
        self._note("stopped")

    def connect(self, peers: Peers) -> None:
        """Sets the role to work. Later calls only tell it where the shards are now."""
        self._shards.follow(peers)
        self._peers = replace(peers, shards=self._shards)
        self._told.set()

    def stop(self) -> None:
        if not self._stopped.is_set():
            self.moved_at, role = time.monotonic(), self._role
            self._stopped.set()
            self._told.set()
            if role := role or self._role:
                role.stop()

    def abandon(self) -> None:
        """Stops the role and its beats, since the launcher no longer listens."""
        self.stop()
        self._abandoned.set()

    def _work(self) -> None:
        try:
            self.is_working = True
            self._note(f"starting on {self._host} in process {os.getpid()}")
            if self._own_process:  # the user's own process is left as it is
                keep_freed_memory()
                _finish_imports(self._spec.needs_torch)
            self._role = role = build_role(self._spec, self._host, self._heartbeat)
            self._send_event(Ready(self._spec.name, self._host, os.getpid(), role.address))
            self._told.wait()
            if self._peers is not None and not self._stopped.is_set():
                self._note(f"running, and serving on {role.address}" if role.address else "running")
                role.run(self._peers)
        finally:
            self.is_working = False

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except BaseException as error:  # an env may even call sys.exit
            if os.getpid() != self._pid:  # in a process that the env has forked
                raise
            self._note(f"failed\n{traceback.format_exc().rstrip()}")
            self._send_event(Failed(self._spec.name, cause_of(error), self._kind_of(error)))

    def _kind_of(self, error: BaseException) -> FailureKind:
        if isinstance(error, DivergedError):
            return FailureKind.DIVERGED
        if isinstance(error, InputError | RunError | Stop) and not isinstance(error, EnvError):
            return FailureKind.FATAL
        # An env may be a gRPC client too.
        lost_peer = isinstance(error, grpc.RpcError) and not self._heartbeat.in_env
        return FailureKind.LOST_PEER if lost_peer else FailureKind.CRASHED

    def _beat(self) -> None:
        process = ProcessCollector(registry=None)

        def beat() -> None:
            usage = {s.name: s.value for family in process.collect() for s in family.samples}
            self._send_event(Beat(self._spec.name, self._heartbeat.meters.drain(), usage))

        beat()
        while not self._stopped.wait(self._spec.beat_s):
            if self._heartbeat.has_moved():
                beat()
            self._time_the_update()
        while not self._abandoned.wait(_STOPPING_BEAT_S):
            if self._heartbeat.has_called_env():
                self._report_stopping()

    def _time_the_update(self) -> None:
        """Counts in beats, so that a suspension does not count and updates read no clock."""
        heartbeat, spec = self._heartbeat, self._spec
        seconds, thread = heartbeat.beats_in_update() * spec.beat_s, heartbeat.updating_thread
        if seconds >= spec.timeout_s and (frame := sys._current_frames().get(thread)):
            longest_s = (
                heartbeat.longest_update_beats * spec.beat_s if heartbeat.has_updated else None
            )
            self._send_event(
                Stuck(spec.name, seconds, longest_s, "".join(traceback.format_stack(frame)))
            )

    def _report_stopping(self) -> None:
        self.moved_at = time.monotonic()
        self._send_event(Stopping(self._spec.name, self._closing))

    def _note(self, text: str) -> None:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        with contextlib.suppress(OSError):  # a full disk is the driver's to report
            print(stamp, self._spec.name, text, file=self._log, flush=True)


def _finish_imports(with_torch: bool) -> None:
    """Garbage collection would take a quarter of the imports' time, and go through them later."""
    gc.disable()
    try:
        if with_torch:
            import torch  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """glibc would give each batch's memory back to the system, and fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, _KEPT_BYTES)
