"""Steers a live run: checks each request for a change, and keeps the plan that is in force."""

import contextlib
import copy
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import Any

from paceline.planning.plan import Plan
from paceline.planning.planner import evaluation_faults, probe_for
from paceline.planning.resuming import FIXED, resumed_settings
from paceline.runtime.autoscaler import Autoscaler
from paceline.runtime.simulators import added_worker_faults
from paceline.storage.changes import SET, Request, changes_between, describe_change, take_request
from paceline.storage.config import parse_overrides, settings_from
from paceline.storage.reports import WORKERS
from paceline.storage.run_directory import RunDirectory
from paceline_core.errors import InputError, fault
from paceline_core.settings.hints import aliases_of
from paceline_core.settings.resolved import Settings, live_values
from paceline_protos.v1.learner_pb2 import Status

BY_USER, BY_CALLBACK = "user", "callback"  # as a summary's `stopped_by`

_ENDED = "the run has just ended; give these to `paceline resume`"

logger = logging.getLogger("paceline")


class RunEndedError(Exception):
    """Training ended before a change could be made."""


@dataclass(frozen=True, eq=False)
class _OwnRequest:
    """A request from a thread of this process. `paceline set` makes a `Request` instead."""

    arguments: Mapping[str, Any]
    is_awaited: bool
    faults: Future[Sequence[str]] = field(default_factory=Future)

    def answer(self, done: Sequence[str] = (), faults: Sequence[str] = ()) -> None:
        self.faults.set_result(faults)
        if faults and not self.is_awaited:
            logger.warning("Not changing %s: %s", ", ".join(self.arguments), "; ".join(faults))


class Control:
    """Takes one request at a time, and keeps it until it is answered, even through a restart.

    Any thread may call `stop` and `change`. The rest is for the driver's loop.
    """

    def __init__(self, plan: Plan, directory: RunDirectory) -> None:
        self.plan = plan
        self.stop_reason: str | None = None
        self._directory = directory
        self._request: Request | _OwnRequest | None = None
        self._waiting: deque[_OwnRequest] = deque()
        self._closed = False
        self._lock = threading.Lock()
        self._checked: Future[Settings] = Future()
        self._deadline = 0.0
        self._autoscaler = _autoscaler(plan.settings, lambda: _last_workers(directory))

    @property
    def workers(self) -> int:
        """How many the run should have now."""
        scaler = self._autoscaler
        return scaler.workers if scaler else self.plan.settings.rollout.worker_count

    def rescale(self, status: Status, wall_s: float) -> bool:
        """Whether `workers` has changed with this status."""
        before = self.workers
        if self._autoscaler:
            self._autoscaler.observe(status, wall_s)
        return self.workers != before

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def change(self, values: Mapping[str, Any], wait: bool) -> None:
        """Raises `InputError` or `RunEndedError`. Without `wait`, it logs late faults."""
        with self._lock:
            is_idle, settings = not (self._request or self._waiting), self.plan.settings
        if _with_changes(settings, values) == settings and is_idle:
            return  # at once, since a loop may say the same after every report
        with self._lock:
            if self._closed:
                raise RunEndedError
            # A callback does not wait, and may ask more often than the driver can answer.
            outdated = (r for r in self._waiting if r.arguments.keys() == values.keys())
            for request in [each for each in outdated if not each.is_awaited]:
                self._waiting.remove(request)
            self._waiting.append(request := _OwnRequest(copy.deepcopy(values), wait))
        if wait and (faults := request.faults.result()):
            raise RunEndedError if _ENDED in faults else InputError(*faults)

    def close(self) -> None:
        """Refuses every request from now on, since training has ended."""
        with self._lock:
            self._closed = True
        while self._request or self._take():
            with contextlib.suppress(OSError):
                self.refuse(_ENDED)

    def wanted(self) -> Settings | None:
        """The settings that a request asks for, once it has passed its checks."""
        if self._request is None and (request := self._take() or take_request(self._directory)):
            self._begin_check(request)
        if self._request is None:
            return None
        if not self._checked.done():
            if time.monotonic() > self._deadline:
                self.refuse("env_options: the env's reset did not return within env_timeout_s")
            return None
        if error := self._checked.exception():
            self.refuse(*(error.faults if isinstance(error, InputError) else [repr(error)]))
            return None
        return self._checked.result()

    def accept(self, settings: Settings, step: int) -> None:
        """Records settings that the learner has taken, on disk, and then tells the user."""
        changes = changes_between(self.plan.settings, settings, step, SET)
        if settings.rollout != self.plan.settings.rollout:
            self._autoscaler = _autoscaler(settings, lambda: self.workers)
        self.plan = replace(self.plan, settings=settings)
        self._directory.prepare(settings)
        self._directory.append_changes(changes)
        for line in (lines := [describe_change(change, settings.axis) for change in changes]):
            logger.warning("Changed %s", line)
        self._answer(done=lines)

    def refuse(self, *faults: str) -> None:
        self._answer(faults=faults)

    def _answer(self, done: Sequence[str] = (), faults: Sequence[str] = ()) -> None:
        assert self._request is not None
        request, self._request = self._request, None
        request.answer(done, faults)

    def _take(self) -> _OwnRequest | None:
        with self._lock:
            if not self._waiting:
                return None
            self._request = request = self._waiting.popleft()
            return request

    def _begin_check(self, request: Request | _OwnRequest) -> None:
        """Checks on a daemon thread, since an env may be slow to build, or never finish."""
        plan, checked = self.plan, Future[Settings]()
        self._request, self._checked = request, checked
        self._deadline = time.monotonic() + plan.settings.env_timeout_s

        def check() -> None:
            try:
                checked.set_result(changed_settings(plan, request.arguments))
            except Exception as error:
                checked.set_exception(error)

        threading.Thread(None, copy_context().run, "control", [check], daemon=True).start()


