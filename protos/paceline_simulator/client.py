"""A simulator's stream to a run, which it opens again when it breaks."""

import contextlib
import json
import logging
import os
import random
import re
import time
from collections.abc import Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

import grpc
import gymnasium

from paceline_protos.v1 import simulator_pb2 as pb
from paceline_protos.v1.simulator_pb2_grpc import SimulatorServiceStub
from paceline_simulator.values import flat_mask, numbers_in, space_message, value_message, value_of

_MASK = "action_mask"
_ADDRESS = re.compile(r"[^/,\s]+:\d+")
_RETRY_S = 0.2
_TURN_S = 2.0  # for each address; one that is briefly away keeps its simulators
# A stream that breaks in mid-message may also end with one of the last two.
_PASSING = ("UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN")
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit gRPC's long back-off
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 30_000),  # ends the wait for an action if the run's machine vanishes
    ("grpc.http2.max_pings_without_data", 0),
)

logger = logging.getLogger("paceline_simulator")


class Finished(Exception):  # noqa: N818  (it is no error)
    """Training has finished."""


class Disconnected(ConnectionError):  # noqa: N818
    """The stream has broken, which ends the episode. The next `reset` connects again."""


class Refused(Exception):  # noqa: N818
    """The run has refused the token, the spaces or a value. `code` is gRPC's status."""

    def __init__(self, code: grpc.StatusCode, details: str | None) -> None:
        super().__init__(f"the run refused this simulator ({code.name}): {details}")
        self.code = code


