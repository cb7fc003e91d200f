"""The learners' process group: gloo on CPUs, and NCCL on GPUs."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import grpc
import torch
from torch import Tensor

from paceline_core.errors import RunError
from paceline_core.roles.heartbeat import Heartbeat, Meter
from paceline_core.rpc.transport import LOOPBACK
from paceline_core.torch_internals import Callback, gloo_group, nccl_group

_POLL = timedelta(seconds=0.1)
# The driver finds a learner that has died, frozen or hung. This is for a network that has failed,
# and must outlast a build of the update. On one machine it would only fail a suspended run.
_TIMEOUT, _LOCAL_TIMEOUT = timedelta(minutes=30), timedelta(days=24)
_NCCL_ON_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_NET": "Socket",  # and no InfiniBand or plugin; GPUs of one machine need no network
    "NCCL_RAS_ENABLE": "0",  # a server for diagnosis
}


class LostLearnerError(grpc.RpcError):
    """A collective has failed. As with a failed call, the fault is most likely another role's."""


class Group:
    """One learner's end of the collectives. All learners must make the same, in the same order."""

    def __init__(self, rank: int, size: int, device: torch.device, heartbeat: Heartbeat) -> None:
        if size > 1 and not torch.distributed.is_available():
            raise RunError(f"num_learners={size} needs a torch that has torch.distributed")
        self.rank, self.size, self.device = rank, size, device
        self.sum_ = Callback(self._sum)
        """Replaces a contiguous tensor by its sum over all learners, also in a captured update."""
        self._heartbeat = heartbeat
        self._backend: Any = None
        self._unfinished: Any = None  # a collective that was given up
        self._left: str | None = None  # why

    def join(self, store: Any, host: str) -> None:
        """Waits for all learners. It listens only on `host`."""
        joined: Future[None] = Future()

        def connect() -> None:
            try:
                self._connect(store, host)
            except BaseException as error:
                joined.set_exception(error)
            else:
                joined.set_result(None)

        # Nothing interrupts torch while it connects.
        threading.Thread(target=connect, name="rendezvous", daemon=True).start()
        while not wait([joined], _POLL.total_seconds()).done:
            self._raise_if_left()
        joined.result()

    def broadcast_(self, tensor: Tensor) -> None:
        """Replaces a contiguous tensor by the first learner's."""
        self._run(lambda: self._backend.broadcast([tensor]))

    def leave(self, reason: str) -> None:
        """Fails the collective under way, and all later ones. Any thread may call this."""
        if self._left is None:
            self._left = reason
            if self.device.type == "cuda" and (backend := self._backend):
                # It ends the collectives at once, but returns only when no CUDA graph holds one.
                threading.Thread(target=backend.abort, name="nccl", daemon=True).start()

    def check_results(self) -> None:
        """Raises unless they can be trusted. A GPU goes on past a collective that was given up."""
        if self.device.type == "cuda":
            self._raise_if_left()

    def close(self) -> None:
        self.leave("this learner has ended")
        backend, self._backend = self._backend, None
        if self._unfinished is not None:  # gloo's destructor would wait for it
            arguments = self._unfinished, backend
            threading.Thread(target=_outlast, args=arguments, name="gloo", daemon=True).start()

    def _connect(self, store: Any, host: str) -> None:
        self._store = store  # torch holds no reference to the Python half of it
        store.set(f"device/{self.rank}", self.device.type)
        if (first := store.get("device/0").decode()) != self.device.type:
            raise RunError(
                f"it would train on {self.device.type}, and the first learner on {first}; "
                "set device to cpu, or to cuda to learn why a GPU does not work"
            )
        timeout = _LOCAL_TIMEOUT if host == LOOPBACK else _TIMEOUT
        try:
            if self.device.type == "cuda":
                os.environ.update(_NCCL_ON_LOOPBACK if host == LOOPBACK else {})
                torch.cuda.set_device(self.device.index or 0)
                self._backend = nccl_group(store, self.rank, self.size, timeout)
                self._sum(torch.zeros(1, device=self.device))  # only now does NCCL connect
            else:
                self._backend = gloo_group(store, self.rank, self.size, timeout, host)
        except RuntimeError as error:
            raise LostLearnerError(f"the learners cannot reach each other: {error}") from error

    def _sum(self, tensor: Tensor) -> None:
        began = time.perf_counter()
        self._run(lambda: self._backend.allreduce([tensor]))
        if self.rank == 0 and self.device.type == "cpu":  # on a GPU it has only been queued
            self._heartbeat.meters.observe(Meter.ALL_REDUCE_S, "", time.perf_counter() - began)

    def _run(self, begin: Callable[[], Any]) -> None:
        self._raise_if_left()
        try:
            work = begin()
            if self.device.type == "cpu":
                self._await(work)
            work.wait()  # on a GPU, only the stream waits
        except RuntimeError as error:
            raise LostLearnerError(f"another learner does not answer: {error}") from error

    def _await(self, work: Any) -> None:
        self._unfinished = work
        while True:
            with contextlib.suppress(RuntimeError):
                work.wait(_POLL)
            if work.is_completed():
                self._unfinished = None
                return
            self._raise_if_left()
            if self._heartbeat.updating_thread:  # it is the learner waited for that may have hung
                self._heartbeat.enter_update()

    def _raise_if_left(self) -> None:
        if self._left is not None:
            raise LostLearnerError(self._left)


def _outlast(work: Any, _backend: Any) -> None:
    with contextlib.suppress(RuntimeError):
        work.wait()
