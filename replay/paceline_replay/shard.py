"""The shard role: a store behind gRPC, which holds only what the learner has counted."""

import threading
from concurrent.futures import Future

import grpc
import numpy as np

from paceline_core import rpc
from paceline_core.fragment import REWARD, Ending, Fragment, Schema
from paceline_core.learner_client import LearnerClient
from paceline_core.role import Peers
from paceline_core.wire import MalformedError, decode_fragment, encode_columns
from paceline_protos.v1 import learner_pb2, replay_pb2, replay_pb2_grpc
from paceline_replay.store import Store


class Shard(replay_pb2_grpc.ReplayServiceServicer):
    def __init__(
        self, index: int, schema: Schema, store: Store, seed: int, host: str, token: str
    ) -> None:
        self._index = index
        self._schema = schema
        self._store = store
        self._rng = np.random.default_rng(seed)
        self._token = token
        self._store_changed = threading.Condition()
        self._stopped = threading.Event()
        self._learner: Future[LearnerClient] = Future()  # a fragment may arrive before `run`
        self._server = rpc.Server(host, token, self._register)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        self._learner.set_result(LearnerClient(peers.learner, self._token))
        self._stopped.wait()

    def stop(self) -> None:
        self._stopped.set()
        with self._store_changed:
            self._store_changed.notify_all()

    def close(self) -> None:
        if not self._learner.cancel():
            self._learner.result().close()
        self._server.close()

    def Insert(
        self, request: replay_pb2.InsertRequest, context: grpc.ServicerContext
    ) -> replay_pb2.InsertResponse:
        try:
            fragment = decode_fragment(request.fragment, self._schema)
        except MalformedError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"malformed fragment: {error}")
        try:
            counted = self._learner.result(rpc.DEADLINE_S).settle(_receipt(fragment, self._index))
        except grpc.RpcError:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the shard cannot reach the learner")
        if counted:
            with self._store_changed:
                self._store.add(fragment.experience)
                self._store_changed.notify_all()
        return replay_pb2.InsertResponse()

    def Sample(
        self, request: replay_pb2.SampleRequest, context: grpc.ServicerContext
    ) -> replay_pb2.SampleResponse:
        def caught_up() -> bool:
            return self._store.rows_added >= max(1, request.rows_counted)

        with self._store_changed:
            self._store_changed.wait_for(
                lambda: caught_up() or self._stopped.is_set(), rpc.DEADLINE_S
            )
            if not caught_up():
                context.abort(grpc.StatusCode.UNAVAILABLE, "the shard lacks rows that were counted")
            drawn = self._store.draw(request.rows, self._rng)
        return replay_pb2.SampleResponse(columns=encode_columns(drawn))

    def _register(self, server: grpc.Server) -> str:
        replay_pb2_grpc.add_ReplayServiceServicer_to_server(self, server)
        return str(replay_pb2.DESCRIPTOR.services_by_name["ReplayService"].full_name)


def _receipt(fragment: Fragment, shard: int) -> learner_pb2.SettleRequest:
    experience = fragment.experience
    slices = experience.slices
    ended = slices.ending != Ending.UNFINISHED
    return learner_pb2.SettleRequest(
        serial=fragment.serial,
        shard=shard,
        steps=experience.num_steps,
        rows=experience.num_steps,
        reward_sum=experience.steps[REWARD][slices.own_steps()].sum(),
        episode_returns=slices.episode_return[ended].tolist(),
        episode_lengths=(slices.first_step + slices.length)[ended].tolist(),
    )
