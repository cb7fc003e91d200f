"""Evaluation during training: takes each snapshot to the evaluator, and keeps the best."""

import contextlib
import json
import math
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np

from paceline.planning.plan import Plan
from paceline.storage.files import as_json
from paceline.storage.reports import EvaluationScores
from paceline.storage.run_directory import RunDirectory
from paceline_core.errors import RunError
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Connection, Credentials
from paceline_core.spaces.agents import Agents
from paceline_protos.v1.evaluator_pb2 import Episode, EvaluateRequest, EvaluateResponse
from paceline_protos.v1.evaluator_pb2_grpc import EvaluatorServiceStub

_POLL_S = 0.2
_MARGIN_S = 30.0  # beyond the time in which the supervisor replaces a dead evaluator
_CONFIDENCE = 0.95


@dataclass(frozen=True)
class EvaluationResults:
    """The scores so far, and the policy that scored best."""

    scores: EvaluationScores = field(default_factory=EvaluationScores)
    best_policy: bytes | None = None


class Evaluations:
    """Relays the learner's snapshots to the evaluator on a thread, and records their scores."""

    def __init__(
        self,
        learner: str,
        evaluator: Callable[[], str | None],
        credentials: Credentials,
        directory: RunDirectory,
        results: EvaluationResults,
        plan: Plan,
        on_result: Callable[[Mapping[str, Any]], object],
    ) -> None:
        """`evaluator` gives the evaluator's present address, or None while it is being replaced."""
        self.results = results
        self._learner = LearnerClient(learner, credentials)
        self._evaluator = evaluator
        self._credentials = credentials
        self._settings = plan.settings
        self._agents = plan.agents
        self._on_result = on_result
        self._failing_since: dict[str, float] = {}  # by address
        self._directory = directory
        self._closed = threading.Event()
        self._thread = ThreadPoolExecutor(1, "evaluations")
        self._work = self._thread.submit(self._relay)

    def finished(self) -> bool:
        """Whether the final policy has been played. Raises if the work has failed."""
        return self._work.done() and self._work.result()

    def close(self) -> None:
        self._closed.set()
        self._learner.close()
        self._thread.shutdown()

    def _relay(self) -> bool:
        while policy := (snapshot := self._learner.take_snapshot()).policy:
            while (played := self._try_to_play(policy)) is None:
                if self._closed.wait(_POLL_S):
                    return False
            self._record(snapshot.step, policy, played)
        return True

    def _record(self, step: int, policy: bytes, played: EvaluateResponse) -> None:
        line = describe_episodes(played.episodes, self._settings.env.info_keys, self._agents)
        score, best = (step, line["return_mean"]), self.results.best_policy
        scores = self.results.scores.after(result := {"step": step, **line})
        if (scores.best_step, scores.best_return_mean) == score:
            self._directory.checkpoints.write_best_policy(best := policy)
        self._directory.append_evaluation(result)
        self.results = EvaluationResults(scores, best)
        self._on_result(json.loads(as_json(result)))  # just as the file has it

    def _try_to_play(self, policy: bytes) -> EvaluateResponse | None:
        """None if the evaluator is lost, which is the supervisor's to mend."""
        if (address := self._evaluator()) is None:
            return None
        with contextlib.closing(Connection(address, self._credentials)) as connection:
            evaluate = EvaluatorServiceStub(connection.channel).Evaluate
            call = evaluate.future(EvaluateRequest(policy=policy), None, connection.metadata)
            while not self._closed.is_set() and self._evaluator() == address:
                with contextlib.suppress(grpc.FutureTimeoutError):
                    if error := call.exception(_POLL_S):
                        self._note_failure(address, error)
                        return None
                    self._failing_since.clear()
                    played: EvaluateResponse = call.result()
                    return played
        return None

    def _note_failure(self, address: str, error: BaseException) -> None:
        since = self._failing_since.setdefault(address, now := time.monotonic())
        if now - since > self._settings.env_timeout_s + _MARGIN_S:
            raise RunError(f"the evaluator lives, but calls to it at {address} fail: {error}")


def describe_episodes(
    episodes: Sequence[Episode], info_keys: Sequence[str], agents: Agents | None
) -> dict[str, Any]:
    """What `evaluate --json` prints, and a line of evaluations.jsonl holds.

    Of several opponents, the first is the one that all but the rates are measured against.
    """
    main = [each for each in episodes if each.opponent == episodes[0].opponent]
    returns = [each.total_reward for each in main]
    given = {key: [each.info[key] for each in main if key in each.info] for key in info_keys}
    line = {
        "returns": returns,
        **_statistics(returns, [each.length for each in main]),
        "episodes_capped": sum(each.capped for each in main),
        **{f"info_{key}_mean": statistics.mean(own) if own else None for key, own in given.items()},
    }
    if agents:
        line["by_policy"] = {name: _of_policy(name, main) for name in agents.policies}
    if agents and agents.teams:
        kinds, by_seat = [*dict.fromkeys(each.opponent for each in episodes)], {}
        for seat, team in enumerate(agents.teams):
            own = [each for each in episodes if each.seat == seat]
            by_seat[",".join(team)] = {"games": len(own) // len(kinds), **_rates(own, kinds)}
        line |= _rates(episodes, kinds) | {"by_seat": by_seat}
    return line


def _of_policy(name: str, episodes: Sequence[Episode]) -> dict[str, Any]:
    """Over the games in which it had an agent."""
    own = [each.by_policy[name] for each in episodes if name in each.by_policy]
    returns, lengths = [each.total_reward for each in own], [each.length for each in own]
    return {"games": len(own), **_statistics(returns, lengths)}


def _statistics(returns: Sequence[float], lengths: Sequence[float]) -> dict[str, Any]:
    interval = confidence_interval(returns)
    return {
        "return_mean": statistics.mean(returns) if returns else None,
        "return_std": statistics.pstdev(returns) if returns else None,
        "return_ci95": interval and [*interval],
        "length_mean": statistics.fmean(lengths) if lengths else None,
    }


def _rates(episodes: Sequence[Episode], kinds: Sequence[str]) -> dict[str, float | None]:
    rates = {}
    for kind in kinds:
        outcomes = [each.outcome for each in episodes if each.opponent == kind]
        for name, counted in [("win", 1), ("loss", -1)]:
            rate = outcomes.count(counted) / len(outcomes) if outcomes else None
            rates[f"{name}_rate_{kind}"] = rate
    return rates


def confidence_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean. None for one value, which says nothing of spread."""
    if (count := len(values)) < 2:
        return None
    mean, error = statistics.mean(values), statistics.stdev(values) / math.sqrt(count)
    reach = _student_quantile(count - 1) * error
    return mean - reach, mean + reach


def _student_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) x tan(angle), the density is cos(angle) ^ (freedom - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_CONFIDENCE, mass / mass[-1], edges[1:]))
