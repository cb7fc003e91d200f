"""The role that plays whole episodes during a run, outside the ledger and replay."""

import queue
import threading
from collections.abc import Mapping, Sequence

import grpc

from paceline_actors.evaluation.runner import Runner
from paceline_core.policy.files import split_policies
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.policy.weights import load_weights
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.roles.role import Peers
from paceline_core.rpc import transport as rpc
from paceline_core.rpc.transport import Credentials
from paceline_protos.v1 import evaluator_pb2 as pb
from paceline_protos.v1 import evaluator_pb2_grpc

_Answer = queue.SimpleQueue[pb.EvaluateResponse]


class Evaluator(evaluator_pb2_grpc.EvaluatorServiceServicer):
    """The role that plays the same episodes with each policy that the driver sends.

    Envs step on the role's own thread and not on gRPC's, since some simulators insist on that.
    """

    def __init__(
        self,
        runner: Runner,
        specs: Mapping[str, PolicySpec],
        seeds: Sequence[int],
        host: str,
        credentials: Credentials,
        heartbeat: Heartbeat,
    ) -> None:
        self._heartbeat = heartbeat
        self._runner = runner
        self._policies = {name: Policy(spec) for name, spec in specs.items()}
        self._seeds = seeds
        self._jobs: queue.SimpleQueue[tuple[bytes, _Answer] | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._server = rpc.Server(host, credentials, self._register)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        while job := self._jobs.get():
            weights, answer = job
            for name, own in split_policies(weights).items():
                load_weights(self._policies[name], own)
            episodes = self._runner.schedule(self._seeds)
            self._runner.play(self._policies, episodes, self._stopped.is_set)
            if not self._stopped.is_set():
                self._heartbeat.delivered()
                answer.put(pb.EvaluateResponse(episodes=episodes))

    def stop(self) -> None:
        self._stopped.set()
        self._jobs.put(None)

    def close(self) -> None:
        self._server.close()
        self._runner.close()

    def Evaluate(
        self, request: pb.EvaluateRequest, context: grpc.ServicerContext
    ) -> pb.EvaluateResponse:
        answer: _Answer = queue.SimpleQueue()
        # If the call ends first, this thread must not be left waiting.
        if context.add_callback(lambda: answer.put(pb.EvaluateResponse())):
            self._jobs.put((request.policy, answer))
            return answer.get()
        return pb.EvaluateResponse()

    def _register(self, server: grpc.Server) -> str:
        evaluator_pb2_grpc.add_EvaluatorServiceServicer_to_server(self, server)
        return str(pb.DESCRIPTOR.services_by_name["EvaluatorService"].full_name)
