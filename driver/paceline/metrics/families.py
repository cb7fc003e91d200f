"""Metric families in one call each. Names lack the `paceline_` that all of them get."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from paceline_core.columns import Array

# By the value of the one label, or by a tuple of those of several. None has no sample.
Values = float | Mapping[Any, float] | None


def gauge(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"paceline_{name}", meaning, labels=labels), values)


def counter(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"paceline_{name}", meaning, labels=labels), values)


def histogram(
    name: str, meaning: str, bounds: Sequence[float], readings: Mapping[str, Array], *labels: str
) -> Metric:
    """`readings` are those of `Meters`, by the value of the label."""
    family = HistogramMetricFamily(f"paceline_{name}", meaning, labels=labels)
    limits = [*map(floatToGoString, bounds), "+Inf"]
    for label, reading in sorted(readings.items()):
        *counts, total = reading.tolist()
        buckets = list(zip(limits, itertools.accumulate(counts), strict=True))
        family.add_metric([label], buckets, total)
    return family


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> Metric:
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        if value is not None:
            family.add_metric(list(map(str, key if isinstance(key, tuple) else [key])), value)
    return family
