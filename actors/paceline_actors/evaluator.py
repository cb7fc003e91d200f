"""Whole episodes, outside the ledger and replay, and the role that plays them during a run."""

import contextlib
import math
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import grpc
import numpy as np

from paceline_actors.acting import Actor
from paceline_actors.envs.batch import EnvBatch, open_envs
from paceline_actors.envs.source import EnvSource
from paceline_core.errors import EnvError
from paceline_core.policy.history import History
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.policy.weights import load_weights
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.roles.role import Peers
from paceline_core.rpc import transport as rpc
from paceline_core.rpc.transport import Credentials
from paceline_core.settings.groups import UNLIMITED_ENV_STEP_CAP
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.columns import allocate, put, take
from paceline_protos.v1 import evaluator_pb2 as pb
from paceline_protos.v1 import evaluator_pb2_grpc

_Answer = queue.SimpleQueue[pb.EvaluateResponse]


@dataclass
class Episode:
    """The result of one episode."""

    seed: int
    total_reward: float = 0.0
    length: int = 0
    capped: bool = False
    info: dict[str, float] = field(default_factory=dict)  # by `info_keys`


class EpisodeRunner:
    """Plays episodes from given seeds, on several envs side by side."""

    def __init__(
        self,
        source: EnvSource,
        spaces: Spaces,
        count: int,
        worker_index: int,
        cap: int | None,
        heartbeat: Heartbeat | None = None,
    ) -> None:
        """`cap` limits an episode's steps. With None, only an env with no time limit is capped."""
        self._spaces = spaces
        self._heartbeat = heartbeat = heartbeat or Heartbeat()
        self._envs: list[EnvBatch] = []
        with contextlib.ExitStack() as unless_all_are_made:
            for index in range(count):  # one by one, since each episode needs a seed of its own
                own = range(index, index + 1)
                env = open_envs(
                    source, spaces, own, worker_index, native=False, heartbeat=heartbeat
                )
                self._envs.append(unless_all_are_made.enter_context(contextlib.closing(env)))
            self._closing = unless_all_are_made.pop_all()
        self._cap = cap or (math.inf if self._envs[0].has_time_limit else UNLIMITED_ENV_STEP_CAP)

    def play(
        self,
        policy: Policy,
        seeds: Sequence[int],
        stopped: Callable[[], bool] = lambda: False,
        rng: np.random.Generator | None = None,
    ) -> list[Episode]:
        """An episode for each seed. All run to their end, so short ones are not favoured.

        Actions are drawn with `rng`, and are greedy without one.
        """
        episodes = [Episode(seed) for seed in seeds]
        waiting = episodes[::-1]
        playing: dict[int, Episode] = {}  # by env
        obs = allocate(self._spaces.observation_layout, len(self._envs))
        decide = Actor(policy).act if rng is None else partial(policy.draw, rng=rng)
        history = History(policy.spec, len(self._envs))
        while (waiting or playing) and not stopped():
            first = np.zeros(len(self._envs), bool)
            for index, env in enumerate(self._envs):
                if waiting and index not in playing:
                    playing[index], first[index] = waiting.pop(), True
                    put(obs, index, take(env.reset([playing[index].seed]), 0))
            if idle := [index for index in range(len(self._envs)) if index not in playing]:
                put(obs, idle, take(obs, next(iter(playing))))  # zeros may be no observation
            actions = self._heartbeat.watched(history.choose, decide, obs, first)
            for index, episode in list(playing.items()):
                outcome = self._envs[index].step(take(actions, slice(index, index + 1)))
                put(obs, index, take(outcome.obs, 0))
                episode.total_reward += float(outcome.reward[0])
                episode.length += 1
                if not math.isfinite(episode.total_reward):
                    where = f"in the episode with env seed {episode.seed}"
                    raise EnvError(f"reward is not finite {where}")
                ended = outcome.terminated[0] or outcome.truncated[0]
                episode.capped = not ended and episode.length >= self._cap
                if ended or episode.capped:
                    noted = self._envs[index].episode_info.take()
                    playing.pop(index).info = {key: values[0] for key, values in noted.items()}
        return episodes

    def close(self) -> None:
        self._closing.close()


class Evaluator(evaluator_pb2_grpc.EvaluatorServiceServicer):
    """The role that plays the same episodes with each policy that the driver sends.

    Envs step on the role's own thread and not on gRPC's, since some simulators insist on that.
    """

    def __init__(
        self,
        runner: EpisodeRunner,
        spec: PolicySpec,
        seeds: Sequence[int],
        host: str,
        credentials: Credentials,
        heartbeat: Heartbeat,
    ) -> None:
        self._heartbeat = heartbeat
        self._runner = runner
        self._policy = Policy(spec)
        self._seeds = seeds
        self._jobs: queue.SimpleQueue[tuple[bytes, _Answer] | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._server = rpc.Server(host, credentials, self._register)
        self.address = self._server.address

    def run(self, peers: Peers) -> None:
        while job := self._jobs.get():
            weights, answer = job
            load_weights(self._policy, weights)
            episodes = self._runner.play(self._policy, self._seeds, self._stopped.is_set)
            if not self._stopped.is_set():
                response = pb.EvaluateResponse(
                    returns=[episode.total_reward for episode in episodes],
                    lengths=[episode.length for episode in episodes],
                    episodes_capped=sum(episode.capped for episode in episodes),
                    infos=[pb.LastInfo(values=episode.info) for episode in episodes],
                )
                self._heartbeat.delivered()
                answer.put(response)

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
