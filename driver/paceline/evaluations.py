"""Evaluation during training: takes each snapshot to the evaluator, and keeps the best."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from paceline.reports import Scores
from paceline.run_directory import RunDirectory
from paceline_core.learner_client import LearnerClient
from paceline_core.rpc import Connection
from paceline_protos.v1.evaluator_pb2 import EvaluateRequest
from paceline_protos.v1.evaluator_pb2_grpc import EvaluatorServiceStub


def describe_episodes(
    returns: Sequence[float], lengths: Sequence[int], capped: int
) -> dict[str, Any]:
    return {
        "returns": list(returns),
        "return_mean": statistics.mean(returns),
        "return_std": statistics.pstdev(returns),
        "length_mean": statistics.fmean(lengths),
        "episodes_capped": capped,
    }


class Evaluations:
    """Works on a thread of its own, from when it is made."""

    def __init__(self, learner: str, evaluator: str, token: str, directory: RunDirectory) -> None:
        self.scores = Scores()
        self._learner = LearnerClient(learner, token)
        self._evaluator = Connection(evaluator, token)
        self._directory = directory
        self._thread = ThreadPoolExecutor(1, "evaluations")
        self._work = self._thread.submit(self._relay)

    def finished(self) -> bool:
        """Whether the final policy has been played. Raises if the work has failed."""
        return self._work.done() and self._work.result()

    def close(self) -> None:
        self._learner.close()
        self._evaluator.close()
        self._thread.shutdown()

    def _relay(self) -> bool:
        evaluate = EvaluatorServiceStub(self._evaluator.channel).Evaluate
        while policy := (snapshot := self._learner.take_snapshot()).policy:
            played = evaluate(EvaluateRequest(policy=policy), None, self._evaluator.metadata)
            result = describe_episodes(played.returns, played.lengths, played.episodes_capped)
            scores = self.scores.after(snapshot.step, result["return_mean"])
            if scores.best_step == snapshot.step:
                self._directory.write_best_policy(policy)
            self._directory.append_evaluation({"step": snapshot.step, **result})
            self.scores = scores
        return True
