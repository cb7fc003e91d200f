"""One run, as the driver sees it: from starting the roles to the summary."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator

import grpc

from paceline.callback_thread import CallbackThread
from paceline.evaluations import Evaluations
from paceline.fragment_log import LogWriter
from paceline.interrupts import Interrupts
from paceline.launchers.local import LocalLauncher
from paceline.launchers.protocol import Failed, Launcher
from paceline.launchers.threads import ThreadLauncher
from paceline.metrics import MetricsServer
from paceline.observers import Observers
from paceline.plan import Plan
from paceline.reports import Report, Reporter, Scores, status_at_start
from paceline.roles import role_specs
from paceline.run_directory import RunDirectory
from paceline.supervisor import Supervisor
from paceline_core.callbacks import ON_EPISODE_END, ON_REPORT
from paceline_core.errors import RunError
from paceline_core.learner_client import LearnerClient
from paceline_core.role import Peers
from paceline_core.rpc import DEADLINE_S
from paceline_core.settings.resolve import Settings
from paceline_protos.v1.learner_pb2 import Status

# The learner is asked for its status this often, within these bounds as the reports need it.
_POLL_BOUNDS_S = (0.01, 0.25)
_STATUS_DEADLINE_S = 2.0  # short, so that a silent learner does not hold up Ctrl-C
_HURRIED_DEADLINE_S = 20.0  # for what can be saved, when the run has failed or is interrupted
_CALLBACK_GRACE_S = 3.0  # for the calls that are left, when it is interrupted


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
        self._callbacks = CallbackThread(plan.callbacks_with(ON_EPISODE_END, ON_REPORT))
        self._observers: Observers | None = None
        self._evaluations: Evaluations | None = None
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
            self._await_callbacks(interrupts)
        except Exception as error:
            self._callbacks.dismiss()
            # A signal to the whole process group may take some roles down first.
            status = "interrupted" if interrupts.first else "failed"
            summary = self._summarise(last or self._report(), status=status, error=str(error))
            if interrupts.first:
                return summary
            raise
        self._callbacks.dismiss()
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
        with self._connected(peers, token) as learner:
            try:
                reason = self._follow(learner, supervisor, interrupts)
                try:
                    self._save(learner, DEADLINE_S if reason else _HURRIED_DEADLINE_S)
                except grpc.RpcError as error:
                    supervisor.blame(_lost("learner", "it gave no policy to save", error))
                while reason and not interrupts.first:
                    if self._helpers_done(supervisor):
                        return reason
                    supervisor.watch(_POLL_BOUNDS_S[0])
            except Exception:
                self._salvage(learner)
                raise
            self._complete_recording()
        return None

    @contextlib.contextmanager
    def _connected(self, peers: Peers, token: str) -> Iterator[LearnerClient]:
        plan, directory = self._plan, self._directory
        with contextlib.ExitStack() as stack:
            if plan.feeds_driver:
                log = None
                if plan.settings.observers.record_transitions:
                    with_values = plan.policy_spec.estimates_values
                    log = LogWriter(directory.fragments, plan.spaces, with_values)
                callbacks = self._callbacks if plan.callbacks_with(ON_EPISODE_END) else None
                self._observers = Observers(peers.shards, token, log, callbacks)
                stack.callback(self._observers.close)
            if peers.evaluator:
                self._evaluations = Evaluations(peers.learner, peers.evaluator, token, directory)
                stack.callback(self._evaluations.close)
            yield stack.enter_context(contextlib.closing(LearnerClient(peers.learner, token)))

    def _follow(
        self, learner: LearnerClient, supervisor: Supervisor, interrupts: Interrupts
    ) -> str | None:
        settings = self._plan.settings
        least, most = _POLL_BOUNDS_S
        poll_s = min(max(least, settings.report.min_time_s_per_iteration), most)
        unanswered = 0
        while not interrupts.first:
            supervisor.watch(poll_s)
            self._helpers_done(supervisor)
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
            # Reports must not pile up behind a slow callback.
            held = self._callbacks.busy and self._plan.callbacks_with(ON_REPORT)
            if not (unanswered or held) and self._reporter.is_due(self._status, self._wall_s):
                self._report()
        return None

    def _helpers_done(self, supervisor: Supervisor) -> bool:
        """Whether recording, callbacks and evaluation are up to date. Raises if one has failed."""
        try:
            observed = not self._observers or self._observers.caught_up(self._status.fragments)
            evaluated = not self._evaluations or self._evaluations.finished()
        except grpc.RpcError as error:
            supervisor.blame(_lost("a role", "it does not answer the driver", error))
        return self._callbacks.finished() and observed and evaluated

    def _await_callbacks(self, interrupts: Interrupts) -> None:
        deadline = time.monotonic() + _CALLBACK_GRACE_S
        while not self._callbacks.finished():
            if interrupts.first and time.monotonic() > deadline:
                raise RunError("a callback was still at work, so its last calls were not made")
            time.sleep(_POLL_BOUNDS_S[0])

    def _save(self, learner: LearnerClient, deadline_s: float) -> None:
        self._halted = True
        final = learner.halt(deadline_s)
        self._take_status(final.status)
        self._directory.write_policy(final.status.steps_sampled, final.policy)

    def _salvage(self, learner: LearnerClient) -> None:
        """Keeps what it can of a failed run, and lets no further failure hide the cause."""
        self._callbacks.dismiss()
        if not self._halted:
            with contextlib.suppress(grpc.RpcError, OSError):
                self._take_status(learner.status(_HURRIED_DEADLINE_S))
                self._save(learner, _HURRIED_DEADLINE_S)
        with contextlib.suppress(RunError):
            self._complete_recording()

    def _complete_recording(self) -> None:
        if self._observers is None:
            return
        self._observers.hurry()
        deadline = time.monotonic() + _HURRIED_DEADLINE_S
        with contextlib.suppress(grpc.RpcError):
            while time.monotonic() < deadline:
                if self._observers.caught_up(self._status.fragments):
                    return
                time.sleep(_POLL_BOUNDS_S[0])
        raise RunError("a shard did not hand over its last fragments")

    def _take_status(self, status: Status) -> None:
        self._status = status
        self._metrics.show(status, self._scores)
        if self._began is not None:
            self._wall_s = time.monotonic() - self._began

    @property
    def _scores(self) -> Scores:
        return self._evaluations.scores if self._evaluations else Scores()

    def _report(self) -> Report:
        report = self._reporter.report(self._status, self._scores, self._wall_s)
        self._directory.append_report(report)
        self._show(report)
        self._callbacks.submit(ON_REPORT, report)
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
