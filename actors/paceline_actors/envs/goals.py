"""An env's own rules for goals, by which hindsight gives a step a new reward and a new ending."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from paceline_actors.envs.batch import PlainEnvs
from paceline_actors.envs.layers import Env, NativeEnv, method_of
from paceline_actors.envs.source import EnvSource, describe_failure
from paceline_actors.envs.vector import vector_or_self
from paceline_core.data.fragment import finite_mask
from paceline_core.errors import RunError
from paceline_core.roles.heartbeat import Heartbeat
from paceline_core.spaces.codec import ACTION, MASK, Spaces
from paceline_core.spaces.columns import Array, Columns, take
from paceline_core.spaces.goals import Goals
from paceline_core.spaces.leaves import Box, Discrete

_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_SIGNATURE = "(achieved_goal, desired_goal, info)"
_STEPS_TRIED = 20
_LONGEST_STAY = 1000  # steps
_ROWS_COMPARED = 256  # of the first batch; and of each later one, `_ROWS_SPOT_CHECKED`
_ROWS_SPOT_CHECKED = 8


class EnvGoalRules:
    """Calls `compute_reward` and any `compute_terminated` of an env, which it never steps."""

    def __init__(self, env: Env, source: EnvSource, spaces: Spaces) -> None:
        self._env, self._source, goals = env, source, Goals.of(spaces.observation)
        inner = vector_or_self(env)
        if (reward := _implemented(inner, _REWARD)) is None:
            raise RunError(
                f"it has no {_REWARD}; add the method {_REWARD}{_SIGNATURE}, which gives the "
                f"reward that step would, and {_TERMINATED}{_SIGNATURE} if a goal ends an episode"
            )
        self.reward = _Rule(_REWARD, reward, goals)
        first = spaces.observation.arrays(source.reset(env, seed=0)[0])
        self._at_goal = {
            name: first[achieved][None].copy()
            for desired, achieved in goals.stand_ins.items()
            for name in (desired, achieved)
        }
        terminated = _implemented(inner, _TERMINATED)
        self._terminated = terminated and _Rule(_TERMINATED, terminated, goals)

    def terminated(self, goals: Columns) -> Array:
        rows = len(next(iter(goals.values())))
        return self._terminated(goals) != 0 if self._terminated else np.zeros(rows, bool)

    def return_at_goal(self, gamma: float) -> float:
        """What hindsight may pay for staying at a goal, though no episode has ever reached one."""
        steps = 1 if self.terminated(self._at_goal)[0] else 1 / max(1 - gamma, 1 / _LONGEST_STAY)
        return float(steps * self.reward(self._at_goal)[0])

    def use_options(self, options: Mapping[str, Any]) -> None:
        """Resets the env whenever `env_options` are new, since they may change its rules."""
        if options != self._source.options:
            self._source.options = dict(options)
            self._source.reset(self._env, seed=0)

    def close(self) -> None:
        self._env.close()


def check_goal_contract(env: Env, source: EnvSource, spaces: Spaces) -> None:
    """Takes a few steps, and raises unless the env's rules for goals agree with them."""
    rules, envs = EnvGoalRules(env, source, spaces), PlainEnvs([env], source, spaces, Heartbeat())
    obs, rng = envs.reset([0]), np.random.default_rng(0)
    for _ in range(_STEPS_TRIED):
        step = envs.step(_any_action(spaces, obs, rng))
        obs, reached = step.obs, step.final_obs if step.between_episodes[0] else step.obs
        if not _agree(computed := rules.reward(reached), step.reward):
            raise RunError(
                f"its step gives a reward of {step.reward[0]:g} where {_REWARD} gives "
                f"{computed[0]:g}; they must agree with an empty info, so the reward may depend "
                "on nothing but the goals, and no wrapper may change either"
            )
        if rules.terminated(reached)[0] and not step.terminated[0]:
            raise RunError(f"its step goes on where {_TERMINATED} says that the episode has ended")


class _Rule:
    """Calls a method on whole batches for as long as that gives what single rows do.

    The contract does not promise batches, and some envs silently give one answer for all rows.
    """

    def __init__(self, name: str, method: Callable[..., Any], goals: Goals) -> None:
        self._name, self._method, self._goals = name, method, goals
        self._rows_to_compare = _ROWS_COMPARED  # 0 once batches have failed

    def __call__(self, goals: Columns) -> Array:
        """The leaves of both goals, [N, ...] -> float64 [N]."""
        rows = len(next(iter(goals.values())))
        if self._rows_to_compare and rows > _ROWS_SPOT_CHECKED:
            if (answers := self._checked_batch(goals, rows)) is not None:
                self._rows_to_compare = _ROWS_SPOT_CHECKED
                return answers
            self._rows_to_compare = 0
        return self._row_by_row(goals, rows)

    def _checked_batch(self, goals: Columns, rows: int) -> Array | None:
        try:
            values = self._goals.values(_copied(goals))
            answers = np.asarray(self._method(*values, np.full(rows, {})), np.float64).reshape(rows)
        except Exception:  # the user's code, which need not take batches
            return None
        # In the order of their answers, so that the rare ones, such as a success, are among them.
        count = min(rows, self._rows_to_compare)
        chosen = answers.argsort()[np.linspace(0, rows - 1, count).astype(np.int64)]
        singly = self._row_by_row(take(goals, chosen), count)
        return answers if _agree(answers[chosen], singly) else None

    def _row_by_row(self, goals: Columns, rows: int) -> Array:
        method, goals = self._method, _copied(goals)
        try:
            given = [method(achieved, desired, {}) for achieved, desired in self._goals.each(goals)]
        except Exception as error:
            raise RunError(
                f"{self._name}{_SIGNATURE} must take a single pair of goals and an empty info, "
                f"and fails with {describe_failure(error)}"
            ) from error
        try:
            answers = np.array(given, np.float64).reshape(rows)
        except (TypeError, ValueError):
            raise RunError(f"{self._name} must give one number, not {given[0]!r:.80}") from None
        if not (finite := finite_mask(answers)).all():
            raise RunError(f"{self._name} gives {given[finite.argmin()]!r}, and must give a number")
        return answers


def _implemented(env: Env | NativeEnv, name: str) -> Callable[..., Any] | None:
    """A subclass of gymnasium-robotics' `GoalEnv` can be built with its methods left abstract."""
    method = method_of(env, name)
    return None if getattr(method, "__isabstractmethod__", False) else method


def _any_action(spaces: Spaces, obs: Columns, rng: np.random.Generator) -> Columns:
    """A random one, which shows any cost of acting, if an off-policy algorithm takes the space."""
    leaf = spaces.action.leaves.get(ACTION)
    if isinstance(leaf, Discrete):
        return {ACTION: leaf.uniform(rng, 1, obs.get(MASK))}
    if isinstance(leaf, Box) and np.isfinite(leaf.bounds()).all():
        return {ACTION: leaf.uniform(rng, 1)}
    return spaces.some_action(obs)


def _copied(goals: Columns) -> Columns:
    """A method may change its arguments."""
    return {name: column.copy() for name, column in goals.items()}


def _agree(ours: Array, theirs: Array) -> bool:
    """An env may compute in float64, from goals that it shows in float32."""
    return bool(np.allclose(ours, theirs, rtol=1e-3, atol=1e-4))
