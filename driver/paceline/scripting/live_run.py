"""A run that trains in the background, as the script that started it sees it."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from paceline.datasets.progress import showing_progress
from paceline.results.inference import TrainedPolicy, load_policy
from paceline.runtime.control import BY_USER, RunEndedError
from paceline.runtime.starting import Prepared
from paceline.scripting.progress_bar import ProgressBar
from paceline.scripting.report_queue import ReportQueue
from paceline.system.run_thread import POLL_S, RunThread
from paceline_core.errors import InputError
from paceline_core.policy.files import split_policies
from paceline_core.policy.spec import PolicySpec

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class Result:
    """How a run has ended.

    Attributes:
        path: The run directory, as an absolute path. `load_policy`, `read_progress` and `resume`
            take it.
        summary: The contents of `summary.json`: the run's last report, with fields such as
            `steps_sampled` and `episode_return_mean`; its `status`; and for a finished run
            `stopped_by`, which is `user`, `callback`, or the setting that ended it.
    """

    path: Path
    summary: dict[str, Any]


class LiveRun:
    """A run that trains in the background. `start` makes one.

    Iterating over it gives each report once, in order, until the run ends. Training does not wait
    for the loop.

    Leaving its `with` block stops it, as `stop` does. An exception in the block interrupts it: the
    run makes a checkpoint and ends its roles, and the exception passes on.

    If the run fails, its `RunError` is raised once, by whatever first waits for its end.

    Attributes:
        path: The run directory, as an absolute path.
    """

    def __init__(self, prepared: Prepared, progress: bool = False) -> None:
        self.path = prepared.directory.path
        self._run = run = prepared.run  # None if it had already finished
        self._reports = ReportQueue()
        self._summary: dict[str, Any] = {}
        self._error: BaseException | None = None
        self._end_was_seen = False
        if run:
            run.listeners.append(self._reports.put)
        if run and progress:
            bar = prepared.resources.enter_context(contextlib.closing(ProgressBar()))
            run.listeners.append(bar.show)
        self._thread = RunThread(lambda: self._work(prepared, progress), prepared.interrupts)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end_was_seen = True
        try:
            if error is None:
                self.stop()
        finally:
            if not self._thread.ended.is_set():
                self._thread.interrupt()
            self._thread.wait()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        if (report := self._reports.get(POLL_S)) is not None:
            return report
        self.wait()
        raise StopIteration

    def policy(self, policy: str | int | None = None) -> TrainedPolicy:
        """A copy of the policy, with the weights as they are now; after the end, the final ones.

        Training pauses only while the learner copies them.

        Args:
            policy: In a multi-agent run with several policies, the name of one, or of an agent.
        """
        while run := self._run:
            has_ended = self._thread.ended.is_set()
            if weights := run.current_policy():
                return _policy_of(run.plan.policy_specs, weights, policy)
            if has_ended:
                break
            self._thread.ended.wait(POLL_S)  # the roles are restarting
        if not self._in_callback:  # which would take the run's error from the script
            self._join()
        return load_policy(self.path, policy=policy)

    def set(self, **settings: Any) -> None:
        """Changes settings as `paceline set` does, all or none, and waits until they are in force.

        Training may have ended while a loop is still at its last reports. A change is then left
        out, with a warning.

        Args:
            **settings: Any of `training_intensity`, `num_workers`, `max_workers`, `total_steps` and
                `env_options`. For an offline run, `total_updates` and `env_options`.

        Raises:
            InputError: A setting is wrong or cannot change, or the run is known to have ended.
        """
        if self._run is None or self._end_was_seen:
            raise InputError(f"{self.path}: the run is not live; give these to `paceline.resume`")
        try:
            self._run.control.change(settings, wait=not self._in_callback)
        except RunEndedError:
            logger.warning("Not changing %s, since training has ended.", ", ".join(settings))

    def stop(self) -> None:
        """Finishes the run now, with a checkpoint and any last evaluation, and waits for that.

        Its summary then has the `status` "finished", and `stopped_by` "user" unless it had already
        ended. A loop over the run goes on to its last report.
        """
        if self._run:
            self._run.control.stop(BY_USER)
        if not self._in_callback:
            self._join()

    def wait(self) -> Result:
        """Waits until the run ends, and returns its result.

        Raises:
            RunError: The run has failed.
        """
        if self._in_callback:
            raise InputError("a callback cannot wait for its run, which waits for the callback")
        self._join()
        self._end_was_seen = True
        return Result(self.path, self._summary)

    @property
    def result(self) -> Result:
        """The run directory and the run's summary. While the run is live, this waits as `wait`."""
        return self.wait()

    def _await_training(self) -> None:
        """Waits until the roles are at work. If they never are, raises the reason."""
        while self._run and not self._run.has_begun.wait(POLL_S):
            if self._thread.ended.is_set():
                break
        if not (self._run and self._run.has_begun.is_set()):
            self._join()

    @property
    def _in_callback(self) -> bool:
        """The run waits for its callbacks, so they must not wait for it."""
        return self._run is not None and self._run.callbacks.is_calling

    def _join(self) -> None:
        self._thread.wait()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _work(self, prepared: Prepared, progress: bool) -> None:
        with contextlib.closing(self._reports), showing_progress(progress):
            try:
                prepared.execute()
            except BaseException as error:
                self._error = error
            self._summary = prepared.summary


def _policy_of(specs: Mapping[str, PolicySpec], weights: bytes, wanted: object) -> TrainedPolicy:
    from paceline_core.policy.policy import Policy
    from paceline_core.policy.weights import chosen_policy, load_weights

    name = chosen_policy(specs, None if wanted is None else str(wanted))
    load_weights(policy := Policy(specs[name]), split_policies(weights)[name])
    return TrainedPolicy(policy)
