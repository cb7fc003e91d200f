"""The driver's main loop, from the start of the learner and shards to their end."""

import contextlib
import math
import threading
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn, TypeVar

import grpc

from paceline.launchers.protocol import Failed, FailureKind
from paceline.launchers.roles import role_specs
from paceline.runtime.background.tasks import BackgroundTasks
from paceline.runtime.checkpointer import Checkpointer
from paceline.runtime.control import Control, outdated_kinds
from paceline.runtime.failures import SERVERS, Failures
from paceline.runtime.progress import Progress
from paceline.runtime.supervisor import RestartNeededError, Supervisor
from paceline.storage.reports import position_of
from paceline.storage.rewind import ResumePoint
from paceline.storage.run_directory import RunDirectory
from paceline.system.interrupts import Interrupts
from paceline_core.errors import DivergedError, RunError
from paceline_core.roles.role import Peers
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import DEADLINE_S, Credentials
from paceline_core.settings.resolved import Settings, live_values
from paceline_protos.v1.learner_pb2 import HaltResponse, Status

# The learner is asked for its status this often, within these bounds as the reports need it.
_POLL_BOUNDS_S = (0.01, 0.25)
_STATUS_DEADLINE_S = 2.0  # short, so that a silent learner does not hold up Ctrl-C

T = TypeVar("T")


@dataclass(frozen=True)
class RunState:
    """The parts of a run that outlive each attempt."""

    control: Control
    directory: RunDirectory
    progress: Progress
    background: BackgroundTasks
    failures: Failures
    interrupts: Interrupts
    has_begun: threading.Event


