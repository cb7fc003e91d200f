"""Everything that comes before a run's roles start: its plan, its directory and its metrics."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from paceline.launchers.requirements import faults_before_start, machine_faults
from paceline.metrics.server import MetricsServer
from paceline.metrics.sinks import Sinks
from paceline.planning.code.location import (
    changed_code_faults,
    preserving_cwd,
    save_code_location,
    using_code_of,
)
from paceline.planning.own_code import refuse_unfit_checkpoint
from paceline.planning.plan import Plan
from paceline.planning.planner import Check, plan_from
from paceline.planning.preflight import unused_changes
from paceline.planning.resuming import resumed_settings, zero_lr_fault
from paceline.runtime.control import BY_CALLBACK, BY_USER
from paceline.runtime.run import Run
from paceline.runtime.simulators import endpoint_faults, see_off, with_endpoint
from paceline.storage.changes import RESUME, changes_between, with_live_changes
from paceline.storage.checkpoints import CheckpointInfo
from paceline.storage.config import settings_from
from paceline.storage.reports import Report, position_of
from paceline.storage.rewind import find_resume_point
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline.system.forks import (
    ForkServer,
    adopted_fork_server,
    prestarted_fork_server,
    take_prestarted_fork_server,
)
from paceline.system.interrupts import Interrupts, caught_interrupts
from paceline_core.errors import InputError, fault
from paceline_core.settings.resolved import Settings, live_values
from paceline_core.spaces.agents import Agents
from paceline_core.spaces.codec import Spaces

logger = logging.getLogger("paceline")


@dataclass
class Prepared:
    """A run that is ready to be executed, on any thread. Until then it holds its directory."""

    directory: RunDirectory
    run: Run | None  # None if it has already finished, and is left as it is
    interrupts: Interrupts = field(default_factory=Interrupts)
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    fork_server: ForkServer | None = None
    summary: Report = field(default_factory=dict)  # once it has ended, in whatever way

    def execute(self) -> None:
        with self.resources, adopted_fork_server(self.fork_server):
            if self.run:
                try:
                    self.run.execute()
                finally:
                    self.summary = self.run.summary
                    see_off(self.run.plan, self.summary)


def prepare(read: Callable[[int | None], Settings], out: PathLike | None, resume: bool) -> Prepared:
    """Prepares the run of `train`. `read` is given the seed to use if the settings name none."""
    if resume and out is None:
        raise InputError("--resume needs --out, to know which run to carry on")
    if resume and out is not None and (directory := RunDirectory(out)).holds_a_run:
        given: dict[str, Any] = {}

        def repeated(saved: Settings) -> Settings:
            given.update(live_values(command := read(saved.compute.seed)))
            if faults := list(changed_code_faults(directory, command.flat())):
                raise InputError(*faults)
            return with_live_changes(command, saved, directory.read_command())

        return _continue(directory, repeated, lambda: directory.write_command(given))
    with contextlib.ExitStack() as stack:
        plan, fork_server = _planned(lambda: read(None), faults_before_start, stack)
        with caught_interrupts() as interrupts:
            metrics = MetricsServer(plan.settings, plan.agents)
            stack.callback(metrics.close)
            directory = stack.enter_context(RunDirectory.created(out, plan.settings))
            directory.write_command(live_values(plan.settings))
            save_code_location(directory, plan.settings.flat())
            run = Run(with_endpoint(plan, directory), directory, metrics, interrupts)
        return Prepared(directory, run, interrupts, stack.pop_all(), fork_server)


@contextlib.contextmanager
def prepared_resume(
    run: PathLike, overrides: Mapping[str, Any], faults: Sequence[str] = ()
) -> Iterator[Prepared]:
    """Prepares the run of `resume`, which must end within the block.

    `faults` are those that were found in reading the overrides.
    """
    directory = RunDirectory(run)
    config = directory.read_config()
    if overrides.get("launcher") == "local":
        config.pop("ray_address", None)
    with using_code_of(directory, config, overrides) as changes:
        yield _continue(
            directory, lambda _: settings_from(config, changes, faults=faults), by_resume=True
        )


def _continue(
    directory: RunDirectory,
    read: Callable[[Settings], Settings],
    on_prepared: Callable[[], None] = lambda: None,
    by_resume: bool = False,
) -> Prepared:
    """`read` is given the saved settings. `by_resume`, it may say where the run's code is now."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(directory.locked())
        saved, summary = directory.read_settings(), directory.read_summary()
        wanted = partial(resumed_settings, saved, lambda: read(saved), by_resume)
        # A job that is started again must not undo a callback's verdict.
        stopped_by = summary.get("stopped_by")
        cut_short = stopped_by == BY_USER or (stopped_by == BY_CALLBACK and by_resume)
        # Before the plan, since doing nothing needs no env, memory or device.
        with contextlib.suppress(InputError):  # which the plan raises again, with its own faults
            finished = summary.get("status") == "finished" and not cut_short
            if finished and wanted().stop == saved.stop:
                _leave_finished(directory, wanted())
                return Prepared(directory, None, summary=summary)
        plan, fork_server = _planned(
            wanted,
            lambda new, plan: machine_faults(new, plan) + unused_changes(saved, plan),
            stack,
            directory,
        )
        resume_point = find_resume_point(directory, plan.settings)
        info = resume_point.checkpoint.info if resume_point else None
        plan = _plan_for_checkpoint(info, plan) if info else plan
        if resume_point:
            refuse_unfit_checkpoint(plan, resume_point.checkpoint)
        with caught_interrupts() as interrupts:
            metrics = MetricsServer(plan.settings, plan.agents)
            stack.callback(metrics.close)
            run = Run(with_endpoint(plan, directory), directory, metrics, interrupts)
            try:
                run.go_back_to(resume_point)
                directory.prepare(plan.settings)
                save_code_location(directory, plan.settings.flat())
                step = position_of(info.status) if info else 0
                directory.append_changes(changes_between(saved, plan.settings, step, RESUME))
                on_prepared()
            except OSError as error:
                problem = f"cannot be written to: {error.strerror}"
                raise InputError(f"{directory.path}: {problem}") from error
        return Prepared(directory, run, interrupts, stack.pop_all(), fork_server)


