"""Serves `SimulatorService`: checks each stream's token, order and values, on a thread of its own.

What passes goes to a `Host`, which is a worker; or the driver, until the spaces are known.
"""

import logging
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple, Protocol

import grpc
from grpc import StatusCode

from paceline_actors.simulators.messages import (
    MOST_REQUEST_BYTES,
    action_message,
    declared_spaces,
    observation_of,
    reward_of,
)
from paceline_core.data.fragment import Ending
from paceline_core.errors import BadValueError, RunError
from paceline_core.roles.heartbeat import Meter, Meters
from paceline_core.rpc.transport import (
    CLOSE_GRACE_S,
    TOKEN_KEY,
    Credentials,
    has_token,
    join_address,
    listen,
)
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.columns import Columns
from paceline_protos.v1 import simulator_pb2 as pb
from paceline_protos.v1 import simulator_pb2_grpc

MOST_SIMULATORS = 256  # of one worker

_MOST_STREAMS = MOST_SIMULATORS + 32  # so that one too many is told why
_MOST_DETAILS = 1000  # characters, which must fit gRPC's metadata when they are escaped
_WATCH_S = 0.25
_NO_REFUSALS = StatusCode.OK, StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.ABORTED
_OPTIONS = (
    ("grpc.max_receive_message_length", MOST_REQUEST_BYTES),
    ("grpc.max_allowed_incoming_connections", 2 * _MOST_STREAMS),
    ("grpc.max_connection_idle_ms", 60_000),  # of one that has no stream
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),  # so a client may watch for a lost run
)

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class Endpoint:
    """Where a run listens for simulators, and what lets them in."""

    host: str
    port: int  # that of the first worker; each further one has the next
    credentials: Credentials  # which are not those of the roles


class StreamEndError(Exception):
    """Ends a stream with this status."""

    def __init__(self, code: StatusCode, details: str = "") -> None:
        super().__init__(details)
        self.code = code


@dataclass(eq=False)
class Stream:
    """One simulator's stream."""

    answers: SimpleQueue[Columns | StreamEndError] = field(default_factory=SimpleQueue)
    waits_for_simulator: bool = True
    silent_s: float = 0.0


class Shown(NamedTuple):
    """A reset or a step that has passed its checks."""

    obs: Columns
    at: float
    reward: float = 0.0
    ending: Ending = Ending.UNFINISHED
    info: Mapping[str, float] = {}


class Host(Protocol):
    """Called on the streams' threads."""

    def admit(self, stream: Stream, spaces: Spaces) -> Spaces:
        """The run's spaces, if these suit it. Otherwise it raises `StreamEndError`."""

    def show(self, stream: Stream, shown: Shown | None) -> None:
        """Unless an episode ends with this, the stream waits for an answer. None ends a stream."""