def _autoscaler(settings: Settings, present: Callable[[], int]) -> Autoscaler | None:
    return Autoscaler(present(), settings.useful_workers) if settings.rollout.autoscales else None


def _last_workers(directory: RunDirectory) -> int:
    """Those that a resumed run had chosen."""
    with contextlib.suppress(OSError):
        if isinstance(workers := directory.read_reports().last().get(WORKERS), int):
            return workers
    return 1


def changed_settings(plan: Plan, changes: Sequence[str] | Mapping[str, Any]) -> Settings:
    """The plan's settings with these values or `key=value`s. `InputError` lists every fault."""
    settings = plan.settings
    wanted = _with_changes(settings, changes)
    if faults := added_worker_faults(plan, wanted):
        raise InputError(*faults)
    if wanted.env != settings.env:
        probe = replace(probe_for(wanted), worker_index=unused_worker_index(settings))
        probe.properties_of(wanted.env)
        if faults := evaluation_faults(replace(plan, settings=wanted), probe):
            raise InputError(*faults)
    return wanted


def _with_changes(settings: Settings, changes: Sequence[str] | Mapping[str, Any]) -> Settings:
    """Makes the checks that need no env."""
    flat = settings.flat()
    overrides, faults = (
        (dict(changes), []) if isinstance(changes, Mapping) else parse_overrides(changes)
    )
    aliases, live = aliases_of(settings.algorithm), live_values(settings)
    for typed in list(overrides):
        if (key := aliases.get(typed, typed)) in flat and key not in live:
            way = "; stop it, and use `paceline resume`" if key not in FIXED else ""
            problem = f"a live run takes only {', '.join(live)}{way}"
            faults.append(fault(typed, overrides.pop(typed), problem))
    wanted = resumed_settings(settings, lambda: settings_from(flat, overrides, faults=faults))
    if wanted.rollout.in_one_process != settings.rollout.in_one_process:
        problem = (
            "a live run cannot go to or from 0, where roles are threads; use `paceline resume`"
        )
        raise InputError(fault("num_workers", wanted.rollout.num_workers, problem))
    return wanted


def unused_worker_index(live: Settings) -> int:
    """An index that no role has, since envs may choose a port or a file by it."""
    return live.rollout.worker_count + bool(live.evaluation_interval)


def outdated_kinds(plan: Plan, new: Settings) -> set[str]:
    """The kinds of role that cannot take a change while they run."""
    old, kinds = plan.settings, set()
    # A new worker takes the evaluator's worker_index.
    if (
        new.evaluation_env != old.evaluation_env
        or new.rollout.worker_count > old.rollout.worker_count
    ):
        kinds.add("evaluator")
    if new.env.env_options and not old.env.env_options and plan.env.has_native_form:
        kinds.add("worker")
    return kinds
