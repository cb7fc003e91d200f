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
_RESCUE_DEADLINE_S = 10.0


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
            if not interrupts.first:
                self._summarise({"status": "failed", "error": str(error)})
                raise
            reason = None  # a signal to the whole process group takes some roles down first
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
                try:
                    reason = self._follow(learner, supervisor, interrupts)
                    self._save(learner, DEADLINE_S)
                except grpc.RpcError as error:
                    cause = f"the driver cannot reach it: {error.details()}"
                    supervisor.blame(Failed("learner", cause, lost_peer=True))
            except Exception:
                with contextlib.suppress(grpc.RpcError, OSError):
                    self._save(learner, _RESCUE_DEADLINE_S)
                raise
        return reason

    def _follow(
        self, learner: LearnerClient, supervisor: Supervisor, interrupts: Interrupts
    ) -> str | None:
        settings = self._plan.settings
        least, most = _POLL_BOUNDS_S
        poll_s = min(max(least, settings.report.min_time_s_per_iteration), most)
        while not interrupts.first:
            supervisor.watch(poll_s)
            self._metrics.status = status = learner.status()
            self._read_clock()
            if status.end_reason == "halted":  # not by the driver, so its loop has failed
                supervisor.blame(Failed("learner", "it stopped training", lost_peer=True))
            if status.end_reason:
                return status.end_reason
            if settings.stop.max_time_s and self._wall_s >= settings.stop.max_time_s:
                return "max_time_s"
            if self._reporter.is_due(status, self._wall_s):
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


def _launcher(settings: Settings, directory: RunDirectory) -> Launcher:
    if settings.launch.launcher == "ray":
        from paceline.launchers.ray_actors import RayLauncher  # the others must work without Ray

        return RayLauncher(directory.log_path, settings.launch.ray_address)
    if settings.rollout.num_workers == 0:
        return ThreadLauncher(directory.log_path)
    return LocalLauncher(directory.log_path)
