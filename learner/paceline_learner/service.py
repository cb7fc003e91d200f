"""The learner's gRPC service. It shares the training thread's GIL, so handlers do very little."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import grpc

from paceline_core.errors import RunError
from paceline_core.rpc import transport as rpc
from paceline_core.rpc.transport import Credentials
from paceline_core.settings.resolved import Settings
from paceline_learner.pacing.ledger import Permit, ReplacedError
from paceline_learner.pacing.pacer import Pacer
from paceline_learner.snapshots import Snapshots
from paceline_protos.v1 import learner_pb2 as pb
from paceline_protos.v1 import learner_pb2_grpc

T = TypeVar("T")
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# A receipt that waits holds a thread of its shard's, which the fragment before it may need.
_EARLY_WAIT_S = 0.5
# Ctrl-Z stops the driver alone, and the run's clock with it. It asks for the status far more often.
_DRIVER_SILENCE_S = 1.5


@dataclass
class WorkerConfig:
    """All that workers are told of the algorithm, and of the settings that may change."""

    welcome: pb.JoinResponse
    exploration: Callable[[int, Permit], pb.Exploration]  # given a policy's number
    opponents: Callable[[int], tuple[int, Sequence[bytes]]] = lambda _: (0, ())  # as `Pool` gives
    env_options: str = "{}"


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
        return await _result(self._snapshots.take())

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
            policy = await _result(self._final_policy)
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

    async def _permit(
        self, request: pb.AcquirePermitRequest, context: Context
    ) -> pb.AcquirePermitResponse:
        if self._pacer.driver_is_late:
            self._polled.clear()
            await self._polled.wait()
        try:
            worker = request.worker
            grant = await _result(self._pacer.request_permit(worker.index, worker.generation))
        except ReplacedError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        if not grant:
            return pb.AcquirePermitResponse(training_ended=True)
        config, held, permit = self._worker_config, request.weights_versions, grant[0][0]
        opponents_made, new_opponents = config.opponents(request.opponents_made)
        response = pb.AcquirePermitResponse(
            serial=permit.serial,
            unroll_id=permit.unroll_id,
            env_options=config.env_options,
            opponents_made=opponents_made,
            new_opponents=new_opponents,
        )
        for number, (own, weights) in enumerate(grant):
            is_held = held and held[number] == weights.version
            response.policies.add(
                exploration=config.exploration(number, own),
                weights_version=weights.version,
                weights=b"" if is_held else await _result(weights.data),
            )
        return response

    async def _verdict(self, request: pb.SettleRequest) -> pb.SettleResponse:
        if not (verdict := self._pacer.settle(request)).done():
            asyncio.get_running_loop().call_later(_EARLY_WAIT_S, self._pacer.withdraw, verdict)
        return await _result(verdict)


async def _result(future: Future[T]) -> T:
    # Most are done at once, and wrapping one costs a trip through the event loop.
    return future.result() if future.done() else await asyncio.wrap_future(future)


class Server:
    """Serves the learner from one event loop on one thread, however many workers wait."""

    def __init__(self, service: LearnerService, host: str, credentials: Credentials) -> None:
        self._service = service
        self._closing: Future[None] = Future()
        bound: Future[str] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(host, credentials, bound)),
            name="grpc",
            daemon=True,
        )
        self._thread.start()
        self.address = bound.result()

    def close(self) -> None:
        self._closing.set_result(None)
        self._thread.join()

    async def _serve(self, host: str, credentials: Credentials, bound: Future[str]) -> None:
        try:
            server, address = await rpc.serve_async(host, credentials, self._register)
        except Exception as error:
            bound.set_exception(error)
            return
        bound.set_result(address)
        await asyncio.wrap_future(self._closing)
        await server.stop(rpc.CLOSE_GRACE_S)
        # Calls that were cut off end by themselves; cancelled, each would print a traceback.
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(calls, timeout=rpc.CLOSE_GRACE_S)

    def _register(self, server: grpc.aio.Server) -> str:
        learner_pb2_grpc.add_LearnerServiceServicer_to_server(self._service, server)
        return str(pb.DESCRIPTOR.services_by_name["LearnerService"].full_name)


def exploration_for(run: Settings, permit: Permit) -> pb.Exploration:
    """How the permit's worker explores.

    Levels follow the ladder of Ape-X (Horgan et al. 2018, arXiv:1803.00933), with a rung per env.
    """
    exploration, rollout = run.training.exploration, run.rollout
    uniform = permit.warming_up and not run.origin.init_from
    if uniform or exploration is None:
        return pb.Exploration(uniform=uniform)
    envs = rollout.num_envs_per_worker
    rung = exploration.spread / max(1, rollout.worker_count * envs - 1)
    first = 1 + rung * permit.worker * envs
    return pb.Exploration(
        level=exploration.level.at(permit.first_step),
        first_exponent=first,
        last_exponent=first + rung * (envs - 1),
    )
