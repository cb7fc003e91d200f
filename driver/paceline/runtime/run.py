"""One run, as the driver sees it: as many attempts as it takes, and then the summary."""

import contextlib
import errno
import logging
import secrets
import threading
from collections.abc import Callable
from dataclasses import replace

from paceline.launchers.base import Launcher
from paceline.launchers.certificates import tls_for
from paceline.launchers.local.launcher import LocalLauncher
from paceline.launchers.local.threads import ThreadLauncher
from paceline.launchers.roles import role_specs
from paceline.metrics.server import MetricsServer
from paceline.planning.code.location import remember_code
from paceline.planning.plan import Plan
from paceline.runtime.attempt import Attempt, RunState
from paceline.runtime.background.evaluations import EvaluationResults
from paceline.runtime.background.tasks import BackgroundTasks
from paceline.runtime.control import BY_CALLBACK, Control
from paceline.runtime.failures import Failures
from paceline.runtime.progress import Progress
from paceline.runtime.registry import RoleRegistry
from paceline.runtime.simulators import await_spaces
from paceline.runtime.supervisor import RestartNeededError, Supervisor
from paceline.storage.checkpoints import BEST_FILE
from paceline.storage.reports import Report, position_of, why_untrained
from paceline.storage.rewind import ResumePoint, find_resume_point, rewind
from paceline.storage.run_directory import RunDirectory
from paceline.system.forks import close_prestarted_fork_server
from paceline.system.interrupts import Interrupts
from paceline_core.errors import InputError, RunError
from paceline_core.roles.callbacks import ON_EVALUATION
from paceline_core.rpc.transport import Credentials

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.EACCES)

logger = logging.getLogger("paceline")