class Simulator:
    """Tells a run what a simulator observes, and gets its actions. Not thread-safe.

    Args:
        run: The run directory, which names the addresses, the token and any certificate. Or
            `host:port`, or several with commas between, which are tried in turn.
        observation_space: A gymnasium space.
        action_space: Likewise.
        action_masks: Whether each observation comes with an `action_mask`.
        token: By default `PACELINE_SIMULATOR_TOKEN`, or else the run directory's.
        certificate: The PEM file to trust, for a run that encrypts. By default that named by
            `PACELINE_SIMULATOR_CERTIFICATE`, or else the run directory's.
        tls_name: The run's `tls_name`. By default `PACELINE_SIMULATOR_TLS_NAME`, or the run
            directory's, or `paceline`.
        patience_s: For how long to try to connect, before `reset` raises `TimeoutError`.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        *,
        action_masks: bool = False,
        token: str | None = None,
        certificate: str | os.PathLike[str] | None = None,
        tls_name: str | None = None,
        patience_s: float = 600.0,
    ) -> None:
        self._observation_space, self._action_space = observation_space, action_space
        self._hello = pb.Hello(
            observation_space=space_message(observation_space),
            action_space=space_message(action_space),
            action_masks=action_masks,
        )
        addresses = [each.strip() for each in run.split(",")] if isinstance(run, str) else [""]
        self._addresses = addresses if all(map(_ADDRESS.fullmatch, addresses)) else []
        self._directory = None if self._addresses else Path(run).expanduser()
        self._token = token or os.environ.get("PACELINE_SIMULATOR_TOKEN")
        self._certificate = certificate or os.environ.get("PACELINE_SIMULATOR_CERTIFICATE")
        self._tls_name = tls_name or os.environ.get("PACELINE_SIMULATOR_TLS_NAME")
        if not (self._token or self._directory):
            raise ValueError("an address needs a token; set PACELINE_SIMULATOR_TOKEN")
        self._patience_s = patience_s
        self._preference = random.SystemRandom().randrange(1 << 30)  # spreads them over workers
        self._has_found_run = False
        self._channel: grpc.Channel | None = None
        self._requests: SimpleQueue[pb.PlayRequest | None] = SimpleQueue()
        self._number = 0  # of the action that is under way

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(self, observation: Any, action_mask: Any = None) -> Any:
        """Begins an episode, connecting first if need be. Returns its first action.

        Raises:
            Finished: Training has finished.
            Refused: Connecting again would not help.
            TimeoutError: No run answered within `patience_s`.
        """
        request = pb.PlayRequest(reset=pb.Reset(**self._shown(observation, action_mask)))
        if self._number:  # which truncates the episode under way
            self.close()
        while True:
            if self._channel is None:
                self._connect()
            with contextlib.suppress(Disconnected):
                return self._action(self._exchange(request))

    def step(
        self,
        observation: Any,
        reward: float,
        terminated: bool = False,
        truncated: bool = False,
        *,
        action_mask: Any = None,
        info: Mapping[str, Any] | None = None,
    ) -> Any:
        """Reports what came of the last action. Returns the next, or None if the episode is over.

        Raises:
            Disconnected: The episode is over for the run. Go on with `reset`.
            Finished: Training has finished.
            Refused: A value does not fit its space.
        """
        if not self._number:
            raise RuntimeError("no episode is under way; call reset first")
        step = pb.Step(
            number=self._number,
            reward=float(reward),
            terminated=bool(terminated),
            truncated=bool(truncated),
            info=dict(numbers_in(info)) if info and (terminated or truncated) else None,
            **self._shown(observation, action_mask),
        )
        return self._action(self._exchange(pb.PlayRequest(step=step)))

    def close(self) -> None:
        """Ends the stream, which truncates any episode under way."""
        channel, self._channel, self._number = self._channel, None, 0
        self._requests.put(None)
        if channel is not None:
            channel.close()

    def _shown(self, observation: Any, mask: Any) -> dict[str, Any]:
        return {
            "observation": value_message(self._observation_space, observation),
            _MASK: None if mask is None else flat_mask(self._action_space, mask),
        }

    def _action(self, response: pb.PlayResponse) -> Any:
        self._number = response.action.number
        return value_of(self._action_space, response.action.value) if self._number else None

    def _exchange(self, request: pb.PlayRequest) -> pb.PlayResponse:
        self._requests.put(request)
        try:
            return next(self._responses)
        except StopIteration:
            self.close()
            raise Finished("training has finished") from None
        except grpc.RpcError as error:
            self.close()
            if error.code().name in _PASSING:
                raise Disconnected(error.details()) from None
            raise Refused(error.code(), error.details()) from None

    def _connect(self) -> None:
        began, has_said = time.monotonic(), False
        while True:
            waited_s = time.monotonic() - began
            try:
                self._open(self._preference + int(waited_s / _TURN_S))
                self._exchange(pb.PlayRequest(hello=self._hello))
                return
            except Disconnected as error:
                reason = str(error)
            if waited_s > self._patience_s:
                raise TimeoutError(f"no run has answered in {self._patience_s:g} s: {reason}")
            if waited_s > 5 * _TURN_S and not has_said:
                has_said = True
                logger.warning("Still waiting for the run: %s", reason)
            time.sleep(_RETRY_S)

    def _open(self, turn: int) -> None:
        addresses, token = self._addresses, self._token
        certificate, name = self._certificate, self._tls_name
        if directory := self._directory:
            live = self._read_live(directory)
            addresses = live["external_addresses"]
            token = token or (directory / "simulators/token").read_text().strip()
            if "external_tls_name" in live:
                certificate = certificate or directory / "simulators/certificate.pem"
                name = name or live["external_tls_name"]
        address = addresses[turn % len(addresses)]
        if certificate:
            trust = grpc.ssl_channel_credentials(Path(certificate).read_bytes())
            named = (*_OPTIONS, ("grpc.ssl_target_name_override", name or "paceline"))
            self._channel = grpc.secure_channel(address, trust, named)
        else:
            self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._requests = SimpleQueue()
        requests: Any = iter(self._requests.get, None)
        metadata = (("paceline-token", token or ""),)
        self._responses = SimulatorServiceStub(self._channel).Play(requests, metadata=metadata)

    def _read_live(self, directory: Path) -> Any:
        with contextlib.suppress(FileNotFoundError):
            if "external_addresses" not in (live := _read_json(directory / "run.json")):
                raise ValueError(f"{directory}: the run there does not have env=external")
            self._has_found_run = True
            return live
        # One that finished before this simulator came may be about to be resumed.
        with contextlib.suppress(FileNotFoundError):
            if (
                self._has_found_run
                and _read_json(directory / "summary.json")["status"] == "finished"
            ):
                raise Finished("training has finished")
        raise Disconnected(f"no run is live in {directory}")


def serve(
    env: gymnasium.Env[Any, Any],
    run: str | os.PathLike[str],
    *,
    seed: int | None = None,
    **options: Any,
) -> None:
    """Plays a gymnasium env for a run until training has finished, through any restart of it.

    An `action_mask` in the env's info is passed on, and so are the numbers of each last info.

    Args:
        env: The env. It is not closed.
        run: As for `Simulator`.
        seed: For the env's first reset.
        **options: As for `Simulator`, such as `token`.
    """
    observation, info = env.reset(seed=seed)
    spaces = env.observation_space, env.action_space
    in_obs = isinstance(spaces[0], gymnasium.spaces.Dict) and _MASK in spaces[0].spaces
    masks = _MASK in info and not in_obs and bool(flat_mask(env.action_space, None))
    with (
        Simulator(run, *spaces, action_masks=masks, **options) as simulator,
        contextlib.suppress(Finished),
    ):
        while True:
            action = simulator.reset(observation, info.get(_MASK) if masks else None)
            with contextlib.suppress(Disconnected):
                while action is not None:
                    observation, reward, *ended, info = env.step(action)
                    mask = info.get(_MASK) if masks else None
                    action = simulator.step(
                        observation, float(reward), *ended, action_mask=mask, info=info
                    )
            observation, info = env.reset()


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