class SimulatorServer(simulator_pb2_grpc.SimulatorServiceServicer):
    def __init__(
        self, endpoint: Endpoint, index: int, host: Host, timeout_s: float, meters: Meters
    ) -> None:
        """Listens on the port of the worker with this index."""
        self._token = endpoint.credentials.token
        self._host = host
        self._meters = meters
        self._streams: dict[Stream, grpc.ServicerContext] = {}
        self._last_word: StreamEndError | None = None
        self._last_refusal = ""
        self._closed = threading.Event()
        self._threads = ThreadPoolExecutor(_MOST_STREAMS, "simulator")
        self._server = server = grpc.server(
            self._threads, options=_OPTIONS, maximum_concurrent_rpcs=_MOST_STREAMS
        )
        simulator_pb2_grpc.add_SimulatorServiceServicer_to_server(self, server)
        port = endpoint.port + index
        try:
            listen(server, endpoint.host, endpoint.credentials, port)
        except RuntimeError:
            address = join_address(endpoint.host, port)
            problem = "the port is in use, or the host is not this machine's"
            raise RunError(f"cannot listen for simulators on {address}: {problem}") from None
        server.start()
        threading.Thread(None, self._watch, "simulators", [timeout_s], daemon=True).start()

    def end_streams(self, last_word: StreamEndError) -> None:
        """Ends each stream, and any later one, as soon as its simulator waits. The first holds."""
        self._last_word = last_word = self._last_word or last_word
        for stream in list(self._streams):
            stream.answers.put(last_word)

    def close(self, details: str) -> None:
        self._closed.set()
        self.end_streams(StreamEndError(StatusCode.UNAVAILABLE, f"{details}; connect again"))
        self._server.stop(CLOSE_GRACE_S).wait()
        self._threads.shutdown(wait=False)

    def Play(
        self, requests: Iterator[pb.PlayRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.PlayResponse]:
        stream = Stream()
        self._streams[stream] = context
        context.add_callback(lambda: stream.answers.put(StreamEndError(StatusCode.CANCELLED)))
        try:
            if not has_token(context.invocation_metadata(), self._token):
                problem = f"this call needs the simulators' token, as the metadata {TOKEN_KEY}"
                raise StreamEndError(StatusCode.UNAUTHENTICATED, problem)
            with closing(self._converse(stream, self._heard(stream, requests))) as responses:
                for response in responses:
                    # Before it is written, which lasts for as long as the simulator does not read.
                    stream.silent_s, stream.waits_for_simulator = 0.0, True
                    yield response
        except BadValueError as error:
            self._end(context, StatusCode.INVALID_ARGUMENT, str(error))
        except StreamEndError as end:
            self._end(context, end.code, str(end))
        finally:
            del self._streams[stream]

    def _converse(
        self, stream: Stream, requests: Iterator[pb.PlayRequest]
    ) -> Generator[pb.PlayResponse, None, None]:
        if (first := next(requests, None)) is None:
            return
        _expect(first, "hello")
        spaces = self._host.admit(stream, declared_spaces(first.hello))
        self._note("connected")
        number = 0  # of the action that is under way; 0 between episodes
        try:
            yield pb.PlayResponse(welcome=pb.Welcome())
            for request in requests:
                self._host.show(stream, shown := _shown(spaces, request, number))
                if shown.ending:
                    number = 0
                    yield pb.PlayResponse(done=pb.Done())
                elif isinstance(answer := stream.answers.get(), StreamEndError):
                    raise StreamEndError(answer.code, str(answer))
                else:
                    yield action_message(spaces.action, answer, number := number + 1)
        finally:
            self._host.show(stream, None)
            self._note("left")
            if number and not self._last_word:
                self._note("dropped")

    def _heard(
        self, stream: Stream, requests: Iterator[pb.PlayRequest]
    ) -> Iterator[pb.PlayRequest]:
        """The requests, each of which ends a wait that `_watch` times."""
        for request in requests:
            stream.waits_for_simulator = False
            if end := self._last_word:
                raise StreamEndError(end.code, str(end))
            yield request

    def _watch(self, timeout_s: float) -> None:
        """Counts in ticks, so that a suspension of this process is not held against a simulator."""
        while not self._closed.wait(_WATCH_S):
            for stream, context in list(self._streams.items()):
                if stream.waits_for_simulator and stream.silent_s > timeout_s:
                    logger.warning("A simulator was silent for env_timeout_s=%g.", timeout_s)
                    stream.waits_for_simulator = False
                    context.cancel()  # no other status can interrupt the wait for a request
                stream.silent_s += _WATCH_S

    def _end(self, context: grpc.ServicerContext, code: StatusCode, details: str) -> None:
        details = details[:_MOST_DETAILS]
        if code not in _NO_REFUSALS:
            self._note("refused")
            if details != self._last_refusal:  # one that keeps trying must not fill the log
                self._last_refusal = details
                logger.warning("Refused a simulator: %r", details)
        context.set_code(code)
        context.set_details(details)

    def _note(self, event: str) -> None:
        self._meters.observe(Meter.SIMULATORS, event, 1)


def _expect(request: pb.PlayRequest, kind: str) -> None:
    if (found := request.WhichOneof("kind")) != kind:
        problem = f"out of order: expected a {kind}, and got {f'a {found}' if found else 'nothing'}"
        raise StreamEndError(StatusCode.FAILED_PRECONDITION, problem)


def _shown(spaces: Spaces, request: pb.PlayRequest, number: int) -> Shown:
    _expect(request, "step" if number else "reset")
    if not number:
        return Shown(observation_of(spaces, request.reset), time.monotonic())
    if (step := request.step).number != number:
        problem = f"out of order: expected the step for action {number}, and got {step.number}"
        raise StreamEndError(StatusCode.FAILED_PRECONDITION, problem)
    ending = Ending(step.terminated | step.truncated << 1)
    obs = observation_of(spaces, step, final=bool(ending))
    return Shown(obs, time.monotonic(), reward_of(step), ending, dict(step.info) if ending else {})