class Run:
    """Makes attempts until one ends, and goes back to the newest checkpoint between them.

    One thread executes it. Any other may use `control` and `current_policy` meanwhile.
    """

    def __init__(
        self, plan: Plan, directory: RunDirectory, metrics: MetricsServer, interrupts: Interrupts
    ) -> None:
        self.listeners: list[Callable[[Report], None]] = []  # each is given every report
        self.has_begun = threading.Event()  # to train
        self.summary: Report = {}  # once it has ended
        self.metrics_url = metrics.url
        settings = plan.settings
        self._directory, self._interrupts = directory, interrupts
        self.control = control = Control(plan, directory)
        self._registry = RoleRegistry(directory, metrics, lambda: control.plan)
        self._tls = tls_for(settings)
        self._background = background = BackgroundTasks(
            plan, directory, lambda: control.stop(BY_CALLBACK)
        )
        self._failures = failures = Failures(
            settings.recovery.max_failures,
            metrics.training.note_recovery,
            metrics.training.note_rebuild,
        )
        self.callbacks = background.callbacks
        self._progress = progress = Progress(
            settings,
            directory,
            metrics.training,
            background,
            failures,
            self._show,
            plan.agents,
            lambda: control.workers,
        )
        self._state = RunState(
            control, directory, progress, background, failures, interrupts, self.has_begun
        )
        self._resume_point: ResumePoint | None = None
        self._attempt: Attempt | None = None

    @property
    def plan(self) -> Plan:
        return self.control.plan

    def current_policy(self) -> bytes | None:
        """The learner's policy as it is now, or was at the end. None while there is no learner."""
        attempt = self._attempt
        return attempt.current_policy() if attempt else None

    def go_back_to(self, resume_point: ResumePoint | None) -> None:
        """Takes the directory and the run's numbers back to a checkpoint, or to the start."""
        self._directory.check_in_place()  # so the settings, which are read by name, were its own
        self._progress.finish_report()
        wall_s, status, results = rewind(self._directory, resume_point), None, EvaluationResults()
        unit = self.plan.settings.axis.unit
        if resume_point is None:
            logger.warning("There is no checkpoint yet, so the run starts again from %s 0.", unit)
        else:
            info, failures = resume_point.checkpoint.info, self._failures
            status = info.status
            results = EvaluationResults(info.scores, resume_point.checkpoint.files.get(BEST_FILE))
            failures.restarts = max(failures.restarts, status.restarts)
            failures.generation = max(failures.generation, info.generation)
            failures.note_position(status.steps_sampled + status.updates)
            logger.warning("Going on from %s %s.", unit, f"{position_of(status):,}")
            if not (resume_point.inventories or self.plan.settings.on_policy):
                logger.warning("Replay was not saved, so it is refilled before any update.")
        self._resume_point = resume_point
        self._background.go_back_to(results)
        self._progress.go_back_to(status, wall_s)

    def execute(self) -> None:
        """Raises if the run fails. Either way the summary is written, and no role is left."""
        progress, callbacks, has_last_report = self._progress, self.callbacks, False
        settings = self.plan.settings
        if not progress.status.updates and (why := self.plan.why_no_update):
            logger.warning("%s", why)
        if self.plan.callbacks_with(ON_EVALUATION) and not settings.evaluation_interval:
            lacking = settings.axis.interval_key if settings.env.env else "an env"
            logger.warning("on_evaluation is never called without %s.", lacking)
        try:
            reason = self._train()
            self._directory.check_in_place()
            has_last_report = True
            progress.begin_report()
            callbacks.wait(self._interrupts)
            callbacks.dismiss()
            progress.finish_report()
            last, ended = progress.report, {"status": "finished", "stopped_by": reason}
            self.summary = summary = last | (ended if reason else {"status": "interrupted"})
            self._directory.write_summary(summary)
            for key in settings.env.info_keys:
                if last["episodes"] and last[f"info_{key}_mean"] is None:
                    logger.warning("info_keys: no episode's last info had %r.", key)
        except Exception as error:
            callbacks.dismiss()
            failure = self._explained(error)
            # A signal to the whole process group may take some roles down first.
            status = "interrupted" if self._interrupts.first else "failed"
            with contextlib.suppress(OSError):
                if not has_last_report:
                    progress.begin_report()
                progress.finish_report()
            self.summary = summary = progress.report | {"status": status, "error": str(failure)}
            with contextlib.suppress(OSError):
                self._directory.write_summary(summary)
            if not self._interrupts.first:
                raise failure from error.__cause__
        finally:
            last, in_place = progress.report, not self._directory.loss
            if last and in_place and (why := why_untrained(last, self.plan.settings)):
                logger.warning("%s", why)
            remember_code(self._directory, settings.flat())
            progress.sinks.close(self.summary.get("status", "failed"), self._interrupts)

    def _train(self) -> str | None:
        """The stop condition that was met, or None if the run was interrupted."""
        with contextlib.closing(self.control), contextlib.closing(self._launcher()) as launcher:
            if self.plan.awaits_spaces and not self._await_spaces():
                return self.control.stop_reason
            while True:
                # A new token each time keeps out any role of the last that could not be ended.
                credentials = Credentials(secrets.token_hex(32), self._tls)
                supervisor = self._supervisor(launcher, credentials)
                with contextlib.suppress(RestartNeededError):
                    if (peers := supervisor.start()) is None:
                        return None
                    self._attempt = Attempt(self._state, supervisor, peers, credentials)
                    return self._attempt.execute(self._resume_point)
                self._attempt = None
                launcher.end_all()
                self.go_back_to(find_resume_point(self._directory, self.plan.settings))

    def _supervisor(self, launcher: Launcher, credentials: Credentials) -> Supervisor:
        specs = role_specs(self.plan, credentials, self.control.workers)
        if self._resume_point is not None:
            specs = [replace(spec, generation=self._failures.next_generation()) for spec in specs]
        return Supervisor(launcher, specs, self._failures, self._interrupts, self._registry)

    def _await_spaces(self) -> bool:
        """Completes the plan with those of the first simulator. False if the run ends sooner."""

        def has_ended() -> bool:
            self._directory.check_in_place()
            if self.control.wanted():
                self.control.refuse("the run takes no change until a simulator has connected")
            return bool(self._interrupts.first or self.control.stop_reason)

        if plan := await_spaces(self.plan, self._registry, self.has_begun.set, has_ended):
            self.control.plan = plan
            self._background.follow(plan)
        return plan is not None

    def _show(self, report: Report) -> None:
        for listener in self.listeners:
            listener(report)

    def _launcher(self) -> Launcher:
        settings, log_path = self.plan.settings, self._directory.log_path
        if settings.launch.launcher == "local" and not settings.rollout.in_one_process:
            return LocalLauncher(log_path)
        close_prestarted_fork_server()
        if settings.launch.launcher == "ray":
            from paceline.launchers.ray.launcher import RayLauncher  # the others work without Ray

            return RayLauncher(self._directory, settings.launch)
        return ThreadLauncher(log_path)

    def _explained(self, error: Exception) -> Exception:
        """The error to raise in its place, if the directory or the disk is the real cause."""
        if isinstance(error, InputError | OSError) and (loss := self._directory.loss):
            return loss
        if isinstance(error, FileNotFoundError) and self._directory.contains(error.filename):
            return RunError(f"{error.filename} was removed while the run needed it")
        if isinstance(error, InputError):  # as from a damaged checkpoint, but the run had started
            return RunError(str(error))
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            return RunError(
                f"{self._directory.path} cannot be written to: {error.strerror}. Its checkpoints "
                "are unharmed; mend that, and carry on with `paceline resume`"
            )
        return error
