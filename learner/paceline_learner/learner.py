"""The learner role: serve the ledger, and run the updates that it allows."""

import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from paceline_core.data.moments import Moments
from paceline_core.data.returns import ReturnSizes
from paceline_core.data.state import LEARNER_FILE, POLICY_FILE, REPLAY_FILE, pack, unpack
from paceline_core.errors import DivergedError, RunError
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.roles.role import Peers
from paceline_core.rpc.transport import Credentials
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.resolved import Settings, with_live_values
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm, convolve_in_bf16
from paceline_learner.algorithms.protocol import RoundAlgorithm
from paceline_learner.off_policy.loop import ReplayLoop
from paceline_learner.off_policy.sampling import GoalEnv
from paceline_learner.on_policy.loop import RoundLoop
from paceline_learner.pacing.ledger import Ledger, Terms
from paceline_learner.pacing.offline import OfflineLedger
from paceline_learner.pacing.pacer import Pacer, running_future
from paceline_learner.pacing.stats import Stats
from paceline_learner.service import LearnerService, Server, WorkerConfig, exploration_for
from paceline_learner.trainer import Snapshot, Trainer
from paceline_learner.training.capture import captured_in
from paceline_learner.training.compiler import Compiler
from paceline_learner.training.devices import choose_device, prepare
from paceline_learner.training.threads import Threads
from paceline_protos.v1.learner_pb2 import JoinResponse, Status
from paceline_replay.client.shards import Shards


