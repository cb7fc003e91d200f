"""The learner's gRPC service. It shares the training thread's GIL, so handlers do very little."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import grpc

from paceline_core.errors import RunError
from paceline_core.rpc import transport as rpc
from paceline_core.rpc.async_server import Context, result_of
from paceline_core.settings.resolved import Settings
from paceline_learner.pacing.ledger import Permit, ReplacedError
from paceline_learner.pacing.pacer import Pacer
from paceline_learner.serving.relays import Exchanges, Relays, WorkerConfig, ask
from paceline_learner.snapshots import Snapshots
from paceline_protos.v1 import learner_pb2 as pb
from paceline_protos.v1 import learner_pb2_grpc

# A receipt that waits holds a thread of its shard's, which the fragment before it may need.
_EARLY_WAIT_S = 0.5
_STEPS_ON_A_RUNG = 500  # of each env
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # whose multiples spread most evenly
# Ctrl-Z stops the driver alone, and the run's clock with it. It asks for the status far more often.
_DRIVER_SILENCE_S = 1.5


class DriverCommands(Protocol):
    """What the driver may ask of the `Learner`. All but `change` run on a thread of their own."""

    def change(self, values: Mapping[str, Any]) -> int | None:
        """Changes live settings. Returns what `Pacer.change` does."""

    def policy(self) -> bytes:
        """The policy as it is now. May raise `RunError`."""

    def checkpoint(self) -> tuple[pb.Status, dict[str, bytes]]:
        """The status at the checkpoint, and its files by name. May raise `RunError`."""

    def restore(self, data: bytes, shard_rows: Sequence[int], evaluations: int) -> None: ...

    def take_warm_start(self, data: bytes, shard_rows: Sequence[int]) -> None: ...


class LearnerService(learner_pb2_grpc.LearnerServiceServicer):
    """Answers the workers, the shards and the driver."""

    def __init__(
        self,
        pacer: Pacer,
        worker_config: WorkerConfig,
        status: Callable[[], pb.Status],
        snapshots: Snapshots,
        final_policy: Future[bytes],
        commands: DriverCommands,
    ) -> None:
        self._commands = commands
        self._pacer = pacer
        self._worker_config = worker_config
        self._relays = Relays(pacer, worker_config)
        self._status = status
        self._snapshots = snapshots
        self._final_policy = final_policy
        self._polled = asyncio.Event()

    async def Join(self, request: pb.JoinRequest, context: Context) -> pb.JoinResponse:
        try:
            self._pacer.join(request.worker.index, request.worker.generation)
        except ReplacedError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return self._worker_config.welcome

    async def AcquirePermit(  # type: ignore[override]
        self, requests: AsyncIterator[pb.AcquirePermitRequest], context: Context
    ) -> None:
        async for request in requests:
            # gRPC would keep a yielded answer until the next, so weights for every worker.
            await context.write(await self._permit(request, context))

    async def Settle(
        self, requests: AsyncIterator[pb.SettleRequest], context: Context
    ) -> AsyncIterator[pb.SettleResponse]:
        async for request in requests:
            yield await self._verdict(request)

    async def Relay(  # type: ignore[override]
        self, requests: AsyncIterator[pb.RelayRequest], context: Context
    ) -> None:
        exchanges = Exchanges(self._pacer, self._relays)
        if (first := await anext(requests, None)) is None:
            return
        with self._relays.offered(first):
            await context.write(await exchanges.answer(first))
            async for request in requests:
                await context.write(await exchanges.answer(request))

    async def ReturnPermit(
        self, request: pb.ReturnPermitRequest, context: Context
    ) -> pb.ReturnPermitResponse:
        self._pacer.take_back(request.serial)
        return pb.ReturnPermitResponse()

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        self._pacer.expect_driver_within(_DRIVER_SILENCE_S)
        self._polled.set()
        return pb.GetStatusResponse(status=self._status())

    async def Change(self, request: pb.ChangeRequest, context: Context) -> pb.ChangeResponse:
        return pb.ChangeResponse(position=self._commands.change(json.loads(request.settings)))

    async def Dismiss(self, request: pb.DismissRequest, context: Context) -> pb.DismissResponse:
        self._pacer.dismiss(request.successor.index, request.successor.generation)
        return pb.DismissResponse()

    async def TakeSnapshot(
        self, request: pb.TakeSnapshotRequest, context: Context
    ) -> pb.TakeSnapshotResponse:
        return await result_of(self._snapshots.take())

    async def GetPolicy(
        self, request: pb.GetPolicyRequest, context: Context
    ) -> pb.GetPolicyResponse:
        try:
            policy = await asyncio.to_thread(self._commands.policy)
        except RunError as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))
        return pb.GetPolicyResponse(policy=policy)

    async def Halt(self, request: pb.HaltRequest, context: Context) -> pb.HaltResponse:
        self._pacer.halt()
        try:
            policy = await result_of(self._final_policy)
        except RunError as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))
        return pb.HaltResponse(status=self._status(), policy=policy)

    async def Checkpoint(
        self, request: pb.CheckpointRequest, context: Context
    ) -> AsyncIterator[pb.CheckpointResponse]:
        try:
            status, files = await asyncio.to_thread(self._commands.checkpoint)
        except RunError as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))
        except grpc.RpcError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"a shard is lost: {error.details()}")
        yield pb.CheckpointResponse(status=status)
        for name, data in files.items():
            for piece in rpc.pieces(data):
                yield pb.CheckpointResponse(file=name, data=piece)

    async def Restore(
        self, requests: AsyncIterator[pb.RestoreRequest], context: Context
    ) -> pb.RestoreResponse:
        first, *rest = [request async for request in requests]
        data = b"".join(request.data for request in rest)
        if first.warm_start:
            await asyncio.to_thread(self._commands.take_warm_start, data, first.shard_rows)
        else:
            await asyncio.to_thread(
                self._commands.restore, data, first.shard_rows, first.evaluations
            )
        return pb.RestoreResponse()

    def register(self, server: grpc.aio.Server) -> str:
        learner_pb2_grpc.add_LearnerServiceServicer_to_server(self, server)
        return str(pb.DESCRIPTOR.services_by_name["LearnerService"].full_name)

    async def _permit(
        self, request: pb.AcquirePermitRequest, context: Context
    ) -> pb.AcquirePermitResponse:
        if self._pacer.driver_is_late:
            self._polled.clear()
            await self._polled.wait()
        try:
            grant = await result_of(ask(self._pacer, request))
        except ReplacedError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        response, held = pb.AcquirePermitResponse(), request.weights_versions
        self._relays.write_permit(response, grant, request.opponents_made)
        for number, (_, weights) in enumerate(grant):
            if not held or held[number] != weights.version:
                response.policies[number].weights = await result_of(weights.data)
        return response

    async def _verdict(self, request: pb.SettleRequest) -> pb.SettleResponse:
        if not (coming := self._pacer.settle(request)).done():
            asyncio.get_running_loop().call_later(_EARLY_WAIT_S, self._pacer.withdraw, coming)
        verdict = await result_of(coming)
        verdict.relay_wanted = self._relays.are_wanted
        return verdict


def exploration_for(run: Settings, permit: Permit) -> pb.Exploration:
    """How the permit's worker explores.

    Levels follow the ladder of Ape-X (Horgan et al. 2018, arXiv:1803.00933), with a rung per env.
    """
    exploration, rollout = run.training.exploration, run.rollout
    uniform = permit.warming_up and not run.origin.init_from
    if uniform or exploration is None:
        return pb.Exploration(uniform=uniform)
    envs = rollout.num_envs_per_worker
    if rollout.autoscales:
        # However few are up, they must cover the ladder. So each spans it, at an offset that moves.
        rung = exploration.spread / envs
        turn = permit.unroll_id * rollout.rollout_fragment_length // _STEPS_ON_A_RUNG
        first = 1 + rung * ((permit.worker + turn) * _GOLDEN_RATIO % 1)
    else:
        rung = exploration.spread / max(1, rollout.worker_count * envs - 1)
        first = 1 + rung * permit.worker * envs
    return pb.Exploration(
        level=exploration.level.at(permit.first_step),
        first_exponent=first,
        last_exponent=first + rung * (envs - 1),
    )
