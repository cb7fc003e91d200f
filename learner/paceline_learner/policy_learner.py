"""One policy's part of the learner: its algorithm, its ledger and its training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from paceline_core.data.moments import Moments
from paceline_core.data.returns import ReturnSizes
from paceline_core.data.state import State
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.resolved import Settings
from paceline_core.settings.values import is_code_name
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm, convolve_in_bf16, share_batches
from paceline_learner.algorithms.protocol import Algorithm, RoundAlgorithm
from paceline_learner.off_policy.loop import ReplayLoop
from paceline_learner.off_policy.sampling import GoalEnv
from paceline_learner.on_policy.loop import RoundLoop
from paceline_learner.pacing.ledger import Ledger, Terms
from paceline_learner.pacing.offline import OfflineLedger
from paceline_learner.pacing.pacer import Account, Pacer, PacerState
from paceline_learner.pacing.policy_pacer import PolicyPacer
from paceline_learner.pacing.stats import Stats
from paceline_learner.parallel.group import Group
from paceline_learner.parallel.orders import Followers, Orders
from paceline_learner.parallel.share import ALONE, PartialShare, Share
from paceline_learner.trainer import Trainer, UpdateLock
from paceline_learner.training.capture.captured import captured_in
from paceline_learner.training.capture.compiler import Compiler
from paceline_learner.training.saving import state_of
from paceline_learner.training.threads import Threads
from paceline_protos.v1.learner_pb2 import Status
from paceline_replay.client.shards import Shards


@dataclass(frozen=True)
class Shared:
    """What all policies of a learner have in common."""

    device: torch.device
    cores: int
    agents: int  # of all together; 0 in a single-agent run
    lock: UpdateLock
    snapshot_before: Callable[[int], None]
    notify: Callable[[str], None]
    goal_env: GoalEnv | None
    compilers: list[Compiler]
    followers: Followers


class PolicyLearner:
    """Trains one policy, as if its agents were the envs of a single-agent run."""

    def __init__(self, run: Settings, number: int, spaces: Spaces, shared: Shared) -> None:
        self.settings = settings = run.of_policy(number, spaces)
        self._number = number
        self._spaces = spaces
        self._shared = shared
        self.threads = threads = Threads(settings, shared.cores, shared.device)
        algorithm, share, compiler = build_replica(
            settings, spaces, shared.followers.group, shared.notify, shared.compilers
        )
        self.algorithm, self.compiler = algorithm, compiler
        lock, orders = shared.lock, Orders(shared.followers, number)
        stats = _stats(settings, len(spaces.agents), shared.goal_env)
        self.trainer = Trainer(
            algorithm,
            compiler,
            threads,
            stats,
            settings,
            lock,
            shared.snapshot_before,
            share,
            orders,
        )
        ledger = (OfflineLedger if settings.dataset else Ledger)(self.terms(run))
        self.account = Account(ledger, stats, self.trainer.publish)

    def connect(self, pacer: Pacer) -> None:
        """Call this before all else. A pacer needs the accounts of all policies."""
        algorithm, trainer, settings = self.algorithm, self.trainer, self.settings
        device, goal_env = self._shared.device, self._shared.goal_env
        self._pacer = pacer
        trainer.pacer = own = PolicyPacer(pacer, self.account, in_order=settings.must_repeat)
        self.loop = (
            RoundLoop(algorithm, trainer, own, settings, device)
            if isinstance(algorithm, RoundAlgorithm)
            else ReplayLoop(algorithm, trainer, own, lambda: self.settings, device, goal_env)
        )

    def train(self, shards: Shards) -> None:
        """Returns once the run has ended. If it fails, it ends the other policies' training too."""
        try:
            with self.trainer.updating():  # the others have had no checkpoint or warm start
                self.trainer.orders.take_state(partial(state_of, self.algorithm))
            self.loop.run(shards)
            with self.trainer.updating():
                self.trainer.collect_results(wait=True)
                self.trainer.skips.check_whole_run()
        finally:
            self._pacer.halt()

    def terms(self, run: Settings) -> Terms:
        settings = run.of_policy(self._number, self._spaces)
        intensity, other_agents = settings.intensity, self._shared.agents - len(self._spaces.agents)
        in_turn = settings.rollout.worker_count if settings.compute.reproducible else None
        return Terms(
            intensity=int(intensity) if intensity and intensity.denominator == 1 else intensity,
            batch_rows=settings.pacing.update_rows,
            fragment_steps=settings.rollout.steps_per_fragment,
            warmup_steps=settings.pacing.warmup_steps,
            lead_steps=settings.lead_steps,
            lead_steps_per_worker=settings.lead_steps_per_worker,
            total_steps=settings.stop.total_steps,
            round_steps=settings.pacing.train_batch_size if settings.on_policy else None,
            workers_in_turn=in_turn,
            total_updates=settings.total if settings.dataset else None,
            fragment_steps_of_others=other_agents * run.rollout.steps_per_fragment,
        )

    def follow(self, run: Settings) -> None:
        self.settings = run.of_policy(self._number, self._spaces)

    def describe(self, status: Status, run_steps: int) -> Status:
        """Adds what training knows to the pacer's `status`."""
        status.updates_not_finite = self.trainer.skips.total
        status.losses.update(self.trainer.figures())
        if exploration := self.settings.training.exploration:
            status.losses[exploration.key] = exploration.level.at(run_steps)
        self.loop.describe(status, run_steps)
        status.compiled = self.compiler.compiled
        return status

    def state(self, shards: Shards, pacing: PacerState) -> State:
        return {
            "books": pacing.state,
            "trainee": self.trainer.state(),
            "loop": self.loop.state(shards, pacing),
        }

    def restore(self, state: State) -> None:
        """All but the ledger and the stats, which the pacer restores for all policies at once."""
        self.trainer.restore(state["trainee"])
        self.loop.restore(state["loop"])

    def take_warm_start(self, state: State, shard_rows: Sequence[int]) -> None:
        moments = state["policy"] and self.trainer.warm_start(state["policy"], state["others"])
        if of_dataset := Moments.from_state(state["moments"]):
            moments = moments.merged(of_dataset) if moments else of_dataset
        self.trainer.count_earlier_returns(ReturnSizes.from_state(state["returns"]))
        self._pacer.take_warm_start(self.account, state["fragments"], shard_rows, moments)


