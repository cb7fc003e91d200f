"""One run, as the driver sees it: from starting the roles to the summary."""

import contextlib
import secrets
import time
from collections.abc import Callable

import grpc

from paceline.followers import Followers
from paceline.interrupts import Interrupts
from paceline.launchers.local import LocalLauncher
from paceline.launchers.protocol import Failed, Launcher
from paceline.launchers.threads import ThreadLauncher
from paceline.metrics import MetricsServer
from paceline.plan import Plan
from paceline.reports import Report, Reporter, status_at_start
from paceline.roles import role_specs
from paceline.run_directory import RunDirectory
from paceline.supervisor import Supervisor
from paceline_core.errors import RunError
from paceline_core.learner_client import LearnerClient
from paceline_core.rpc import DEADLINE_S
from paceline_core.settings.resolve import Settings
from paceline_protos.v1.learner_pb2 import Status

# The learner is asked for its status this often, within these bounds as the reports need it.
_POLL_BOUNDS_S = (0.01, 0.25)
_STATUS_DEADLINE_S = 2.0  # short, so that a silent learner does not hold up Ctrl-C
_HURRIED_DEADLINE_S = 20.0  # for what can be saved, when the run has failed or is interrupted


class Run:
    def __init__(
        self,
        plan: Plan,
        directory: RunDirectory,
        metrics: MetricsServer,
        show: Callable[[Report], None],
    ) -> None:
        self._plan = plan
        self._directory = directory
        self._metrics = metrics
        self._show = show
        self._reporter = Reporter(plan.settings.report)
        self._status = status_at_start(plan.settings)
        self._followers = Followers(plan, directory)
        self._began: float | None = None
        self._wall_s = 0.0
        self._halted = False

    def execute(self, interrupts: Interrupts) -> Report:
        """Returns the summary, or raises. Either way it is written, and no role is left."""
        last = None
        try:
            with contextlib.closing(_launcher(self._plan.settings, self._directory)) as launcher:
                reason = self._train(launcher, interrupts)
            last = self._report()
            self._followers.await_callbacks(interrupts)
        except Exception as error:
            self._followers.dismiss_callbacks()
            # A signal to the whole process group may take some roles down first.
            status = "interrupted" if interrupts.first else "failed"
            summary = self._summarise(last or self._report(), status=status, error=str(error))
            if interrupts.first:
                return summary
            raise
        self._followers.dismiss_callbacks()
        if reason is None:
            return self._summarise(last, status="interrupted")
        return self._summarise(last, status="finished", stopped_by=reason)

    def _train(self, launcher: Launcher, interrupts: Interrupts) -> str | None:
        """The stop condition that was met, or None if the run was interrupted."""
        token = secrets.token_hex(32)
        supervisor = Supervisor(launcher, role_specs(self._plan, token))
        if (peers := supervisor.start(interrupts)) is None:
            return None
        self._began = time.monotonic()
        self._directory.write_live({"metrics_url": self._metrics.url, "roles": supervisor.roles})
        learner = LearnerClient(peers.learner, token)
        with contextlib.closing(learner), self._followers.connected(peers, token):
            try:
                reason = self._watch(learner, supervisor, interrupts)
                try:
                    self._save(learner, DEADLINE_S if reason else _HURRIED_DEADLINE_S)
                except grpc.RpcError as error:
                    supervisor.blame(_lost("learner", "it gave no policy to save", error))
                while reason and not interrupts.first:
                    if self._check_followers(supervisor):
                        return reason
                    supervisor.watch(_POLL_BOUNDS_S[0])
            except Exception:
                self._salvage(learner)
                raise
            self._followers.complete_recording(self._status.fragments, _HURRIED_DEADLINE_S)
        return None

    def _watch(
        self, learner: LearnerClient, supervisor: Supervisor, interrupts: Interrupts
    ) -> str | None:
        settings = self._plan.settings
        least, most = _POLL_BOUNDS_S
        poll_s = min(max(least, settings.report.min_time_s_per_iteration), most)
        unanswered = 0
        while not interrupts.first:
            supervisor.watch(poll_s)
            self._check_followers(supervisor)
            try:
                self._take_status(learner.status(_STATUS_DEADLINE_S))
                unanswered = 0
            except grpc.RpcError as error:
                unanswered += 1
                late = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                if not late or unanswered * _STATUS_DEADLINE_S >= DEADLINE_S:
                    supervisor.blame(_lost("learner", "it does not answer", error))
                self._take_status(self._status)  # for the clock
            if self._status.end_reason == "halted":  # not by the driver, so its loop has failed
                supervisor.blame(_lost("learner", "it stopped training"))
            if self._status.end_reason:
                return self._status.end_reason
            if settings.stop.max_time_s and self._wall_s >= settings.stop.max_time_s:
                return "max_time_s"
            due = self._reporter.is_due(self._status, self._wall_s)
            if due and not unanswered and self._followers.ready_for_report:
                self._report()
        return None

    def _check_followers(self, supervisor: Supervisor) -> bool:
        """Raises if one has failed. Otherwise, whether all have finished."""
        try:
            return self._followers.finished(self._status.fragments)
        except grpc.RpcError as error:
            supervisor.blame(_lost("a role", "it does not answer the driver", error))

    def _save(self, learner: LearnerClient, deadline_s: float) -> None:
        self._halted = True
        final = learner.halt(deadline_s)
        self._take_status(final.status)
        self._directory.write_policy(final.status.steps_sampled, final.policy)

    def _salvage(self, learner: LearnerClient) -> None:
        """Keeps what it can of a failed run, and lets no further failure hide the cause."""
        self._followers.dismiss_callbacks()
        if not self._halted:
            with contextlib.suppress(grpc.RpcError, OSError):
                self._take_status(learner.status(_HURRIED_DEADLINE_S))
                self._save(learner, _HURRIED_DEADLINE_S)
        with contextlib.suppress(RunError):
            self._followers.complete_recording(self._status.fragments, _HURRIED_DEADLINE_S)

    def _take_status(self, status: Status) -> None:
        self._status = status
        self._metrics.show(status, self._followers.scores)
        if self._began is not None:
            self._wall_s = time.monotonic() - self._began

    def _report(self) -> Report:
        report = self._reporter.report(self._status, self._followers.scores, self._wall_s)
        self._directory.append_report(report)
        self._show(report)
        self._followers.tell(report)
        return report

    def _summarise(self, last: Report, **outcome: str) -> Report:
        self._directory.write_summary(last | outcome)
        return last | outcome


def _lost(name: str, cause: str, error: grpc.RpcError | None = None) -> Failed:
    return Failed(name, f"{cause}: {error.details()}" if error else cause, lost_peer=True)


def _launcher(settings: Settings, directory: RunDirectory) -> Launcher:
    if settings.launch.launcher == "ray":
        from paceline.launchers.ray_actors import RayLauncher  # the others must work without Ray

        return RayLauncher(directory.log_path, settings.launch.ray_address)
    if settings.rollout.num_workers == 0:
        return ThreadLauncher(directory.log_path)
    return LocalLauncher(directory.log_path)
