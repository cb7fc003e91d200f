"""How sure a mean is."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

_LEVEL = 0.95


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
    return math.sqrt(freedom) * math.tan(np.interp(_LEVEL, mass / mass[-1], edges[1:]))
