"""Connects a simulator to a Paceline run that has `env: external`. It needs no torch."""

from paceline_simulator.client import Disconnected, Finished, Refused, Simulator, serve

__all__ = ["Disconnected", "Finished", "Refused", "Simulator", "serve"]
