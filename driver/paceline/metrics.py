"""The run's one `/metrics` address."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily

from paceline.reports import Scores, optional, policy_lag, status_at_start
from paceline_core.errors import InputError
from paceline_core.rpc import join_address
from paceline_core.settings.resolved import Settings
from paceline_protos.v1.learner_pb2 import Status

_COUNTERS = {
    "steps_sampled": "Env steps counted by the ledger.",
    "steps_trained": "Rows trained on. A row counts once, however many networks it updates.",
    "updates": "Updates paid for.",
    "updates_skipped": "Updates that were left out on purpose.",
    "training_rounds": "On-policy training rounds finished.",
    "episodes": "Episodes finished.",
    "restarts": "Failures that the run has recovered from.",
    "priorities_refused": "Errors that were refused as priorities, for not being finite.",
    "evaluations_skipped": "Evaluations that were dropped because the evaluator was behind.",
}
_GAUGES = {
    "training_intensity": "Rows trained per step sampled after warm-up.",
    "target_intensity": "The training intensity that is being held.",
    "episode_return_mean": "The mean return of the latest episodes.",
    "episode_length_mean": "The mean length of the latest episodes, in steps.",
}
_LAGS = {
    "policy_lag_mean": "How far behind the latest training round's steps were, on average.",
    "policy_lag_max": "The furthest behind that any step was when it was trained on.",
    "policy_lag_bound": "The furthest behind that a step may be.",
}


class MetricsServer:
    """Serves the status that it was last shown, so a scrape never reaches the learner."""

    def __init__(self, settings: Settings) -> None:
        report = settings.report
        self._info = {
            "name": report.name or "",
            "algorithm": settings.algorithm,
            "env": settings.env.env,
        }
        self.show(status_at_start(settings), Scores())
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(report.metrics_port, report.metrics_host, registry)
        except (OSError, UnicodeError) as error:
            where = f"metrics_host={report.metrics_host}, metrics_port={report.metrics_port}"
            raise InputError(f"{where}: cannot listen there: {error}") from error
        self.url = f"http://{join_address(report.metrics_host, self._server.server_port)}/metrics"

    def show(self, status: Status, scores: Scores) -> None:
        self._shown = status, scores

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("paceline_run", "What is being trained.", self._info)
        status, scores = self._shown
        yield from _metrics(status)
        yield from _evaluation_metrics(scores)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def _metrics(status: Status) -> Iterator[Metric]:
    for name, meaning in _COUNTERS.items():
        yield CounterMetricFamily(f"paceline_{name}", meaning, getattr(status, name))
    for name, meaning in _GAUGES.items():
        yield GaugeMetricFamily(f"paceline_{name}", meaning, optional(status, name))
    for name, rounds in policy_lag(status).items():
        yield GaugeMetricFamily(f"paceline_{name}_rounds", _LAGS[name], rounds)
    yield GaugeMetricFamily(
        "paceline_credit_rows", "Rows earned and not yet trained on.", status.credit_rows
    )
    yield _labelled(
        CounterMetricFamily(
            "paceline_worker_steps", "Env steps counted, by worker.", labels=["worker"]
        ),
        {(str(index),): steps for index, steps in enumerate(status.worker_steps)},
    )
    yield _labelled(
        GaugeMetricFamily("paceline_replay_steps", "Steps in replay, by shard.", labels=["shard"]),
        {(str(index),): size for index, size in enumerate(status.shard_sizes)},
    )
    yield _labelled(
        CounterMetricFamily(
            "paceline_wait_seconds",
            "Time that one side waited for another; for workers, the mean over them.",
            labels=["role", "waiting_for"],
        ),
        {
            ("learner", "workers"): status.waits.learner_for_workers_s,
            ("learner", "replay"): status.waits.learner_for_replay_s,
            ("workers", "learner"): status.waits.workers_for_learner_s,
        },
    )
    yield _labelled(
        GaugeMetricFamily(
            "paceline_algorithm_value",
            "The algorithm's losses and other figures at its latest update.",
            labels=["name"],
        ),
        {(name,): value for name, value in sorted(status.losses.items())},
    )


def _evaluation_metrics(scores: Scores) -> Iterator[Metric]:
    yield CounterMetricFamily("paceline_evaluations", "Evaluations finished.", scores.evaluations)
    yield GaugeMetricFamily(
        "paceline_evaluation_return_mean",
        "The mean greedy return in the latest evaluation.",
        scores.evaluation_return_mean,
    )
    yield GaugeMetricFamily(
        "paceline_best_return_mean",
        "The mean greedy return in the best evaluation.",
        scores.best_return_mean,
    )


def _labelled(
    family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[tuple[str, ...], float]
) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