class Learner:
    """Wires the algorithm, its loop, the pacer and the service together, and saves their state."""

    def __init__(
        self,
        settings: Settings,
        spaces: Spaces,
        cores: int,
        host: str,
        credentials: Credentials,
        heartbeat: Heartbeat,
        goal_env: GoalEnv | None = None,
    ) -> None:
        self._goal_env = goal_env
        self._settings = settings
        self._meters = heartbeat.meters
        self._notices: list[str] = []
        self._device = device = choose_device(settings.compute.device, self._notices.append)
        prepare(device)
        threads = Threads(settings, cores, device)
        seed = derive_seed(settings.compute.seed, Stream.LEARNER)
        spec = settings.policy_spec(spaces)
        algorithm = build_algorithm(settings.training, spec, device, seed, settings.algorithm_class)
        if settings.compute.bf16_convolutions:
            convolve_in_bf16(algorithm)
        self._compiler = Compiler(
            captured_in(algorithm), settings, spec, device, self._notices.append
        )
        stats = _stats(settings, goal_env)
        ledger = (OfflineLedger if settings.dataset else Ledger)(_terms(settings))
        self._trainer = trainer = Trainer(
            algorithm, self._compiler, threads, stats, settings, heartbeat
        )
        self._pacer = pacer = Pacer(ledger, stats, trainer.publish, settings.stop.stop_return)
        trainer.pacer = pacer
        self._loop = (
            RoundLoop(algorithm, trainer, pacer, settings, device)
            if isinstance(algorithm, RoundAlgorithm)
            else ReplayLoop(algorithm, trainer, pacer, lambda: self._settings, device, goal_env)
        )
        self._credentials = credentials
        self._saves_replay = settings.saves_replay
        self._shards: Future[Shards] = Future()  # the driver's call may overtake `run`
        self._final_policy: Future[bytes] = running_future()
        self._stopped = threading.Event()
        self._worker_config = worker_config = WorkerConfig(
            JoinResponse(
                policy_spec=algorithm.policy.spec_json, context_steps=settings.context_steps
            ),
            lambda permit: exploration_for(self._settings, permit),
            json.dumps(settings.env.env_options),
        )
        service = LearnerService(
            pacer, worker_config, self._status, trainer.snapshots, self._final_policy, self
        )
        self._server = Server(service, host, credentials)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        self._shards.set_result(shards := Shards(peers.shards, self._credentials, self._meters))
        try:
            self._loop.run(shards)
            with self._trainer.updating():
                self._trainer.collect_results(wait=True)
                self._trainer.skips.check_whole_run()
        finally:
            # Also when a shard is lost: what was learned until then is still worth having.
            self._pacer.halt()
            self._compiler.close()
            self._hand_over_policy()
        self._stopped.wait()

    def stop(self) -> None:
        self._pacer.halt()
        self._trainer.is_stopped = True
        self._stopped.set()

    def close(self) -> None:
        self._trainer.snapshots.close(final=None)
        if not self._shards.cancel():
            self._shards.result().close()
        self._server.close()
        if self._goal_env:
            self._goal_env.close()

    def change(self, values: Mapping[str, Any]) -> int | None:
        settings = with_live_values(self._settings, values)
        if (step := self._pacer.change(_terms(settings))) is not None:
            self._settings = settings
            self._worker_config.env_options = json.dumps(settings.env.env_options)
        return step

    def policy(self) -> bytes:
        with self._trainer.paused():
            return self._trainer.dump()

    def checkpoint(self) -> tuple[Status, dict[str, bytes]]:
        """Makes a checkpoint's files, for the driver to write. Training waits only for the copy."""
        shards = self._shards.result()
        with self._trainer.paused(), self._pacer.paused() as pacing:
            state = {
                "books": pacing.state,
                "trainee": self._trainer.state(),
                "loop": self._loop.state(shards, pacing),
            }
            files = {POLICY_FILE: self._trainer.dump()}
            inventories = shards.inventories(pacing.rows_counted) if self._saves_replay else None
            status = self._with_training_figures(pacing.status)
        if inventories:
            files[REPLAY_FILE] = pack({"shards": inventories})
        return status, files | {LEARNER_FILE: pack(state)}

    def restore(self, data: bytes, shard_rows: Sequence[int], evaluations: int) -> None:
        state = unpack(data)
        self._trainer.restore(state["trainee"], evaluations)
        self._loop.restore(state["loop"])
        self._pacer.restore(state["books"], shard_rows)

    def take_warm_start(self, data: bytes, shard_rows: Sequence[int]) -> None:
        state = unpack(data)
        moments = state["policy"] and self._trainer.warm_start(state["policy"], state["others"])
        if of_dataset := Moments.from_state(state["moments"]):
            moments = moments.merged(of_dataset) if moments else of_dataset
        self._trainer.count_earlier_returns(ReturnSizes.from_state(state["returns"]))
        self._pacer.take_warm_start(state["fragments"], shard_rows, moments)

    def _hand_over_policy(self) -> None:
        if isinstance(failure := self._trainer.failure, DivergedError):
            self._final_policy.set_exception(failure)
            return
        try:
            policy = self._trainer.dump()
        except Exception as error:
            self._final_policy.set_exception(RunError(str(error)))
            raise
        final = Snapshot(step=self._pacer.position, policy=policy)
        self._trainer.snapshots.close(final)
        self._final_policy.set_result(policy)

    def _status(self) -> Status:
        status = self._with_training_figures(self._pacer.status())
        status.notices.extend(self._notices)
        return status

    def _with_training_figures(self, status: Status) -> Status:
        status.evaluations_skipped = self._trainer.snapshots.skipped
        status.updates_not_finite = self._trainer.skips.total
        status.losses.update(self._trainer.figures())
        if exploration := self._settings.training.exploration:
            status.losses[exploration.key] = exploration.level.at(status.steps_sampled)
        self._loop.describe(status)
        status.device, status.compiled = str(self._device), self._compiler.compiled
        if self._device.type == "cuda":
            status.gpu_memory_bytes = torch.cuda.memory_reserved(self._device)
        return status


def _terms(settings: Settings) -> Terms:
    intensity = settings.intensity
    return Terms(
        intensity=int(intensity) if intensity and intensity.denominator == 1 else intensity,
        batch_rows=settings.pacing.update_rows,
        fragment_steps=settings.rollout.steps_per_fragment,
        warmup_steps=settings.pacing.warmup_steps,
        lead_steps=settings.lead_steps,
        total_steps=settings.stop.total_steps,
        round_steps=settings.pacing.train_batch_size if settings.on_policy else None,
        workers_in_turn=settings.rollout.worker_count if settings.compute.reproducible else None,
        total_updates=settings.total if settings.dataset else None,
    )


def _stats(settings: Settings, goal_env: GoalEnv | None) -> Stats:
    window = settings.stop.metrics_num_episodes_for_smoothing
    workers, capacities = settings.rollout.worker_count, settings.shard_capacities
    discounted = settings.training.running_returns()
    if discounted and goal_env:
        discounted.largest_expected = abs(goal_env.return_at_goal(settings.training.gamma))
    return Stats(workers, capacities, window, settings.env.info_keys, discounted)
