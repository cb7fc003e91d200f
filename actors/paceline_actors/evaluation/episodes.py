"""Plays the episodes of a single-agent env, on several envs side by side."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from paceline_actors.acting import Actor
from paceline_actors.envs.batch import EnvBatch, open_envs
from paceline_actors.envs.source import EnvSource
from paceline_actors.evaluation.runner import require_finite
from paceline_core.policy.history import History
from paceline_core.policy.policy import Policy
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.seeds import Stream, derive_seed
from paceline_core.settings.groups import UNLIMITED_ENV_STEP_CAP
from paceline_core.spaces.codec import Spaces
from paceline_core.spaces.columns import allocate, put, take
from paceline_protos.v1.evaluator_pb2 import Episode


class EpisodeRunner:
    """The `Runner` of a gymnasium env."""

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

    def schedule(self, seeds: Sequence[int]) -> list[Episode]:
        return [Episode(seed=seed) for seed in seeds]

    def play(
        self,
        policies: Mapping[str, Policy],
        episodes: Sequence[Episode],
        stopped: Callable[[], bool] = lambda: False,
        draws: bool = False,
    ) -> None:
        (policy,) = policies.values()
        rng = np.random.default_rng(derive_seed(episodes[0].seed, Stream.ACTIONS))
        waiting = [*reversed(episodes)]
        playing: dict[int, Episode] = {}  # by env
        obs = allocate(self._spaces.observation_layout, len(self._envs))
        decide = partial(policy.draw, rng=rng) if draws else Actor(policy).act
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
                require_finite(episode.total_reward, episode)
                ended = outcome.terminated[0] or outcome.truncated[0]
                episode.capped = not ended and episode.length >= self._cap
                if ended or episode.capped:
                    noted = self._envs[index].episode_info.take()
                    playing.pop(index).info.update({key: own[0] for key, own in noted.items()})

    def close(self) -> None:
        self._closing.close()
