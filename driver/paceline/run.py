"""One run, as the driver sees it: from starting the roles to the summary."""

import contextlib
import secrets
import time
from collections.abc import Callable

import grpc

from paceline.interrupts import Interrupts
from paceline.launchers.local import LocalLauncher
from paceline.launchers.protocol import Failed, Launcher
from paceline.launchers.threads import ThreadLauncher
from paceline.metrics import MetricsServer
from paceline.plan import Plan
from paceline.reports import Report, Reporter
from paceline.roles import role_specs
from paceline.run_directory import RunDirectory
from paceline.supervisor import Supervisor
from paceline_core.learner_client import LearnerClient
from paceline_core.rpc import DEADLINE_S
from paceline_core.settings.resolve import Settings

# The learner is asked for its status this often, within these bounds as the reports need it.
_POLL_BOUNDS_S = (0.01, 0.25)
_STATUS_DEADLINE_S = 2.0  # short, so that a silent learner does not hold up Ctrl-C
_HURRIED_DEADLINE_S = 20.0  # for the policy, when the run has failed or is interrupted


class Run:
    def __init__(
        self,
        plan: Plan,
        directory: RunDirectory,
        metrics: MetricsServer,
        on_report: Callable[[Report], None],
    ) -> None:
        self._plan = plan
        self._directory = directory
        self._metrics = metrics
        self._on_report = on_report
        self._reporter = Reporter(plan.settings.report)
        self._began: float | None = None
        self._wall_s = 0.0

    def execute(self, interrupts: Interrupts) -> Report:
        """Returns the summary, or raises. Either way it is written, and no role is left."""
        try:
            with contextlib.closing(_launcher(self._plan.settings, self._directory)) as launcher:
                reason = self._train(launcher, interrupts)
        except Exception as error:
            # A signal to the whole process group may take some roles down first.
            status = "interrupted" if interrupts.first else "failed"
            summary = self._summarise({"status": status, "error": str(error)})
            if interrupts.first:
                return summary
            raise
        if reason is None:
            return self._summarise({"status": "interrupted"})
        return self._summarise({"status": "finished", "stopped_by": reason})

    def _train(self, launcher: Launcher, interrupts: Interrupts) -> str | None:
        """The stop condition that was met, or None if the run was interrupted."""
        token = secrets.token_hex(32)
        supervisor = Supervisor(launcher, role_specs(self._plan, token))
        if (peers := supervisor.start(interrupts)) is None:
            return None
        self._began = time.monotonic()
        self._directory.write_live({"metrics_url": self._metrics.url, "roles": supervisor.roles})
        with contextlib.closing(LearnerClient(peers.learner, token)) as learner:
            try:
                reason = self._follow(learner, supervisor, interrupts)
            except Exception:
                with contextlib.suppress(grpc.RpcError, OSError):
                    self._metrics.status = learner.status(_HURRIED_DEADLINE_S)
                    self._save(learner, _HURRIED_DEADLINE_S)
                raise
            try:
                self._save(learner, DEADLINE_S if reason else _HURRIED_DEADLINE_S)
            except grpc.RpcError as error:
                supervisor.blame(_lost_learner(f"it gave no policy to save: {error.details()}"))
        return reason

    def _follow(
        self, learner: LearnerClient, supervisor: Supervisor, interrupts: Interrupts
    ) -> str | None:
        settings = self._plan.settings
        least, most = _POLL_BOUNDS_S
        poll_s = min(max(least, settings.report.min_time_s_per_iteration), most)
        unanswered = 0
        while not interrupts.first:
            supervisor.watch(poll_s)
            try:
                self._metrics.status = learner.status(_STATUS_DEADLINE_S)
                unanswered = 0
            except grpc.RpcError as error:
                unanswered += 1
                late = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                if not late or unanswered * _STATUS_DEADLINE_S >= DEADLINE_S:
                    supervisor.blame(_lost_learner(f"it does not answer: {error.details()}"))
            self._read_clock()
            status = self._metrics.status
            if status.end_reason == "halted":  # not by the driver, so its loop has failed
                supervisor.blame(_lost_learner("it stopped training"))
            if status.end_reason:
                return status.end_reason
            if settings.stop.max_time_s and self._wall_s >= settings.stop.max_time_s:
                return "max_time_s"
            if not unanswered and self._reporter.is_due(status, self._wall_s):
                self._report()
        return None

    def _save(self, learner: LearnerClient, deadline_s: float) -> None:
        final = learner.halt(deadline_s)
        self._metrics.status = final.status
        self._read_clock()
        self._directory.write_policy(final.status.steps_sampled, final.policy)

    def _read_clock(self) -> None:
        if self._began is not None:
            self._wall_s = time.monotonic() - self._began

    def _report(self) -> Report:
        report = self._reporter.report(self._metrics.status, self._wall_s)
        self._directory.append_report(report)
        self._on_report(report)
        return report

    def _summarise(self, outcome: Report) -> Report:
        summary = self._report() | outcome
        self._directory.write_summary(summary)
        return summary


def _lost_learner(cause: str) -> Failed:
    return Failed("learner", cause, lost_peer=True)


def _launcher(settings: Settings, directory: RunDirectory) -> Launcher:
    if settings.launch.launcher == "ray":
        from paceline.launchers.ray_actors import RayLauncher  # the others must work without Ray

        return RayLauncher(directory.log_path, settings.launch.ray_address)
    if settings.rollout.num_workers == 0:
        return ThreadLauncher(directory.log_path)
    return LocalLauncher(directory.log_path)
