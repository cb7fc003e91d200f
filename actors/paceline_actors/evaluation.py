"""Greedy episodes, outside the ledger and replay."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from paceline_actors.acting import Actor
from paceline_actors.env_batch import EnvBatch, open_envs
from paceline_actors.envs import EnvSource
from paceline_core.columns import allocate, put, take
from paceline_core.errors import EnvError
from paceline_core.history import History
from paceline_core.policy import Policy
from paceline_core.pulse import Pulse
from paceline_core.settings.groups import UNLIMITED_ENV_STEP_CAP
from paceline_core.spaces import Spaces


@dataclass
class Episode:
    seed: int
    total_reward: float = 0.0
    length: int = 0
    capped: bool = False
    info: dict[str, float] = field(default_factory=dict)  # by `info_keys`


class Arena:
    """Envs that play the episodes they are given, side by side, and no others."""

    def __init__(
        self,
        source: EnvSource,
        spaces: Spaces,
        count: int,
        worker_index: int,
        cap: int | None,
        pulse: Pulse | None = None,
    ) -> None:
        """With no `cap`, only an env that has no time limit gets one."""
        self._spaces = spaces
        self._pulse = pulse = pulse or Pulse()
        self._envs: list[EnvBatch] = []
        with contextlib.ExitStack() as unless_all_are_made:
            for index in range(count):  # one by one, since each episode needs a seed of its own
                own = range(index, index + 1)
                env = open_envs(source, spaces, own, worker_index, native=False, pulse=pulse)
                self._envs.append(unless_all_are_made.enter_context(contextlib.closing(env)))
            self._closing = unless_all_are_made.pop_all()
        self._cap = cap or (math.inf if self._envs[0].has_time_limit else UNLIMITED_ENV_STEP_CAP)

    def play(
        self, policy: Policy, seeds: Sequence[int], stopped: Callable[[], bool] = lambda: False
    ) -> list[Episode]:
        """An episode for each seed. All run to their end, so short ones are not favoured."""
        episodes = [Episode(seed) for seed in seeds]
        waiting = episodes[::-1]
        playing: dict[int, Episode] = {}  # by env
        obs = allocate(self._spaces.observation_layout, len(self._envs))
        actor, history = Actor(policy), History(policy.spec, len(self._envs))
        while (waiting or playing) and not stopped():
            first = np.zeros(len(self._envs), bool)
            for index, env in enumerate(self._envs):
                if waiting and index not in playing:
                    playing[index], first[index] = waiting.pop(), True
                    put(obs, index, take(env.reset([playing[index].seed]), 0))
            if idle := [index for index in range(len(self._envs)) if index not in playing]:
                put(obs, idle, take(obs, next(iter(playing))))  # zeros may be no observation
            actions = self._pulse.watched(history.choose, actor.act, obs, first)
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
