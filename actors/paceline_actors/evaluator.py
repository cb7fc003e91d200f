"""The evaluator role: plays the same greedy episodes with each policy that the driver brings."""

import queue
import threading
from collections.abc import Sequence

import grpc

from paceline_actors.evaluation import Arena
from paceline_core import rpc
from paceline_core.access import Access
from paceline_core.policy import Policy
from paceline_core.policy_spec import PolicySpec
from paceline_core.pulse import Pulse
from paceline_core.role import Peers
from paceline_core.weights import load_weights
from paceline_protos.v1 import evaluator_pb2 as pb
from paceline_protos.v1 import evaluator_pb2_grpc

_Answer = queue.SimpleQueue[pb.EvaluateResponse]


class Evaluator(evaluator_pb2_grpc.EvaluatorServiceServicer):
    """Envs step on the role's own thread, which some simulators insist on."""

    def __init__(
        self,
        arena: Arena,
        spec: PolicySpec,
        seeds: Sequence[int],
        host: str,
        access: Access,
        pulse: Pulse,
    ) -> None:
        self._pulse = pulse
        self._arena = arena
        self._policy = Policy(spec)
        self._seeds = seeds
        self._jobs: queue.SimpleQueue[tuple[bytes, _Answer] | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._server = rpc.Server(host, access, self._register)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        while job := self._jobs.get():
            weights, answer = job
            load_weights(self._policy, weights)
            episodes = self._arena.play(self._policy, self._seeds, self._stopped.is_set)
            if not self._stopped.is_set():
                response = pb.EvaluateResponse(
                    returns=[episode.total_reward for episode in episodes],
                    lengths=[episode.length for episode in episodes],
                    episodes_capped=sum(episode.capped for episode in episodes),
                    infos=[pb.LastInfo(values=episode.info) for episode in episodes],
                )
                self._pulse.delivered()
                answer.put(response)

    def stop(self) -> None:
        self._stopped.set()
        self._jobs.put(None)

    def close(self) -> None:
        self._server.close()
        self._arena.close()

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