def build_replica(
    settings: Settings,
    spaces: Spaces,
    group: Group,
    notify: Callable[[str], None],
    compilers: list[Compiler],
) -> tuple[Algorithm | RoundAlgorithm, Share, Compiler]:
    """What every learner has of a policy. `compilers` are those of all policies, and gain one."""
    seed, spec = derive_seed(settings.compute.seed, Stream.LEARNER), settings.policy_spec(spaces)
    own_class, device, share = settings.algorithm_class, group.device, ALONE
    algorithm = build_algorithm(settings.training, spec, device, seed, own_class)
    if settings.compute.bf16_convolutions:
        convolve_in_bf16(algorithm)
    if group.size > 1:
        unit = settings.sequences[0] if settings.sequences else 1
        own_code = bool(own_class) or is_code_name(settings.training.encoder)
        share = PartialShare(group, settings.pacing.update_rows, unit, own_code)
        share_batches(algorithm, share)
    functions = captured_in(algorithm)
    compilers.append(Compiler(functions, settings, spec, device, notify, compilers, share))
    return algorithm, share, compilers[-1]


def _stats(settings: Settings, agents: int, goal_env: GoalEnv | None) -> Stats:
    window = settings.stop.metrics_num_episodes_for_smoothing
    workers, capacities = settings.rollout.worker_count, settings.shard_capacities
    discounted = settings.training.running_returns()
    if discounted and goal_env:
        discounted.largest_expected = abs(goal_env.return_at_goal(settings.training.gamma))
    keys, self_play = settings.env.info_keys, settings.agents.self_play
    return Stats(workers, capacities, window, keys, discounted, agents or 1, self_play)
