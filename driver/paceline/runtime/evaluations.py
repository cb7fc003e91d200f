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

from paceline.storage.files import as_json
from paceline.storage.reports import EvaluationScores
from paceline.storage.run_directory import RunDirectory
from paceline_core.errors import RunError
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Connection, Credentials
from paceline_core.settings.resolved import Settings
from paceline_protos.v1.evaluator_pb2 import EvaluateRequest, EvaluateResponse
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
        settings: Settings,
        on_result: Callable[[Mapping[str, Any]], object],
    ) -> None:
        """`evaluator` gives the evaluator's present address, or None while it is being replaced."""
        self.results = results
        self._learner = LearnerClient(learner, credentials)
        self._evaluator = evaluator
        self._credentials = credentials
        self._settings = settings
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
        infos, keys = [info.values for info in played.infos], self._settings.env.info_keys
        line = describe_episodes(
            played.returns, played.lengths, played.episodes_capped, infos, keys
        )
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
    returns: Sequence[float],
    lengths: Sequence[int],
    capped: int,
    infos: Sequence[Mapping[str, float]],
    info_keys: Sequence[str],
) -> dict[str, Any]:
    """What `evaluate --json` prints, and a line of evaluations.jsonl holds."""
    given = {key: [info[key] for info in infos if key in info] for key in info_keys}
    return {
        "returns": list(returns),
        "return_mean": statistics.mean(returns),
        "return_std": statistics.pstdev(returns),
        "return_ci95": confidence_interval(returns),
        "length_mean": statistics.fmean(lengths),
        "episodes_capped": capped,
        **{f"info_{key}_mean": statistics.mean(own) if own else None for key, own in given.items()},
    }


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
