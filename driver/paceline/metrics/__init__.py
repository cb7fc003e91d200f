"""The run's Prometheus metrics. docs/monitoring.md lists them."""

from paceline.metrics.server import MetricsServer

__all__ = ["MetricsServer"]