class Attempt:
    """Sets built roles to work and watches them, until the run ends or must be restarted."""

    def __init__(
        self, run: RunState, supervisor: Supervisor, peers: Peers, credentials: Credentials
    ) -> None:
        self._run = run
        self._supervisor = supervisor
        self._peers = peers
        self._credentials = credentials
        self._learner = LearnerClient(peers.learner, credentials)
        self._checkpointer = Checkpointer(peers, credentials, run.directory, run.control.plan)
        self._final: HaltResponse | None = None
        self._final_is_saved = False
        self._is_training = False

    def current_policy(self) -> bytes | None:
        """For any thread. None if the learner is not set up yet, or is lost."""
        if self._is_training and not self._final:
            with contextlib.suppress(grpc.RpcError, ValueError):  # the latter, of a closed channel
                return self._learner.policy()
        return self._final.policy if self._final else None

    def execute(self, resume_point: ResumePoint | None) -> str | None:
        """The stop condition that was met, or None if the run was interrupted."""
        run, supervisor = self._run, self._supervisor
        with contextlib.closing(self._learner), contextlib.closing(self._checkpointer):
            if setting_up := self._checkpointer.set_up(resume_point):
                if not self._await(setting_up, outlast_a_signal=False):
                    return None
                if resume_point is None:  # for the fragments and rows that replay starts with
                    run.progress.take(self._answer(self._learner.begin_status()).status)
            fragments, evaluator = run.progress.status.fragments, supervisor.evaluator_address
            peers = replace(self._peers, shards=supervisor.shards)
            rebuild = partial(self._checkpointer.rebuild, run.background)
            with run.background.connected(peers, evaluator, self._credentials, fragments):
                supervisor.connect(self._peers, rebuild if self._checkpointer.can_rebuild else None)
                self._is_training = True
                run.has_begun.set()
                with run.progress.clock_running():
                    try:
                        return self._finish(self._watch())
                    except RestartNeededError:
                        raise
                    except Exception:
                        self._salvage()
                        raise

    def _watch(self) -> str | None:
        """Reports, makes checkpoints and applies changes, until a stop condition or a signal."""
        settings, progress = self._run.control.plan.settings, self._run.progress
        least, most = _POLL_BOUNDS_S
        poll_s = min(max(least, settings.report.min_time_s_per_iteration), most)
        saving: Future[None] | None = None
        saved_at, unanswered = progress.wall_s, 0
        if settings.dataset and not self._run.directory.has_had_a_checkpoint:
            saved_at = -math.inf  # at once, so that the run no longer needs the dataset's source
        began = saved_work = _work_done(progress.status)
        while not self._run.interrupts.first:
            self._supervisor.watch(poll_s)
            self._background_finished()
            unanswered = 0 if self._ask_status(unanswered) else unanswered + 1
            if progress.status.end_reason == "halted":  # not by the driver, so its loop has failed
                self._lost("it stopped training")
            if progress.status.end_reason:
                return progress.status.end_reason
            if settings.stop.max_time_s and progress.wall_s >= settings.stop.max_time_s:
                return "max_time_s"
            if reason := self._run.control.stop_reason:
                return reason
            if not unanswered:
                progress.report_if_due()
            if saving and self._is_done(saving):
                saving, saved_at = None, progress.wall_s
                progress.note_checkpoint()
                if saved_work > began:
                    self._run.failures.end_series(SERVERS)
            if not self._supervisor.needs_copies:  # since either may end workers
                # Between checkpoints, so that none holds a change that the run directory lacks.
                if not saving and (wanted := self._run.control.wanted()):
                    self._change(wanted)
                if not unanswered and self._run.control.rescale(progress.status, progress.wall_s):
                    self._adopt()
            while workers := self._supervisor.workers_to_dismiss:
                self._answer(self._learner.begin_dismissal(workers.pop()))
            if not saving and progress.wall_s >= saved_at + settings.recovery.checkpoint_interval_s:
                saving, saved_work = self._begin_saving(), _work_done(progress.status)
        return None

    def _change(self, settings: Settings) -> None:
        control = self._run.control
        changed = self._answer(self._learner.begin_change(live_values(settings)))
        if not changed.HasField("position"):
            control.close()
            return
        outdated = outdated_kinds(control.plan, settings)
        control.accept(settings, changed.position)
        self._run.progress.follow(settings)
        self._adopt(outdated)

    def _adopt(self, outdated: Collection[str] = ()) -> None:
        control = self._run.control
        specs = role_specs(control.plan, self._credentials, control.workers)
        self._supervisor.adopt(specs, outdated)

    def _ask_status(self, unanswered: int) -> bool:
        """Whether the learner has answered. It is the supervisor that finds a frozen one."""
        progress = self._run.progress
        try:
            progress.take(status := self._learner.status(_STATUS_DEADLINE_S))
        except grpc.RpcError as error:
            most_s = DEADLINE_S + self._run.control.plan.settings.recovery.role_timeout_s
            timed_out = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            if not timed_out or unanswered * _STATUS_DEADLINE_S >= most_s:
                self._lost("it does not answer", error)
            progress.take(progress.status)  # for the clock
            return False
        self._run.failures.note_position(_work_done(status))
        return True

    def _finish(self, reason: str | None) -> str | None:
        """Makes the last checkpoint. Unless interrupted, waits for the background tasks too."""
        run = self._run
        run.control.close()
        if reason:
            self._supervisor.end_sampling()
        else:
            self._supervisor.give_up()
        results = run.background.results
        self._save_final_checkpoint()
        if reason and 0 < (status := run.progress.status).updates == status.updates_not_finite:
            raise DivergedError(f"the loss of all {status.updates:,} updates was not finite")
        while reason and not run.interrupts.first:
            if self._background_finished():
                if run.background.results is not results:  # a checkpoint holds the evaluations too
                    self._save_final_checkpoint()
                return reason
            self._supervisor.watch(_POLL_BOUNDS_S[0])
        return None

    def _save_final_checkpoint(self) -> None:
        if self._final is None:  # the learner halts after the update under way
            self._final = self._answer(self._learner.begin_halt(), "it gave no policy to save")
        self._run.progress.take(self._final.status)
        self._run.background.hurry()
        if not self._await(self._begin_saving(), outlast_a_signal=True):
            raise RunError("a second signal came before the checkpoint was made")
        self._final_is_saved = True

    def _answer(self, call: "grpc.Future[T]", failure: str = "it does not answer") -> T:
        """Waits for the learner's answer, and watches the other roles meanwhile."""
        while not call.done():
            if self._run.interrupts.repeated:
                raise RunError("a second signal came before the learner had stopped")
            self._supervisor.watch(_POLL_BOUNDS_S[0])
        try:
            return call.result()
        except grpc.RpcError as error:
            self._lost(failure, error)

    def _salvage(self) -> None:
        """Keeps what it can of a failed run, and lets no further failure hide the cause."""
        self._run.background.callbacks.dismiss()
        self._supervisor.give_up(has_failed=True)
        if self._final_is_saved:
            return
        with contextlib.suppress(grpc.RpcError):
            self._run.progress.take(self._learner.status(_STATUS_DEADLINE_S))
        if self._supervisor.diverged:
            return
        with contextlib.suppress(RunError, OSError):
            self._save_final_checkpoint()
        if self._final and not self._final_is_saved:
            with contextlib.suppress(OSError):
                position, policy = position_of(self._final.status), self._final.policy
                self._run.directory.checkpoints.write_only_policy(position, policy)

    def _begin_saving(self) -> Future[None]:
        return self._checkpointer.save(self._run.background, self._run.failures, self._run.progress)

    def _await(self, work: Future[None], outlast_a_signal: bool) -> bool:
        """False if a signal ended the wait. With `outlast_a_signal`, only a second one does."""
        interrupts = self._run.interrupts
        while not self._is_done(work):
            if interrupts.repeated if outlast_a_signal else interrupts.first:
                return False
            self._supervisor.watch(_POLL_BOUNDS_S[0])
        return True

    def _is_done(self, work: Future[None]) -> bool:
        try:
            return work.done() and work.result() is None
        except grpc.RpcError as error:
            self._lost("a checkpoint cannot be made or restored", error, name="a role")

    def _background_finished(self) -> bool:
        """Raises if one has failed, or if the directory that they write to has gone."""
        self._run.directory.check_in_place()
        try:
            return self._run.background.finished(self._run.progress.status.fragments)
        except grpc.RpcError as error:
            self._lost("it does not answer the driver", error, name="a role")

    def _lost(
        self, cause: str, error: grpc.RpcError | None = None, name: str = "learner"
    ) -> NoReturn:
        cause = f"{cause}: {error.details()}" if error else cause
        self._supervisor.raise_for(Failed(name, cause, FailureKind.LOST_PEER))


def _work_done(status: Status) -> int:
    return status.steps_sampled + status.updates
