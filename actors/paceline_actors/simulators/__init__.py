"""Simulators that connect to a worker, under `env: external`."""