def _planned(
    read: Callable[[], Settings],
    check: Check,
    resources: contextlib.ExitStack,
    run: RunDirectory | None = None,
) -> tuple[Plan, ForkServer | None]:
    """The plan, and the fork server that tried its env, which is to serve the roles too."""
    with preserving_cwd(), contextlib.ExitStack() as stack:

        def read_ahead() -> Settings:
            if not (settings := read()).rollout.in_one_process:
                stack.enter_context(prestarted_fork_server())
            return settings

        plan = plan_from(
            read_ahead, lambda new, its: check(new, its) + endpoint_faults(new), run=run
        )
        if fork_server := take_prestarted_fork_server():
            resources.callback(fork_server.close)
        return plan, fork_server


def _plan_for_checkpoint(info: CheckpointInfo, plan: Plan) -> Plan:
    """The plan, with the spaces that the run began with, whatever the env's bounds are now.

    Its policies keep their order too, whichever the settings name them in.
    """
    spaces = Spaces.model_validate_json(info.spaces)
    agents = Agents.model_validate_json(info.agents) if info.agents else None
    if change := plan.env.why_incompatible(agents or spaces) or _regrouping(agents, plan.agents):
        problem = f"its {'agents or ' * bool(agents)}spaces are not those of the run: {change}"
        raise InputError(fault("env", plan.settings.env.env, problem))
    if idle := zero_lr_fault(plan.settings, position_of(info.status)):
        raise InputError(idle)
    if plan.env.masks_by_method and not spaces.mask_source:
        logger.warning("This run began without the env's action_masks(); a new one obeys them.")
    return replace(plan, spaces=spaces, agents=agents)


def _regrouping(saved: Agents | None, wanted: Agents | None) -> str | None:
    """What has changed though each agent still fits its policy."""
    if not (saved and wanted):
        return None
    if wanted.policy_of != saved.policy_of:
        return "they would have other policies"
    if (read := wanted.critic_reads) != saved.critic_reads:
        return f"the critic read {saved.critic_reads}, and would now read {read}"
    return None


def _leave_finished(directory: RunDirectory, wanted: Settings) -> None:
    logger.warning("The run has already finished. To train on, change when it stops.")
    Sinks(directory).complete(wanted)
